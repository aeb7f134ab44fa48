"""Thread-safe access by index to the frames of a colour video that accompanies depth maps."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DepthcalError
from ..image_io import apply_orientation, check_image_size
from ..video_frames import convert_frame_to_srgb, get_frame_orientation
from .open_files import cache_open_files

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
_RECENT_PIXEL_COUNT = 100_000_000
"""Decoded frames are kept up to this total, so that threads that read slightly out of order cause no seek."""
_MAX_RECENT_FRAMES = 64


class IndexedVideoReader:
    """An open video. Reading in ascending order decodes each frame at most once, and skips unneeded GOPs."""

    def __init__(self, path: Path) -> None:
        import av

        self.path = path
        self._lock = threading.Lock()
        # Depth maps are numbered like the recorded frames, including any that an edit list hides.
        options = {"ignore_editlist": "1"} if path.suffix.lower() in (".mp4", ".mov", ".m4v") else {}
        with self._wrap_errors():
            self._container = av.open(str(path.absolute()), options=options)
            weakref.finalize(self, self._container.close)
            self._stream = self._container.streams.video[0]
            height, width = self._stream.codec_context.height, self._stream.codec_context.width
            check_image_size(height, width, path)
            packets: list[tuple[Any, bool]] = [
                (packet.dts if packet.pts is None else packet.pts, packet.is_keyframe)
                for packet in self._container.demux(self._stream)
                if packet.size
            ]
            self._timestamps = sorted(timestamp for timestamp, _ in packets)
            self._keyframe_timestamps = sorted(timestamp for timestamp, is_keyframe in packets if is_keyframe)
        self.frame_count = len(packets)
        self._decoder: Iterator[Any] = iter(())
        self._recent_frames: dict[int, Any] = {}
        self._capacity = int(np.clip(_RECENT_PIXEL_COUNT // (height * width), 1, _MAX_RECENT_FRAMES))
        self._last_timestamp: int | None = None
        self.orientation = get_frame_orientation(self._decode_frame(0))
        """The EXIF orientation that is equivalent to the video's display matrix."""
        self.size = (width, height) if self.orientation >= 5 else (height, width)
        """The upright (height, width)."""

    def read_frame(self, index: int) -> np.ndarray:
        """Return the upright uint8 (H, W, 3) pixels of frame `index`, in presentation order."""
        with self._lock:
            frame = self._decode_frame(index)
        return np.array(apply_orientation(convert_frame_to_srgb(frame), self.orientation), order="C")

    def _decode_frame(self, index: int) -> Any:
        if not 0 <= index < self.frame_count:
            raise DepthcalError(f"{self.path} has {self.frame_count} frames, so there is no frame {index}.")
        timestamp = self._timestamps[index]
        if timestamp in self._recent_frames:
            return self._recent_frames[timestamp]
        with self._wrap_errors():
            keyframe_timestamp = self._keyframe_timestamps[
                max(bisect_right(self._keyframe_timestamps, timestamp) - 1, 0)
            ]
            position = None if self._last_timestamp is None else bisect_right(self._timestamps, self._last_timestamp)
            # Seek unless the decoder is before the frame and has reached its GOP.
            if position is None or position > index or self._timestamps[position] < keyframe_timestamp:
                self._container.seek(keyframe_timestamp, stream=self._stream)
                self._decoder = self._container.decode(self._stream)
            self._last_timestamp = None
            for frame in self._decoder:
                self._recent_frames[frame.pts] = frame
                if len(self._recent_frames) > self._capacity:
                    del self._recent_frames[next(iter(self._recent_frames))]
                if frame.pts == timestamp:
                    self._last_timestamp = timestamp
                    return frame
                if frame.pts > timestamp:
                    break
        raise DepthcalError(f"Frame {index} of {self.path} cannot be decoded. Copy the file again.")

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, IndexError, TypeError) as error:
            raise DepthcalError(f"{self.path} is corrupt or is not a video ({error}). Copy it again.") from error


open_video_reader = cache_open_files(IndexedVideoReader)

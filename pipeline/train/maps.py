"""The full cached maps, for the exact depth loss: held on the device if they fit, and streamed if not."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from ..kernels import WIDE_LOAD, Pixels
from ..store import CachedSplit
from ..utils.concurrency import map_in_threads
from ..utils.progress import Progress, ignore_progress
from .examples import InMemoryPixelLoader, PixelLoader

log = logging.getLogger(__name__)

MEMORY_FRACTION = 0.7
"""The fraction of the free memory that the maps may use."""
READER_THREADS = min(os.cpu_count() or 1, 8)


class MapReader:
    """The training-mask pixels of the frames of several splits, indexed as if the splits were concatenated."""

    def __init__(self, splits: Sequence[CachedSplit]) -> None:
        self._splits = splits
        self._starts = np.cumsum([0, *map(len, splits)])

    def read_pixels(self, frame: int) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the flat Y and ground truth of the valid pixels, and the ground truth's units per metre."""
        split_index = int(self._starts.searchsorted(frame, "right")) - 1
        return self._splits[split_index].read_training_pixels(frame - int(self._starts[split_index]))

    def sample_pixels(self, frames: Sequence[int], pixel_count: int) -> tuple[Tensor, Tensor]:
        """Return Y and metres, each (frames, pixel_count), at valid pixels sampled with a fixed seed."""

        def sample_frame(frame: int) -> np.ndarray:
            y, depth, per_metre = self.read_pixels(frame)
            indices = np.random.default_rng(frame).integers(len(y), size=pixel_count)
            return np.array([y[indices], depth[indices] / per_metre], np.float32)

        y, metres = torch.from_numpy(np.stack(list(map_in_threads(sample_frame, frames)), 1))
        return y, metres

    def create_loader(self, frames: Tensor, progress: Progress = ignore_progress) -> PixelLoader:
        """Return a loader of the pixels of `frames` on their device: in memory if they fit, and otherwise streaming."""
        count = np.zeros(self._starts[-1], np.int64)
        count[frames.cpu()] = np.concatenate([split.valid_pixels for split in self._splits])[frames.cpu()]
        is_integer = all(split.depth_is_integer for split in self._splits)
        size = int(count.sum()) * (4 if is_integer else 6)
        if size > MEMORY_FRACTION * get_free_memory(frames.device):
            log.info("Streaming %.1f GB of maps, which do not fit. `--depth-loss sketch` is much faster.", size / 1e9)
            return StreamingPixelLoader(self, frames.device)
        start, per_metre = count.cumsum() - count, np.ones(len(count), np.float32)
        y = torch.empty(-(-int(count.sum()) // WIDE_LOAD) * WIDE_LOAD, dtype=torch.float16, device=frames.device)
        depth = torch.empty_like(y, dtype=torch.uint16 if is_integer else torch.float32)

        def load_frame(frame: int) -> None:
            *maps, per_metre[frame] = self.read_pixels(frame)
            for target, values in zip((y, depth), maps, strict=True):
                target[start[frame] : start[frame] + count[frame]] = torch.tensor(values)

        for done, _ in enumerate(map_in_threads(load_frame, frames.tolist()), 1):
            progress("Load maps", done, len(frames))
        return InMemoryPixelLoader(
            Pixels(y, depth, None, *(torch.from_numpy(x).to(y.device) for x in (start, count, per_metre)))
        )


class StreamingPixelLoader:
    """Reads each batch's maps from the cache, a few batches ahead of the step that needs them."""

    def __init__(self, maps: MapReader, device: torch.device) -> None:
        self._maps, self._device = maps, device

    def iterate_batches(self, batches: Iterable[Tensor]) -> Iterator[tuple[Pixels, Tensor]]:
        pool = ThreadPoolExecutor(READER_THREADS)
        pending: deque[Future[tuple[Pixels, Tensor]]] = deque()
        try:
            for batch in batches:
                pending.append(pool.submit(self._pack_batch, batch))
                if len(pending) > READER_THREADS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _pack_batch(self, batch: Tensor) -> tuple[Pixels, Tensor]:
        frames, index = batch.unique(return_inverse=True)
        return Pixels.pack(*zip(*map(self._maps.read_pixels, frames.tolist()), strict=True)).to(self._device), index


def get_free_memory(device: torch.device) -> int:
    """Return the free bytes on `device`, within the memory limit of the process's control group."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
        for limit in (directory / "memory.max" for directory in (group, *group.parents)):
            if limit.exists() and (value := limit.read_text().strip()).isdigit():
                free = min(free, int(value) - psutil.Process().memory_info().rss)
    return free

"""The frames of a bag: their listing, and the pixels and depth of `<bag>#<topic>/<log time>`."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DepthcalError
from ..depth_io import make_depth
from ..manifest import Row
from ..paths import split_member
from ..types import Camera, Depth, Frame
from .bag import BagReader, open_bag_reader
from .bag_messages import decode_color, decode_depth
from .bag_topics import (
    ImageTopic,
    describe_topic,
    find_registration,
    is_assumed_registered,
    read_calibration,
    read_integer_depth_scale,
    select_topics,
)
from .pairing import MIN_PAIRED_FRACTION, make_skipped_rows
from .timestamps import pair_by_time

log = logging.getLogger(__name__)


def list_bag_rows(root: Path, path: str, focal: float | None) -> Iterator[Row]:
    """Yield the frames of all cameras in the bag at `root / path`, in time order, without decoding them.

    With `focal`, an unusable CameraInfo is not an error.
    """
    bag = open_bag_reader(root / path)
    topic_pairs = select_topics(bag)
    times = bag.read_times([topic.name for pair in topic_pairs for topic in pair])
    group = path.removesuffix("metadata.yaml").rstrip("/") or "."
    streams, entries = [], []
    skipped_rows: list[Row] = []
    for stream_index, (color, depth) in enumerate(topic_pairs):
        camera, depth_scale = _describe_stream(bag, color, depth, focal)
        streams.append((f"{path}#{color.name}/", f"{path}#{depth.name}/", camera, depth_scale))
        color_times, depth_times = (_remove_duplicate_times(times[topic.name]) for topic in (color, depth))
        pairs = np.array(_pair_messages(color_times, depth_times), int).reshape(-1, 2)
        stream_indices = np.full(len(pairs), stream_index)
        entries.append(np.column_stack([color_times[pairs[:, 0], 0], depth_times[pairs[:, 1], 0], stream_indices]))
        unpaired = (np.delete(found[:, 0], pairs[:, i]) for i, found in enumerate((color_times, depth_times)))
        images, depths = (
            [f"{prefix}{time}" for time in found] for prefix, found in zip(streams[-1], unpaired, strict=False)
        )
        skipped_rows += make_skipped_rows(root, len(pairs), images, depths)
    merged = np.concatenate(entries)
    for color_time, depth_time, stream_index in merged[np.argsort(merged[:, 0], kind="stable")]:
        image_prefix, depth_prefix, camera, depth_scale = streams[stream_index]
        frame = Frame(
            f"{image_prefix}{color_time}", f"{depth_prefix}{depth_time}", group, camera, depth_scale=depth_scale
        )
        yield Row(frame.image, frame)
    yield from skipped_rows


def read_bag_image(root: Path, image: str) -> np.ndarray:
    """Return the uint8 (H, W, 3) pixels of a colour message."""
    return _decode_member(root, image, decode_color)


def read_bag_image_size(root: Path, image: str) -> tuple[int, int]:
    """Return the (height, width) of the first image on the topic of `image`."""
    bag, topic, _ = _open_member(root, image)
    return _get_image_size(bag, topic)


def read_bag_depth(root: Path, frame: Frame, per_metre: float | None) -> Depth:
    """Return the depth of `frame`, registered to its colour camera if the bag shows that it is not."""
    depth = make_depth(_decode_member(root, frame.depth, decode_depth), per_metre, root / frame.depth)
    (bag, color_topic, _), depth_topic = _open_member(root, frame.image), _open_member(root, frame.depth)[1]
    if (key := ("registration", color_topic, depth_topic)) not in bag.derived_values:
        bag.derived_values[key] = find_registration(
            bag, describe_topic(bag, color_topic), describe_topic(bag, depth_topic)
        )
    registration = bag.derived_values[key]
    return registration.register_depth(depth, _get_image_size(bag, color_topic)) if registration else depth


def _describe_stream(
    bag: BagReader, color: ImageTopic, depth: ImageTopic, focal: float | None
) -> tuple[Camera | None, float]:
    """Return the intrinsics and the depth scale of one camera, and log what is used."""
    is_float = (
        _decode_message(bag, depth.name, bag.read_first_messages(depth.name, 1)[0], decode_depth).dtype.kind == "f"
    )
    depth_scale = 1.0 if is_float else read_integer_depth_scale(bag, depth)
    note = ", reprojected into the colour camera" if find_registration(bag, color, depth) else ""
    log.info("%s: colour from %s, depth from %s (%s)%s.", bag.path.name, color.name, depth.name, depth.encoding, note)
    if is_assumed_registered(bag, color, depth):
        message = "%s: nothing shows that %s is registered to %s. If it is not, record the aligned depth topic."
        log.warning(message, bag.path.name, depth.name, color.name)
    if not (calibration := read_calibration(bag, color)):
        return None, depth_scale
    size = _get_image_size(bag, color.name)
    try:
        camera = calibration.fit_to_image(size)
    except DepthcalError as error:
        if focal:
            return None, depth_scale
        raise DepthcalError(f"{bag.path}: {error}") from error
    if not focal:
        calibration.log_usage(bag.path.name, camera, size)
    return camera, depth_scale


def _remove_duplicate_times(times: np.ndarray) -> np.ndarray:
    return times[np.unique(times[:, 0], return_index=True)[1]]


def _pair_messages(color_times: np.ndarray, depth_times: np.ndarray) -> list[tuple[int, int]]:
    """Pair by header stamp, which is the capture time. Use the log time if the stamps are unset or on two clocks."""
    for column in (1, 0):
        origin = color_times[0, column]
        pairs = pair_by_time((color_times[:, column] - origin) / 1e9, (depth_times[:, column] - origin) / 1e9)
        if len(pairs) > MIN_PAIRED_FRACTION * min(len(color_times), len(depth_times)):
            break
    return pairs


def _open_member(root: Path, path: str) -> tuple[BagReader, str, int]:
    file, member = split_member(path)
    topic, _, log_time = member.rpartition("/")
    return open_bag_reader(root / file), topic, int(log_time)


def _decode_member(root: Path, path: str, decode: Callable[[Any], np.ndarray]) -> np.ndarray:
    bag, topic, log_time = _open_member(root, path)
    return _decode_message(bag, topic, bag.read_message(topic, log_time), decode)


def _decode_message(bag: BagReader, topic: str, message: Any, decode: Callable[[Any], np.ndarray]) -> np.ndarray:
    try:
        return decode(message)
    except Exception as error:  # each decoder has its own exception types
        raise DepthcalError(f"{bag.path}: a message on {topic} cannot be decoded: {error}") from error


def _get_image_size(bag: BagReader, topic: str) -> tuple[int, int]:
    if (key := ("size", topic)) not in bag.derived_values:
        describe_topic(bag, topic)
        bag.derived_values[key] = _decode_message(bag, topic, bag.read_first_messages(topic, 1)[0], decode_color).shape[
            :2
        ]
    return bag.derived_values[key]

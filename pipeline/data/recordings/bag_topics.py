"""The selection of a bag's colour and depth topics, and the calibration that belongs to them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from ...errors import DepthcalError
from ..file_names import is_registered, split_words
from ..geometry import make_rigid_transform
from ..intrinsics.calibration import CameraCalibration
from .bag import BagReader
from .bag_messages import get_encoding
from .registration import DepthRegistration, has_same_view

_TRANSPORT_SUFFIX = re.compile(r"/compressed(Depth)?$")
_DEPTH_ENCODING = re.compile(r"16uc1|32fc1|64fc1|16sc1|32sc1|.*compresseddepth")
_OTHER_SENSOR_WORDS = frozenset(("ir", "confidence", "conf", "disparity", "amplitude", "intensity", "thermal", "mask"))
_STREAM_WORDS = frozenset(
    [
        "color",
        "colour",
        "rgb",
        "depth",
        "image",
        "images",
        "raw",
        "rect",
        "rectified",
        "aligned",
        "registered",
        "to",
        "hd",
        "qhd",
        "sd",
        "compressed",
        "mono",
        "data",
    ]
)
_MAX_TRANSFORM_MESSAGES = 200


class MissingTopicError(DepthcalError):
    """The bag has no colour topic or no depth topic."""


@dataclass(frozen=True)
class ImageTopic:
    """A topic of Image or CompressedImage messages, described by its first message."""

    name: str
    encoding: str
    frame_id: str

    @property
    def words(self) -> list[str]:
        return split_words(self.name)

    @property
    def camera_words(self) -> list[str]:
        """The words that distinguish one camera of a rig from another."""
        return [word for word in self.words if word not in _STREAM_WORDS]

    @property
    def is_depth(self) -> bool:
        if _OTHER_SENSOR_WORDS.intersection(self.words):
            return False
        is_named_depth = "depth" in self.words and not re.search("(rgb|color)_to_depth", self.name)
        return bool(_DEPTH_ENCODING.match(self.encoding)) or (
            is_named_depth and self.encoding.startswith(("mono16", "png"))
        )

    @property
    def is_color(self) -> bool:
        is_visualization = "depth" in self.words and not {"rgb", "color"} & set(
            self.words[self.words.index("depth") :][1:]
        )
        is_annotation = not {"confidence", "conf", "disparity", "mask"}.isdisjoint(self.words)
        return not (self.is_depth or is_annotation or is_visualization or _DEPTH_ENCODING.match(self.encoding))


def describe_topic(bag: BagReader, name: str) -> ImageTopic:
    """Return the description of the image topic `name`."""
    if not (messages := bag.read_first_messages(name, 1)):
        raise DepthcalError(f"{bag.path} has no messages on {name}.")
    return ImageTopic(name, get_encoding(messages[0]), messages[0].header.frame_id.lstrip("/"))


def select_topics(bag: BagReader) -> list[tuple[ImageTopic, ImageTopic]]:
    """Return the (colour, depth) topics of each camera. Registered and uncompressed topics are preferred."""
    topics = [describe_topic(bag, name) for name in bag.list_topics("Image", "CompressedImage")]
    colors, depths = [topic for topic in topics if topic.is_color], [topic for topic in topics if topic.is_depth]
    if not (colors and depths):
        found = ", ".join(f"{topic.name} ({topic.encoding})" for topic in topics) or "none"
        raise MissingTopicError(
            f"{bag.path} has no {'depth' if colors else 'colour'} topic. Expected sensor_msgs Image or CompressedImage "
            f"topics with colour and with 16UC1 or 32FC1 depth. Its image topics are: {found}."
        )
    pairs = [(min(colors, key=lambda color: _rank_color_topic(color, depth)), depth) for depth in depths]
    selected: dict[tuple[str, ...], tuple[ImageTopic, ImageTopic]] = {}
    for color, depth in sorted(pairs, key=lambda pair: _rank_depth_topic(*pair)):
        selected.setdefault((color.frame_id, *color.camera_words), (color, depth))
    return sorted(selected.values(), key=lambda pair: pair[0].name)


def _count_shared_words(first: list[str], second: list[str]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def _rank_color_topic(color: ImageTopic, depth: ImageTopic) -> tuple[int, ...]:
    return (
        color.encoding.startswith(("mono", "8uc1")),
        -_count_shared_words(color.camera_words, depth.camera_words),
        color.frame_id != depth.frame_id,
        "depth" in color.words,
        "right" in color.words,
        -_count_shared_words(color.words, depth.words),
        "rect" not in color.words,
        color.encoding.startswith("bayer"),
        "compressed" in color.words,
        len(color.name),
    )


def _rank_depth_topic(color: ImageTopic, depth: ImageTopic) -> tuple[int, ...]:
    return (
        -_count_shared_words(color.camera_words, depth.camera_words),
        not _is_named_registered(depth),
        color.frame_id != depth.frame_id,
        "compressed" in depth.words,
        "rect" not in depth.words,
        len(depth.name),
    )


def _is_named_registered(depth: ImageTopic) -> bool:
    return is_registered(depth.name) and not re.search("to_(infra|ir|fisheye)", depth.name)


def read_calibration(bag: BagReader, topic: ImageTopic) -> CameraCalibration | None:
    """Return the first calibrated CameraInfo of `topic`'s camera: P for a rectified topic, else K."""
    for name, message in _iterate_camera_info(bag, topic):
        matrix, projection, distortion = (
            getattr(message, key if hasattr(message, key) else key.upper())
            for key in "kpd"  # upper case in ROS 1
        )
        size = (message.height, message.width) if message.height and message.width else None
        if "rect" in topic.words and projection[0]:
            return CameraCalibration(name, tuple(projection.reshape(3, 4)[:, :3].ravel().tolist()), size)
        if matrix[0] or matrix[4]:
            model = message.distortion_model
            return CameraCalibration(name, tuple(matrix.tolist()), size, "", model, tuple(distortion.tolist()))
    return None


def _iterate_camera_info(bag: BagReader, topic: ImageTopic) -> Iterator[tuple[str, Any]]:
    """Yield the first message of the CameraInfo topics beside `topic`, then of others of its camera and frame."""
    base_name = _TRANSPORT_SUFFIX.sub("", topic.name)
    namespace = posixpath.dirname(base_name).rstrip("/")
    realsense_name = f"{posixpath.dirname(namespace)}/info/camera_info"
    names = bag.list_topics("CameraInfo")
    for name in (f"{base_name}/camera_info", f"{namespace}/camera_info", realsense_name):
        if name in names:
            yield name, bag.read_first_messages(name, 1)[0]
    for name in names:
        candidate = ImageTopic(name, "", "")
        is_same_camera = len(names) == 1 or candidate.camera_words[: len(topic.camera_words)] == topic.camera_words
        if is_same_camera and ("depth" not in candidate.words or _is_named_registered(candidate)):
            (message,) = bag.read_first_messages(name, 1)
            if message.header.frame_id.lstrip("/") == topic.frame_id:
                yield name, message


def read_integer_depth_scale(bag: BagReader, depth: ImageTopic) -> float:
    """Return the stored units per metre of integer depth: RealSense Viewer's option, else ROS's millimetres."""
    sensor = "/".join(depth.name.split("/")[:3])
    for name in bag.list_topics("Float32"):
        if re.fullmatch(rf"{re.escape(sensor)}/option/Depth.Units/value", name):
            return float(f"{1 / bag.read_first_messages(name, 1)[0].data:.6g}")
    return 1000.0


def find_registration(bag: BagReader, color: ImageTopic, depth: ImageTopic) -> DepthRegistration | None:
    """Return the reprojection of `depth` into the colour camera, or None if none is needed or nothing shows a need."""
    if _is_named_registered(depth):
        return None
    color_calibration, depth_calibration = read_calibration(bag, color), read_calibration(bag, depth)
    if not (color_calibration and depth_calibration):
        return None
    transform = _read_realsense_transform(bag, color, depth)
    if transform is None:
        transform = _read_tf_transform(bag, color.frame_id, depth.frame_id)
    if has_same_view(color_calibration, depth_calibration) and (transform is None or np.allclose(transform, np.eye(4))):
        return None
    if transform is None:
        raise DepthcalError(
            f"{bag.path}: {depth.name} is not registered to {color.name} (their CameraInfo differ), and there is "
            f"no transform from {depth.frame_id!r} to {color.frame_id!r}. Record aligned depth or /tf_static."
        )
    return DepthRegistration(depth_calibration, color_calibration, transform)


def is_assumed_registered(bag: BagReader, color: ImageTopic, depth: ImageTopic) -> bool:
    """Return whether the bag has no evidence either way that `depth` is registered to `color`."""
    if _is_named_registered(depth) or (color.frame_id and color.frame_id == depth.frame_id):
        return False
    return not (read_calibration(bag, color) and read_calibration(bag, depth))


def _convert_transform(message: Any) -> np.ndarray:
    rotation, translation = message.rotation, message.translation
    return make_rigid_transform(
        (rotation.w, rotation.x, rotation.y, rotation.z), (translation.x, translation.y, translation.z)
    )


def _read_realsense_transform(bag: BagReader, color: ImageTopic, depth: ImageTopic) -> np.ndarray | None:
    """RealSense Viewer stores the transform from a reference stream to each stream."""
    transforms = []
    for topic in (color, depth):
        prefix = topic.name.removesuffix("/image/data") + "/tf/"
        if not (names := [name for name in bag.list_topics("Transform") if name.startswith(prefix)]):
            return None
        transforms.append(_convert_transform(bag.read_first_messages(names[0], 1)[0]))
    return transforms[0] @ np.linalg.inv(transforms[1])


def _read_tf_transform(bag: BagReader, target_frame: str, source_frame: str) -> np.ndarray | None:
    """Return the (4, 4) transform of points from `source_frame` to `target_frame`, or None if tf does not join them."""
    if target_frame == source_frame:
        return np.eye(4)
    parents: dict[str, tuple[str, np.ndarray]] = {}
    for name in sorted(bag.list_topics("TFMessage", "tfMessage"), reverse=True):  # /tf_static before /tf
        for message in bag.read_first_messages(name, _MAX_TRANSFORM_MESSAGES):
            for link in message.transforms:
                parent = link.header.frame_id.lstrip("/"), _convert_transform(link.transform)
                parents.setdefault(link.child_frame_id.lstrip("/"), parent)

    def find_root(frame: str) -> tuple[str, np.ndarray]:
        transform = np.eye(4)
        for _ in parents:  # bounds the walk if the links form a cycle
            if frame in parents:
                frame, to_parent = parents[frame]
                transform = to_parent @ transform
        return frame, transform

    (target_root, target_to_root), (source_root, source_to_root) = find_root(target_frame), find_root(source_frame)
    return np.linalg.inv(target_to_root) @ source_to_root if target_root == source_root else None

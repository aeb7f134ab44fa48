"""Thread-safe access to the messages of a ROS 1 bag, a ROS 2 bag or an MCAP file, through `rosbags`."""

import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DepthcalError
from .open_files import cache_open_files

BAG_SUFFIXES = (".bag", ".db3", ".mcap")
_STORAGE_SUFFIXES = (".db3", ".mcap", ".zstd")
_STAMP_OFFSET = 4
"""A header's stamp follows the sequence number in ROS 1, and the CDR encapsulation in ROS 2."""
_REALSENSE_TRAILER_SIZE = 4
"""librealsense appends a float32 `depth_units` to the standard Image message."""


def list_storage_files(directory: Path) -> list[str]:
    """Return the names of the files that hold the messages of a ROS 2 bag."""
    return sorted(path.name for path in directory.iterdir() if path.suffix in _STORAGE_SUFFIXES and path.name[0] != ".")


class BagReader:
    """An open bag. A message is identified by its topic and its log time in nanoseconds."""

    def __init__(self, path: Path) -> None:
        """`path` is a file with one of `BAG_SUFFIXES`, or the metadata.yaml of a ROS 2 bag."""
        from rosbags import rosbag1, rosbag2

        self.path = path.parent if path.name == "metadata.yaml" else path
        self._is_ros1 = path.suffix.lower() == ".bag"
        self._lock = threading.RLock()
        with self.wrap_errors():
            self._reader: Any = rosbag1.Reader(path) if self._is_ros1 else rosbag2.Reader(self.path)
            self._reader.open()
        weakref.finalize(self, self._reader.close)
        self._connections: dict[str, list[Any]] = defaultdict(list)
        for connection in self._reader.connections:
            if connection.msgcount:
                self._connections[connection.topic].append(connection)
        self.message_types = {topic: found[0].msgtype.rpartition("/")[2] for topic, found in self._connections.items()}
        """The type of each topic that has messages, without its package: `Image`."""
        self.derived_values: dict[tuple[str, ...], Any] = {}
        """A cache for values that callers compute from the bag, such as the image size of a topic."""

    def list_topics(self, *message_types: str) -> list[str]:
        """Return the sorted topics that have one of `message_types`."""
        return sorted(topic for topic, name in self.message_types.items() if name in message_types)

    def read_message(self, topic: str, log_time: int) -> Any:
        """Return the deserialized message of `topic` at `log_time`."""
        if not (messages := self.read_first_messages(topic, 1, log_time, log_time + 1)):
            raise DepthcalError(f"{self.path} has no message on {topic} at time {log_time}.")
        return messages[0]

    def read_first_messages(
        self, topic: str, count: int, start: int | None = None, stop: int | None = None
    ) -> list[Any]:
        """Return up to `count` deserialized messages of `topic`, with log times from `start` and before `stop`."""
        if topic not in self.message_types:
            return []
        with self.wrap_errors():
            with self._lock, closing(self._reader.messages(self._connections[topic], start, stop)) as messages:
                records = list(islice(messages, count))
            return [self._deserialize_message(data, connection) for connection, _, data in records]

    def read_times(self, topics: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the int64 (N, 2) log time and header stamp of each topic's messages, without deserializing them."""
        times: dict[str, list[tuple[int, int]]] = {topic: [] for topic in topics}
        connections = [connection for topic in times for connection in self._connections[topic]]
        with self.wrap_errors(), self._lock:
            for connection, log_time, data in self._reader.messages(connections):
                layout = "<II" if self._is_ros1 or data[1] else ">II"
                seconds, nanoseconds = struct.unpack_from(layout, data, _STAMP_OFFSET)
                times[connection.topic].append((log_time, seconds * 10**9 + nanoseconds))
        return {topic: np.array(pairs, np.int64).reshape(-1, 2) for topic, pairs in times.items()}

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Convert the errors of a corrupt bag or message to `DepthcalError`."""
        try:
            yield
        except DepthcalError:
            raise
        except Exception as error:  # rosbags lets the errors of struct, SQLite and the decompressors through
            raise DepthcalError(
                f"{self.path} cannot be read as a ROS bag: {str(error).rstrip('.')}. If the recording was interrupted, "
                "repair it with `rosbag reindex`, `ros2 bag reindex` or `mcap recover`."
            ) from error

    def _deserialize_message(self, data: bytes, connection: Any) -> Any:
        from rosbags.serde import SerdeError

        typestore = _get_typestore(self._is_ros1)
        message_type = connection.msgtype.replace("tf/msg/tfMessage", "tf2_msgs/msg/TFMessage")
        with _TYPESTORE_LOCK:
            if not self._is_ros1:
                return typestore.deserialize_cdr(data, message_type)
            try:
                return typestore.deserialize_ros1(data, message_type)
            except SerdeError:
                return typestore.deserialize_ros1(data[:-_REALSENSE_TRAILER_SIZE], message_type)


_TYPESTORE_LOCK = threading.Lock()
"""A type store generates its deserializers on first use."""


@cache
def _get_typestore(is_ros1: bool) -> Any:
    """Return the standard message types. A bag's own definitions are not parsed, since none of them is needed."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if "tf2_msgs/msg/TFMessage" not in typestore.types:
        typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return typestore


def _list_dependencies(path: Path) -> list[Path]:
    return [path.with_name(name) for name in list_storage_files(path.parent)] if path.name == "metadata.yaml" else []


open_bag_reader = cache_open_files(BagReader, _list_dependencies)

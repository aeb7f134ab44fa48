"""A writer of small ROS 1 and ROS 2 bags."""

import io
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_TIME = 1_700_000_000 * 10**9
FRAME_PERIOD = 33_333_333


@cache
def load_typestore(is_ros1):
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if "tf2_msgs/msg/TFMessage" not in typestore.types:
        typestore.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", "tf2_msgs/msg/TFMessage"))
    return typestore


def encode_png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


class BagBuilder:
    """Frame `index` is stamped at its capture time, and logged `latency` nanoseconds later."""

    def __init__(self, is_ros1):
        self.is_ros1, self.typestore, self.records = is_ros1, load_typestore(is_ros1), []

    def make_message(self, name, *values, **fields):
        package, name = name.split("/")
        return self.typestore.types[f"{package}/msg/{name}"](*values, **fields)

    def make_header(self, index, frame_id):
        stamp = self.make_message("builtin_interfaces/Time", *divmod(START_TIME + index * FRAME_PERIOD, 10**9))
        return self.make_message("std_msgs/Header", *[0] * self.is_ros1, stamp, frame_id)

    def make_transform(self, translation, rotation=(0, 0, 0, 1)):
        parts = (
            self.make_message("geometry_msgs/Vector3", *translation),
            self.make_message("geometry_msgs/Quaternion", *rotation),
        )
        return self.make_message("geometry_msgs/Transform", *parts)

    def add_message(self, topic, message, index=0, latency=0, trailer=b""):
        serialize = self.typestore.serialize_ros1 if self.is_ros1 else self.typestore.serialize_cdr
        data = bytes(serialize(message, message.__msgtype__)) + trailer
        self.records.append((START_TIME + index * FRAME_PERIOD + latency, topic, message.__msgtype__, data))

    def add_image(self, topic, index, array, encoding, frame_id="color", padding=0, **options):
        rows = np.pad(np.ascontiguousarray(array).view("u1").reshape(len(array), -1), ((0, 0), (0, padding)))
        values = *array.shape[:2], encoding, int(array.dtype.byteorder == ">"), rows.shape[1], rows.ravel()
        self.add_message(
            topic, self.make_message("sensor_msgs/Image", self.make_header(index, frame_id), *values), index, **options
        )

    def add_compressed_image(self, topic, index, data, format_name):
        values = self.make_header(index, "color"), format_name, np.frombuffer(data, "u1")
        self.add_message(topic, self.make_message("sensor_msgs/CompressedImage", *values), index)

    def add_camera_info(self, topic, focal, size=(24, 32), frame_id="color", model="plumb_bob", rectified_focal=None):
        def make_matrix(focal):
            return np.array([[focal, 0, (size[1] - 1) / 2], [0, focal, (size[0] - 1) / 2], [0, 0, 1]])

        projection = np.pad(make_matrix(rectified_focal or focal), ((0, 0), (0, 1)))
        matrices = np.zeros(5), make_matrix(focal).ravel(), np.eye(3).ravel(), projection.ravel()
        region = self.make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        values = self.make_header(0, frame_id), *size, model, *matrices, 0, 0, region
        self.add_message(topic, self.make_message("sensor_msgs/CameraInfo", *values))

    def add_static_transform(self, parent, child, transform):
        link = self.make_message("geometry_msgs/TransformStamped", self.make_header(0, parent), child, transform)
        self.add_message("/tf_static", self.make_message("tf2_msgs/TFMessage", [link]))


@contextmanager
def write_bag(path, storage="sqlite3", compression=None):
    """Yield a `BagBuilder`. A path that ends in .bag gives ROS 1, and any other a ROS 2 directory."""
    yield (builder := BagBuilder(path.suffix == ".bag"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if builder.is_ros1:
        writer = rosbag1.Writer(path)
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for log_time, topic, message_type, data in sorted(builder.records, key=lambda record: record[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message_type, typestore=builder.typestore)
            writer.write(connections[topic], log_time, data)

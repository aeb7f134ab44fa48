import logging
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest

from depthcal.data import Camera, Frame, find_splits, get_output_name, list_frame_files, load_image, write_manifest
from depthcal.data.recordings import bag_frames
from depthcal.errors import DepthcalError
from tests.data.bag_files import FRAME_PERIOD, encode_png, write_bag
from tests.data.files import find_all_frames, load_metres, make_image, write_frames

SIZE = (24, 32)
COLOR, DEPTH = "/camera/color/image_raw", "/camera/aligned_depth_to_color/image_raw"
RAW_DEPTH = "/camera/depth/image_rect_raw"


def make_depth(index):
    """Millimetres, with a hole."""
    values = (2000 + index + 40 * np.indices(SIZE).sum(axis=0)).astype("u2")
    values[3:6, 5:20] = 0
    return values


def add_frames(bag, count=5, color=COLOR, depth=DEPTH, first_seed=0, **depth_options):
    for index in range(count):
        bag.add_image(color, index, make_image(SIZE, first_seed + index), "rgb8")
        bag.add_image(depth, index, make_depth(first_seed + index), "16UC1", **depth_options)


def read_bag(root, **options):
    return find_all_frames(root, depth_scale=None, **options)


def check_frames(split, seeds):
    assert len(split.frames) == len(seeds)
    for index, seed in enumerate(seeds):
        np.testing.assert_array_equal(load_image(split, Frame(split.frames[index].image, "")), make_image(SIZE, seed))
        np.testing.assert_allclose(load_metres(split, index), make_depth(seed) / 1000, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "root"),
    [
        ("run.bag", {}, "run.bag"),
        ("run.bag", {"compression": "LZ4"}, ""),
        ("run", {}, "run"),
        ("run", {}, "run/run.db3"),
        ("run", {"compression": "FILE"}, ""),
        ("run", {"compression": "MESSAGE"}, "run/metadata.yaml"),
        ("run", {"storage": "mcap"}, ""),
        ("run", {"storage": "mcap", "compression": "STORAGE"}, "run/run.mcap"),
    ],
)
def test_every_container_gives_the_same_frames_and_is_not_modified(tmp_path, name, options, root):
    with write_bag(tmp_path / "data" / name, **options) as bag:
        add_frames(bag)
        bag.add_camera_info("/camera/color/camera_info", 60, (48, 64))
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train, test = find_splits("mycam", tmp_path / "data" / root)
    check_frames(train, range(4))
    check_frames(test, [4])
    assert (train.frames[0].camera, train.depth_scale) == (Camera(30, 30, 15.5, 11.5), 1000)
    assert max(filter(lambda path: path.is_file() and path.suffix != ".yaml", files)) in list_frame_files(
        test, test.frames[0]
    )
    assert len({get_output_name(frame.image) for frame in train.frames}) == 4
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert find_splits("mycam", test.root, split_file=write_manifest(test, tmp_path / "manifests")) == [test]


def encode_rvl(values):
    numbers, previous = [0] * bool(values.flat[0]), 0
    for is_measured, run in groupby(values.ravel().tolist(), bool):
        numbers.append(len(run := list(run)))
        for value in run if is_measured else ():
            numbers.append(2 * abs(value - previous) - (value < previous))
            previous = value
    digits = "".join(
        f"{int(digit) + 8 * (position < len(f'{number:o}') - 1):x}"
        for number in [*numbers, 0]
        for position, digit in enumerate(f"{number:o}"[::-1])
    )
    words = [int(digits[start : start + 8].ljust(8, "0"), 16) for start in range(0, len(digits), 8)]
    return struct.pack(f"<II{len(words)}I", *values.shape[::-1], *words)


def add_quantized_inverse_depth(bag, millimetres):
    scale, offset = 100 * 101, 1 - 100 * 101 / 10
    quantized = np.where(millimetres > 0, np.rint(scale / np.maximum(millimetres / 1000, 1) + offset), 0).astype("u2")
    data = struct.pack("<iff", 0, scale, offset) + encode_png(quantized)
    bag.add_compressed_image(f"{DEPTH}/compressedDepth", 0, data, "32FC1; compressedDepth png")


@pytest.mark.parametrize(
    "add_depth",
    [
        lambda bag, values: bag.add_image(DEPTH, 0, values.astype(">u2"), "mono16", padding=6),
        lambda bag, values: bag.add_image(DEPTH, 0, np.where(values, values / 1000, np.nan).astype("f4"), "32FC1"),
        lambda bag, values: bag.add_compressed_image(
            DEPTH, 0, bytes(12) + encode_png(values), "16UC1; compressedDepth"
        ),
        lambda bag, values: bag.add_compressed_image(DEPTH, 0, encode_png(values), "16UC1; png compressed"),
        lambda bag, values: bag.add_compressed_image(
            DEPTH, 0, bytes(12) + encode_rvl(values), "16UC1; compressedDepth rvl"
        ),
        add_quantized_inverse_depth,
    ],
)
def test_depth_encodings(tmp_path, add_depth):
    with write_bag(tmp_path / "run.bag") as bag:
        bag.add_image(COLOR, 0, make_image(SIZE), "rgb8")
        add_depth(bag, make_depth(0))
    np.testing.assert_allclose(load_metres(read_bag(tmp_path)), make_depth(0) / 1000, atol=1e-3)


ORANGE = np.tile(np.array([200, 100, 50], "u1"), (*SIZE, 1))
ORANGE_YUYV = np.tile(np.array([[123, 91], [123, 175]], "u1"), (SIZE[0], SIZE[1] // 2, 1))  # ITU-R BT.601


@pytest.mark.parametrize(
    ("encoding", "stored"),
    [
        ("bgr8", ORANGE[..., ::-1]),
        ("bgra8", np.pad(ORANGE[..., ::-1], ((0, 0), (0, 0), (0, 1)))),
        ("rgb16", ORANGE * np.uint16(257)),
        ("bayer_rggb8", np.tile(np.array([[200, 100], [100, 50]], "u1"), (12, 16))),
        ("bayer_gbrg8", np.tile(np.array([[100, 50], [200, 100]], "u1"), (12, 16))),
        ("yuv422_yuy2", ORANGE_YUYV),
        ("yuv422", ORANGE_YUYV[..., ::-1]),
        ("rgb8; png compressed bgr8", encode_png(ORANGE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_colour_encodings(tmp_path, encoding, stored):
    with write_bag(tmp_path / "run.bag") as bag:
        (bag.add_compressed_image if "compressed" in encoding else bag.add_image)(COLOR, 0, stored, encoding)
        bag.add_image(DEPTH, 0, make_depth(0), "16UC1")
    split = read_bag(tmp_path)
    np.testing.assert_allclose(load_image(split, split.frames[0]).astype(int), ORANGE, atol=2)


def test_messages_pair_by_header_stamp_and_dropped_frames_are_counted(tmp_path):
    with write_bag(tmp_path / "run.bag") as bag:
        add_frames(bag, 6, latency=FRAME_PERIOD + 1000)
        del bag.records[5]
    split = read_bag(tmp_path)
    check_frames(split, [0, 1, 3, 4, 5])
    assert split.excluded == 1


def test_aligned_depth_is_preferred_and_other_sensors_are_ignored(tmp_path, caplog):
    with write_bag(tmp_path / "run.bag") as bag:
        add_frames(bag, 2)
        for topic, array, encoding in (
            (RAW_DEPTH, make_depth(50), "16UC1"),
            ("/camera/ir/image_raw", make_depth(60), "16UC1"),
            ("/camera/infra1/image_rect_raw", make_image(SIZE)[..., 0], "mono8"),
            ("/camera/depth/colorized", make_image(SIZE, 9), "rgb8"),
        ):
            bag.add_image(topic, 0, array, encoding, "depth")
        bag.add_compressed_image(f"{COLOR}/compressed", 0, encode_png(ORANGE), "png")
        bag.add_camera_info("/camera/depth/camera_info", 20, frame_id="depth")
        bag.add_camera_info("/camera/aligned_depth_to_color/camera_info", 30)
    with caplog.at_level(logging.INFO):
        split = read_bag(tmp_path)
    check_frames(split, [0, 1])
    assert split.frames[0].camera.fx == 30
    assert f"colour from {COLOR}, depth from {DEPTH}" in caplog.text and caplog.text.count("Intrinsics of") == 1


def test_each_camera_of_a_rig_has_its_own_depth_intrinsics_and_stride(tmp_path):
    with write_bag(tmp_path / "run.bag") as bag:
        for name, first_seed, focal in (("front", 0, 30), ("rear", 10, 40)):
            add_frames(bag, 5, f"/{name}/rgb/image_rect_color", f"/{name}/depth_registered/image_raw", first_seed)
            bag.add_camera_info(f"/{name}/rgb/camera_info", 99, rectified_focal=focal)
    train, test = find_splits("mycam", tmp_path, every=2)
    check_frames(train, [0, 10, 2, 12])
    check_frames(test, [4, 14])
    assert [frame.camera.fx for frame in test.frames] == [30, 40]


def test_every_decodes_only_the_selected_frames(tmp_path, monkeypatch):
    with write_bag(tmp_path / "run.bag") as bag:
        add_frames(bag, 12)
    decoded, decode_depth = set(), bag_frames.decode_depth
    monkeypatch.setattr(bag_frames, "decode_depth", lambda m: decoded.add(m.header.stamp.nanosec) or decode_depth(m))
    check_frames(read_bag(tmp_path, every=5), [0, 5, 10])
    assert decoded == {0, 5 * FRAME_PERIOD, 10 * FRAME_PERIOD}


def render_two_planes(focal, camera_x, size=SIZE):
    """Return the millimetres of a 1 m square at 2 m, before a wall at 4 m, for a camera at (camera_x, 0, 0)."""
    rows, columns = np.indices(size)
    x, y = (columns - (size[1] - 1) / 2) / focal * 2 + camera_x, (rows - (size[0] - 1) / 2) / focal * 2
    return np.where(np.maximum(abs(x), abs(y)) < 0.5, 2000, 4000).astype("u2")


def check_registered(split):
    """The colour camera is at the origin. Its image is 64x48, and depth was measured at half that focal length."""
    metres, expected = load_metres(split), render_two_planes(24, 0) / 1000
    assert 0.9 < (metres > 0).mean() < 1
    np.testing.assert_array_equal(metres[metres > 0], expected[metres > 0])


def test_raw_depth_is_registered_with_tf_static(tmp_path):
    for name in ("with_tf", "without_tf"):
        with write_bag(tmp_path / name) as bag:
            bag.add_image(COLOR, 0, make_image((48, 64)), "rgb8")
            bag.add_image(RAW_DEPTH, 0, render_two_planes(24, 1 / 3, (32, 48)), "16UC1", "depth")
            bag.add_camera_info("/camera/color/camera_info", 48, (48, 64))
            bag.add_camera_info("/camera/depth/camera_info", 24, (32, 48), "depth")
            if name == "with_tf":  # REP 103: the optical x axis is the body's -y axis
                bag.add_static_transform("body", "color", bag.make_transform((0, 0.1, 0), (-0.5, 0.5, -0.5, 0.5)))
                bag.add_static_transform(
                    "body", "depth", bag.make_transform((0, 0.1 - 1 / 3, 0), (-0.5, 0.5, -0.5, 0.5))
                )
    check_registered(read_bag(tmp_path / "with_tf"))
    with pytest.raises(DepthcalError, match=f"{RAW_DEPTH} is not registered.*/tf_static"):
        read_bag(tmp_path / "without_tf")


def test_realsense_viewer_recording(tmp_path):
    color, depth = "/device_0/sensor_1/Color_0", "/device_0/sensor_0/Depth_0"
    with write_bag(tmp_path / "run.bag", compression="LZ4") as bag:
        bag.add_image(f"{color}/image/data", 0, make_image((48, 64)), "rgb8", "0", trailer=bytes(4))
        bag.add_image(
            f"{depth}/image/data", 0, render_two_planes(24, 1 / 3, (32, 48)) * 4, "mono16", "0", trailer=bytes(4)
        )
        bag.add_image("/device_0/sensor_0/Infrared_1/image/data", 0, make_image(SIZE)[..., 0], "8UC1", "0")
        bag.add_camera_info(f"{color}/info/camera_info", 48, (48, 64), "", "Inverse Brown Conrady")
        bag.add_camera_info(f"{depth}/info/camera_info", 24, (32, 48), "", "Brown Conrady")
        bag.add_message(f"{color}/tf/0", bag.make_transform((1 / 3, 0, 0)))
        bag.add_message(f"{depth}/tf/0", bag.make_transform((0, 0, 0)))
        bag.add_message("/device_0/sensor_0/option/Depth Units/value", bag.make_message("std_msgs/Float32", 0.00025))
    check_registered(read_bag(tmp_path))


def test_depth_without_evidence_of_registration_is_a_warning(tmp_path, caplog):
    with write_bag(tmp_path / "run.bag") as bag:
        add_frames(bag, 1, depth=RAW_DEPTH, frame_id="depth")
    check_frames(read_bag(tmp_path), [0])
    assert f"nothing shows that {RAW_DEPTH} is registered" in caplog.text


def test_fisheye_camera_info_is_refused_unless_focal_is_given(tmp_path):
    with write_bag(tmp_path / "run.bag") as bag:
        add_frames(bag, 1)
        bag.add_camera_info("/camera/color/camera_info", 12, model="equidistant")
    with pytest.raises(DepthcalError, match=r"run\.bag.*camera_info.*equidistant"):
        read_bag(tmp_path)
    assert read_bag(tmp_path, focal=30).frames[0].camera == Camera(30, 30)


def test_bag_without_depth_lists_its_topics_or_is_skipped_beside_others(tmp_path):
    with write_bag(tmp_path / "a.bag") as bag:
        bag.add_image(COLOR, 0, make_image(SIZE), "rgb8")
    with pytest.raises(DepthcalError, match=rf"a\.bag has no depth topic.*{COLOR} \(rgb8\)"):
        read_bag(tmp_path)
    with write_bag(tmp_path / "b.bag") as bag:
        add_frames(bag, 2)
    check_frames(read_bag(tmp_path), [0, 1])
    assert len(find_all_frames(write_frames(tmp_path, "abc")).frames) == 3


@pytest.mark.parametrize(("name", "storage", "file"), [("a.bag", "", "a.bag"), ("a", "mcap", "a/a.mcap")])
def test_truncated_bag_names_the_repair(tmp_path, name, storage, file):
    with write_bag(tmp_path / name, storage) as bag:
        add_frames(bag)
    read_bag(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:9000])
    with pytest.raises(DepthcalError, match=r"cannot be read as a ROS bag.*reindex"):
        read_bag(tmp_path)


@pytest.mark.parametrize(("name", "storage"), [("a.bag", ""), ("a", "mcap"), ("a", "sqlite3")])
def test_threads_share_one_bag(tmp_path, name, storage):
    with write_bag(tmp_path / name, storage) as bag:
        add_frames(bag, 8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_frames, [read_bag(tmp_path)] * 4, [range(8)] * 4))


@pytest.mark.integration
def test_another_process_reads_a_pickled_split(tmp_path):
    with write_bag(tmp_path / "run") as bag:
        add_frames(bag)
    code = "import pickle, sys, depthcal.data as data; split = pickle.load(sys.stdin.buffer)\n"
    code += "print(data.load_depth(split, split.frames[3]).values[0, 0])"
    assert int(subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(read_bag(tmp_path)))) == 2003

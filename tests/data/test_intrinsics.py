"""Calibration files of one camera: 64x48 pixels, fx 60, fy 62, principal point (31.5, 23.5)."""

import logging
import math
import struct
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from depthcal.data import Camera
from depthcal.data.intrinsics.files import read_calibration_file
from depthcal.errors import DepthcalError
from tests.data.files import find_all_frames, make_image, save_array, write_frames, write_pair, write_text

CAMERA = (60, 62, 31.5, 23.5)
FIELDS = dict(zip(("fx", "fy", "cx", "cy"), CAMERA, strict=True))
ROW_MAJOR = [60, 0, 31.5, 0, 62, 23.5, 0, 0, 1]
COLUMN_MAJOR = [60, 0, 0, 0, 62, 0, 31.5, 23.5, 1]
DOUBLE_RESOLUTION = [120, 0, 63.5, 0, 124, 47.5, 0, 0, 1]
MATRIX_TEXT = "60 0 31.5 0\n0 62 23.5 0\n0 0 1 0\n0 0 0 1\n"
REALSENSE = {"width": 64, "height": 48, "fx": 60, "fy": 62, "ppx": 31.5, "ppy": 23.5, "coeffs": [0] * 5}
KALIBR = """cam0:
  camera_model: pinhole
  distortion_model: {model}
  intrinsics: [60, 62, 31.5, 23.5]
  resolution: [64, 48]
cam1:
  intrinsics: [61, 61, 30, 22]
  resolution: [64, 48]
"""
AZURE_COLOR = {
    "Purpose": "CALIBRATION_CameraPurposePhotoVideo",
    "SensorWidth": 4096,
    "SensorHeight": 3072,
    "Intrinsics": {"ModelParameters": [0.5, 0.5, 60 / 64, 62 / 48, 0, 0]},
}

FILES = {
    "open3d": (
        "intrinsic.json",
        {"width": 64, "height": 48, "intrinsic_matrix": COLUMN_MAJOR, "depth_scale": 1000},
        1000,
    ),
    "realsense": ("intrinsics.json", REALSENSE | {"model": "brown_conrady", "depth_scale": 0.00100000005}, 1000),
    "realsense rig": ("camera.json", {"depth_intrinsics": REALSENSE | {"fx": 40}, "color_intrinsics": REALSENSE}, None),
    "realsense viewer": (
        "a_Color_metadata.csv",
        "Frame Info: \nResolution x,64\nResolution y,48\nFx,60\nFy,62\nPPx,31.5\nPPy,23.5\n",
        None,
    ),
    "ros yaml": (
        "ost.yaml",
        f"image_width: 128\nimage_height: 96\ncamera_matrix:\n  rows: 3\n  cols: 3\n  "
        f"data: {DOUBLE_RESOLUTION}\ndistortion_model: plumb_bob\n",
        None,
    ),
    "rostopic echo": (
        "camera_info.txt",
        f'height: 96\nwidth: 128\ndistortion_model: "plumb_bob"\nK: {DOUBLE_RESOLUTION}\nroi:\n  height: 0\n---\n',
        None,
    ),
    "ros2 topic echo": (
        "info.yaml",
        "height: 48\nwidth: 64\nk:\n" + "".join(f"- {v}\n" for v in ROW_MAJOR) + "---\n",
        None,
    ),
    "orb-slam": (
        "TUM1.yaml",
        "%YAML:1.0\nCamera.fx: 60\nCamera.fy: 62\nCamera.cx: 31.5\nCamera.cy: 23.5\nDepthMapFactor: 500.0\n",
        500,
    ),
    "kalibr": ("camchain.yaml", KALIBR.format(model="radtan"), None),
    "scannet export": ("intrinsic/intrinsic_color.txt", MATRIX_TEXT, 1000),
    "scannet info": (
        "_info.txt",
        "m_colorWidth = 64\nm_colorHeight = 48\nm_depthShift = 1000\nm_calibrationColorIntrinsic = "
        + " ".join(MATRIX_TEXT.split()),
        1000,
    ),
    "scannet scene": (
        "scene0000_00.txt",
        "colorWidth = 128\ncolorHeight = 96\nfx_depth = 9\n"
        "fx_color = 120\nfy_color = 124\nmx_color = 63.5\nmy_color = 47.5\n",
        None,
    ),
    "replica": ("cam_params.json", {"camera": FIELDS | {"w": 64, "h": 48, "scale": 6553.5}}, 6553.5),
    "bop": (
        "scene_camera.json",
        {"7": {"cam_K": ROW_MAJOR, "depth_scale": 0.1}, "8": {"cam_K": DOUBLE_RESOLUTION}},
        10000,
    ),
    "nerfstudio": ("transforms.json", {"fl_x": 60, "fl_y": 62, "cx": 31.5, "cy": 23.5, "camera_model": "OPENCV"}, 1000),
    "stray scanner": ("camera_matrix.csv", "60.0, 0.0, 31.5\n0.0,62.0,23.5\n0.0, 0.0, 1.0", 1000),
    "record3d": ("metadata.json", {"K": COLUMN_MAJOR, "w": 64, "h": 48, "dw": 32, "dh": 24, "poses": [[0] * 7]}, None),
    "polycam": ("cameras/0007.json", FIELDS | {"width": 64, "height": 48, "t_00": 1}, 1000),
    "3d scanner app": ("rgb/frame_00007.json", {"intrinsics": ROW_MAJOR, "cameraPoseARFrame": [0] * 16}, 1000),
    "arkitscenes": ("rgb_intrinsics/0007.pincam", "128 96 120 124 63.5 47.5", 1000),
    "colmap": ("sparse/0/cameras.txt", "# Camera list\n1 PINHOLE 128 96 120 124 63.5 47.5\n", None),
    "azure kinect": (
        "calibration.json",
        {"CalibrationInformation": {"Cameras": [{"Purpose": "Depth"}, AZURE_COLOR]}},
        None,
    ),
    "zed": (
        "SN1234.conf",
        "[RIGHT_CAM_VGA]\nfx=50\ncx=32\ncy=24\n[LEFT_CAM_HD]\nfx=120\ncx=63\ncy=47\n"
        "[LEFT_CAM_VGA]\nfx=60\nfy=62\ncx=31.5\ncy=23.5\n",
        None,
    ),
    "kitti": ("calib.txt", "P0: 50 0 32 0 0 50 24 0 0 0 1 0\nP2: 60 0 31.5 4.5 0 62 23.5 0.2 0 0 1 0\n", None),
    "transposed": ("K.txt", "60 0 0\n0 62 0\n31.5 23.5 1\n", None),
    "decimal comma": ("intrinsics.txt", "\ufeff60;62;31,5;23,5\r\n", None),
    "table": ("intrinsics.csv", "fx,fy,cx,cy\n60,62,31.5,23.5\n", None),
    "quoted cells": ("K.csv", '"60","0","31.5"\n"0","62","23.5"\n"0","0","1"', None),
    "normalized": ("intrinsics.json", {"fx": 60 / 64, "fy": 62 / 48, "cx": 31.5 / 64, "cy": 23.5 / 48}, None),
}


@pytest.fixture
def root(tmp_path):
    write_pair(tmp_path, "rgb/0007.png", "depth/0007.png", (48, 64))
    return tmp_path


def read_camera(root, **options):
    camera = find_all_frames(root, **options).frames[0].camera
    return camera and tuple(vars(camera).values())


@pytest.mark.parametrize("tool", FILES)
def test_calibration_file_gives_the_camera_and_its_depth_scale(root, caplog, tool):
    name, content, depth_scale = FILES[tool]
    write_text(root / name, content)
    with caplog.at_level(logging.INFO):
        assert read_camera(root) == pytest.approx(CAMERA)
    (message,) = [message for message in caplog.messages if message.startswith("Intrinsics of")]
    assert "fx 60.0, fy 62.0, cx 31.5, cy 23.5" in message and name in message
    assert find_all_frames(root, depth_scale=None, check_depth=False).depth_scale == depth_scale


@pytest.mark.parametrize("name", ["calibration.yml", "out_camera_data.xml"])
def test_opencv_file_storage(root, name):
    storage = cv2.FileStorage(str(root / name), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 128)
    storage.write("image_height", 96)
    storage.write("camera_matrix", np.reshape(DOUBLE_RESOLUTION, (3, 3)))
    storage.release()
    assert read_camera(root) == CAMERA


def test_numpy_calibration_files(root):
    np.savez(root / "calibration.npz", mtx=np.reshape(ROW_MAJOR, (3, 3)), dist=np.zeros((1, 5)))
    assert read_camera(root) == CAMERA
    np.save(root / "rgb/K.npy", np.reshape([70, *ROW_MAJOR[1:]], (3, 3)))
    assert read_camera(root) == (70, *CAMERA[1:])


def test_colmap_binary_model_assigns_cameras_to_images(root):
    (root / "sparse").mkdir()
    cameras = struct.pack("<QIIQQ3d", 2, 1, 0, 64, 48, 50, 32, 24) + struct.pack("<IIQQ4d", 2, 1, 64, 48, *CAMERA)
    (root / "sparse/cameras.bin").write_bytes(cameras)
    images = [
        struct.pack("<I7dI", index, *[0] * 7, index) + name + struct.pack("<xQddq", 1, 0, 0, -1)
        for index, name in ((1, b"0006.png"), (2, b"0007.png"))
    ]
    (root / "sparse/images.bin").write_bytes(struct.pack("<Q", 2) + b"".join(images))
    assert read_camera(root) == CAMERA


def test_resized_scannet_images_use_the_depth_camera(root):
    save_array(root / "depth/0007.png", np.full((24, 32), 2000, "u2"))
    write_text(root / "intrinsic/intrinsic_color.txt", " ".join(map(str, DOUBLE_RESOLUTION)))
    write_text(root / "intrinsic/intrinsic_depth.txt", "30 31 15.5 11.5")
    write_text(root / "intrinsic/extrinsic_color.txt", "1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1")
    assert read_camera(root) == CAMERA


def test_rig_camera_is_selected_by_directory_name(tmp_path):
    write_pair(tmp_path, "cam1/rgb/0.png", "cam1/depth/0.png", (48, 64))
    write_text(tmp_path / "camchain.yaml", KALIBR.format(model="radtan"))
    assert read_camera(tmp_path) == (61, 61, 30, 22)


def test_calibration_in_sensor_orientation_is_rotated_with_the_image(root):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_array(root / "rgb/0007.png", make_image((48, 64)), exif=exif)
    write_text(root / "intrinsics.json", {"fx": 60, "fy": 62, "cx": 30, "cy": 20, "width": 64, "height": 48})
    assert find_all_frames(root).frames[0].camera == Camera(62, 60, 47 - 20, 30)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("intrinsics.json", FIELDS | {"distortion_model": "equidistant"}, "equidistant"),
        ("intrinsics.json", REALSENSE | {"model": 5}, "kannala_brandt4"),
        ("camchain.yaml", KALIBR.format(model="equidistant"), "equidistant"),
        ("transforms.json", FIELDS | {"camera_model": "OPENCV_FISHEYE"}, "OPENCV_FISHEYE"),
        ("sparse/cameras.txt", "1 SIMPLE_RADIAL_FISHEYE 64 48 60 32 24 0.1", "SIMPLE_RADIAL_FISHEYE"),
        ("intrinsics.txt", "60 0 31.5\n0 -62 23.5\n0 0 1", "not a camera matrix"),
        ("intrinsics.txt", "60 0 31.5\n0 62 23.5\n0 0 0", "not a camera matrix"),
        ("intrinsics.txt", "60 31.5 62 23.5 0 0 0 0 1", "not a camera matrix"),
        ("intrinsics.json", {"fx": 0, "fy": 0}, "not a camera matrix"),
        ("intrinsics.txt", "60 0 0\n0 62 0\n0 0 1", "principal point"),
        ("K.txt", "1 0 0\n0 1 0\n0 0 1", "principal point"),
        ("intrinsics.json", {"K": DOUBLE_RESOLUTION}, "State the calibration's resolution"),
        ("intrinsics.json", {"fx": 30, "cx": 16, "cy": 12}, "State the calibration's resolution"),
        ("intrinsics.json", FIELDS | {"width": 128, "height": 72}, "another aspect ratio"),
        ("intrinsics.json", {"fx": "wide"}, "fx is 'wide'"),
        ("intrinsics.json", FIELDS | {"fx": math.nan}, "fx is 'nan'"),
        ("intrinsics.json", {"lens": 1}, "states no intrinsics"),
    ],
)
def test_unusable_calibration_is_refused_unless_focal_is_given(root, name, content, message):
    write_text(root / name, content)
    with pytest.raises(DepthcalError, match=f"{name}.*{message}"):
        read_camera(root)
    assert read_camera(root, focal=70) == (70, 70, None, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("intrinsics.json", FIELDS | {"D": [-0.4, 0, 0, 0]}, "lens distortion of 11%"),
        ("calibration.json", {"color": REALSENSE, "depth": REALSENSE | {"fx": 40}}, "is registered to the colour"),
        ("calibration.json", {"front": REALSENSE, "rear": REALSENSE | {"fx": 40}}, "The first is used"),
        ("calibration.yaml", "a: [", "Ignoring a file"),
    ],
)
def test_doubtful_calibration_is_a_warning(root, caplog, name, content, message):
    write_text(root / name, content)
    find_all_frames(root)
    assert message in caplog.text


def test_unrelated_files_are_ignored(root, caplog):
    write_text(root / "config.yaml", "size: 3\nmodel: resnet\nframes: 12\nk: 5\n")
    write_text(root / "metadata.json", "{")
    write_text(root / "rgb/0007.txt", "1 0.5 0.5 0.2")
    write_text(root / "rgb/0007.json", {"shapes": [], "imageWidth": 64})
    assert read_camera(root) is None
    assert not caplog.text


KEYS = st.sampled_from(
    [*REALSENSE, "K", "D", "cx", "size", "frames", "file_path", "depth_scale", "camera_angle_x", "a.b"]
)
SCALARS = st.none() | st.booleans() | st.floats() | st.sampled_from([0, 1, 60, -1, "", "1,000", ROW_MAJOR])
DOCUMENTS = st.recursive(
    SCALARS, lambda child: st.lists(child, max_size=4) | st.dictionaries(KEYS, child), max_leaves=12
)


@settings(max_examples=100)
@given(st.dictionaries(KEYS, DOCUMENTS, max_size=6))
def test_any_json_gives_a_valid_camera_or_a_depthcal_error(tmp_path_factory, document):
    path = write_text(tmp_path_factory.getbasetemp() / "any_intrinsics.json", document)
    with suppress(DepthcalError):
        for calibration in read_calibration_file(path).cameras:
            camera = calibration.fit_to_image((48, 64))
            assert 0 < camera.fx < math.inf and (camera.cx is None or 0 < camera.cx < 64)


def test_intrinsics_are_logged_once_per_recording_up_to_a_limit(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("depthcal.data.recordings.calibration_search.MAX_LOGGED_RECORDINGS", 2)
    for name in "abcd":
        write_frames(tmp_path / name, "01")
    write_text(tmp_path / "a/intrinsics.json", {"fx": 15})
    with caplog.at_level(logging.INFO):
        find_all_frames(tmp_path)
    first, second, last = (message for message in caplog.messages if "ntrinsics of" in message)
    assert ("of a: fx 15.0" in first, "of b: none found" in second, "remaining" in last) == (True, True, True)

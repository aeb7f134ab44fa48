import cv2
import h5py
import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image

from depthcal.data import list_frame_files, load_depth
from depthcal.data.depth_io import read_depth
from depthcal.errors import DepthcalError
from tests.data.files import find_all_frames, load_metres, make_image, save_array, write_frames, write_text

RAMP = np.arange(8, 24) / 8 + np.arange(12)[:, None] / 4
"""Metres, in steps that every scale below stores exactly. No flip or rotation leaves it unchanged."""


def write_exr(path, channels):
    OpenEXR.File({}, {name: np.ascontiguousarray(values) for name, values in channels.items()}).write(str(path))


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_pfm(path, values, scale=-1.0):
    header = f"{'PF' if values.ndim == 3 else 'Pf'}\n{values.shape[1]} {values.shape[0]}\n{scale}\n"
    path.write_bytes(header.encode() + values[::-1].astype("<f4" if scale < 0 else ">f4").tobytes())


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


FORMATS = [
    *[(".png", "u2", scale, save_array) for scale in (1000, 5000, 256)],
    (".pgm", "u2", 1000, save_array),
    (".png", "u2", 1000, lambda path, values: cv2.imwrite(path, np.dstack([values] * 3))),
    (".png", "u2", 1000, lambda path, values: cv2.imwrite(path, np.dstack([values] * 3 + [values * 0 + 65535]))),
    *[
        (".tif", dtype, scale, save_array)
        for dtype, scale in (("u2", 1000), (">u2", 1000), ("i4", 100_000), ("f4", None))
    ],
    *[(".tiff", dtype, None, tifffile.imwrite) for dtype in ("f2", "f8")],
    (".tif", "f4", None, lambda path, values: save_array(path, values, compression="tiff_lzw")),
    (".tif", "u2", 1000, cv2.imwrite),
    *[(".npy", dtype, scale, save_array) for dtype, scale in (("f8", None), ("f2", None), ("f4", 1000), (">u2", 1000))],
    (".npy", "f4", None, lambda path, values: save_array(path, values[None, None])),
    (".npy", "f4", None, lambda path, values: save_array(path, values[..., None])),
    (".npz", "f4", None, np.savez),
    (".npz", "u2", 1000, lambda path, values: np.savez(path, pose=np.eye(4), depth=values, depth_mask=values > 0)),
    (".h5", "f2", None, lambda path, values: write_hdf5(path, {"dataset": values})),
    (".hdf5", "f4", None, lambda path, values: write_hdf5(path, {"frame/rgb": make_image(), "frame/depth": values})),
    (".exr", "f4", None, lambda path, values: write_exr(path, {"Y": values})),
    (".exr", "f2", None, lambda path, values: write_exr(path, {"R": values, "G": values * 0, "B": values * 0})),
    (".exr", "f4", None, lambda path, values: write_exr(path, dict.fromkeys("RGB", values) | {"A": values * 0 + 1})),
    (".exr", "f4", None, lambda path, values: write_exr(path, dict.fromkeys("RGB", values / 9) | {"Z": values})),
    (".exr", "f4", None, lambda path, values: write_exr(path, {"View.Color.R": values / 9, "View.Depth.Z": values})),
    (".pfm", "f4", None, write_pfm),
    (".pfm", "f4", None, lambda path, values: write_pfm(path, values, 1.0)),
    (".pfm", "f4", None, lambda path, values: write_pfm(path, np.dstack([values] * 3))),
]


@pytest.mark.parametrize(("suffix", "dtype", "scale", "write_depth"), FORMATS)
def test_every_format_gives_the_same_metres(tmp_path, suffix, dtype, scale, write_depth):
    save_array(tmp_path / "rgb/a.png", make_image())
    (tmp_path / "depth").mkdir()
    write_depth(tmp_path / f"depth/a{suffix}", (RAMP * (scale or 1)).astype(dtype))
    split = find_all_frames(tmp_path, depth_scale=scale)
    np.testing.assert_array_equal(load_metres(split), RAMP)
    assert load_depth(split, split.frames[0]).values.dtype in (np.uint16, np.float32)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".npy", ".npz", ".h5", ".exr", ".pfm"])
def test_corrupt_and_missing_files_are_named(tmp_path, suffix):
    with pytest.raises(DepthcalError, match=f"a{suffix} does not exist"):
        read_depth(tmp_path / f"a{suffix}", 1000)
    with pytest.raises(DepthcalError, match=f"a{suffix} is not"):
        read_depth(write_text(tmp_path / f"a{suffix}", "truncated"), 1000)


@pytest.mark.parametrize(
    "values", [np.array([[np.nan, np.inf, -1, 1e300, 2000]]), np.array([[65535, 0, 0, 0, 2000]], "u2")]
)
def test_invalid_values_become_zero(tmp_path, values):
    assert read_depth(save_array(tmp_path / "a.npy", values), 1000).values.tolist() == [[0, 0, 0, 0, 2000]]


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("b.png", make_image()[..., 0], "8-bit"),
        ("b.png", make_image(), "coloured"),
        ("b.jpg", make_image()[..., 0], "JPEG"),
        ("b.png", np.full((8, 8), 2000, "u2"), "8x8.*16x12.*aspect ratio"),
        ("b.npy", np.ones((12, 16, 2)), "not a depth map"),
        ("b.npy", np.array([{}], object), "not a readable"),
    ],
)
def test_one_invalid_depth_file_is_named_and_the_others_load(tmp_path, name, values, cause):
    (write_frames(tmp_path, "abc") / "depth/b.png").unlink()
    save_array(tmp_path / "depth" / name, values)
    split = find_all_frames(tmp_path)
    assert (load_metres(split, 2) == 2).all()
    with pytest.raises(DepthcalError, match=f"{name}.*{cause}"):
        load_metres(split, 1)


@pytest.mark.parametrize(("arrays", "message"), [(("a", "b"), "Expected exactly one"), (("disparity",), "disparity")])
def test_archive_without_one_depth_array_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **dict.fromkeys(arrays, RAMP))
    with pytest.raises(DepthcalError, match=message):
        read_depth(tmp_path / "a.npz", None)


@pytest.mark.parametrize(("image_size", "expected"), [((36, 48), RAMP), ((4, 5), None), ((6, 8), RAMP[1::2, 1::2])])
def test_depth_keeps_a_lower_resolution_and_is_subsampled_to_a_smaller_image(tmp_path, image_size, expected):
    save_array(tmp_path / "rgb/a.png", make_image(image_size))
    save_array(tmp_path / "depth/a.npy", RAMP)
    if expected is None:
        with pytest.raises(DepthcalError, match="aspect ratio"):
            find_all_frames(tmp_path, depth_scale=None)
    else:
        np.testing.assert_array_equal(load_metres(find_all_frames(tmp_path, depth_scale=None)), expected)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("depth_storage", ["tagged", "sensor", "upright"])
def test_depth_follows_the_exif_orientation_of_its_image(tmp_path, orientation, quarter_turns, depth_storage):
    upright = np.full((48, 64), 3000, "u2")
    upright[5:20, 8:30] = 1000
    stored, exif = np.rot90(upright, quarter_turns), make_exif(orientation)
    save_array(tmp_path / "rgb/a.png", np.dstack([stored // 16] * 3).astype("u1"), exif=exif)
    options = {"exif": exif} if depth_storage == "tagged" else {}
    save_array(tmp_path / "depth/a.png", upright if depth_storage == "upright" else stored, **options)
    np.testing.assert_array_equal(load_metres(find_all_frames(tmp_path)), upright / 1000)


def test_middlebury_disparity_is_converted_with_its_calibration(tmp_path):
    for name in ("im0.png", "im1.png"):
        save_array(tmp_path / "Piano" / name, make_image())
    write_pfm(tmp_path / "Piano/disp0.pfm", np.where(RAMP > 1, 20 * 0.25 / RAMP - 0.5, np.inf), -0.003922)
    calibration = "cam0=[20 0 8; 0 20 6; 0 0 1]\ncam1=[20 0 8.5; 0 20 6; 0 0 1]\ndoffs=0.5\nbaseline=250\nwidth=16\n"
    write_text(tmp_path / "Piano/calib.txt", calibration + "height=12\n")
    split = find_all_frames(tmp_path, depth_scale=None)
    np.testing.assert_allclose(load_metres(split), np.where(RAMP > 1, RAMP, 0), rtol=1e-6)
    assert (split.frames[0].camera.cx, list_frame_files(split, split.frames[0])[-1].name) == (8, "calib.txt")


def test_hypersim_ray_lengths_are_converted_to_z_depth(tmp_path):
    images = tmp_path / "ai_001_001/images"
    for name in ("final_preview/frame.0000.tonemap.jpg", "final_preview/frame.0000.color.jpg"):
        save_array(images / f"scene_cam_00_{name}", make_image())
    save_array(images / "scene_cam_00_geometry_preview/frame.0000.depth_meters.png", make_image())
    (images / "scene_cam_00_geometry_hdf5").mkdir()
    rows, columns = np.indices((12, 16))
    wall = np.dstack([(columns - 7.5) * 2 / (8 * 3**0.5), (rows - 5.5) * 2 / (8 * 3**0.5), np.full((12, 16), 2)])
    path = images / "scene_cam_00_geometry_hdf5/frame.0000.depth_meters.hdf5"
    write_hdf5(path, {"dataset": np.linalg.norm(wall, axis=2)})
    split = find_all_frames(tmp_path, depth_scale=None)
    np.testing.assert_allclose(load_metres(split), 2, rtol=1e-6)
    assert split.frames[0].image.endswith("tonemap.jpg") and split.frames[0].camera.fx == pytest.approx(8 * 3**0.5)

"""Directory layouts. The depth of frame i is 2000 + i, so a wrong pair gives a wrong value."""

import numpy as np
import pytest

from depthcal.data import find_splits, list_frame_files, write_manifest
from depthcal.data.recordings.timestamps import pair_by_time
from depthcal.errors import DepthcalError
from tests.data.files import find_all_frames, list_images, load_metres, make_image, save_array, write_pair, write_text

FRAME_COUNT = 4


def format_name(pattern, i):
    time = 1305031102.1 + i / 30
    return pattern.format(
        i=i, j=i + 1, t=time, u=time + 0.008, a=i * 33333, b=i * 33333 + 4000, c=100 + i * 33, d=105 + i * 33
    )


def write_layout(root, image, depth, distractors=()):
    for i in range(FRAME_COUNT):
        write_pair(root, format_name(image, i), format_name(depth, i), stored=2000 + i)
        for pattern in distractors:
            path = root / format_name(pattern, i)
            save_array(path, make_image() if path.suffix == ".jpg" else np.full((12, 16), 2500, "u2"))
    return root


def get_depth_indices(split):
    return [round(load_metres(split, i).max() * 1000) - 2000 for i in range(len(split.frames))]


LAYOUTS = {
    "tum": ("rgb/{t:.6f}.png", "depth/{u:.6f}.png"),
    "7-scenes": ("seq-01/frame-{i:06d}.color.png", "seq-01/frame-{i:06d}.depth.png"),
    "7-scenes registered": ("s/frame-{i:06d}.color.png", "s/frame-{i:06d}.depth.proj.png", "s/frame-{i:06d}.depth.png"),
    "scannet": ("scene0000_00/color/{i}.jpg", "scene0000_00/depth/{i}.png", "scene0000_00/label/{i}.png"),
    "redwood": ("rgb/{j:07d}-{a:012d}.jpg", "depth/000001{i}-{b:012d}.png"),
    "open3d": ("image/{i:05d}.jpg", "depth/{i:06d}.png"),
    "replica": ("room0/results/frame{i:06d}.jpg", "room0/results/depth{i:06d}.png"),
    "bop": ("000001/rgb/{i:06d}.png", "000001/depth/{i:06d}.png", "000001/mask_visib/{i:06d}_000000.png"),
    "diode": (
        "scan_0/00_indoors_{i:03d}.png",
        "scan_0/00_indoors_{i:03d}_depth.npy",
        "scan_0/00_indoors_{i:03d}_normal.npy",
    ),
    "nyu": ("rgb_{i:05d}.jpg", "sync_depth_{i:05d}.png"),
    "rs-convert": ("run_Color_{t:.3f}.png", "run_Depth_{u:.3f}.png"),
    "azure kinect": ("color/{i}.jpg", "transformed_depth/{i}.png", "depth/{i}.png", "ir/{i}.png"),
    "depth to colour": ("color/{i}.jpg", "depth_to_color/{i}.png", "depth/{i}.png", "color_to_depth/{i}.jpg"),
    "depth2rgb": ("rgb/{i}.jpg", "depth2rgb/{i}.png", "depth/{i}.png"),
    "nested variants": ("rgb/{i}.jpg", "depth/registered/{i}.png", "depth/raw/{i}.png"),
    "zed": ("left{i:06d}.png", "depth{i:06d}.png", "right{i:06d}.png"),
    "zed directories": ("left/{i}.png", "depth/{i}.png", "right/{i}.png"),
    "stereo subdirectories": ("images/left/{i}.png", "depth/left/{i}.png", "images/right/{i}.png"),
    "polycam": ("keyframes/images/{c}.jpg", "keyframes/depth/{c}.png", "keyframes/corrected_images/{c}.jpg"),
    "3d scanner app": ("frame_{i:05d}.jpg", "depth_{i:05d}.png"),
    "arkitscenes": ("41_frames/lowres_wide/41_30{i}.377.png", "41_frames/lowres_depth/41_30{i}.378.png"),
    "nerfstudio": ("images/frame_{j:05d}.jpg", "depths/frame_{j:05d}.png", "images_2/frame_{j:05d}.jpg"),
    "role after the number": ("{i:04d}-color.jpg", "{i:04d}-depth.png", "{i:04d}-depth-vis.jpg"),
    "camel case": ("ColorImages/RGBImage{i}.jpg", "DepthMaps/DepthMap{i}.png"),
    "equal names": ("rgb/image_{i}.png", "depth/image_{i}.png"),
    "suffix only": ("{i}.jpg", "{i}.png"),
    "array beside image": ("{i}.png", "{i}.npy"),
    "array beside preview": ("rgb/{i}.png", "depth/{i}.npy", "depth/{i}.png", "depth_vis/{i}.png"),
    "predictions in the root": (
        "rgb/{i}.png",
        "depth/{i}.png",
        "out/{i}.npy",
        "out/{i}.jpg",
        "o/{i}.depth.png",
        "o/{i}.preview.jpg",
    ),
    "vendor prefix": ("rgb/{i}.png", "zed_depth/{i}.png"),
    "role word in recording name": ("depth_test/rgb/{i}.png", "depth_test/depth/{i}.png"),
    "flat with role word in recording name": ("color_run/{i}_rgb.png", "color_run/{i}_depth.png"),
    "date and time": ("rgb/20240501_123059_{c}.png", "depth/20240501_123059_{d}.png"),
    "nanoseconds": ("cam0/rgb/data/1403636579{c}555584.png", "cam0/depth/data/1403636579{d}000000.png"),
    "relative milliseconds": ("rgb/{c}.png", "depth/{d}.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_each_image_its_own_depth(tmp_path, layout):
    image, depth, *distractors = LAYOUTS[layout]
    split = find_all_frames(write_layout(tmp_path, image, depth, distractors))
    assert list_images(split) == [format_name(image, i) for i in range(FRAME_COUNT)]
    assert (get_depth_indices(split), split.excluded) == ([0, 1, 2, 3], 0)


def test_cameras_in_sibling_directories_are_separate_recordings(tmp_path):
    for camera in ("cam1", "cam2"):
        write_layout(tmp_path, f"rgb_{camera}/{{i}}.png", f"depth_{camera}/{{i}}.png")
    frames = find_all_frames(tmp_path).frames
    assert [frame.depth for frame in frames] == [frame.image.replace("rgb", "depth") for frame in frames]
    assert (len(frames), len({frame.group for frame in frames})) == (8, 2)


@pytest.mark.parametrize("layout", ["open3d", "tum", "zed"])
@pytest.mark.parametrize("role", [0, 1], ids=["image", "depth"])
def test_dropped_frame_is_skipped_and_counted(tmp_path, caplog, layout, role):
    image, depth, *distractors = LAYOUTS[layout]
    (write_layout(tmp_path, image, depth, distractors) / format_name(LAYOUTS[layout][role], 1)).unlink()
    split = find_all_frames(tmp_path)
    assert (get_depth_indices(split), split.excluded) == ([0, 2, 3], 1)
    assert format_name(LAYOUTS[layout][1 - role], 1) in caplog.text
    assert [len(split.frames) for split in find_splits("mycam", tmp_path, depth_scale=1000)] == [2, 1]


@pytest.mark.parametrize("depth", ["depth/10{i}.png", "depth/{t:.6f}.png", "depth/other_{i}.png"])
def test_files_are_never_paired_by_position(tmp_path, depth):
    with pytest.raises(DepthcalError, match=r"Only 0 of 4 frames pair.*rgb/0\.png has no depth"):
        find_all_frames(write_layout(tmp_path, "rgb/{i}.png", depth))


def test_timestamps_pair_mutually_and_within_the_tolerance():
    assert pair_by_time(np.arange(7) / 30, [0.004, 0.104, 0.5]) == [(0, 0), (3, 1)]
    assert pair_by_time([0, 1, 2], [0.04, 1.06, 2]) == [(0, 0), (2, 2)]


@pytest.mark.parametrize("line", ["{i}.5 rgb/{i}.png {i}.6 depth/x{j}.png", "{i} ./depth/x{j}.png {i} ./rgb/{i}.png"])
def test_associations_file_pairs_unrelated_names(tmp_path, line):
    write_layout(tmp_path / "desk", "rgb/{i}.png", "depth/x{j}.png")
    lines = ["# pairs", *(format_name(line, i) for i in (0, 1, 1, 2, 3, 7))]
    path = write_text(tmp_path / "desk/associations.txt", "\r\n".join(lines))
    for root in (tmp_path, path):
        split = find_all_frames(root)
        assert (get_depth_indices(split), split.excluded) == ([0, 1, 2, 3], 1)
    with pytest.raises(DepthcalError, match="line 1: expected `time image time depth`"):
        find_all_frames(write_text(path, "rgb/0.png"))
    with pytest.raises(DepthcalError, match=r"associations\.txt lists no frames"):
        find_all_frames(write_text(path, "").parent)


def test_timestamp_lists_pair_numbered_files(tmp_path):
    write_layout(tmp_path, "rgb/{i}.png", "depth/{j}.png")
    for name, line in (("rgb.txt", "{t} rgb/{i}.png\n"), ("depth.txt", "{u} depth/{j}.png\n")):
        write_text(tmp_path / name, "# timestamp filename\n" + "".join(format_name(line, i) for i in range(4)))
    assert get_depth_indices(find_all_frames(tmp_path)) == [0, 1, 2, 3]


def test_transforms_json_lists_pairs_and_defines_millimetres(tmp_path):
    write_layout(tmp_path, "a/{i}.png", "b/x{j}.png")
    frames = [{"file_path": f"./a/{i}", "depth_file_path": f"b/x{i + 1}.png", "fl_x": 20 + i} for i in (2, 0, 3, 1)]
    write_text(tmp_path / "transforms.json", {"w": 16, "h": 12, "cx": 8, "cy": 6, "frames": frames})
    split = find_all_frames(tmp_path, depth_scale=None)
    assert (get_depth_indices(split), [frame.camera.fx for frame in split.frames]) == ([0, 1, 2, 3], [20, 21, 22, 23])


@pytest.mark.parametrize(
    ("pattern", "valid_value", "valid_columns", "is_applied"),
    [
        ("depth/{i}_depth_mask.npy", True, 2, True),
        ("valid/{i}.png", 255, 2, True),
        ("masks/{i}.png", 1, 12, True),
        ("confidence/{i}.png", 2, 2, True),
        ("mask/{i}.png", 255, 2, False),
        ("mask/{i}_000001.png", 255, 12, False),
    ],
)
def test_validity_masks_are_applied_and_object_masks_are_not(tmp_path, pattern, valid_value, valid_columns, is_applied):
    write_layout(tmp_path, "rgb/{i}.png", "depth/{i}.png")
    is_valid = np.tile(np.arange(16) < valid_columns, (12, 1))
    for i in range(FRAME_COUNT):
        save_array(
            tmp_path / format_name(pattern, i), is_valid if valid_value is True else is_valid * np.uint8(valid_value)
        )
    split = find_all_frames(tmp_path)
    np.testing.assert_array_equal(load_metres(split), 2 * (is_valid | (not is_applied)))
    assert (tmp_path / format_name(pattern, 0) in list_frame_files(split, split.frames[0])) == is_applied
    assert find_all_frames(tmp_path, split_file=write_manifest(split, tmp_path / "manifests")) == split


@pytest.mark.parametrize("disparity", ["disparity/{i}.png", "rgb/{i}_disp.npy", "inverse_depth/{i}.npy"])
def test_files_named_as_disparity_are_refused(tmp_path, disparity):
    with pytest.raises(DepthcalError, match=f"{format_name(disparity, 0)} is named as disparity"):
        find_all_frames(write_layout(tmp_path, "rgb/{i}.png", disparity))


@pytest.mark.parametrize(("name", "hint"), [("scan.r3d", "Record3D"), ("a.svo2", "ZED SDK"), ("a.sens", "SensReader")])
def test_unsupported_container_names_the_export_step(tmp_path, name, hint):
    with pytest.raises(DepthcalError, match=f"{name} cannot be read.*{hint}"):
        find_all_frames(write_text(tmp_path / name, "").parent)


def test_validation_directory_and_symbolic_link_cycle(tmp_path):
    for name in ("train_pbr", "valid", "test"):
        write_layout(tmp_path / name, "{i}.jpg", "{i}_depth.png")
    (tmp_path / "test/loop").symlink_to(tmp_path)
    splits = find_splits("mycam", tmp_path, depth_scale=1000)
    assert [(split.name, len(split.frames)) for split in splits] == [("train", 4), ("val", 4), ("test", 4)]

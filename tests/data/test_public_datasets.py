import fcntl
import hashlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from depthcal.data import Camera, find_splits, list_frame_files, load_depth, load_image, write_manifest
from depthcal.data.datasets import DATASETS
from depthcal.data.standard_lists import StandardList, hash_frame_names
from depthcal.errors import DepthcalError
from tests.data.files import (
    list_images,
    load_metres,
    make_image,
    save_array,
    write_pair,
    write_text,
)

HEAVY_MODULES = {"torch", "scipy", "h5py", "pooch", "pillow_heif", "rosbags", "cv2", "av", "OpenEXR", "tifffile"}
DRIVE = "2011_09_30_drive_0016_sync"


def write_kitti(root, truth="data_depth_annotated/val", suffix="png", count=3):
    """Rerotations the list's lines, the first of which has no ground truth."""
    lines = [f"2011_09_30/{DRIVE}/image_02/data/0000000099.png None 707.0912"]
    for i in range(count):
        image, depth = (
            f"2011_09_30/{DRIVE}/image_02/data/{i:010d}",
            f"{DRIVE}/proj_depth/groundtruth/image_02/{i:010d}.png",
        )
        write_pair(root, f"{image}.{suffix}", f"{truth}/{depth}", (12, 400), stored=2560)
        lines.append(f"{image}.png {depth}")
    return lines


@pytest.mark.parametrize(
    "truth", ["data_depth_annotated", "data_depth_annotated/train", "data_depth_annotated/val", "."]
)
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_kitti_layouts(tmp_path, truth, suffix):
    lines = write_kitti(tmp_path, truth, suffix)
    write_text(tmp_path / "eigen_test_files_with_gt.txt", "\n".join(lines))
    write_text(tmp_path / "captions.jsonl", {"image": lines[1].split()[0], "captions": ["A road."]})
    (split,) = find_splits("kitti", tmp_path)
    frame = split.frames[0]
    assert (split.name, len(split.frames), split.excluded, split.standard) == ("test", 3, 1, False)
    assert (frame.group, frame.camera.fy, frame.captions) == ("2011_09_30_drive_0016", 707.0912, ("A road.",))
    assert frame.image.endswith(suffix) and (load_metres(split) == 10).all()


def test_deleted_listed_file_is_an_error(tmp_path):
    write_text(tmp_path / "test.txt", "\n".join(write_kitti(tmp_path)))
    next(tmp_path.glob("data_depth_annotated/**/0000000001.png")).unlink()
    with pytest.raises(DepthcalError, match=r"(?s)1 of 3.*line 3: .*groundtruth/image_02/0000000001\.png"):
        find_splits("kitti", tmp_path)


def test_split_file_takes_its_split_from_its_name_or_the_option(tmp_path):
    text = "\n".join(write_kitti(tmp_path))
    assert find_splits("kitti", tmp_path, split_file=write_text(tmp_path / "my_val_list.txt", text))[0].name == "val"
    assert (
        find_splits("kitti", tmp_path, split_file=write_text(tmp_path / "latest.txt", text), split="train")[0].name
        == "train"
    )
    with pytest.raises(DepthcalError, match="Add --split"):
        find_splits("kitti", tmp_path, split_file=tmp_path / "latest.txt")


@pytest.fixture
def standard_list_lines(tmp_path, mirror, monkeypatch):
    """A KITTI root with no lists, whose test frames are those of a standard list on the mirror."""
    lines = write_kitti(tmp_path, count=4)
    standard = {}
    for name, text in (("test", "\n".join(lines[:4])), ("train", lines[4].replace("0016", "0018"))):
        write_text(mirror.directory / f"{name}_list.txt", text)
        digest = hash_frame_names(line.split()[0] for line in lines[1:4])
        standard[name] = StandardList(3, digest, f"{name}_list.txt", hashlib.sha256(text.encode()).hexdigest())
    monkeypatch.setattr(DATASETS["kitti"], "standard", standard)
    return lines


def test_standard_lists_are_fetched_once(tmp_path, standard_list_lines, mirror):
    for _ in range(2):
        (split,) = find_splits("kitti", tmp_path)
        assert (split.name, len(split.frames), split.standard) == ("test", 3, True)
    assert sorted(mirror.requested_paths) == ["/test_list.txt", "/train_list.txt"]


def test_only_exactly_the_standard_frames_are_standard(tmp_path, standard_list_lines):
    assert find_splits("kitti", tmp_path, limit=2)[0].standard is False
    for lines, standard in (
        (standard_list_lines[3:0:-1], True),
        (standard_list_lines[2:], False),
        (standard_list_lines, False),
    ):
        write_text(tmp_path / "test.txt", "\r\n".join(lines))
        assert find_splits("kitti", tmp_path)[0].standard is standard


def test_altered_or_unreachable_list_is_refused(tmp_path, standard_list_lines, mirror):
    path = write_text(mirror.directory / "test_list.txt", standard_list_lines[1])
    with pytest.raises(DepthcalError, match=r"expected hash.*--split-file"):
        find_splits("kitti", tmp_path, split="test")
    path.unlink()
    with pytest.raises(DepthcalError, match=r"could not be downloaded.*Put test_list\.txt in the root"):
        find_splits("kitti", tmp_path, split="test")


@pytest.mark.parametrize("dataset", DATASETS)
def test_wrong_root_names_the_layout_and_downloads_nothing(tmp_path, mirror, dataset):
    (tmp_path / "unrelated").mkdir()
    for root in (tmp_path, tmp_path / "absent"):
        with pytest.raises(DepthcalError, match="Set --root to a directory with"):
            find_splits(dataset, root)
    assert not mirror.requested_paths


def test_nyu_recordings_of_one_room_are_one_group(tmp_path):
    for recording in "ab":
        write_pair(
            tmp_path,
            f"sync/kitchen_0028{recording}/rgb_1.jpg",
            f"sync/kitchen_0028{recording}/sync_depth_1.png",
            (6, 200),
        )
    write_text(
        tmp_path / "train.txt",
        "/kitchen_0028a/rgb_1.jpg /kitchen_0028a/sync_depth_1.png\n"
        "kitchen_0028b/rgb_1.jpg kitchen_0028b/sync_depth_1.png",
    )
    (split,) = find_splits("nyu", tmp_path)
    assert [(frame.group, frame.camera.fy) for frame in split.frames] == [("kitchen_0028", 518.8579)] * 2
    assert (load_metres(split) == 2).all()


def test_nyu_from_the_labelled_mat(tmp_path):
    pixels = np.stack([make_image((6, 20), seed) for seed in range(3)])
    raw = np.random.default_rng(0).uniform(1, 5, (3, 6, 20)).astype("f4")
    raw[:, 0] = 0
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w", userblock_size=512) as file:
        file["images"], file["rawDepths"] = pixels.transpose(0, 3, 2, 1), raw.transpose(0, 2, 1)
        file["depths"] = np.ones((3, 20, 6), "f4")
        for key, names in (
            ("sceneTypes", ["kitchen", "office", "office"]),
            ("scenes", ["kitchen_0004", "office_0003", "office_0009"]),
        ):
            cells = [
                file.create_dataset(f"#refs#/{key}{i}", data=np.array([[ord(c)] for c in name], "u2")).ref
                for i, name in enumerate(names)
            ]
            file.create_dataset(key, data=[cells], dtype=h5py.ref_dtype)
    with pytest.raises(DepthcalError, match=r"no splits\.mat"):
        find_splits("nyu", tmp_path)
    savemat(tmp_path / "splits.mat", {"trainNdxs": np.array([[1], [3]], "u2"), "testNdxs": np.array([[2]], "u2")})
    train, test = find_splits("nyu", tmp_path / "nyu_depth_v2_labeled.mat")
    assert [frame.group for frame in train.frames] == ["kitchen_0004", "office_0009"]
    assert list_images(test) == ["official_splits/test/office/rgb_00001.jpg"]
    np.testing.assert_array_equal(load_image(test, test.frames[0]), pixels[1])
    np.testing.assert_array_equal(load_metres(test), raw[1])
    assert all(path.is_file() for path in list_frame_files(test, test.frames[0]))
    assert find_splits("nyu", tmp_path, split_file=write_manifest(test, tmp_path / "manifests")) == [test]
    with (tmp_path / "nyu_depth_v2_labeled.mat").open() as held:  # no lock can be had, as on many cluster file systems
        fcntl.flock(held, fcntl.LOCK_EX)
        np.testing.assert_array_equal(load_metres(test), raw[1])

    write_text(tmp_path / "test.txt", line := "office/rgb_00002.jpg office/sync_depth_00002.png 500\n")
    (listed,) = find_splits("nyu", tmp_path)
    np.testing.assert_array_equal(load_metres(listed), raw[2])
    assert listed.frames[0].camera == Camera(500, 500)
    write_text(tmp_path / "test.txt", line * 2)
    with pytest.raises(DepthcalError, match=r"line 2: .* is listed twice"):
        find_splits("nyu", tmp_path)
    write_text(tmp_path / "nyu_depth_v2_labeled.mat", "cut")
    with pytest.raises(DepthcalError, match="Download it again"):
        find_splits("nyu", tmp_path)


SUN_SAMPLES = ["kv1/NYUdata/NYU0001", "kv2/kinect2data/000002", "xtion/sun3ddata/mit/d507/0000008"]


@pytest.fixture
def sun_root(tmp_path):
    for sample in SUN_SAMPLES:
        save_array(tmp_path / f"SUNRGBD/{sample}/image/a.jpg", make_image((1, 20)))
        for kind, values in (("depth", [16000, 6465] * 10), ("depth_bfx", [8000] * 20)):
            save_array(tmp_path / f"SUNRGBD/{sample}/{kind}/b_abs.png", np.array([values], "u2"))
        write_text(tmp_path / f"SUNRGBD/{sample}/intrinsics.txt", "520.5 0 277.9 0 520.7 215.1 0 0 1")
    return tmp_path


@pytest.mark.parametrize("root", ["", "SUNRGBD"])
def test_sunrgbd_without_a_list_is_every_sample(sun_root, root):
    (split,) = find_splits("sunrgbd", sun_root / root)
    assert (split.name, len(split.frames), split.standard) == ("test", 3, False)
    assert load_metres(split)[0, :2].tolist() == [2, 9]
    assert split.frames[0].camera == Camera(520.5, 520.7, 277.9, 215.1)


@pytest.mark.parametrize("root", ["", "SUNRGBD"])
def test_sunrgbd_official_split_and_list_agree(sun_root, root):
    directories = np.array([f"/n/fs/sun3d/data/SUNRGBD/{sample}/" for sample in SUN_SAMPLES], object)
    savemat(
        write_text(sun_root / "SUNRGBDtoolbox/traintestSUNRGBD/allsplit.mat", ""),
        {"alltest": directories[1:], "alltrain": directories[:1]},
    )
    (test,) = find_splits("sunrgbd", sun_root / root)
    assert [frame.group for frame in test.frames] == ["kv2/kinect2data/000002", "xtion/sun3ddata/mit/d507"]
    assert "NYU0001" in find_splits("sunrgbd", sun_root / root, split="train")[0].frames[0].image
    listed = write_text(
        sun_root / "a_val.txt",
        "\n".join(f"SUNRGBD/{s}/image/a.jpg SUNRGBD/{s}/depth/b_abs.png" for s in SUN_SAMPLES[1:]),
    )
    assert find_splits("sunrgbd", sun_root / root, split_file=listed) == [test]
    (sun_root / f"SUNRGBD/{SUN_SAMPLES[1]}/depth/b_abs.png").unlink()
    with pytest.raises(DepthcalError, match="000002/depth"):
        find_splits("sunrgbd", sun_root / root)


def write_ddad_scene(directory, in_camera, structured):
    """One sample whose sweep holds the points `in_camera`, with the two sensors at unrelated poses."""
    rotations, translations = Rotation.random(2, random_state=0), np.array([[400, -259, 13], [401, -258, 12.5]])
    points = rotations[1].inv().apply(rotations[0].apply(in_camera) + translations[0] - translations[1])
    points = np.column_stack([points, np.ones(len(points))])
    save_array(directory / "rgb/CAMERA_01/15.png", make_image((12, 16)))
    np.savez(
        write_text(directory / "point_cloud/LIDAR/14.npz", ""),
        data=np.rec.fromarrays(points.T, names="X,Y,Z,INTENSITY") if structured else points,
    )
    poses = [
        {
            "rotation": dict(zip(("qx", "qy", "qz", "qw"), rotation.as_quat(), strict=True)),
            "translation": dict(zip("xyz", translation, strict=True)),
        }
        for rotation, translation in zip(rotations, translations, strict=True)
    ]
    image = {"filename": "rgb/CAMERA_01/15.png", "height": 12, "width": 16, "pose": poses[0]}
    data = [
        {
            "key": "l",
            "id": {"name": "LIDAR"},
            "datum": {"point_cloud": {"filename": "point_cloud/LIDAR/14.npz", "pose": poses[1]}},
        },
        {"key": "o", "id": {"name": "CAMERA_05"}, "datum": {"image": image | {"filename": "absent.png"}}},
        {"key": "c", "id": {"name": "CAMERA_01"}, "datum": {"image": image}},
    ]
    write_text(
        directory / "scene.json", {"data": data, "samples": [{"calibration_key": "k", "datum_keys": ["c", "o", "l"]}]}
    )
    write_text(
        directory / "calibration/k.json",
        {"names": ["LIDAR", "CAMERA_01"], "intrinsics": [{}, {"fx": 10, "fy": 20, "cx": 8, "cy": 6}]},
    )


@pytest.mark.parametrize("structured", [False, True])
def test_ddad_projection(tmp_path, monkeypatch, structured):
    monkeypatch.setattr(DATASETS["ddad"], "standard", {"test": StandardList(1)})
    pixels = [(3.5, 2.5, 5), (3.9, 2.1, 7), (-0.5, 11.5, 30), (-1.5, 4.5, 9), (16.1, 4.5, 9), (5.5, 5.5, -4)]
    in_camera = [((u - 8) * z / 10, (v - 6) * z / 20, z) for u, v, z in pixels]
    for scene in ("000000", "000150"):
        write_ddad_scene(tmp_path / "ddad_train_val" / scene, in_camera, structured)
    index = {"0": {"filenames": ["000000/scene.json"]}, "1": {"filenames": ["000150/scene.json"]}}
    write_text(tmp_path / "ddad_train_val/ddad.json", {"scene_splits": index})
    (split,) = find_splits("ddad", tmp_path)
    expected = np.zeros((12, 16))
    expected[2, 3], expected[11, 0] = 7, 30
    np.testing.assert_allclose(load_metres(split), expected, rtol=1e-6)
    assert (split.name, list_images(split)) == ("test", ["ddad_train_val/000150/rgb/CAMERA_01/15.png"])
    assert [path.name for path in list_frame_files(split, split.frames[0])] == [
        "15.png",
        "14.npz",
        "scene.json",
        "k.json",
    ]
    (train,) = find_splits("ddad", tmp_path, split="train")
    assert "000000" in train.frames[0].image
    listed = write_text(tmp_path / "mine.txt", f"{train.frames[0].image} {train.frames[0].depth}")
    assert (split.standard, find_splits("ddad", tmp_path, split_file=listed)[0].standard) == (True, False)
    assert find_splits("ddad", tmp_path, split_file=write_manifest(split, tmp_path / "manifests")) == [split]
    write_text(tmp_path / "cut.npz", "PK\x03\x04")
    with pytest.raises(DepthcalError, match=r"cut\.npz"):
        load_depth(split, replace(split.frames[0], depth="cut.npz"))


@pytest.mark.integration
def test_import_loads_no_heavy_library():
    code = f"import sys, depthcal.data; print(*{HEAVY_MODULES} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_the_documented_new_data_set_works(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/datasets.md").read_text(encoding="utf-8")
    module = {"__package__": "depthcal.data.datasets", "__name__": "depthcal.data.datasets.tum"}
    exec(page.split("```python")[1].split("```")[0], module)
    monkeypatch.setitem(DATASETS, "tum", module["Tum"]())
    write_pair(tmp_path, "desk/rgb/1.5.png", "desk/depth/1.6.png", stored=10_000)
    write_text(tmp_path / "test.txt", "desk/rgb/1.5.png desk/depth/1.6.png")
    assert (load_metres(find_splits("tum", tmp_path)[0]) == 2).all()

import shutil

import pytest
from PIL import Image

from depthcal.data import Camera, find_splits, write_manifest
from depthcal.errors import DepthcalError
from tests.data.files import (
    find_all_frames,
    list_images,
    load_metres,
    make_image,
    save_array,
    write_frames,
    write_pair,
    write_text,
)


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize(
    ("scale", "message"), [(None, "nothing states"), (1, "2000 m"), (0.001, "median"), (1e6, "0.002 m")]
)
def test_missing_or_implausible_scale_is_an_error(tmp_path, names, scale, message):
    with pytest.raises(DepthcalError, match=f"{message}.*--depth-scale"):
        find_all_frames(write_frames(tmp_path, names), depth_scale=scale)
    assert len(find_all_frames(tmp_path, depth_scale=scale, check_depth=False).frames) == len(names)


def test_pairs_match_by_name_and_system_files_are_ignored(tmp_path):
    write_pair(tmp_path, "Color/rgb_10.JPG", "Depth/10_depth.png", stored=1000)
    write_pair(tmp_path, "Color/rgb_9.png", "Depth/depth_9.tif", stored=1500)
    for system_file in ("Color/._rgb_9.png", "Color/Thumbs.db", "__MACOSX/rgb/a.png", "__MACOSX/depth/b.png"):
        write_text(tmp_path / system_file, "x")
    write_text(tmp_path / "Color/@eaDir/rgb_9.png/SYNOPHOTO_THUMB_S.jpg", "x")
    (tmp_path / "lost+found").mkdir(mode=0)
    write_pair(tmp_path, "$RECYCLE.BIN/rgb/a.png", "$RECYCLE.BIN/depth/a.png")
    split = find_all_frames(tmp_path)
    assert list_images(split) == ["Color/rgb_9.png", "Color/rgb_10.JPG"]
    assert (load_metres(split, 0).max(), load_metres(split, 1).max()) == (1.5, 1)


def test_two_images_for_one_depth_are_refused(tmp_path):
    save_array(write_frames(tmp_path, "a") / "rgb/a.jpg", make_image())
    with pytest.raises(DepthcalError, match=r"a\.jpg and rgb/a\.png"):
        find_all_frames(tmp_path)


@pytest.mark.parametrize(
    "layout", ["{recording}/{kind}/{i}.png", "{kind}/{recording}/{i}.png", "{kind}/{recording}_{i:04d}.png"]
)
def test_hold_out_selects_a_whole_recording_and_is_stable(tmp_path, layout):
    def write_recording(recording, frames):
        for i in frames:
            write_pair(tmp_path, *(layout.format(recording=recording, kind=kind, i=i) for kind in ("rgb", "depth")))

    for recording in ("recording1", "recording2", "recording3"):
        write_recording(recording, range(5))
    train, test = find_splits("mycam", tmp_path, depth_scale=1000)
    (held,) = {frame.group for frame in test.frames}
    assert {frame.group for frame in train.frames} == {"recording1", "recording2", "recording3"} - {held}
    assert (len(train.frames), len(test.frames), test.standard) == (10, 5, None)
    write_recording(train.frames[0].group, range(5, 12))
    assert find_splits("mycam", tmp_path, depth_scale=1000)[1] == test


@pytest.mark.parametrize(
    "name",
    [
        "{i:04d}_left",
        "frame{i}_cam2",
        "2024-05-01_12-3{i}-01",
        "f{i:03d}_640x480",
        "frame-{i}.color",
        "1305031102.{i}75304",
        "{letter}",
    ],
)
def test_frame_numbering_never_divides_a_recording(tmp_path, name):
    for recording in "hall", "office", "yard":
        for i, letter in enumerate("abcdef"):
            write_pair(
                tmp_path, *(f"{recording}/{kind}/{name.format(i=i, letter=letter)}.png" for kind in ("rgb", "depth"))
            )
    splits = find_splits("mycam", tmp_path, depth_scale=1000)
    train, test = ({image.split("/")[0] for image in list_images(split)} for split in splits)
    assert (len(train), len(test), len(train | test)) == (2, 1, 3)


def test_single_recording_holds_out_its_last_frames(tmp_path):
    _, test = find_splits("mycam", write_frames(tmp_path, range(1, 11)), depth_scale=1000)
    assert list_images(test) == ["rgb/9.png", "rgb/10.png"]


def test_split_directories_and_limit(tmp_path):
    for name in ("Training", "val", "test"):
        write_frames(tmp_path / name, "ab")
    splits = find_splits("mycam", tmp_path, depth_scale=1000, limit=1)
    assert [(s.name, list_images(s), s.limited) for s in splits] == [
        ("train", ["Training/rgb/a.png"], True),
        ("val", ["val/rgb/a.png"], True),
        ("test", ["test/rgb/a.png"], True),
    ]
    assert list_images(find_all_frames(tmp_path)) == ["Training/rgb/a.png", "Training/rgb/b.png"]
    write_frames(tmp_path / "extra", "c")
    with pytest.raises(DepthcalError, match=r"extra/rgb/c\.png.*train, val or test"):
        find_all_frames(tmp_path)
    shutil.rmtree(tmp_path / "test/depth")
    with pytest.raises(DepthcalError, match="needs both"):
        find_all_frames(tmp_path)


def test_image_in_two_splits_is_detected(tmp_path):
    write_text(write_frames(tmp_path, "ab") / "train.txt", "rgb/a.png depth/a.png\nrgb/b.png depth/b.png")
    write_text(tmp_path / "test.txt", "RGB\\B.png depth/b.png")
    with pytest.raises(DepthcalError, match=r"rgb/b\.png is in both train and test"):
        find_splits("mycam", tmp_path, depth_scale=1000)


def test_intrinsics_from_exif_file_manifest_and_option_in_increasing_priority(tmp_path):
    assert find_all_frames(write_frames(tmp_path, "a")).frames[0].camera is None
    tags = Image.Exif()
    tags[0x8769] = {0xA405: 26}
    save_array(tmp_path / "rgb/a.png", make_image(), exif=tags)
    assert find_all_frames(tmp_path).frames[0].camera.fy == pytest.approx(26 * 20 / 43.267, 1e-4)
    write_text(tmp_path / "intrinsics.json", {"fx": 14, "depth_scale": 500})
    assert find_all_frames(tmp_path).frames[0].camera == Camera(14, 14)
    write_text(tmp_path / "rgb/intrinsics.txt", "15 0 8\n0 16 6\n0 0 1\n")
    split = find_all_frames(tmp_path, depth_scale=None)
    assert (split.frames[0].camera, split.depth_scale) == (Camera(15, 16, 8, 6), 500)
    write_text(tmp_path / "manifest.csv", "image,depth,fx,fy,cx,cy\nrgb/a.png,depth/a.png,17,18,7,5")
    assert find_all_frames(tmp_path).frames[0].camera == Camera(17, 18, 7, 5)
    assert find_all_frames(tmp_path, focal=19).frames[0].camera == Camera(19, 19, 7, 5)
    with pytest.raises(DepthcalError, match="field of view"):
        find_all_frames(tmp_path, focal=0.5)


def test_manifest_as_the_root_with_absolute_and_outside_paths(tmp_path):
    write_frames(tmp_path / "set", "ab")
    write_frames(tmp_path / "other", "c")
    manifest = write_text(
        tmp_path / "set/frames.csv",
        "image,depth,split,depth_scale\nrgb/a.png,depth/a.png,train,1000\n"
        f"{tmp_path}/set/rgb/b.png,depth/b.png,train,1000\n../other/rgb/c.png,{tmp_path}/other/depth/c.png,test,500",
    )
    train, test = find_splits("mycam", manifest)
    assert (list_images(train), list_images(test)) == (["rgb/a.png", "rgb/b.png"], ["../other/rgb/c.png"])
    assert (load_metres(train).max(), load_metres(test).max()) == (2, 4)


def test_each_row_may_state_its_own_depth_scale(tmp_path):
    rows = "image,depth,depth_scale\nrgb/a.png,depth/a.png,1000\nrgb/b.png,depth/b.png,500"
    write_text(write_frames(tmp_path, "ab") / "manifest.csv", rows)
    split = find_all_frames(tmp_path, depth_scale=None)
    assert (load_metres(split, 0).max(), load_metres(split, 1).max(), split.depth_scale) == (2, 4, None)
    assert (
        find_all_frames(tmp_path, depth_scale=None, split_file=write_manifest(split, tmp_path / "manifests")) == split
    )
    assert load_metres(find_all_frames(tmp_path, depth_scale=2000), 1).max() == 1


def test_every_keeps_each_nth_frame_of_each_recording_and_the_same_test_split(tmp_path):
    for recording in ("hall", "office", "yard"):
        write_frames(tmp_path / recording, range(5))
    complete = find_splits("mycam", tmp_path, depth_scale=1000)
    for full, strided in zip(complete, find_splits("mycam", tmp_path, depth_scale=1000, every=3), strict=True):
        assert list_images(strided) == [image for image in list_images(full) if image.endswith(("0.png", "3.png"))]
        assert not strided.limited
    limited = find_all_frames(tmp_path, every=3, limit=3)
    assert (list_images(limited), limited.limited) == (["hall/rgb/0.png", "hall/rgb/3.png", "office/rgb/0.png"], True)
    assert not find_all_frames(tmp_path, every=3, limit=6).limited


def test_one_caption_applies_to_frames_that_the_captions_option_does_not_cover(tmp_path):
    write_text(write_frames(tmp_path, "ab") / "captions.jsonl", {"image": "rgb/b.png", "captions": ["root"]})
    captions_path = write_text(tmp_path / "given.jsonl", {"image": "rgb/a.png", "captions": ["given"]})
    split = find_all_frames(tmp_path, caption=" A  hall. ", captions=captions_path)
    assert [frame.captions for frame in split.frames] == [("given",), ("A hall.",)]


def test_written_manifest_reads_back(tmp_path):
    root = write_frames(tmp_path / "set", [f"{recording} é_{i}" for recording in "abc" for i in range(2)])
    write_text(root / "captions.jsonl", {"image": "rgb/a é_0.png", "captions": ['=1, "<b>"', "Two."]})
    for split in find_splits("mycam", root, depth_scale=1000, focal=20):
        assert find_splits("mycam", root, split_file=write_manifest(split, tmp_path / "manifests")) == [split]


def test_default_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DEPTHCAL_DATA", raising=False)
    write_frames(tmp_path / "data/mycam", "a")
    write_frames(tmp_path / "disk/mycam", "b")
    assert list_images(find_all_frames(None)) == ["rgb/a.png"]
    monkeypatch.setenv("DEPTHCAL_DATA", "disk")
    assert list_images(find_all_frames(None)) == ["rgb/b.png"]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("../up", {}, "cannot name"),
        ("KITTI", {}, "--dataset kitti"),
        ("kiti", {}, "built-in data sets are nyu, kitti"),
        ("mycam", {"split": "dev"}, "train, val, test"),
        ("mycam", {"depth_scale": 0}, "--depth-scale"),
        ("mycam", {"limit": -1}, "--limit"),
        ("mycam", {"every": 0}, "--every"),
        ("mycam", {"caption": " "}, "--caption: the caption is empty"),
        ("mycam", {"split_file": "absent.txt"}, "absent.txt cannot be read"),
    ],
)
def test_invalid_options_are_refused(tmp_path, dataset, options, message):
    with pytest.raises(DepthcalError, match=message):
        find_splits(dataset, tmp_path, **options)

"""The readers against real frames and the published lists. Expected counts were made independently."""

import shutil

import numpy as np
import pytest

from depthcal.data import Depth, find_splits, get_backbone_window, get_protocol, load_depth, load_image
from depthcal.data.datasets import DATASETS
from depthcal.data.datasets.matlab import read_matlab_variable
from depthcal.data.manifest import read_rows

pytestmark = pytest.mark.integration


def load_scored_metres(split, frame):
    depth, size = load_depth(split, frame), load_image(split, frame).shape[:2]
    window = get_backbone_window(split.dataset, *size)
    values = depth.values[window.slices]
    _, values = get_protocol(split.dataset).select_pixels(values, Depth(values, depth.per_metre), size, window)
    return values[values > 0] / depth.per_metre


@pytest.mark.parametrize(
    ("dataset", "counts"),
    [("nyu", [238_560] * 3), ("kitti", [16_221, 16_325, 16_308, 16_243]), ("sunrgbd", [162_067, 335_037])],
)
def test_valid_pixels(samples, dataset, counts):
    (split,) = find_splits(dataset, samples / dataset, split="test", limit=len(counts))
    assert [len(load_scored_metres(split, frame)) for frame in split.frames] == counts


def test_ddad_points_and_mean_depths(samples):
    (split,) = find_splits("ddad", samples / "ddad")
    depths = [load_scored_metres(split, frame) for frame in split.frames]
    np.testing.assert_allclose([len(depth) for depth in depths], [4804, 4769, 4800, 5157, 5557, 5269], atol=1)
    np.testing.assert_allclose([d.mean() for d in depths], [22.08, 22.64, 22.10, 34.58, 34.38, 33.82], atol=0.011)


@pytest.mark.parametrize(
    ("dataset", "counts"),
    [("nyu", [795, 77, 236]), ("kitti", [12, 4]), ("streets", [65, 16]), ("sunrgbd", [17]), ("ddad", [6])],
)
def test_every_frame_is_found_with_its_captions(samples, dataset, counts):
    splits = find_splits(dataset, samples / dataset, depth_scale=256 if dataset == "streets" else None)
    assert [len(split.frames) for split in splits] == counts
    assert all(len(frame.captions) == 3 for split in splits for frame in split.frames)
    assert all(bool(frame.camera) == (dataset != "streets") for split in splits for frame in split.frames)


def test_cameras_have_their_own_scales_and_pass_the_unit_checks(samples):
    train, test = find_splits("cameras", samples / "cameras")
    assert (len(train.frames), len(test.frames)) == (114, 96)
    assert {frame.depth_scale for frame in train.frames} == {256, 1000}


def test_rsa_captions(samples):
    (split,) = find_splits("nyu", samples / "nyu", split="test", captions=samples / "nyu/llava_captions")
    assert {len(frame.captions) for frame in split.frames} == {15}


@pytest.mark.parametrize(
    ("dataset", "name", "count", "excluded"),
    [
        ("nyu", "train", 24_231, 0),
        ("nyu", "test", 654, 0),
        ("kitti", "train", 23_158, 0),
        ("kitti", "test", 652, 45),
        ("sunrgbd", "test", 5_050, 0),
    ],
)
def test_published_lists_are_recognised(samples, mirror, dataset, name, count, excluded):
    reader = DATASETS[dataset]
    standard = reader.standard[name]
    path = shutil.copy(samples / "splits" / standard.file, mirror.directory / standard.file)
    rows = read_rows(standard.download_file() if standard.sha256 else path)
    frames = [row.frame for row in rows if row.frame.depth]
    assert (len(frames), len(rows) - len(frames)) == (count, excluded)
    assert reader.is_standard(name, frames)
    assert not reader.is_standard(name, [*frames[1:], frames[1]])


def test_nyu_mat_split_numbers_the_frames_of_the_test_list(samples):
    numbers = read_matlab_variable(samples / "splits/splits.mat", "testNdxs")
    rows = read_rows(samples / "splits/nyudepthv2_test_files_with_gt.txt")
    assert sorted(numbers - 1) == sorted(int(row.frame.image[-9:-4]) for row in rows)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthcal.data import Box, Depth, get_backbone_window, get_output_name, get_protocol, get_training_protocol
from depthcal.data.groups import hold_out_groups
from depthcal.errors import DepthcalError

KITTI_SIZES = [(375, 1242), (370, 1224), (374, 1238), (370, 1226), (376, 1241)]


@pytest.mark.parametrize(
    ("dataset", "name", "size", "box", "cap"),
    [
        ("nyu", None, (480, 640), (45, 471, 41, 601), 10),
        ("nyu", "full", (480, 640), (0, 480, 0, 640), 10),
        ("kitti", None, (375, 1242), (23 + 143, 23 + 349, 13 + 43, 13 + 1172), 80),
        ("kitti", "kb-garg", (352, 1216), (143, 349, 43, 1172), 80),
        ("kitti", "garg", (375, 1242), (153, 371, 44, 1197), 80),
        ("sunrgbd", None, (530, 730), (0, 530, 0, 730), 8),
        ("sunrgbd", "eigen", (530, 730), (45, 471, 41, 601), 8),
        ("sunrgbd", "eigen", (427, 561), (45, 427, 41, 561), 8),
        ("sunrgbd", "no-nyu", (427, 561), (0, 427, 0, 561), 8),
        ("ddad", None, (1216, 1936), (0, 1216, 0, 1936), 200),
        ("ddad", "garg-80m", (1216, 1936), (496, 1206, 69, 1866), 80),
        ("mycam", None, (7, 9), (0, 7, 0, 9), 200),
    ],
)
def test_pixel_bounds(dataset, name, size, box, cap):
    protocol = get_protocol(dataset, name)
    assert (protocol.get_box(*size), protocol.min_depth, protocol.max_depth) == (box, 0.001, cap)


def test_training_masks():
    assert get_training_protocol("nyu").get_box(480, 640) == (45, 472, 43, 608)
    assert (
        get_training_protocol("kitti").get_box(376, 1241)
        == get_backbone_window("kitti", 376, 1241)
        == (24, 376, 12, 1228)
    )
    assert get_training_protocol("mycam") == get_protocol("mycam")


def test_unknown_protocol_lists_the_known():
    with pytest.raises(DepthcalError, match="kb-garg, garg"):
        get_protocol("kitti", "eigen")


def test_small_kitti_frame_is_refused():
    with pytest.raises(DepthcalError, match="full-size"):
        get_backbone_window("kitti", 192, 640)


def test_no_nyu_drops_only_nyu_frames():
    includes_image = get_protocol("sunrgbd", "no-nyu").includes_image
    assert not includes_image("SUNRGBD/kv1/NYUdata/NYU0001/image/NYU0001.jpg")
    assert includes_image("SUNRGBD/kv1/b3dodata/img_0063/image/img_0063.jpg")


@pytest.mark.parametrize("size", KITTI_SIZES)
@pytest.mark.parametrize("name", ["kb-garg", "garg"])
@pytest.mark.parametrize("density", [0.05, 0.9])
def test_one_window_serves_both_kitti_protocols(size, name, density):
    rng = np.random.default_rng(0)
    y = rng.random(size).astype(np.float16)
    stored = (rng.integers(0, 100 * 256, size) * (rng.random(size) < density)).astype(np.uint16)
    protocol, window = get_protocol("kitti", name), get_backbone_window("kitti", *size)
    mask = np.zeros(size, bool)
    mask[protocol.get_box(*size).slices] = True
    mask &= (stored / 256 > 0.001) & (stored / 256 < 80)
    ys, depths = protocol.select_pixels(y[window.slices], Depth(stored[window.slices], 256), size, window)
    assert (ys.dtype, depths.dtype, ys.flags.c_contiguous) == (np.float16, np.uint16, True)
    np.testing.assert_array_equal(depths[depths > 0], stored[mask])
    np.testing.assert_array_equal(ys[depths > 0], y[mask])


@pytest.mark.parametrize(("dtype", "per_metre"), [(np.uint16, 1000), (np.float32, 1)])
def test_depth_range_is_strict(dtype, per_metre):
    values = (np.array([[0, 1, 2, 9999, 10000, 65535]]) * per_metre / 1000).astype(dtype)
    _, depths = get_protocol("nyu", "full").select_pixels(values, Depth(values, per_metre), (1, 6), Box(0, 1, 0, 6))
    np.testing.assert_array_equal(depths[depths > 0], values[0, 2:4])


def test_box_outside_the_window_is_refused():
    values = np.ones((2, 2), np.float32)
    with pytest.raises(DepthcalError, match="outside the backbone"):
        get_protocol("mycam").select_pixels(values, Depth(values, 1), (4, 4), Box(1, 3, 1, 3))


@given(st.lists(st.sampled_from("abcdefgh"), min_size=2, max_size=60), st.floats(0.05, 0.4))
def test_hold_out_takes_whole_groups_or_the_last_frames(groups, fraction):
    held = hold_out_groups(groups, fraction)
    assert 0 < held.sum() <= len(groups) / 2
    if len(set(groups)) < 3:
        assert list(held) == sorted(held)
    else:
        assert not set(np.array(groups)[held]) & set(np.array(groups)[~held])
        np.testing.assert_array_equal(hold_out_groups(groups[::-1], fraction), held[::-1])


def test_hold_out_is_stable_as_frames_are_added():
    def select_groups(groups):
        return set(np.array(groups)[hold_out_groups(groups, 0.2)])

    groups = [f"recording{i}" for i in range(20)] * 30
    assert len(select_groups(groups)) == 4
    assert select_groups(groups + groups[:7] * 25) == select_groups(groups)
    assert all(len(select_groups(groups) - select_groups(groups + [f"new{i}"] * 30)) <= 1 for i in range(10))


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("a/b.v2.JPG", "a/b.v2.npy"),
        ("a.mp4#000001", "a.mp4#000001.npy"),
        ("/mnt/a.png", "mnt/a.npy"),
        ("../a.png", "__/a.npy"),
        ("C:\\a.png", "C_/a.npy"),
    ],
)
def test_output_name_stays_inside(image, name):
    assert str(get_output_name(image)) == name

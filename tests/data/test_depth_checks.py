import re

import numpy as np
import pytest

from depthcal.data import depth_checks, find_splits
from depthcal.errors import DepthcalError
from tests.data.files import find_all_frames, load_metres, make_image, save_array, write_text


def write_recording(root, factors, *, is_static=True, dtype="u2"):
    """Write frames in millimetres times `factors`. They show one scene if `is_static`, else unrelated ones."""
    for index, factor in enumerate(factors):
        millimetres = np.random.default_rng(0 if is_static else index).uniform(1000, 3000, (36, 48))
        save_array(root / f"rgb/{index:03d}.png", make_image((36, 48)))
        save_array(root / f"depth/{index:03d}.npy", (millimetres * factor).astype(dtype))


@pytest.mark.parametrize(
    ("factor", "is_static"), [(0.001, False), (1000, False), (0.1, False), (10, False), (5, True), (0.256, True)]
)
@pytest.mark.parametrize("affected", [[3], [4, 5]])
def test_mixed_units_in_one_recording_name_the_files(tmp_path, factor, is_static, affected):
    write_recording(tmp_path, [factor if i in affected else 1 for i in range(6)], is_static=is_static, dtype="f4")
    listed = ", ".join(rf"depth/00{index}\.npy \S+ m\)" for index in affected)
    with pytest.raises(DepthcalError, match=f"mixed units.*\n  {listed}\n"):
        find_all_frames(tmp_path)


def test_integer_multiples_reveal_mixed_units_among_unrelated_scenes(tmp_path):
    write_recording(tmp_path, [1] * 4, is_static=False)
    save_array(tmp_path / "depth/002.npy", np.load(tmp_path / "depth/002.npy") * 5)
    with pytest.raises(DepthcalError, match=r"mixed units.*\n  depth/002\.npy"):
        find_all_frames(tmp_path)


def test_change_of_unit_between_sampled_frames_is_located(tmp_path, monkeypatch):
    monkeypatch.setattr(depth_checks, "SAMPLE_SIZE", 3)
    write_recording(tmp_path, [1] * 17 + [4] * 4)
    with pytest.raises(DepthcalError, match=r"mixed units.*\n  depth/017\.npy"):
        find_all_frames(tmp_path)


def test_frame_outside_the_sample_is_refused_when_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(depth_checks, "SAMPLE_SIZE", 2)
    write_recording(tmp_path, [1, 0.001, 1], dtype="f4")
    split = find_all_frames(tmp_path)
    with pytest.raises(DepthcalError, match=r"001\.npy has a median depth of 0\.002"):
        load_metres(split, 1)


def test_ambiguous_gap_is_a_warning(tmp_path, caplog):
    write_recording(tmp_path, [1, 1, 4], is_static=False)
    assert len(find_all_frames(tmp_path).frames) == 3
    assert re.search(r"depth/002\.npy has \S+ m\. Check that both are in the same unit", caplog.text)


def test_gradual_approach_and_different_recordings_are_accepted(tmp_path, caplog):
    write_recording(tmp_path / "approach", np.geomspace(10, 0.2, 12))
    write_recording(tmp_path / "closeup", [0.15] * 3)
    write_recording(tmp_path / "street", [15] * 3)
    assert len(find_all_frames(tmp_path).frames) == 18
    assert not caplog.text


def test_each_recording_is_checked_with_its_own_scale(tmp_path):
    for name, factor in (("a", 1), ("b", 1), ("c", 0.001)):
        write_recording(tmp_path / name, [factor] * 2, dtype="f4")
    with pytest.raises(DepthcalError, match=r"c/depth/00.\.npy holds values near .*--depth-scale"):
        find_splits("mycam", tmp_path, depth_scale=1000)
    for name in "ab":
        write_text(tmp_path / name / "intrinsics.json", {"depth_scale": 1000})
    split = find_all_frames(tmp_path, depth_scale=None)
    np.testing.assert_allclose(load_metres(split, 0), load_metres(split, 5), rtol=1e-6)


@pytest.mark.parametrize("case", ["no depth", "one pixel", "sky"])
def test_degenerate_frames_are_not_unit_errors(tmp_path, case):
    write_recording(tmp_path, [1] * 4, dtype="f4")
    values = np.load(tmp_path / "depth/001.npy")
    values[: 30 if case == "sky" else None] = 1e9 if case == "sky" else 0
    values[0, 0] = case == "one pixel"
    save_array(tmp_path / "depth/001.npy", values)
    np.testing.assert_allclose(load_metres(find_all_frames(tmp_path), 1), values / 1000)

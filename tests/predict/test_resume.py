"""Interrupted and repeated runs of the `predict` command."""

import errno
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from depthcal.predict import Outputs, PredictConfig, predict_files, save
from depthcal.predict.output_files import open_transaction
from tests.predict.fakes import create_prediction_from_depth, generate_image
from tests.predict.files import read_sidecar, write_photo, write_video


def read_visible_files(directory):
    paths = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {path: (directory / path).read_bytes() for path in paths if not any(part[0] == "." for part in path.parts)}


def record_kill_states(monkeypatch, function):
    """Run `function`, and return a copy of `out` from before each rename or deletion: what a kill there would leave."""
    states = []

    def wrap_method(method):
        def copy_and_call(*arguments, **options):
            states.append(Path(shutil.copytree("out", f"state-{len(list(Path().glob('state-*')))}")))
            return method(*arguments, **options)

        return copy_and_call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, wrap_method(getattr(Path, name)))
        function()
    return states


def restore_state(state):
    shutil.rmtree("out")
    shutil.copytree(state, "out")


def test_kill_at_any_step_never_mixes_two_runs_and_the_same_command_finishes(cli, fake_predictor, monkeypatch):
    write_photo("a.png")
    cli("predict", "a.png", "--out", "out", "--png", "--ply", "--distance", "5,5,9")
    Path("out/a.txt").write_text("mine")
    previous_files = read_visible_files("out")
    command = ("predict", "a.png", "--out", "out", "--bounds", "--ply", "--caption", "A room.")
    states = record_kill_states(monkeypatch, lambda: cli(*command))
    new_files = read_visible_files("out")
    assert len(states) > 10
    for state in states:
        files = read_visible_files(state)
        assert files.items() <= previous_files.items() or files.items() <= new_files.items()
        assert Path("a.json") not in files or files in (previous_files, new_files)
        restore_state(state)
        assert cli(*command).exit_code == 0
        assert {Path(path.name) for path in Path("out").iterdir()} == new_files.keys()
        assert read_visible_files("out") == new_files


def test_kill_during_recovery_is_recovered_too(cli, monkeypatch):
    def save_depth(metres):
        save(create_prediction_from_depth(np.full((16, 16), metres)), "out/a", Outputs(preview=False, png=True))

    save_depth(1.0)
    for state in record_kill_states(monkeypatch, lambda: save_depth(2.0)):
        restore_state(state)
        for second_state in record_kill_states(monkeypatch, lambda: save_depth(3.0)):
            restore_state(second_state)
            save(create_prediction_from_depth(np.full((16, 16), 4.0)), "out/a", Outputs(preview=False))
            assert sorted(path.name for path in Path("out").iterdir()) == ["a.json", "a.npy"]


@pytest.mark.integration
def test_video_killed_at_any_step_is_finished_by_the_same_command(cli, fake_predictor, monkeypatch):
    write_video("clip.mov", [generate_image()] * 3)
    cli("predict", "clip.mov", "--out", "out", "--caption", "Old.", "--bounds")
    previous_files = read_visible_files("out")
    command = ("predict", "clip.mov", "--out", "out", "--caption", "New.", "--png", "--every", 2)
    states = record_kill_states(monkeypatch, lambda: cli(*command))
    new_files = read_visible_files("out")
    for state in states:
        files = read_visible_files(state)
        assert Path("clip.json") not in files or files in (previous_files, new_files)
        assert files.items() <= previous_files.items() or not any(b"Old." in data for data in files.values())
        restore_state(state)
        assert cli(*command).exit_code == 0
        assert read_visible_files("out").keys() == new_files.keys()
        assert not list(Path("out").rglob(".*"))


def test_interrupted_video_continues_with_the_numbers_of_an_uninterrupted_run(cli, fake_predictor):
    frames = [generate_image(seed=index // 18) for index in range(30)]
    for frame, gain in zip(frames, np.random.default_rng(0).uniform(0.9, 1, 30), strict=True):
        frame[..., 0] = frame[..., 0] * gain  # flicker in the depth, which smoothing corrects
    write_video("clip.mov", frames)
    predict_files(PredictConfig("clip.mov", "reference"))
    fake_predictor.calls.described = 0

    def interrupt_run(label, done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_files(PredictConfig("clip.mov", "out"), interrupt_run)
    saved_count = len(list(Path("out/clip.frames").glob("*.json")))
    assert 5 <= saved_count < 18
    assert [path.name for path in Path("out").iterdir()] == ["clip.frames"]
    fake_predictor.calls.batch_sizes.clear()
    assert "30 frames in 2 shot(s)" in cli("predict", "clip.mov", "--out", "out").stdout
    assert sum(fake_predictor.calls.batch_sizes) == 30 - saved_count
    assert read_sidecar("out/clip")["shots"] == read_sidecar("reference/clip")["shots"]
    factors = []
    for name in (f"clip.frames/{index:06d}" for index in range(30)):
        np.testing.assert_allclose(np.load(f"out/{name}.npy"), np.load(f"reference/{name}.npy"), rtol=1e-5)
        assert read_sidecar(f"out/{name}")["caption"] == read_sidecar(f"reference/{name}")["caption"]
        factors.append(read_sidecar(f"out/{name}")["smoothing_factor"])
    assert np.ptp(factors[saved_count:18]) > 0.01


def test_only_incomplete_or_changed_inputs_are_recomputed(cli, fake_predictor):
    def list_recomputed(**settings):
        result = predict_files(PredictConfig("in", "out", **settings))
        assert len(result.sidecars) == 3
        return [path.name for path in result.sidecars if path not in result.reused]

    write_photo("in/a.png")
    write_photo("in/b.png")
    write_video("in/c.mov", [generate_image()] * 2)
    all_names = ["a.png", "b.png", "c.mov"]
    assert list_recomputed() == all_names
    fake_predictor.calls.batch_sizes.clear()
    assert "3 already up to date" in cli("predict", "in", "--out", "out").stdout
    assert fake_predictor.calls.batch_sizes == []
    write_photo("in/b.png", generate_image(seed=1))
    assert list_recomputed() == ["b.png"]
    Path("out/a.npy").write_bytes(b"")
    Path("out/c.frames/000001.npy").unlink()
    assert list_recomputed() == ["a.png", "c.mov"]
    assert list_recomputed(every=2) == ["c.mov"]
    settings = {}
    for change in ({"focal": 60}, {"focal": 61}, {"caption": "A room."}, {"outputs": Outputs(preview=False)}):
        settings |= change
        assert list_recomputed(**settings) == all_names
    assert list_recomputed(**settings, force=True) == all_names
    fake_predictor.models["heads_fingerprint"] = "retrained"
    assert list_recomputed(**settings) == all_names


def test_full_disk_stops_the_run_and_keeps_the_previous_outputs(cli, fake_predictor, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_photo("a.png")
    cli("predict", "a.png", "--out", "out", "--ply")
    previous_files = read_visible_files("out")
    command = ("predict", "a.png", "--out", "out", "--ply", "--distance", "5,5,9")
    with monkeypatch.context() as patch:
        patch.setattr("depthcal.predict.writers.write_ply", raise_disk_full)
        result = cli(*command)
    assert result.exit_code == 1
    assert "the disk is full" in result.stderr
    assert read_visible_files("out") == previous_files
    assert not list(Path("out").glob(".*"))
    assert cli(*command).exit_code == 0
    assert read_sidecar("out/a")["pinned"] == "scale"


def test_short_write_is_an_error_and_leaves_no_file(tmp_path):
    prediction, limits = create_prediction_from_depth(np.ones((16, 16))), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))
    try:
        with pytest.raises(DepthcalError, match="File too large"):
            save(prediction, tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_save_refuses_a_user_file_and_a_stem_that_is_being_written(tmp_path):
    prediction = create_prediction_from_depth(np.ones((16, 16)))
    with open_transaction(tmp_path / "a"), pytest.raises(DepthcalError, match="Another process"):
        save(prediction, tmp_path / "a")
    (tmp_path / "a.npy").write_text("mine")
    with pytest.raises(DepthcalError, match=r"a\.npy already exists"):
        save(prediction, tmp_path / "a")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

"""`train-heads`: frame selection, saved files, and recovery from failures."""

import json
import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from depthcal import DepthcalError
from depthcal.calibration.recipes import DEFAULT
from depthcal.heads import Heads, find_heads
from depthcal.store import Cache
from depthcal.store.filesystem import Storage
from depthcal.train import TrainConfig, TrainingDataset, maps, select_splits, train_heads
from depthcal.train import checkpoint as checkpoints
from depthcal.train.fused_trainer import FusedTrainer
from tests.generated import generate_cache


def create_config(cache, **options):
    return TrainConfig(cache, **{"epochs": 4, "device": "cpu"} | options)


def assert_heads_equal(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert (one.history, one.training_sets, one.text) == (other.history, other.training_sets, other.text)


def test_validation_holds_out_whole_groups_of_training_split(dataset):
    (split,), examples = dataset.splits, dataset.examples
    training, validation = ({split.groups[i] for i in part} for part in (examples.training, examples.validation))
    assert split.entry.split == "train" and validation and not training & validation
    assert len(examples.training) + len(examples.validation) == 163


def test_val_split_is_excluded_from_training(cache):
    generate_cache(cache, 10, dataset="own", split="val")
    dataset = TrainingDataset(select_splits(Cache(cache)), [DEFAULT], "cpu")
    assert dataset.examples.training.tolist() == list(range(163))
    assert dataset.examples.validation.tolist() == list(range(163, 173))
    assert dataset.refit_examples is None


def test_global_fit_minimizes_depth_loss(dataset):
    frames = [dataset.maps.read_pixels(frame) for frame in dataset.examples.training.tolist()]

    def compute_loss(alpha, beta):
        return np.mean(
            [np.abs(1 / (alpha * y.astype(float) + beta) - depth / unit).mean() for y, depth, unit in frames]
        )

    alpha, beta = dataset.training_sets[0].global_fit
    nearby = [
        compute_loss(alpha * a, beta * b)
        for a, b in ((1.05, 1), (0.95, 1), (1, 1.05), (1, 0.95), (1.1, 0.9), (0.9, 1.1))
    ]
    assert compute_loss(alpha, beta) < min(nearby)


def test_training_is_deterministic_and_heads_round_trip(cache, tmp_path):
    first, again = train_heads(create_config(cache)), train_heads(create_config(cache, out=tmp_path / "out"))
    other = train_heads(create_config(cache, seed=1))
    assert_heads_equal(Heads.load(first.name), again)
    assert other.history != first.history
    assert find_heads(cache) == other.name


def test_streaming_on_low_memory_gives_identical_heads(cache, monkeypatch, caplog):
    resident = train_heads(create_config(cache, recipe="paper", epochs=1))
    monkeypatch.setattr(maps, "get_free_memory", lambda device: 1000)
    with caplog.at_level(logging.INFO, "depthcal"):
        assert_heads_equal(train_heads(create_config(cache, recipe="paper", epochs=1)), resident)
    assert "Streaming" in caplog.text


@pytest.mark.parametrize(("stop", "is_corrupt"), [(2, False), (6, False), (2, True)])
def test_an_interrupted_run_resumes_to_the_same_heads(cache, tmp_path, monkeypatch, stop, is_corrupt):
    uninterrupted, before, epochs = train_heads(create_config(cache, out=tmp_path / "a")), find_heads(cache), []
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)

    def raise_interrupt(label, done, total):
        if (label, done) == ("Train", stop):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_heads(create_config(cache), raise_interrupt)
    assert find_heads(cache) == before
    for path in (cache / "heads/unfinished").iterdir() if is_corrupt else ():
        path.write_bytes(path.read_bytes()[:-1])
    run_epoch = FusedTrainer.run_epoch
    monkeypatch.setattr(FusedTrainer, "run_epoch", lambda trainer: epochs.append(run_epoch(trainer)))
    assert_heads_equal(train_heads(create_config(cache)), uninterrupted)
    assert len(epochs) == (8 if is_corrupt else 8 - stop)
    assert not list((cache / "heads/unfinished").iterdir())


@pytest.mark.parametrize("failing", ["safetensors", "json"])
def test_failed_save_preserves_previous_heads(cache, tmp_path, monkeypatch, failing):
    previous, write = train_heads(create_config(cache, out=tmp_path / "out")), Storage.write

    def write_to_full_disk(self, path, data, durable=False):
        if path.endswith(failing):
            raise DepthcalError("No space left")
        write(self, path, data)

    monkeypatch.setattr(Storage, "write", write_to_full_disk)
    with pytest.raises(DepthcalError):
        train_heads(create_config(cache, out=tmp_path / "out", seed=1))
    assert_heads_equal(Heads.load(tmp_path / "out"), previous)


@pytest.mark.parametrize("pattern", ["heads.json", "*.safetensors"])
@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"1", b"0", 9)])
def test_corrupt_heads_error_names_the_file(trained, tmp_path, pattern, corrupt):
    Heads.load(trained.heads.name).save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(DepthcalError, match=f"{path.name} is (damaged|corrupt)"):
        Heads.load(tmp_path)


def test_heads_of_a_newer_format_are_refused(tmp_path):
    (tmp_path / "heads.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(DepthcalError, match=r"format 99.*Upgrade"):
        Heads.load(tmp_path)


def test_heads_load_from_a_hub_id(trained, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"team/heads": trained.heads.name}[name])
    assert_heads_equal(Heads.load("team/heads"), trained.heads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": ["kitti"]}, "no training split of kitti.*depthcal extract --dataset kitti"),
        ({"recipe": "best"}, "Choose from: default, paper"),
        ({"epochs": 0}, "1 or more"),
        ({"seed": -1}, "0 or more"),
        ({"backbones": ["another"]}, "The cache holds: generated-backbone"),
        ({"out": __file__}, "is a file"),
    ],
)
def test_invalid_config_error_states_corrective_action(trained, options, message):
    with pytest.raises(DepthcalError, match=message):
        train_heads(create_config(trained.path, **options))


@pytest.mark.parametrize(
    ("models", "message"), [({"text_width": 8}, "share no text encoder"), ({"features": {"pyramid": 9}}, "widths")]
)
def test_data_sets_with_incompatible_models_are_refused(cache, models, message):
    generate_cache(cache, 8, dataset="second", **models)
    with pytest.raises(DepthcalError, match=message):
        train_heads(create_config(cache))


@pytest.mark.integration
def test_each_data_set_may_have_its_own_backbone(tmp_path):
    entries = [
        generate_cache(tmp_path, 4, size, dataset=name, features={unused: 1})
        for name, size, unused in (("nyu", (480, 640), "a"), ("kitti", (352, 1216), "b"))
    ]
    heads, (indoor, outdoor) = (
        train_heads(create_config(tmp_path, recipe="paper", epochs=1)),
        (e.backbone for e in entries),
    )
    expected = {"nyu": indoor, "sunrgbd": indoor, "kitti": outdoor, "ddad": outdoor}
    assert indoor != outdoor and {name: heads.get_backbone(name) for name in expected} == expected
    with pytest.raises(DepthcalError, match="backbone"):
        heads.check_models(indoor, heads.text, "kitti")


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_tiny_data_set_gives_finite_heads(tmp_path, frames):
    generate_cache(tmp_path, frames)
    assert np.isfinite(train_heads(create_config(tmp_path)).history[-1]["depth_loss"])


@pytest.mark.integration
def test_training_and_evaluation_import_no_frozen_model(cache):
    code = (
        "import sys, depthcal as d; d.train_heads(d.TrainConfig(sys.argv[1], epochs=1));"
        "d.evaluate_heads(d.EvaluateConfig(sys.argv[1])); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, cache], text=True).split()
    assert not {"transformers", "open_clip", "dask"} & set(modules)


def test_starter_heads_have_parameters_and_no_local_path():
    heads = Heads.load("starter")
    assert {training_set.backbone.source for training_set in heads.training_sets} == {"starter"}
    assert {parameter.requires_grad for parameter in heads.model.parameters()} == {True}
    assert not Path(heads.text.source).is_absolute()


def test_starter_heads_and_their_adaptations_are_not_zero_shot_on_kitti():
    heads = Heads.load("starter")
    adapted = replace(heads, name="adapted", adapted_from=[{"heads": "starter"}])
    for one in heads, adapted:
        assert [one.is_zero_shot(name) for name in ("nyu", "kitti", "ddad")] == [False, False, True]
    assert replace(heads, name="other").is_zero_shot("kitti")

"""Custom heads: training, evaluation, saving and loading."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import depthcal
from depthcal import DepthcalError
from depthcal.calibration.losses import compute_depth_loss
from depthcal.demo.scenes import render_dataset
from depthcal.heads import Heads, find_heads
from depthcal.train import create_heads, load_dataset, train_module
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_text_encoder

EXAMPLE = Path(__file__).parents[2] / "examples/custom_head.py"


class LinearHead(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.linear = nn.Linear(width, 2)
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.linear.bias, -2)

    def forward(self, batch):
        return self.linear(0.1 * batch["features"]["hidden"]).exp().unbind(1)


class FunctionHead(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def compute_loss(head, batch):
    return compute_depth_loss(*head(batch), batch, "relative")


@pytest.fixture(scope="module")
def training(trained):
    return load_dataset("own", cache=trained.path).split_validation()[0]


@pytest.fixture(scope="module")
def heads(training):
    head = LinearHead()
    history = train_module(head, training.create_loader(), compute_loss, torch.optim.Adam(head.parameters(), 0.03), 20)
    return create_heads(head, training, history)


def test_evaluation_matches_direct_computation(trained, heads):
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(trained.path, heads))
    (batch,) = load_dataset("own", "test", trained.path, pixels="exact").create_loader(40)
    scores = result.methods["heads"]
    assert scores["abs_rel"] == pytest.approx(compute_loss(heads.model.network, batch).mean().item(), rel=1e-3)
    assert scores["abs_rel"] < result.methods["global"]["abs_rel"] and 0.75 < scores["coverage"] < 0.99
    assert [entry["epoch"] for entry in heads.history] == list(range(1, 21))


def test_loading_needs_the_class_and_restores_the_weights(cache, heads):
    default = find_heads(cache)
    heads.save(directory := cache / "heads/custom")
    assert find_heads(cache) == default
    for head in LinearHead, LinearHead():
        torch.testing.assert_close(
            Heads.load(directory, head).model.state_dict(), heads.model.state_dict(), equal_nan=True
        )
    for source, head, message in (
        (directory, None, "custom head of class LinearHead"),
        (directory, LinearHead(5), "do not match LinearHead"),
        (default, LinearHead, "built-in heads"),
    ):
        with pytest.raises(DepthcalError, match=message):
            Heads.load(source, head)


def test_caption_and_focal_dependence_is_detected(trained, training, heads):
    head = FunctionHead(lambda batch: (batch["focal"].nan_to_num(1.0), batch["text"][:, 0].exp()))
    dependent = create_heads(head, training)
    assert dependent.needs_caption and dependent.uses_focal and not heads.needs_caption and not heads.uses_focal
    batch = next(iter(training.create_loader()))
    assert heads.model(batch["features"], None, batch["focal"]).alpha.isfinite().all()
    with pytest.raises(DepthcalError, match="need a caption"):
        dependent.model(batch["features"], None, batch["focal"])
    with pytest.raises(DepthcalError, match="features hidden, which were not given"):
        heads.model({name: x for name, x in batch["features"].items() if name != "hidden"}, None, batch["focal"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["oracle"].unbind(1), "'oracle', which is not available"),
        (lambda batch: batch["text"][:, :2], r"must return \(alpha, beta\)"),
        (lambda batch: (batch["focal"], batch["focal"]), "is NaN, which means unknown"),
        (lambda batch: (batch["focal"] / 0, batch["focal"]), "non-finite values on training frames"),
    ],
)
def test_invalid_head_is_refused(training, function, message):
    with pytest.raises(DepthcalError, match=message):
        create_heads(FunctionHead(function), training)


@pytest.mark.parametrize(("split", "message"), [("train", "split_validation"), ("test", "train split")])
def test_training_on_held_out_frames_is_refused(trained, split, message):
    with pytest.raises(DepthcalError, match=message):
        create_heads(LinearHead(), load_dataset("own", split, trained.path))


@pytest.mark.parametrize(
    ("batches", "function", "message"),
    [
        (iter([1.0]), lambda layer, x: layer.bias * x, "empty in epoch 2"),
        ([1.0], lambda layer, x: {"depth": layer.bias}, 'a dict with "loss"'),
        ([torch.nan], lambda layer, x: layer.bias * x, "The loss is nan in epoch 1"),
    ],
)
def test_trainer_reports_invalid_loader_or_loss(batches, function, message):
    layer = nn.Linear(1, 1)
    with pytest.raises(DepthcalError, match=message):
        train_module(layer, batches, function, torch.optim.SGD(layer.parameters()), epochs=2)


def test_example_prints_evaluation_table(trained, tmp_path, monkeypatch, capsys):
    arguments = ["--cache", trained.path, "--dataset", "own", "--out", tmp_path, "--epochs", 10]
    monkeypatch.setattr("sys.argv", ["custom_head.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    abs_rel = {row[0]: float(row[1]) for row in rows if row and row[0] in ("heads", "global")}
    assert abs_rel["heads"] < abs_rel["global"]


@pytest.mark.integration
def test_prediction_matches_cached_features_for_custom_head_and_named_feature(tmp_path):
    root, cache = render_dataset(tmp_path / "rooms", "rooms", 8, 2, (48, 64)), tmp_path / "cache"
    models = {
        "backbone": write_tiny_backbone(tmp_path / "backbone"),
        "text_encoder": write_tiny_text_encoder(tmp_path / "text"),
    }
    depthcal.extract_dataset(depthcal.ExtractConfig("rooms", root, cache=cache, manifests=tmp_path, views=0, **models))
    training, _ = load_dataset("rooms", cache=cache).split_validation()
    head = LinearHead(training.get_features("hidden").shape[1])
    train_module(head, training.create_loader(), compute_loss, torch.optim.Adam(head.parameters(), 0.03), 3)
    create_heads(head, training).save(tmp_path / "heads")
    custom = Heads.load(tmp_path / "heads", LinearHead(head.linear.in_features))
    overrides = {"features": ("hidden", "aspect"), "language": False, "focal": False}
    built_in = depthcal.train_heads(depthcal.TrainConfig(cache, epochs=2, overrides=overrides))
    for heads in custom, built_in:
        (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(cache, heads))
        prediction = depthcal.load(heads, precision="float32")(root / result.images[0])
        expected = [result.get_column("heads", name)[0] for name in ("alpha", "beta")]
        assert [prediction.alpha, prediction.beta] == pytest.approx(expected, rel=0.02)

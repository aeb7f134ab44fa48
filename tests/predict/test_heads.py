"""Prediction with real heads on tiny frozen models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import depthcal
from depthcal.calibration.recipes import DEFAULT
from depthcal.demo.scenes import render_dataset, render_scene
from depthcal.frozen.text import TextEncoder
from depthcal.heads import Heads, find_heads
from depthcal.predict import alignment
from depthcal.train import create_heads, load_dataset
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_captioner, write_tiny_text_encoder

pytestmark = pytest.mark.integration

PHOTO = "rooms/test/rgb/0000-room.png"


def test_predict_agrees_with_evaluate_on_the_same_pixels(cli, trained):
    cache, rooms = ("--cache", trained / "cache"), trained / "rooms"
    focal = json.loads((rooms / "intrinsics.json").read_text())["fy"]
    assert cli("evaluate", *cache, "--save-depth", "evaluated").exit_code == 0
    input_options = "--captions", rooms / "captions.jsonl", "--focal", focal
    result = cli("predict", rooms / "test/rgb", "--out", "predicted", *cache, *input_options)
    heads = Heads.load(find_heads(str(trained / "cache"))).name
    assert heads in result.stderr
    evaluated = sorted(Path("evaluated/test/rgb").glob("*.npy"))
    assert len(evaluated) == 3
    for path in evaluated:
        np.testing.assert_allclose(np.load(Path("predicted", path.name)), np.load(path), rtol=2e-3)
        assert json.loads(Path("predicted", f"{path.stem}.json").read_text())["models"]["heads"] == heads


def test_batch_equals_single_calls_and_depth_depends_on_focal(trained):
    predictor, image = depthcal.load(cache=trained / "cache"), Image.open(trained / PHOTO)
    first, *others = (predictor(each, "A room.").depth for each in (trained / PHOTO, image, np.asarray(image)))
    assert (first.shape, first.dtype) == ((48, 64), np.float32)
    np.testing.assert_array_equal(others, [first, first])
    np.testing.assert_array_equal(predictor([np.asarray(image)[::-1], image], "A room.")[1].depth, first)
    assert not np.array_equal(predictor(image, "A room.", focal=30).depth, predictor(image, "A room.", focal=90).depth)


def test_missing_caption_is_generated(trained, tmp_path):
    predictor = depthcal.load(cache=trained / "cache", captioner=str(write_tiny_captioner(tmp_path)))
    prediction = predictor(trained / PHOTO)
    assert prediction.caption == predictor.captioner.describe_image(prediction.image)
    np.testing.assert_array_equal(prediction.depth, predictor(trained / PHOTO, prediction.caption).depth)


@pytest.mark.parametrize(
    ("option", "directory_name", "create_model"),
    [("backbone", "backbone", write_tiny_backbone), ("text_encoder", "text", write_tiny_text_encoder)],
)
def test_explicit_heads_accept_a_moved_model_and_refuse_other_weights(
    trained, tmp_path, option, directory_name, create_model
):
    def predict_depth(**sources):
        return depthcal.load(find_heads(trained / "cache"), **sources)(trained / PHOTO, "A room.").depth

    np.testing.assert_array_equal(
        predict_depth(**{option: shutil.copytree(trained / directory_name, tmp_path / "moved")}), predict_depth()
    )
    with pytest.raises(depthcal.DepthcalError, match="other-weights"):
        predict_depth(**{option: create_model(tmp_path / "other-weights", seed=1)})


def test_missing_model_error_names_the_option(trained, tmp_path):
    heads = Heads.load(find_heads(trained / "cache"))
    replace(heads, text=replace(heads.text, source=str(tmp_path / "missing"))).save(tmp_path / "heads")
    with pytest.raises(depthcal.DepthcalError, match="Set --text-encoder to its new path"):
        depthcal.load(tmp_path / "heads")(trained / PHOTO, "A room.")
    with pytest.raises(depthcal.DepthcalError, match="With --caption"):
        depthcal.load(cache=trained / "cache", captioner=str(tmp_path / "missing"))(trained / PHOTO)


def test_text_encoder_with_a_different_reference_embedding_is_refused(trained, monkeypatch):
    heads = Heads.load(find_heads(trained / "cache"))
    monkeypatch.setattr(TextEncoder, "embed_probe", lambda self: -heads.probe)
    with pytest.raises(depthcal.DepthcalError, match="no longer embeds"):
        depthcal.load(heads)(trained / PHOTO, "A room.")


def test_unknown_dataset_is_refused(trained):
    with pytest.raises(depthcal.DepthcalError, match="Choose from rooms"):
        depthcal.load(cache=trained / "cache", dataset="kitti")


def test_streets_are_flagged_by_heads_trained_indoors(tmp_path, trained):
    root, cache = render_dataset(tmp_path / "rooms", "rooms", 60, 0, (72, 96)), tmp_path / "cache"
    models = {"backbone": "starter", "input_size": 70, "views": 0, "text_encoder": trained / "text"}
    depthcal.extract_dataset(depthcal.ExtractConfig("rooms", root, cache=cache, manifests=tmp_path, **models))
    depthcal.train_heads(depthcal.TrainConfig(cache, epochs=1))
    predictor = depthcal.load(cache=cache)
    rooms, streets = (
        sum(predictor(render_scene(kind, seed, (72, 96)).pixels, "A scene.").unfamiliar for seed in range(100, 120))
        for kind in ("rooms", "streets")
    )
    assert rooms <= 2
    assert streets >= 18


def test_backbone_without_heads_is_aligned_to_the_shipped_heads(trained, tmp_path):
    backbone, image = write_tiny_backbone(tmp_path / "other", seed=1), render_scene("rooms", 7, (96, 128)).pixels
    predictor = depthcal.load(cache=trained / "cache", backbone=backbone)
    caption = "A room." if predictor.generates_captions else None
    prediction = predictor(image, caption)
    assert (prediction.models["heads"], prediction.alignment.source) == ("starter", str(backbone))
    np.testing.assert_array_equal(prediction.relative, predictor.relative_backbone.run([image]).y[0])
    predictor.relative_backbone = None
    assert np.median(prediction.depth / predictor(image, caption).depth) == pytest.approx(1, abs=0.05)


def test_backbone_with_heads_in_the_cache_uses_them(trained):
    predictor = depthcal.load(cache=trained / "cache", backbone=trained / "backbone")
    assert (predictor.heads.name, predictor.relative_backbone) == (find_heads(trained / "cache"), None)


class ConstantHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, batch):
        alpha = self.scale / batch["features"]["level"][:, 0]
        return alpha, torch.full_like(alpha, 0.1)


def test_custom_heads_object_is_used_for_prediction(trained):
    training, _ = load_dataset("rooms", "train", trained / "cache", features=["level"]).split_validation()
    prediction = depthcal.load(create_heads(ConstantHead(), training))(trained / PHOTO, "A room.")
    assert np.mean(1 / prediction.depth) == pytest.approx(0.4, rel=0.02)


def test_heads_trained_on_external_inputs_agree_with_evaluate(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(alignment, "_check_match", lambda *arguments: None)  # no map matches a random backbone
    rooms, cache = trained / "rooms", tmp_path / "cache"
    for path in rooms.glob("*/rgb/*.png"):
        depth = np.asarray(Image.open(str(path).replace("/rgb/", "/depth/")), np.float32).clip(min=100)
        for name, values in (("maps", 1 / depth), ("vectors", np.float32([depth.mean(), depth.std()]))):
            target = tmp_path / name / path.relative_to(rooms).with_suffix(".npy")
            target.parent.mkdir(parents=True, exist_ok=True)
            np.save(target, values)
    sources = {"backbone": trained / "backbone", "text_encoder": trained / "text"}
    sources |= {"relative_depth": tmp_path / "maps", "features": {"moments": tmp_path / "vectors"}}
    depthcal.extract_dataset(depthcal.ExtractConfig("rooms", rooms, cache=cache, manifests=tmp_path, **sources))
    depthcal.train_heads(depthcal.TrainConfig(cache, recipe=replace(DEFAULT, features=("moments",)), epochs=2))
    depthcal.evaluate_heads(depthcal.EvaluateConfig(cache, save_depth=tmp_path / "evaluated"))

    predictor, name = depthcal.load(cache=cache), Path(PHOTO).relative_to("rooms").with_suffix(".npy")
    caption = render_scene("rooms", [0, 1, 0], (48, 64)).captions[0]
    arguments = {"focal": (51.2, 51.2, 31.5, 23.5), "relative_depth": np.load(tmp_path / "maps" / name)}
    with pytest.raises(depthcal.DepthcalError, match="moments"):
        predictor(trained / PHOTO, caption, **arguments)
    prediction = predictor(
        trained / PHOTO, caption, features={"moments": np.load(tmp_path / "vectors" / name)}, **arguments
    )
    np.testing.assert_allclose(prediction.depth, np.load(tmp_path / "evaluated" / name), rtol=3e-3)
    with pytest.raises(depthcal.DepthcalError, match=r"features moments .* `predict` cannot supply.*--heads"):
        depthcal.predict_files(depthcal.PredictConfig([trained / PHOTO], tmp_path / "out", cache=cache))


@pytest.mark.parametrize("arguments", [("app",), ("export", "--out", "model.onnx")])
def test_commands_without_a_relative_depth_option_refuse_heads_that_need_it(cli, fake_predictor, arguments):
    fake_predictor.relative_depth_name = "mymodel"
    result = cli(*arguments)
    assert result.exit_code == 1 and f"maps 'mymodel', which `{arguments[0]}` cannot supply" in result.stderr


def test_precision_option_reaches_the_backbone(trained, cli):
    options = "--cache", trained / "cache", "--out", "out", "--precision"
    for precision in "float32", "bfloat16":
        assert cli("predict", trained / PHOTO, *options, precision).exit_code == 0
        assert json.loads(next(Path("out").glob("*.json")).read_text())["models"]["precision"] == precision

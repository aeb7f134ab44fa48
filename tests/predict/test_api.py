"""Input types, batches, lazy loading, and the examples in the docs."""

import importlib
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import depthcal
from depthcal.demo.scenes import render_dataset, render_scene
from depthcal.predict import ModelConfig
from tests.documentation import ROOT, run_examples
from tests.predict import fakes
from tests.predict.fakes import compute_expected_depth, generate_image


def save_png(image, directory):
    Image.fromarray(image).save(directory / "image.png")
    return directory / "image.png"


@pytest.mark.parametrize(
    "convert",
    [
        save_png,
        lambda image, _: Image.fromarray(image),
        lambda image, _: image[..., ::-1].copy()[..., ::-1],
        lambda image, _: image.transpose(2, 0, 1),
        lambda image, _: torch.tensor(image),
        lambda image, _: (torch.tensor(image).permute(2, 0, 1) / 255).requires_grad_(),
    ],
    ids=["path", "pil", "negative_strides", "channels_first", "tensor", "float_tensor"],
)
def test_every_image_type_gives_the_same_depth(convert, tmp_path):
    depth = fakes.create_predictor()(convert(generate_image(), tmp_path), "A room.").depth
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, compute_expected_depth(generate_image()), rtol=1e-5)


def test_list_is_batched_by_size_and_returned_in_order():
    predictor = fakes.create_predictor()
    images = [generate_image(*((64, 48) if seed in (1, 4) else (48, 64)), seed) for seed in range(10)]
    predictions = predictor(images, "A room.")
    assert predictor.calls.batch_sizes == [6, 2, 2]
    for prediction, image in zip(predictions, images, strict=True):
        np.testing.assert_allclose(prediction.depth, compute_expected_depth(image), rtol=1e-5)
    assert predictor([]) == []


def test_4d_tensor_is_a_batch():
    images = np.stack([generate_image(seed=seed) for seed in range(3)])
    predictions = fakes.create_predictor()(torch.tensor(images).permute(0, 3, 1, 2), ["A.", None, "C."])
    assert [prediction.caption for prediction in predictions] == ["A.", "Scene 1.", "C."]
    np.testing.assert_allclose(
        [prediction.depth for prediction in predictions], compute_expected_depth(images), rtol=1e-5
    )


MATRIX = [[240, 0, 32], [0, 240, 24], [0, 0, 1]]


@pytest.mark.parametrize(
    ("focal", "expected"),
    [
        (240, [5, 5]),
        ((240, 240, 32, 24), [5] * 4),
        (MATRIX, [5] * 3),
        (np.stack([MATRIX] * 3), [5] * 3),
        ([240, 288, 336], [5, 6, 7]),
        ([[240], None, MATRIX, (288, 288, 32, 24)], [5, np.nan, 5, 6]),
    ],
)
def test_batch_takes_one_camera_or_one_per_image(focal, expected):
    predictor = fakes.create_predictor()
    predictor([generate_image()] * len(expected), "A room.", focal=focal)
    np.testing.assert_array_equal(predictor.calls.focals, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"caption": ["A."]}, "`caption` must be a list of 4"),
        ({"relative_depth": np.ones((48, 64))}, "`relative_depth` must be a list of 4"),
        ({"focal": [240, 240, 32, 24]}, "one camera or four"),
    ],
)
def test_invalid_batch_arguments_are_refused(arguments, message):
    with pytest.raises(depthcal.DepthcalError, match=message):
        fakes.create_predictor()([generate_image()] * 4, **arguments)


def test_extra_features_are_passed_to_the_heads():
    predictor = fakes.create_predictor()
    predictor(generate_image(), "A room.", features={"clip": np.arange(3.0)})
    assert predictor.calls.features[0]["clip"].tolist() == [[0, 1, 2]]
    with pytest.raises(depthcal.DepthcalError, match="finite vector"):
        predictor(generate_image(), "A room.", features={"clip": [1, np.nan]})


def test_heads_that_need_no_caption_generate_one_only_if_a_captioner_is_given():
    predictor = fakes.create_predictor(needs_caption=False)
    assert (predictor(generate_image()).caption, predictor.calls.texts, predictor.calls.described) == (None, [None], 0)
    assert predictor(generate_image(), "A room.").caption == "A room."
    assert predictor.calls.texts[1] is not None
    predictor.config = ModelConfig(captioner="counter")
    assert predictor(generate_image()).caption == "Scene 1."


@pytest.mark.integration
def test_public_names_are_documented_and_not_shadowed_by_submodules():
    for module in pkgutil.iter_modules(depthcal.__path__):
        assert module.name not in depthcal.__all__
        importlib.import_module(f"depthcal.{module.name}")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL))
    identifiers = set(re.findall(r"\w+", code))
    assert [name for name in depthcal.__all__ if name not in identifiers or not callable(getattr(depthcal, name))] == []


@pytest.mark.integration
def test_prediction_without_a_caption_imports_no_text_model_or_cache_library(tmp_path):
    script = """if True:
        import sys, depthcal
        assert not {"numpy", "torch"} & set(sys.modules)
        from depthcal.heads import Heads
        if Heads.load("starter").needs_caption:
            import dataclasses
            from depthcal.calibration.model import Calibrator
            heads = Heads.load("starter")
            heads.model = Calibrator(dataclasses.replace(heads.model.recipe, language=False), heads.model.shape)
        else:
            heads = None
        assert depthcal.load(heads)("image.png").depth.shape == (48, 64)
        unexpected = {"zarr", "dask", "av", "onnx", "gradio", "transformers", "open_clip", "sentence_transformers"}
        unexpected |= {"depthcal.frozen.text", "depthcal.frozen.captioning"}
        assert not unexpected & set(sys.modules), unexpected & set(sys.modules)
    """
    save_png(generate_image(), tmp_path)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["image.png"]


@pytest.mark.integration
def test_documented_examples_run_with_shipped_and_then_trained_heads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DEPTHCAL_DATA", raising=False)
    monkeypatch.setattr("depthcal.extract.pipeline.get_default_view_count", lambda frame_count: 0)
    Image.fromarray(render_scene("rooms", 7).pixels).save("photo.jpg")
    render_dataset("data/mycam", "rooms", 8, 2, (48, 64))
    measuring = run_examples(ROOT / "docs/measuring.md")
    assert measuring["corrected"].measure_length((160, 120), (160, 220)).metres == pytest.approx(1.2)
    assert measuring["sharp"].alignment.correlation > 0.9
    names = run_examples(ROOT / "docs/python.md")
    assert names["prediction"].models["heads"] == "starter"
    assert names["done"].sidecars[tmp_path / "photo.jpg"]["models"]["heads"] != "starter"
    assert np.all((names["near"] <= names["metres"]) & (names["metres"] <= names["far"]))
    assert "162-degree" in capsys.readouterr().out

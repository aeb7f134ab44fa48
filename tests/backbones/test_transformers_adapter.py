"""The adapter against transformers' own preprocessing and post-processing, on small random models of every class."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoImageProcessor, AutoModelForDepthEstimation
from transformers.models.auto.modeling_auto import MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES

from depthcal.errors import DepthcalError
from depthcal.frozen.backbones import identify_backbone, load_backbone, load_backbone_by_id
from depthcal.frozen.backbones.conventions import ARCHITECTURES, is_depth_output
from tests.backbones.images import add_white_border, make_image
from tests.tiny import ADAPTED_MODELS, write_adapted_backbone


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    return cache(lambda name: write_adapted_backbone(tmp_path_factory.mktemp(name), name))


def test_every_model_type_of_transformers_has_a_convention():
    assert set(MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES) <= set(ARCHITECTURES)


@pytest.mark.parametrize("name", ADAPTED_MODELS)
@torch.no_grad()
def test_y_is_the_inverse_depth_that_transformers_computes(get_directory, name):
    if name in ("chmv2", "tipsv2_dpt") and name not in MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES:
        pytest.skip(f"this version of transformers has no {name}")
    directory, size = get_directory(name), (112, 224)  # needs no padding to a multiple of 14 or 16
    image = make_image(*size)
    processor = AutoImageProcessor.from_pretrained(directory)
    model = AutoModelForDepthEstimation.from_pretrained(directory)
    inputs = processor(image, return_tensors="pt")
    output = model(**inputs)
    output.field_of_view = torch.tensor([2 * np.degrees(np.arctan(0.5))], dtype=torch.float32)  # focal = width
    sizes = {"source_sizes" if name == "zoedepth" else "target_sizes": [size]}
    expected = processor.post_process_depth_estimation(output, **sizes)[0]["predicted_depth"]
    if ADAPTED_MODELS[name] == "depth" or name == "depth_pro":  # Depth Pro's post-processing inverts its output
        expected = 1 / expected

    backbone = load_backbone(directory)
    actual = backbone.run([image])
    assert backbone.get_input_size(*size) == inputs["pixel_values"].shape[2:]
    assert (actual.y[0] - expected).abs().mean() < 0.25 * expected.std()  # the interpolation differs
    assert actual.y.mean().item() == pytest.approx(expected.mean().item(), rel=0.01)
    assert set(actual.features) == {"pyramid", "fusion", "hidden", "level", "trim", "aspect"}
    for shape in [(1, 1), (3, 900), (70, 50)]:
        other = backbone.run([make_image(*shape)])
        assert other.y.shape == (1, *shape) and other.y.isfinite().all()
        for feature in ("pyramid", "fusion", "hidden"):
            assert other.features[feature].shape == actual.features[feature].shape
            assert not torch.equal(other.features[feature], actual.features[feature])


def test_features_equal_those_of_the_native_network(model_directory, tmp_path):
    """A negative `head_in_index` and its positive equivalent are one model, but only the first runs natively."""
    directory = shutil.copytree(model_directory, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"head_in_index": 3}))
    images = [make_image(224, 224)]
    expected = load_backbone(model_directory, size=224, precision="float32").run(images)
    actual = load_backbone(directory, size=224).run(images)
    torch.testing.assert_close(actual.y, expected.y, rtol=1e-3, atol=1e-3)
    # The adapter's "hidden" includes the class token, one of 257.
    torch.testing.assert_close(actual.features.pop("hidden"), expected.features.pop("hidden"), rtol=0, atol=0.02)
    torch.testing.assert_close(actual.features, expected.features, rtol=1e-3, atol=1e-3)


def test_symmetric_padding_is_removed(get_directory):
    """The model's output for a zero-padded image, cropped by hand, must equal the output for the image."""
    backbone, image = load_backbone(get_directory("dpt_dinov2"), keep_border=True), make_image(75, 100)
    backbone._processor.do_normalize = False  # makes the processor's padding equal to black pixels
    padded = backbone.run([np.pad(image, [(4, 5), (6, 6), (0, 0)])]).y[:, 4:-5, 6:-6]
    assert (backbone.run([image]).y - padded).abs().mean() < 0.2 * padded.std()


def test_zero_depth_gives_finite_y(get_directory, tmp_path):
    directory = shutil.copytree(get_directory("dpt_dinov2"), tmp_path / "model")
    tensors = load_file(directory / "model.safetensors")
    save_file(tensors | {"head.head.4.bias": torch.tensor([-100.0])}, directory / "model.safetensors")
    assert load_backbone(directory).run([make_image(70, 70)], dtype=torch.float16).y.isfinite().all()


def test_threads_and_borders_do_not_mix_results(get_directory):
    backbone = load_backbone(get_directory("glpn"))
    images = [make_image(120, 160, seed) for seed in range(3)] + [add_white_border(make_image(116, 156), 2, 2, 2, 2)]
    expected = backbone.run(images)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda image: backbone.run([image]), images))
    torch.testing.assert_close(
        torch.cat([output.features["hidden"] for output in outputs]), expected.features["hidden"]
    )
    torch.testing.assert_close(expected.y[3, 3:-3, 3:-3], backbone.run([images[3][3:-3, 3:-3]]).y[0])


def test_input_size_is_bounded_and_configurable(get_directory):
    assert load_backbone(get_directory("glpn")).get_input_size(3000, 4000) == (512, 672)
    assert load_backbone(get_directory("glpn"), size=96).get_input_size(480, 640) == (96, 128)
    assert load_backbone(get_directory("metric_depth_anything"), size=(42, 98)).get_input_size(480, 640) == (42, 98)
    with pytest.raises(DepthcalError, match="Omit --input-size"):
        load_backbone(get_directory("dpt"), size=(64, 96)).run([make_image(64, 96)])


def test_fingerprint_depends_on_size_and_processor_but_not_on_path(get_directory, tmp_path):
    directory = shutil.copytree(get_directory("glpn"), tmp_path / "model")
    model_id = identify_backbone(directory)
    assert load_backbone_by_id(model_id).id == model_id
    assert identify_backbone(get_directory("glpn")).fingerprint == model_id.fingerprint
    assert identify_backbone(directory, size=96).fingerprint != model_id.fingerprint
    processor_path = directory / "preprocessor_config.json"
    processor_path.write_text(json.dumps(json.loads(processor_path.read_text()) | {"size_divisor": 64}))
    assert identify_backbone(directory).fingerprint != model_id.fingerprint
    processor_path.unlink()
    with pytest.raises(DepthcalError, match=r"no preprocessor_config\.json"):
        identify_backbone(directory)


def test_missing_weight_is_refused(get_directory, tmp_path):
    directory = shutil.copytree(get_directory("glpn"), tmp_path / "model")
    tensors = load_file(directory / "model.safetensors")
    del tensors["head.head.0.weight"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(DepthcalError, match=r"head\.head\.0\.weight"):
        load_backbone(directory)


def test_dpt_with_unknown_encoder_must_declare_its_output():
    config = {"model_type": "dpt", "backbone_config": {"model_type": "resnet"}}
    with pytest.raises(DepthcalError, match="depth_estimation_type"):
        is_depth_output("model", config)
    assert is_depth_output("model", config | {"depth_estimation_type": "metric"})
    assert not is_depth_output("model", config | {"depth_estimation_type": "relative"})

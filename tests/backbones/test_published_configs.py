"""The published checkpoints' own JSON files, which omit defaults and keep obsolete keys, over random weights."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForDepthEstimation

from depthcal.frozen.backbones import load_backbone
from tests.backbones.images import make_image
from tests.tiny import randomize_parameters

PROCESSOR = {
    "do_normalize": True,
    "do_pad": False,
    "ensure_multiple_of": 14,
    "image_mean": [0.485, 0.456, 0.406],
    "image_processor_type": "DPTImageProcessor",
    "image_std": [0.229, 0.224, 0.225],
    "keep_aspect_ratio": True,
    "resample": 3,
    "size": {"height": 518, "width": 518},
    "size_divisor": None,
}


def make_config(taps, width=384, neck=(48, 96, 192, 384), fusion=64, **encoder):
    encoder |= {"model_type": "dinov2", "hidden_size": width, "image_size": 518, "patch_size": 14}
    encoder |= {"out_features": [f"stage{tap}" for tap in taps], "out_indices": taps, "reshape_hidden_states": False}
    return {
        "_commit_hash": None,
        "architectures": ["DepthAnythingForDepthEstimation"],
        "backbone": None,
        "backbone_config": encoder,
        "fusion_hidden_size": fusion,
        "head_hidden_size": 32,
        "head_in_index": -1,
        "model_type": "depth_anything",
        "neck_hidden_sizes": neck,
        "patch_size": 14,
        "reassemble_factors": [4, 2, 1, 0.5],
        "reassemble_hidden_size": width,
        "torch_dtype": "float32",
        "transformers_version": None,
        "use_pretrained_backbone": False,
    }


CONFIGS = {
    "V1 Small": make_config([9, 10, 11, 12], num_attention_heads=6),
    "V2 Small": make_config([3, 6, 9, 12], num_attention_heads=6),
    "V2 Base": make_config([3, 6, 9, 12], 768, (96, 192, 384, 768), 128),
}


@pytest.mark.integration
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_depth_anything_as_published_equals_transformers(tmp_path, name):
    (tmp_path / "config.json").write_text(text := json.dumps(CONFIGS[name]))
    model = randomize_parameters(AutoModelForDepthEstimation.from_config(AutoConfig.from_pretrained(tmp_path)), 0)
    model.head.conv3.weight.abs_()
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(text)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    assert "backbone.encoder.layer.0.attention.attention.query.weight" in load_file(tmp_path / "model.safetensors")

    image = make_image(70, 98)
    pixels = (torch.from_numpy(image) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = model(pixels.permute(2, 0, 1)[None]).predicted_depth
    found = load_backbone(tmp_path, size=70, precision="float32", device="cpu").run([image]).y
    assert (found - expected).abs().max() < 1e-3 * expected.std()
    assert load_backbone(tmp_path, precision="float32", device="cpu").get_input_size(480, 640) == (518, 686)

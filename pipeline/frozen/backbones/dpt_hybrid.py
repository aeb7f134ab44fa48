"""DPT-Hybrid: a ResNet-50 feeding a ViT-B, at any multiple of 32, from transformers' layout or DPT's original one."""

import re
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, LayerNorm, TransformerBlock
from .network import Activations, Decoder, DepthNetwork, Encoder, Weights, unflatten_tokens

RESNET = "dpt.embeddings.backbone.bit"
NECK = "neck.reassemble_stage"

ORIGINAL_NAMES = {
    r"pretrained\.model\.patch_embed\.backbone\.stem\.conv": f"{RESNET}.embedder.convolution",
    r"pretrained\.model\.patch_embed\.backbone\.stem": f"{RESNET}.embedder",
    r"pretrained\.model\.patch_embed\.backbone\.stages\.(\d)\.blocks": rf"{RESNET}.encoder.stages.\1.layers",
    r"pretrained\.model\.patch_embed\.proj": "dpt.embeddings.projection",
    r"pretrained\.model\.cls_token": "dpt.embeddings.cls_token",
    r"pretrained\.model\.pos_embed": "dpt.embeddings.position_embeddings",
    r"pretrained\.model\.blocks\.(\d+)\.norm1": r"dpt.encoder.layer.\1.layernorm_before",
    r"pretrained\.model\.blocks\.(\d+)\.attn\.qkv": r"dpt.encoder.layer.\1.attention.attention.qkv",
    r"pretrained\.model\.blocks\.(\d+)\.attn\.proj": r"dpt.encoder.layer.\1.attention.output.dense",
    r"pretrained\.model\.blocks\.(\d+)\.norm2": r"dpt.encoder.layer.\1.layernorm_after",
    r"pretrained\.model\.blocks\.(\d+)\.mlp\.fc1": r"dpt.encoder.layer.\1.intermediate.dense",
    r"pretrained\.model\.blocks\.(\d+)\.mlp\.fc2": r"dpt.encoder.layer.\1.output.dense",
    **{rf"pretrained\.act_postprocess{i + 1}\.0\.project": f"{NECK}.readout_projects.{i}" for i in (2, 3)},
    **{rf"pretrained\.act_postprocess{i + 1}\.3": f"{NECK}.layers.{i}.projection" for i in (2, 3)},
    r"pretrained\.act_postprocess4\.4": f"{NECK}.layers.3.resize",
    **{rf"scratch\.layer{i + 1}_rn": f"neck.convs.{i}" for i in range(4)},
    **{rf"scratch\.refinenet{4 - i}": f"neck.fusion_stage.layers.{i}" for i in range(4)},
    r"resConfUnit(\d)\.conv": r"residual_layer\1.convolution",
    r"out_conv": "projection",
    r"scratch\.output_conv": "head.head",
}
"""Substitutions, applied in order, from the names in DPT's .pt files to transformers' names."""


class DptHybrid(DepthNetwork):
    multiple = 32
    processor: ClassVar = {"size": 384, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
    unused_weights = rf"dpt\.(layernorm|pooler)\.|pretrained\.model\.(norm|head)\.|{Decoder.unused_weights}"

    @staticmethod
    def parse_options(config: dict[str, Any]) -> dict[str, Any]:
        return {
            "heads": config.get("num_attention_heads"),
            "taps": [index + 1 for index in config.get("backbone_out_indices", [2, 5, 8, 11])[2:]],
            "eps": config.get("layer_norm_eps", 1e-12),
            "groups": (config.get("backbone_config") or {}).get("num_groups", 32),
        }

    @staticmethod
    def rename_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            for pattern, replacement in ORIGINAL_NAMES.items():
                name = re.sub(pattern, replacement, name)
            parts = ("query", "key", "value") if ".qkv." in name else ("qkv",)
            renamed |= zip((name.replace("qkv", part) for part in parts), tensor.chunk(len(parts)), strict=True)
        return renamed

    def __init__(self, weights: Weights, heads: int | None, taps: list[int], eps: float, groups: int) -> None:
        super().__init__()
        self.stem = StandardizedConvNorm(
            weights, f"{RESNET}.embedder.convolution", f"{RESNET}.embedder.norm", groups, stride=2
        )
        self.stages = nn.ModuleList(_build_stage(weights, i, groups) for i in range(3))
        weight, bias = weights.pop_parameters("dpt.embeddings.projection")
        self.embed = Conv(weights.runtime, weight, bias)
        blocks = [
            _build_block(weights, f"dpt.encoder.layer.{i}", heads or len(bias) // 64, eps) for i in range(taps[-1])
        ]
        self.encoder = Encoder(weights, "dpt.embeddings", blocks, taps, "bilinear")
        self.readout = nn.ModuleList(weights.build_linear(f"{NECK}.readout_projects.{i}.0", "gelu") for i in (2, 3))
        self.project = nn.ModuleList(weights.build_conv(f"{NECK}.layers.{i}.projection") for i in (2, 3))
        self.downsample = weights.build_conv(f"{NECK}.layers.3.resize", stride=2)
        self.decoder = Decoder(weights, ["head.head.0", "head.head.2", "head.head.4"])

    def forward(self, pixels: Tensor) -> Activations:
        x = F.max_pool2d(_pad_same(F.relu(self.stem(pixels)), 3, 2), 3, 2)  # zero padding is neutral after the ReLU
        maps = []
        for stage in self.stages:
            maps.append(x := stage(x))
        tokens, hidden = self.encoder(self.embed(x))
        rows = x.shape[2]
        third, fourth = (
            project(unflatten_tokens(readout(torch.cat([x, x[:, :1].expand_as(x)], 2)), rows))
            for x, readout, project in zip(tokens, self.readout, self.project, strict=True)
        )
        pyramid = [maps[0], maps[1], third, self.downsample(fourth)]
        y, fusion = self.decoder(pyramid, pixels.shape[2:])
        return Activations(y, hidden, pyramid, fusion)


def _build_block(weights: Weights, name: str, heads: int, eps: float) -> TransformerBlock:
    return TransformerBlock(
        heads,
        LayerNorm(*weights.pop_parameters(f"{name}.layernorm_before"), eps),
        weights.build_qkv(f"{name}.attention.attention"),
        weights.build_linear(f"{name}.attention.output.dense"),
        LayerNorm(*weights.pop_parameters(f"{name}.layernorm_after"), eps),
        weights.build_linear(f"{name}.intermediate.dense", "gelu"),
        weights.build_linear(f"{name}.output.dense"),
    )


def _build_stage(weights: Weights, stage_index: int, groups: int) -> nn.Sequential:
    name = f"{RESNET}.encoder.stages.{stage_index}.layers"
    rest = range(1, weights.count_layers(name))
    first = Bottleneck(weights, f"{name}.0", groups, stride=2 if stage_index else 1)
    return nn.Sequential(first, *(Bottleneck(weights, f"{name}.{i}", groups) for i in rest))


def _pad_same(x: Tensor, kernel: int, stride: int) -> Tensor:
    """TensorFlow's "same" padding for sides that `stride` divides: an odd pixel goes to the right and the bottom."""
    total = max(kernel - stride, 0)
    return F.pad(x, [total // 2, total - total // 2] * 2) if total else x


class StandardizedConvNorm(nn.Module):
    """A convolution with standardised weights, then a group norm. In float32: this ResNet amplifies rounding."""

    def __init__(self, weights: Weights, conv: str, norm: str, groups: int, stride: int = 1) -> None:
        super().__init__()
        weight = weights.pop_tensor(f"{conv}.weight")
        self.groups, self.kernel, self.stride = groups, weight.shape[-1], stride
        runtime = replace(weights.runtime, dtype=torch.float32, int16=False)
        self.conv = Conv(runtime, F.layer_norm(weight, weight.shape[1:], eps=1e-8), stride=stride, padding=0)
        self.weight, self.bias = map(nn.Buffer, weights.pop_parameters(norm))

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(self.conv(_pad_same(x, self.kernel, self.stride)), self.groups, self.weight, self.bias)


class Bottleneck(nn.Module):
    """A residual block. The first of a stage has a `stride`, and a convolution on its shortcut."""

    def __init__(self, weights: Weights, name: str, groups: int, stride: int | None = None) -> None:
        super().__init__()
        self.first, self.second, self.third = (
            StandardizedConvNorm(weights, f"{name}.conv{i}", f"{name}.norm{i}", groups, step)
            for i, step in enumerate((1, stride or 1, 1), 1)
        )
        shortcut = f"{name}.downsample.conv", f"{name}.downsample.norm"
        self.shortcut = StandardizedConvNorm(weights, *shortcut, groups, stride) if stride else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.third(self.second(self.first(x).relu_()).relu_()).add_(self.shortcut(x)).relu_()

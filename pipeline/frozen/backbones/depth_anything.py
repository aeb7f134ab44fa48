"""Depth Anything V1 and V2: a DINOv2 encoder under DPT's decoder, from weights in transformers' layout."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .edges import sharpen_edges
from .layers import LayerNorm, Linear, TransformerBlock
from .network import Activations, Decoder, DepthNetwork, Encoder, Weights, unflatten_tokens

PATCH = 14


class DepthAnything(DepthNetwork):
    multiple = PATCH
    processor: ClassVar = {"size": 518, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    unused_weights = rf"backbone\.embeddings\.mask_token|{Decoder.unused_weights}"

    @staticmethod
    def parse_options(config: dict[str, Any]) -> dict[str, Any]:
        encoder = config.get("backbone_config") or {"num_attention_heads": 6, "out_indices": [9, 10, 11, 12]}
        return {
            "heads": encoder.get("num_attention_heads", 12),
            "taps": encoder["out_indices"],
            "eps": encoder.get("layer_norm_eps", 1e-6),
            "gain": float(config.get("max_depth") or 1),
        } | ({"sharpens_edges": True} if config.get("sharpens_edges") else {})

    def __init__(
        self, weights: Weights, heads: int, taps: list[int], eps: float, gain: float, sharpens_edges: bool = False
    ) -> None:
        super().__init__()
        self.gain, self.sharpens_edges = gain, sharpens_edges
        weight, bias = weights.pop_parameters("backbone.embeddings.patch_embeddings.projection")
        self.embed = Linear(replace(weights.runtime, dtype=torch.float32), weight.permute(0, 2, 3, 1).flatten(1), bias)
        blocks = [_build_block(weights, f"backbone.encoder.layer.{i}", heads, eps) for i in range(taps[-1])]
        self.encoder = Encoder(weights, "backbone.embeddings", blocks, taps, "bicubic")
        self.norm = LayerNorm(*weights.pop_parameters("backbone.layernorm"), eps)
        stages = [f"neck.reassemble_stage.layers.{i}" for i in range(4)]
        self.project = nn.ModuleList(weights.build_conv(f"{stage}.projection") for stage in stages)
        self.resize = nn.ModuleList(
            [
                TransposedConv(weights, f"{stages[0]}.resize"),
                TransposedConv(weights, f"{stages[1]}.resize"),
                nn.Identity(),
                weights.build_conv(f"{stages[3]}.resize", stride=2),
            ]
        )
        self.decoder = Decoder(weights, ["head.conv1", "head.conv2", "head.conv3"])

    def forward(self, pixels: Tensor) -> Activations:
        batch, _, height, width = pixels.shape
        rows, columns = height // PATCH, width // PATCH
        patches = pixels.permute(0, 2, 3, 1).reshape(batch, rows, PATCH, columns, 3 * PATCH).transpose(2, 3)
        tokens, hidden = self.encoder(self.embed(patches.flatten(3)).permute(0, 3, 1, 2))
        stages = zip(tokens, self.project, self.resize, strict=True)
        pyramid = [resize(project(unflatten_tokens(self.norm(tapped), rows))) for tapped, project, resize in stages]
        y, fusion = self.decoder(pyramid, (height, width))
        if self.sharpens_edges:
            y = sharpen_edges(y, pixels)
        return Activations(y * self.gain, hidden, pyramid, fusion)


def _build_block(weights: Weights, name: str, heads: int, eps: float) -> TransformerBlock:
    def build_scaled_linear(layer: str, scale: str) -> Linear:
        """Fold the LayerScale named `scale` into the linear `layer`."""
        (weight, bias), gain = weights.pop_parameters(f"{name}.{layer}"), weights.pop_tensor(f"{name}.{scale}.lambda1")
        return Linear(weights.runtime, weight * gain[:, None], bias * gain)

    return TransformerBlock(
        heads,
        LayerNorm(*weights.pop_parameters(f"{name}.norm1"), eps),
        weights.build_qkv(f"{name}.attention.attention"),
        build_scaled_linear("attention.output.dense", "layer_scale1"),
        LayerNorm(*weights.pop_parameters(f"{name}.norm2"), eps),
        weights.build_linear(f"{name}.mlp.fc1", "gelu"),
        build_scaled_linear("mlp.fc2", "layer_scale2"),
    )


class TransposedConv(nn.Module):
    """A transposed convolution whose stride is its kernel: computed as one matrix product per pixel."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        weight, bias = weights.pop_parameters(name)
        self.factor = weight.shape[-1]
        self.linear = Linear(weights.runtime, weight.permute(2, 3, 1, 0).flatten(0, 2), bias.repeat(self.factor**2))

    def forward(self, x: Tensor) -> Tensor:
        batch, _, rows, columns = x.shape
        tiles = self.linear(x.permute(0, 2, 3, 1)).unflatten(3, (self.factor, -1)).transpose(2, 3)
        return tiles.reshape(batch, rows * self.factor, columns * self.factor, -1).permute(0, 3, 1, 2)

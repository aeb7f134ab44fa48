"""The base class of native networks, and the encoder and decoder that they share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import DepthcalError
from .checkpoint import Checkpoint
from .layers import Conv, Linear, TransformerBlock
from .runtime import Runtime


@dataclass
class Activations:
    """The results of one forward pass, each in the dtype in which it was computed."""

    y: Tensor
    """Relative inverse depth at the input's size, float32 (B, h, w)."""
    hidden: list[Tensor]
    """The activations inside the MLPs of the third last and the last transformer layer, (B, 4 D, rows, columns)."""
    pyramid: list[Tensor]
    """The four reassembled maps of Eq. 6, (B, C, ., .), finest first."""
    fusion: list[Tensor]
    """The outputs of the four fusion blocks, (B, C, ., .), coarsest first."""


class Weights:
    """A checkpoint's tensors, each consumed once, so that missing and unexpected tensors are detected."""

    def __init__(self, source: str, tensors: dict[str, Tensor], runtime: Runtime) -> None:
        self.source, self.tensors, self.runtime = source, tensors, runtime

    def pop_tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise DepthcalError(f"{self.source} lacks the weight {name}. Download or save the model again.")
        return self.tensors.pop(name).to(torch.float32, copy=True)

    def pop_parameters(self, layer: str) -> tuple[Tensor, Tensor]:
        return self.pop_tensor(f"{layer}.weight"), self.pop_tensor(f"{layer}.bias")

    def count_layers(self, layers: str) -> int:
        """Return the number of indexed layers whose names start with `layers`."""
        return len({name.removeprefix(layers).split(".")[1] for name in self.tensors if name.startswith(f"{layers}.")})

    def build_linear(self, layer: str, activation: str = "none") -> Linear:
        return Linear(self.runtime, *self.pop_parameters(layer), activation)

    def build_conv(self, layer: str, activation: str = "none", stride: int = 1) -> Conv:
        return Conv(self.runtime, *self.pop_parameters(layer), activation, stride)

    def build_qkv(self, attention: str) -> Linear:
        """Fuse the query, key and value projections of `attention` into one layer."""
        weights, biases = zip(
            *(self.pop_parameters(f"{attention}.{part}") for part in ("query", "key", "value")), strict=True
        )
        return Linear(self.runtime, torch.cat(weights), torch.cat(biases))


class DepthNetwork(nn.Module):
    """A backbone family. Its constructor takes (weights, **options), and `forward` maps normalised float32 RGB
    (B, 3, h, w) to `Activations`."""

    multiple: ClassVar[int]
    """Both sides of the input are multiples of this."""
    processor: ClassVar[dict[str, Any]]
    """`size`, `image_mean` and `image_std`, for a checkpoint that does not state them."""
    unused_weights: ClassVar[str]
    """A regular expression for the tensors that checkpoints hold and inference does not need."""

    @staticmethod
    def parse_options(config: dict[str, Any]) -> dict[str, Any]:
        """Return the constructor's keywords from config.json. Their names and values are part of the fingerprint."""
        raise NotImplementedError

    @staticmethod
    def rename_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `tensors` under the names that the constructor reads."""
        return tensors

    @classmethod
    def load(cls, checkpoint: Checkpoint, runtime: Runtime = Runtime()) -> Self:  # noqa: B008
        options = cls.parse_options(checkpoint.config)
        weights = Weights(checkpoint.source, cls.rename_tensors(checkpoint.read_tensors()), runtime)
        network = cls(weights, **options)
        if extra := [name for name in weights.tensors if not re.match(cls.unused_weights, name)]:
            raise DepthcalError(f"{checkpoint.source} holds weights that its architecture lacks, such as {extra[0]}.")
        return network.eval()


class Encoder(nn.Module):
    """A vision transformer whose position embeddings, learned on a square grid, are resized by `mode` to any other.

    `embeddings` names them and the class token. `taps` count layers from one.
    """

    def __init__(
        self, weights: Weights, embeddings: str, blocks: list[TransformerBlock], taps: list[int], mode: str
    ) -> None:
        super().__init__()
        self.blocks, self.taps, self.mode = nn.ModuleList(blocks), taps, mode
        positions = weights.pop_tensor(f"{embeddings}.position_embeddings")
        self.class_token = nn.Buffer(weights.pop_tensor(f"{embeddings}.cls_token") + positions[:, :1])
        self.positions = nn.Buffer(unflatten_tokens(positions, round((positions.shape[1] - 1) ** 0.5)))

    def forward(self, patches: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Embedded patches (B, D, rows, columns) -> each tapped layer (B, 1 + patches, D), `Activations.hidden`."""
        batch, _, rows, columns = patches.shape
        x = patches + F.interpolate(self.positions, (rows, columns), mode=self.mode, align_corners=False)
        x = torch.cat([self.class_token.expand(batch, -1, -1), x.flatten(2).transpose(1, 2)], 1)
        tokens, hidden = [], []
        for layer_number, block in enumerate(self.blocks, 1):
            x, mlp_activations = block(x)
            if len(self.blocks) - layer_number in (0, 2):
                hidden.append(unflatten_tokens(mlp_activations, rows))
            if layer_number in self.taps:
                tokens.append(x)
        return tokens, hidden


def unflatten_tokens(tokens: Tensor, rows: int) -> Tensor:
    """Return the patch tokens of (B, 1 + rows * columns, D) as a channels-last map (B, D, rows, columns)."""
    return tokens[:, 1:].unflatten(1, (rows, -1)).permute(0, 3, 1, 2)


def apply_in_float32(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a row-wise `function` to `x` (B, C, h, w), passing it float32 (B, rows, w, C).

    On a CPU the conversion is done in bands of rows that fit in the cache.
    """
    x = x.permute(0, 2, 3, 1)
    if x.dtype == torch.float32 or not x.is_cpu:
        return function(x.float())
    return torch.cat([function(band.float()) for band in x.split(max(1, 2**18 // x[:, 0].numel()), 1)], 1)


def _upsample_map(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


class ResidualUnit(nn.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.first, self.second = (
            weights.build_conv(f"{name}.convolution1", "relu"),
            weights.build_conv(f"{name}.convolution2"),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(F.relu(x))).add_(x)


class Decoder(nn.Module):
    """DPT's decoder, which Depth Anything shares: fuse the pyramid from coarse to fine, then three convolutions."""

    unused_weights = r"neck\.fusion_stage\.layers\.0\.residual_layer1\."

    def __init__(self, weights: Weights, head: Sequence[str]) -> None:
        super().__init__()
        stages = [f"neck.fusion_stage.layers.{i}" for i in range(4)]
        self.input_convs = nn.ModuleList(
            Conv(weights.runtime, weights.pop_tensor(f"neck.convs.{i}.weight")) for i in range(4)
        )
        self.lateral = nn.ModuleList(ResidualUnit(weights, f"{stage}.residual_layer1") for stage in stages[1:])
        self.refine = nn.ModuleList(ResidualUnit(weights, f"{stage}.residual_layer2") for stage in stages)
        self.project = nn.ModuleList(weights.build_conv(f"{stage}.projection") for stage in stages)
        self.head_conv1, self.head_conv2 = weights.build_conv(head[0]), weights.build_conv(head[1], "relu")
        weight, bias = weights.pop_parameters(head[2])
        self.output_weight, self.output_bias = nn.Buffer(weight.view(-1, 1)), nn.Buffer(bias)

    def forward(self, pyramid: list[Tensor], size: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Return Y at `size`, and the outputs of the fusion blocks."""
        maps = [conv(x) for conv, x in zip(self.input_convs, pyramid, strict=True)][::-1]
        sizes = [*(x.shape[2:] for x in maps[1:]), [2 * side for side in maps[-1].shape[2:]]]
        fusion: list[Tensor] = []
        for i, x in enumerate(maps):
            x = self.lateral[i - 1](x).add_(fusion[-1]) if fusion else x
            # A 1x1 convolution commutes with interpolation, and costs a quarter before it.
            fusion.append(_upsample_map(self.project[i](self.refine[i](x)), sizes[i]))
        x = self.head_conv1(fusion[-1])
        if quantized := self.head_conv2.quantized:
            bands = (quantized.iterate_upsampled_bands(image, size) for image in x)
            y = torch.stack([torch.cat([band @ self.output_weight for band in image_bands]) for image_bands in bands])
        else:  # in float32, or Y would have the 8 significant bits of bfloat16
            y = apply_in_float32(lambda rows: rows @ self.output_weight, self.head_conv2(_upsample_map(x, size)))
        return F.relu(y[..., 0] + self.output_bias), fusion

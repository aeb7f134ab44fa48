"""Layers that evaluate an ensemble of G independent MLPs with batched matrix products."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..constants import EPSILON


class EnsembleLinear(nn.Module):
    """G linear layers: `weight` is (G, inputs, outputs) and `bias` (G, outputs). Both start at zero."""

    def __init__(self, input_width: int, output_width: int, member_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(member_count, input_width, output_width))
        self.bias = nn.Parameter(torch.zeros(member_count, output_width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, None], x, self.weight)


class EnsembleMlp(nn.Module):
    """G MLPs with a ReLU between consecutive layers. Maps (G, B, widths[0]) to (G, B, widths[-1])."""

    def __init__(self, widths: Sequence[int], member_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EnsembleLinear(*pair, member_count) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x)
        return x

    def get_layer_tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's (weight, bias), detached from autograd but sharing the parameters' storage."""
        return [(layer.get_parameter("weight").detach(), layer.get_parameter("bias").detach()) for layer in self.layers]

    def initialize_member(self, member_index: int, generator: torch.Generator) -> None:
        """Initialize as `nn.Linear` does, except that the last layer stays zero, which converges in fewer steps."""
        for weight, bias in self.get_layer_tensors()[:-1]:
            bound = weight.shape[1] ** -0.5
            weight[member_index].uniform_(-bound, bound, generator=generator)
            bias[member_index].uniform_(-bound, bound, generator=generator)


class Standardizer(nn.Module):
    """A fixed affine map for each of `width` columns; the identity until `fit_statistics` is called."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Buffer(torch.ones(width)), nn.Buffer(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain).add_(self.shift)

    def fit_statistics(self, x: Tensor) -> None:
        """Set the map that gives the columns of `x` (N, width) mean 0 and standard deviation 1."""
        self.gain.copy_(compute_inverse_std(x))
        self.shift.copy_(-x.mean(0) * self.gain)


def compute_inverse_std(x: Tensor) -> Tensor:
    """Return 1 / std of each column of `x` (N, D), bounded so that a near-constant column stays finite on new data."""
    std = x.std(0, correction=0)
    return 1 / std.clamp(min=0.1 * std.median()).clamp(min=EPSILON + 1e-3 * x.abs().mean())

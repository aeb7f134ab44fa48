"""The two heads: the caption's envelope (Eq. 4), the visual selector (Eq. 7), and their combination (Eq. 3)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from .mlp import EnsembleMlp, Standardizer
from .recipes import Recipe


class HeadOutput(NamedTuple):
    """The terms of Eq. 3 in the unconstrained space, each (..., 2). Without a language head, `mu` is constant."""

    theta: Tensor
    mu: Tensor
    radius: Tensor


class CalibrationHeads(nn.Module):
    """G ensemble members. `mlps` has "prior" if `recipe.language` is set, and "selector" if `recipe.vision` is."""

    def __init__(self, recipe: Recipe, feature_width: int, text_width: int, member_count: int) -> None:
        super().__init__()
        self.recipe, self.member_count = recipe, member_count
        self.centre = nn.Buffer(torch.zeros(2))
        """The fixed part of mu's bias: the median unconstrained oracle of the training frames."""
        self.mlps: dict[str, EnsembleMlp] = {}
        self.standardizers: dict[str, Standardizer] = {}
        if recipe.language:  # the last layer concatenates the two linear heads of Eq. 4
            self._add_mlp("prior", [text_width, *[recipe.width] * recipe.trunk_layers, 4 if recipe.envelope else 2])
        if recipe.vision:
            self._add_mlp("selector", [feature_width, *[recipe.width] * (recipe.selector_layers - 1), 2])

    def _add_mlp(self, name: str, widths: Sequence[int]) -> None:
        self.mlps[name], self.standardizers[name] = EnsembleMlp(widths, self.member_count), Standardizer(widths[0])
        self.add_module(name, self.mlps[name])
        self.add_module(f"{name}_input", self.standardizers[name])

    def forward(self, features: Tensor, text: Tensor) -> HeadOutput:
        """Return every member's output, (G, B, 2), for `features` (B, D) and the caption embeddings `text` (B, Dt)."""
        inputs = {"prior": text, "selector": features}
        outputs = {
            name: mlp(self.standardizers[name](inputs[name]).expand(self.member_count, -1, -1))
            for name, mlp in self.mlps.items()
        }
        return self.compute_theta(**outputs)

    def compute_theta(self, prior: Tensor | None = None, selector: Tensor | None = None) -> HeadOutput:
        """Eq. 3, theta = mu + radius * tanh(selector), from the outputs of the two MLPs."""
        recipe, centre = self.recipe, self.centre
        if prior is None:  # without an envelope the selector is unbounded
            assert selector is not None
            return HeadOutput(centre + selector, centre.expand_as(selector), torch.zeros_like(selector))
        if recipe.envelope:
            offset, raw_radius = prior.chunk(2, -1)
            radius = softplus(raw_radius).clamp(max=recipe.max_radius)
        else:
            offset, radius = prior, torch.full_like(prior, float(recipe.vision))
        mu = centre + offset
        if selector is None:
            return HeadOutput(mu, mu, radius)
        if recipe.selector_proposes:
            selector = (selector - offset) / radius
        return HeadOutput(torch.addcmul(mu, radius, selector.tanh()), mu, radius)

    def copy_member_state(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return the state dict of an ensemble that has only the members `start` to `stop`."""
        per_member = dict(self.named_parameters())
        return {name: (x[start:stop] if name in per_member else x).clone() for name, x in self.state_dict().items()}

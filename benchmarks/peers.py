"""Training in idiomatic torch: the peers of the kernel and training topics."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from .inputs import FEATURE_WIDTHS, TEXT_WIDTH


def compute_plain_depth_loss(y: Tensor, truth: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Eq. 11 for (B, P) maps, with `truth` in metres and 0 at invalid pixels."""
    depth, valid = 1 / (alpha[:, None] * y + beta[:, None]).clamp(min=1e-6), truth > 0
    return ((depth - truth).abs() * valid).sum(1) / valid.sum(1)


def build_mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class PlainHeads(nn.Module):
    """The paper's heads with Eq. 10."""

    def __init__(self) -> None:
        super().__init__()
        self.prior = build_mlp(TEXT_WIDTH, 256, 256, 256, 4)
        self.selector = build_mlp(FEATURE_WIDTHS["pyramid"], 256, 256, 2)

    def forward(self, features: Tensor, text: Tensor, oracle: Tensor, y: Tensor, truth: Tensor) -> Tensor:
        """Return the mean loss. `oracle` is the clamped (B, 2) fit; `y` and `truth` are (B, P)."""
        mu, radius = self.prior(text).chunk(2, 1)
        radius = softplus(radius).clamp(max=3)
        theta = mu + radius * self.selector(features).tanh()
        alpha, beta = softplus(theta[:, 0]), theta[:, 1].sigmoid()
        target = torch.stack([oracle[:, 0].expm1().log(), oracle[:, 1].logit(1e-6)], 1)
        loss = compute_plain_depth_loss(y, truth, alpha, beta) + (torch.stack([alpha, beta], 1) - oracle).abs().sum(1)
        return (loss + 0.1 * softplus((target - mu).abs() - radius).sum(1) + 0.01 * radius.sum(1)).mean()


def create_plain_step(module: nn.Module, compute_loss: Callable[..., Tensor]) -> Callable[..., None]:
    """Return a function that takes one step of fused AdamW on `compute_loss(*arguments)`."""
    optimizer = torch.optim.AdamW(module.parameters(), 3e-5, fused=True)

    def take_step(*arguments: object) -> None:
        optimizer.zero_grad()
        compute_loss(*arguments).backward()
        optimizer.step()

    return take_step


def create_plain_update(layers: Sequence[dict]) -> Callable[[], None]:
    """Return the equivalent of `linear_step` on each of `layers`: matrix products, then one step of fused AdamW."""
    states = [(layer["weight"][0].clone(), layer["bias"][0].clone(), layer["x"][0], layer["dy"][0]) for layer in layers]
    parameters = [tensor for state in states for tensor in state[:2]]
    optimizer = torch.optim.AdamW(parameters, 3e-5, fused=True, capturable=parameters[0].is_cuda)

    def update_layers() -> None:
        for (weight, bias, x, dy), layer in zip(states, layers, strict=True):
            weight.grad, bias.grad = x.T @ dy, dy.sum(0)
            if layer["need_dx"]:
                torch.mm(dy, weight.T)
        optimizer.step()

    return update_layers

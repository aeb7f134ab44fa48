"""The plain trainer: an autograd loop for any module, loss and optimizer."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ..errors import DepthcalError
from ..heads import History

log = logging.getLogger(__name__)


def train_module(
    module: nn.Module,
    batches: Iterable[Any],
    compute_loss: Callable[[Any, Any], Tensor | Mapping[str, Tensor]],
    optimizer: torch.optim.Optimizer,
    epochs: int = 1,
    scheduler: LRScheduler | None = None,
) -> History:
    """Train `module` in place, leave it in evaluation mode, and return the mean of each loss term per epoch.

    Args:
        batches: iterated once per epoch, such as a `DataLoader` or the result of `CacheDataset.create_loader`.
        compute_loss: maps (module, batch) to the loss, or to a dict in which "loss" is minimized and every entry is
            logged. A value is a scalar, or has one element per image and is then averaged.
        scheduler: stepped after every optimizer step.
    """
    if not isinstance(epochs, int) or epochs < 1:
        raise DepthcalError(f"epochs must be an integer, 1 or more; got {epochs!r}.")
    history: History = []
    module.train()
    for epoch in range(1, epochs + 1):
        values: dict[str, list[Tensor]] = {}
        for batch in batches:
            terms = compute_loss(module, batch)
            terms = {"loss": terms} if isinstance(terms, Tensor) else terms
            if "loss" not in terms:
                raise DepthcalError(f'compute_loss must return a tensor or a dict with "loss"; got {list(terms)}.')
            optimizer.zero_grad()
            terms["loss"].mean().backward()
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            for name, value in terms.items():  # reduced after the epoch, so that a step never waits for the device
                values.setdefault(name, []).append(value.detach().flatten())
        if not values:
            raise DepthcalError(f"`batches` is empty in epoch {epoch}. Pass a loader that can be iterated repeatedly.")
        means = {name: float(torch.cat(parts).float().mean()) for name, parts in values.items()}
        if not math.isfinite(means["loss"]):
            raise DepthcalError(f"The loss is {means['loss']} in epoch {epoch}. Check the loss and the learning rate.")
        log.debug("Epoch %d: %s", epoch, means)
        history.append({"epoch": epoch, **means})
    module.eval()
    return history

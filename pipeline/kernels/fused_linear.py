"""G independent linear layers on a small batch: the forward pass, and the backward pass fused with AdamW."""

import torch
from torch import Tensor

from . import backends
from .reference import BETA1, BETA2


def linear(weight: Tensor, bias: Tensor, x: Tensor, relu: bool) -> Tensor:
    """Return `x @ weight + bias` as (G, B, O), followed by a ReLU if `relu`. Shapes are those of `linear_step`.

    The result is outside autograd. On a CPU, each output row is independent of the other rows, the other
    layers and the thread count.
    """
    layer_count, input_count, output_count = weight.shape
    _check_tensors(weight, bias=(bias, (layer_count, output_count)), x=(x, (layer_count, x.shape[1], input_count)))
    backend = backends.select_backend(weight)
    arrays = (backend.from_tensor(tensor.detach().contiguous()) for tensor in (weight, bias, x))
    return backend.to_tensor(backend.apply_linear(*arrays, bool(relu)))


def linear_step(
    weight: Tensor, bias: Tensor, moments: Tensor, x: Tensor, dy: Tensor, hyper: Tensor, need_dx: bool = True
) -> Tensor | None:
    """Backpropagate `dy` through `y = x @ weight + bias`, and apply one AdamW step in place.

    All tensors are float32, on one device and outside autograd.

    Args:
        weight: (G, I, O), contiguous.
        bias: (G, O), contiguous.
        moments: The optimizer state from `create_moments`.
        x: (G, B, I) inputs, with any strides.
        dy: (G, B, O) output gradients, with any strides.
        hyper: (4,) values of `compute_adamw_hyperparameters`, or (G, 4) for different values in each layer.
        need_dx: Whether to compute the input gradient.

    Returns:
        The (G, B, I) input gradient under the weights before the step, or None if not `need_dx`.
    """
    (layer_count, input_count, output_count), batch_size = weight.shape, x.shape[1]
    _check_tensors(
        weight,
        bias=(bias, (layer_count, output_count)),
        moments=(moments, (2, layer_count, input_count + 1, output_count)),
        x=(x, (layer_count, batch_size, input_count)),
        dy=(dy, (layer_count, batch_size, output_count)),
        hyper=(hyper, (4,) if hyper.ndim == 1 else (layer_count, 4)),
    )
    if not (weight.is_contiguous() and bias.is_contiguous() and moments.is_contiguous()):
        raise ValueError("`weight`, `bias` and `moments` must be contiguous, because they are updated in place.")
    backend = backends.select_backend(weight)
    tensors = weight, bias, moments, x, dy, hyper.expand(layer_count, 4)
    dx = backend.update_linear(*(backend.from_tensor(tensor.contiguous()) for tensor in tensors), bool(need_dx), False)
    return backend.to_tensor(dx) if need_dx else None


def create_moments(weight: Tensor) -> Tensor:
    """Return AdamW's initial first and second moments as (2, G, I + 1, O) zeros. Row I belongs to the bias."""
    layer_count, input_count, output_count = weight.shape
    return weight.new_zeros(2, layer_count, input_count + 1, output_count)


def compute_adamw_hyperparameters(rate: float, weight_decay: float, step: int) -> tuple[float, float, float, float]:
    """Return `hyper` for `step`, counted from 1: the learning rate, the weight decay and the two bias corrections."""
    return rate, weight_decay, 1 - BETA1**step, 1 - BETA2**step


def _check_tensors(weight: Tensor, **arguments: tuple[Tensor, tuple[int, ...]]) -> None:
    """Raise `ValueError` unless each argument, a (tensor, shape) pair, is float32 of that shape on one device."""
    for name, (tensor, expected_shape) in arguments.items():
        if tensor.shape != expected_shape:
            raise ValueError(
                f"`{name}` must have shape {expected_shape} for `weight` of shape {tuple(weight.shape)}; "
                f"got {tuple(tensor.shape)}."
            )
        if not weight.dtype is tensor.dtype is torch.float32:
            raise ValueError(f"`weight` and `{name}` must have dtype float32; got {weight.dtype} and {tensor.dtype}.")
        if tensor.device != weight.device:
            raise ValueError(f"`weight` and `{name}` must be on one device; got {weight.device} and {tensor.device}.")

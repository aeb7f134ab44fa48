"""The CPU backend, in Numba. Its functions take and return NumPy arrays that share memory with the tensors."""

from torch import Tensor
from torch import from_numpy as to_tensor

from .depth import compute_loss_and_gradient, compute_metrics
from .linear import apply_linear, update_linear
from .objective import backpropagate_objective, predict_parameters

from_tensor = Tensor.numpy

__all__ = [
    "apply_linear",
    "backpropagate_objective",
    "compute_loss_and_gradient",
    "compute_metrics",
    "from_tensor",
    "predict_parameters",
    "to_tensor",
    "update_linear",
]

"""The CUDA backend, in Triton.

No reduction uses atomics, so results are reproducible. Grids are computed from host integers and nothing synchronises
with the device, so a call can be captured in a CUDA graph once an earlier call has compiled its kernels.
"""

from ..reference import from_tensor, to_tensor
from .depth import compute_loss_and_gradient, compute_metrics
from .linear import apply_linear, update_linear
from .objective import backpropagate_objective, predict_parameters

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

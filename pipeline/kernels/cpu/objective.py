"""`kernels.objective` on the CPU."""

import numpy as np

from .. import objective
from .intrinsics import compile_kernel, compile_subroutine

_FUNCTIONS = objective.compile_functions(compile_subroutine, int, {})
_predict_sample, _backpropagate_sample = _FUNCTIONS.predict_sample, _FUNCTIONS.backpropagate_sample


@compile_kernel
def predict_parameters(
    prior: np.ndarray, selector: np.ndarray, settings: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    member_count, batch_size, prior_width = prior.shape
    parameters = np.empty((2, member_count * batch_size), np.float32)
    for g in range(member_count):
        for b in range(batch_size):
            alpha, beta = _predict_sample(prior[g, b], prior_width - 2, selector[g, b], settings[g], targets[g, b])
            parameters[0, g * batch_size + b], parameters[1, g * batch_size + b] = alpha, beta
    return parameters


@compile_kernel
def backpropagate_objective(
    prior: np.ndarray,
    selector: np.ndarray,
    settings: np.ndarray,
    targets: np.ndarray,
    depth_loss: np.ndarray,
    terms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    member_count, batch_size, prior_width = prior.shape
    d_prior, d_selector = np.empty(prior.shape, np.float32), np.empty(selector.shape, np.float32)
    for g in range(member_count):
        for b in range(batch_size):
            row = g * batch_size + b
            inputs = prior[g, b], prior_width - 2, selector[g, b], settings[g], targets[g, b]
            loss = depth_loss[0, row], depth_loss[1, row], depth_loss[2, row]
            _backpropagate_sample(*(inputs + loss + (1 / batch_size, d_prior[g, b], d_selector[g, b], terms[g, b])))
    return d_prior, d_selector

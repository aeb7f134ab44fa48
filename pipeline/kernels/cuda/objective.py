"""`kernels.objective` on CUDA, with one program for each sample."""

# Triton interprets annotations as its own types, so tensor and scalar parameters of kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import objective

SETTINGS, TARGETS, TERMS = map(tl.constexpr, (objective.SETTING_COUNT, objective.TARGET_COUNT, objective.TERM_COUNT))


def predict_parameters(prior: Tensor, selector: Tensor, settings: Tensor, targets: Tensor) -> Tensor:
    member_count, batch_size, prior_width = prior.shape
    parameters = prior.new_empty((2, member_count * batch_size))
    with torch.cuda.device_of(prior):
        launch = _predict_samples[batch_size, member_count]
        launch(
            prior,
            selector,
            settings,
            targets,
            parameters,
            prior_width,
            selector.shape[2],
            num_warps=1,
            enable_fp_fusion=True,
        )
    return parameters


def backpropagate_objective(
    prior: Tensor, selector: Tensor, settings: Tensor, targets: Tensor, depth_loss: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    member_count, batch_size, prior_width = prior.shape
    gradients = torch.empty_like(prior), torch.empty_like(selector)
    tensors = prior, selector, settings, targets, depth_loss, *gradients, terms
    with torch.cuda.device_of(prior):
        _backpropagate_samples[batch_size, member_count](
            *tensors, prior_width, selector.shape[2], num_warps=1, enable_fp_fusion=True
        )
    return gradients


@triton.jit
def _load_column(row, column):
    return tl.load(row + column)


@triton.jit
def _store_column(row, column, value):
    tl.store(row + column, value)


@triton.jit
def _select_value(condition, if_true, if_false):
    return tl.where(condition, if_true, if_false)


@triton.jit
def _compute_exp(x):
    return tl.exp(x)


@triton.jit
def _compute_log(x):
    return tl.log(x)


@triton.jit
def _compute_abs(x):
    return tl.abs(x)


_PRIMITIVES = {
    "load_column": _load_column,
    "store_column": _store_column,
    "where": _select_value,
    "Row": tl.constexpr(None),
    "tl": tl,
}
_PRIMITIVES |= {"exp": _compute_exp, "log": _compute_log, "abs": _compute_abs}
_FUNCTIONS = objective.compile_functions(triton.jit, tl.constexpr, _PRIMITIVES)
_predict_sample, _backpropagate_sample = _FUNCTIONS.predict_sample, _FUNCTIONS.backpropagate_sample


# fmt: off
@triton.jit(do_not_specialize=["targets"])
def _predict_samples(prior, selector, settings, targets, parameters, PRIOR: tl.constexpr, SELECTOR: tl.constexpr):
    row, row_count = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(0) * tl.num_programs(1)
    settings += tl.program_id(1) * SETTINGS
    alpha, beta = _predict_sample(
        prior + row * PRIOR, PRIOR - 2, selector + row * SELECTOR, settings, targets + row * TARGETS
    )
    tl.store(parameters + row, alpha)
    tl.store(parameters + row_count + row, beta)


@triton.jit(do_not_specialize=["targets"])
def _backpropagate_samples(
    prior, selector, settings, targets, depth_loss, d_prior, d_selector, terms,
    PRIOR: tl.constexpr, SELECTOR: tl.constexpr,
):
    row, row_count = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(0) * tl.num_programs(1)
    settings += tl.program_id(1) * SETTINGS
    depth_loss += row
    _backpropagate_sample(
        prior + row * PRIOR, PRIOR - 2, selector + row * SELECTOR, settings, targets + row * TARGETS,
        tl.load(depth_loss), tl.load(depth_loss + row_count), tl.load(depth_loss + 2 * row_count),
        1.0 / tl.num_programs(0), d_prior + row * PRIOR, d_selector + row * SELECTOR, terms + row * TERMS,
    )
# fmt: on

"""Eq. 10 between the MLPs' outputs and the depth kernel: compiled where possible, and by autograd otherwise."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..calibration.heads import CalibrationHeads
from ..calibration.losses import compute_calibration_loss, compute_envelope_loss, compute_radius_loss
from ..calibration.recipes import Recipe
from ..calibration.transforms import MAX_SLOPE, TRANSFORMS
from ..kernels import backends, objective, reference
from ..kernels.training_step import CompiledObjective, Objective

log = logging.getLogger(__name__)

COMPILED_TRANSFORMS = {
    "paper": objective.SOFTPLUS_SIGMOID,
    "exp": objective.EXPONENTIAL,
    "level": objective.LOG_SCALE_SLOPE,
}
CHECK_SAMPLES = 32


def select_objective(network: CalibrationHeads, recipes: Sequence[Recipe]) -> Objective:
    """Return the compiled objective if it agrees with autograd on random inputs, and the autograd one otherwise.

    A new transform, or an edit to `compute_theta` or to a loss term, therefore takes effect with no new kernel.
    """
    general, recipe = AutogradObjective(network, recipes), network.recipe
    if recipe.mapping in COMPILED_TRANSFORMS and backends.select_backend(network.centre) is not reference:
        flags = recipe.language, recipe.vision, recipe.envelope, recipe.selector_proposes
        shared = *flags, recipe.max_radius, COMPILED_TRANSFORMS[recipe.mapping], MAX_SLOPE
        rows = [[*shared, r.lambda_env, r.lambda_r, r.lambda_cal, *network.centre.tolist()] for r in recipes]
        compiled = CompiledObjective(network.centre.new_tensor(rows))
        pairs = zip(
            _evaluate_on_random_inputs(compiled, network), _evaluate_on_random_inputs(general, network), strict=True
        )
        if all(
            torch.allclose(actual, expected, 1e-3, 1e-4 * expected.abs().max().item()) for actual, expected in pairs
        ):
            return compiled
    log.info("The compiled objective does not cover these heads, so training uses autograd, which is slower.")
    return general


class AutogradObjective:
    """Differentiates the functions in `calibration`. `recipes` gives each member's loss weights."""

    def __init__(self, network: CalibrationHeads, recipes: Sequence[Recipe]) -> None:
        self._network, self._backend = network, backends.select_backend(network.centre)
        weights = [(recipe.lambda_env, recipe.lambda_r, recipe.lambda_cal) for recipe in recipes]
        self._lambdas = network.centre.new_tensor(weights)[:, None]

    @torch.enable_grad()
    def predict_parameters(self, outputs: Mapping[str, Any], targets: Any) -> Any:
        recipe, to_tensor = self._network.recipe, self._backend.to_tensor
        self._outputs = {name: to_tensor(output).detach().requires_grad_() for name, output in outputs.items()}
        units, oracle, oracle_theta = to_tensor(targets).chunk(3, -1)
        theta, mu, radius = self._network.compute_theta(**self._outputs)
        parameters = TRANSFORMS[recipe.mapping].constrain(theta)
        calibration_loss = compute_calibration_loss(parameters, oracle)
        envelope_loss = radius_loss = torch.zeros_like(calibration_loss)
        if recipe.envelope:
            envelope_loss, radius_loss = compute_envelope_loss(mu, radius, oracle_theta), compute_radius_loss(radius)
        self._terms = torch.stack([envelope_loss, radius_loss, calibration_loss], -1)
        self._parameters = (parameters * units).flatten(0, 1).T
        return self._backend.from_tensor(self._parameters.detach().contiguous())

    def compute_gradients(
        self, outputs: Mapping[str, Any], targets: Any, depth_loss: Any, terms: Any
    ) -> Mapping[str, Any]:
        depth_loss, terms = self._backend.to_tensor(depth_loss), self._backend.to_tensor(terms)
        terms[..., 0], terms[..., 1:] = depth_loss[0].view(terms.shape[:2]), self._terms.detach()
        gradients = torch.autograd.grad(
            [self._parameters, self._terms],
            list(self._outputs.values()),
            [depth_loss[1:], self._lambdas.expand_as(self._terms)],
        )
        means = (self._backend.from_tensor((total / terms.shape[1]).contiguous()) for total in gradients)
        return dict(zip(self._outputs, means, strict=True))


def _evaluate_on_random_inputs(candidate: Objective, network: CalibrationHeads) -> list[Tensor]:
    """Return the predictions, loss terms and gradients of `candidate`. The inputs are the same in every call."""
    backend, generator = backends.select_backend(network.centre), torch.Generator().manual_seed(0)

    def create_random(*shape: int) -> Any:
        return backend.from_tensor((2 * torch.randn(shape, generator=generator)).to(network.centre.device))

    batch_shape = network.member_count, CHECK_SAMPLES
    widths = {name: mlp.get_layer_tensors()[-1][0].shape[2] for name, mlp in network.mlps.items()}
    outputs = {name: create_random(*batch_shape, width) for name, width in widths.items()}
    targets, terms = (create_random(*batch_shape, count) for count in (objective.TARGET_COUNT, objective.TERM_COUNT))
    parameters = candidate.predict_parameters(outputs, targets)
    gradients = candidate.compute_gradients(
        outputs, targets, create_random(3, network.member_count * CHECK_SAMPLES), terms
    )
    return [backend.to_tensor(array) for array in (parameters, terms, *(gradients[name] for name in outputs))]

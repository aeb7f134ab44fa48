"""Consecutive AdamW steps of the built-in heads, as a sequence of backend kernels with no autograd."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from . import backends
from .objective import TERM_COUNT
from .pixel_batch import Pixels


class LayerState(NamedTuple):
    """One layer of G members, shaped as for `linear_step`."""

    weight: Tensor
    bias: Tensor
    moments: Tensor


class Objective(Protocol):
    """Eq. 10 as a function of the MLPs' outputs. Arrays are of the backend's type."""

    def predict_parameters(self, outputs: Mapping[str, Any], targets: Any) -> Any:
        """Return (2, G * B) alpha and beta, from each MLP's (G, B, O) output and the (G, B, 6) `targets`."""

    def compute_gradients(
        self, outputs: Mapping[str, Any], targets: Any, depth_loss: Any, terms: Any
    ) -> Mapping[str, Any]:
        """Return the gradient of the batch mean by each of `outputs`, and fill the (G, B, 4) `terms`.

        `depth_loss` (3, G * B) holds the depth loss and its derivatives at the result of `predict_parameters`.
        """


class CompiledObjective:
    """The closed form in `kernels.objective`, for MLPs named "prior" and "selector". `settings` is (G, 12)."""

    def __init__(self, settings: Tensor) -> None:
        self._backend = backends.select_backend(settings)
        self._settings = self._backend.from_tensor(settings)

    def predict_parameters(self, outputs: Mapping[str, Any], targets: Any) -> Any:
        return self._backend.predict_parameters(*self._get_output_pair(outputs), self._settings, targets)

    def compute_gradients(
        self, outputs: Mapping[str, Any], targets: Any, depth_loss: Any, terms: Any
    ) -> Mapping[str, Any]:
        arguments = *self._get_output_pair(outputs), self._settings, targets, depth_loss, terms
        d_prior, d_selector = self._backend.backpropagate_objective(*arguments)
        return {"prior": d_prior, "selector": d_selector}

    @staticmethod
    def _get_output_pair(outputs: Mapping[str, Any]) -> tuple[Any, Any]:
        """An absent MLP's argument is filled with the other's output, which the flags in `settings` then mask."""
        prior, selector = outputs.get("prior"), outputs.get("selector")
        return selector if prior is None else prior, prior if selector is None else selector


def run_training_steps(
    mlps: Mapping[str, Sequence[LayerState]],
    objective: Objective,
    inputs: Mapping[str, Tensor],
    targets: Tensor,
    hyper: Tensor,
    pixel_batches: Iterable[tuple[Pixels, Tensor]],
    kind: str,
) -> Tensor:
    """Run K steps on G members with batches of B samples, updating `mlps` in place.

    Tensors must be contiguous float32 on one device, and outside autograd.

    Args:
        mlps: Name -> layers, with a ReLU between consecutive layers.
        objective: Maps the MLPs' outputs to (alpha, beta), and back to gradients.
        inputs: Name -> (K, G, B, I) inputs of that MLP.
        targets: (K, G, B, 6) per-sample constants of `objective`.
        hyper: (K, G, 4) values of `compute_adamw_hyperparameters`.
        pixel_batches: For each step, the pixels and the (G * B,) image indices into them.
        kind: The depth loss: "l1" or "relative".

    Returns:
        (K, G, B, 4) unweighted terms of Eq. 10, before each step's update.
    """
    step_count, member_count, batch_size, _ = targets.shape
    for name, layers in mlps.items():
        expected_shape = step_count, member_count, batch_size, layers[0].weight.shape[1]
        if inputs[name].shape != expected_shape or hyper.shape != (step_count, len(layers[0].weight), 4):
            raise ValueError(
                f"`inputs[{name!r}]` must have shape {expected_shape} and `hyper` {(step_count, member_count, 4)}; "
                f"got {tuple(inputs[name].shape)} and {tuple(hyper.shape)}."
            )
    backend, terms = backends.select_backend(targets), targets.new_empty((*targets.shape[:3], TERM_COUNT))
    convert: Callable[[Tensor], Any] = backend.from_tensor
    arrays = {name: [tuple(map(convert, layer)) for layer in layers] for name, layers in mlps.items()}
    input_arrays = {name: convert(x) for name, x in inputs.items()}
    steps = zip(convert(targets), convert(hyper), convert(terms), pixel_batches, strict=True)
    for step, (step_targets, step_hyper, step_terms, (pixels, index)) in enumerate(steps):
        if index.shape != (member_count * batch_size,):
            raise ValueError(f"Image indices must have shape ({member_count * batch_size},); got {tuple(index.shape)}.")
        activations, outputs = {}, {}
        for name, layer_arrays in arrays.items():
            activations[name] = values = [input_arrays[name][step]]
            for weight, bias, _ in layer_arrays:
                values.append(backend.apply_linear(weight, bias, values[-1], len(values) < len(layer_arrays)))
            outputs[name] = values.pop()

        parameters = objective.predict_parameters(outputs, step_targets)
        depth_loss = backend.compute_loss_and_gradient(
            pixels, convert(index), parameters[0], parameters[1], kind == "relative"
        )
        gradients = objective.compute_gradients(outputs, step_targets, depth_loss, step_terms)

        for name, layer_arrays in arrays.items():
            gradient, values = gradients[name], activations[name]
            for layer in reversed(layer_arrays):
                x = values.pop()
                is_hidden = bool(values)
                gradient = backend.update_linear(*layer, x, gradient, step_hyper, is_hidden, is_hidden)
    return terms

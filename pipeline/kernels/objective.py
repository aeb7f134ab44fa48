"""The built-in heads' outputs to (alpha, beta), and the gradient of Eq. 10 by those outputs, for one sample.

This is the closed form of what autograd derives from `calibration`. The functions are branch-free scalar code, so that
one source compiles for both Numba and Triton: see `compile_functions`. Parameters annotated `Row` are 1-D arrays in
Numba and pointers in Triton, and are accessed only through `load_column` and `store_column`.
"""

from collections.abc import Callable, Mapping
from math import exp, log
from types import FunctionType, SimpleNamespace
from typing import Any

type Row = Any

# Columns of a member's `settings`. Flags are 0 or 1. CENTRE has two columns, one for each component of theta.
LANGUAGE, VISION, ENVELOPE, SELECTOR_PROPOSES, MAX_RADIUS, TRANSFORM, MAX_SLOPE = range(7)
LAMBDA_ENV, LAMBDA_R, LAMBDA_CAL, CENTRE = range(7, 11)
SETTING_COUNT = 12
# Values of the TRANSFORM column.
SOFTPLUS_SIGMOID, EXPONENTIAL, LOG_SCALE_SLOPE = range(3)
# Columns of a sample's `targets`, two each: the units of (alpha, beta), the oracle in those units, and its theta.
UNITS, ORACLE, ORACLE_THETA = 0, 2, 4
TARGET_COUNT = 6
# Columns of a sample's `terms`: the unweighted terms of Eq. 10.
DEPTH_LOSS, ENVELOPE_LOSS, RADIUS_LOSS, CALIBRATION_LOSS = range(4)
TERM_COUNT = 4


def compile_functions(
    compile_function: Callable, wrap_constant: Callable, primitives: Mapping[str, Any]
) -> SimpleNamespace:
    """Return this module's scalar functions, compiled for one backend.

    Args:
        compile_function: The backend's decorator for device functions.
        wrap_constant: Converts an integer to a compile-time constant.
        primitives: The backend's replacements for global names, such as `load_column`, `where` and `exp`.
    """
    namespace = {name: wrap_constant(value) if name.isupper() else value for name, value in globals().items()}
    for name, value in list(namespace.items()):
        if isinstance(value, FunctionType) and value.__module__ == __name__ and value is not compile_functions:
            namespace[name] = primitives.get(name) or compile_function(FunctionType(value.__code__, namespace))
    namespace |= primitives
    return SimpleNamespace(**namespace)


def load_column(row: Row, column: int) -> float:
    return row[column]


def store_column(row: Row, column: int, value: float) -> None:
    row[column] = value


def where(condition: int, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


def compute_sign(x: float) -> float:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


def compute_sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


def compute_softplus(x: float) -> float:
    decay = exp(-abs(x))
    return where(x > 0, x, 0.0) + where(decay < 0.01, decay * (1 - decay * (0.5 - decay / 3)), log(1 + decay))


def compute_theta(prior: Row, radius_column: int, selector: Row, settings: Row, k: int) -> tuple[float, ...]:
    """Eq. 3 for component `k`.

    Returns:
        theta, mu, the radius, the derivatives of theta by the offset, the radius and the selector's output, and the
        derivative of the radius by its raw value.
    """
    language, vision = load_column(settings, LANGUAGE) > 0, load_column(settings, VISION) > 0
    bounded, envelope = language & vision, language & (load_column(settings, ENVELOPE) > 0)
    offset, raw_radius = where(language, load_column(prior, k), 0.0), load_column(prior, radius_column + k)
    mu = load_column(settings, CENTRE + k) + offset
    selector_output = where(vision, load_column(selector, k), 0.0)

    radius, max_radius = compute_softplus(raw_radius), load_column(settings, MAX_RADIUS)
    d_raw_radius = where(envelope & (radius <= max_radius), compute_sigmoid(raw_radius), 0.0)
    radius = where(envelope, where(radius > max_radius, max_radius, radius), where(bounded, 1.0, 0.0))

    proposes = bounded & (load_column(settings, SELECTOR_PROPOSES) > 0)
    argument = where(proposes, selector_output - offset, selector_output) / where(proposes, radius, 1.0)
    delta = 2 * compute_sigmoid(2 * argument) - 1  # tanh
    d_delta = 1 - delta * delta
    theta = mu + where(bounded, radius * delta, selector_output)
    d_offset = where(proposes, 1 - d_delta, 1.0)
    d_radius = where(proposes, delta - d_delta * argument, delta)
    d_selector_output = where(bounded, where(proposes, d_delta, radius * d_delta), 1.0)
    return theta, mu, radius, d_offset, d_radius, d_selector_output, d_raw_radius


def apply_transform(theta0: float, theta1: float, settings: Row) -> tuple[float, ...]:
    """Return (alpha, beta) in the sample's units, then d alpha / d theta[0, 1] and d beta / d theta[0, 1]."""
    transform = load_column(settings, TRANSFORM)
    softplus, exponential = transform == SOFTPLUS_SIGMOID, transform == EXPONENTIAL
    scale, fraction = exp(theta0), compute_sigmoid(theta1)
    d_fraction, max_alpha = fraction * (1 - fraction), scale * load_column(settings, MAX_SLOPE)
    alpha = where(softplus, compute_softplus(theta0), where(exponential, scale, max_alpha * fraction))
    beta = where(softplus, fraction, where(exponential, exp(theta1), scale - alpha))
    d_alpha0 = where(softplus, compute_sigmoid(theta0), alpha)
    d_alpha1 = where(softplus | exponential, 0.0, max_alpha * d_fraction)
    d_beta0 = where(softplus | exponential, 0.0, beta)
    d_beta1 = where(softplus, d_fraction, where(exponential, beta, -d_alpha1))
    return alpha, beta, d_alpha0, d_alpha1, d_beta0, d_beta1


def predict_sample(prior: Row, radius_column: int, selector: Row, settings: Row, targets: Row) -> tuple[float, float]:
    """Return the (alpha, beta) that apply to the backbone's raw Y. `radius_column` locates the radius in `prior`."""
    theta0 = compute_theta(prior, radius_column, selector, settings, 0)[0]
    theta1 = compute_theta(prior, radius_column, selector, settings, 1)[0]
    parameters = apply_transform(theta0, theta1, settings)
    return parameters[0] * load_column(targets, UNITS), parameters[1] * load_column(targets, UNITS + 1)


def backpropagate_component(
    prior: Row,
    radius_column: int,
    selector: Row,
    settings: Row,
    targets: Row,
    k: int,
    d_theta: float,
    scale: float,
    d_prior: Row,
    d_selector: Row,
) -> tuple[float, float]:
    """Store `scale` times the gradient by component `k` of each output. Return that component's L_env and L_r."""
    _, mu, radius, d_offset, d_radius, d_selector_output, d_raw_radius = compute_theta(
        prior, radius_column, selector, settings, k
    )
    envelope, distance = load_column(settings, ENVELOPE) > 0, load_column(targets, ORACLE_THETA + k) - mu
    d_excess = where(envelope, load_column(settings, LAMBDA_ENV) * compute_sigmoid(abs(distance) - radius), 0.0)
    radius_gradient = (d_theta * d_radius + load_column(settings, LAMBDA_R) - d_excess) * d_raw_radius
    offset_gradient = d_theta * d_offset - d_excess * compute_sign(distance)
    store_column(d_prior, k, scale * offset_gradient)
    store_column(d_prior, radius_column + k, scale * where(radius_column > 0, radius_gradient, offset_gradient))
    store_column(d_selector, k, scale * d_theta * d_selector_output)
    return where(envelope, compute_softplus(abs(distance) - radius), 0.0), where(envelope, radius, 0.0)


def backpropagate_sample(
    prior: Row,
    radius_column: int,
    selector: Row,
    settings: Row,
    targets: Row,
    loss: float,
    d_alpha: float,
    d_beta: float,
    scale: float,
    d_prior: Row,
    d_selector: Row,
    terms: Row,
) -> None:
    """Store `scale` times the gradient of Eq. 10 in `d_prior` and `d_selector`, and its terms in `terms`.

    `loss`, `d_alpha` and `d_beta` are the depth loss and its derivatives at the result of `predict_sample`.
    """
    theta0 = compute_theta(prior, radius_column, selector, settings, 0)[0]
    theta1 = compute_theta(prior, radius_column, selector, settings, 1)[0]
    alpha, beta, d_alpha0, d_alpha1, d_beta0, d_beta1 = apply_transform(theta0, theta1, settings)
    alpha_error, beta_error = alpha - load_column(targets, ORACLE), beta - load_column(targets, ORACLE + 1)
    lambda_cal = load_column(settings, LAMBDA_CAL)
    alpha_gradient = d_alpha * load_column(targets, UNITS) + lambda_cal * compute_sign(alpha_error)
    beta_gradient = d_beta * load_column(targets, UNITS + 1) + lambda_cal * compute_sign(beta_error)
    d_theta0 = alpha_gradient * d_alpha0 + beta_gradient * d_beta0
    d_theta1 = alpha_gradient * d_alpha1 + beta_gradient * d_beta1
    envelope_loss0, radius_loss0 = backpropagate_component(
        prior, radius_column, selector, settings, targets, 0, d_theta0, scale, d_prior, d_selector
    )
    envelope_loss1, radius_loss1 = backpropagate_component(
        prior, radius_column, selector, settings, targets, 1, d_theta1, scale, d_prior, d_selector
    )
    store_column(terms, DEPTH_LOSS, loss)
    store_column(terms, ENVELOPE_LOSS, envelope_loss0 + envelope_loss1)
    store_column(terms, RADIUS_LOSS, radius_loss0 + radius_loss1)
    store_column(terms, CALIBRATION_LOSS, abs(alpha_error) + abs(beta_error))

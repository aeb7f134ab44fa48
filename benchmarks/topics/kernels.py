"""The CPU kernels against eager torch and NumPy."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from depthcal.calibration.oracle import fit_median, fit_oracle
from depthcal.kernels import depth_loss, depth_metrics, linear_step

from ..hardware import compare_to_bandwidth
from ..inputs import BATCH_SIZE, MAP_PIXELS, WEIGHT_COUNT, create_random_layers, create_random_maps
from ..measurement import Context, Measurement
from ..peers import compute_plain_depth_loss, create_plain_update
from ..timing import run_python, time_alternately, time_median

FIRST_STEP = """
import time
from tests.kernels.test_training_step import CASES, create_problem, run_training_steps
problem = create_problem(CASES["paper"], "cpu")
start = time.perf_counter()
run_training_steps(*problem, "l1")
print(time.perf_counter() - start)
"""


def measure_topic(context: Context) -> Iterator[Measurement]:
    yield from measure_depth_kernels(context.select_size(256, 8), context.select_size(15, 1))

    layers = create_random_layers()
    seconds, peer_seconds = time_alternately(lambda: [linear_step(**x) for x in layers], create_plain_update(layers))
    work, limit = "backward pass and AdamW of the paper's heads", compare_to_bandwidth(24 * WEIGHT_COUNT, seconds)
    yield Measurement(work, seconds, "matmuls and fused AdamW", peer_seconds, note="in the L3 cache", **limit)

    yield from measure_fits()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(context.directory)}
    for state in context.select_size(("compiling", "from Numba's disk cache"), ()):
        seconds = float(run_python("-c", FIRST_STEP, cwd=Path(__file__).parents[2], env=environment))
        yield Measurement(f"the first training step of a process, {state}", seconds)


def measure_depth_kernels(image_count: int, repeats: int) -> Iterator[Measurement]:
    """As in training, each kernel call reads a new batch from more maps than the processor's caches hold."""
    pixels, batch_pixels = create_random_maps(image_count), BATCH_SIZE * MAP_PIXELS
    batches = itertools.cycle(torch.randperm(image_count).split(BATCH_SIZE))
    y, truth = (plane[:batch_pixels].view(BATCH_SIZE, -1).float() for plane in (pixels.y, pixels.depth))
    alpha, beta, truth = torch.full((BATCH_SIZE,), 0.18), torch.full((BATCH_SIZE,), 0.02), truth / 1000

    def run_eager() -> tuple[Tensor, ...]:
        parameters = alpha.clone().requires_grad_(), beta.clone().requires_grad_()
        loss = compute_plain_depth_loss(y, truth, *parameters)
        return loss.detach(), *torch.autograd.grad(loss.sum(), parameters)

    actual = depth_loss(pixels, torch.arange(BATCH_SIZE), alpha, beta)
    torch.testing.assert_close(actual, run_eager(), rtol=1e-3, atol=1e-3)
    seconds, peer_seconds = time_alternately(
        lambda: depth_loss(pixels, next(batches), alpha, beta), run_eager, repeats=repeats
    )
    limit = compare_to_bandwidth(4 * batch_pixels, seconds)
    yield Measurement("depth loss and gradient, 8 maps", seconds, "eager torch", peer_seconds, 25, 60, **limit)
    seconds = time_median(lambda: depth_metrics(pixels, next(batches), alpha, beta, 0.001, 10))
    yield Measurement("all metrics, 8 maps", seconds, **compare_to_bandwidth(4 * batch_pixels, seconds))


def measure_fits() -> Iterator[Measurement]:
    pixels = create_random_maps(BATCH_SIZE)
    y, depth = pixels.y[:MAP_PIXELS].numpy(), pixels.depth[:MAP_PIXELS].numpy()

    def select_valid() -> tuple[np.ndarray, np.ndarray]:
        return y[depth > 0].astype(np.float64), depth[depth > 0] / 1000

    def fit_numpy_oracle() -> tuple[float, float]:
        values, metres = select_valid()
        covariance = np.cov(values, 1 / metres)
        alpha = covariance[0, 1] / covariance[0, 0]
        return alpha, np.mean(1 / metres) - alpha * values.mean()

    def fit_numpy_median() -> float:
        values, metres = select_valid()
        return np.median(1 / values) / np.median(metres)

    seconds, peer_seconds = time_alternately(lambda: fit_oracle(y, depth, 1000), fit_numpy_oracle)
    yield Measurement("oracle, one map", seconds, "NumPy", peer_seconds)
    seconds, peer_seconds = time_alternately(lambda: fit_median(y, depth, 1000), fit_numpy_median)
    yield Measurement("median scaling, one map", seconds, "NumPy", peer_seconds)

"""The CUDA backend: interpreted and cross-compiled without a GPU, and captured in a CUDA graph with one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from depthcal.kernels import (
    Pixels,
    backends,
    compute_adamw_hyperparameters,
    create_moments,
    depth_loss,
    depth_metrics,
    linear,
    linear_step,
)
from depthcal.kernels.training_step import run_training_steps
from tests.kernels.images import create_image
from tests.kernels.test_training_step import CASES, create_problem

triton = pytest.importorskip("triton")

VECTORIZED_KERNELS = {"_sum_loss_tile", "_sum_metric_tile", "_compute_outputs", "_update_rows"}
SCALAR_KERNELS = {"_reduce_loss_tiles", "_reduce_metric_tiles", "_predict_samples", "_backpropagate_samples"}


def create_workload(device):
    """Return a function that calls every kernel on fixed tensors, and the state that it updates."""
    problem = create_problem(CASES["paper"], device)
    maps = Pixels.pack(*zip(create_image(0, 9001), create_image(1, 311), strict=True), [1000, 1000]).to(device)
    index, alpha = torch.tensor([1, 0], device=device), torch.full((2,), 0.2, device=device)
    hyper = torch.tensor(compute_adamw_hyperparameters(0.1, 0.01, 1), device=device)
    weight, x = torch.randn(2, 256, 256, device=device), torch.randn(2, 8, 256, device=device)
    layer = weight, weight[:, 0].clone(), create_moments(weight)

    def run_kernels():
        return (
            run_training_steps(*problem, "relative"),
            linear(*layer[:2], x, relu=True),
            linear_step(*layer, x, x, hyper),
            *depth_loss(maps, index, alpha, alpha),
            depth_metrics(maps, index, alpha, alpha, 0.001, 80),
            depth_metrics(maps, index, alpha, alpha, 0.001, 80, x[:, 0, :3]),
        )

    return run_kernels, [layer, problem[0]]


@pytest.mark.integration
def test_backend_tests_pass_in_the_interpreter():
    tests_directory = Path(__file__).parents[1]
    paths = [tests_directory / "kernels", tests_directory / "evaluate"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "triton_interpreter", *paths]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr  # pytest exits with 5 if it selects no test


@pytest.mark.integration
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_with_vector_loads_and_no_atomics(monkeypatch, capability):
    from triton.backends.compiler import GPUTarget

    from depthcal.kernels import cuda

    # With a mocked driver, Triton's launch code specialises and compiles each call without a device.
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled = {}

    def create_compiling_launcher(kernel, grid):
        def compile_call(*arguments, **options):
            compiled[kernel.__name__] = kernel.warmup(*arguments, grid=grid, **options)  # the largest call is last

        return compile_call

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", create_compiling_launcher)
    monkeypatch.setattr(backends, "select_backend", lambda tensor: cuda)
    create_workload("cpu")[0]()
    assert set(compiled) == VECTORIZED_KERNELS | SCALAR_KERNELS
    for name, kernel in compiled.items():
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert "atom." not in kernel.asm["ptx"]
        assert name in SCALAR_KERNELS or "ld.global.v4" in kernel.asm["ptx"]


@pytest.mark.cuda
def test_cuda_tensors_select_the_triton_backend():
    from depthcal.kernels import cuda

    assert backends.select_backend(torch.empty(0, device="cuda")) is cuda


@pytest.mark.cuda
def test_cuda_graph_replay_is_bit_identical():
    (run_eager, eager_state), (run_captured, captured_state) = create_workload("cuda"), create_workload("cuda")
    run_eager()
    run_captured()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_captured()
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(
            (results, captured_state), (run_eager(), eager_state), rtol=0, atol=0, equal_nan=True
        )

"""The description of this machine, and its measured limits."""

import importlib.metadata
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from .timing import Work, time_call

LIBRARIES = {"cpu": ("torch", "transformers", "numba", "openvino"), "cuda": ("torch", "transformers", "triton")}


def describe_hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, {psutil.cpu_count()} CPU cores"
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = match[1] if (match := re.search(r"model name\s*: (.*)", text)) else platform.machine()
    capability = torch.backends.cpu.get_cpu_capability()
    bfloat16 = "with" if capability == "AVX512" and "avx512_bf16" in text else "without"
    return f"{model}, {torch.get_num_threads()} threads, {capability} {bfloat16} bfloat16"


def describe_versions(device: str) -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in LIBRARIES[device]:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(versions)


def describe_limits(device: str) -> str:
    dtype = "bfloat16" if device == "cuda" else "float32"
    return (
        f"{dtype} matmul {measure_matmul_rate(dtype, device) / 1e9:,.0f} GFLOP/s, "
        f"memory bandwidth {measure_bandwidth(device) / 1e9:,.0f} GB/s"
    )


def compare_to_bandwidth(byte_count: float, seconds: float, device: str = "cpu") -> dict:
    """Return the `Measurement` fields for work that must move `byte_count` bytes."""
    return {"limit_fraction": byte_count / seconds / measure_bandwidth(device), "limit": "memory bandwidth"}


def compare_to_matmul(flop_count: float, seconds: float, precision: str, device: str = "cpu") -> dict:
    """Return the `Measurement` fields for work of `flop_count` operations. Integer kernels are compared to float32."""
    dtype = precision if "float" in precision else "float32"
    return {"limit_fraction": flop_count / seconds / measure_matmul_rate(dtype, device), "limit": f"{dtype} matmul"}


@cache
def measure_matmul_rate(dtype: str, device: str) -> float:
    """Return the best floating-point operations per second of a large matrix product."""
    size = 1024 if device == "cpu" else 8192
    left, right, result = torch.randn(3, size, size, device=device).to(getattr(torch, dtype))
    return 2 * size**3 / _time_best(lambda: torch.mm(left, right, out=result), device)


@cache
def measure_bandwidth(device: str) -> float:
    """Return the best bytes read plus written per second of a copy that exceeds the caches."""
    source, target = torch.ones(2, 1 << (25 if device == "cpu" else 28), device=device)
    return 2 * source.nbytes / _time_best(lambda: target.copy_(source), device)


def _time_best(work: Work, device: str) -> float:
    call_count = 1 if device == "cpu" else 10

    def run_calls() -> None:
        for _ in range(call_count):
            work()
        torch.get_device_module(device).synchronize()

    return min(time_call(run_calls) for _ in range(7)) / call_count

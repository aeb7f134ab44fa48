"""Select the device and the numeric precision of the frozen models."""

import torch

from ..errors import DepthcalError

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int16")


def select_device(device: str | torch.device | None = None) -> torch.device:
    """Validate and return `device`. The default is CUDA if it is available, else the CPU."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        selected = torch.device(device)
    except RuntimeError as error:
        raise DepthcalError(f"{device!r} is not a device. Use cpu, cuda or cuda:N.") from error
    if selected.type != "cpu" and (selected.type != "cuda" or (selected.index or 0) >= torch.cuda.device_count()):
        device_count = torch.cuda.device_count()
        raise DepthcalError(f"Cannot run on {device}: this machine has the cpu and {device_count} CUDA devices.")
    return selected


def has_cpu_bfloat16() -> bool:
    """Return whether torch uses AVX-512 on this CPU and the CPU has bfloat16 dot products.

    This check guards every bfloat16 fast path. `ATEN_CPU_CAPABILITY=avx2` makes it false.
    """
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    )


def select_precision(precision: str, device: torch.device) -> str:
    """Validate `precision` and return the name of the floating-point torch dtype that it implies on `device`.

    "auto" selects a 16-bit type only where the hardware multiplies it faster than float32. "int16" applies to the
    matrix products of depth backbones only; their activations and all other models use float32.
    """
    if precision not in PRECISIONS:
        raise DepthcalError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    if precision != "auto":
        return "float32" if precision == "int16" else precision
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    return "bfloat16" if has_cpu_bfloat16() else "float32"

"""Select the kernels that a native network uses on a device."""

import sys
from dataclasses import dataclass, replace

import torch

from ...errors import DepthcalError
from ...utils.device import has_cpu_bfloat16, select_precision
from ...utils.openmp import FORK_FUNCTION, find_openmp_function

ONEDNN_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise", "_convolution_pointwise")
"""Private operators of torch. If one is absent, the layers use `torch.nn.functional`."""


@dataclass(frozen=True)
class Runtime:
    """The default is plain float32 torch, which exporters can trace."""

    dtype: torch.dtype = torch.float32
    """The dtype of matrix products. Residual streams and normalization layers use float32."""
    onednn: bool = False
    """Use oneDNN's prepacked weights and fused activations."""
    bf16_attention: bool = False
    """Use `attention.attend_bf16`."""
    int16: bool = False
    """Use the kernels of the `int16` package for the layers whose shapes they support. `dtype` is then float32."""

    @property
    def precision(self) -> str:
        """The name that is recorded with cached maps."""
        return "int16" if self.int16 else str(self.dtype).removeprefix("torch.")


def _select_float_runtime(dtype: torch.dtype, device: torch.device) -> Runtime:
    if device.type != "cpu" or not all(hasattr(torch.ops.mkldnn, name) for name in ONEDNN_OPERATORS):
        return Runtime(dtype)
    if dtype == torch.bfloat16 and has_cpu_bfloat16():
        # With AMX, torch's own attention runs on the matrix unit.
        return Runtime(dtype, onednn=True, bf16_attention=not torch.cpu.get_capabilities().get("amx_tile"))
    return Runtime(dtype, onednn=dtype == torch.float32 and torch.backends.cpu.get_cpu_capability().startswith("AVX"))


def select_runtime(precision: str, device: torch.device) -> Runtime:
    """Return the runtime for one of `PRECISIONS`."""
    runtime = _select_float_runtime(getattr(torch, select_precision(precision, device)), device)
    if precision == "int16" and not supports_int16(device):
        raise DepthcalError("Precision int16 needs --device cpu, AVX2 and a Linux build of torch. Use auto.")
    # With AVX-512, float32 has the same peak rate as the 256-bit int16 kernels.
    is_fastest = supports_int16(device) and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return replace(runtime, int16=precision == "int16" or (precision == "auto" and is_fastest))


def supports_int16(device: torch.device) -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and sys.platform == "linux" and bool(find_openmp_function(FORK_FUNCTION))

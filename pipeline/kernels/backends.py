"""Backend selection by device. A backend is a module with the kernel functions of `reference`."""

import atexit
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from subprocess import CalledProcessError
from types import ModuleType

from torch import Tensor

from . import reference


def select_backend(tensor: Tensor) -> ModuleType:
    """Return the Numba backend for a CPU tensor, the Triton backend for a CUDA tensor, and `reference` otherwise."""
    return load_cpu_backend() if tensor.is_cpu else load_cuda_backend() if tensor.is_cuda else reference


@cache
def load_cpu_backend() -> ModuleType:
    """Import the Numba backend on first use, because prediction never needs it."""
    from . import cpu

    return cpu


@cache
def load_cuda_backend() -> ModuleType:
    """Return the Triton backend, or log a warning and return `reference` if Triton cannot launch kernels."""
    try:
        import triton

        from . import cuda

        triton.knobs.cache.dir = _find_writable_directory(triton.knobs.cache.dir)
        triton.runtime.driver.active.get_current_target()  # fails if there is no C compiler for Triton's launcher
    except (ImportError, OSError, RuntimeError, CalledProcessError) as error:
        logging.getLogger(__name__).warning("Using slower torch code on the GPU, because Triton cannot run: %s", error)
        return reference
    return cuda


def _find_writable_directory(preferred_directory: str) -> str:
    """Return `preferred_directory` if it is writable, or else a temporary directory that is removed at exit."""
    with suppress(OSError):
        os.makedirs(preferred_directory, exist_ok=True)
        if os.access(preferred_directory, os.W_OK):
            return preferred_directory
    directory = tempfile.mkdtemp(prefix="depthcal-triton-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory

"""Find the functions of the OpenMP library that torch has loaded, so that kernels can run on torch's threads."""

import ctypes
from functools import cache

import torch

FORK_FUNCTION = "GOMP_parallel"
"""`void (void (*function)(void *), void *argument, unsigned thread_count, unsigned flags)`."""


@cache
def find_openmp_function(name: str) -> int:
    """Return the address of the function `name`, or 0 if the library lacks it."""
    # Symbol lookup in torch's extension module also searches the libraries that it links.
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name, 0), ctypes.c_void_p).value or 0

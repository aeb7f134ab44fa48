"""Fixtures and hooks for the whole suite."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Triton reads TRITON_INTERPRET at import, so tests/kernels/test_triton.py runs these cases in a subprocess.
BACKENDS = (
    [pytest.param("interpreter", marks=pytest.mark.triton_interpreter)]
    if os.environ.get("TRITON_INTERPRET") == "1"
    else ["torch", "numba", pytest.param("cuda", marks=pytest.mark.cuda)]
)


def pytest_configure(config):
    config.addinivalue_line("markers", "triton_interpreter: runs the CUDA backend in Triton's interpreter")
    config.addinivalue_line("markers", "generic_cpu: also runs on kernels compiled for baseline x86-64")
    if worker_count := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # OpenMP spin-waits are slow if oversubscribed
        thread_count = max(torch.get_num_threads() // int(worker_count), 1)
        torch.set_num_threads(thread_count)
        os.environ["OMP_NUM_THREADS"] = str(thread_count)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@contextmanager
def hide_cuda(enabled=True):
    """Hide CUDA from this process and its subprocesses, because tests compare exact CPU results."""
    with pytest.MonkeyPatch.context() as patch:
        if enabled and torch.cuda.is_available():
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Fixtures are shared between tests, so those of a `cuda` test are also created on the CPU."""
    with hide_cuda():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with hide_cuda(item.get_closest_marker("cuda") is None):
        return (yield)


@pytest.fixture(scope="session")
def samples():
    """The directory of real sample frames, with nyu/, kitti/, streets/, sunrgbd/, ddad/ and splits/."""
    if not os.environ.get("DEPTHCAL_SAMPLES"):
        pytest.skip("set DEPTHCAL_SAMPLES to run the tests on real frames")
    return Path(os.environ["DEPTHCAL_SAMPLES"]).resolve()


@pytest.fixture(scope="class", params=BACKENDS)
def backend_device(request):
    """Run a test once for each kernel backend. The value is the device on which to create tensors."""
    from depthcal.kernels import backends, reference

    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(backends, "select_backend", lambda tensor: reference)
        elif request.param == "interpreter":
            from depthcal.kernels import cuda

            patch.setattr(backends, "select_backend", lambda tensor: cuda)
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def set_thread_count():
    """`torch.set_num_threads`, with the original count restored after the test."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)

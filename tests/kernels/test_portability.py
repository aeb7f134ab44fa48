"""Other environments: no Triton, no OpenMP, a baseline x86-64 processor, and unwritable cache directories."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from depthcal.kernels import backends, reference
from depthcal.kernels.cpu import parallel
from tests.kernels.test_linear import check_steps


@pytest.mark.integration
def test_triton_is_not_imported_for_the_cpu():
    code = "import sys; sys.modules['triton'] = None; import depthcal.kernels"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cuda_without_triton_warns_and_uses_torch(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert backends.load_cuda_backend.__wrapped__() is reference
    assert "Triton cannot run" in caplog.text


def test_triton_cache_falls_back_to_a_temporary_directory(tmp_path):
    (tmp_path / "file").touch()
    assert backends._find_writable_directory(str(tmp_path / "new")) == str(tmp_path / "new")
    fallback = Path(backends._find_writable_directory(str(tmp_path / "file" / "cache")))
    assert fallback.is_dir() and not fallback.is_relative_to(tmp_path)


def test_kernels_run_serially_without_openmp(monkeypatch):
    monkeypatch.setattr(parallel, "_FUNCTION_ADDRESSES", [0, 0, 0])
    check_steps("cpu", 1, 8, 256, 256)


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for baseline x86-64")
def test_processor_without_float16_or_masked_loads():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "generic_cpu", str(Path(__file__).parent)]
    result = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr  # pytest exits with 5 if it selects no test

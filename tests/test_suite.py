"""The hooks in conftest.py, with a mocked CUDA device."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TEST_MODULE = """
import os, pytest, torch

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
os.environ["CUDA_VISIBLE_DEVICES"] = "0"

def get_cuda_state():
    return torch.cuda.is_available(), torch.cuda.device_count(), os.environ["CUDA_VISIBLE_DEVICES"]

@pytest.fixture(scope="session")
def fixture_state():
    return get_cuda_state()

def test_unmarked():
    assert get_cuda_state() == (False, 0, "")

@pytest.mark.cuda
def test_marked(fixture_state):
    assert (get_cuda_state(), fixture_state) == ((True, 1, "0"), (False, 0, ""))
"""


@pytest.mark.integration
def test_cuda_is_visible_only_to_tests_marked_cuda(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_gpu.py").write_text(TEST_MODULE)
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in result.stdout, result.stdout


def test_tests_do_not_import_benchmarks():
    sources = Path(__file__).parent.rglob("*.py")
    prefixes = "from benchmarks", "import benchmarks"
    lines = ((path, line.strip()) for path in sources for line in path.read_text(encoding="utf-8").splitlines())
    assert [path for path, line in lines if line.startswith(prefixes)] == []

import numpy as np
import pytest

from tests.tiny_text import write_tiny_captioner


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return str(write_tiny_captioner(tmp_path_factory.mktemp("llava")))


@pytest.fixture(scope="session")
def other_llava(tmp_path_factory):
    return str(write_tiny_captioner(tmp_path_factory.mktemp("other_llava"), seed=1, decoder="mistral"))


@pytest.fixture(scope="session")
def images():
    """Random colour blocks, with aspect ratios that produce different numbers of image tokens."""
    rng = np.random.default_rng(0)
    shapes = [(4, 6), (6, 4), (2, 8), (8, 8), (4, 6), (5, 5)]
    return [rng.integers(0, 256, (*shape, 3), np.uint8).repeat(8, 0).repeat(8, 1) for shape in shapes]

import pytest

from tests.tiny import write_tiny_backbone


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """A Depth Anything with one head of dimension 64, which selects the fused attention kernels."""
    return write_tiny_backbone(tmp_path_factory.mktemp("backbone"), width=64, heads=1)

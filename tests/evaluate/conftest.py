import shutil
from types import SimpleNamespace

import pytest

from depthcal.train import TrainConfig, train_heads
from tests.generated import generate_cache


@pytest.fixture(scope="session")
def evaluated_cache(tmp_path_factory):
    """A read-only cache of `own` (train, test) and `other` (test), with default heads trained in it."""
    path = tmp_path_factory.mktemp("evaluate") / "cache"
    generate_cache(path, 163, dataset="own")
    generate_cache(path, 36, dataset="own", split="test")
    generate_cache(path, 6, dataset="other", split="test")
    return SimpleNamespace(path=path, heads=train_heads(TrainConfig(path, device="cpu")))


@pytest.fixture
def cache_copy(evaluated_cache, tmp_path):
    return shutil.copytree(evaluated_cache.path, tmp_path / "cache")

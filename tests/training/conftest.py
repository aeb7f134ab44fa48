import shutil
from typing import NamedTuple

import pytest

from depthcal.calibration.recipes import DEFAULT, PAPER
from depthcal.heads import Heads
from depthcal.store import Cache
from depthcal.train import TrainConfig, TrainingDataset, select_splits, train_heads
from tests.generated import generate_cache


class TrainedCache(NamedTuple):
    path: object
    heads: Heads


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A read-only cache of `own` (train and test), with default heads trained in it."""
    path = tmp_path_factory.mktemp("trained") / "cache"
    generate_cache(path, 163, (24, 32), dataset="own")
    generate_cache(path, 40, (24, 32), dataset="own", split="test")
    return TrainedCache(path, train_heads(TrainConfig(path, epochs=10, device="cpu")))


@pytest.fixture
def cache(trained, tmp_path):
    """A writable copy of the `trained` cache."""
    return shutil.copytree(trained.path, tmp_path / "cache")


@pytest.fixture(scope="session")
def dataset(trained):
    return TrainingDataset(select_splits(Cache(trained.path)), [PAPER, DEFAULT], "cpu")

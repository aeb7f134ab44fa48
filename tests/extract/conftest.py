"""A small generated data set, stub models, and the cache that an uninterrupted run writes."""

import logging
import shutil
from dataclasses import replace

import pytest

from depthcal.extract import ExtractConfig, extract
from tests.extract.helpers import write_dataset
from tests.extract.stubs import install_stubs
from tests.store.helpers import read_cache


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The config of a finished run: 20 training frames with one view each, and 4 test frames. Read-only."""
    directory = tmp_path_factory.mktemp("reference")
    config = ExtractConfig(
        "rooms",
        root=write_dataset(directory / "data"),
        depth_scale=1000,
        focal=40,
        backbone="stub-backbone",
        text_encoder="stub-text",
        cache=directory / "cache",
        manifests=directory / "manifests",
        device="cpu",
        views=1,
    )
    with pytest.MonkeyPatch.context() as patch:
        install_stubs(patch.setattr)
        extract(config)
    return config


@pytest.fixture(scope="session")
def expected(reference):
    return read_cache(reference.cache)


@pytest.fixture
def stub_models(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "depthcal")
    install_stubs(monkeypatch.setattr)


@pytest.fixture
def config(reference, stub_models, tmp_path):
    """The reference config with a copy of the data, and no cache."""
    root = shutil.copytree(reference.root, tmp_path / "data")
    return replace(reference, root=root, cache=tmp_path / "cache", manifests=tmp_path / "manifests")


@pytest.fixture
def cached_config(reference, config):
    """The same with a copy of the finished cache."""
    shutil.copytree(reference.cache, config.cache)
    return config


@pytest.fixture(scope="session")
def model_config(reference, tmp_path_factory):
    """The config of a finished run with small random models of the real classes. Read-only."""
    from tests.tiny import write_tiny_backbone
    from tests.tiny_text import write_tiny_text_encoder

    directory = tmp_path_factory.mktemp("models")
    config = replace(
        reference,
        backbone=write_tiny_backbone(directory / "backbone", size=42),
        text_encoder=write_tiny_text_encoder(directory / "text"),
        cache=directory / "cache",
        manifests=directory / "manifests",
    )
    extract(config)
    return config

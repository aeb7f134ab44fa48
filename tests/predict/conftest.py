import pytest
from click.testing import CliRunner

import depthcal
from depthcal.commands import main
from depthcal.demo.scenes import render_dataset
from depthcal.predict import ModelConfig
from tests.predict import fakes
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_text_encoder


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Invoke `depthcal` in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture
def fake_predictor(monkeypatch):
    """Make every `ModelConfig` load the fake predictor."""
    predictor = fakes.create_predictor()
    monkeypatch.setattr(ModelConfig, "load", lambda config: predictor)
    return predictor


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A directory with tiny frozen models, rendered rooms, their cache, and heads trained on it."""
    directory = tmp_path_factory.mktemp("trained")
    root = render_dataset(directory / "rooms", "rooms", 16, 3, (48, 64))
    models = {
        "backbone": write_tiny_backbone(directory / "backbone"),
        "text_encoder": write_tiny_text_encoder(directory / "text"),
    }
    depthcal.extract_dataset(
        depthcal.ExtractConfig("rooms", root, cache=directory / "cache", manifests=directory, views=0, **models)
    )
    depthcal.train_heads(depthcal.TrainConfig(cache=str(directory / "cache"), epochs=10))
    return directory

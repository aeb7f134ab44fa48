"""Each numbered directory holds a cache, heads and a manifest as a release wrote them, and the scores that it gave."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import depthcal
from depthcal.commands import main
from depthcal.data.manifest import read_rows
from depthcal.heads import FORMAT, Heads


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_stored_heads_reproduce_released_scores(stored, recipe):
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(stored / "cache", stored / recipe))
    for method, scores in json.loads((stored / f"{recipe}.json").read_text())["methods"].items():
        assert {name: result.methods[method][name] for name in scores} == pytest.approx(scores, rel=1e-4)


def test_stored_cache_verifies_and_trains(stored):
    assert CliRunner().invoke(main, ["verify", "--cache", stored / "cache"]).exit_code == 0
    (training_set,) = depthcal.train_heads(depthcal.TrainConfig(stored / "cache", epochs=1)).training_sets
    assert training_set.frames + training_set.validation_frames == 5


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_migration_preserves_every_stored_value(stored, recipe):
    """This also pins the stored names: a field or tensor may be added, but is renamed only through this table."""
    renamed = {
        "look_width": "embedding_width",
        "domains": "domain_count",
        "domains.gain": "domains.inverse_std",
        "domains.reach": "domains.distance_threshold",
        "seen": "training_image_hashes",
    }

    def read_files(directory):
        record = json.loads((directory / "heads.json").read_text())
        del record["checksum"]
        return record, safetensors.torch.load_file(directory / record.pop("weights"))

    def assert_contains(actual, expected):
        if isinstance(expected, dict):
            for name, value in expected.items():
                assert_contains(actual[renamed.get(name, name)], value)
        elif isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                assert_contains(*pair)
        elif isinstance(expected, torch.Tensor):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        else:
            assert actual == expected

    Heads.load(stored / recipe).save(stored / "migrated")
    record, tensors = read_files(stored / recipe)
    assert_contains(read_files(stored / "migrated"), [record | {"format": FORMAT}, tensors])


def test_the_stored_manifest_is_read(stored):
    images = [json.loads(line)["image"] for line in (stored / "manifest.jsonl").read_text().splitlines()]
    assert [row.frame.image for row in read_rows(stored / "manifest.jsonl")] == images

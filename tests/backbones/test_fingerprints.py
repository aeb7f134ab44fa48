"""Fingerprints that stored caches and heads depend on. The expected values were computed by commit 4408926."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from depthcal.frozen.backbones import identify_backbone, load_backbone_by_id, resolve_backbone_id, starter
from depthcal.store.index import Entry, describe_model, format_model_options
from depthcal.train.split_selection import matches_model_name
from depthcal.utils.model_id import ModelId
from tests.tiny import write_tiny_backbone, write_tiny_dpt

RELEASED_STARTER = ModelId("starter", "b7a9ab0703421be5a35354864f1e6a55", {"keep_border": False, "size": 266})


@pytest.fixture(autouse=True)
def empty_memo_cache(tmp_path, monkeypatch):
    """A memoized result would hide a change to the hashed keys."""
    monkeypatch.setattr("depthcal.frozen.hub.get_memo_directory", lambda: tmp_path / "memo")


def write_fixed_weights(directory):
    """Replace the random weights with values that do not depend on a library's generator."""
    path = directory / "model.safetensors"
    shapes = {name: tensor.shape for name, tensor in load_file(path).items()}
    save_file({name: (torch.arange(shape.numel()) % 7 - 3).view(shape) / 64 for name, shape in shapes.items()}, path)
    return directory


@pytest.mark.parametrize(
    ("write_model", "settings", "expected"),
    [
        (write_tiny_backbone, {}, "e1bc6f4be418dfedd993cc186b717d5a"),
        (write_tiny_backbone, {"size": (42, 70), "keep_border": True}, "c8010f9f04ffc5bf969e7e6030bb660c"),
        (write_tiny_dpt, {}, "36702415c20762b559bb496f4e395def"),
    ],
)
def test_released_fingerprints_are_unchanged(tmp_path, write_model, settings, expected):
    directory = write_fixed_weights(write_model(tmp_path / "model"))
    assert identify_backbone(directory, **settings).fingerprint == expected


@pytest.fixture
def newer_decoder(tmp_path, monkeypatch):
    """Append a decoder to the shipped ones. Every shipped decoder keeps its entry."""
    path = tmp_path / "newer.safetensors"
    tensors = load_file(starter.list_starter_decoders()["starter-1"])
    save_file(tensors | {"head.conv3.bias": tensors["head.conv3.bias"] + 1}, path)
    monkeypatch.setitem(starter.STARTER_DECODERS, str(path), None)


@pytest.mark.usefixtures("newer_decoder")
def test_stored_starter_id_resolves_to_the_released_decoder():
    assert resolve_backbone_id(RELEASED_STARTER) == replace(RELEASED_STARTER, source="starter-1")
    for other in (replace(RELEASED_STARTER, fingerprint="0" * 32), replace(RELEASED_STARTER, source="owner/name")):
        assert resolve_backbone_id(other) == other


@pytest.mark.usefixtures("newer_decoder")
def test_suggested_commands_name_the_released_decoder():
    text = ModelId("text", "0")
    assert format_model_options(RELEASED_STARTER, text)[:2] == ["--backbone", "starter-1"]
    assert describe_model(RELEASED_STARTER) == "starter-1 (b7a9ab07) at 266"
    entry = Entry("rooms", "train", RELEASED_STARTER, text, options=("--dataset", "rooms", "--backbone", "starter"))
    assert entry.format_command("cache") == "depthcal extract --dataset rooms --backbone starter-1 --cache cache"


@pytest.mark.integration
@pytest.mark.usefixtures("newer_decoder")
def test_stored_starter_id_loads_the_released_decoder_at_any_size():
    assert load_backbone_by_id(RELEASED_STARTER, precision="float32").id.fingerprint == RELEASED_STARTER.fingerprint
    resized = identify_backbone("starter-1", size=(140, 182), keep_border=True)
    assert resolve_backbone_id(replace(resized, source="starter")) == resized
    newest = identify_backbone("starter")
    assert newest.fingerprint != RELEASED_STARTER.fingerprint and resolve_backbone_id(newest) == newest


def test_stored_starter_id_is_selected_by_either_name():
    assert [matches_model_name(RELEASED_STARTER, [name]) for name in ("starter", "starter-1", "starter-2")] == [
        True,
        True,
        False,
    ]

"""Listing a cache's heads, and selecting the default ones."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

from depthcal.heads import catalog, find_heads, list_heads
from depthcal.store import Cache


def save_copy(heads, cache, name, age):
    """Save `heads` as if they had been trained `age` seconds later."""
    copy = replace(heads, created=heads.created + age)
    copy.save(cache / "heads" / name)
    return copy.name


def test_newest_heads_are_selected_and_logged(trained, cache, caplog):
    expected = save_copy(trained.heads, cache, "a", 2)
    save_copy(trained.heads, cache, "b", 1)
    (cache / "heads/.DS_Store").touch()
    with caplog.at_level(logging.INFO, "depthcal"):
        assert find_heads(cache) == expected
    assert expected in caplog.text
    first, second, _ = list_heads(cache)
    assert (first.name, second.name, first.recipe_name, first.datasets) == ("a", "b", "default", ("own",))


@pytest.mark.parametrize("pattern", ["heads.json", "*.safetensors"])
def test_corrupt_directory_is_skipped(trained, cache, caplog, pattern):
    expected = find_heads(cache)
    (path,) = Path(save_copy(trained.heads, cache, "corrupt", 1)).glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    assert find_heads(cache) == expected
    assert path.name in caplog.text
    assert [entry.problem is None for entry in list_heads(cache)] == [False, True]


@pytest.mark.parametrize(("split", "is_stale"), [("train", True), ("test", False)])
def test_heads_older_than_training_ground_truth_are_skipped(trained, cache, monkeypatch, caplog, split, is_stale):
    entries = [
        replace(entry, ground_truth_changed=trained.heads.created + 1) if entry.split == split else entry
        for entry in Cache(cache).list_entries()
    ]
    monkeypatch.setattr(catalog, "list_readable_entries", lambda storage: entries)
    assert (find_heads(cache) is None) == is_stale
    assert ("ground truth of own/train changed" in caplog.text) == is_stale
    assert save_copy(trained.heads, cache, "retrained", 2) == find_heads(cache)


def test_cache_without_heads_selects_none(tmp_path):
    assert find_heads(tmp_path / "missing") is None


def test_outdated_adapted_heads_name_the_command_that_adapts_again(trained, cache, monkeypatch):
    ancestors = [{"heads": "starter", "created": 0}, {"heads": "first-adaptation", "created": 1}]
    save_copy(replace(trained.heads, adapted_from=ancestors), cache, "adapted", 1)
    entries = [replace(entry, ground_truth_changed=trained.heads.created + 2) for entry in Cache(cache).list_entries()]
    monkeypatch.setattr(catalog, "list_readable_entries", lambda storage: entries)
    adapted, original = list_heads(cache)
    assert "`depthcal train-heads --init starter`" in adapted.problem and "`depthcal train-heads`" in original.problem

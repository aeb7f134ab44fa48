"""`compare`, against separate runs of `evaluate`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from depthcal import DepthcalError
from depthcal.commands import main
from depthcal.evaluate import CompareConfig, EvaluateConfig, compare_heads, evaluate_heads, open_test_split
from depthcal.heads import compute_image_keys
from depthcal.store import Cache
from depthcal.train import TrainConfig, train_heads
from tests.generated import generate_cache


def train_briefly(cache, name, **options):
    return train_heads(TrainConfig(cache, recipe="rsa", epochs=1, out=cache / "heads" / name, **options))


def test_rows_match_evaluate_and_are_sorted_by_error(evaluated_cache, cache_copy, tmp_path):
    train_briefly(cache_copy, "oracle")  # the name of a baseline
    (cache_copy / "heads/corrupt").mkdir()
    (cache_copy / "heads/corrupt/heads.json").write_text("{")
    result = CliRunner().invoke(main, ["compare", "--cache", cache_copy, "--json", tmp_path / "rows.json"])
    assert result.exit_code == 0, result.output
    assert "Skipping the heads corrupt" in result.stderr and "all 2 usable heads" in result.stderr

    comparisons = json.loads((tmp_path / "rows.json").read_text())
    assert [comparison["dataset"] for comparison in comparisons] == ["other", "own"]
    for comparison in comparisons:
        assert [row["heads"] for row in comparison["rows"]] == [Path(evaluated_cache.heads.name).name, "oracle"]
        for row in comparison["rows"]:
            (expected,) = evaluate_heads(EvaluateConfig(cache_copy, row["heads"], comparison["dataset"]))
            assert (row["scores"], row["group_mean"]) == (expected.methods["heads"], expected.group_mean["heads"])
            assert (row["zero_shot"], row["images"]) == (expected.zero_shot, len(expected.images))
            assert f"{row['scores']['abs_rel']:.4f}" in result.stdout


def test_heads_with_other_frozen_models_use_their_own_split(evaluated_cache, cache_copy, caplog):
    generate_cache(cache_copy, 163, dataset="own", text_width=33)
    generate_cache(cache_copy, 36, dataset="own", split="test", text_width=33)
    heads = [train_briefly(cache_copy, "second"), evaluated_cache.heads]
    other, in_domain = compare_heads(CompareConfig(cache_copy, heads))
    assert [row.images for row in other.rows] == [6] and "Skipping second on other" in caplog.text
    assert in_domain.same_images and "not comparable" not in in_domain.format_table()
    for row, one in zip(in_domain.rows, heads[::-1], strict=True):
        assert row.scores == evaluate_heads(EvaluateConfig(cache_copy, one, "own"))[0].methods["heads"]


def test_heads_with_equal_names_keep_separate_rows(evaluated_cache):
    heads = replace(evaluated_cache.heads, name="unsaved heads")
    (comparison,) = compare_heads(CompareConfig(evaluated_cache.path, [heads, heads], "other"))
    assert [row.heads for row in comparison.rows] == ["unsaved heads", "unsaved heads (2)"]


def test_named_heads_that_cannot_be_scored_raise(evaluated_cache):
    path, heads = evaluated_cache.path, evaluated_cache.heads
    test_keys = compute_image_keys(open_test_split(Cache(path), heads, "own").image_hashes[:1])
    with pytest.raises(DepthcalError, match="trained or validated on test images"):
        compare_heads(CompareConfig(path, [heads, replace(heads, seen=np.append(heads.seen, test_keys))], "own"))
    with pytest.raises(DepthcalError, match="were trained with the backbone starter"):
        compare_heads(CompareConfig(path, [heads, "starter"]))
    with pytest.raises(DepthcalError, match="heads must be a list"):
        compare_heads(CompareConfig(path, "starter"))

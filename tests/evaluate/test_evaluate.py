"""`evaluate`, against NumPy and through the command line."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from depthcal import DepthcalError
from depthcal.commands import main
from depthcal.evaluate import EvaluateConfig, evaluate_heads, open_test_split
from depthcal.heads import Heads, compute_image_keys
from depthcal.kernels import backends, cpu
from depthcal.store import Cache
from tests.generated import generate_cache


def compute_numpy_metrics(depth, truth, min_depth, max_depth):
    valid = (truth > min_depth) & (truth < max_depth)
    depth, truth = np.clip(depth[valid], min_depth, max_depth).astype(float), truth[valid]
    ratio, log_error = np.maximum(depth / truth, truth / depth), np.log(depth / truth)
    return {
        "abs_rel": np.mean(abs(depth - truth) / truth),
        "rmse": np.sqrt(np.mean((depth - truth) ** 2)),
        "rmse_log": np.sqrt(np.mean(log_error**2)),
        "log10": np.mean(abs(np.log10(depth) - np.log10(truth))),
        **{f"delta{k}": np.mean(ratio < 1.25**k) for k in (1, 2, 3)},
    }


def compute_means(rows):
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def assert_contains_scores(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_json_matches_numpy_overall_and_by_group(evaluated_cache, tmp_path, monkeypatch):
    baseline = np.float32([[0.08 + 0.001 * i, 0.2] for i in range(36)])  # differs between frames
    monkeypatch.setattr(
        Heads, "compute_baselines", lambda _, focal, *__: torch.from_numpy(baseline[: len(focal), None])
    )
    options = ["--dataset", "own", "--json", tmp_path / "scores.json", "--save-depth", tmp_path / "depth"]
    result = CliRunner().invoke(main, ["evaluate", "--cache", evaluated_cache.path, *options])
    assert result.exit_code == 0, result.output
    actual = json.loads((tmp_path / "scores.json").read_text())
    assert (actual["dataset"], actual["protocol"], actual["images"]) == ("own", "full", 36)

    split = open_test_split(Cache(evaluated_cache.path), evaluated_cache.heads, "own")
    expected = {method: [] for method in ("heads", "global", "median", "oracle")}
    for i, row in enumerate(actual["per_image"]):
        y, depth = split.read_maps(i)
        y, truth, valid = y.astype(float), depth.values / 1000, depth.values > 0
        saved = np.load(tmp_path / "depth" / row["image"].replace(".png", ".npy"))
        assert (saved.dtype, row["valid_pixels"], row["group"]) == (np.float32, valid.sum(), f"test-{i // 8}")
        np.testing.assert_allclose(saved, 1 / (row["alpha"] * y + row["beta"]), rtol=1e-5)
        depths = {
            "heads": saved,
            "global": 1 / np.polyval(baseline[i], y),
            "median": np.median(truth[valid]) / np.median(1 / y[valid]) / y,
            "oracle": 1 / np.polyval(np.polyfit(y[valid], 1 / truth[valid], 1), y),
        }
        for method, prediction in depths.items():
            expected[method].append(compute_numpy_metrics(prediction, truth, 0.001, 200))

    assert [group["images"] for group in actual["groups"].values()] == [8, 8, 8, 8, 4]
    for method, rows in expected.items():
        assert_contains_scores(actual["methods"][method], compute_means(rows))
        group_means = [compute_means(rows[start : start + 8]) for start in range(0, 36, 8)]
        for k, means in enumerate(group_means):
            assert_contains_scores(actual["groups"][f"test-{k}"]["methods"][method], means)
        assert_contains_scores(actual["group_mean"][method], compute_means(group_means))

    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["Heads:", evaluated_cache.heads.name] in lines
    assert ["oracle", "*", *(f"{value:.4f}" for value in actual["methods"]["oracle"].values())] in lines
    assert lines[-1][:6] == ["mean", "of", "5", "groups", "36", f"{actual['group_mean']['heads']['abs_rel']:.4f}"]


def test_scores_agree_across_backends(evaluated_cache, backend_device, set_thread_count, monkeypatch):
    set_thread_count(1)  # Triton's interpreter is not thread-safe
    config = EvaluateConfig(evaluated_cache.path, evaluated_cache.heads, "other", device=backend_device)
    backend, row_counts = backends.select_backend(torch.empty(0, device=backend_device)), []
    compute_metrics = backend.compute_metrics

    def record_call(pixels, index, *arguments):
        assert pixels.y.device.type == backend_device
        row_counts.append(len(index))
        return compute_metrics(pixels, index, *arguments)

    monkeypatch.setattr(backend, "compute_metrics", record_call)
    (actual,) = evaluate_heads(config)
    assert sum(row_counts) == 6 * 7  # on every frame: the heads, four zero-shot constants, median and oracle

    monkeypatch.undo()
    monkeypatch.setattr(backends, "select_backend", lambda tensor: cpu)
    (expected,) = evaluate_heads(replace(config, device="cpu"))
    for method, scores in expected.methods.items():
        assert actual.methods[method] == pytest.approx(scores, abs=1e-4)


def test_default_heads_beat_the_baseline_with_calibrated_intervals(evaluated_cache):
    other, in_domain = evaluate_heads(EvaluateConfig(evaluated_cache.path))
    scores = in_domain.methods
    assert other.zero_shot and not in_domain.zero_shot
    assert scores["heads"]["abs_rel"] < 0.4 * scores["global"]["abs_rel"]
    assert 0.85 < scores["heads"]["coverage"] < 0.99 and 1.1 < scores["heads"]["width"] < 1.6
    assert scores["heads"]["unlike"] <= 0.06 and "coverage" not in scores["global"]


def test_table_lists_only_the_best_and_worst_of_many_groups(evaluated_cache):
    (result,) = evaluate_heads(EvaluateConfig(evaluated_cache.path, dataset="own"))
    pair_errors = result.get_column("heads", "abs_rel").reshape(18, 2).mean(1)
    lines = replace(result, image_groups=[f"g\n{i // 2}" for i in range(36)]).format_table().splitlines()
    order = [f"g\\n{pair}" for pair in pair_errors.argsort()]
    assert [line.split()[0] for line in lines[-12:]] == [*order[:5], "(8", *order[-5:], "mean"]
    for groups in ["one"] * 36, result.images:
        assert "by group" not in replace(result, image_groups=groups).format_table()


def test_image_selection_keeps_groups_aligned(evaluated_cache):
    (result,) = evaluate_heads(EvaluateConfig(evaluated_cache.path, dataset="own"))
    subset = result.select_images(range(8, 16))
    assert (subset.images, subset.frames.tolist()) == (result.images[8:16], list(range(8, 16)))
    assert subset.groups == {"test-1": result.groups["test-1"]}


def test_heads_are_selected_by_their_name_in_the_cache(evaluated_cache):
    name = evaluated_cache.heads.name.rpartition("/")[2]
    (result,) = evaluate_heads(EvaluateConfig(evaluated_cache.path, name, "other"))
    assert result.heads == evaluated_cache.heads.name


def test_saved_depth_is_nan_outside_the_backbone_window(cache_copy, tmp_path):
    generate_cache(cache_copy, 1, (375, 1242), dataset="kitti", split="test")
    evaluate_heads(EvaluateConfig(cache_copy, zero_shot="kitti", save_depth=tmp_path / "depth"))
    expected = np.zeros((375, 1242), bool)
    expected[23:, 13:1229] = True
    assert (np.isfinite(np.load(next(tmp_path.glob("depth/**/*.npy")))) == expected).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_shot": "own"}, "were trained on own, so it is not zero-shot"),
        ({"dataset": "ddad"}, "no test split of ddad.*depthcal extract --dataset ddad"),
        ({"json": "scores.json"}, "Choose with --dataset: other, own"),
        ({"dataset": "own", "protocol": "garg"}, "Choose from: full"),
        ({"dataset": "own", "zero_shot": "other"}, "not both"),
        ({"heads": "/no/such/directory"}, "no heads at"),
        ({"heads": "starter"}, "were trained with the backbone starter"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_invalid_options_raise_with_a_corrective_action(evaluated_cache, options, message):
    with pytest.raises(DepthcalError, match=message):
        evaluate_heads(EvaluateConfig(evaluated_cache.path, **options))


def test_mismatched_text_encoder_raises(cache_copy):
    generate_cache(cache_copy, 2, dataset="third", split="test", text_width=33)
    with pytest.raises(DepthcalError, match="text encoder"):
        evaluate_heads(EvaluateConfig(cache_copy, dataset="third"))


def test_heads_trained_on_a_test_image_raise(evaluated_cache):
    heads = Heads.load(evaluated_cache.heads.name)
    split = open_test_split(Cache(evaluated_cache.path), heads, "own")
    heads.seen = np.append(heads.seen, compute_image_keys(split.image_hashes[7:8]))
    with pytest.raises(DepthcalError, match=split.images[7]):
        evaluate_heads(EvaluateConfig(evaluated_cache.path, heads, "own"))


def test_error_names_the_missing_stage(tmp_path):
    def get_error(command):
        result = CliRunner().invoke(main, [command, "--cache", tmp_path])
        assert result.exit_code == 1
        return result.stderr

    for command in "train-heads", "evaluate", "compare":
        assert "depthcal extract" in get_error(command)
    generate_cache(tmp_path, 4, split="test")
    assert "depthcal extract" in get_error("train-heads")
    assert "depthcal train-heads" in get_error("evaluate") and "depthcal train-heads" in get_error("compare")

"""The `report` stage, compared with heads that are trained, scored and summarised separately."""

import shutil
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from depthcal.commands import main
from depthcal.data import Camera
from depthcal.errors import DepthcalError
from depthcal.evaluate import EvaluateConfig, evaluate_heads, open_test_split
from depthcal.heads import Heads, find_heads
from depthcal.report import experiments
from depthcal.store import Cache
from depthcal.train import TrainConfig, train_heads
from tests.report.caches import add_split, filter_rows, read_csv, run_report

pytestmark = pytest.mark.integration


def mark_first_frame_as_nyu(frame, i):
    return frame if i else replace(frame, image="SUNRGBD/kv1/NYUdata/NYU0001/image/NYU0001.jpg")


@pytest.fixture(scope="module")
def baseline_report(tmp_path_factory):
    cache, out = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("out")
    for dataset, frames in {"nyu": 24, "kitti": 6, "mycam": 24}.items():
        add_split(cache, dataset, "train", frames)
        add_split(cache, dataset, "test", 5, standard=None if dataset == "mycam" else False)
    add_split(cache, "sunrgbd", "test", edit=mark_first_frame_as_nyu)
    return cache, out, run_report(cache, out, seeds=2)


def load_saved_heads(cache, pattern):
    return [Heads.load(directory) for directory in sorted((cache / "heads/report").glob(pattern))]


def test_tables_have_expected_rows(baseline_report):
    def get_rows(table):
        return {(row["method"], row["trained_on"]) for row in filter_rows(baseline_report[2], table=table)}

    def list_trained_rows(*trainings):
        return {(method, training) for method in ("image", "rsa", "paper", "default") for training in trainings}

    ground_truth_rows = {("median", ""), ("oracle", "")}
    assert get_rows("I") == list_trained_rows("nyu", "nyu+kitti") | ground_truth_rows | {("global", "nyu")}
    assert get_rows("II") == list_trained_rows("kitti", "nyu+kitti") | ground_truth_rows | {("global", "kitti")}
    assert get_rows("III") == list_trained_rows("nyu+kitti") | ground_truth_rows | {("global", "nyu+kitti")}
    assert get_rows("own:mycam") == list_trained_rows("mycam", "nyu+kitti") | ground_truth_rows | {("global", "mycam")}
    assert get_rows("V") == {(name, "nyu") for name in ("image", "prior-only", "no-envelope", "paper")}
    assert get_rows("VI") == {(name, "nyu") for name in ("image", "rsa", "paper")}
    assert get_rows("VII") == {(name, "nyu") for name in ("no-oracle", "no-cal", "no-env", "paper")}
    assert {row["method"] for row in filter_rows(baseline_report[2], uses_test_ground_truth="True")} == {
        "median",
        "oracle",
    }
    assert not any(row["paper"] for row in baseline_report[2])
    assert "NYUv2 + KITTI, zero-shot" in (baseline_report[1] / "report.md").read_text(encoding="utf-8")


def test_global_row_has_the_focal_length_correction_of_evaluate(tmp_path):
    cache = tmp_path / "cache"
    add_split(cache, "mycam", "train", 8, captions=1)
    add_split(cache, "mycam", "test", 2, captions=1, edit=lambda frame, _: replace(frame, camera=Camera(60, 60)))
    [row] = filter_rows(run_report(cache, tmp_path / "out"), method="global", metric="abs_rel")
    corrected, uncorrected = (
        evaluate_heads(EvaluateConfig(cache, *load_saved_heads(cache, pattern)[:1]))[0].methods["global"]["abs_rel"]
        for pattern in ("default-*", "image-*")
    )
    assert float(row["mean"]) == pytest.approx(corrected) != uncorrected


def test_row_matches_mean_and_std_of_separate_runs(baseline_report, tmp_path):
    cache, _, rows = baseline_report
    scores = []
    for seed in (0, 1):
        heads = train_heads(TrainConfig(cache, ["nyu", "kitti"], "rsa", "sketch", 1, seed, tmp_path / str(seed)))
        scores.append(evaluate_heads(EvaluateConfig(cache, heads, zero_shot="sunrgbd"))[0].methods["heads"]["abs_rel"])
    [row] = filter_rows(rows, table="III", protocol="full", method="rsa", metric="abs_rel")
    assert float(row["mean"]) == pytest.approx(statistics.mean(scores), rel=1e-5)
    assert float(row["std"]) == pytest.approx(statistics.stdev(scores), rel=1e-2)


def test_no_nyu_block_matches_evaluate(baseline_report):
    cache, _, rows = baseline_report
    config = EvaluateConfig(cache, load_saved_heads(cache, "rsa-*+*")[0], "sunrgbd", protocol="no-nyu")
    [row] = filter_rows(rows, table="III", protocol="no-nyu", method="oracle", metric="rmse")
    assert row["images"] == "3"
    assert float(row["mean"]) == pytest.approx(evaluate_heads(config)[0].methods["oracle"]["rmse"])


def test_best_validation_lambda_is_used_by_all_variants(baseline_report):
    cache, _, rows = baseline_report
    scores = {}
    for heads in load_saved_heads(cache, "paper-*+*"):
        scores.setdefault(heads.model.recipe.lambda_r, []).append(heads.history[-1]["validation_abs_rel"])
    means = {value: statistics.mean(seeds) for value, seeds in scores.items()}
    assert (min(means), max(means), len(means)) == (1e-3, 1e-1, 5)
    listed = {row["method"]: float(row["mean"]) for row in filter_rows(rows, table="lambda_r")}
    assert listed == pytest.approx({f"lambda_r={value}": mean for value, mean in means.items()})
    others = [
        heads for name in ("paper-nyu-", "paper-mycam-", "no-cal-") for heads in load_saved_heads(cache, f"{name}*")
    ]
    assert [heads.model.recipe.lambda_r for heads in others] == [min(means, key=means.get)] * 6


def test_table_vi_matches_per_caption_predictions(baseline_report):
    cache, _, rows = baseline_report
    means, deviations = [], []
    for heads in load_saved_heads(cache, "paper-nyu-*"):
        split = open_test_split(Cache(cache), heads, "nyu")
        numbers, offsets = split.get_caption_rows()
        for i in range(len(split)):
            features = {name: torch.from_numpy(split.read_features(name)[[i]]) for name in split.feature_names}
            texts = torch.from_numpy(split.read_embeddings()[numbers[offsets[i] : offsets[i + 1]]]).float()
            logs = [float(heads.model(features, text[None], torch.ones(1)).beta.log().detach()) for text in texts]
            means.append(statistics.mean(logs))
            deviations.append(statistics.stdev(logs))
    table = {(row["method"], row["metric"]): float(row["mean"]) for row in filter_rows(rows, table="VI")}
    assert table["paper", "log_beta"] == pytest.approx(np.mean(means), abs=1e-5)
    assert table["paper", "log_beta_std"] == pytest.approx(np.mean(deviations), abs=1e-5)
    assert table["image", "log_beta_std"] < 1e-6 < table["paper", "log_beta_std"]


def test_worst_images_are_sorted_and_show_captions(baseline_report):
    page = (baseline_report[1] / "report.html").read_text(encoding="utf-8").partition(">Worst images</h2>")[2]
    images = sorted(
        filter_rows(read_csv(baseline_report[1] / "images.csv"), dataset="nyu"), key=lambda row: -float(row["paper"])
    )
    offsets = [page.find(row["caption"]) for row in images]
    assert 0 < offsets[0] < offsets[1] < offsets[2] and offsets[3:] == [-1, -1]


def test_rerun_retrains_only_corrupt_heads(baseline_report, tmp_path, monkeypatch):
    cache = shutil.copytree(baseline_report[0], tmp_path / "cache")
    next(cache.glob("heads/report/image-kitti-seed1-*/*.safetensors")).write_bytes(b"truncated")
    next(cache.glob("heads/report/rsa-kitti-seed0-*/heads.json")).write_text("{")
    assert find_heads(cache) is None  # a report's heads are never the default
    (cache / "heads/unrelated").mkdir()
    (cache / "heads/unrelated/heads.json").write_text("{")
    fit, trained = experiments.fit_heads, []
    monkeypatch.setattr(experiments, "fit_heads", lambda *args: trained.extend(args[2].values()) or fit(*args))
    rerun_rows = run_report(cache, tmp_path / "out", seeds=2)
    assert sorted(trained) == ["image", "rsa"]
    assert [float(row["mean"]) for row in rerun_rows] == pytest.approx(
        [float(row["mean"]) for row in baseline_report[2]], abs=1e-5
    )


def test_custom_dataset_report_lists_commands_for_missing_splits(tmp_path):
    cache = tmp_path / "cache"
    add_split(cache, "mycam", "train", 16)
    add_split(cache, "mycam", "val", 3)
    add_split(cache, "mycam", "test", 1, captions=1)
    options = ["--cache", str(cache), "--out", str(tmp_path), "--seeds", "1", "--epochs", "1"]
    result = CliRunner().invoke(main, ["report", *options, "--dataset", "mycam", "--dataset", "other"])
    assert result.exit_code == 0, result.output
    rows, text = read_csv(tmp_path / "tables.csv"), (tmp_path / "report.md").read_text(encoding="utf-8")
    assert {row["table"] for row in rows} == {"own:mycam", "V", "VI", "VII", "lambda_r"}
    assert {(row["split"], row["images"]) for row in filter_rows(rows, table="VI")} == {("val", "3")}
    assert "its validation images are used" in text and "--test-count 15" in text
    for output in (text, result.output):
        assert "depthcal extract --dataset other --split train --backbone generated-backbone" in output
        assert "KITTI" not in output
    result = CliRunner().invoke(main, ["report", *options, "--dataset", "mycam", "--dataset", "nyu"])
    assert "depthcal extract --dataset ddad --split test --backbone generated-backbone" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "--seeds must be at least 1"),
        ({"datasets": "nyu"}, "sequence of names"),
        ({"device": "nonsense"}, "nonsense"),
        ({"epochs": 0}, "epochs"),
        ({"datasets": ["nyuu"]}, "of nyuu, only of .*nyu.*extract --dataset nyuu --split train"),
        ({"backbones": ["other"]}, "The cache holds: generated-backbone"),
    ],
)
def test_invalid_options_are_rejected_before_writing(baseline_report, tmp_path, options, message):
    with pytest.raises(DepthcalError, match=message):
        run_report(baseline_report[0], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["report.tex", "images.csv", "groups.csv", "figures/001.png"])
def test_conflicting_user_file_is_not_overwritten(baseline_report, tmp_path, name):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(DepthcalError, match="not from an earlier report"):
        run_report(baseline_report[0], tmp_path)
    assert (tmp_path / name).read_text() == "mine"

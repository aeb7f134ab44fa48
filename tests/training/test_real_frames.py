"""The whole pipeline with the starter backbone on real frames. `python -m tools.results` scores all of them."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from depthcal.commands import main

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def run_command(samples, tmp_path_factory):
    """Runs a command in a directory whose cache holds part of each sample set, and returns its output."""

    def run_command(*arguments):
        result = CliRunner(env={"DEPTHCAL_DATA": str(samples)}).invoke(
            main, list(map(str, arguments)), catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("real"))
        models = "--backbone", "starter", "--text-encoder", "all-MiniLM-L6-v2"
        run_command("extract", "--dataset", "kitti", "--limit", 4, "--views", 0, *models)
        run_command("extract", "--dataset", "streets", "--split", "test", "--limit", 4, "--depth-scale", 256)
        for name, split, stride in ("nyu", "train", 8), ("nyu", "val", 4), ("nyu", "test", 6):
            run_command("extract", "--dataset", name, "--split", split, "--every", stride, "--views", 0)
        for name in "ddad", "sunrgbd":
            run_command("extract", "--dataset", name, "--split", "test")
        yield run_command


def compute_scores(run_command, *options):
    run_command("evaluate", "--json", "scores.json", *options)
    with open("scores.json") as file:
        return json.load(file)


def test_commands_run_in_sequence_with_default_options(run_command):
    run_command("train-heads", "--epochs", 100)
    summary = compute_scores(run_command, "--zero-shot", "ddad")
    assert summary["images"] == 6 and summary["methods"]["heads"]["abs_rel"] < summary["methods"]["global"]["abs_rel"]


def test_the_paper_recipe_on_nyu_and_its_saved_depth(run_command, samples):
    run_command("train-heads", "--dataset", "nyu", "--recipe", "paper")
    summary, errors = compute_scores(run_command, "--dataset", "nyu", "--save-depth", "depth"), []
    for row in summary["per_image"]:
        path = samples / "nyu" / row["image"].replace("rgb_", "sync_depth_").replace(".jpg", ".png")
        truth = np.array(Image.open(path))[45:471, 41:601] / 1000
        depth = np.load("depth/" + row["image"].replace(".jpg", ".npy"))[45:471, 41:601].clip(0.001, 10)
        errors.append((abs(depth - truth) / truth)[(truth > 0.001) & (truth < 10)].mean())
    assert summary["methods"]["heads"]["abs_rel"] == pytest.approx(np.mean(errors), abs=5e-4)
    assert summary["methods"]["oracle"]["abs_rel"] < np.mean(errors) < summary["methods"]["global"]["abs_rel"]


def test_default_recipe_accuracy_intervals_and_novelty(run_command):
    run_command("train-heads", "--dataset", "nyu", "--epochs", 150)
    nyu, streets = (compute_scores(run_command, "--dataset", name)["methods"] for name in ("nyu", "streets"))
    assert nyu["heads"]["abs_rel"] < 0.85 * nyu["global"]["abs_rel"] and 0.83 < nyu["heads"]["coverage"] < 0.96
    assert nyu["heads"]["unlike"] <= 0.1 and streets["heads"]["unlike"] >= 0.9
    assert streets["heads"]["width"] > nyu["heads"]["width"] ** 2


@pytest.mark.parametrize(("dataset", "max_abs_rel"), [("nyu", 0.14), ("sunrgbd", 0.15), ("ddad", 0.3)])
def test_starter_heads_beat_the_constant_baseline(run_command, dataset, max_abs_rel):
    methods = compute_scores(run_command, "--heads", "starter", "--dataset", dataset)["methods"]
    assert methods["heads"]["abs_rel"] < min(max_abs_rel, methods["global"]["abs_rel"])

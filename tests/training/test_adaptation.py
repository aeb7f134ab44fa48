"""`train-heads --init`."""

import copy
import logging
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.nn.functional import normalize

import depthcal
from depthcal.calibration.adaptation import Adaptation, apply_correction, fit_image_corrections, select_variances
from depthcal.commands import main
from depthcal.heads import Heads
from tests.generated import generate_cache


def fit_scale_errors(log_scales, embedding):
    adaptation, count = Adaptation(embedding.shape[1]), len(log_scales)
    corrections = torch.stack([log_scales, torch.zeros(count)], 1)
    adaptation.fit_posterior(embedding, corrections, torch.full((count, 8), 0.1), torch.full((count,), 0.4))
    return adaptation


def predict_scale_and_width(adaptation, embedding, initial_width=0.4):
    ones = torch.ones(len(embedding))
    parameters, spread = adaptation(
        embedding, ones, torch.ones(len(ones), 2), ones[:, None] * torch.tensor([initial_width, 0, 0])
    )
    scale_variance = (1 - 0.65**2) * (spread[:, 0] / 1.645) ** 2  # by which the log scale is moved nearer
    return parameters[:, 0].log() - scale_variance, spread[:, 0]


def test_image_corrections_recover_scale_and_contrast_despite_outliers():
    torch.manual_seed(0)
    y, parameters = torch.rand(2, 400) * 3 + 0.5, torch.tensor([[0.2, 0.1], [0.1, 0.3]])
    expected = torch.tensor([[0.7, -0.2], [-1.5, 0.15]])
    alpha, beta = apply_correction(parameters, y.mean(1), expected).split(1, 1)
    depth = (1 / (alpha * y + beta)).index_fill(1, torch.arange(20), 50.0)
    torch.testing.assert_close(fit_image_corrections(parameters, y.mean(1), y, depth)[0], expected, atol=0.05, rtol=0)


def test_variances_of_a_large_sample_are_recovered():
    torch.manual_seed(0)
    inputs = normalize(torch.randn(400, 60, dtype=torch.float64), dim=1)
    targets = 0.3 + inputs @ (0.2 * torch.randn(60).double()) + 0.05 * torch.randn(400).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(inputs @ inputs.T)
    variances = select_variances(eigenvalues, eigenvectors.sum(0), eigenvectors.T @ targets, 0.4)
    assert (variances.linear**0.5, variances.noise**0.5) == pytest.approx((0.2, 0.05), rel=0.25)


def test_correction_grows_with_the_evidence():
    torch.manual_seed(0)
    embedding, new_images = torch.randn(30, 500), torch.randn(50, 500)

    def compute_fraction(log_scales):
        adaptation = fit_scale_errors(log_scales, embedding[: len(log_scales)])
        return predict_scale_and_width(adaptation, new_images)[0].mean() / log_scales.mean()

    inconsistent = torch.tensor([0.3, -0.1, 0.1])
    assert 0 < compute_fraction(inconsistent) < 0.5
    assert compute_fraction(inconsistent.repeat(10)) > 0.75 and compute_fraction(inconsistent + 0.8) > 0.9


def test_interval_is_narrowest_near_the_frames_and_follows_the_initial_one_out_of_distribution():
    torch.manual_seed(0)
    embedding, new_images = torch.randn(10, 500), torch.randn(10, 500)
    adaptation = fit_scale_errors(0.1 * torch.randn(10), embedding)
    near, far = (predict_scale_and_width(adaptation, x)[1] for x in (embedding, new_images))
    assert near.max() < far.min()
    torch.testing.assert_close(predict_scale_and_width(adaptation, new_images, 1.2)[1], 3 * far)


@pytest.fixture(scope="module")
def adapted(trained, tmp_path_factory):
    """A cache of `other`, and in it heads adapted from ones that predict half the true depth."""
    directory = tmp_path_factory.mktemp("adapted")
    generate_cache(directory / "cache", 10, (24, 32), dataset="other")
    generate_cache(directory / "cache", 30, (24, 32), dataset="other", split="test")
    trained.heads.model.network.centre[0] += 0.7
    replace(trained.heads).save(directory / "initial")
    trained.heads.model.network.centre[0] -= 0.7
    result = CliRunner().invoke(main, ["train-heads", "--init", directory / "initial", "--cache", directory / "cache"])
    assert result.exit_code == 0, result.output
    return directory, Heads.load(result.stdout.rpartition("Saved the heads in ")[2].strip())


def test_ten_frames_remove_a_scale_error(adapted):
    directory, heads = adapted
    initial, final = (
        depthcal.evaluate_heads(depthcal.EvaluateConfig(directory / "cache", x, "other"))[0].methods["heads"]
        for x in (directory / "initial", heads)
    )
    assert initial["abs_rel"] > 0.45 and final["abs_rel"] < 0.1 and final["coverage"] > 0.83


def test_adapted_heads_keep_the_checks_of_their_ancestors(adapted, trained):
    directory, heads = adapted
    assert [Path(x["heads"]).name for x in heads.adapted_from] == ["initial"]
    assert heads.datasets == ["own", "other"] and heads.training_sets[1].frames == 10
    assert len(heads.seen) == len(trained.heads.seen) + 10 and set(trained.heads.seen) < set(heads.seen)
    for name in heads.datasets:
        with pytest.raises(depthcal.DepthcalError, match="not zero-shot"):
            depthcal.evaluate_heads(depthcal.EvaluateConfig(directory / "cache", heads, zero_shot=name))


def test_adapted_heads_assume_their_camera(adapted, dataset):
    model = copy.deepcopy(adapted[1].model)
    model.domains.focal[-1] = 2.0  # the estimator gives 1.1
    features = {name: x[:4] for name, x in dataset.examples.features.items()}
    unknown, known = (model(features, None, torch.full((4,), focal)) for focal in (torch.nan, 2.0))
    assert torch.equal(unknown.alpha, known.alpha) and unknown.assumed_focal.tolist() == [2.0] * 4


def test_adapted_heads_can_be_adapted_again(adapted, tmp_path):
    directory, heads = adapted
    depthcal.train_heads(depthcal.TrainConfig(directory / "cache", init=Path(heads.name).name, out=tmp_path))
    assert len(Heads.load(tmp_path).adapted_from) == 2
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(directory / "cache", tmp_path, "other"))
    assert result.methods["heads"]["abs_rel"] < 0.1


def test_heads_of_format_1_can_be_adapted(tmp_path):
    stored = Path(__file__).parents[1] / "formats/1"
    depthcal.train_heads(depthcal.TrainConfig(stored / "cache", init=stored / "paper", out=tmp_path))
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(stored / "cache", tmp_path))
    assert result.methods["heads"]["abs_rel"] < 1


def test_other_frozen_models_are_refused_with_the_extract_options(trained):
    with pytest.raises(depthcal.DepthcalError, match=r"extract` command again with `--backbone starter"):
        depthcal.train_heads(depthcal.TrainConfig(trained.path, init="starter"))


def test_recipe_options_are_refused():
    with pytest.raises(depthcal.DepthcalError, match="takes no --recipe"):
        depthcal.TrainConfig(init="starter", epochs=3)


def test_few_frames_print_the_adaptation_command(adapted, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "depthcal"):
        depthcal.train_heads(depthcal.TrainConfig(adapted[0] / "cache", epochs=1, out=tmp_path))
    assert "depthcal train-heads --init starter --dataset other --cache " in caplog.text

"""The linear estimate of the scale, and how it corrects the heads."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

from depthcal.calibration.scale_estimator import ScaleEstimator, compute_blend_factor
from depthcal.train.statistics import compute_log_scales


@pytest.mark.parametrize("width", [6, 500])
def test_estimator_fits_a_pinhole_camera_with_few_or_many_features(width):
    generator = torch.Generator().manual_seed(0)
    embedding, focal = torch.randn(200, width, generator=generator), 0.5 + torch.rand(200, generator=generator)
    log_scale, estimator = 0.3 * embedding[:, 0] - 1 - focal.log(), ScaleEstimator(width)
    assert estimator(embedding, focal).isnan().all()
    estimator.fit_regression(embedding, focal, log_scale, torch.ones(200), torch.full((width,), width**-0.5))
    torch.testing.assert_close(estimator(embedding, 2 * focal), log_scale - math.log(2), atol=0.1, rtol=0)


def test_blend_moves_a_third_of_the_way_plus_the_squared_disagreement():
    disagreement, weight = torch.tensor([0.3, -0.3, 0.3, 0.3, 3.0, math.nan]), torch.tensor([1, 1, 0.5, 0, 1, 1])
    assert compute_blend_factor(disagreement, weight).log().tolist() == pytest.approx(
        [0.19, -0.01, 0.095, 0, 1.3, 0], abs=1e-6
    )


def test_log_scale_is_the_inverse_depth_at_the_mean_of_y():
    y, scale = torch.linspace(1, 7, 16).expand(3, -1), torch.tensor([[0.1], [0.5], [2.0]])
    oracle = scale * torch.tensor([0.75 / 4, 0.25])
    examples = SimpleNamespace(
        features={"level": torch.full((3, 1), 4.0)},
        oracle=oracle,
        get_sketch_planes=lambda _: (y, 1 / (oracle[:, :1] * y + oracle[:, 1:]), torch.full_like(y, 1 / 16)),
    )
    torch.testing.assert_close(compute_log_scales(examples, torch.arange(3)), scale[:, 0].log())


@torch.no_grad()
def test_corrected_depth_increases_continuously_with_the_focal_length(trained, dataset):
    model, frames = copy.deepcopy(trained.heads.model), dataset.examples.validation[:1].expand(400)
    model.domains.distance_range.fill_(1e-6)
    features, focal = {name: x[frames] for name, x in dataset.examples.features.items()}, torch.logspace(-1, 1, 400)
    output = model(features, None, focal)
    exponent = -output.alpha.log().diff() / focal.log().diff()
    assert exponent.min() > 0.25 and exponent.max() < 1.2 and exponent.std() > 0.1

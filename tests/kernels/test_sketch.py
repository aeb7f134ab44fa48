"""The sketch against its definition, and the loss on it against the loss on the whole map."""

import numpy as np
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from depthcal.calibration.sketch import make_sketch
from depthcal.kernels import Pixels, depth_loss
from tests.kernels.images import DTYPES, build_image_strategy, create_image, seeds


@pytest.mark.parametrize("dtypes", DTYPES)
def test_cells_are_depth_quantiles_within_bands_of_y(dtypes):
    y, depth = create_image(0, 1024 * 5, 1, dtypes)
    assert y.min() < 0
    pairs = np.array(sorted(zip(y.tolist(), depth.tolist(), strict=True))).reshape(32, -1, 2)
    cells = np.array([sorted(band.tolist(), key=lambda pair: pair[1]) for band in pairs]).reshape(1024, 5, 2).mean(1)
    assert_allclose(make_sketch(y, depth, 1000), [cells[:, 0], cells[:, 1] / 1000, np.full(1024, 1 / 1024)], rtol=1e-6)


@given(build_image_strategy(6000))
def test_cells_have_equal_counts_and_preserve_means(pixels):
    y, depth = pixels
    sketch, valid = make_sketch(y, depth, 256), depth > 0
    n = valid.sum()
    assert (sketch.shape, sketch.dtype) == ((3, 1024), np.float32)
    assert not sketch[:, n:].any()
    if n:
        sizes = np.round(sketch[2, :n] * n)
        assert sizes.sum() == n
        assert 1 <= sizes.min() >= sizes.max() - 1
        means = y[valid].mean(dtype=np.float64), depth[valid].mean(dtype=np.float64) / 256
        assert_allclose(sketch[:2].astype(np.float64) @ sketch[2], means, rtol=1e-5, atol=1e-6)


@given(build_image_strategy(6000), seeds)
def test_sketch_is_invariant_to_pixel_order(pixels, seed):
    y, depth = pixels[0].round(), pixels[1]  # many ties
    order = np.random.default_rng(seed).permutation(len(y))
    assert_array_equal(make_sketch(y[order], depth[order], 1000), make_sketch(y, depth, 1000))


@given(build_image_strategy(1024))
def test_small_images_are_stored_losslessly(pixels):
    y, depth = (part[pixels[1] > 0].tolist() for part in pixels)
    stored = make_sketch(*pixels, 1)[:2, : len(y)]
    assert sorted(zip(*stored.tolist(), strict=True)) == sorted(zip(y, depth, strict=True))


@pytest.mark.parametrize("kind", ["l1", "relative"])
def test_loss_and_gradient_are_close_to_the_whole_maps_indoors(kind):
    y, depth = create_image(0, 200_000)
    depth[depth > 10_000] = 0
    calibrations = torch.zeros(2, dtype=torch.int64), torch.tensor([0.1, 0.3]), torch.tensor([0.02, 0.03]), kind
    sketched = depth_loss(Pixels.from_sketches(*make_sketch(y, depth, 1000)[:, None]), *calibrations)
    exact = depth_loss(Pixels.pack([y], [depth], [1000]), *calibrations)
    assert_allclose(sketched[0], exact[0], rtol=0.01)
    assert_allclose(sketched[1:], exact[1:], rtol=0.1)  # terms of both signs cancel, so the gradient is less accurate

"""The distribution of views, and their coordinates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthcal.data import Box, Camera
from depthcal.store.views import View, map_to_grid, sample_view, select_view


def test_aspect_ratio_zoom_position_and_flip_have_the_documented_distributions():
    generator, region = np.random.default_rng(0), Box(100, 3100, 50, 4050)
    views = [sample_view(generator, region) for _ in range(3000)]
    top, bottom, left, right = np.array([view.box for view in views]).T
    height, width, quantiles = bottom - top, right - left, np.linspace(0, 1, 5)
    log_aspect = np.log(width / height) / np.log(16 / 9)
    np.testing.assert_allclose(np.quantile(log_aspect, quantiles), 2 * quantiles - 1, atol=0.05)
    zoom = np.minimum(3000 / height, 4000 / width)
    assert (zoom == 1).mean() == pytest.approx(0.4, abs=0.03)
    np.testing.assert_allclose(np.quantile(zoom[zoom > 1], quantiles), 2.2**quantiles, rtol=0.03)
    position = (left - 50)[zoom > 1.1] / (4000 - width)[zoom > 1.1]
    np.testing.assert_allclose(np.quantile(position, quantiles), quantiles, atol=0.04)
    assert np.mean([view.flipped for view in views]) == pytest.approx(0.5, abs=0.03)


@given(height=st.integers(1, 50), width=st.integers(1, 200), seed=st.integers(0, 1000))
def test_a_view_is_inside_its_region_and_not_empty(height, width, seed):
    top, bottom, left, right = sample_view(np.random.default_rng(seed), Box(3, 3 + height, 5, 5 + width)).box
    assert 3 <= top < bottom <= 3 + height and 5 <= left < right <= 5 + width


@pytest.mark.parametrize("flipped", [False, True])
def test_a_point_projects_to_the_same_pixel_in_the_view(flipped):
    camera, image = Camera(100, 120, 31, 18), np.zeros((40, 60))
    x, y = 0.09, -0.05  # at a depth of 1
    image[round(120 * y + 18), round(100 * x + 31)] = 1
    view = View(Box(5, 30, 22, 55), flipped)
    view_camera = view.transform_camera(camera, image.shape)
    pixel = view_camera.fy * y + view_camera.cy, view_camera.fx * (-x if flipped else x) + view_camera.cx
    assert np.argwhere(view.crop_image(image)).tolist() == [pytest.approx(pixel)]


def test_views_without_ground_truth_are_redrawn():
    window, valid = Box(0, 100, 0, 350), np.zeros((100, 350), bool)
    valid[60:, :100] = True
    views = [select_view("5eed", index, window, window, valid) for index in range(100)]
    assert sum(not valid[view.box.slices].any() for view in views) <= 1
    unconstrained = [select_view("5eed", index, window, window, np.ones_like(valid)) for index in range(100)]
    assert sum(not valid[view.box.slices].any() for view in unconstrained) > 40


@given(start=st.integers(0, 29), length=st.integers(1, 30), cell_count=st.sampled_from([60, 25, 16, 7]))
def test_grid_cells_map_to_the_pixels_under_their_centres(start, length, cell_count):
    box, window = Box(10 + start, 10 + start + length, 0, 4), Box(10, 70, 0, 4)
    (rows, _), (pixel_rows, _) = map_to_grid(box, window, (cell_count, 4))
    centres = {cell: (2 * cell + 1) * 60 // (2 * cell_count) - start for cell in range(cell_count)}
    expected = {cell: pixel for cell, pixel in centres.items() if 0 <= pixel < length}
    assert dict(zip(range(cell_count)[rows], pixel_rows.ravel().tolist(), strict=True)) == expected

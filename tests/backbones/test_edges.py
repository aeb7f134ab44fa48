"""Edge sharpening, on maps whose correct result follows from their construction."""

import pytest
import torch

from depthcal.frozen.backbones.edges import sharpen_edges

COLUMNS = torch.arange(80.0).expand(1, 40, 80)


def create_two_tone_image(edge_column):
    return (edge_column <= COLUMNS).float().mul(2).expand(3, -1, -1)[None]


def create_blurred_step(far, near, centre):
    return far + (near - far) * ((COLUMNS - centre) / 3).sigmoid()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("centre", [38.5, 39.5, 40.5])
def test_blurred_step_becomes_steepest_at_the_colour_edge(centre, transposed):
    y, pixels = create_blurred_step(1, 3, centre), create_two_tone_image(40)
    result = sharpen_edges(y.mT, pixels.mT).mT if transposed else sharpen_edges(y, pixels)
    truth = 1 + 2 * (COLUMNS >= 40)
    assert result[0, 20].diff().argmax() == 39
    assert result.diff().max() > 4 * y.diff().max()
    assert (result - truth).abs().mean() < 0.7 * (y - truth).abs().mean()
    assert y.min() <= result.min() and result.max() <= y.max()


def test_texture_is_not_copied_into_a_slanted_plane():
    y, pixels = 0.5 + COLUMNS / 10, torch.randn(1, 3, 40, 80, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(sharpen_edges(y, pixels)[..., 14:-14], y[..., 14:-14])


def test_sky_keeps_its_outline_and_an_empty_map_stays_zero():
    y, pixels = create_blurred_step(-1, 3, 44).relu(), create_two_tone_image(36)
    assert torch.equal(sharpen_edges(y, pixels) == 0, y == 0)
    assert not sharpen_edges(torch.zeros_like(y), pixels).any()


def test_result_scales_with_the_map_and_ignores_other_images():
    y, pixels = create_blurred_step(1, 3, 39.5), create_two_tone_image(40)
    batch = sharpen_edges(torch.cat([y, 50 * y]), torch.cat([pixels, pixels]))
    torch.testing.assert_close(batch, sharpen_edges(y, pixels) * torch.tensor([1, 50]).view(2, 1, 1), rtol=1e-4, atol=0)

"""Detection and cropping of white and black borders."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.backbones.border import find_border
from tests.backbones.images import add_white_border, make_image


def test_black_border_is_cropped_only_if_on_all_sides():
    def find_margins(rows, columns):
        image = np.zeros((480, 640, 3), np.uint8)
        image[rows, columns] = make_image(480, 640)[rows, columns]
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=95)
        return find_border(torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)).tolist()

    assert set(np.subtract(find_margins(slice(7, 474), slice(7, 632)), [7, 6, 7, 8])) <= {0, 1}
    assert find_margins(slice(7, 480), slice(0, 640)) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("border", "margins"),
    [
        ((0, 0, 0, 0), [0, 0, 0, 0]),
        ((6, 5, 0, 8), [7, 6, 0, 9]),
        ((9, 0, 0, 0), [10, 0, 0, 0]),
        ((10, 0, 90, 0), [0] * 4),
    ],
)
def test_only_thin_white_borders_are_cropped(border, margins):
    image = add_white_border(make_image(300 - border[0] - border[1], 400), *border)
    assert find_border(torch.from_numpy(image).permute(2, 0, 1)).tolist() == margins


def test_output_with_border_equals_output_of_cropped_image(model_directory):
    image = add_white_border(make_image(230, 310), 4, 6, 5, 5)
    backbone = load_backbone(model_directory)
    whole, inside = backbone.run([image]), backbone.run([image[5:-7, 6:-6]])
    assert np.array_equal(whole.y[0], np.pad(inside.y[0], [(5, 7), (6, 6)], mode="edge"))
    assert torch.equal(whole.features["pyramid"], inside.features["pyramid"])
    assert whole.features["trim"].item() == pytest.approx(240 / 228) and inside.features["trim"].item() == 1

    kept = load_backbone(model_directory, keep_border=True).run([image])
    assert kept.features["trim"].item() == 1 and not torch.equal(kept.y, whole.y)

"""Generated input images."""

import numpy as np
from PIL import Image


def make_image(height, width, seed=0):
    """Return a smooth random uint8 RGB image with noise and without white pixels."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 190, (6, 8, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return np.array(smooth) + rng.integers(0, 30, (height, width, 3), np.uint8)


def add_white_border(image, top, bottom, left, right):
    return np.pad(image, [(top, bottom), (left, right), (0, 0)], constant_values=250)

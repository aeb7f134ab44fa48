"""Sky labels for real outdoor frames, from a colour rule. Pixels for which the rule is unsure get no label."""

import numpy as np
from scipy import ndimage

MAX_SKY_GRADIENT = 12.0
"""Largest Sobel magnitude of a sky pixel, in 8-bit grey levels."""
MIN_REGION_FRACTION = 0.002


def label_sky(pixels: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return a bool (H, W) mask of smooth, blue or bright regions that touch the top edge and have no depth.

    Args:
        pixels: uint8 RGB (H, W, 3).
        depth: Ground truth (H, W), 0 where there is none.
    """
    smoothed = ndimage.uniform_filter(pixels.astype(np.float32), (3, 3, 1))
    red, green, blue = np.moveaxis(smoothed, 2, 0)
    gradient = ndimage.generic_gradient_magnitude(smoothed.mean(2), ndimage.sobel)
    is_blue = (blue > 140) & (blue > red + 20) & (blue >= green)
    is_bright = (smoothed.min(2) > 195) & (blue >= red - 2)
    is_measured = ndimage.maximum_filter(depth > 0, (5, 15)).cumsum(0) > 0
    candidates = (is_blue | is_bright) & (gradient < MAX_SKY_GRADIENT) & ~is_measured
    regions, _ = ndimage.label(ndimage.binary_opening(candidates, np.ones((5, 5))))
    is_sky = np.bincount(regions.ravel()) > MIN_REGION_FRACTION * regions.size
    is_sky &= np.isin(np.arange(len(is_sky)), regions[:3])
    is_sky[0] = False
    return is_sky[regions]


def label_foreground(pixels: np.ndarray) -> np.ndarray:
    """Return a bool (H, W) mask of pixels that are too dark or too warm in colour to be a daytime sky."""
    red, green, blue = np.moveaxis(pixels.astype(np.int16), 2, 0)
    return ndimage.binary_erosion((blue < 70) | ((blue < 170) & (np.maximum(red, green) > blue + 8)), iterations=2)

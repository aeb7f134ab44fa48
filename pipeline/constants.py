"""Constants shared by several layers."""

EPSILON = 1e-6
"""The lower bound of every numerical clamp in the paper."""

BACKBONE_FEATURE_NAMES = ("pyramid", "fusion", "hidden", "level", "trim", "aspect")
"""The features that are computed from the image. Any other comes from `extract --features`."""

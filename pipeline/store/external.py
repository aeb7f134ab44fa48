"""The identity and normalisation of relative depth that was computed outside depthcal."""

from typing import Any

import numpy as np

from ..errors import DepthcalError
from ..utils.hashing import hash_json
from ..utils.model_id import ModelId

_SETTING = "relative_depth"


def identify_relative_depth(backbone: ModelId, name: str) -> ModelId:
    """Return the identity of `backbone`'s features combined with the external maps called `name`."""
    fingerprint = hash_json([backbone.fingerprint, _SETTING, name])
    return ModelId(backbone.source, fingerprint, backbone.settings | {_SETTING: name})


def get_relative_depth_name(backbone: ModelId) -> str | None:
    """Return the name of the external maps that replace this backbone's Y, if there are any."""
    return backbone.settings.get(_SETTING)


def get_loader_settings(backbone: ModelId) -> dict[str, Any]:
    """Return the keyword arguments of `load_backbone`."""
    return {name: value for name, value in backbone.settings.items() if name != _SETTING}


def compute_moments(values: np.ndarray) -> tuple[float, float]:
    """Return the mean and the standard deviation, accumulated in float64."""
    return float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))


def fit_moments(values: np.ndarray, mean: float, std: float) -> tuple[float, float]:
    """Return the scale and the shift that give `values` this `mean` and `std`.

    An external map has an arbitrary scale and shift, which the backbone's features cannot predict. Matching the
    moments of the backbone's Y removes both, and keeps the map's shape.
    """
    input_mean, input_std = compute_moments(values)
    if not np.isfinite(input_std):
        raise DepthcalError("The relative depth map contains NaN or infinity. Replace those values.")
    scale = float(std) / input_std if input_std else 0.0
    return scale, float(mean) - scale * input_mean


def match_moments(values: np.ndarray, mean: float, std: float) -> np.ndarray:
    """Return float32 `values` after the scale and shift of `fit_moments`."""
    scale, shift = fit_moments(values, mean, std)
    return (scale * values.astype(np.float64) + shift).astype(np.float32)

"""The fingerprint of a backbone, and the starter decoder that a stored fingerprint refers to. Needs no torch."""

from dataclasses import replace
from typing import Any

from ...utils.hashing import hash_json
from ...utils.model_id import ModelId
from .starter import STARTER, get_starter_options, list_superseded_hashes

REVISION = 2
"""Part of every fingerprint. Increase it when the same weights produce different maps or features."""

_STARTER_OPTIONS = {"heads": 6, "taps": [3, 6, 9, 12], "eps": 1e-6, "gain": 1.0}
_STARTER_NORMALIZATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
"""What `DepthAnything` gives for the starter's configuration. Importing that class would import torch."""


def compute_fingerprint(weight_hash: str | None, options: dict[str, Any], preprocessing: dict[str, Any]) -> str:
    """Caches and heads store the result, so the keys of both dicts must not be renamed."""
    return hash_json([REVISION, weight_hash, options, preprocessing])


def resolve_backbone_id(model_id: ModelId) -> ModelId:
    """Return a stored `model_id` with the `source` that loads the same model in this release.

    `starter` becomes `starter-N` if the fingerprint is that of a superseded decoder. No model file is read.
    """
    if model_id.source == STARTER:
        preprocessing = model_id.settings | _STARTER_NORMALIZATION
        for source, weight_hash in list_superseded_hashes().items():
            options = _STARTER_OPTIONS | get_starter_options(source)
            if compute_fingerprint(weight_hash, options, preprocessing) == model_id.fingerprint:
                return replace(model_id, source=source)
    return model_id

"""Choose the heads for prediction, and load the frozen models that they were trained with."""

import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DepthcalError
from ..frozen.backbones import identify_backbone, load_backbone, load_backbone_by_id
from ..frozen.backbones.backbone import Backbone
from ..heads import Heads, find_heads, list_heads
from ..store.external import get_loader_settings, get_relative_depth_name, identify_relative_depth
from ..utils.model_id import ModelId

if TYPE_CHECKING:
    from ..frozen.text import TextEncoder

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def select_default_heads(cache: PathLike, backbone: PathLike | None, dataset: str | None) -> tuple[Heads, bool]:
    """Return the newest heads in `cache` that accept `backbone`, else the shipped ones, and whether they accept it."""
    if backbone is None:
        if source := find_heads(cache):
            return Heads.load(source), True
    else:
        for entry in list_heads(cache):
            if entry.problem is None and _is_heads_backbone(heads := Heads.load(entry.url), backbone, dataset):
                log.info("Heads: %s (the newest for %s)", heads.name, backbone)
                return heads, True
    heads = Heads.load("starter")
    qualifier = f" for {backbone}" if backbone else ""
    log.info("Heads: %s (shipped, since %s holds no usable heads%s)", heads.name, cache, qualifier)
    return heads, backbone is None or _is_heads_backbone(heads, backbone, dataset)


def load_heads_backbone(
    heads: Heads, dataset: str | None, source: PathLike | None, precision: str, device: str | None
) -> Backbone:
    """Load the backbone of `heads` for `dataset`, from `source` if it has moved. Refuse any other model."""
    if dataset not in (None, *heads.datasets):
        raise DepthcalError(f"These heads were not trained on {dataset}. Choose from {', '.join(heads.datasets)}.")
    expected = heads.get_backbone(dataset)
    settings = get_loader_settings(expected)
    if source is None or str(source) == expected.source:
        _check_source_exists(expected, "--backbone")
        backbone = load_backbone_by_id(replace(expected, settings=settings), precision=precision, device=device)
    else:
        backbone = load_backbone(str(source), **settings, precision=precision, device=device)
    heads.check_models(_identify_as_trained(backbone.id, expected), heads.text, dataset)
    return backbone


def load_heads_text_encoder(heads: Heads, source: PathLike | None, precision: str, device: str | None) -> "TextEncoder":
    """Load the text encoder of `heads`, from `source` if it has moved. Refuse any other model."""
    from ..frozen.text import TOLERANCE, load_text_encoder

    if source is None:
        _check_source_exists(heads.text, "--text-encoder")
    encoder = load_text_encoder(str(source or heads.text.source), precision=precision, device=device)
    heads.check_models(heads.get_backbone(None), encoder.id)
    if np.linalg.norm(encoder.embed_probe() - heads.probe) > 2 * TOLERANCE * np.linalg.norm(heads.probe):
        raise DepthcalError(
            f"{encoder.id} no longer embeds captions as it did when these heads were trained. "
            "Install the library versions of that time, or run `extract` and `train-heads` again."
        )
    return encoder


def _is_heads_backbone(heads: Heads, source: PathLike, dataset: str | None) -> bool:
    expected = heads.get_backbone(dataset)
    if str(source) == expected.source == "starter":  # also names the decoders of earlier releases
        return True
    try:
        identity = identify_backbone(str(source), **get_loader_settings(expected))
    except DepthcalError:  # `source` rejects these settings; any other cause is raised again when it is loaded
        return False
    return _identify_as_trained(identity, expected).fingerprint == expected.fingerprint


def _identify_as_trained(identity: ModelId, expected: ModelId) -> ModelId:
    """Return `identity` combined with the external relative depth that `expected` names, if it names any."""
    name = get_relative_depth_name(expected)
    return identity if name is None else identify_relative_depth(identity, name)


def _check_source_exists(model: ModelId, option: str) -> None:
    if os.path.isabs(model.source) and not os.path.exists(model.source):
        raise DepthcalError(
            f"The heads were trained with {model.source}, which does not exist. Set {option} to its new path."
        )

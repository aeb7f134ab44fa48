"""Select the cached splits to train on."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import DepthcalError
from ..frozen.backbones.fingerprint import resolve_backbone_id
from ..store import Cache, CachedSplit, Entry
from ..store.index import describe_model
from ..utils.model_id import ModelId

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    """The training split of one data set, and its validation split if it has one."""

    train: CachedSplit
    val: CachedSplit | None


def select_splits(
    cache: Cache, datasets: Sequence[str] = (), backbones: Sequence[str] = (), text_encoder: str | None = None
) -> list[Splits]:
    """Return the splits of `datasets`, by default of all that have a training split, under one text encoder.

    Models are named by source or by the start of a fingerprint. Where that leaves a choice, a pair of models that
    every data set shares comes first, and then the newest.
    """
    entries = cache.list_entries()
    training = [entry for entry in entries if entry.split == "train"]
    candidates = [
        entry
        for entry in training
        if matches_model_name(entry.backbone, backbones)
        and matches_model_name(entry.text, [text_encoder] if text_encoder else [])
    ]
    names = sorted(set(datasets) or {entry.dataset for entry in candidates})
    if training and not candidates:
        available = ", ".join(sorted({f"{describe_model(entry.backbone)} with {entry.text}" for entry in training}))
        raise DepthcalError(f"No training split was extracted with those models. The cache holds: {available}.")
    for name in names or ["NAME"]:
        if name not in {entry.dataset for entry in candidates}:
            command = shlex.join(["depthcal", "extract", "--dataset", name, "--split", "train", "--cache", cache.url])
            qualifier = f"of {name}" if names else "at all"
            raise DepthcalError(f"The cache has no training split {qualifier}. Make one with `{command}`.")
    candidates = [entry for entry in candidates if entry.dataset in names]

    def rank_entry(entry: Entry) -> tuple[int, int, float]:
        same_text = [other for other in candidates if other.text.fingerprint == entry.text.fingerprint]
        same_pair = [other for other in same_text if _get_fingerprints(other) == _get_fingerprints(entry)]
        return len({other.dataset for other in same_text}), len(same_pair), max(other.written for other in same_pair)

    selected = [max((entry for entry in candidates if entry.dataset == name), key=rank_entry) for name in names]
    if len({entry.text.fingerprint for entry in selected}) > 1:
        used = "; ".join(f"{entry.dataset}: {entry.text}" for entry in selected)
        raise DepthcalError(
            f"These data sets share no text encoder ({used}). Extract them with one --text-encoder, "
            "or choose among them with --dataset."
        )
    if len(candidates) > len(selected) or len({entry.backbone.fingerprint for entry in selected}) > 1:
        used = "; ".join(f"{entry.dataset} under {describe_model(entry.backbone)}" for entry in selected)
        log.info("Using %s; text from %s. To choose, give --backbone and --text-encoder.", used, selected[0].text)

    def open_validation(train: Entry) -> CachedSplit | None:
        key = train.dataset, "val", _get_fingerprints(train)
        return next((cache.open(e) for e in entries if (e.dataset, e.split, _get_fingerprints(e)) == key), None)

    return [Splits(cache.open(entry), open_validation(entry)) for entry in selected]


def _get_fingerprints(entry: Entry) -> tuple[str, str]:
    return entry.backbone.fingerprint, entry.text.fingerprint


def matches_model_name(model: ModelId, names: Sequence[str]) -> bool:
    """Whether `names` is empty, or has the model's source, its last path component or a prefix of its fingerprint."""
    return not names or any(
        model.source in (name, str(Path(name).resolve()))
        or resolve_backbone_id(model).source == name
        or model.source.endswith(f"/{name}")
        or model.fingerprint.startswith(name)
        for name in names
    )

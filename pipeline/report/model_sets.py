"""Group a cache's entries into model sets. Each model set produces one block of each table."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.datasets import DATASETS
from ..errors import DepthcalError
from ..heads import STAND_INS
from ..presets import CLIP_RN50, PRESETS, BackboneConfig
from ..store import Cache, CachedSplit, Entry
from ..store.external import get_relative_depth_name
from ..store.index import format_model_options
from ..train import matches_model_name
from ..utils.model_id import ModelId
from .document import Note, format_dataset_names


@dataclass(frozen=True)
class ModelSet:
    """One text encoder and, for each data set, one backbone."""

    cache: Cache
    name: str
    preset: str | None
    """The name of the preset that the backbones belong to, if any."""
    text: ModelId
    backbones: dict[str, ModelId]
    splits: dict[tuple[str, str], CachedSplit]
    """By (data set, split)."""
    unfinished: dict[tuple[str, str], Entry]

    def list_datasets(self, split: str) -> list[str]:
        """Return the data sets that have `split`: built-in ones in the paper's order, then custom ones."""
        names = {dataset for dataset, name in self.splits if name == split}
        return [name for name in DATASETS if name in names] + sorted(names - DATASETS.keys())

    def describe_missing_split(self, dataset: str, split: str) -> Note:
        """Return a note with the command that extracts the missing or unfinished `split` of `dataset`."""
        description = f"{split} split of {format_dataset_names(dataset)} under {self.name}"
        if entry := self.unfinished.get((dataset, split)):
            return Note(
                f"The {description} is not fully extracted. Finish it with", entry.format_command(self.cache.url)
            )
        if self.preset and dataset in DATASETS:
            options = ["--preset", self.preset, "--text-encoder", self.text.source]
        else:
            reference_dataset = dataset if dataset in self.backbones else STAND_INS.get(dataset, "")
            backbone = self.backbones.get(reference_dataset) or next(iter(self.backbones.values()))
            options = format_model_options(backbone, self.text)
        options += ["--cache", self.cache.url]
        command = shlex.join(["depthcal", "extract", "--dataset", dataset, "--split", split, *options])
        return Note(f"The cache has no {description}. Create it with", command)


def find_model_sets(cache: Cache, backbones: Sequence[str] = (), text_encoder: str | None = None) -> list[ModelSet]:
    """Return the model sets in `cache`, restricted to `backbones` and `text_encoder` if they are given.

    The backbones of a preset form one set, and so do different input sizes of one backbone.
    """
    entries = cache.list_entries()
    texts = [text_encoder] if text_encoder else []
    selected = [
        entry
        for entry in entries
        if matches_model_name(entry.backbone, backbones) and matches_model_name(entry.text, texts)
    ]
    if entries and not selected:
        available = ", ".join(sorted({f"{entry.backbone} with {entry.text}" for entry in entries}))
        raise DepthcalError(f"Nothing was extracted with those models. The cache holds: {available}.")
    sources = {entry.backbone.fingerprint: entry.backbone.source for entry in selected}  # one name per fingerprint
    families: dict[tuple[str, str], list[Entry]] = {}
    for entry in selected:
        source = sources[entry.backbone.fingerprint]
        family = _find_preset(entry) or _FINE_TUNED.get(Path(source).name, source)
        families.setdefault((family, entry.text.fingerprint), []).append(entry)
    groups = [
        (family, group)
        for (family, _), family_entries in sorted(families.items())
        for group in _partition_entries(family_entries)
    ]
    names = [_format_model_set_name(family, group[0]) for family, group in groups]
    model_sets = []
    for name, (family, group) in zip(names, groups, strict=True):
        if names.count(name) > 1:
            name += f" ({group[0].backbone.fingerprint[:8]}, {group[0].text.fingerprint[:8]})"
        splits = {(entry.dataset, entry.split): cache.open(entry) for entry in group if entry.written}
        unfinished = {(entry.dataset, entry.split): entry for entry in group if not entry.written}
        backbone_by_dataset, preset = (
            {entry.dataset: entry.backbone for entry in group},
            family if family in PRESETS else None,
        )
        model_sets.append(ModelSet(cache, name, preset, group[0].text, backbone_by_dataset, splits, unfinished))
    return model_sets


_FINE_TUNED = {Path(s.backbone).name: "DPT-Hybrid" for s in (PRESETS["paper-dpt"].indoor, PRESETS["paper-dpt"].outdoor)}
"""Checkpoints that form one model set at any input size."""


def _find_preset(entry: Entry) -> str | None:
    """Return the preset that uses `entry.backbone` for `entry.dataset`, or for any data set if that is a custom one."""

    def matches_config(config: BackboneConfig) -> bool:
        size = config.size if isinstance(config.size, int) else list(config.size)
        settings = {"size": size, "keep_border": config.keep_border}
        return Path(entry.backbone.source).name == Path(config.backbone).name and entry.backbone.settings == settings

    for name, preset in PRESETS.items():
        configs = (
            [preset.get_backbone_config(entry.dataset)]
            if entry.dataset in DATASETS
            else [preset.indoor, preset.outdoor]
        )
        if any(map(matches_config, configs)):
            return name
    return None


def _partition_entries(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Partition `entries` so that each data set has one backbone per part, starting with the most used backbone."""
    while entries:
        split_counts = Counter(entry.backbone.fingerprint for entry in entries)
        ranked = sorted((split_counts[e.backbone.fingerprint], e.backbone.fingerprint, e.dataset) for e in entries)
        chosen = {dataset: fingerprint for _, fingerprint, dataset in ranked}
        yield (group := [entry for entry in entries if chosen[entry.dataset] == entry.backbone.fingerprint])
        entries = [entry for entry in entries if entry not in group]


def _format_model_set_name(family: str, entry: Entry) -> str:
    map_name = get_relative_depth_name(entry.backbone)
    qualifier = f" (relative depth from {Path(map_name).name})" if map_name else ""
    return f"{Path(family).name}{qualifier} with {_get_short_name(entry.text)}"


def _get_short_name(model: ModelId) -> str:
    """Return the last component of the model's path or hub id."""
    return "CLIP RN50" if model.source == CLIP_RN50 else Path(model.source).name

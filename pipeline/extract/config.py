"""The options of `extract`, and the defaults that depend on the data set and the cache."""

import logging
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..constants import BACKBONE_FEATURE_NAMES
from ..data import Split
from ..errors import DepthcalError
from ..frozen.backbones import registry as backbones
from ..frozen.backbones.fingerprint import resolve_backbone_id
from ..frozen.text import registry as text
from ..presets import get_preset
from ..store import Entry
from ..store.external import get_loader_settings, get_relative_depth_name
from ..store.index import describe_model, format_model_options
from ..utils.model_id import ModelId

log = logging.getLogger(__name__)

MAX_VIEW_COUNT = 100


@dataclass(frozen=True)
class ExtractConfig:
    """The options of `depthcal extract`, under the same names."""

    dataset: str
    root: str | Path | None = None
    split: str | None = None
    split_file: str | Path | None = None
    captions: str | Path | None = None
    depth_scale: float | None = None
    focal: float | None = None
    backbone: str | Path | None = None
    """By default the preset's, else the only one in the cache, else the default. Likewise `text_encoder`."""
    text_encoder: str | Path | None = None
    cache: str | Path = "cache"
    manifests: str | Path = "manifests"
    limit: int | None = None
    workers: int | None = None
    """Local worker processes. By default one for each GPU if there are several, else none."""
    scheduler: str | None = None
    preset: str | None = None
    input_size: int | tuple[int, int] | None = None
    keep_border: bool = False
    precision: str = "auto"
    captioner: str | None = None
    device: str | None = None
    views: int | None = None
    """Views of each training and validation frame. By default `get_default_view_count`, or 0 with a preset."""
    every: int | None = None
    caption: str | None = None
    relative_depth: str | Path | None = None
    """`DIR` or `NAME=DIR`: one inverse-depth file for each image, which replaces the backbone's Y."""
    features: Mapping[str, str | Path] | None = None
    """Extra per-image features by name: an .npz file keyed by image path, or a directory of .npy files."""

    def __post_init__(self) -> None:
        for option in ("depth_scale", "focal"):  # they are stored as JSON, where 1000 and 1000.0 hash differently
            if isinstance(value := getattr(self, option), int):
                object.__setattr__(self, option, float(value))
        if self.workers is not None and self.scheduler:
            raise DepthcalError("Set --workers or --scheduler, not both.")
        if self.workers is not None and self.workers < 1:
            raise DepthcalError(f"--workers must be at least 1; got {self.workers}.")
        if self.views is not None and not (type(self.views) is int and 0 <= self.views <= MAX_VIEW_COUNT):
            raise DepthcalError(f"--views must be an integer from 0 to {MAX_VIEW_COUNT}; got {self.views!r}.")
        if not isinstance(self.features or {}, Mapping):
            raise DepthcalError(f"`features` must be a dict from name to path; got {self.features!r}.")
        for name in self.features or ():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in BACKBONE_FEATURE_NAMES:
                raise DepthcalError(
                    f"{name!r} cannot name a feature. Use a letter followed by letters, digits and _, and none of "
                    f"the backbone's feature names ({', '.join(BACKBONE_FEATURE_NAMES)})."
                )


def get_default_view_count(training_frame_count: int) -> int:
    """Return the default number of views of each frame. A larger data set has more variety, and needs fewer."""
    for max_frame_count, view_count in (200, 8), (2_000, 3), (10_000, 1):
        if training_frame_count <= max_frame_count:
            return view_count
    return 0


def select_models(config: ExtractConfig, entries: Sequence[Entry]) -> tuple[ModelId, ModelId]:
    """Return the backbone and the text encoder, downloaded and identified but not loaded."""
    backbone, encoder = config.backbone, config.text_encoder
    settings: dict[str, Any] = {}
    if config.preset:
        preset = get_preset(config.preset)
        settings = asdict(preset.get_backbone_config(config.dataset))
        preset_backbone = settings.pop("backbone")
        backbone, encoder = backbone or preset_backbone, encoder or preset.text_encoder
    entries = [entry for entry in entries if entry.dataset == config.dataset] or entries
    if not backbone and (cached := _find_unique_model("backbone", _list_backbones(entries))):
        backbone, settings = resolve_backbone_id(cached).source, cached.settings
    if not encoder and (cached := _find_unique_model("text encoder", [entry.text for entry in entries])):
        encoder = cached.source
    overrides = {"size": config.input_size, "keep_border": config.keep_border}
    settings = settings | {name: value for name, value in overrides.items() if value}
    return (
        backbones.identify_backbone(str(backbone or backbones.DEFAULT_BACKBONE), **settings),
        text.identify_text_encoder(str(encoder or text.DEFAULT_TEXT_ENCODER)),
    )


def _list_backbones(entries: Sequence[Entry]) -> list[ModelId]:
    """Return the entries' backbones. Those under external maps count only if there are no others."""
    models = [entry.backbone for entry in entries]
    return [model for model in models if not get_relative_depth_name(model)] or [
        backbones.identify_backbone(model.source, **get_loader_settings(model)) for model in models
    ]


def _find_unique_model(kind: str, models: Sequence[ModelId]) -> ModelId | None:
    if len({model.fingerprint for model in models}) != 1:
        return None
    log.info("Using the cache's %s, %s.", kind, describe_model(models[0]))
    return models[0]


def parse_relative_depth(value: str | Path) -> tuple[str, Path]:
    """Return the name and the absolute directory of `--relative-depth [NAME=]DIR`. The default name is that path."""
    match = None if Path(value).is_dir() else re.fullmatch(r"([\w.-]+)=(.+)", str(value))
    directory = Path(os.path.abspath(os.path.expanduser(match[2] if match else value)))
    return match[1] if match else str(directory), directory


def format_options(
    config: ExtractConfig, split: Split, backbone: ModelId, encoder: ModelId, view_count: int
) -> tuple[str, ...]:
    """Return options that repeat this run from any directory. The index itself records extra features."""
    values = {
        "--dataset": config.dataset,
        "--root": Path(config.root).expanduser().absolute() if config.root else split.root,
        "--split": config.split,
        "--split-file": config.split_file and Path(config.split_file).absolute(),
        "--captions": config.captions and Path(config.captions).absolute(),
        "--caption": config.caption,
        "--depth-scale": config.depth_scale,
        "--focal": config.focal,
        "--every": config.every,
        "--limit": config.limit,
        "--views": str(view_count),
        "--precision": config.precision != "auto" and config.precision,
        "--captioner": config.captioner,
        "--manifests": Path(config.manifests).absolute(),
    }
    if config.relative_depth:
        name, directory = parse_relative_depth(config.relative_depth)
        values["--relative-depth"] = directory if name == str(directory) else f"{name}={directory}"
    options = [word for option, value in values.items() if value for word in (option, str(value))]
    return (*options, *format_model_options(backbone, encoder))


def warn_of_omitted_options(config: ExtractConfig, entries: Sequence[Entry]) -> None:
    """Warn if `config` lacks options of the data set's previous run that determine its frames or captions."""
    entries = [entry for entry in entries if entry.dataset == config.dataset and config.split in (None, entry.split)]
    if not entries:
        return
    values = {
        "--split-file": config.split_file,
        "--captions": config.captions or config.caption,
        "--caption": config.captions or config.caption,
        "--depth-scale": config.depth_scale,
        "--focal": config.focal,
        "--every": config.every,
    }
    previous_options = max(entries, key=lambda entry: entry.written).options
    if config.split_file and "--split-file" not in previous_options:
        return  # a manifest can state all of these values itself
    if omitted := [pair for pair in pairwise(previous_options) if pair[0] in values and not values[pair[0]]]:
        message = "The previous extract of %s had `%s`. Options are not inherited: add them if they still apply."
        log.warning(message, config.dataset, " ".join(map(shlex.join, omitted)))

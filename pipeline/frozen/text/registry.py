"""Resolve a text encoder's name to its files and fingerprint, and load it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import DepthcalError
from ...utils.hashing import hash_json
from ...utils.model_id import ModelId
from .. import hub
from ..loading import wrap_load_errors
from .encoder import TextEncoder

DEFAULT_TEXT_ENCODER = "RN50-quickgelu/openai"

_EXPECTED_MODEL = "an open_clip model or a transformers sentence encoder"
_ALIASES = {"all-MiniLM-L6-v2": "sentence-transformers/all-MiniLM-L6-v2"}
_CLIP_CONFIG, _CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
# The files that match these patterns are hashed into the fingerprint, so changing a pattern invalidates caches.
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model")
_SENTENCE_CONFIGS = ("config.json", "modules.json", "sentence_bert_config.json", "*_Pooling/config.json")
_SENTENCE_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class ResolvedTextEncoder:
    id: ModelId
    directory: Path
    clip_config: dict[str, Any] | None
    """open_clip's `model_cfg`, or None for a sentence encoder."""


def identify_text_encoder(source: str = DEFAULT_TEXT_ENCODER) -> ModelId:
    """Return the identity of the encoder `source`, downloading its files if necessary but not loading them."""
    return _resolve_encoder(source).id


def load_text_encoder(
    source: str = DEFAULT_TEXT_ENCODER, *, device: str | None = None, precision: str = "auto"
) -> TextEncoder:
    """Load a text encoder.

    Args:
        source: An open_clip model (ARCH/TAG, hf-hub:ID or a directory) or a sentence encoder (hub id or directory).
        device: A torch device; by default CUDA if it is available.
        precision: The dtype of matrix products in towers with the original CLIP architecture. Others use float32.
    """
    resolved = _resolve_encoder(source)
    from ...utils.device import select_device, select_precision

    torch_device = select_device(device)
    precision = select_precision(precision, torch_device)
    with wrap_load_errors(source, _EXPECTED_MODEL):
        if resolved.clip_config is None:
            from .sentence import SentenceEncoder

            return TextEncoder(resolved.id, SentenceEncoder(resolved.directory, torch_device))
        from .clip import load_clip_tower

        tower = load_clip_tower(resolved.directory / _CLIP_WEIGHTS, resolved.clip_config, torch_device, precision)
        return TextEncoder(resolved.id, tower)


def _resolve_encoder(source: str) -> ResolvedTextEncoder:
    source = source if Path(source).is_dir() else _ALIASES.get(source, source)
    location = source.removeprefix("hf-hub:").removeprefix("local-dir:")
    with wrap_load_errors(source, _EXPECTED_MODEL):
        if (directory := Path(location).expanduser()).is_dir():
            location = str(directory.resolve())
            is_clip = (directory / _CLIP_CONFIG).is_file()
            return _resolve_clip(location, location) if is_clip else _resolve_sentence_encoder(location)
        if location != source:
            return _resolve_clip(source, location)
        if _is_clip_architecture(source.partition("/")[0]):
            return _resolve_clip(source, *_resolve_pretrained_tag(source))
        return _resolve_sentence_encoder(source)


def _resolve_clip(source: str, location: str, config: dict[str, Any] | None = None) -> ResolvedTextEncoder:
    """Resolve the open_clip model at `location`, a directory or hub id. `config` overrides its own `model_cfg`."""
    patterns = (_CLIP_CONFIG, _CLIP_WEIGHTS)
    directory = hub.fetch_model_files(location, patterns)
    _check_weights_exist(source, directory, [_CLIP_WEIGHTS])
    config = config or json.loads((directory / _CLIP_CONFIG).read_bytes())["model_cfg"]
    files = [directory / _CLIP_WEIGHTS]
    if config["text_cfg"].get("hf_tokenizer_name"):
        directory = hub.fetch_model_files(location, patterns + _TOKENIZER_FILES)
        files += _find_tokenizer_files(source, directory)
    fingerprint = hash_json([hub.hash_files(files), [config["text_cfg"], config.get("quick_gelu", False)]])
    return ResolvedTextEncoder(ModelId(source, fingerprint), directory, config)


def _resolve_sentence_encoder(source: str) -> ResolvedTextEncoder:
    patterns = _SENTENCE_CONFIGS + _SENTENCE_WEIGHTS
    directory = hub.fetch_model_files(source, patterns + _TOKENIZER_FILES)
    _check_weights_exist(source, directory, _SENTENCE_WEIGHTS)
    files = _find_files(directory, patterns) + _find_tokenizer_files(source, directory)
    return ResolvedTextEncoder(ModelId(source, hash_json([hub.hash_files(files), []])), directory, None)


def _is_clip_architecture(name: str) -> bool:
    """Return whether `name` is an open_clip architecture, without the seconds that importing open_clip takes."""
    spec = find_spec("open_clip")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "model_configs" / f"{name}.json").is_file())


def _resolve_pretrained_tag(source: str) -> tuple[str, dict[str, Any]]:
    """Return the hub id and the `model_cfg` of open_clip's ARCH/TAG."""
    import open_clip

    architecture, _, tag = source.partition("/")
    if not (pretrained := open_clip.get_pretrained_cfg(architecture, tag)):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
        raise DepthcalError(f"{source} names no trained weights. Use {architecture}/TAG with one of the tags: {tags}.")
    config = open_clip.get_model_config(architecture)
    config["quick_gelu"] = pretrained.get("quick_gelu", config.get("quick_gelu", False))  # as the weights were trained
    return pretrained["hf_hub"].rpartition("/")[0], config


def _check_weights_exist(source: str, directory: Path, patterns: Sequence[str]) -> None:
    if not _find_files(directory, patterns):
        raise DepthcalError(
            f"{source} has no {patterns[0]}. Text encoders load from safetensors only. "
            "For an open_clip model on the hub, use hf-hub:OWNER/NAME."
        )


def _find_tokenizer_files(source: str, directory: Path) -> list[Path]:
    if not (files := _find_files(directory, _TOKENIZER_FILES)):
        raise DepthcalError(f"{source} has no tokenizer files. Save its tokenizer in the same directory.")
    return files


def _find_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in directory.glob(pattern) if path.is_file()})

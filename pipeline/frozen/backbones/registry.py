"""Identify or load a depth backbone by name."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import xxhash

from ...errors import DepthcalError
from ...utils.hashing import hash_json
from ...utils.model_id import ModelId
from ..hub import memoize_on_disk
from .checkpoint import Checkpoint, find_checkpoint
from .conventions import has_native_network, is_depth_output
from .fingerprint import REVISION, compute_fingerprint, resolve_backbone_id
from .preprocessing import Size, validate_size

if TYPE_CHECKING:
    import torch

    from .backbone import Backbone
    from .network import DepthNetwork

DEFAULT_BACKBONE = "depth-anything/Depth-Anything-V2-Small-hf"

FAMILIES = {
    "depth_anything": "depth_anything.DepthAnything",
    "dpt": "dpt_hybrid.DptHybrid",
}
"""The native `DepthNetwork` for each `model_type` of a config.json, as module.class in this package."""

METADATA_KEYS = {"transformers_version", "_name_or_path", "_commit_hash", "architectures", "dtype", "torch_dtype"}
"""Keys of config.json that do not affect the output, and are left out of an adapted model's fingerprint."""


def identify_backbone(source: str, *, size: Size | None = None, keep_border: bool = False) -> ModelId:
    """Return the `id` that `load_backbone` would give. Only the first call for a set of files imports torch."""
    return _identify_checkpoint(find_checkpoint(str(source)), size, keep_border)


def load_backbone(
    source: str,
    *,
    size: Size | None = None,
    precision: str = "auto",
    keep_border: bool = False,
    device: str | torch.device | None = None,
) -> Backbone:
    """Load a backbone.

    Args:
        source: `starter`, `starter-N`, a hub id, a transformers directory or one of DPT's original .pt files.
        size: The short side or the exact (height, width) of the input. The default is the checkpoint's.
        precision: One of `utils.device.PRECISIONS`.
        keep_border: Do not crop a thin white or black border.
        device: The default is CUDA if it is available.
    """
    checkpoint = find_checkpoint(str(source))
    model_id = _identify_checkpoint(checkpoint, size, keep_border)
    from ...utils.device import select_device  # imports torch, so only after `source` is validated

    options: dict[str, Any] = {"precision": precision, "device": select_device(device)}
    if not has_native_network(checkpoint.source, checkpoint.config):
        from .transformers_adapter import TransformersBackbone

        return TransformersBackbone(model_id, checkpoint, **options)
    from .native import NativeBackbone

    family = _import_family(checkpoint.config)
    normalization = _get_normalization(family.processor | checkpoint.processor)
    return NativeBackbone(model_id, family, checkpoint, normalization=normalization, **options)


def load_backbone_by_id(
    model_id: ModelId, *, precision: str = "auto", device: str | torch.device | None = None
) -> Backbone:
    """Load the backbone that a cache or heads recorded as `model_id`. The caller compares the fingerprints."""
    return load_backbone(resolve_backbone_id(model_id).source, **model_id.settings, precision=precision, device=device)


def _import_family(config: dict[str, Any]) -> type[DepthNetwork]:
    module, class_name = FAMILIES[config["model_type"]].split(".")
    return getattr(importlib.import_module(f".{module}", __package__), class_name)


def _get_normalization(processor: dict[str, Any]) -> dict[str, Any]:
    return {"mean": processor["image_mean"], "std": processor["image_std"]}


def _identify_checkpoint(checkpoint: Checkpoint, size: Size | None, keep_border: bool) -> ModelId:
    if not has_native_network(checkpoint.source, checkpoint.config):
        return _identify_adapted_checkpoint(checkpoint, size, keep_border)
    namespace = hash_json([REVISION, checkpoint.config])
    summary = memoize_on_disk(namespace, list(checkpoint.files), lambda _: _inspect_native_checkpoint(checkpoint))
    processor = summary["processor"] | checkpoint.processor
    if size is None and isinstance(size := processor["size"], dict):
        height, width = size.get("height", 0), size.get("width", 0)
        size = height if height == width else (height, width)
    settings = {"size": validate_size(size, summary["multiple"]), "keep_border": keep_border}
    fingerprint = compute_fingerprint(summary["weights"], summary["options"], settings | _get_normalization(processor))
    return ModelId(checkpoint.source, fingerprint, settings)


def _identify_adapted_checkpoint(checkpoint: Checkpoint, size: Size | None, keep_border: bool) -> ModelId:
    if not checkpoint.processor:
        raise DepthcalError(
            f"{checkpoint.source} has no preprocessor_config.json. Save the model's image processor in the same "
            "directory with `save_pretrained`."
        )
    settings: dict[str, Any] = {} if size is None else {"size": validate_size(size, 1)}
    settings["keep_border"] = keep_border
    weight_hash = memoize_on_disk("tensors", list(checkpoint.files), lambda _: _hash_weights(checkpoint))
    options = {
        "config": _remove_metadata(checkpoint.config),
        "outputs_depth": is_depth_output(checkpoint.source, checkpoint.config),
    }
    preprocessing = settings | {"processor": _remove_metadata(checkpoint.processor)}
    return ModelId(checkpoint.source, compute_fingerprint(weight_hash, options, preprocessing), settings)


def _remove_metadata(config: dict[str, Any]) -> dict[str, Any]:
    items = ((key, value) for key, value in config.items() if key not in METADATA_KEYS)
    return {key: _remove_metadata(value) if isinstance(value, dict) else value for key, value in items}


def _inspect_native_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Verify that the weights give a finite output, and return what `identify_backbone` needs, as JSON values."""
    import torch

    family = _import_family(checkpoint.config)
    try:
        y = family.load(checkpoint)(torch.zeros(1, 3, 2 * family.multiple, 2 * family.multiple)).y
    except RuntimeError as error:
        raise DepthcalError(f"The weights of {checkpoint.source} do not fit its configuration: {error}") from error
    if not y.isfinite().all():
        raise DepthcalError(f"The weights of {checkpoint.source} give NaN or infinity. Download them again.")
    return {
        "weights": _hash_weights(checkpoint),
        "options": family.parse_options(checkpoint.config),
        "multiple": family.multiple,
        "processor": family.processor,
    }


def _hash_weights(checkpoint: Checkpoint) -> str:
    """Hash the tensors' names, shapes and float32 values, independently of the file format and the stored dtype."""
    state = xxhash.xxh3_128()
    for name, tensor in sorted(checkpoint.read_tensors().items()):
        state.update(f"{name}{list(tensor.shape)}".encode())
        state.update(tensor.float().contiguous().numpy().data)
    return state.hexdigest()

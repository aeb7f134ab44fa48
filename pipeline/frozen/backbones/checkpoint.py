"""Locate a backbone's configuration, its preprocessing and its weight files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import DepthcalError
from ..hub import fetch_model_files
from .conventions import is_depth_output
from .starter import STARTER, STARTER_CONFIG, STARTER_ENCODER, STARTER_SIZE, get_starter_options, list_starter_decoders

if TYPE_CHECKING:
    from torch import Tensor

DPT_RELEASE = "https://github.com/isl-org/DPT/releases/tag/1_0"
DPT_CONFIG = {"model_type": "dpt", "is_hybrid": True, "layer_norm_eps": 1e-6}
DPT_SIZES = {"dpt_hybrid_nyu": 480, "dpt_hybrid_kitti": 352}
"""The short sides that DPT's fine-tuned checkpoints were trained at. Only a file's name says which one it is."""


@dataclass(frozen=True)
class Checkpoint:
    """A backbone's files on this machine."""

    source: str
    """A name, hub id or absolute path that is valid in any working directory."""
    config: dict[str, Any]
    """transformers' config.json."""
    processor: dict[str, Any]
    """transformers' preprocessor_config.json. The family has defaults for what it lacks."""
    files: dict[Path, str]
    """Each weight file, with the prefix that its tensors' names take."""

    def read_tensors(self) -> dict[str, Tensor]:
        """Return every tensor by name. No code in a file is executed."""
        return {
            prefix + name: value
            for path, prefix in self.files.items()
            for name, value in _read_weight_file(path).items()
        }


def find_checkpoint(source: str) -> Checkpoint:
    """Locate `starter`, a transformers directory, a hub id or one of DPT's .pt files, and download it if necessary."""
    if decoder := list_starter_decoders().get(source):
        encoder = fetch_model_files(STARTER_ENCODER, ["model.safetensors"]) / "model.safetensors"
        config = STARTER_CONFIG | get_starter_options(source)
        return Checkpoint(source, config, {"size": STARTER_SIZE}, {encoder: "backbone.", decoder: ""})
    path = Path(source).expanduser().absolute()
    if path.suffix == ".pt" and not path.is_dir():
        if not path.is_file():
            raise DepthcalError(f"There is no {path}. Download it from {DPT_RELEASE} and put it there.")
        processor = next(({"size": size} for name, size in DPT_SIZES.items() if path.name.startswith(name)), {})
        return Checkpoint(str(path), DPT_CONFIG, processor, {path: ""})

    if "/" not in source and not path.exists():
        raise DepthcalError(f"{source} is neither a directory nor a hub id of the form owner/name, nor `{STARTER}`.")
    directory = None if path.is_file() else fetch_model_files(source, ["config.json", "preprocessor_config.json"])
    config = _read_json(directory / "config.json") if directory else {}
    if not directory or "model_type" not in config:
        raise DepthcalError(
            f"{source} is not a model in transformers' format, a directory with a config.json. For Depth Anything, "
            "give the hub id that ends in -hf, such as depth-anything/Depth-Anything-V2-Small-hf."
        )
    is_depth_output(source, config)  # refuses an unknown model before its weights are downloaded
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := sorted(fetch_model_files(source, [pattern]).glob(pattern)):
            if len(files) > 1:
                fetch_model_files(source, ["*.index.json"])  # transformers needs the index of a sharded checkpoint
            name = str(path) if path.is_dir() else source
            return Checkpoint(
                name, config, _read_json(directory / "preprocessor_config.json"), dict.fromkeys(files, "")
            )
    raise DepthcalError(f"{source} has no weights: expected model.safetensors or pytorch_model.bin.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise DepthcalError(f"{path} is not a JSON object ({error}). Save or download the model again.") from error


def _read_weight_file(path: Path) -> dict[str, Tensor]:
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        tensors = saved["model"] if "optimizer" in saved else saved  # DPT's training checkpoints hold both
        return {name: value.detach() for name, value in tensors.items()}
    except Exception as error:  # a corrupt file fails in the zip reader, the restricted unpickler or the header
        raise DepthcalError(
            f"{path} is corrupt or contains more than plain tensors ({type(error).__name__}). Download it again."
        ) from error

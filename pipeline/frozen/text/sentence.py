"""Sentence encoders: a transformers model, with the pooling that its sentence-transformers files specify."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..loading import load_pretrained_model, suppress_model_output
from .batching import embed_in_batches
from .encoder import EncodedCaptions

_SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
"""Other sentence-transformers modules have weights that the fingerprint does not cover."""


class SentenceEncoder:
    """The `EmbedFunction` of the model in `directory`, in float32."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        modules = _read_optional_json(directory / "modules.json", [])
        module_paths = {module["type"].rpartition(".")[2]: directory / module["path"] for module in modules}
        if unsupported := module_paths.keys() - _SUPPORTED_MODULES:
            raise ValueError(f"its {min(unsupported)} module is not supported")
        self._pool_tokens = _load_pooling(module_paths["Pooling"]) if "Pooling" in module_paths else _average_tokens
        self._normalize = "Normalize" in module_paths
        self._model, self._device = (
            load_pretrained_model(transformers.AutoModel, directory, torch.float32, device),
            device,
        )
        with suppress_model_output():
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        settings = _read_optional_json(directory / "sentence_bert_config.json", {})
        model_limit = min(tokenizer.model_max_length, getattr(self._model.config, "max_position_embeddings", 512))
        self._lowercase, self._tokenizer = settings.get("do_lower_case", False), tokenizer.backend_tokenizer
        self._tokenizer.enable_truncation(int(settings.get("max_seq_length") or model_limit))
        self._tokenizer.no_padding()

    @torch.inference_mode()
    def __call__(self, captions: list[str]) -> EncodedCaptions:
        texts = [(caption.lower() if self._lowercase else caption).strip() for caption in captions]
        encodings = self._tokenizer.encode_batch(texts)
        embeddings = embed_in_batches([encoding.ids for encoding in encodings], self._embed_batch, self._device)
        return EncodedCaptions(embeddings, np.array([bool(encoding.overflowing) for encoding in encodings]))

    def _embed_batch(self, token_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self._model(input_ids=token_ids, attention_mask=attention_mask).last_hidden_state
        pooled = self._pool_tokens(tokens, attention_mask)
        return torch.nn.functional.normalize(pooled) if self._normalize else pooled


def _load_pooling(directory: Path) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the function from (B, T, D) token embeddings and a (B, T) mask to the sentence embeddings."""
    config = json.loads((directory / "config.json").read_bytes())
    enabled_flags = [name for name, value in config.items() if name.startswith("pooling_mode_") and value]
    if config.get("pooling_mode", enabled_flags) in ("mean", ["pooling_mode_mean_tokens"]):
        return _average_tokens  # the starter's encoder: avoids importing sentence-transformers and scikit-learn
    from sentence_transformers.sentence_transformer.modules import Pooling

    pooling = Pooling.load(str(directory))
    return lambda tokens, mask: pooling({"token_embeddings": tokens, "attention_mask": mask})["sentence_embedding"]


def _average_tokens(tokens: Tensor, attention_mask: Tensor) -> Tensor:
    weights = attention_mask[..., None]
    return (tokens * weights).sum(1) / weights.sum(1)


def _read_optional_json(path: Path, default: Any) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else default

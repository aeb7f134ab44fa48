"""open_clip text towers."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from open_clip.transformer import QuickGELU, TextTransformer
from safetensors import safe_open

from ..loading import suppress_model_output
from .batching import embed_in_batches
from .encoder import EmbedFunction, EncodedCaptions

_STANDARD_SETTINGS = {"context_length", "vocab_size", "width", "heads", "layers"}
"""A `text_cfg` with no other keys describes the original CLIP architecture."""
_PADDED_BATCH_SIZE = 64


def load_clip_tower(weights_path: Path, config: dict[str, Any], device: torch.device, precision: str) -> EmbedFunction:
    """Load the text tower of the open_clip checkpoint `weights_path`, whose `model_cfg` is `config`."""
    with torch.random.fork_rng(devices=[]):  # open_clip initialises weights randomly before they are replaced
        if config["text_cfg"].keys() <= _STANDARD_SETTINGS and "multimodal_cfg" not in config:
            return CausalTower(weights_path, config, device, getattr(torch, precision))
        return PaddedTower(weights_path.parent, config, device)


class CausalTower:
    """The original CLIP architecture, with matrix products in `dtype`.

    Attention is causal and the embedding is read at the end token, so removing the padding does not change it.
    """

    def __init__(self, weights_path: Path, config: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        activation = QuickGELU if config.get("quick_gelu") else torch.nn.GELU
        model = TextTransformer(**config["text_cfg"], output_dim=config["embed_dim"], act_layer=activation)
        with safe_open(weights_path, "pt") as file:
            keys = [key for key in file.keys() if not key.startswith(("visual.", "logit_"))]  # noqa: SIM118
            weights = {key.removeprefix("text."): file.get_tensor(key) for key in keys}
        missing_keys, unexpected_keys = model.load_state_dict(weights, strict=False)
        if mismatched := missing_keys + [key for key in unexpected_keys if key.startswith("transformer.")]:
            raise ValueError(f"{len(mismatched)} weights do not match text_cfg, such as {mismatched[0]}")
        self._model, self._device, self._dtype = model.to(device).eval(), device, dtype
        self._tokenizer = open_clip.SimpleTokenizer()

    @torch.no_grad()
    def __call__(self, captions: list[str]) -> EncodedCaptions:
        start_token, end_token = self._tokenizer.sot_token_id, self._tokenizer.eot_token_id
        max_length = self._model.context_length - 2
        caption_tokens = [self._tokenizer.encode(caption) for caption in captions]
        sequences = [[start_token, *tokens[:max_length], end_token] for tokens in caption_tokens]
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            embeddings = embed_in_batches(sequences, lambda token_ids, _: self._model(token_ids), self._device)
        return EncodedCaptions(embeddings, np.array([len(tokens) > max_length for tokens in caption_tokens]))


class PaddedTower:
    """Any other architecture (SigLIP, CoCa, a transformers model), run by `encode_text` in float32 with its padding."""

    def __init__(self, directory: Path, config: dict[str, Any], device: torch.device) -> None:
        with tempfile.TemporaryDirectory() as staging_directory, suppress_model_output():
            # open_clip reads the configuration from the weights' directory, where that of ARCH/TAG is not stored.
            Path(staging_directory, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
            for path in directory.iterdir():
                if not (link := Path(staging_directory, path.name)).exists():
                    link.symlink_to(path)
            self._model = open_clip.create_model(f"local-dir:{staging_directory}", require_pretrained=True).eval()
            self._tokenizer = open_clip.get_tokenizer(f"local-dir:{staging_directory}")
        self._model.visual = None
        self._model.to(device)
        self._device = device

    @torch.inference_mode()
    def __call__(self, captions: list[str]) -> EncodedCaptions:
        batches = self._tokenizer(captions).split(_PADDED_BATCH_SIZE)
        embeddings = [self._model.encode_text(batch.to(self._device), normalize=False).cpu() for batch in batches]
        with suppress_model_output():
            lengths = [len(self._tokenizer.encode(caption, add_special_tokens=True)) for caption in captions]
        return EncodedCaptions(torch.cat(embeddings).numpy(), np.array(lengths) > self._tokenizer.context_length)

"""Assign each caption of an image to a model and a prompt. Importing this module does not import torch."""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...utils.hashing import hash_bytes, hash_json
from ...utils.model_id import ModelId
from .. import hub
from ..loading import wrap_load_errors
from .sampling import DECODING_SETTINGS, CaptionRequest, Prompt

if TYPE_CHECKING:
    from .generation import ImageTextModel


class CaptionerPreset(NamedTuple):
    models: str
    """Hub ids joined by commas."""
    caption_count: int


DEFAULT_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPTS = (
    Prompt("Name the place and the main objects in it, in one sentence.", "The image shows a"),
    Prompt("Describe the image briefly.", "In this image"),
    Prompt("Describe this scene in one sentence.", "This is a"),
    Prompt("Give a short caption that names the place and its main objects.", "A"),
    Prompt("What is in the foreground and in the background?", "In the foreground"),
)
"""Caption n uses prompt n modulo 5. The first is the test prompt."""
PRESETS = {"paper": CaptionerPreset("llava-hf/llava-v1.6-mistral-7b-hf,llava-hf/llava-v1.6-vicuna-7b-hf", 15)}
MODEL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.safetensors")

_EXPECTED_MODEL = "a transformers image-text model that fits in memory"


def hash_image(image: np.ndarray) -> str:
    """Return a hash of the shape and pixels. It seeds sampling, so captions do not depend on file names or order."""
    return hash_bytes(str(image.shape).encode() + image.tobytes())


def get_default_caption_count(source: str) -> int:
    """Return the number of captions per training image: the preset's, or one for each prompt and model."""
    return PRESETS[source].caption_count if source in PRESETS else len(PROMPTS) * len(_list_models(source))


def identify_captioner(source: str = DEFAULT_CAPTIONER) -> ModelId:
    """Return the identity of `source` without downloading it: by name for a hub model, by content for a directory."""
    models = _list_models(source)
    identities = [
        hub.hash_files(sorted(path for pattern in MODEL_FILES for path in Path(model).glob(pattern)))
        if Path(model).is_dir()
        else model
        for model in models
    ]
    fingerprint = hash_json([identities, [astuple(prompt) for prompt in PROMPTS], DECODING_SETTINGS])
    return ModelId(source if source in PRESETS else ",".join(models), fingerprint)


def _list_models(source: str) -> list[str]:
    """Expand `source` to hub ids and absolute directory paths."""
    if Path(source).expanduser().is_dir():
        names = [source]
    else:
        names = (PRESETS[source].models if source in PRESETS else source).split(",")
    return [str(path.resolve()) if name and (path := Path(name).expanduser()).is_dir() else name for name in names]


class Captioner:
    """Generates one-sentence captions, loading each model on first use and holding one at a time.

    With several models, each generates one caption per prompt, and the last generates all remaining captions.
    """

    def __init__(self, source: str, device: str | None) -> None:
        self.id = identify_captioner(source)
        self._model_names = _list_models(source)
        self._device = device
        self._loaded_name = ""
        self._loaded_model: ImageTextModel | None = None

    def describe_image(self, image: np.ndarray) -> str:
        """Return the test caption of a uint8 (H, W, 3) image: the first prompt, decoded greedily."""
        return self.generate_captions([image], [range(1)])[0][0]

    def partition_indices(self, caption_count: int) -> list[range]:
        """Split `range(caption_count)` into the caption indices that each model generates."""
        starts = list(range(0, caption_count, len(PROMPTS)))[: len(self._model_names)]
        return [range(start, stop) for start, stop in zip(starts, [*starts[1:], caption_count], strict=True)]

    def generate_captions(self, images: Sequence[np.ndarray], caption_indices: Sequence[range]) -> list[list[str]]:
        """Return the captions with the given indices for each image.

        Args:
            images: uint8 (H, W, 3) arrays of any sizes.
            caption_indices: One range per image. All must lie within one range of `partition_indices`. Index 0 is the
                test caption; the others are sampled with a seed derived from the pixels and the index.
        """
        model = self.load_model(caption_indices[0].start)
        seeds = [int(hash_image(image), 16) for image in images]
        requests = [
            [CaptionRequest(PROMPTS[n % len(PROMPTS)], np.random.default_rng([seed, n]) if n else None) for n in row]
            for seed, row in zip(seeds, caption_indices, strict=True)
        ]
        captions = []
        with wrap_load_errors(self.id.source, _EXPECTED_MODEL):
            for start in range(0, len(images), model.batch_size):
                batch = slice(start, start + model.batch_size)
                captions += model.generate_captions(images[batch], requests[batch])
        return captions

    def load_model(self, caption_index: int = 0) -> "ImageTextModel":
        """Return the model that generates caption `caption_index`, loading it if necessary."""
        name = self._model_names[min(caption_index // len(PROMPTS), len(self._model_names) - 1)]
        if self._loaded_model is None or self._loaded_name != name:
            self._loaded_model = None  # frees its memory before the next model is read
            from ...utils.device import select_device, select_precision

            device = select_device(self._device)
            directory = hub.fetch_model_files(name, MODEL_FILES)
            from .generation import ImageTextModel

            with wrap_load_errors(self.id.source, _EXPECTED_MODEL):
                self._loaded_model = ImageTextModel(directory, device, select_precision("auto", device))
            self._loaded_name = name
        return self._loaded_model


def load_captioner(source: str = DEFAULT_CAPTIONER, device: str | None = None) -> Captioner:
    """Load a transformers image-text model (hub id or directory), several joined by commas, or a name in `PRESETS`."""
    captioner = Captioner(source, device)
    captioner.load_model()
    return captioner

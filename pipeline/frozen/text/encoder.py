"""The interface shared by all text encoders. Importing this module does not import torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...utils.model_id import ModelId

PROBE = "A kitchen with a wooden table, and a long street seen through its window."
"""The reference caption. Caches and heads store its embedding to detect a change in an encoder's output."""
TOLERANCE = 0.03
"""The maximum error that reduced precision may cause, relative to the L2 norm of an embedding."""


class EncodedCaptions(NamedTuple):
    embeddings: np.ndarray
    """float32 (N, D). CLIP embeddings are not normalised."""
    cut: np.ndarray
    """bool (N,): whether each caption was truncated to the encoder's context length."""


EmbedFunction = Callable[[list[str]], EncodedCaptions]
"""What each encoder family implements. The list is not empty and has no duplicates."""


class TextEncoder:
    """A loaded text encoder, with its identity in `id` and its embedding dimension in `width`."""

    def __init__(self, model_id: ModelId, embed_captions: EmbedFunction) -> None:
        self.id = model_id
        self._embed_captions = embed_captions
        self._probe = embed_captions([PROBE]).embeddings[0]
        self.width = len(self._probe)

    def encode(self, captions: Sequence[str]) -> EncodedCaptions:
        """Embed `captions`, computing duplicates once. Permuting them permutes the result, bit for bit."""
        if not len(captions):
            return EncodedCaptions(np.empty((0, self.width), np.float32), np.empty(0, bool))
        row_by_caption = {caption: row for row, caption in enumerate(sorted(set(captions)))}
        embeddings, is_truncated = self._embed_captions(list(row_by_caption))
        rows = [row_by_caption[caption] for caption in captions]
        return EncodedCaptions(embeddings[rows], is_truncated[rows])

    def embed_probe(self) -> np.ndarray:
        """Return the embedding of `PROBE`, float32 (D,)."""
        return self._probe.copy()

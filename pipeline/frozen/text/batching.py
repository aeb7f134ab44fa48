"""Batch token sequences by length, so that little time is spent on padding."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}
"""By device type, including padding."""


def embed_in_batches(
    sequences: Sequence[Sequence[int]], embed_batch: Callable[[Tensor, Tensor], Tensor], device: torch.device
) -> np.ndarray:
    """Return the float32 (N, D) embeddings of N token sequences, in their order.

    Args:
        sequences: Token ids without padding.
        embed_batch: Maps (B, T) token ids, padded on the right with 0, and their (B, T) attention mask to (B, D).
        device: The device of the tensors that `embed_batch` receives.
    """
    order = np.argsort([-len(sequence) for sequence in sequences], kind="stable")
    embeddings, start = [], 0
    while start < len(order):
        stop = start + max(1, TOKENS_PER_BATCH[device.type] // len(sequences[order[start]]))
        rows = [torch.tensor(sequences[index]) for index in order[start:stop]]
        token_ids = pad_sequence(rows, batch_first=True)
        attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        embeddings.append(embed_batch(token_ids.to(device), attention_mask.to(device)).float())
        start = stop
    return torch.cat(embeddings).cpu().numpy()[np.argsort(order)]

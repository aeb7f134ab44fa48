"""Decode several captions of each image in one sequence, so that the image's tokens are computed and stored once.

Each token has a segment id: the shared prefix, or the index of one caption. A token attends to the prefix and to
earlier tokens of its segment, with the position id that it would have if its caption were decoded separately.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from .sampling import CaptionDecodingState

_PREFIX, _PADDING = -1, -2


@dataclass(frozen=True)
class SharedPrefixInputs:
    """The prompts of one image, with their decoding states."""

    embeddings: torch.Tensor
    """(T, D): the shared prefix, then each prompt's suffix."""
    prefix_length: int
    suffix_lengths: list[int]
    states: list[CaptionDecodingState]


def decode_with_shared_prefix(
    decoder: Any,
    images: Sequence[SharedPrefixInputs],
    append_tokens: Callable[[list[CaptionDecodingState], torch.Tensor], None],
) -> None:
    """Decode until every state is complete. `append_tokens` receives N states and their (N, D) last hidden states."""
    device = decoder.device

    def pad_rows(rows: Sequence[Sequence[int]], fill: int = 0) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=fill).to(device)

    x = pad_sequence([image.embeddings for image in images], batch_first=True)
    segment_ids = pad_rows(
        [
            [_PREFIX] * image.prefix_length + [k for k, n in enumerate(image.suffix_lengths) for _ in range(n)]
            for image in images
        ],
        _PADDING,
    )
    positions = pad_rows(
        [
            [*range(image.prefix_length), *(image.prefix_length + i for n in image.suffix_lengths for i in range(n))]
            for image in images
        ]
    )
    output_positions = [
        [image.prefix_length + sum(image.suffix_lengths[: k + 1]) - 1 for k in range(len(image.suffix_lengths))]
        for image in images
    ]
    active = [list(enumerate(image.states)) for image in images]
    cache, cached_segment_ids = DynamicCache(), segment_ids[:, :0]
    while True:
        cached_segment_ids = torch.cat([cached_segment_ids, segment_ids], dim=1)
        mask = _build_attention_mask(segment_ids, cached_segment_ids, x.dtype)
        # The cache is positional, because its keyword is `past_key_values` or `cache` by transformers version.
        hidden = decoder(None, mask, positions, cache, inputs_embeds=x, use_cache=True).last_hidden_state
        states = [state for row in active for _, state in row]
        append_tokens(states, torch.cat([hidden[r, row] for r, row in enumerate(output_positions)]))

        active = [[(k, state) for k, state in row if state.caption is None] for row in active]
        active_rows = [r for r, row in enumerate(active) if row]
        if not active_rows:
            return
        if len(active_rows) < len(active):
            cache.batch_select_indices(torch.tensor(active_rows, device=device))
            images, active = [images[r] for r in active_rows], [active[r] for r in active_rows]
            cached_segment_ids = cached_segment_ids[active_rows]
        x = decoder.get_input_embeddings()(pad_rows([[state.tokens[-1] for _, state in row] for row in active]))
        segment_ids = pad_rows([[k for k, _ in row] for row in active], _PADDING)
        positions = pad_rows(
            [
                [image.prefix_length + image.suffix_lengths[k] + len(state.tokens) - 1 for k, state in row]
                for image, row in zip(images, active, strict=True)
            ]
        )
        output_positions = [list(range(len(row))) for row in active]


def _build_attention_mask(
    segment_ids: torch.Tensor, cached_segment_ids: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return the additive (B, 1, Q, T) mask of the last Q of T tokens, from their (B, Q) and (B, T) segment ids."""
    is_visible = (cached_segment_ids[:, None] == _PREFIX) | (cached_segment_ids[:, None] == segment_ids[:, :, None])
    return torch.where(is_visible.tril(cached_segment_ids.shape[1] - segment_ids.shape[1]), 0.0, -torch.inf).to(dtype)[
        :, None
    ]

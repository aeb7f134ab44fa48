"""The counts that `extract` reports for each split."""

import logging
from dataclasses import dataclass

import numpy as np

from ..store import CachedSplit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitSummary:
    name: str
    frames: int
    excluded: int
    """Listed frames that have no ground truth file."""
    empty: int
    """Frames with no valid pixel. They are cached, and count in no loss and no metric."""
    captions: int
    cut: int
    """Captions that exceed the text encoder's context length."""
    views: int


def summarize_split(split: CachedSplit, excluded_count: int) -> SplitSummary:
    empty_count = caption_count = truncated_count = 0
    for part in split.iterate_parts():
        empty_count += int(np.sum(part.valid_pixels == 0))
        caption_count += len(part.get_caption_rows()[0])
        truncated_count += part.count_truncated_captions()
    entry = split.entry
    if empty_count:
        message = "%d of the %d frames of %s/%s have no valid depth."
        log.warning(message, empty_count, len(split), entry.dataset, entry.split)
    return SplitSummary(
        name=entry.split,
        frames=len(split),
        excluded=excluded_count,
        empty=empty_count,
        captions=caption_count,
        cut=truncated_count,
        views=len(split) * split.views_per_frame,
    )

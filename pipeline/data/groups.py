"""Hold-out selection by scene or recording, which keeps near-duplicate frames in one split."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np


def hold_out_groups(groups: Sequence[str], fraction: float) -> np.ndarray:
    """Return a bool (N,) mask that selects about `fraction` of the frames, given the group of each frame.

    `fraction` of the groups are selected in the order of their name hashes, so the result is independent of frame order
    and rarely changes when frames are added. The selection contains between `fraction` / 2 and half of the frames.
    With fewer than three groups, the last frames are selected.
    """
    sizes, total = Counter(groups), len(groups)
    if len(sizes) < 3:
        return np.arange(total) >= max(1, total - max(1, round(fraction * total)))
    selected: set[str] = set()
    selected_frame_count = 0
    for group in sorted(sizes, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest()):
        if selected_frame_count + sizes[group] <= max(0.5, fraction) * total:
            selected.add(group)
            selected_frame_count += sizes[group]
            if len(selected) >= round(fraction * len(sizes)) and selected_frame_count >= fraction * total / 2:
                break
    return np.array([group in selected for group in groups])

"""The per-image feature vectors that the heads read. After changing one, increase `fingerprint.REVISION`."""

import torch
from torch import Tensor

from .network import Activations, apply_in_float32


def pool_features(activations: Activations) -> dict[str, Tensor]:
    """Return the named features of one forward pass, each float32 (B, D)."""
    return {
        "pyramid": torch.cat([pool_average(x) for x in activations.pyramid], 1),  # Eq. 6
        "fusion": torch.cat([pool_average(x) for x in activations.fusion], 1),
        "hidden": torch.cat([pool_average(x) for x in activations.hidden], 1),
        "level": activations.y.mean(2).mean(1, keepdim=True),
    }


def pool_average(x: Tensor) -> Tensor:
    """Apply global average pooling in float32: (B, C, h, w) -> (B, C)."""
    if x.is_cuda:  # converts inside the reduction kernel
        return x.mean((2, 3), dtype=torch.float32)
    return apply_in_float32(lambda rows: rows.mean(2), x).mean(1)

"""The starter backbone: DINOv2 Small under one of the decoders that ship in the package."""

from pathlib import Path

STARTER = "starter"
STARTER_ENCODER = "facebook/dinov2-small"
STARTER_DIRECTORY = Path(__file__).parents[2] / "starter"
STARTER_CONFIG = {
    "model_type": "depth_anything",
    "backbone_config": {"num_attention_heads": 6, "out_indices": [3, 6, 9, 12]},
}
STARTER_SIZE = 266

STARTER_DECODERS: dict[str, str | None] = {
    "decoder.safetensors": "55e9c53cd523ece122bed93eeb9bc9c1",
    "decoder-2.safetensors": None,
}
"""Decoder file name -> hash of all the backbone's weights, oldest first. Entry N is `starter-N`, and the last is also
`starter`. The hash identifies a superseded decoder without loading it, so the last entry may have None."""


def list_starter_decoders() -> dict[str, Path]:
    """Return the decoder file of each built-in source name: `starter-1`, `starter-2`, ... and `starter`."""
    paths = [STARTER_DIRECTORY / file_name for file_name in STARTER_DECODERS]
    return {f"{STARTER}-{version}": path for version, path in enumerate(paths, 1)} | {STARTER: paths[-1]}


def get_starter_options(source: str) -> dict[str, bool]:
    """Return what the built-in `source` adds to `STARTER_CONFIG`, and so to the options in its fingerprint."""
    return {} if source == f"{STARTER}-1" else {"sharpens_edges": True}


def list_superseded_hashes() -> dict[str, str | None]:
    """Return the weight hash of each `starter-N` that `starter` no longer refers to."""
    weight_hashes = list(STARTER_DECODERS.values())[:-1]
    return {f"{STARTER}-{version}": weight_hash for version, weight_hash in enumerate(weight_hashes, 1)}

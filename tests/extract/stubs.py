"""Fast, deterministic replacements for the frozen models, which need no model library."""

import zlib
from types import SimpleNamespace

import numpy as np
import torch

from depthcal.frozen.backbones import registry as backbones
from depthcal.frozen.text import registry as text
from depthcal.utils.hashing import hash_json
from depthcal.utils.model_id import ModelId


def identify_backbone(source, size=None, keep_border=False):
    settings = {"size": list(size) if isinstance(size, tuple) else size or 42, "keep_border": keep_border}
    return ModelId(source, hash_json([source, settings]), settings)


class StubBackbone:
    """Y is the red channel divided by 64. The test images store inverse depth in that channel."""

    def __init__(self, model_id, precision="auto", device=None):
        self.id, self.precision = model_id, "float32" if precision == "auto" else precision

    def run(self, images, dtype=torch.float32):
        pixels = np.stack(images).astype(np.float32)
        y = pixels[..., 0] / 64 * np.float32(1 if self.precision == "float32" else 1.002)
        features = {"pyramid": pixels[:, :, :3].mean(1).reshape(len(y), -1), "level": y.mean((1, 2))[:, None]}
        features |= {"fusion": pixels.mean((1, 2)), "hidden": pixels.std((1, 2)), "trim": np.ones_like(y[:, 0, :1])}
        features = {name: torch.from_numpy(values) for name, values in features.items()}
        return SimpleNamespace(y=torch.from_numpy(y).to(dtype), features=features)


class StubTextEncoder:
    """Each caption has a random embedding. Captions of more than 100 characters count as truncated."""

    def __init__(self, source, precision="auto", device=None):
        self.id = ModelId(source, hash_json(source))

    def encode(self, captions):
        generators = (np.random.default_rng(zlib.crc32(caption.encode())) for caption in captions)
        embeddings = np.array([generator.standard_normal(8) for generator in generators], np.float32)
        return embeddings, np.array([len(caption) > 100 for caption in captions])

    def embed_probe(self):
        return np.ones(8, np.float32)


def install_stubs(set_attribute=setattr):
    set_attribute(backbones, "identify_backbone", identify_backbone)
    set_attribute(backbones, "load_backbone_by_id", StubBackbone)
    set_attribute(text, "identify_text_encoder", lambda source: StubTextEncoder(source).id)
    set_attribute(text, "load_text_encoder", StubTextEncoder)

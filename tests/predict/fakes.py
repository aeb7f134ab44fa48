"""A predictor whose Y is the red channel, so that the expected depth is known."""

from types import SimpleNamespace

import numpy as np
import torch

from depthcal.predict import Intrinsics, ModelConfig, Prediction, Predictor
from depthcal.utils.model_id import ModelId

SPREAD = (0.1, 0.02, 0.05)


def create_prediction(y, alpha=1.0, beta=0.0, image=None, focal=500.0, trusted_range=(0.1, 250.0)):
    height, width = y.shape
    return Prediction(
        image=np.zeros((height, width, 3), np.uint8) if image is None else image,
        relative=y.astype(np.float32),
        alpha=alpha,
        beta=beta,
        spread=SPREAD,
        trusted_range=trusted_range,
        novelty=0.5,
        camera=Intrinsics(focal, focal, (width - 1) / 2, (height - 1) / 2, "given"),
        caption="A room.",
    )


def create_prediction_from_depth(depth, **options):
    return create_prediction(1 / depth, **options)


def generate_image(height=48, width=64, seed=0):
    """Coloured blocks, with no symmetry."""
    blocks = np.random.default_rng(seed).integers(30, 256, (6, 8, 3), dtype=np.uint8)
    return blocks[np.arange(height) * 6 // height][:, np.arange(width) * 8 // width].copy()


def compute_expected_depth(image):
    """What `create_predictor` predicts."""
    return 1 / (0.5 * image[..., 0] / 255 + 0.1)


def create_predictor(novelty=0.5, assumed_focal=1.25, needs_caption=True, uses_focal=True):
    """Y is red / 255, alpha is 0.5 and beta 0.1. `calls` records what the models were given."""
    calls = SimpleNamespace(focals=[], described=0, batch_sizes=[], texts=[], features=[])

    def run(images):
        calls.batch_sizes.append(len(images))
        return SimpleNamespace(y=torch.tensor(np.stack(images)[..., 0]) / 255, features={})

    class Model(torch.nn.Module):
        def forward(self, features, text, focal, backbone):
            calls.focals.append(float(focal))
            calls.texts.append(text)
            calls.features.append(features)
            values = {"alpha": 0.5, "beta": 0.1, "spread": SPREAD, "novelty": novelty, "assumed_focal": assumed_focal}
            return SimpleNamespace(**{name: torch.tensor([value]) for name, value in values.items()})

    def encode(captions):
        return SimpleNamespace(embeddings=np.zeros((1, 4), np.float32), cut=[len(captions[0]) > 100])

    def describe_image(image):
        calls.described += 1
        return f"Scene {calls.described}."

    backbone = SimpleNamespace(id=ModelId("red", "0"), precision="float32", run=run)
    heads = SimpleNamespace(
        name="fake_predictor",
        model=Model(),
        text=ModelId("blank", "0"),
        depth_range=(0.1, 150),
        needs_caption=needs_caption,
        uses_focal=uses_focal,
        extra_feature_names=[],
        get_backbone=lambda dataset: backbone.id,
        get_backbone_index=lambda backbone_id: 0,
    )
    predictor = Predictor(heads, backbone, ModelConfig())
    predictor.text_encoder = SimpleNamespace(id=heads.text, encode=encode)
    predictor.captioner = SimpleNamespace(id=ModelId("counter", "0"), describe_image=describe_image)
    predictor.calls = calls
    return predictor

"""Train a custom head with a custom loss on cached features, and evaluate it like the built-in heads.

python examples/custom_head.py --cache DIR --dataset NAME [--out DIR]
"""

import argparse

import torch
from torch import nn

import depthcal
from depthcal.calibration.losses import compute_depth_loss
from depthcal.calibration.mlp import Standardizer
from depthcal.calibration.transforms import apply_log_scale_slope, invert_log_scale_slope
from depthcal.heads import Heads
from depthcal.train import create_heads, load_dataset, train_module


class MlpHead(nn.Module):
    """Predicts (alpha, beta) from the backbone's pooled `hidden` feature."""

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(feature_width)
        self.mlp = nn.Sequential(nn.Dropout(0.3), nn.Linear(feature_width, 128), nn.GELU(), nn.Linear(128, 2))
        self.centre = nn.Buffer(torch.zeros(2))

    def forward(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        theta = self.centre + 0.1 * self.mlp(self.standardizer(batch["features"]["hidden"]))
        alpha, beta = apply_log_scale_slope(theta).unbind(1)
        return alpha / batch["features"]["level"][:, 0], beta  # `level` is the mean of Y


def compute_loss(head: MlpHead, batch: dict) -> dict[str, torch.Tensor]:
    """The fused relative depth loss, plus a penalty on a negative shift."""
    alpha, beta = head(batch)
    depth_loss, shift_loss = compute_depth_loss(alpha, beta, batch, "relative"), (-beta).relu()
    return {"loss": depth_loss + 0.1 * shift_loss, "depth_loss": depth_loss, "shift_loss": shift_loss}


def main(cache: str, dataset: str, out: str | None, epochs: int) -> None:
    torch.manual_seed(0)
    training, _ = load_dataset(dataset, "train", cache, features=["hidden", "level"]).split_validation()
    features = training.get_features("hidden")
    head = MlpHead(features.shape[1])
    head.standardizer.fit_statistics(features)
    oracle = torch.cat([batch["oracle"] for batch in training.create_loader(shuffle=False)])
    oracle[:, :1] *= training.get_features("level")
    head.centre.copy_(invert_log_scale_slope(oracle).median(0).values)  # start at the median calibration

    loader = training.create_loader(batch_size=32)
    optimizer = torch.optim.AdamW(head.parameters(), lr=2e-3, weight_decay=1.0, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    history = train_module(head, loader, compute_loss, optimizer, epochs, scheduler)
    print("Last epoch:", ", ".join(f"{name} {value:.4g}" for name, value in history[-1].items()))

    heads = create_heads(head, training, history)  # fits the intervals on the validation frames
    if out:
        heads.save(out)
        heads = Heads.load(out, head=MlpHead(features.shape[1]))
    (result,) = depthcal.evaluate_heads(depthcal.EvaluateConfig(cache, heads, dataset))
    print(result.format_table())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", default="cache")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--out", help="save the heads in this directory")
    parser.add_argument("--epochs", type=int, default=40)
    main(**vars(parser.parse_args()))

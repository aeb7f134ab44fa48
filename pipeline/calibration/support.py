"""The distance from an image to the nearest training image, which sets the width of its prediction interval."""

import torch
from torch import Tensor, nn

from .mlp import compute_inverse_std

MAX_RANK = 128
PROTOTYPE_COUNT = 1024
OVERSAMPLING, POWER_ITERATIONS = 16, 2
"""Of the randomized principal component analysis (Halko, Martinsson and Tropp, 2011)."""


class FeatureSupport(nn.Module):
    """A sample of the training embeddings, stored as coordinates in their leading principal components.

    Embeddings are standardized, and scaled so that their mean squared norm on the training data is 1.
    """

    def __init__(self, embedding_width: int, prototype_count: int) -> None:
        super().__init__()
        rank = min(MAX_RANK, embedding_width)
        self.mean, self.gain = nn.Buffer(torch.zeros(embedding_width)), nn.Buffer(torch.ones(embedding_width))
        self.components = nn.Buffer(torch.zeros(embedding_width, rank))
        """Orthonormal columns, followed by zeros if there were fewer training images than columns."""
        self.prototypes = nn.Buffer(torch.zeros(prototype_count, rank))

    def standardize_embedding(self, embedding: Tensor) -> Tensor:
        return (embedding - self.mean) * self.gain

    def forward(self, embedding: Tensor) -> Tensor:
        """Return the (B,) Euclidean distance from each row of `embedding` (B, D) to its nearest prototype."""
        x = self.standardize_embedding(embedding)
        offsets = self.prototypes.square().sum(1) - 2 * (x @ self.components) @ self.prototypes.T
        return (x.square().sum(1) + offsets.amin(1)).clamp(min=1e-6).sqrt()

    def fit_embeddings(self, embedding: Tensor) -> None:
        """Fit to `embedding` (N, D). The prototypes are the first rows, repeated if there are too few."""
        self.mean.copy_(embedding.mean(0))
        self.gain.copy_(compute_inverse_std(embedding) / embedding.shape[1] ** 0.5)
        x, rank = self.standardize_embedding(embedding), self.components.shape[1]
        generator = torch.Generator().manual_seed(0)
        sample = torch.randn(x.shape[1], min(rank + OVERSAMPLING, *x.shape), generator=generator).to(x.device)
        for _ in range(POWER_ITERATIONS):
            sample = torch.linalg.qr(x.T @ (x @ sample)).Q
        components = (sample @ torch.linalg.svd(x @ sample, full_matrices=False).Vh.T)[:, :rank]
        self.components.zero_()[:, : components.shape[1]] = components
        rows = torch.arange(len(self.prototypes), device=x.device) % len(x)
        self.prototypes.copy_(x[rows] @ self.components)

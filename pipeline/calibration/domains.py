"""Statistics of the training data, saved with the heads: feature distribution, camera and interval coefficients."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..constants import EPSILON
from .camera import FocalEstimator, compute_canonical_factor
from .recipes import Recipe
from .scale_estimator import ScaleEstimator, compute_blend_factor
from .support import FeatureSupport
from .uncertainty import MAX_HALF_WIDTH, compute_distance_weight, compute_unknown_focal_factor, compute_width_factor

NOVELTY_FEATURE = "hidden"
"""The feature by which an image is compared with a training set. Called `embedding` below."""
FOCAL_TOLERANCE = 1e-4
"""Focal lengths within this relative difference belong to the same camera."""


class Domains(nn.Module):
    """One row for each of K training sets. Focal lengths are in short sides of the frame, and NaN if unknown.

    A buffer that stored heads lack keeps the value that it is given here.
    """

    def __init__(self, domain_count: int, embedding_width: int, prototype_count: int = 0) -> None:
        super().__init__()
        self.backbone = nn.Buffer(torch.zeros(domain_count, dtype=torch.int64))
        """The index of the first training set with the same backbone."""
        self.y_scale = nn.Buffer(torch.ones(domain_count))
        """The median, over that backbone's training images, of the mean Y."""
        self.mean = nn.Buffer(torch.zeros(domain_count, embedding_width))
        self.inverse_std = nn.Buffer(torch.ones(domain_count, embedding_width))
        self.distance_threshold = nn.Buffer(torch.ones(domain_count))
        """The result of `compute_distances` above which an image is out of distribution."""
        self.focal = nn.Buffer(torch.full((domain_count,), torch.nan))
        self.trim = nn.Buffer(torch.ones(domain_count))
        """The median of the `trim` feature."""
        self.spread = nn.Buffer(torch.zeros(domain_count, 3))
        """The 90% interval's coefficients for `compute_half_width`, with depth in units of the depth at the mean Y."""
        self.focal_estimator = FocalEstimator(embedding_width)
        self.scale_estimator = ScaleEstimator(embedding_width)
        self.unknown_focal_factor = nn.Buffer(torch.ones(()))
        """See `uncertainty.compute_unknown_focal_factor`."""
        self.support = FeatureSupport(embedding_width, prototype_count) if prototype_count else None
        """None in heads of format 1, whose intervals have the same width at any distance."""
        self.distance_range = nn.Buffer(torch.ones(2))
        """See `uncertainty.compute_width_factor`."""

    def append_domains(self, other: "Domains", backbone_indices: Tensor) -> None:
        """Add the rows of `other`, whose backbones are those of the existing rows `backbone_indices`."""
        for name in "mean", "inverse_std", "distance_threshold", "focal", "trim":
            setattr(self, name, torch.cat([self.get_buffer(name), other.get_buffer(name)]))
        for name in "backbone", "y_scale", "spread":
            setattr(self, name, torch.cat([self.get_buffer(name), self.get_buffer(name)[backbone_indices]]))

    def get_pooled_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the embedding's (D,) mean and inverse standard deviation, with equal weights for the training sets."""
        variance = self.inverse_std.square().reciprocal().mean(0) + self.mean.var(0, correction=0)
        return self.mean.mean(0), variance.rsqrt()

    def compute_support_distance(self, embedding: Tensor) -> Tensor:
        """Return (B,): the distance from `embedding` (B, D) to that of the nearest training image."""
        return torch.ones_like(embedding[:, 0]) if self.support is None else self.support(embedding)

    def compute_spread(self, embedding: Tensor, focal: Tensor, domain: Tensor) -> Tensor:
        """Return (B, 3): each image's interval coefficients, in the units of `spread`."""
        distance, spread = self.compute_support_distance(embedding), self.spread[domain]
        distance_weight = compute_distance_weight(distance, self.distance_range)
        focal_factor = compute_unknown_focal_factor(self.unknown_focal_factor, distance_weight)
        factor = compute_width_factor(distance, self.distance_range) * torch.where(focal.isnan(), focal_factor, 1.0)
        return spread * factor.minimum((MAX_HALF_WIDTH / spread.sum(1)).clamp(min=1.0))[:, None]

    def estimate_focal(self, recipe: Recipe, features: Mapping[str, Tensor], domain: Tensor) -> Tensor:
        """Return (B,): the focal length to assume if none is given. NaN if the training data had none."""
        if recipe.has_camera_model:
            return self.focal_estimator(features[NOVELTY_FEATURE].detach(), features)
        return self.focal[domain]

    def get_canonical_focal(self, features: Mapping[str, Tensor], focal: Tensor) -> Tensor:
        """Return (B,): `focal`, or else its estimate, in canonical units; 1 if no training frame had one."""
        estimate = self.focal_estimator(features[NOVELTY_FEATURE].detach(), features)
        canonical_focal = torch.where(focal.isnan(), estimate, focal) * compute_canonical_factor(features)
        return torch.where(estimate.isnan(), 1.0, canonical_focal)

    def blend_scale(self, features: Mapping[str, Tensor], focal: Tensor, parameters: Tensor) -> Tensor:
        """Return the heads' (alpha, beta), `parameters` (B, 2), corrected by `scale_estimator`."""
        embedding, (alpha, beta) = features[NOVELTY_FEATURE].detach(), parameters.unbind(1)
        log_scale = (alpha * features["level"][:, 0] + beta).clamp(min=EPSILON).log()
        disagreement = self.scale_estimator(embedding, self.get_canonical_focal(features, focal)) - log_scale
        distance_weight = compute_distance_weight(self.compute_support_distance(embedding), self.distance_range)
        return parameters * compute_blend_factor(disagreement, distance_weight)[:, None]

    def compute_distances(self, embedding: Tensor) -> Tensor:
        """Return (B, K): the root mean square of the standard scores of `embedding` (B, D) in each training set."""
        return (embedding[:, None] - self.mean).mul_(self.inverse_std).square_().mean(2).sqrt()

    def compute_novelty(self, embedding: Tensor, backbone_index: int) -> Tensor:
        """Return (B,): above 1 if the image is out of distribution for every training set of the backbone."""
        distances = self.compute_distances(embedding) / self.distance_threshold
        return (distances + self._mask_other_backbones(backbone_index)).amin(1)

    def find_nearest(self, embedding: Tensor, focal: Tensor, backbone_index: int) -> Tensor:
        """Return (B,): the index of the nearest training set, among those with the image's camera if there are any.

        The variance is pooled over the sets. Otherwise the outliers of a low-variance set would go to another set.
        """
        variance = self.inverse_std.square().reciprocal().mean(0)
        distances = (embedding[:, None] - self.mean).square_().div_(variance).mean(2)
        same_camera = (self.focal / focal[:, None] - 1).abs() <= FOCAL_TOLERANCE
        distances = torch.where(same_camera, -1 / (1 + distances), distances)
        return (distances + self._mask_other_backbones(backbone_index)).argmin(1)

    def _mask_other_backbones(self, backbone_index: int) -> Tensor:
        return torch.where(self.backbone == backbone_index, 0, torch.inf)

    def compute_units(self, recipe: Recipe, features: Mapping[str, Tensor], focal: Tensor, domain: Tensor) -> Tensor:
        """Return (B, 2): the factors from the heads' (alpha, beta) to those for raw Y and the image's camera."""
        y_scale = features["level"][:, 0].clamp(min=EPSILON) if recipe.per_image else self.y_scale[domain]
        camera_factor = torch.ones_like(y_scale)
        if recipe.has_camera_model:
            camera_factor = self.get_canonical_focal(features, focal) ** -recipe.focal_exponent
        elif recipe.focal:
            # For the same image, depth is proportional to the focal length.
            ratio = self.focal[domain] / focal
            differs = (ratio - 1).abs() > FOCAL_TOLERANCE  # false if either focal length is NaN
            camera_factor = torch.where(differs, ratio * self.trim[domain] / features["trim"][:, 0], camera_factor)
        return torch.stack([camera_factor / y_scale, camera_factor], 1)

"""Trained heads as one module, which maps features, a caption embedding and a focal length to a `Calibration`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..constants import EPSILON
from ..errors import DepthcalError
from .adaptation import Adaptation
from .domains import NOVELTY_FEATURE, Domains
from .heads import CalibrationHeads, HeadOutput
from .recipes import Recipe
from .transforms import TRANSFORMS
from .uncertainty import compute_risk_factor


class Calibration(NamedTuple):
    """The output for B images."""

    alpha: Tensor
    """(B,), like `beta`: metric depth is 1 / (alpha * Y + beta) for the backbone's raw Y."""
    beta: Tensor
    spread: Tensor
    """(B, 3): the 90% interval's coefficients for `kernels.compute_half_width`."""
    novelty: Tensor
    """(B,): above 1 if the image is out of distribution."""
    assumed_focal: Tensor
    """(B,): the focal length used if none is given, in short sides. NaN if the training data had none."""
    theta: Tensor
    """(B, 2), like `mu` and `radius`: the terms of Eq. 3, averaged over the ensemble. NaN for a custom head."""
    mu: Tensor
    radius: Tensor
    units: Tensor
    """(B, 2): (alpha, beta) divided by the transformed `theta`, before any correction of the scale."""


@dataclass(frozen=True)
class Shape:
    """The tensor sizes that the recipe does not determine."""

    feature_width: int
    text_width: int
    embedding_width: int
    domain_count: int
    prototype_count: int = 0
    adaptation_count: int = 0


def list_feature_names(recipe: Recipe) -> list[str]:
    """Return the names of all features that a `Calibrator` with this recipe reads."""
    camera_features = ["aspect"] if recipe.has_camera_model else []
    return list(dict.fromkeys([NOVELTY_FEATURE, "level", "trim", *camera_features, *recipe.features]))


class Calibrator(nn.Module):
    """`network` predicts the scale and shift; `domains` adds the prediction interval and the novelty score."""

    def __init__(self, recipe: Recipe, shape: Shape, network: nn.Module | None = None) -> None:
        super().__init__()
        self.recipe, self.shape = recipe, shape
        if network is None:
            network = CalibrationHeads(recipe, shape.feature_width, shape.text_width, recipe.members)
        self.network = network
        self.empty_caption = nn.Buffer(torch.zeros(shape.text_width), persistent=recipe.caption_dropout > 0)
        """The embedding that represents a missing caption."""
        self.domains = Domains(shape.domain_count, shape.embedding_width, shape.prototype_count)
        self.adaptations = nn.ModuleList(Adaptation(shape.embedding_width) for _ in range(shape.adaptation_count))
        """One for each `train-heads --init` that led to these heads, in order."""

    @property
    def needs_caption(self) -> bool:
        """If False, `forward` accepts `text=None`."""
        return self.recipe.language and not self.recipe.caption_dropout

    @property
    def uses_focal(self) -> bool:
        """Whether the predicted depth depends on the focal length."""
        if self.recipe.has_camera_model:
            return bool(self.domains.focal_estimator.bias.isfinite())
        return self.recipe.focal and bool(self.domains.focal.isfinite().any())

    def extract_member(self, member_index: int, domains: Domains) -> "Calibrator":
        """Return built-in heads with only one ensemble member, and with `domains` as their statistics."""
        assert isinstance(self.network, CalibrationHeads)
        member = Calibrator(replace(self.recipe, members=1), self.shape)
        member.network.load_state_dict(self.network.copy_member_state(member_index, member_index + 1))
        member.domains = domains
        return member

    def forward(
        self, features: Mapping[str, Tensor], text: Tensor | None, focal: Tensor, backbone_index: int = 0
    ) -> Calibration:
        """Calibrate B images.

        Args:
            features: (B, D) by name; at least those of `list_feature_names(recipe)`.
            text: (B, Dt) caption embeddings. None means no caption, and is valid unless `needs_caption`.
            focal: (B,) in short sides of the frame, NaN if unknown.
            backbone_index: see `Heads.get_backbone_index`.
        """
        if missing := [name for name in list_feature_names(self.recipe) if name not in features]:
            raise DepthcalError(
                f"These heads read the features {', '.join(missing)}, which were not given (got "
                f"{', '.join(features)}). Supply them, or use heads that read only the backbone's features."
            )
        if text is None:
            if self.needs_caption:
                raise DepthcalError("These heads need a caption, but `text` is None. Pass the caption embeddings.")
            text = self.empty_caption.expand(focal.shape[0], -1)
        embedding = features[NOVELTY_FEATURE].detach()
        # An adaptation corrects the errors at its own camera's focal length, so that replaces an unknown one.
        adapted_focal = self.domains.focal[-1] if self.adaptations else focal.new_full((), torch.nan)
        focal = torch.where(focal.isnan(), adapted_focal, focal)
        domain = self.domains.find_nearest(embedding, focal, backbone_index)
        parameters, terms, units = self.predict_parameters(features, text, focal, domain)
        spread = self.domains.compute_spread(embedding, focal, domain)
        if self.recipe.has_camera_model and self.recipe.pixel_loss == "relative":
            # The heads were trained with true focal lengths, so they do not allow for the error of an estimate.
            risk_factor = compute_risk_factor(spread[:, 0], self.domains.spread[domain, 0])
            is_estimated = focal.isnan() | self.domains.focal_estimator.bias.isnan()
            parameters = parameters * torch.where(is_estimated, risk_factor, 1.0)[:, None]
        for adaptation in self.adaptations:
            parameters, spread = adaptation(embedding, features["level"][:, 0], parameters, spread)
        alpha, beta = parameters.unbind(1)
        inverse_depth = (alpha * features["level"][:, 0] + beta).clamp(min=EPSILON)
        depth_units = torch.stack([torch.ones_like(inverse_depth), inverse_depth, 1 / inverse_depth], 1)
        estimated_focal = self.domains.estimate_focal(self.recipe, features, domain)
        return Calibration(
            alpha=alpha,
            beta=beta,
            spread=spread * depth_units,
            novelty=self.domains.compute_novelty(embedding, backbone_index),
            assumed_focal=torch.where(adapted_focal.isnan(), estimated_focal, adapted_focal),
            theta=terms.theta,
            mu=terms.mu,
            radius=terms.radius,
            units=units,
        )

    def predict_parameters(
        self, features: Mapping[str, Tensor], text: Tensor, focal: Tensor, domain: Tensor
    ) -> tuple[Tensor, HeadOutput, Tensor]:
        """Return (alpha, beta) as (B, 2), the terms of Eq. 3, and `Calibration.units`."""
        members = self.network(torch.cat([features[name] for name in self.recipe.features], 1), text)
        terms = HeadOutput(*(term.mean(0) for term in members))
        units = self.domains.compute_units(self.recipe, features, focal, domain)
        parameters = TRANSFORMS[self.recipe.mapping].constrain(terms.theta) * units
        if self.recipe.has_camera_model and self.recipe.pixel_loss == "relative":
            parameters = self.domains.blend_scale(features, focal, parameters)
        return parameters, terms, units


class CustomCalibrator(Calibrator):
    """Wraps a user's module. Of `recipe`, only `features`, `language` and `focal` apply: they describe its inputs."""

    @property
    def uses_focal(self) -> bool:
        return self.recipe.focal

    def predict_parameters(
        self, features: Mapping[str, Tensor], text: Tensor, focal: Tensor, domain: Tensor
    ) -> tuple[Tensor, HeadOutput, Tensor]:
        parameters = run_custom_head(self.network, {name: features[name] for name in self.recipe.features}, text, focal)
        undefined = torch.full_like(parameters, torch.nan)
        return parameters, HeadOutput(undefined, undefined, undefined), torch.ones_like(parameters)


def run_custom_head(head: nn.Module, features: Mapping[str, Tensor], text: Tensor, focal: Tensor) -> Tensor:
    """Call `head` on a batch without ground truth, check its output, and return (alpha, beta) as float32 (B, 2)."""
    try:
        output = head({"features": features, "text": text, "focal": focal})
    except KeyError as error:
        raise DepthcalError(
            f"{type(head).__name__}.forward reads {error}, which is not available at prediction time. It may read "
            f'batch["text"], batch["focal"] and these batch["features"]: {", ".join(features)}.'
        ) from error
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if not is_pair or not all(isinstance(x, Tensor) and x.shape == focal.shape for x in output):
        raise DepthcalError(f"{type(head).__name__}.forward must return (alpha, beta): two tensors of shape (B,).")
    return torch.stack(list(output), 1).float()

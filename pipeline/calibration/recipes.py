"""Recipes: the architecture and hyperparameters of the built-in heads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from ..errors import DepthcalError
from .transforms import TRANSFORMS

POSITIVE_FIELDS = {
    "max_radius",
    "selector_layers",
    "width",
    "members",
    "epochs",
    "max_epochs",
    "batch",
    "lr",
    "first_rate",
    "decay_steps",
}
"""These must be above 0. Every other number may also be 0."""
FRACTION_FIELDS = ("views", "balance", "caption_dropout")


@dataclass(frozen=True)
class Recipe:
    """A model and its training schedule. The defaults are the paper's; docs/paper.md lists what it leaves open.

    Each field is validated against its annotation. A new field goes last, with a default that preserves stored heads.
    """

    # The terms of Eq. 3.
    language: bool = True
    vision: bool = True
    envelope: bool = True
    """Whether the caption sets the radius. If not, the radius is 1."""
    max_radius: float = 3.0
    selector_proposes: bool = False
    """The selector estimates theta itself, and delta is that estimate's offset from mu, bounded by the envelope."""
    mapping: str = "paper"
    """The transform from theta to (alpha, beta): a key of `transforms.TRANSFORMS`."""

    # Inputs.
    features: tuple[str, ...] = ("pyramid",)
    standardise: bool = False
    per_image: bool = False
    """Divide Y by its own mean, and not by one constant for each backbone."""
    focal: bool = False
    """Scale depth by the focal length over that of the training data."""

    # The networks.
    trunk_layers: int = 3
    selector_layers: int = 3
    width: int = 256
    members: int = 1
    """The ensemble size: independently trained members whose theta is averaged."""

    # Eq. 10.
    depth_loss: Literal["exact", "sketch"] = "exact"
    pixel_loss: Literal["l1", "relative"] = "l1"
    lambda_env: float = 0.1
    lambda_r: float = 0.01
    lambda_cal: float = 1.0

    # AdamW, with cosine decay from `first_rate` to `last_rate`.
    epochs: int = 50
    min_steps: int = 0
    """The epoch count is raised until training has at least this many steps."""
    batch: int = 8
    first_rate: float = 3e-5
    last_rate: float = 1e-5
    weight_decay: float = 0.01
    decay_steps: int | None = None
    """In a run with more steps, `weight_decay` is scaled by decay_steps / steps, so the total decay is constant."""

    refit: bool = False
    """After fitting the intervals, train again including the validation frames held out of the training split."""

    # Transfer between cameras.
    focal_exponent: float = 0.0
    """If above 0, `focal` selects the camera model: depth is proportional to this power of the focal length, which
    is estimated from the image when it is unknown."""
    views: float = 0.0
    """The fraction of training samples that are cached views, for frames that have any."""
    balance: float = 0.0
    """From 0, which samples all frames equally, to 1, which samples all data sets and their groups equally."""
    caption_dropout: float = 0.0
    """The fraction of training captions that are removed or replaced by another image's. If above 0, the heads also
    work without a caption."""
    cross_fit: bool = False
    """Leave a different fold of the training groups out of each member, and fit the intervals on those folds too."""

    max_epochs: int | None = None
    """The limit to which `min_steps` raises the epoch count."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _validate_field(field.name, getattr(self, field.name)))
        if not self.language and not self.vision:
            raise DepthcalError("language and vision are both false, so the heads have no input. Enable one of them.")
        for name in FRACTION_FIELDS:
            if getattr(self, name) > 1:
                raise DepthcalError(f"{name} must be a number from 0 to 1; got {getattr(self, name)!r}.")

    @property
    def has_camera_model(self) -> bool:
        return self.focal and self.focal_exponent > 0

    def count_epochs(self, frame_count: int) -> int:
        epoch_count = math.ceil(self.min_steps / math.ceil(frame_count / self.batch))
        return max(self.epochs, min(epoch_count, self.max_epochs or epoch_count))

    def compute_learning_rate(self, step: int, step_count: int) -> float:
        """Return the learning rate at `step`, counted from 0."""
        remaining = (1 + math.cos(math.pi * step / max(step_count - 1, 1))) / 2
        return self.last_rate + (self.first_rate - self.last_rate) * remaining

    def compute_weight_decay(self, step_count: int) -> float:
        return self.weight_decay * (min(1, self.decay_steps / step_count) if self.decay_steps else 1)


def get_field_type(name: str) -> Any:
    """Return the annotation of a `Recipe` field, or of the shorthand "lr"."""
    types = {"lr": float} | Recipe.__annotations__
    if name not in types:
        raise DepthcalError(f"A recipe has no field {name!r}. Choose from: {', '.join(types)}.")
    return types[name]


def _validate_field(name: str, value: Any) -> Any:
    """Return `value` as the field's built-in type, which JSON can store. Raise `DepthcalError` if it is invalid."""
    field_type = get_field_type(name)
    if field_type is bool:
        expected = "true or false"
        if isinstance(value, bool):
            return value
    elif name == "mapping" or get_origin(field_type) is Literal:
        choices = get_args(field_type) or tuple(TRANSFORMS)
        expected = f"one of {', '.join(choices)}"
        if isinstance(value, str) and value in choices:
            return value
    elif get_origin(field_type) is tuple:
        expected = "a non-empty tuple of distinct names"
        is_names = isinstance(value, tuple | list) and all(isinstance(item, str) and item for item in value)
        if is_names and 0 < len(value) == len(set(value)):
            return tuple(value)
    elif value is None and isinstance(None, field_type):
        return None
    else:
        is_integer, is_positive = isinstance(0, field_type), name in POSITIVE_FIELDS
        lower_bound = "0 or more" if not is_positive else "1 or more" if is_integer else "above 0"
        expected = f"{'an integer' if is_integer else 'a finite number'}, {lower_bound}"
        is_number = isinstance(value, Integral if is_integer else Real) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and (value > 0 if is_positive else value >= 0):
            return int(value) if is_integer else float(value)
    raise DepthcalError(f"{name} must be {expected}; got {value!r}.")


PAPER = Recipe()
DEFAULT = Recipe(
    max_radius=6.0,
    selector_proposes=True,
    mapping="level",
    features=("pyramid", "fusion", "hidden"),
    standardise=True,
    per_image=True,
    focal=True,
    trunk_layers=1,
    selector_layers=2,
    width=128,
    members=4,
    depth_loss="sketch",
    pixel_loss="relative",
    lambda_env=0.3,
    lambda_r=0.0,
    lambda_cal=0.0,
    epochs=12,
    min_steps=2000,
    batch=32,
    first_rate=1e-3,
    last_rate=0.0,
    weight_decay=10.0,
    decay_steps=800,
    refit=True,
    focal_exponent=0.6,
    views=0.5,
    balance=0.5,
    caption_dropout=0.7,
    cross_fit=True,
    max_epochs=400,
)

RECIPES = {
    "default": DEFAULT,
    "paper": PAPER,
    # The baselines of Tables I to IV. The first is also Table V's first row.
    "image": replace(PAPER, language=False, envelope=False),
    "rsa": replace(PAPER, vision=False, envelope=False, mapping="exp", lambda_cal=0.0),
    # Table V.
    "prior-only": replace(PAPER, vision=False, envelope=False),
    "no-envelope": replace(PAPER, envelope=False),
    # Table VII.
    "no-oracle": replace(PAPER, lambda_env=0.0, lambda_cal=0.0),
    "no-cal": replace(PAPER, lambda_cal=0.0),
    "no-env": replace(PAPER, lambda_env=0.0),
}


def get_recipe(recipe: str | Recipe, depth_loss: str | None = None, epochs: int | None = None) -> Recipe:
    """Return `recipe`, looked up in `RECIPES` if it is a name, with `depth_loss` and `epochs` overridden if given."""
    if not isinstance(recipe, Recipe):
        if not isinstance(recipe, str) or recipe not in RECIPES:
            raise DepthcalError(f"There is no recipe {recipe!r}. Choose from: {', '.join(RECIPES)}.")
        recipe = RECIPES[recipe]
    overrides = {"depth_loss": depth_loss, "epochs": epochs}
    return apply_overrides(recipe, {name: value for name, value in overrides.items() if value is not None})


def apply_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with the given fields replaced.

    "lr" sets `first_rate` and scales `last_rate` by the same factor. "epochs" also sets `min_steps` to 0, so that it is
    the exact epoch count. An explicit `last_rate` or `min_steps` takes precedence.
    """
    changes = dict(overrides)
    for name in changes:
        get_field_type(name)
    if "lr" in changes:
        if "first_rate" in changes:
            raise DepthcalError("lr sets first_rate. Give only one of them.")
        rate = changes["first_rate"] = _validate_field("lr", changes.pop("lr"))
        changes.setdefault("last_rate", recipe.last_rate * (rate / recipe.first_rate))
    if "epochs" in changes:
        changes.setdefault("min_steps", 0)
    return replace(recipe, **changes)

"""Trained heads, with the record of the data and frozen models that they were trained on."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calibration.model import Calibrator, CustomCalibrator, Shape
from ..calibration.recipes import Recipe
from ..constants import BACKBONE_FEATURE_NAMES
from ..errors import DepthcalError
from ..store.index import describe_model
from ..utils.model_id import ModelId
from .serialization import open_directory, read_record, read_tensors, resolve_source, write_files

History = list[dict[str, float | None]]
"""One dict per epoch: `epoch`, the mean `loss`, each of its terms, and for built-in heads `validation_abs_rel`."""
STAND_INS = {"sunrgbd": "nyu", "ddad": "kitti"}
"""For heads with one backbone per training set: the training set whose backbone a zero-shot set uses."""


@dataclass(frozen=True)
class TrainingSet:
    dataset: str
    backbone: ModelId
    digest: str
    """The content hash of its cached splits."""
    standard: bool | None
    frames: int
    validation_frames: int
    """A recipe that refits trains on these too, if they came from the training split."""
    depth_range: tuple[float, float]
    global_fit: tuple[float, float]
    """The constant (alpha, beta) with the lowest depth loss on this set."""
    joint_fit: tuple[float, float]
    """The same over all the sets with the same backbone."""


@dataclass
class Heads:
    model: Calibrator
    recipe_name: str
    seed: int
    text: ModelId
    training_sets: list[TrainingSet]
    history: History
    created: float
    """Seconds since 1970."""
    probe: np.ndarray
    """The text encoder's embedding of its probe caption."""
    seen: np.ndarray
    """`compute_image_keys` of every training and validation image."""
    name: str = field(default="unsaved heads", compare=False)
    """The path or URL that they were loaded from or saved to."""
    sweep: list[dict[str, Any]] = field(default_factory=list)
    """If they were selected from a grid: each candidate's `overrides` and `validation_abs_rel`, best first."""
    adapted_from: list[dict[str, Any]] = field(default_factory=list)
    """The `heads` (path or URL) and `created` time of each ancestor, oldest first. `training_sets` and `seen` include
    those of the ancestors."""

    @property
    def datasets(self) -> list[str]:
        return [training_set.dataset for training_set in self.training_sets]

    def is_zero_shot(self, dataset: str) -> bool:
        """Whether no training set is `dataset`. The shipped heads' `streets` are KITTI frames, and count as `kitti`."""
        origin = self.adapted_from[0]["heads"] if self.adapted_from else self.name
        return dataset not in self.datasets and (origin, dataset) != ("starter", "kitti")

    @property
    def depth_range(self) -> tuple[float, float]:
        """The minimum and maximum depth, in metres, of the training sets' protocols."""
        low, high = zip(*(training_set.depth_range for training_set in self.training_sets), strict=True)
        return min(low), max(high)

    @property
    def needs_caption(self) -> bool:
        """If False, `model` accepts `text=None`."""
        return self.model.needs_caption

    @property
    def uses_focal(self) -> bool:
        """Whether the predicted depth depends on the focal length."""
        return self.model.uses_focal

    @property
    def extra_feature_names(self) -> list[str]:
        """The features from `extract --features` that the heads read."""
        return [name for name in self.model.recipe.features if name not in BACKBONE_FEATURE_NAMES]

    def get_backbone(self, dataset: str | None) -> ModelId:
        """Return the backbone to use for `dataset`."""
        backbones = {training_set.dataset: training_set.backbone for training_set in self.training_sets}
        name = dataset if dataset in backbones else STAND_INS.get(dataset or "")
        return backbones.get(name or "", self.training_sets[0].backbone)

    def get_backbone_index(self, backbone: ModelId) -> int:
        """Return the model's `backbone_index` argument: the index of the first training set with `backbone`."""
        return [training_set.backbone.fingerprint for training_set in self.training_sets].index(backbone.fingerprint)

    def compute_baselines(self, focal: Tensor, dataset: str, backbone: ModelId) -> Tensor:
        """Return (B, C, 2): the (alpha, beta) of C constant baselines, for images with `focal` (B,) in short sides.

        On a training set, the only one is that set's global fit, corrected for the focal length as the heads are.
        Zero-shot, they are the joint fit and each training set's fit. If the heads use the focal length, each set's fit
        comes with no correction, with that of the heads, and in proportion to the focal length.
        """
        recipe, first_index = self.model.recipe, self.get_backbone_index(backbone)
        exponent = recipe.focal_exponent if recipe.has_camera_model else 0.0
        indices = [k for k, x in enumerate(self.training_sets) if x.backbone.fingerprint == backbone.fingerprint]
        if matches := [k for k in indices if self.training_sets[k].dataset == dataset]:
            indices, exponents, baselines = matches[-1:], [exponent], []
        else:
            exponents = sorted({0.0, exponent, float(self.uses_focal)})
            baselines = [focal.new_tensor(self.training_sets[first_index].joint_fit).expand(len(focal), 2)]
        for k, power in product(indices, exponents):
            correction = (self.model.domains.focal[k] / focal).nan_to_num(1.0) ** power
            baselines.append(correction[:, None] * focal.new_tensor(self.training_sets[k].global_fit))
        return torch.stack(baselines, 1)

    def find_mismatch(self, backbone: ModelId, text: ModelId, dataset: str | None = None) -> str | None:
        """Describe how `backbone` or `text` differs from the heads' models for `dataset`; None if they match."""
        expected = (
            [self.get_backbone(dataset)] if dataset in self.datasets else [s.backbone for s in self.training_sets]
        )
        if backbone.fingerprint not in {model.fingerprint for model in expected}:
            return f"the backbone {describe_model(self.get_backbone(dataset))}, not {describe_model(backbone)}"
        return None if text.fingerprint == self.text.fingerprint else f"the text encoder {self.text}, not {text}"

    def check_models(self, backbone: ModelId, text: ModelId, dataset: str | None = None) -> None:
        if reason := self.find_mismatch(backbone, text, dataset):
            raise DepthcalError(
                f"The heads {self.name} were trained with {reason}. Their weights or input sizes differ. "
                "Use the heads' own models, or train new heads."
            )

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the heads to a directory or URL. Heads that are already there are replaced atomically."""
        is_custom = isinstance(self.model, CustomCalibrator)
        record = {
            "recipe_name": self.recipe_name,
            "seed": self.seed,
            "created": self.created,
            "custom_class": type(self.model.network).__name__ if is_custom else None,
            "recipe": asdict(self.model.recipe),
            "shape": asdict(self.model.shape),
            "text": asdict(self.text),
            "training_sets": [asdict(training_set) for training_set in self.training_sets],
            "history": self.history,
            "sweep": self.sweep,
            "adapted_from": self.adapted_from,
        }
        arrays = {"probe": torch.tensor(self.probe), "training_image_hashes": torch.tensor(self.seen)}
        write_files(storage := open_directory(directory), record, self.model.state_dict() | arrays)
        self.name = storage.url

    @staticmethod
    def load(source: str | os.PathLike[str], head: nn.Module | Callable[[], nn.Module] | None = None) -> "Heads":
        """Load heads on the CPU, in evaluation mode. No code that the files name is imported or run.

        Args:
            source: a directory, a URL, a hub id, or "starter" for the shipped heads.
            head: for custom heads only: the module to load the weights into, or a class that takes no arguments.
        """
        source = os.fspath(source)
        record = read_record(storage := resolve_source(source))
        tensors = read_tensors(storage, record)
        probe, image_keys = tensors.pop("probe").numpy(), tensors.pop("training_image_hashes").numpy()
        model = _build_model(source, record, head)
        try:
            model.load_state_dict(model.domains.state_dict(prefix="domains.") | tensors)
        except RuntimeError as error:
            raise DepthcalError(
                f"The weights in {source} do not match {type(model.network).__name__}. Pass the architecture that "
                f"was saved. {error}"
            ) from error
        return Heads(
            model=model.cpu().eval(),
            recipe_name=record["recipe_name"],
            seed=record["seed"],
            text=ModelId(**record["text"]),
            training_sets=[_parse_training_set(values) for values in record["training_sets"]],
            history=record["history"],
            created=record["created"],
            probe=probe,
            seen=image_keys,
            name=source,
            sweep=record["sweep"],
            adapted_from=record["adapted_from"],
        )


def compute_image_keys(hashes: list[str]) -> np.ndarray:
    """Return the first 60 bits of each of the cache's image `hashes`, as int64."""
    return np.array([int(value[:15], 16) for value in hashes], np.int64)


def _build_model(
    source: str, record: Mapping[str, Any], head: nn.Module | Callable[[], nn.Module] | None
) -> Calibrator:
    recipe, shape = Recipe(**record["recipe"]), Shape(**record["shape"])
    if record["custom_class"] is None:
        if head is not None:
            raise DepthcalError(f"{source} holds built-in heads. Load them without the `head` argument.")
        return Calibrator(recipe, shape)
    if head is None:
        raise DepthcalError(
            f"{source} holds a custom head of class {record['custom_class']}, and its code is not stored. "
            "Load it in Python with Heads.load(path, head=...), passing that class or an instance of it."
        )
    return CustomCalibrator(recipe, shape, head if isinstance(head, nn.Module) else head())


def _parse_training_set(values: Mapping[str, Any]) -> TrainingSet:
    fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
    fields["backbone"] = ModelId(**values["backbone"])
    return TrainingSet(**fields)

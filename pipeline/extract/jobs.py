"""The messages between the planner and the workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data import Split
from ..store.keys import RowLocations
from ..utils.model_id import ModelId


@dataclass(frozen=True)
class WorkerConfig:
    """The settings that all jobs of a run share."""

    cache: str
    backbone: ModelId
    encoder: ModelId
    precision: str
    device: str | None


@dataclass(frozen=True)
class MapsJob:
    """Rows of frames or views that one task computes and writes under `directory`."""

    directory: str
    keys: np.ndarray
    split: Split
    """Only the frames of this job."""
    frame_indices: np.ndarray
    """Each row's frame in `split`, in ascending order."""
    view_indices: np.ndarray | None = None
    """Each row's view number, or None if the rows are whole frames."""
    relative_depth_paths: Sequence[Path] = ()
    """The external map of each frame, if those replace Y."""
    backbone_rows: RowLocations | None = None
    """With external maps, the cached output of the backbone for each row. The backbone is then not run."""


@dataclass(frozen=True)
class TextJob:
    """Captions that one task embeds and writes under `directory`."""

    directory: str
    keys: np.ndarray
    captions: Sequence[str]


type Job = MapsJob | TextJob


@dataclass
class JobResult:
    row_count: int
    shards: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """The error message of each image that was omitted."""
    seconds_per_row: float = 0.0
    """The worker's median wall time, which excludes its warm-up."""
    bytes_per_row: float = 0.0

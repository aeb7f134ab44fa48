"""Value types that describe a data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from .packed_list import PackedList
from .paths import remove_suffix

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Camera:
    """Pinhole intrinsics, in pixels of the upright full image."""

    fx: float
    fy: float
    cx: float | None = None
    cy: float | None = None


@dataclass(frozen=True)
class Frame:
    """One image with its ground truth.

    Paths are POSIX, relative to the root and spelled as on disk. `<file>#<member>` refers to a message of a bag or
    to a frame of a video.
    """

    image: str
    depth: str
    group: str = ""
    """The scene, drive or recording. Hold-out splits do not divide a group."""
    camera: Camera | None = None
    captions: tuple[str, ...] = ()
    """The first caption is used at test time."""
    sources: tuple[str, ...] = ()
    """Additional files that the ground truth is computed from."""
    depth_scale: float | None = None
    """Stored units per metre, set only if the frames of a split differ. It overrides `Split.depth_scale`."""
    mask: str = ""
    """A validity mask file. Depth is discarded where the mask is 0."""


@dataclass(frozen=True)
class Split:
    """The frames of one split, in list order."""

    dataset: str
    name: str
    root: Path
    frames: Sequence[Frame]
    """Converted to a `PackedList`. Pass `PackedList(generator)` to avoid building a tuple of all frames."""
    depth_scale: float | None = None
    """Stored units per metre. None for floats in metres, and if each frame has its own scale."""
    standard: bool | None = None
    """Whether these are exactly the frames of the standard list. None for a custom data set."""
    excluded: int = 0
    """Number of frames skipped because their image or ground truth is absent."""
    limited: bool = False
    """Whether `limit` truncated the list."""

    def __post_init__(self) -> None:
        if not isinstance(self.frames, PackedList):
            object.__setattr__(self, "frames", PackedList(self.frames))


@dataclass(frozen=True)
class Depth:
    """Ground truth at the precision of its source: metres = values / per_metre."""

    values: np.ndarray
    """uint16 or float32 (H, W); 0 marks a missing measurement."""
    per_metre: float


def get_output_name(image: str) -> PurePosixPath:
    """Return the relative `.npy` path for the depth of `image`. It cannot escape the output directory."""
    parts = remove_suffix(image.replace("\\", "/")).split("/")
    path = PurePosixPath(*("__" if part == ".." else part.replace(":", "_") for part in parts if part))
    return path.with_name(f"{path.name}.npy")

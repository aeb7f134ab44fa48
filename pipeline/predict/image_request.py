"""The arguments of one image's prediction, and how the arguments of a batch call are split into them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..errors import DepthcalError
from .arrays import ImageInput, MapInput
from .camera import CameraSpec
from .known_distances import Distance, KnownLength


@dataclass(frozen=True)
class ImageRequest:
    """The arguments of `Predictor.__call__`."""

    image: ImageInput
    caption: str | None = None
    focal: CameraSpec | None = None
    distances: Sequence[Distance] | np.ndarray = ()
    lengths: Sequence[KnownLength] | np.ndarray = ()
    sparse_depth: MapInput | None = None
    relative_depth: MapInput | None = None
    features: Mapping[str, Any] | None = None

    def convert_features(self) -> dict[str, torch.Tensor]:
        """Return each of `features` as float32 (1, D)."""
        vectors = {}
        for name, values in (self.features or {}).items():
            vector = torch.as_tensor(values).detach().to("cpu", torch.float32).squeeze()
            if vector.ndim > 1 or not vector.isfinite().all():
                raise DepthcalError(f"The feature {name!r} must be one finite vector; got shape {tuple(vector.shape)}.")
            vectors[name] = vector.reshape(1, -1)
        return vectors


def is_batch(image: object) -> bool:
    """Return whether `image` is a list or tuple of images, or a 4D array or tensor."""
    return isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4


def split_batch(request: ImageRequest) -> list[ImageRequest]:
    """Return one request per image, from a request whose arguments have one entry per image."""
    arguments: dict[str, Any] = dict(vars(request))
    image_count = len(arguments["image"])
    if isinstance(request.caption, str):
        arguments["caption"] = [request.caption] * image_count
    if request.focal is not None and _is_shared_camera(request.focal, image_count):
        arguments["focal"] = [request.focal] * image_count
    columns = {}
    for name, values in arguments.items():
        has_entries = isinstance(values, list | tuple | np.ndarray | torch.Tensor)
        if values is None or (has_entries and not len(values)):
            continue
        if not has_entries or len(values) != image_count:
            raise DepthcalError(f"For a batch of {image_count} images, `{name}` must be a list of {image_count}.")
        columns[name] = values
    return [
        ImageRequest(**{name: values[index] for name, values in columns.items() if values[index] is not None})
        for index in range(image_count)
    ]


def iterate_frame_requests(
    frames: Iterable[ImageInput], focal: CameraSpec | None, relative_depths: Iterable[MapInput | None] | None
) -> Iterator[ImageRequest]:
    """Yield one request per frame, reading `frames` and `relative_depths` lazily."""
    maps = itertools.repeat(None) if relative_depths is None else iter(relative_depths)
    for frame_index, frame in enumerate(frames):
        try:
            relative_depth = next(maps)
        except StopIteration:
            raise DepthcalError(f"`relative_depths` has no map for frame {frame_index}.") from None
        yield ImageRequest(frame, focal=focal, relative_depth=relative_depth)


def _is_shared_camera(focal: Any, image_count: int) -> bool:
    """Return whether `focal` is one camera, as opposed to a list or a stack of cameras."""
    if isinstance(focal, np.ndarray | torch.Tensor):
        focal = focal.tolist()
    if not isinstance(focal, list | tuple):
        return True
    if len(focal) == 4 and all(isinstance(value, Real) for value in focal):
        if image_count == 4 and not isinstance(focal, tuple):
            raise DepthcalError(
                f"`focal` = {focal} could be one camera or four focal lengths. Give one camera as the tuple "
                "(fx, fy, cx, cy), or four as [[f1], [f2], [f3], [f4]]."
            )
        return True
    return len(focal) == 3 and all(np.shape(row) == (3,) for row in focal)

"""Metric depth for images, with the same frozen models and heads as `extract` and `evaluate`."""

from __future__ import annotations

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch

from ..data.captions import check_caption
from ..data.image_io import Photo
from ..errors import DepthcalError
from ..frozen.backbones import load_backbone
from ..frozen.backbones.backbone import Backbone
from ..heads import Heads, load_heads
from ..kernels import compute_half_width, metric_depth
from ..store.external import get_relative_depth_name
from ..utils.hashing import hash_bytes
from .alignment import align_relative_depth
from .arrays import ImageInput, MapInput, load_photo
from .camera import CameraSpec, Intrinsics, compute_relative_focal, estimate_camera, resolve_camera
from .image_request import ImageRequest, is_batch, iterate_frame_requests, split_batch
from .known_distances import Distance, KnownLength, fit_known_distances
from .model_selection import PathLike, load_heads_backbone, load_heads_text_encoder, select_default_heads
from .prediction import Prediction
from .temporal_smoothing import ShotTracker

if TYPE_CHECKING:
    from ..frozen.captioning.captioner import Captioner
    from ..frozen.text import TextEncoder

log = logging.getLogger(__name__)

BATCH_SIZE = 8
_NORMAL_95TH_PERCENTILE = 1.645


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Which heads to use, and where their frozen models are."""

    heads: PathLike | Heads | None = None
    """A directory, URL, hub id or `Heads` object. By default the newest heads in `cache`, or else "starter"."""
    cache: PathLike = "cache"
    dataset: str | None = None
    """Selects the backbone of heads that were trained with one for each data set. By default the first."""
    backbone: PathLike | None = None
    """With `heads`, the path of their own backbone. Without, any backbone: if `cache` has no heads for it, its
    relative depth is aligned to the prediction of the shipped heads."""
    text_encoder: PathLike | None = None
    """The path of the heads' own text encoder."""
    captioner: str | None = None
    """The model that generates missing captions. By default none runs unless the heads need a caption."""
    precision: str = "auto"
    device: str | None = None

    def load(self) -> Predictor:
        """Load the heads and the frozen models that every prediction needs."""
        if isinstance(self.heads, Heads):
            heads, is_heads_backbone = self.heads, True
        elif self.heads:
            heads, is_heads_backbone = load_heads(self.cache, self.heads), True
            log.info("Heads: %s", heads.name)
        else:
            heads, is_heads_backbone = select_default_heads(self.cache, self.backbone, self.dataset)
        relative_backbone = None
        if not is_heads_backbone:
            relative_backbone = load_backbone(str(self.backbone), precision=self.precision, device=self.device)
            log.info("%s gives the relative depth, and the heads give its scale and shift.", self.backbone)
        source = self.backbone if is_heads_backbone else None
        backbone = load_heads_backbone(heads, self.dataset, source, self.precision, self.device)
        predictor = Predictor(heads, backbone, self, relative_backbone)
        if heads.needs_caption:
            _ = predictor.text_encoder
        return predictor


def load(heads: PathLike | Heads | None = None, **options: Any) -> Predictor:
    """Return a predictor with `heads`, by default the newest trained or the shipped ones. See `ModelConfig`."""
    return ModelConfig(heads=heads, **options).load()


@dataclass(frozen=True, kw_only=True)
class _FrozenOutput:
    """One decoded image with the backbones' outputs for its content."""

    photo: Photo
    camera: Intrinsics | None
    y: torch.Tensor
    """(h, w), from the heads' own backbone."""
    features: dict[str, torch.Tensor]
    """(1, D) each."""
    other_y: torch.Tensor | None
    """(h, w), from `Predictor.relative_backbone`."""


class Predictor:
    """Heads with their frozen models. `load` creates one; call it with an image or a list of images."""

    def __init__(
        self, heads: Heads, backbone: Backbone, config: ModelConfig, relative_backbone: Backbone | None = None
    ) -> None:
        self.heads, self.backbone, self.config, self.relative_backbone = heads, backbone, config, relative_backbone
        trained_backbone = heads.get_backbone(config.dataset)
        self.backbone_index = heads.get_backbone_index(trained_backbone)
        self.relative_depth_name = get_relative_depth_name(trained_backbone)
        """The name of the external maps that the heads were trained on. If set, each call needs `relative_depth`."""
        self.embed_caption = lru_cache(maxsize=256)(self._embed_caption)
        self._has_warned_of_focal = False
        weights = b"".join(tensor.float().numpy(force=True).tobytes() for tensor in heads.model.state_dict().values())
        self.models: dict[str, Any] = {
            "heads": str(heads.name),
            "heads_fingerprint": hash_bytes(weights),
            "backbone": asdict(backbone.id),
            "precision": backbone.precision,
            "text_encoder": asdict(heads.text),
        }
        if relative_backbone:
            self.models["relative_backbone"] = asdict(relative_backbone.id)

    @property
    def generates_captions(self) -> bool:
        """Whether an image without a caption is given to the captioner."""
        return self.heads.needs_caption or self.config.captioner is not None

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """The heads' text encoder, loaded on first use."""
        return load_heads_text_encoder(self.heads, self.config.text_encoder, self.config.precision, self.config.device)

    @cached_property
    def captioner(self) -> Captioner:
        """The captioner, loaded on first use."""
        from ..frozen.captioning.captioner import DEFAULT_CAPTIONER, load_captioner

        try:
            return load_captioner(self.config.captioner or DEFAULT_CAPTIONER, device=self.config.device)
        except DepthcalError as error:
            raise DepthcalError(f"{error} With --caption, no captioner is needed.") from error

    def check_command_support(self, command: str, accepts_relative_depth: bool = False) -> None:
        """Raise `DepthcalError` if the heads need an input that `command` has no option for."""
        if names := self.heads.extra_feature_names:
            requirement = f"the features {', '.join(names)} of `extract --features`"
            alternative = f"call the predictor in Python with features={{{names[0]!r}: vector}}"
        elif self.relative_depth_name is not None and not accepts_relative_depth:
            requirement = f"the relative depth maps {self.relative_depth_name!r}"
            alternative = "use `depthcal predict --relative-depth`"
        else:
            return
        raise DepthcalError(
            f"The heads {self.heads.name} were trained on {requirement}, which `{command}` cannot supply. "
            f"Set --heads to `starter` or to other heads from `depthcal list`, or {alternative}."
        )

    @overload
    def __call__(
        self,
        image: ImageInput,
        caption: str | None = None,
        *,
        focal: CameraSpec | None = None,
        distances: Sequence[Distance] | np.ndarray = (),
        lengths: Sequence[KnownLength] | np.ndarray = (),
        sparse_depth: MapInput | None = None,
        relative_depth: MapInput | None = None,
        features: Mapping[str, Any] | None = None,
    ) -> Prediction: ...

    @overload
    def __call__(
        self, image: list[Any] | tuple[Any, ...], caption: Any = None, **arguments: Any
    ) -> list[Prediction]: ...

    def __call__(  # type: ignore[misc]
        self,
        image: Any,
        caption: Any = None,
        *,
        focal: Any = None,
        distances: Any = (),
        lengths: Any = (),
        sparse_depth: Any = None,
        relative_depth: Any = None,
        features: Any = None,
    ) -> Prediction | list[Prediction]:
        """Predict metric depth. Pixel coordinates refer to the upright image, with the origin at the top left.

        Args:
            image: A path, PIL image, RGB array or tensor. A list of them, or a 4D array or tensor, is a batch and
                gives a list. Each other argument is then a list with one entry per image; `caption` and `focal` may
                also be one value for all.
            caption: A description of the scene. If None, one is generated if `generates_captions`.
            focal: A focal length, (fx, fy, cx, cy) or a 3x3 camera matrix, in pixels. By default a file's EXIF gives
                it, or else it is estimated.
            distances: Known (column, row, z-depth in metres), which fix the scale and the shift.
            lengths: Known (column, row, column, row, metres) between two pixels, which fix the scale.
            sparse_depth: (h, w) metres from a range sensor, with 0 or NaN where there is no measurement.
            relative_depth: (h, w) inverse depth from another model, at any resolution, scale and shift.
            features: The (D,) vector of each extra feature that the heads were trained on, by name.
        """
        request = ImageRequest(image, caption, focal, distances, lengths, sparse_depth, relative_depth, features)
        requests = split_batch(request) if is_batch(image) else [request]
        predictions = list(itertools.starmap(self._create_prediction, self._run_backbones(requests, BATCH_SIZE)))
        return predictions if is_batch(image) else predictions[0]

    def stream(
        self,
        frames: Iterable[ImageInput],
        caption: str | None = None,
        *,
        focal: CameraSpec | None = None,
        fps: float = 30.0,
        relative_depths: Iterable[MapInput | None] | None = None,
        batch_size: int = 1,
        tracker: ShotTracker | None = None,
    ) -> Iterator[Prediction]:
        """Yield a prediction with a temporally smoothed scale for each frame of a video.

        A cut resets the smoothing and sets `Prediction.starts_shot`. A generated caption and an estimated camera come
        from the first frame of each shot.

        Args:
            frames: Consecutive images.
            caption: The caption of every frame.
            focal: The camera of every frame.
            fps: Frames per second of `frames`.
            relative_depths: Another model's inverse depth for each frame.
            batch_size: How many frames are read and given to the backbone at once. 1 has the lowest latency.
            tracker: The state after earlier frames, to continue a video. Its frame rate replaces `fps`.
        """
        if batch_size < 1:
            raise DepthcalError(f"`batch_size` must be at least 1; got {batch_size}.")
        tracker = tracker or ShotTracker(fps)
        for request, output in self._run_backbones(iterate_frame_requests(frames, focal, relative_depths), batch_size):
            tracker.start_frame(output.photo.content)
            shot_caption = tracker.caption if caption is None else caption
            yield tracker.finish_frame(self._create_prediction(replace(request, caption=shot_caption), output))

    def _run_backbones(
        self, requests: Iterable[ImageRequest], batch_size: int
    ) -> Iterator[tuple[ImageRequest, _FrozenOutput]]:
        """Yield each request with its output, in order. Within `batch_size` requests, each size is one batch."""
        for batch in itertools.batched(requests, batch_size):
            photos = [load_photo(request.image) for request in batch]
            cameras = [resolve_camera(photo, request.focal) for photo, request in zip(photos, batch, strict=True)]
            indices_by_size, outputs = defaultdict(list), {}
            for index, photo in enumerate(photos):
                indices_by_size[photo.content.shape].append(index)
            for indices in indices_by_size.values():
                images = [photos[index].content for index in indices]
                result = self.backbone.run(images)
                other_ys = self.relative_backbone.run(images).y if self.relative_backbone else [None] * len(images)
                for row, index in enumerate(indices):
                    features = {name: values[row : row + 1] for name, values in result.features.items()}
                    outputs[index] = _FrozenOutput(
                        photo=photos[index],
                        camera=cameras[index],
                        y=result.y[row],
                        features=features,
                        other_y=other_ys[row],
                    )
            for index, request in enumerate(batch):
                yield request, outputs.pop(index)

    def _create_prediction(self, request: ImageRequest, output: _FrozenOutput) -> Prediction:
        """Apply the heads, then align another model's relative depth, then fit known distances."""
        prediction = self._apply_heads(request, output)
        if request.relative_depth is not None:
            match_moments = self.relative_depth_name is not None
            prediction = align_relative_depth(prediction, request.relative_depth, match_moments=match_moments)
        elif self.relative_depth_name is not None:
            raise DepthcalError(
                f"The heads {self.heads.name} were trained on the relative depth maps {self.relative_depth_name!r}. "
                "Give that model's map of the image as `relative_depth` (--relative-depth), or choose other --heads."
            )
        elif self.relative_backbone and output.other_y is not None:
            relative_depth = _pad_to_image(output.other_y, output.photo)
            prediction = align_relative_depth(prediction, relative_depth, backbone=self.relative_backbone.id.source)
        return fit_known_distances(prediction, request.distances, request.lengths, request.sparse_depth)

    @torch.no_grad()
    def _apply_heads(self, request: ImageRequest, output: _FrozenOutput) -> Prediction:
        photo, camera, y, features = output.photo, output.camera, output.y, output.features
        caption, models = request.caption, self.models
        if caption is None and self.generates_captions:
            caption = self.captioner.describe_image(photo.content)
            models = models | {"captioner": asdict(self.captioner.id)}
        embedding, is_truncated = (None, False) if caption is None else self.embed_caption(caption)
        focal = torch.tensor([compute_relative_focal(camera, photo)])
        calibration = self.heads.model(request.convert_features() | features, embedding, focal, self.backbone_index)
        spread = calibration.spread[0].tolist()
        if camera is not None and not self.heads.uses_focal:
            self._warn_of_unused_focal()
        elif camera is not None and camera.uncertainty:
            typical_depth = metric_depth(y.mean(), calibration.alpha[0], calibration.beta[0])
            half_width = float(compute_half_width(typical_depth, calibration.spread[0]))
            spread[0] += math.hypot(half_width, _NORMAL_95TH_PERCENTILE * camera.uncertainty) - half_width
        return Prediction(
            image=photo.pixels,
            relative=_pad_to_image(y, photo),
            alpha=float(calibration.alpha),
            beta=float(calibration.beta),
            spread=tuple(spread),
            trusted_range=self.heads.depth_range,
            novelty=float(calibration.novelty),
            camera=camera or estimate_camera(photo, float(calibration.assumed_focal)),
            caption=caption,
            caption_cut=is_truncated,
            models=models,
            focal_used=camera is not None and self.heads.uses_focal,
            content_box=photo.content_box,
        )

    def _warn_of_unused_focal(self) -> None:
        """Log once that these heads do not use a known focal length."""
        if not self._has_warned_of_focal:
            self._has_warned_of_focal = True
            log.warning(
                "The heads %s do not use the focal length: it affects point clouds and lengths, but not the depth. "
                "The scale is only valid for the camera that they were trained on.",
                self.heads.name,
            )

    def _embed_caption(self, caption: str) -> tuple[torch.Tensor, bool]:
        """Return the (1, D) embedding, rounded to float16 as in the cache, and whether the caption was truncated."""
        encoded = self.text_encoder.encode([check_caption(caption)])
        return torch.from_numpy(encoded.embeddings).half().float(), bool(encoded.cut[0])


def _pad_to_image(y: torch.Tensor, photo: Photo) -> np.ndarray:
    """Return the map `y` of the photo's content at the size of the photo, with NaN on letterbox bars."""
    if photo.content_box is None:
        return y.numpy()
    (height, width), (left, top, right, bottom) = photo.pixels.shape[:2], photo.content_box
    return np.pad(y.numpy(), ((top, height - bottom), (left, width - right)), constant_values=np.nan)

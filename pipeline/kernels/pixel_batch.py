"""The input of the depth kernels: the pixels of many images, concatenated in flat tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

WIDE_LOAD = 8
"""Pixels per 16-byte load. The CUDA kernels use such loads only if P is a multiple of this; `Pixels.to` pads it."""

_DTYPES = {
    "y": (torch.float16, torch.float32),
    "depth": (torch.uint16, torch.float32),
    "weight": (torch.float32,),
    "start": (torch.int64,),
    "count": (torch.int64,),
    "per_metre": (torch.float32,),
}


@dataclass(frozen=True, eq=False)
class Pixels:
    """N images of any sizes, with P pixels in total. Image n is `start[n] : start[n] + count[n]`.

    Pixel values may be overwritten in place; `start` and `count` may not.
    """

    y: Tensor
    """(P,) float16 or float32 relative inverse depth."""
    depth: Tensor
    """(P,) uint16 or float32 ground truth in units of 1 / `per_metre` metres; 0 marks an invalid pixel."""
    weight: Tensor | None
    """(P,) float32 weight of each pixel in its image's means, or None for equal weights."""
    start: Tensor
    """(N,) int64."""
    count: Tensor
    """(N,) int64."""
    per_metre: Tensor
    """(N,) float32."""
    longest: int = field(init=False)
    """The maximum of `count`, stored on the host so that a kernel launch does not synchronise."""

    def __post_init__(self) -> None:
        # The compiled kernels have no bounds checks, so their preconditions are validated here, once.
        for name, tensor in self._get_tensors().items():
            if tensor is None:
                continue
            length = (self.y if name in ("y", "depth", "weight") else self.start).numel()
            if tensor.dtype not in _DTYPES[name]:
                raise ValueError(f"`{name}` must have one of the dtypes {_DTYPES[name]}; got {tensor.dtype}.")
            if tensor.shape != (length,) or not tensor.is_contiguous() or tensor.device != self.y.device:
                raise ValueError(
                    f"`{name}` must be contiguous, of shape ({length},) and on {self.y.device}; "
                    f"got shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}."
                )
        start, count = self.start.cpu().numpy(), self.count.cpu().numpy()
        if ((start < 0) | (count < 0) | (start + count > len(self.y))).any():
            raise ValueError(f"`start` and `count` describe an image outside the {len(self.y)} pixels of `y`.")
        object.__setattr__(self, "longest", int(count.max(initial=0)))

    @classmethod
    def pack(cls, ys: Sequence[np.ndarray], depths: Sequence[np.ndarray], per_metre: Sequence[float]) -> "Pixels":
        """Concatenate one or more images. Mixed dtypes are promoted to float32."""
        sizes, depth_sizes = [y.size for y in ys], [depth.size for depth in depths]
        if sizes != depth_sizes:
            raise ValueError(f"`ys` and `depths` must have equal pixel counts; got {sizes} and {depth_sizes}.")
        y, depth = (torch.from_numpy(np.concatenate(maps, axis=None)) for maps in (ys, depths))
        count = torch.tensor(sizes)
        return cls(y, depth, None, count.cumsum(0) - count, count, torch.tensor(per_metre, dtype=torch.float32))

    @classmethod
    def from_sketches(cls, y: Tensor | np.ndarray, depth: Tensor | np.ndarray, weight: Tensor | np.ndarray) -> "Pixels":
        """Wrap three contiguous (N, cells) float32 arrays, with `depth` in metres, without copying them."""
        image_count, cell_count = y.shape
        y, depth, weight = (torch.as_tensor(plane).view(-1) for plane in (y, depth, weight))
        start = torch.arange(image_count, device=y.device) * cell_count
        per_metre = torch.ones_like(start, dtype=torch.float32)
        return cls(y, depth, weight, start, torch.full_like(start, cell_count), per_metre)

    def to(self, device: torch.device | str) -> "Pixels":
        """Return these images on `device`, with P padded to a multiple of `WIDE_LOAD` if they are copied."""
        if self.y.device == torch.empty(0, device=device).device:  # resolves "cuda" to the current device
            return self

        def copy_padded(tensor: Tensor) -> Tensor:
            padded = tensor.new_empty(len(tensor) + -len(tensor) % WIDE_LOAD, device=device)
            padded[: len(tensor)] = tensor
            return padded

        weight = None if self.weight is None else copy_padded(self.weight)
        per_image = (tensor.to(device) for tensor in (self.start, self.count, self.per_metre))
        return Pixels(copy_padded(self.y), copy_padded(self.depth), weight, *per_image)

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def alignment(self) -> int:
        """The number of pixels that a CUDA kernel may load at once without reading past the end."""
        return 1 if len(self.y) % WIDE_LOAD else WIDE_LOAD

    @cached_property
    def layout(self) -> tuple:
        """What a CUDA kernel is specialised on: `alignment`, and each pixel tensor's dtype and address alignment."""
        tensors = [tensor for tensor in (self.y, self.depth, self.weight) if tensor is not None]
        return self.alignment, *((tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors)

    @cached_property
    def arrays(self) -> tuple[np.ndarray | None, ...]:
        """NumPy views of the six CPU tensors. Numba has no float16, so that dtype is viewed as int16."""
        y = self.y.view(torch.int16) if self.y.dtype == torch.float16 else self.y
        return tuple(None if tensor is None else tensor.numpy() for tensor in (self._get_tensors() | {"y": y}).values())

    def __getstate__(self) -> dict[str, object]:
        """Omit the cached properties, which refer to this object's memory."""
        return self._get_tensors() | {"longest": self.longest}

    def _get_tensors(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in _DTYPES}

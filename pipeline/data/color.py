"""Conversion to 8-bit sRGB: ICC profiles, wide gamuts, HDR transfer functions and sample bit depths."""

import io
import logging
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

log = logging.getLogger(__name__)

LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18
"""Transfer characteristics, by their ITU-T H.273 code points."""

_BT709 = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_BT2020 = ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_ADOBE_RGB_PRIMARIES = -1
"""H.273 has no code point for these."""
_WIDE_PRIMARIES = {9: _BT2020, 11: _P3, 12: _P3, _ADOBE_RGB_PRIMARIES: ((0.64, 0.33), (0.21, 0.71), (0.15, 0.06))}
_D65 = (0.3127, 0.3290)
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000
"""ITU-R BT.2408 places SDR white at 203 cd/m² in HDR signals."""
_KNEE = 0.8
"""Tone mapping is the identity below this fraction of SDR white, and approaches white asymptotically above it."""
_ENCODING_LEVELS = 16383
_CHUNK_PIXELS = 1 << 16


class ColorSpace(NamedTuple):
    """An RGB colour space, as ITU-T H.273 code points."""

    primaries: int
    transfer: int

    @property
    def needs_conversion(self) -> bool:
        """False for sRGB, and for the SDR television spaces that viewers display as sRGB."""
        return self.primaries in _WIDE_PRIMARIES or self.transfer in (LINEAR, PQ, HLG)


ADOBE_RGB = ColorSpace(_ADOBE_RGB_PRIMARIES, SRGB)


def convert_to_srgb(pixels: np.ndarray, color_space: ColorSpace) -> np.ndarray:
    """Convert full-range uint8 or uint16 (H, W, 3) pixels to uint8 sRGB. PQ and HLG are tone-mapped."""
    decoding_table = _build_decoding_table(color_space.transfer, np.iinfo(pixels.dtype).max)
    to_xyz = _build_xyz_matrix(_WIDE_PRIMARIES.get(color_space.primaries, _BT709))
    to_srgb = np.linalg.solve(_build_xyz_matrix(_BT709), to_xyz).astype(np.float32)
    source = pixels.reshape(-1, 3)
    result = np.empty(source.shape, np.uint8)
    for start in range(0, len(source), _CHUNK_PIXELS):
        light = decoding_table.take(source[start : start + _CHUNK_PIXELS].T)
        if color_space.transfer == HLG:  # BT.2100's OOTF, with system gamma 1.2
            light *= (to_xyz[1].astype(np.float32) @ light) ** 0.2 * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
        light = to_srgb @ light
        if color_space.transfer in (PQ, HLG):
            peak = np.maximum(light.max(axis=0), _KNEE)
            light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
        levels = (light.clip(0, 1) * _ENCODING_LEVELS + 0.5).astype(np.uint16)
        result[start : start + _CHUNK_PIXELS] = _build_encoding_table().take(levels).T
    return result.reshape(pixels.shape)


def apply_icc_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert an RGB, L or CMYK image from `profile` to sRGB. An sRGB or unusable profile leaves it unchanged."""
    transform = _build_icc_transform(profile, image.mode)
    return image if transform is None else transform.apply(image)


def reduce_to_8_bits(samples: np.ndarray) -> np.ndarray:
    """Convert uint16 samples to uint8, also where they hold a sensor's 8, 10, 12 or 14 bits without scaling."""
    peak = int(samples.max())
    bit_depth = next(bits for bits in (8, 10, 12, 14, 16) if peak < 1 << bits)
    if bit_depth < 16 and not (np.any(samples % 257) and np.any(samples % 256)):
        bit_depth = 16  # a dark 8-bit image that was widened
    return (samples >> (bit_depth - 8)).astype(np.uint8)


@lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        log.warning("Ignoring an ICC profile that is corrupt or does not apply to %s pixels; assuming sRGB.", mode)
        return None
    # The many sRGB profiles differ by rounding. Skipping them saves a pass and keeps the stored pixels exact.
    levels = np.linspace(0, 255, 12).astype(np.uint8)
    probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).mean() > 1 else None


def _build_xyz_matrix(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    """Return the matrix from linear RGB to CIE XYZ for the (x, y) chromaticities of red, green and blue."""
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


@cache
def _build_decoding_table(transfer: int, max_value: int) -> np.ndarray:
    """Map each sample value to linear light, with SDR white at 1. For HLG it is scene light, with the peak at 1."""
    signal = np.linspace(0, 1, max_value + 1)
    if transfer == PQ:  # SMPTE ST 2084
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        light = ratio ** (8192 / 1305) * 10_000 / _REFERENCE_WHITE_NITS
    elif transfer == HLG:  # ITU-R BT.2100, table 5
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif transfer == LINEAR:
        light = signal
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _build_encoding_table() -> np.ndarray:
    light = np.linspace(0, 1, _ENCODING_LEVELS + 1)
    return np.rint(255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).astype("u1")

"""Image files as cameras and editors save them, decoded to upright 8-bit sRGB."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from ..errors import DepthcalError
from .color import ADOBE_RGB, ColorSpace, apply_icc_profile, convert_to_srgb, reduce_to_8_bits
from .focal_length import check_focal as check_focal
from .focal_length import check_typed_focal as check_typed_focal
from .focal_length import compute_exif_focal
from .letterbox import ContentBox, find_content_box
from .panorama import check_projection

_SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "BMP": (".bmp", ".dib"),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pnm", ".pbm"),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "JPEG2000": (".jp2", ".j2k", ".jpf", ".jpx"),
}
IMAGE_SUFFIXES = (*(suffix for group in _SUFFIXES_BY_FORMAT.values() for suffix in group), ".heic", ".heif", ".hif")
MAX_PIXELS = 80_000_000

_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw")
"""Most of these are TIFF containers, in which Pillow would find only the thumbnail."""
_CODE_POINT_PATTERNS = {"AVIF": rb"(?s)colrnclx\0(.)\0(.)", "PNG": rb"(?s)\x00\x00\x00\x04cICP(.)(.)"}
"""The box and the chunk that hold the primaries and the transfer function. Pillow exposes neither."""
_HEADER_BYTES = 16_384


@dataclass(frozen=True)
class Photo:
    """A decoded image, with what is known about its camera."""

    pixels: np.ndarray
    """uint8 (H, W, 3) sRGB, upright."""
    focal: float | None = None
    """The focal length in pixels, from EXIF."""
    focal_detail: str | None = None
    """How `focal` was derived, for display."""
    focal_uncertainty: float = 0.0
    """An assumed standard deviation of log(`focal`). It is positive if the image had a crop of unknown size."""
    content_box: ContentBox | None = None
    """(left, top, right, bottom) of the picture inside letterbox or pillarbox bars. None if there are no bars."""

    @property
    def content(self) -> np.ndarray:
        """A view of `pixels` without the bars."""
        if self.content_box is None:
            return self.pixels
        left, top, right, bottom = self.content_box
        return self.pixels[top:bottom, left:right]


def read_photo(path: Path | str) -> Photo:
    """Decode an image file for prediction, with its EXIF focal length and its content box.

    Raises:
        DepthcalError: The file is missing, truncated, corrupt, too large, or a panorama.
    """
    with open_image(Path(path)) as image:
        tags = _read_exif_tags(image)
        pixels = _decode_pixels(image, Path(path))
        check_projection(pixels, tags, image.info.get("xmp", b""))
    box, (height, width) = find_content_box(pixels), pixels.shape[:2]
    focal = compute_exif_focal(tags, (box[2] - box[0], box[3] - box[1]) if box else (width, height))
    if focal is None:
        return Photo(pixels, content_box=box)
    return Photo(pixels, focal.pixels, focal.detail, focal.uncertainty, box)


def make_photo(image: Image.Image | np.ndarray) -> Photo:
    """Convert an in-memory image as `convert_to_rgb` does, and detect its content box. It has no focal length."""
    pixels = convert_to_rgb(image)
    return Photo(pixels, content_box=find_content_box(pixels))


def read_pixels(path: Path) -> np.ndarray:
    """Decode an image file to upright uint8 (H, W, 3) sRGB. A truncated file raises `DepthcalError`."""
    with open_image(path) as image:
        return _decode_pixels(image, path)


def read_size(path: Path) -> tuple[int, int]:
    """Return the upright (height, width) from the header."""
    with open_image(path) as image:
        return _get_upright_size(image)[::-1]


def read_focal(path: Path) -> float | None:
    """Return the focal length in pixels that the header's EXIF tags give, if any."""
    with open_image(path) as image:
        focal = compute_exif_focal(_read_exif_tags(image), _get_upright_size(image))
    return focal.pixels if focal else None


def read_orientation(path: Path) -> int:
    """Return the EXIF orientation, 1 to 8, that `read_pixels` applies to the stored pixels."""
    with open_image(path) as image:
        # pillow-heif applies the container's rotation, resets the tag and keeps its value under this key.
        orientation = image.info.get("original_orientation") or _read_header_exif(image).get(ExifTags.Base.Orientation)
    return int(orientation) if orientation and orientation in range(1, 9) else 1


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of an (H, W, ...) `array` that was stored with an EXIF `orientation` of 1 to 8."""
    if orientation >= 5:
        array = array.swapaxes(0, 1)
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def convert_to_rgb(image: Image.Image | np.ndarray) -> np.ndarray:
    """Convert to upright uint8 (H, W, 3) sRGB, compositing transparent pixels over white.

    Args:
        image: A PIL image, whose orientation and ICC profile are applied, or a grey, RGB or RGBA array of uint8,
            uint16, or floats in 0..1.
    """
    if not isinstance(image, Image.Image):
        return _convert_array(np.asarray(image))
    check_image_size(image.height, image.width, "The image")
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # convert() would clip 16 bits to white
        image = Image.fromarray(reduce_to_8_bits(np.asarray(image).clip(0, 65535).astype(np.uint16)))
    elif image.mode == "F":
        return _convert_array(np.asarray(image))
    color_mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if profile and isinstance(profile, bytes):
        image = apply_icc_profile(image if image.mode == color_mode else image.convert(color_mode), profile)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def check_image_size(height: int, width: int, name: object) -> None:
    """Raise `DepthcalError`, naming `name`, if the image is empty or has more than `MAX_PIXELS`."""
    if not 0 < height * width <= MAX_PIXELS:
        raise DepthcalError(
            f"{name} is {width}x{height}; the limit is 1 pixel to {MAX_PIXELS // 10**6} megapixels. Resize it."
        )


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image of a permitted size. Any error inside the block becomes a `DepthcalError` that names `path`."""
    if path.suffix.lower() in _RAW_SUFFIXES:
        raise DepthcalError(f"{path} is a camera raw file. Export it as JPEG or TIFF, keeping its EXIF metadata.")
    try:
        with _open_by_content(path) as image:
            check_image_size(image.height, image.width, path)
            try:
                yield image
            except DepthcalError as error:
                raise DepthcalError(f"{path}: {error}") from error
    except Image.DecompressionBombError as error:
        raise DepthcalError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Resize it.") from error
    except FileNotFoundError as error:
        raise DepthcalError(f"{path} does not exist.") from error
    except UnidentifiedImageError as error:
        raise DepthcalError(f"{path} is not an image in a supported format. Save it as PNG.") from error
    except DepthcalError:
        raise
    except Exception as error:  # Pillow's parsers raise arbitrary exception types on a corrupt header
        raise DepthcalError(f"{path} is corrupt or unreadable ({error}). Copy or save it again.") from error


def _open_by_content(path: Path) -> ImageFile.ImageFile:
    try:
        return Image.open(path, formats=tuple(_SUFFIXES_BY_FORMAT))
    except UnidentifiedImageError:
        import pillow_heif

        pillow_heif.register_heif_opener()
        return Image.open(path, formats=["HEIF"])


def _read_header_exif(image: Image.Image) -> Image.Exif:
    return Image.Image.getexif(image)  # the PNG plugin's override decodes all pixels first


def _read_exif_tags(image: Image.Image) -> dict[int, Any]:
    exif = _read_header_exif(image)
    return {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return (width, height). Pillow's size of a TIFF is upright already."""
    is_transposed = image.format != "TIFF" and _read_header_exif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size[::-1] if is_transposed else image.size


def _decode_pixels(image: ImageFile.ImageFile, path: Path) -> np.ndarray:
    color_space = _read_color_space(image, path)
    has_16_bit_color = image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in image.tile[:1])
    ImageOps.exif_transpose(image, in_place=True)
    # Pillow keeps the high byte of 16-bit colour, which is nearly 0 if a sensor's 10 to 14 bits were not scaled.
    if has_16_bit_color and (high_bytes := np.asarray(image)[..., :3]).max() < 64:
        image.paste(Image.fromarray(reduce_to_8_bits(high_bytes.astype(np.uint16) << 8 | _read_low_bytes(path))))
    if color_space is None or not color_space.needs_conversion:
        return convert_to_rgb(image)
    image.info.pop("icc_profile", None)  # code points take precedence
    return convert_to_srgb(convert_to_rgb(image), color_space)


def _read_low_bytes(path: Path) -> np.ndarray:
    """Return the upright low bytes of 16-bit colour samples, by decoding them with the opposite byte order."""

    def swap_byte_order(raw_mode: str) -> str:
        return raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")  # N, native, is little-endian

    with _open_by_content(path) as image:
        image.tile = [
            tile._replace(
                args=swap_byte_order(args) if isinstance(args, str) else (swap_byte_order(args[0]), *args[1:])
            )
            for tile in image.tile
            if (args := tile.args)
        ]
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)[..., :3]


def _read_color_space(image: Image.Image, path: Path) -> ColorSpace | None:
    """Return the colour space that a file declares by other means than an ICC profile."""
    if pattern := _CODE_POINT_PATTERNS.get(image.format or ""):
        with path.open("rb") as file:
            match = re.search(pattern, file.read(_HEADER_BYTES))
        return ColorSpace(ord(match[1]), ord(match[2])) if match else None
    if image.info.get("icc_profile"):
        return None
    if nclx := image.info.get("nclx_profile"):
        return ColorSpace(nclx["color_primaries"], nclx["transfer_characteristics"])
    with suppress(KeyError):  # cameras mark Adobe RGB with this interoperability index, and embed no profile
        is_uncalibrated = _read_exif_tags(image)[ExifTags.Base.ColorSpace] == 0xFFFF
        if is_uncalibrated and image.getexif().get_ifd(ExifTags.IFD.Interop)[ExifTags.Interop.InteropIndex] == "R03":
            return ADOBE_RGB
    return None


def _convert_array(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and array.shape[2:] not in ((3,), (4,)):
        raise DepthcalError(f"An image array must be (H, W), (H, W, 3) or (H, W, 4), not {array.shape}.")
    check_image_size(array.shape[0], array.shape[1], "The image")
    if array.dtype == np.uint16:
        array = reduce_to_8_bits(array)
    elif array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    elif array.dtype != np.uint8:
        raise DepthcalError(f"Pixels must be uint8, uint16 or floats in 0..1; these are {array.dtype}. Convert them.")
    return np.ascontiguousarray(array) if array.shape[2:] == (3,) else convert_to_rgb(Image.fromarray(array))

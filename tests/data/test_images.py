import io
import itertools
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from depthcal.data.depth_io import read_depth
from depthcal.data.image_io import (
    MAX_PIXELS,
    apply_orientation,
    check_focal,
    check_typed_focal,
    convert_to_rgb,
    read_focal,
    read_orientation,
    read_photo,
    read_pixels,
    read_size,
)
from depthcal.data.letterbox import find_content_box
from depthcal.demo.scenes import render_dataset
from depthcal.errors import DepthcalError


def generate_noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def write_image(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


UPRIGHT = np.kron(generate_noise(2, 3), np.ones((16, 16, 1), np.uint8))
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
"""What a camera stores under each EXIF orientation."""


def build_exif(orientation=1, millimetres=None):
    tags = Image.Exif()
    tags[0x0112] = orientation
    if millimetres is not None:
        tags.get_ifd(0x8769)[0xA405] = millimetres
    return tags


def compute_mean_error(pixels):
    return np.abs(pixels.astype(int) - UPRIGHT).mean()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    path = write_image(tmp_path / f"a{suffix}", STORED[orientation], exif=build_exif(orientation))
    assert compute_mean_error(read_photo(path).pixels) < 6
    assert read_size(path) == (32, 48)
    assert read_orientation(path) == orientation
    np.testing.assert_array_equal(apply_orientation(STORED[orientation], orientation), UPRIGHT)
    with Image.open(path) as image:
        assert compute_mean_error(convert_to_rgb(image)) < 6


@pytest.mark.parametrize("name", ["a.HEIC", "misnamed.jpg"])
def test_heic_is_rotated_once_and_keeps_its_focal_length(tmp_path, name):
    pillow_heif.from_pillow(Image.fromarray(STORED[6])).save(
        tmp_path / name, exif=build_exif(6, 26).tobytes(), quality=95
    )
    photo = read_photo(tmp_path / name)
    assert compute_mean_error(photo.pixels) < 6
    assert read_size(tmp_path / name) == (32, 48)
    assert photo.focal == pytest.approx(26 * np.hypot(32, 48) / 43.267, 1e-4)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("P", ".png"), ("CMYK", ".tif"), ("CMYK", ".jpg")])
def test_colour_modes_are_converted_to_rgb(tmp_path, mode, suffix):
    Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a{suffix}")
    assert compute_mean_error(read_photo(tmp_path / f"a{suffix}").pixels) <= (2 if suffix == ".jpg" else 0)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_grey_equals_8_bit_grey(tmp_path, name):
    grey = UPRIGHT[..., 0]
    for stored in (grey, grey.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read_photo(write_image(tmp_path / name, stored)).pixels, np.dstack([grey] * 3))


def test_transparent_pixels_are_white():
    assert (convert_to_rgb(np.zeros((2, 2, 4), np.uint8)) == 255).all()


def test_arrays_are_converted_or_refused():
    for array in (UPRIGHT / 255, UPRIGHT.astype(np.uint16) * 257, np.dstack([UPRIGHT, np.full((32, 48), 255, "u1")])):
        np.testing.assert_array_equal(convert_to_rgb(array), UPRIGHT)
    for array in (UPRIGHT.transpose(2, 0, 1), UPRIGHT * 1.0, UPRIGHT[:0], np.full((2, 2), np.nan)):
        with pytest.raises(DepthcalError):
            convert_to_rgb(array)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_file_is_named_in_the_error(tmp_path, suffix, fraction):
    path = write_image(tmp_path / f"cut{suffix}", generate_noise(64, 64))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(DepthcalError, match=f"cut{suffix}"):
        read_photo(path)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_oversized_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(write_image(tmp_path / "a.png", UPRIGHT).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    assert MAX_PIXELS > 8064 * 6048
    with pytest.raises(DepthcalError, match="80 megapixels"):
        read_photo(tmp_path / "a.png")


@pytest.mark.parametrize(("millimetres", "focal"), [(26, pytest.approx(3029, abs=1)), (0, None), (None, None)])
def test_35_mm_equivalent_gives_the_focal_length(tmp_path, millimetres, focal):
    Image.new("L", (4032, 3024)).save(tmp_path / "a.jpg", exif=build_exif(6, millimetres))
    assert read_focal(tmp_path / "a.jpg") == focal


def test_focal_length_in_millimetres_is_refused():
    check_focal(3000, 4000, 6000)
    with pytest.raises(DepthcalError, match="179-degree"):
        check_focal(18, 4000, 6000)
    with pytest.raises(DepthcalError, match="positive"):
        check_focal(float("nan"), 4000, 6000)


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".npy"])
@pytest.mark.filterwarnings("ignore")
def test_header_bit_flip_is_ignored_or_names_the_file(tmp_path, suffix):
    path, exif = tmp_path / f"frame{suffix}", Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Camera", ExifTags.Base.XResolution: 72.0})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 26
    if suffix == ".npy":
        np.save(path, np.ones((4, 6)))
    else:
        Image.new("RGB", (6, 4)).save(path, exif=exif.tobytes())
    original = path.read_bytes()
    for offset, bit in itertools.product(range(200), (1, 2, 4)):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ bit]) + original[offset + 1 :])
        try:
            read_depth(path, 1.0) if suffix == ".npy" else read_photo(path)
        except DepthcalError as error:
            assert str(path) in str(error)


def test_typed_focal_length_has_a_narrower_limit_than_a_calibration():
    for millimetres in (18, 50, 85):
        with pytest.raises(DepthcalError, match="degree field of view"):
            check_typed_focal(millimetres, 240, 320)
    check_focal(50, 240, 320)
    check_typed_focal(160 / np.tan(np.radians(60)), 240, 320)


def build_camera_exif(orientation=1, **tags):
    exif = build_exif(orientation)
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


RECORDED_SIZE = {"ExifImageWidth": 360, "ExifImageHeight": 240}
EQUIVALENT = RECORDED_SIZE | {"FocalLengthIn35mmFilm": 50}
SENSOR = RECORDED_SIZE | {"FocalLength": 50.0, "FocalPlaneXResolution": 254.0, "FocalPlaneResolutionUnit": 2}
"""Both describe a 50 mm lens on a 36x24 mm sensor with 10 pixels per millimetre: 500 pixels."""


@pytest.mark.parametrize("tags", [EQUIVALENT, SENSOR])
@pytest.mark.parametrize(
    ("size", "orientation", "expected_focal", "is_uncertain"),
    [
        ((360, 240), 1, 500, False),
        ((360, 240), 6, 500, False),
        ((240, 360), 1, 500, False),  # rotated by an editor
        ((180, 120), 1, 250, False),
        ((120, 180), 1, 250, False),
        ((240, 240), 1, 500, False),
        ((160, 240), 1, 500, False),  # a portrait crop with the sensor's aspect ratio
        ((360, 200), 8, 500, False),
        ((200, 200), 1, 500, True),
        ((60, 60), 1, 125, True),
    ],
)
def test_focal_length_follows_crops_and_resizes(tmp_path, tags, size, orientation, expected_focal, is_uncertain):
    Image.new("L", size).save(tmp_path / "a.jpg", exif=build_camera_exif(orientation, **tags))
    photo = read_photo(tmp_path / "a.jpg")
    assert photo.focal == read_focal(tmp_path / "a.jpg") == pytest.approx(expected_focal)
    assert (photo.focal_uncertainty > 0) == ("uncertain" in photo.focal_detail) == is_uncertain


@pytest.mark.parametrize(
    ("changes", "expected_focal"),
    [
        ({"FocalPlaneXResolution": 100.0, "FocalPlaneResolutionUnit": 3}, 500),
        ({"FocalPlaneXResolution": 10.0, "FocalPlaneResolutionUnit": 4}, 500),
        ({"FocalPlaneXResolution": 72.0}, None),  # a sensor 127 mm wide
        ({"FocalPlaneXResolution": 25400.0}, None),
        ({"FocalPlaneXResolution": 1016.0, "LensModel": "EF50mm"}, None),  # resized, with the pixel pitch unchanged
        ({"FocalPlaneResolutionUnit": 1}, None),
        ({"FocalLength": 0.0}, None),
    ],
)
def test_sensor_tags_are_used_only_if_the_sensor_is_possible(tmp_path, changes, expected_focal):
    Image.new("L", (360, 240)).save(tmp_path / "a.jpg", exif=build_camera_exif(**SENSOR | changes))
    assert read_focal(tmp_path / "a.jpg") == pytest.approx(expected_focal)


def test_crop_that_updated_the_recorded_size_uses_the_pixel_pitch_or_is_uncertain(tmp_path):
    for tags in (EQUIVALENT | SENSOR, EQUIVALENT):
        Image.new("L", (240, 240)).save(tmp_path / "a.jpg", exif=build_camera_exif(**tags | {"ExifImageWidth": 240}))
        photo = read_photo(tmp_path / "a.jpg")
        assert (photo.focal == pytest.approx(500)) == (photo.focal_uncertainty == 0) == ("FocalLength" in tags)


def decode_srgb(pixels):
    signal = pixels / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_icc_profile_is_converted_to_srgb(tmp_path, suffix):
    profile = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    path = write_image(tmp_path / f"a{suffix}", UPRIGHT[..., ::-1], icc_profile=profile, lossless=True)
    assert compute_mean_error(read_pixels(path)) < 0.5


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"corrupt"], ids=["srgb", "corrupt"])
def test_srgb_or_corrupt_profile_leaves_the_pixels_unchanged(tmp_path, profile):
    np.testing.assert_array_equal(read_pixels(write_image(tmp_path / "a.png", UPRIGHT, icc_profile=profile)), UPRIGHT)


@pytest.mark.parametrize("suffix", [".png", ".hif"])
def test_pq_still_is_tone_mapped(tmp_path, suffix):
    """The matrix is from ITU-R BT.2087, and the curve from SMPTE ST 2084, with SDR white at 203 cd/m²."""
    expected = UPRIGHT // 4 * 3 + 30
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    power = (decode_srgb(expected) @ to_bt2020.T * 0.0203) ** 0.15930
    stored = np.rint(255 * ((0.83594 + 18.85156 * power) / (1 + 18.6875 * power)) ** 78.84375).astype(np.uint8)
    path = tmp_path / f"a{suffix}"
    if suffix == ".png":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([9, 16, 0, 1]))
        write_image(path, stored, pnginfo=chunks)
    else:
        options = {"color_primaries": 9, "transfer_characteristics": 16, "quality": -1, "chroma": 444}
        pillow_heif.from_pillow(Image.fromarray(stored)).save(path, **options)
    assert np.abs(read_pixels(path).astype(int) - expected).mean() < 4


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_unscaled_sensor_samples_equal_the_8_bit_image(tmp_path, suffix, bit_depth):
    samples = UPRIGHT.astype(np.uint16) << (bit_depth - 8)
    np.testing.assert_array_equal(convert_to_rgb(samples), UPRIGHT)
    cv2.imwrite(tmp_path / f"colour{suffix}", samples[..., ::-1])
    np.testing.assert_array_equal(read_pixels(tmp_path / f"colour{suffix}"), UPRIGHT)
    grey = read_pixels(write_image(tmp_path / f"grey{suffix}", samples[..., 1]))
    np.testing.assert_array_equal(grey[..., 0], UPRIGHT[..., 1])


def test_dark_image_widened_to_16_bits_stays_dark():
    np.testing.assert_array_equal(convert_to_rgb((UPRIGHT // 20).astype(np.uint16) * 257), UPRIGHT // 20)


@pytest.mark.parametrize(
    ("options", "projection"),
    [
        ({"xmp": b'<rdf:Description GPano:ProjectionType="equirectangular"/>'}, "equirectangular"),
        ({"xmp": b"<GPano:ProjectionType>cylindrical</GPano:ProjectionType>"}, "cylindrical"),
        ({"exif": build_camera_exif(CustomRendered=6)}, "cylindrical"),
        ({"exif": build_camera_exif(UserComment=b"ASCII\0\0\0Projection: Mercator (5)")}, "mercator"),
    ],
)
def test_tagged_panorama_is_refused_for_prediction(tmp_path, options, projection):
    path = write_image(tmp_path / "a.jpg", UPRIGHT, **options)
    with pytest.raises(DepthcalError, match=f"a.jpg.*{projection} projection"):
        read_photo(path)
    assert read_pixels(path).shape == UPRIGHT.shape


def test_untagged_sphere_is_refused_and_a_wide_pinhole_image_is_not(tmp_path):
    latitude, longitude = np.meshgrid(np.linspace(-1, 1, 256) * np.pi / 2, np.arange(512) / 256 * np.pi, indexing="ij")
    rays = np.dstack([np.cos(latitude) * np.sin(longitude), np.sin(latitude), np.cos(latitude) * np.cos(longitude)])
    sphere = (127 + 127 * rays).astype(np.uint8)
    with pytest.raises(DepthcalError, match="equirectangular"):
        read_photo(write_image(tmp_path / "a.png", sphere))
    assert read_photo(write_image(tmp_path / "a.png", sphere[64:192, :256])).pixels.shape == (128, 256, 3)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = render_dataset(tmp_path_factory.mktemp("scenes") / "rooms", "rooms", 3, 1, (96, 128))
    images = [np.asarray(Image.open(path)) for path in sorted(root.rglob("*.[jp][pn]g"))]
    images = [image for image in images if image.ndim == 3]
    assert len(images) >= 3
    return images


def compress_as_jpeg(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=60)
    return np.asarray(Image.open(buffer))


@pytest.mark.parametrize("degrade", [np.asarray, compress_as_jpeg, lambda pixels: pixels // 6 + 16])
@pytest.mark.parametrize(("top", "left"), [(19, 0), (0, 21), (19, 21), (0, 150)])
def test_black_bars_are_detected(scenes, degrade, top, left):
    for scene in scenes:
        padded = np.pad(scene, ((top, top), (left, left), (0, 0)))
        assert find_content_box(degrade(padded)) == (left, top, left + 128, top + 96)


def test_white_off_centre_and_subtitled_bars_are_detected(scenes):
    scene = scenes[0].clip(30, 200)
    assert find_content_box(np.pad(scene, ((20, 20), (0, 0), (0, 0)), constant_values=255)) == (0, 20, 128, 116)
    padded = np.pad(scene, ((20, 40), (0, 0), (0, 0)))
    padded[130:138, 30:100:2] = 255
    assert find_content_box(padded) == (0, 20, 128, 116)


def test_dark_scenes_and_thin_white_borders_have_no_bars(scenes):
    rows, columns = np.meshgrid(np.linspace(-1, 1, 96), np.linspace(-1, 1, 128), indexing="ij")
    black_sky, black_wall, vignette = rows > -0.3, columns > -0.5, 1 - 1.6 * (rows**2 + columns**2)
    gains = (black_sky, black_wall, vignette, 1 - 2 * rows**2, black_sky * (0.8 - rows), rows * 0 + 0.05, rows * 0)
    for scene in scenes:
        for gain in gains:
            assert find_content_box((scene * gain.clip(0, 1)[..., None]).astype(np.uint8)) is None
        assert find_content_box(np.pad(scene, ((2, 2), (2, 2), (0, 0)), constant_values=255)) is None


def test_camera_jpeg_in_adobe_rgb_is_converted_without_a_profile(tmp_path):
    """sRGB red is (219, 0, 0) in Adobe RGB (1998)."""
    exif = build_camera_exif(ColorSpace=0xFFFF)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.IFD.Interop] = {ExifTags.Interop.InteropIndex: "R03"}
    Image.new("RGB", (16, 16), (219, 0, 0)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.jpg")[8, 8], (255, 0, 0), atol=3)

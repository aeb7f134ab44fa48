import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from depthcal.predict import Outputs, PredictConfig, predict_files
from depthcal.predict.video_io import open_video
from tests.predict.fakes import compute_expected_depth, create_prediction_from_depth, generate_image
from tests.predict.files import read_sidecar, write_video


def decode_frames(path):
    with open_video(path) as video:
        return [pixels for _, pixels in video.frames]


def decode_preview(path):
    with av.open(path) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return [(frame.time, frame.to_ndarray(format="rgb24").astype(int)) for frame in file.decode(stream)]


def test_each_shot_is_captioned_once_and_the_preview_keeps_the_timing(cli, fake_predictor):
    first, second = generate_image(49, 65), generate_image(49, 65, seed=1)
    write_video("clip.mov", [first] * 6 + [second] * 5)
    result = cli("predict", "clip.mov", "--out", "out", "--every", 2)
    assert "6 frames in 2 shot" in result.stdout
    shots = read_sidecar("out/clip")["shots"]
    assert [(shot["first_frame"], shot["caption"]) for shot in shots] == [(0, "Scene 1."), (6, "Scene 2.")]
    assert fake_predictor.calls.described == 2
    np.testing.assert_allclose(np.load("out/clip.frames/000004.npy"), compute_expected_depth(first), rtol=1e-5)
    np.testing.assert_allclose(np.load("out/clip.frames/000010.npy"), compute_expected_depth(second), rtol=1e-5)
    assert [time for time, _ in decode_preview("out/clip.preview.mp4")] == pytest.approx(
        np.arange(6) * 2 * 1001 / 30000
    )


def test_background_keeps_its_depth_and_colour_when_a_near_object_enters(cli, fake_predictor):
    wall = generate_image(96, 128)
    wall[..., 0] = 60
    frames = [wall.copy() for _ in range(12)]
    for i, frame in enumerate(frames):
        frame[:, : 8 * i] = 255
    write_video("clip.mov", frames)
    assert cli("predict", "clip.mov", "--out", "out", "--caption", "A wall.").exit_code == 0
    assert fake_predictor.calls.described == 0
    np.testing.assert_allclose(np.load("out/clip.frames/000011.npy"), compute_expected_depth(frames[11]), rtol=1e-3)
    preview = np.stack([pixels for _, pixels in decode_preview("out/clip.preview.mp4")])
    assert np.ptp(preview[:, 48, 120], axis=0).max() <= 4
    assert np.abs(preview[-1, 48, 4] - preview[-1, 48, 120]).max() > 100


@pytest.mark.integration
def test_memory_does_not_grow_with_the_frame_count(tmp_path, fake_predictor):
    write_video(tmp_path / "clip.mov", [generate_image(96, 128)] * 1000)
    resident = {}

    def record_memory(label, done, total):
        if done in (50, 1000):
            resident[done] = psutil.Process().memory_info().rss

    predict_files(
        PredictConfig([tmp_path / "clip.mov"], tmp_path / "out", outputs=Outputs(preview=False)), record_memory
    )
    assert resident[1000] < resident[50] + 10e6  # the frames alone are 37 MB


def test_corrupt_video_fails_alone(cli, fake_predictor):
    write_video("good.mov", [generate_image()] * 2)
    Path("bad.mp4").write_bytes(Path("good.mov").read_bytes()[:300])
    result = cli("predict", ".", "--out", "out")
    assert (result.exit_code, Path("out/good.json").exists()) == (1, True)
    assert "bad.mp4 is corrupt" in result.stderr


def test_truncated_matroska_file_fails(cli, fake_predictor):
    write_video("whole.mkv", [generate_image()] * 90, "ffv1", "bgr0")
    data = Path("whole.mkv").read_bytes()
    Path("cut.mkv").write_bytes(data[: len(data) // 3])
    result = cli("predict", ".", "--out", "out", "--every", 30)
    assert (result.exit_code, Path("out/whole.json").exists(), Path("out/cut.json").exists()) == (1, True, False)
    assert "of its 3.0 s" in result.stderr


def test_metadata_that_is_not_utf8_is_ignored(cli, fake_predictor):
    write_video("clip.mov", [generate_image()] * 2)
    data = Path("clip.mov").read_bytes()
    assert b"VideoHandler" in data
    Path("clip.mov").write_bytes(data.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert "2 frames" in cli("predict", "clip.mov", "--out", "out").stdout


def test_rerun_removes_the_earlier_frames_and_keeps_user_files(cli, fake_predictor):
    write_video("clip.mov", [generate_image()] * 3)
    cli("predict", "clip.mov", "--out", "out", "--ply")
    Path("out/clip.frames/labels.json").write_text("[]")
    assert cli("predict", "clip.mov", "--out", "out", "--every", 2, "--no-preview").exit_code == 0
    remaining_names = sorted(path.name for path in Path("out").rglob("*") if path.is_file())
    assert remaining_names == ["000000.json", "000000.npy", "000002.json", "000002.npy", "clip.json", "labels.json"]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(degrees, is_mirrored, tmp_path):
    """FFmpeg defines the matrix as a counterclockwise rotation followed by the flip."""
    stored = np.rot90(generate_image()[:, ::-1] if is_mirrored else generate_image(), -degrees // 90)
    path = tmp_path / "clip.mov"
    write_video(path, [stored] * 2, configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    np.testing.assert_array_equal(decode_frames(path), [generate_image()] * 2)


@pytest.mark.parametrize("degrees", [0, 90])
def test_anamorphic_video_is_resampled_to_square_pixels(degrees, tmp_path):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    write_video(tmp_path / "clip.mp4", [generate_image(96, 96)], "libx264", "yuv444p", configure=configure_stream)
    (frame,) = decode_frames(tmp_path / "clip.mp4")
    assert np.median(np.abs(frame.astype(int) - np.rot90(generate_image(96, 128), degrees // 90))) <= 4


@pytest.mark.parametrize(("transfer", "white_signal"), [(16, 0.58), (18, 0.75)])
def test_hdr_video_is_tone_mapped(transfer, white_signal, tmp_path):
    """ITU-R BT.2408, table 1: an 18% grey card is at 38% in PQ and in HLG. It is 26 cd/m², 100 of 255 in sRGB."""

    def configure_stream(stream):
        codec = stream.codec_context
        codec.color_primaries, codec.color_trc = 9, transfer

    grey = np.full((48, 64, 3), round(0.38 * 255), np.uint8)
    grey[:, 32:] = round(white_signal * 255)
    write_video(tmp_path / "clip.mkv", [grey], "ffv1", "gbrp10le", configure=configure_stream)
    (frame,) = decode_frames(tmp_path / "clip.mkv")
    np.testing.assert_allclose(frame[:, :32], 100, atol=3)
    assert frame[:, 32:].min() > 235


def test_spherical_video_is_refused(cli, fake_predictor):
    """Spherical Video V1 metadata is a `uuid` box in the track."""
    write_video("clip.mp4", [generate_image()], "libx264", "yuv420p")
    tags = {"Spherical": "true", "Stitched": "true", "StitchingSoftware": "x", "ProjectionType": "equirectangular"}
    payload = bytes.fromhex("ffcc8263f8554a938814587a02521fdd")
    payload += "".join(f"<GSpherical:{key}>{value}</GSpherical:{key}>" for key, value in tags.items()).encode()
    box = struct.pack(">I4s", 8 + len(payload), b"uuid") + payload
    data = bytearray(Path("clip.mp4").read_bytes())
    for name in (b"moov", b"trak"):
        offset = data.rindex(name) - 4
        (size,) = struct.unpack_from(">I", data, offset)
        struct.pack_into(">I", data, offset, size + len(box))
    Path("clip.mp4").write_bytes(data[: offset + size] + box + data[offset + size :])
    assert "equirectangular projection" in cli("predict", "clip.mp4", "--out", "out").stderr


def test_pillarbox_bars_have_no_depth_even_in_black_frames(cli, fake_predictor):
    frame = np.pad(generate_image(), ((0, 0), (16, 16), (0, 0)))
    write_video("clip.mov", [frame * 0, frame, frame * 0, generate_image(48, 96)])
    assert cli("predict", "clip.mov", "--out", "out").exit_code == 0
    boxes = [read_sidecar(f"out/clip.frames/{index:06d}")["content_box"] for index in range(4)]
    assert boxes == [[16, 0, 80, 48]] * 3 + [None]
    np.testing.assert_allclose(
        np.load("out/clip.frames/000001.npy")[:, 16:80], compute_expected_depth(generate_image()), rtol=1e-5
    )


@pytest.mark.parametrize(("far_depth", "units_per_metre"), [(60.0, 1000), (80.0, 256)])
def test_all_frames_share_the_png_unit_of_the_farthest(cli, fake_predictor, monkeypatch, far_depth, units_per_metre):
    depths = np.array([2.0, far_depth, 3.0])[:, None, None] * np.ones((48, 64))
    depths[2, :8] = 1000  # out of range

    def stream_depths(frames, *_, **__):
        return (create_prediction_from_depth(depth) for _, depth in zip(frames, depths, strict=True))

    monkeypatch.setattr(fake_predictor, "stream", stream_depths)
    write_video("clip.mov", [generate_image()] * 3)
    assert cli("predict", "clip.mov", "--out", "out", "--png").exit_code == 0
    assert read_sidecar("out/clip")["png_units_per_metre"] == units_per_metre
    for index, depth in enumerate(np.where(depths < 1000, depths, 0)):
        sidecar = read_sidecar(f"out/clip.frames/{index:06d}")
        assert sidecar["png_units_per_metre"] == units_per_metre
        assert {"depth", "png"} <= sidecar["files"].keys()
        np.testing.assert_array_equal(Image.open(f"out/clip.frames/{index:06d}.depth.png"), depth * units_per_metre)


def test_user_file_with_a_frames_name_is_not_replaced(cli, fake_predictor):
    write_video("clip.mov", [generate_image()] * 2)
    Path("out/clip.frames").mkdir(parents=True)
    Path("out/clip.frames/000001.npy").write_text("mine")
    assert "000001.npy already exists" in cli("predict", "clip.mov", "--out", "out").stderr
    assert [path.read_text() for path in Path("out/clip.frames").iterdir()] == ["mine"]

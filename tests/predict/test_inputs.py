"""The `predict` command on users' files, with a fake model."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from depthcal.predict import ModelConfig, PredictConfig, predict_files
from tests.predict import fakes
from tests.predict.fakes import compute_expected_depth, generate_image
from tests.predict.files import list_depth_files, read_sidecar, write_photo, write_video

pytestmark = pytest.mark.usefixtures("fake_predictor")


def test_all_eight_exif_orientations_give_the_upright_result(cli):
    upright = generate_image()
    transposed = upright.transpose(1, 0, 2)
    stored = upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]
    stored += transposed, transposed[::-1], transposed[::-1, ::-1], transposed[:, ::-1]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        write_photo(f"in/{orientation}.png", pixels, exif=exif)
    assert cli("predict", "in", "--out", "out").exit_code == 0
    for orientation in range(1, 9):
        np.testing.assert_allclose(np.load(f"out/{orientation}.npy"), compute_expected_depth(upright), rtol=1e-5)


def test_all_colour_modes_match_their_rgb_equivalent(cli):
    rgb = Image.fromarray(generate_image())
    grey = np.asarray(rgb.convert("L"))
    write_photo("in/rgb.png")
    write_photo("in/grey.png", grey)
    write_photo("in/deep.png", grey.astype(np.uint16) * 257)
    rgb.convert("RGBA").save("in/rgba.png")
    rgb.quantize().save("in/palette.png")
    rgb.convert("CMYK").save("in/cmyk.jpg", quality=100)
    pillow_heif.from_pillow(rgb).save("in/phone.heic", quality=-1, chroma=444)
    assert cli("predict", "in", "--out", "out").exit_code == 0
    for name, reference in {"rgba": "rgb", "palette": "rgb", "deep": "grey"}.items():
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), np.load(f"out/{reference}.npy"))
    for name in ("cmyk", "phone"):
        np.testing.assert_allclose(np.load(f"out/{name}.npy"), compute_expected_depth(generate_image()), rtol=0.05)


def test_depth_maps_in_a_directory_are_skipped_unless_given_explicitly(cli):
    millimetres = np.full((48, 64), 2000, np.uint16)
    for name in ("in/sync_depth_1.png", "in/Depth/2.png", "in/thermal.png"):
        write_photo(name, millimetres)
    write_photo("in/depth of field.png")
    assert "Skipped 2 depth, confidence or mask map(s)" in cli("predict", "in", "--out", "out").stderr
    assert list_depth_files("out") == ["depth of field.npy", "thermal.npy"]
    assert cli("predict", "in/sync_depth_1.png", "--out", "named").exit_code == 0


def test_corrupt_file_fails_alone_in_a_directory_with_hidden_files_and_link_cycles(cli):
    for seed, name in enumerate(["a.jpg", "a.png", "B.JPG", "cut.jpg", "sub/é 1.png", "z.png"]):
        write_photo(f"in/{name}", generate_image(seed=seed))
    Path("in/._a.jpg").write_bytes(b"\0\5\26\7")
    Path("in/notes.txt").write_text("Not a photo.")
    Path("in/cut.jpg").write_bytes(Path("in/cut.jpg").read_bytes()[:-200])
    Path("in/sub/loop").symlink_to("..")
    for out in ("in/out", "in/out", "in/again"):
        result = cli("predict", "in", "--out", out, "--png")
        assert result.exit_code == 1
        assert "cut.jpg" in result.stderr
        assert "Wrote 5 of 6" in result.stdout
        assert list_depth_files(out) == ["B.npy", "a.jpg.npy", "a.png.npy", "sub/é 1.npy", "z.npy"]
    np.testing.assert_allclose(np.load("in/out/a.png.npy"), compute_expected_depth(generate_image(seed=1)), rtol=1e-5)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["x/a.png", "y/a.png"], ["x/a.npy", "y/a.npy"]),
        (["x/a.png", "y/b.png", "x/a.png"], ["a.npy", "b.npy"]),
        (["a.png", "a.near.png"], ["a.near.png.npy", "a.png.npy"]),
        (["x/a.png", "y/A.png"], ["A.png~2.npy", "a.png.npy"]),
    ],
)
def test_output_stems_do_not_collide(cli, files, expected):
    for name in files:
        write_photo(name)
    assert cli("predict", *files, "--out", "out").exit_code == 0
    assert list_depth_files("out") == expected


def test_output_into_the_input_directory_preserves_user_files_and_is_not_read_as_input(cli):
    write_photo("a.png")
    write_photo("b.png")
    Path("b.json").write_text('{"labels": []}')
    result = cli("predict", ".", "--out", ".", "--png")
    assert (result.exit_code, list_depth_files("."), read_sidecar("b")) == (1, [], {"labels": []})
    assert "b.json already exists" in result.stderr
    Path("b.json").unlink()
    for _ in range(2):
        assert (cli("predict", ".", "--out", ".", "--png").exit_code, list_depth_files(".")) == (0, ["a.npy", "b.npy"])


def test_rerun_removes_outputs_that_are_no_longer_requested(cli):
    write_photo("a.png")
    cli("predict", "a.png", "--out", "out", "--png", "--ply", "--bounds")
    assert cli("predict", "a.png", "--out", "out", "--distance", "5,5,1").exit_code == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.json", "a.npy", "a.preview.jpg"]


@pytest.mark.parametrize("name", ["a.mask.png", "a.ply"])
def test_rerun_does_not_overwrite_an_unlisted_file(cli, name):
    write_photo("a.png")
    cli("predict", "a.png", "--out", "out")
    Path("out", name).write_text("mine")
    assert f"{name} already exists" in cli("predict", "a.png", "--out", "out", "--ply").stderr
    assert Path("out", name).read_text() == "mine"


def test_result_of_another_input_with_the_same_name_is_replaced_only_if_that_input_is_gone(cli):
    write_photo("monday/a.png")
    write_photo("friday/a.png")
    cli("predict", "monday", "--out", "out")
    assert "would replace it" in cli("predict", "friday", "--out", "out").stderr
    Path("monday").rename("moved")
    assert cli("predict", "moved", "--out", "out").exit_code == 0


def test_string_is_one_input_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photo("a.png")
    assert list(predict_files(PredictConfig("a.png", "out")).sidecars) == [tmp_path / "a.png"]


def test_ground_truth_in_the_output_directory_is_not_replaced(cli):
    write_photo("cam/rgb/a.png")
    write_photo("cam/rgb/b.png")
    Path("cam/depth").mkdir()
    np.save("cam/depth/b.npy", [7.0])
    result = cli("predict", "cam/rgb", "--out", "cam/depth")
    assert (result.exit_code, list_depth_files("cam/depth"), np.load("cam/depth/b.npy").tolist()) == (
        1,
        ["b.npy"],
        [7.0],
    )
    assert "b.npy already exists" in result.stderr


@pytest.mark.integration
@pytest.mark.parametrize(("width", "height"), [(1280, 720), (8064, 6048), (12000, 1000)])
def test_output_has_the_inputs_size_in_bounded_memory(cli, width, height):
    Image.new("RGB", (width, height), "red").save("a.jpg")
    tracemalloc.start()
    result = cli("predict", "a.jpg", "--out", "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.exit_code == 0
    assert np.load("out/a.npy", mmap_mode="r").shape == (height, width)
    assert peak < 8 * width * height + 60e6


def test_image_below_the_minimum_size_is_refused_by_name(cli):
    write_photo("dot.png", generate_image(5, 5))
    result = cli("predict", "dot.png", "--out", "out")
    assert result.exit_code == 1
    assert "dot.png: The image is 5x5" in result.stderr


def test_captions_come_from_the_file_then_the_option_then_the_captioner(cli, fake_predictor):
    for name in ("a", "sub/b", "c"):
        write_photo(f"set/rgb/{name}.png")
    lines = [{"image": "rgb/a.png", "captions": ["First.", "Second."]}, {"image": "sub/b.png", "captions": ["Sub."]}]
    Path("set/captions.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def predict_captions(*options):
        assert cli("predict", "set/rgb", "--out", "out", *options).exit_code == 0
        return [read_sidecar(f"out/{name}")["caption"] for name in ("a", "sub/b", "c")]

    assert predict_captions("--caption", "All.") == ["All."] * 3
    assert predict_captions("--captions", "set/captions.jsonl", "--caption", "Rest.") == ["First.", "Sub.", "Rest."]
    assert fake_predictor.calls.described == 0
    assert predict_captions("--captions", "set/captions.jsonl") == ["First.", "Sub.", "Scene 1."]
    assert read_sidecar("out/c")["models"]["captioner"]["source"] == "counter"
    assert (
        "caption for no input"
        in cli("predict", "set/rgb/c.png", "--out", "o", "--captions", "set/captions.jsonl").stderr
    )


def test_options_reach_the_sidecar(cli):
    write_photo("a.png")
    options = ("--focal", "70,72,30,25", "--distance", "10,20,1.5", "--ply", "--bounds", "--no-preview")
    assert "scale fitted" in cli("predict", "a.png", "--out", "out", *options).stdout
    assert np.load("out/a.npy")[20, 10] == pytest.approx(1.5)
    assert (
        read_sidecar("out/a")["camera"].items() >= {"fx": 70, "fy": 72, "cx": 30, "cy": 25, "source": "given"}.items()
    )
    assert sorted(read_sidecar("out/a")["files"].values()) == ["a.far.npy", "a.near.npy", "a.npy", "a.ply"]


def test_out_of_distribution_photos_and_truncated_captions_are_flagged(cli, monkeypatch):
    monkeypatch.setattr(ModelConfig, "load", lambda config: fakes.create_predictor(novelty=1.3))
    write_photo("street.png")
    result = cli("predict", "street.png", "--out", "out", "--caption", "A long street. " * 10)
    assert result.exit_code == 0
    assert "Out of distribution" in result.stderr
    assert "was truncated: street.png" in result.stderr
    assert read_sidecar("out/street")["flags"] == {
        "unlike_training_data": True,
        "out_of_range_share": 0,
        "caption_cut": True,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty"], "Found no photo"),
        (["a.png", "--caption", " "], "caption is empty"),
        (["a.png", "--focal", "1,2"], "is not F|FX,FY,CX,CY"),
        (["a.png", "--focal", "60", "--focal-35mm", "26"], "not both"),
        (["a.png", "--focal-35mm", "nan"], "must be a positive number"),
        (["a.png", "--depth-scale", "1000"], "unit of --sparse-depth"),
        (["a.png", "--measure", "1,2,3"], "is not COLUMN,ROW|"),
        (["a.png", "--distance", "1,2,far"], "not a valid float"),
    ],
)
def test_invalid_arguments_are_refused_before_any_model_loads(cli, monkeypatch, arguments, message):
    monkeypatch.setattr(ModelConfig, "load", lambda config: pytest.fail("loaded"))
    write_photo("a.png")
    Path("empty").mkdir()
    result = cli("predict", *arguments, "--out", "out")
    assert result.exit_code != 0
    assert message in result.stderr


def test_less_common_suffixes_are_read_and_other_files_are_counted(cli):
    for name in ("a.jfif", "b.JPE", "c.mpo"):
        write_photo(f"in/{name}", format="JPEG")
    write_photo("in/d.gif")
    write_photo("in/e.jp2")
    pillow_heif.from_pillow(Image.fromarray(generate_image())).save("in/f.hif")
    for name, container in (("g.MTS", "mpegts"), ("h.3gp", "3gp"), ("i.flv", "flv")):
        write_video(
            f"in/{name}", [generate_image(seed=seed) for seed in range(4)], "libx264", "yuv420p", container=container
        )
    Path("in/script.ts").write_text("export const answer = 42;")
    Path("in/photo.dng").write_bytes(b"II*\0")
    os.mkfifo("in/pipe.jpg")
    result = cli("predict", "in", "--out", "out", "--no-preview")
    assert "Wrote 9 of 9" in result.stdout
    assert "3 other file(s) skipped" in result.stdout
    assert "Skipped 3 file(s) of an unsupported type" in result.stderr
    assert read_sidecar("out/g.frames/000000")["seconds"] == 0
    assert "camera raw file" in cli("predict", "in/photo.dng", "--out", "out").stderr


def test_only_colour_images_of_a_scan_are_predicted(cli):
    grey = generate_image()[..., 0]
    write_photo("scan/frame_00000.jpg")
    write_photo("scan/masked ball/greyscale.png", grey)
    write_photo("scan/depth_test/rgb.png")
    for name in ("confidence/000000.png", "conf_00000.png", "masks/0.png", "depth_00000.png"):
        write_photo(f"scan/{name}", grey)
    write_photo("scan/depth_vis/000000.png")
    write_video("scan/depth.mov", [generate_image()])
    assert "6 other file(s) skipped" in cli("predict", "scan", "--out", "out").stdout
    assert list_depth_files("out") == ["depth_test/rgb.npy", "frame_00000.npy", "masked ball/greyscale.npy"]


def test_letterboxed_photo_has_the_depth_of_its_content_and_none_on_the_bars(cli):
    write_photo("a.png", np.pad(generate_image(), ((12, 12), (0, 0), (0, 0))))
    assert "64x48 picture inside bars" in cli("predict", "a.png", "--out", "out", "--png").stdout
    depth = np.load("out/a.npy")
    np.testing.assert_allclose(depth[12:60], compute_expected_depth(generate_image()), rtol=1e-5)
    assert np.isnan(depth[:12]).all()
    np.testing.assert_array_equal(np.asarray(Image.open("out/a.depth.png")) == 0, np.isnan(depth))
    assert read_sidecar("out/a")["content_box"] == [0, 12, 64, 60]


def test_summary_states_the_origin_of_the_focal_length(cli):
    write_photo("a.png", generate_image(240, 320))
    assert "focal length 300 px (estimated)" in cli("predict", "a.png", "--out", "out").stdout
    # The diagonal is 400 pixels, and that of the 35 mm frame is 43.27 mm.
    assert "462 px (given)" in cli("predict", "a.png", "--out", "out", "--focal-35mm", 50).stdout
    assert "145-degree field of view" in cli("predict", "a.png", "--out", "out", "--focal", 50).stderr


def test_directory_runs_in_batches_and_an_invalid_photo_fails_alone(cli, fake_predictor):
    for index in range(10):
        write_photo(f"in/{index}.png", generate_image(seed=index))
    assert cli("predict", "in", "--out", "out", "--no-preview").exit_code == 0
    assert fake_predictor.calls.batch_sizes == [8, 2]
    write_photo("in/3.png", generate_image(32, 32))
    result = cli("predict", "in", "--out", "out", "--no-preview", "--distance", "40,40,2")
    assert "Wrote 9 of 10" in result.stdout
    assert "3.png: Column 40, row 40 is outside" in result.stderr
    assert np.load("out/4.npy")[40, 40] == pytest.approx(2)


def test_summary_distinguishes_equal_names_and_counts_omitted_lines(cli, monkeypatch):
    monkeypatch.setattr("depthcal.commands.predict._MAX_SUMMARY_COUNT", 3)
    for name in ("a/1.png", "a/2.png", "b/1.png", "b/3.png"):
        write_photo(f"in/{name}")
    *summaries, remainder, _ = cli("predict", "in", "--out", "out").stdout.splitlines()
    labels = [line.split(": ")[0] for line in summaries]
    assert labels == [os.path.abspath("in/a/1.png"), "2.png", os.path.abspath("in/b/1.png")]
    assert "and 1 more" in remainder

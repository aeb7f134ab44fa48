"""The `predict` options that take relative depth, range measurements and pixel coordinates."""

from pathlib import Path

import numpy as np
import OpenEXR
import pytest
from PIL import Image

from depthcal.errors import DepthcalError
from depthcal.predict.depth_inputs import read_points
from tests.predict.fakes import compute_expected_depth, generate_image
from tests.predict.files import read_sidecar, write_photo, write_video

pytestmark = pytest.mark.usefixtures("fake_predictor")


def generate_map(seed=0):
    """Metric inverse depth is (map + 3) / 20."""
    return (20 / compute_expected_depth(generate_image(seed=seed)) - 3).astype(np.float32)


def write_map(path, values):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".npz":
        np.savez(path, disparity=values, focal=500)
    elif path.suffix == ".exr":
        OpenEXR.File({}, {"Y": values}).write(str(path))
    else:
        Image.fromarray(((values + 3) * 5000).astype(np.uint16) if path.suffix == ".png" else values).save(path)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".png", ".pfm", ".exr", ".tiff"])
def test_relative_depth_file_is_aligned_and_recorded(cli, suffix):
    write_photo("a.png")
    write_map(f"map{suffix}", generate_map())
    assert (
        "relative depth aligned" in cli("predict", "a.png", "--out", "out", "--relative-depth", f"map{suffix}").stdout
    )
    np.testing.assert_allclose(np.load("out/a.npy"), compute_expected_depth(generate_image()), rtol=2e-3)
    sidecar = read_sidecar("out/a")
    expected = (1e-5, 0) if suffix == ".png" else (0.05, 0.15)
    assert (sidecar["alignment"]["scale"], sidecar["alignment"]["shift"]) == pytest.approx(expected, 0.01, 1e-4)
    assert Path(sidecar["relative_depth"]).name == f"map{suffix}"


def test_maps_in_a_directory_are_matched_by_name_and_invalid_ones_fail_alone(cli):
    names = {"a": "a-dpt_large.pfm", "a_b": "a_b.npy", "a_1": "a_1_depth.png", "sub/a": "sub/a.png.npy"}
    for seed, (photo_name, map_name) in enumerate(names.items()):
        write_photo(f"in/{photo_name}.png", generate_image(seed=seed))
        write_map(f"in/maps/{map_name}", generate_map(seed))
    write_photo("in/maps/a-dpt_large.png")  # a colour preview beside the values
    for name in ("missing", "inverted", "ambiguous"):
        write_photo(f"in/{name}.png")
    for name in ("inverted", "ambiguous_small", "ambiguous_large"):
        write_map(f"in/maps/{name}.npy", -generate_map())
    command = ("predict", "in", "--out", "out", "--relative-depth", "in/maps")
    result = cli(*command)
    assert "Wrote 4 of 7" in result.stdout
    assert all(text in result.stderr for text in ("has no file for this photo", "both match", "inverted.png: "))
    for photo_name, map_name in names.items():
        assert read_sidecar(f"out/{photo_name}")["relative_depth"].endswith(map_name)
    write_map("in/maps/a_b.npy", 2 * generate_map(1))
    assert "3 already up to date" in cli(*command).stdout
    assert "is one file" in cli(*command[:-1], "in/maps/a_b.npy").stderr


def test_video_takes_one_map_per_frame_in_numeric_order(cli):
    write_video("clip.mov", [generate_image()] * 11)
    for index in range(11):
        write_map(f"maps/clip/{index + 1}.npy", (index + 1) * generate_map())
    command = ("predict", "clip.mov", "--out", "out", "--relative-depth", "maps", "--every", 5)
    assert cli(*command).exit_code == 0
    scales = [read_sidecar(f"out/clip.frames/{index:06d}")["alignment"]["scale"] for index in (0, 5, 10)]
    assert scales == pytest.approx([0.05, 0.05 / 6, 0.05 / 11], 0.01)
    Path("maps/clip/11.npy").unlink()
    assert "not the number of frames" in cli(*command).stderr
    assert "photos only" in cli("predict", "clip.mov", "--out", "out", "--measure", "1,2").stderr


def test_sparse_depth_map_table_and_distances_fix_the_scale(cli):
    write_photo("a.png")
    expected = 2 * compute_expected_depth(generate_image())
    points = [f"{column},{row},{expected[row, column]}" for row in range(4, 48, 8) for column in range(4, 64, 8)]
    Path("points.csv").write_text("\n".join(points))
    millimetres = np.zeros((48, 64), np.uint16)
    millimetres[4::8, 4::8] = 1000 * expected[4::8, 4::8]
    write_photo("lidar.png", millimetres)
    for options in (
        ["--sparse-depth", "lidar.png", "--depth-scale", 1000],
        ["--sparse-depth", "points.csv"],
        [f"--distance={point}" for point in points],
    ):
        assert cli("predict", "a.png", "--out", "out", *options).exit_code == 0
        np.testing.assert_allclose(np.load("out/a.npy"), expected, rtol=0.01)
        assert read_sidecar("out/a")["known_fit"]["point_count"] == 48
    assert "--depth-scale" in cli("predict", "a.png", "--out", "out", "--sparse-depth", "lidar.png").stderr


def test_known_length_fixes_the_scale_of_measurements(cli):
    """On a fronto-parallel wall, 40 pixels at a focal length of 80 span 2 m only at a depth of 4 m."""
    write_photo("wall.png", np.full((49, 65, 3), 200, np.uint8))
    options = ("--focal", 80, "--known-length", "10,4,10,44,2", "--measure", "0,0,30,40", "--measure", "32,24")
    output = cli("predict", "wall.png", "--out", "out", *options).stdout
    assert "length from (0, 0) to (30, 40): 2.500 m (90% interval" in output
    assert "distance to (32, 24): 4.000 m" in output
    length, _ = read_sidecar("out/wall")["measurements"]
    assert length["lower"] < length["metres"] == pytest.approx(2.5)


@pytest.mark.parametrize(
    "text",
    [
        "10,20,1.5\n30,5,2\n",
        "\ufeffColumn;Row;Metres\r\n10;20;1,5\r\n;;\r\n30;5;2\r\n",
        '# scan 3\nid,"v","u","depth"\n1,20,10,1.5\n2,5,30,2\n3,7,7,0\n4,8,8,NaN\n',
        "10  20  1.5\n30  5  2",
    ],
)
def test_point_table_variants_give_the_same_points(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert read_points(tmp_path / "a.csv", None) == [(10, 20, 1.5), (30, 5, 2)]


@pytest.mark.parametrize("text", ["x,y,z\n0.1,0.2,3\n", "10,20,1,5\n", "10,20,far\n", ""])
def test_invalid_point_table_is_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DepthcalError, match=r"a\.csv"):
        read_points(tmp_path / "a.csv", None)

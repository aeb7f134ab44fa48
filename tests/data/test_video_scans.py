"""A colour video beside depth maps. Frame i has a grey level of 20 + 7 i and a depth of 2000 + i."""

from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from depthcal.data import Camera, find_splits, list_frame_files, load_image, write_manifest
from depthcal.errors import DepthcalError
from tests.data.files import find_all_frames, load_metres, save_array, write_text

FRAME_COUNT = 30


def write_scan(root, numbers=range(FRAME_COUNT), name="rgb.mp4", rotation=0):
    """Write Stray Scanner's layout. The top left corner is black in the video and is a hole in the depth."""
    write_text(root / "camera_matrix.csv", "60.0, 0.0, 31.5\n0.0, 60.0, 23.5\n0.0, 0.0, 1.0")
    with av.open(root / name, "w") as container:
        stream = container.add_stream(
            "libx264", 30, {"crf": "8", "x264-params": "keyint=8:bframes=2:b-adapt=0:threads=1"}
        )
        stream.codec_context.width, stream.codec_context.height = 64, 48
        stream.set_display_rotation(rotation)
        for index in range(FRAME_COUNT):
            pixels = np.full((48, 64, 3), 20 + 7 * index, "u1")
            pixels[:8, :8] = 0
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    for number in numbers:
        depth = np.full((12, 16), 2000 + number, "u2")
        depth[:2, :2] = 0
        save_array(root / f"depth/{number:06d}.png", depth)
    return root


def read_frame_numbers(split, index):
    return round((np.median(load_image(split, split.frames[index])) - 20) / 7), round(
        load_metres(split, index).max() * 1000
    ) - 2000


@pytest.mark.parametrize("name", ["rgb.mp4", "video.mkv"])
def test_frames_match_their_depth_in_any_order_and_from_threads(tmp_path, monkeypatch, name):
    monkeypatch.setattr("depthcal.data.recordings.video._MAX_RECENT_FRAMES", 3)
    split = find_all_frames(write_scan(tmp_path, name=name), depth_scale=None)
    order = [*range(FRAME_COUNT), *np.random.default_rng(0).permutation(FRAME_COUNT).tolist()]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda index: read_frame_numbers(split, index), order)) == [(i, i) for i in order]
    assert (split.frames[0].camera, load_metres(split).shape) == (Camera(60, 60, 31.5, 23.5), (12, 16))
    assert list_frame_files(split, split.frames[0])[0] == tmp_path / name


def test_every_hold_out_and_manifest_round_trip(tmp_path):
    train, test = find_splits("mycam", write_scan(tmp_path) / "rgb.mp4", every=10)
    assert [read_frame_numbers(train, i) for i in range(len(train.frames))] == [(0, 0), (10, 10), (20, 20)]
    assert (read_frame_numbers(test, 0), len(test.frames)) == ((24, 24), 1)
    assert find_splits("mycam", tmp_path, split_file=write_manifest(test, tmp_path / "manifests")) == [test]


@pytest.mark.parametrize(
    ("numbers", "last_pair", "frame_count", "excluded"),
    [(range(1, 31), (29, 30), 30, 0), (range(0, 30, 5), (25, 25), 6, 24), (range(31), (29, 29), 30, 1)],
)
def test_depth_numbering(tmp_path, numbers, last_pair, frame_count, excluded):
    split = find_all_frames(write_scan(tmp_path, numbers))
    assert (read_frame_numbers(split, -1), len(split.frames), split.excluded) == (last_pair, frame_count, excluded)


def test_depth_at_another_frame_rate_is_refused(tmp_path):
    with pytest.raises(DepthcalError, match=r"rgb\.mp4 has 30 frames, but the 15 depth maps"):
        find_all_frames(write_scan(tmp_path, range(15)))


@pytest.mark.parametrize(("rotation", "corner"), [(-90, (0, -1)), (90, (-1, 0))])
def test_display_rotation_turns_both_image_and_depth(tmp_path, rotation, corner):
    split = find_all_frames(write_scan(tmp_path, rotation=rotation))
    image, metres = load_image(split, split.frames[20]), load_metres(split, 20)
    assert (image.shape, metres.shape, image[corner].max() < 10, metres[corner]) == ((64, 48, 3), (16, 12), True, 0)
    assert split.frames[0].camera == Camera(60, 60, 23.5, 31.5)


def test_corrupt_video_is_named(tmp_path):
    write_text(write_scan(tmp_path) / "rgb.mp4", "truncated")
    with pytest.raises(DepthcalError, match=r"rgb\.mp4 is corrupt"):
        find_all_frames(tmp_path)

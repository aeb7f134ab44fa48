import csv
import io
import json
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from depthcal.data import Camera, Frame, find_splits
from depthcal.data.captions import MAX_CAPTION_CHARS, check_caption, open_captions, write_captions
from depthcal.data.manifest import read_rows
from depthcal.errors import DepthcalError
from tests.data.files import (
    list_images,
    write_frames,
    write_pair,
    write_text,
)

words = st.text("abXY09éñ日_-()", min_size=1, max_size=6)
names = st.lists(words, min_size=1, max_size=3).map(" ".join)
paths = st.lists(names, min_size=1, max_size=3).map("/".join)
sentences = st.lists(st.text("ab,;\"=<é#\\'", min_size=1), min_size=1, max_size=4).map(" ".join)
file_conventions = st.tuples(
    st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", "\r", "\n \n"]), st.booleans()
)
slashes = st.sampled_from(["/", "\\"])


@pytest.fixture(scope="module")
def temporary_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("lists")


def write_lines(path, lines, convention):
    byte_order_mark, end, final = convention
    return write_text(path, byte_order_mark + end.join(lines) + end * final)


def read_captions(path, images=()):
    find_captions = open_captions(path, "mycam", path.parent)
    return {image: find_captions("train", image) for image in images}


def read_frames(path):
    return [row.frame for row in read_rows(path)]


@given(
    st.lists(paths, min_size=1, max_size=4), st.sampled_from([" ", "  ", "\t", ",", "; "]), slashes, file_conventions
)
def test_list_separators_and_line_endings(temporary_directory, stems, separator, slash, convention):
    lines = [separator.join([f"{stem}.jpg", f"{stem} d.PNG", "518.8579"]).replace("/", slash) for stem in stems]
    expected = [Frame(f"{stem}.jpg", f"{stem} d.PNG", camera=Camera(518.8579, 518.8579)) for stem in stems]
    assert read_frames(write_lines(temporary_directory / "list.txt", lines, convention)) == expected


@given(
    st.lists(st.tuples(paths, sentences), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.permutations(range(4)),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    file_conventions,
)
def test_csv_dialects(temporary_directory, rows, delimiter, order, quoting, convention):
    table = [("Image", " depth", "CAPTION", "Focal length")]
    table += [(f"{stem}.jpg", f"{stem}.npy", text, "520,5") for stem, text in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([row[i] for i in order] for row in table)
    expected = [Frame(f"{stem}.jpg", f"{stem}.npy", "", Camera(520.5, 520.5), (text,)) for stem, text in rows]
    assert (
        read_frames(
            write_lines(temporary_directory / "list.csv", ["My frames", *text.getvalue().splitlines()], convention)
        )
        == expected
    )


@given(
    st.dictionaries(paths, st.lists(sentences, min_size=1, max_size=3).map(tuple), min_size=1),
    slashes,
    file_conventions,
)
def test_json_lines_round_trip(temporary_directory, captions, slash, convention):
    records = [{"image": image.replace("/", slash), "depth": "d.png", "captions": c} for image, c in captions.items()]
    path = write_lines(
        temporary_directory / "list.jsonl", [json.dumps(record, ensure_ascii=False) for record in records], convention
    )
    assert read_captions(path, captions) == {frame.image: frame.captions for frame in read_frames(path)} == captions
    write_captions(path, captions)
    assert read_captions(path, captions) == captions


@given(
    st.sampled_from([b"", b"image,depth,fx\n", b'{"image": "a.png", "depth": ', b"a.png b.png "]),
    st.binary() | st.text().map(str.encode),
)
def test_any_content_is_read_or_refused_cleanly(temporary_directory, start, rest):
    (temporary_directory / "any.txt").write_bytes(start + rest)
    for read in (read_rows, read_captions):
        with suppress(DepthcalError):
            read(temporary_directory / "any.txt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png b.png\n\nc.png\n", "line 3: expected an image file, a depth file"),
        (b"a.png b.png wide", "line 1: focal is 'wide'"),
        (b"a.png b.png\n\xe9.png b.png", "line 2: this is not UTF-8"),
        (b"image;depth;depth_scale\na.png;b.png;1,000", "line 2: depth_scale is '1,000'"),
        (b"image,depth,caption\na.png,b.png,A room, small", "line 2: more cells"),
        (b'image,depth,caption\na.png,b.png,"open\nc.png,d.png,x', "line 2: this row is not valid CSV"),
        (b"image,rgb,depth\na.png,b.png,c.png", "line 1: two columns mean image"),
        (b"image,depth,split\na.png,b.png,dev", "line 2: the split is 'dev'"),
        (b"image,depth\na.png,", "line 2: a row needs"),
        (b'{"image": "a.png", "depth": "b.png"}\n{"image": "c', "line 2: expected one whole JSON object"),
        (b'{"image": "a.png", "depth": "b.png", "captions": [1]}', "line 1: .captions. must be"),
        (b'{"image": "a.png", "depth": "b.png", "group": "hall", "sequence": 7}', "line 1: two keys mean group"),
        (b"\n", "lists no frames"),
    ],
)
def test_errors_state_file_line_and_cause(tmp_path, content, message):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(DepthcalError, match=f"list.txt.*{message}"):
        read_rows(tmp_path / "list.txt")


def test_listed_paths_find_files_in_another_case_or_accent_encoding(tmp_path):
    on_disk = unicodedata.normalize("NFD", "rgb/Café 1.JPG")
    write_pair(tmp_path, on_disk, "depth/café 1.png")
    write_text(tmp_path / "test.txt", '".\\RGB\\café 1.png" "DEPTH\\CAFÉ 1.PNG"')
    write_text(tmp_path / "captions.jsonl", {"Image": "RGB\\CAFÉ 1.png", "caption": " A  café.\0"})
    (split,) = find_splits("mycam", tmp_path, depth_scale=1000)
    assert (list_images(split), split.frames[0].captions) == ([on_disk], ("A café.",))


def test_frame_listed_twice_is_refused(tmp_path):
    write_text(write_frames(tmp_path, "a") / "test.txt", "rgb/a.png depth/a.png\n" * 2)
    with pytest.raises(DepthcalError, match=r"line 2: rgb/a\.png is listed twice"):
        find_splits("mycam", tmp_path, depth_scale=1000)


def test_unknown_columns_are_logged(tmp_path, caplog):
    read_rows(write_text(tmp_path / "known.csv", "RGB,depth,scene,fx,caption 1,caption2,\na.png,b.png,hall,500,A.,B.,"))
    read_rows(Path(__file__).parents[2] / "manifests/example.jsonl")
    assert not caplog.text
    read_rows(write_text(tmp_path / "other.csv", "image,depth,Subset,focal px\na.png,b.png,test,500"))
    assert "other.csv: ignoring focal_px, subset." in caplog.text


def test_captions_in_the_root_that_match_no_frame_are_logged(tmp_path, caplog):
    write_captions(write_frames(tmp_path, "ab") / "captions.jsonl", {"a.png": ["A hall."]})
    find_splits("mycam", tmp_path, depth_scale=1000)
    assert "captions for none of the frames. It must name them as in rgb/a.png" in caplog.text


def test_caption_limit(tmp_path):
    assert len(check_caption("a" * MAX_CAPTION_CHARS)) == MAX_CAPTION_CHARS
    with pytest.raises(DepthcalError, match="empty"):
        check_caption(" \n")
    with pytest.raises(DepthcalError, match="line 1: the caption has 4,001 characters"):
        read_captions(write_text(tmp_path / "c.jsonl", {"image": "a.png", "captions": ["a" * 4001]}))


def test_caption_sources_in_order(tmp_path):
    write_text(
        write_frames(tmp_path, "abcd") / "test.csv",
        "image,depth,caption\n" + "".join(f"rgb/{n}.png,depth/{n}.png,{'listed' * (n in 'ab')}\n" for n in "abcd"),
    )
    write_captions(tmp_path / "captions.jsonl", {f"rgb/{n}.png": ["root"] for n in "abc"})
    write_captions(tmp_path / "given.jsonl", {"rgb/a.png": ["given"]})
    (split,) = find_splits("mycam", tmp_path, depth_scale=1000, captions=tmp_path / "given.jsonl")
    assert [frame.captions for frame in split.frames] == [("given",), ("listed",), ("root",), ()]
    write_captions(tmp_path / "given.jsonl", {"other/a.png": ["given"]})
    with pytest.raises(DepthcalError, match="none of the frames"):
        find_splits("mycam", tmp_path, depth_scale=1000, captions=tmp_path / "given.jsonl")


@pytest.mark.parametrize("level", ["", "text", "text/text_all", "text/text_all/nyu", "text/text_all/nyu/train"])
def test_rsa_tree_from_any_level(tmp_path, level):
    write_pair(tmp_path, "nyu/sync/hall_0001/rgb_00007.jpg", "nyu/sync/hall_0001/sync_depth_00007.png")
    write_text(tmp_path / "nyu/train.txt", "/hall_0001/rgb_00007.jpg /hall_0001/sync_depth_00007.png 518.8579")
    write_text(tmp_path / "RSA/text/text_all/nyu/train/hall_0001/rgb_00007.txt", "\ufeffFirst.\r\n\r\n# Second.\r\n")
    (split,) = find_splits("nyu", tmp_path / "nyu", captions=tmp_path / "RSA" / level, check_depth=False)
    assert split.frames[0].captions == ("First.", "# Second.")


def test_example_manifest():
    rows = read_rows(Path(__file__).parents[2] / "manifests/example.jsonl")
    assert [(row.split, row.frame.depth_scale) for row in rows] == [("train", 1000), ("train", 1000), ("test", 1000)]

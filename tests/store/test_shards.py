"""Shards are valid Zarr groups, and rows are found by their keys."""

import tempfile

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from depthcal.store import CacheCorruptionError, schema
from depthcal.store import keys as key_module
from depthcal.store.filesystem import Storage
from depthcal.store.keys import KEY_DTYPE, ShardKeyIndex, make_keys, mark_first_occurrences
from depthcal.store.schema import FrameMaps, write_maps, write_text
from depthcal.store.shard import Compressor, Shard, write_shard
from tests.store.helpers import read_files


@given(
    length=st.integers(1, 40),
    shape=st.sampled_from([(), (3,), (150, 101), (300, 500)]),
    dtype=st.sampled_from(["float16", "uint16", "float32", "float64", "bool"]),
    compressor=st.sampled_from([Compressor(), Compressor("lz4", 9)]),
    data=st.data(),
)
def test_any_rows_read_back_as_zarr_reads_them(length, shape, dtype, compressor, data):
    length = length if shape != (300, 500) else length % 4 + 1
    values = (np.arange(length * int(np.prod(shape))) % 1999).astype(dtype).reshape(length, *shape)
    start = data.draw(st.integers(0, length - 1))
    stop = data.draw(st.integers(start + 1, length))
    with tempfile.TemporaryDirectory() as directory:
        path = write_shard(Storage(directory), "maps", {"a/b": values}, {}, compressor)
        direct_rows = Shard(Storage(directory), path).read("a/b", start, stop)
        zarr_rows = zarr.open_group(f"{directory}/{path}", mode="r")["a/b"][start:stop]
    np.testing.assert_array_equal(direct_rows, values[start:stop], strict=True)
    np.testing.assert_array_equal(zarr_rows, values[start:stop], strict=True)


def test_the_same_arrays_give_the_same_name_and_bytes(tmp_path):
    values = np.random.default_rng(0).random((5, 300, 300))
    paths = [write_shard(Storage(tmp_path / name), "maps", {"y": values}, {}) for name in "ab"]
    assert paths[0] == paths[1] and read_files(tmp_path / "a") == read_files(tmp_path / "b")
    values[4, 7, 7] = 0
    assert write_shard(Storage(tmp_path / "a"), "maps", {"y": values}, {}) != paths[0]


def test_zeros_are_written_and_a_missing_file_is_detected(tmp_path):
    path = write_shard(Storage(tmp_path), "maps", {"depth": np.zeros((2, 4, 4), np.uint16)}, {})
    (tmp_path / path / "depth/c.0.0.0").unlink()
    with pytest.raises(CacheCorruptionError, match=r"depth/c\.0\.0\.0 is missing"):
        Shard(Storage(tmp_path), path).read("depth")


def test_a_valid_file_from_another_shard_is_corruption(tmp_path):
    storage = Storage(tmp_path)
    one, two = (write_shard(storage, "maps", {"y": np.full((1, 8), value)}, {}) for value in (1.0, 2.0))
    storage.write(f"{one}/y/c.0.0", storage.read(f"{two}/y/c.0.0"))
    with pytest.raises(CacheCorruptionError):
        Shard(storage, one).read("y")


def test_zarr_detects_a_flipped_bit(tmp_path):
    path = tmp_path / write_shard(Storage(tmp_path), "maps", {"y": np.arange(999.0)}, {})
    data = bytearray((path / "y/c.0").read_bytes())
    data[99] ^= 1
    (path / "y/c.0").write_bytes(data)
    with pytest.raises(ValueError, match="checksum"):
        zarr.open_group(path, mode="r")["y"][:]


def test_first_occurrences_are_marked_across_blocks(monkeypatch):
    monkeypatch.setattr(key_module, "_BLOCK_KEYS", 7)
    texts = np.random.default_rng(0).integers(30, size=100).astype(str).tolist()
    assert mark_first_occurrences(make_keys(texts)).tolist() == [text not in texts[:i] for i, text in enumerate(texts)]


def test_keys_with_zero_bytes_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(key_module, "_BLOCK_KEYS", 2)
    storage = Storage(tmp_path)
    keys = np.array([b"a" + bytes(15), b"a" + bytes(14) + b"b", bytes(15) + b"a", b"\xff" * 16, b"z" * 16], KEY_DTYPE)
    shards = [keys[:2], keys[1:4]]
    paths = [write_text(storage, "text", k, np.ones((len(k), 2)), np.zeros(len(k), bool), np.ones(2)) for k in shards]
    key_index = ShardKeyIndex(storage, paths)
    assert key_index.match_keys(keys)[0].tolist() == [True, True, True, True, False]
    assert key_index.match_keys(keys[[1, 4]])[1] == paths[:1]
    locations = key_index.locate_keys(keys[[3, 1, 0, 2]])
    assert [locations.shards[i] for i in locations.shard] == [paths[1], paths[0], paths[0], paths[1]]
    assert locations.row.tolist() == [2, 1, 0, 1]
    assert (
        key_index.locate_keys(keys[[3, 0]]).to_json()
        == ShardKeyIndex(storage, paths[::-1]).locate_keys(keys[[3, 0]]).to_json()
    )


def make_frame(number, shape, dtype):
    maps = np.full(shape, number, np.float16), np.full(shape, number, dtype)
    return FrameMaps(bytes([number]), *maps, np.zeros(2), np.zeros((3, 4)), {}, "", shape, (0, 1, 0, 1), 1, 1.0)


def test_each_shard_has_one_shape_and_type_and_a_bounded_size(tmp_path, monkeypatch):
    storage = Storage(tmp_path)
    kinds = [((2, 3), "uint16"), ((3, 2), "uint16"), ((2, 3), "float32")] * 2
    frames = [make_frame(i, *kind) for i, kind in enumerate(kinds, 1)]

    def write_and_list_rows():
        return [Shard(storage, p).read("depth")[:, 0, 0].tolist() for p in write_maps(storage, "m", frames, "float32")]

    assert write_and_list_rows() == [[1, 4], [2, 5], [3, 6]]
    monkeypatch.setattr(schema, "MAX_BUFFERED_BYTES", 100)
    assert write_and_list_rows() == [[1, 4], [2], [3], [5], [6]]

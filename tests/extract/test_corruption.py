"""A corrupt file is never read as data. `verify` finds it, and `extract` repairs it."""

import shutil
from dataclasses import replace

import pytest

from depthcal.errors import DepthcalError
from depthcal.extract import extract
from depthcal.store import verify_cache
from tests.extract.helpers import count_new_rows, run_cli
from tests.store.helpers import CORRUPTIONS, assert_cache_equal, read_cache, read_files

FILE_KINDS = {
    "marker": ("zarr.json", b""),
    "started": ("splits/rooms/test/*/started.json", b""),
    "index": ("splits/rooms/test/*/index.json", b""),
    "frames page": ("pages/*", b'{"camera"'),
    "captions page": ("pages/*", b'{"captions"'),
    "sources page": ("pages/*", b'{"keys"'),
    "views page": ("pages/*", b'{"maps"'),
    "maps record": ("maps/*/*/*/zarr.json", b""),
    "array metadata": ("maps/*/*/*/y/zarr.json", b""),
    "y": ("maps/*/*/*/y/c*", b""),
    "depth": ("maps/*/*/*/depth/c*", b""),
    "oracle": ("maps/*/*/*/oracle/c*", b""),
    "sketch": ("maps/*/*/*/sketch/c*", b""),
    "features": ("maps/*/*/*/features/pyramid/c*", b""),
    "keys": ("maps/*/*/*/key/c*", b""),
    "view sketch": ("views/*/*/*/sketch/c*", b""),
    "text record": ("text/*/*/zarr.json", b""),
    "embeddings": ("text/*/*/embedding/c*", b""),
}
"""A glob pattern and the file's first bytes."""
UNUSED_BY_READERS = {"sources page", "array metadata", "keys"}
CASES = [
    pytest.param(kind, corruption, marks=[] if i % len(CORRUPTIONS) == k else pytest.mark.integration)
    for i, kind in enumerate(FILE_KINDS)
    for k, corruption in enumerate(CORRUPTIONS)
]
"""All combinations, of which the unit tier runs one for each kind of file."""


@pytest.fixture
def config(reference, stub_models, tmp_path):
    """The reference config with a copy of its cache."""
    return replace(reference, cache=shutil.copytree(reference.cache, tmp_path / "cache"), manifests=tmp_path)


@pytest.mark.parametrize(("kind", "corruption"), CASES)
def test_corruption_is_detected_and_repaired(config, expected, kind, corruption):
    pattern, prefix = FILE_KINDS[kind]
    path = next(path for path in sorted(config.cache.glob(pattern)) if path.read_bytes().startswith(prefix))
    CORRUPTIONS[corruption](path)
    if kind in UNUSED_BY_READERS:
        assert_cache_equal(config.cache, expected)
    else:
        with pytest.raises(DepthcalError, match="depthcal extract") as error:
            read_cache(config.cache)
        assert str(path) in str(error.value)
    (message,) = verify_cache(config.cache).errors
    assert str(path) in message
    frame_count, view_count, _ = count_new_rows(config)
    assert frame_count <= 8 * pattern.startswith("maps") and view_count <= 8 * pattern.startswith("views")
    assert not verify_cache(config.cache).errors
    assert_cache_equal(config.cache, expected)


@pytest.mark.integration
def test_verify_covers_every_file(config):
    for name, data in read_files(config.cache).items():
        (config.cache / name).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        assert [name in message for message in verify_cache(config.cache).errors] == [True]
        (config.cache / name).write_bytes(data)


def test_verify_lists_all_errors_and_exits_with_1(config):
    assert run_cli("verify", "--cache", config.cache).exit_code == 0
    paths = list(config.cache.glob("maps/*/*/*/depth/c*"))
    for path in paths:
        path.unlink()
    result = run_cli("verify", "--cache", config.cache)
    assert result.exit_code == 1 and len(paths) == 4 and all(str(path) in result.stderr for path in paths)


@pytest.mark.parametrize("directory", ["splits", "pages", "maps", "views", "text"])
def test_a_deleted_directory_is_rebuilt(config, expected, directory):
    shutil.rmtree(config.cache / directory)
    result = extract(config)
    assert (result.new_frames, result.new_views) == (24 * (directory == "maps"), 20 * (directory == "views"))
    assert_cache_equal(config.cache, expected)

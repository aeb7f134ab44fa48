"""However a run ends, the next one computes only the unfinished shards and writes the same arrays."""

import errno
import json
import random
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from depthcal.errors import DepthcalError
from depthcal.extract import extract
from depthcal.store import Cache, verify_cache
from tests.extract.helpers import count_new_rows, format_arguments, generate_frame, run_cli, write_frame
from tests.store.helpers import assert_cache_equal, open_splits, read_files, read_split


@pytest.fixture(scope="module")
def run_forked(reference, tmp_path_factory):
    """Runs (config, signal, step) tuples concurrently, and returns each one's exit status and output."""
    directory = tmp_path_factory.mktemp("forks")
    warm_up = replace(reference, cache=directory / "cache", manifests=directory)
    command = [sys.executable, "-m", "tests.extract.fork_server", *format_arguments(warm_up)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as server:

        def submit_runs(*runs):
            logs = [directory / f"{i}.log" for i in range(len(runs))]
            requests = [
                {"arguments": format_arguments(config), "log_path": str(log), "signal_number": number, "step": step}
                for log, (config, number, step) in zip(logs, runs, strict=True)
            ]
            print(json.dumps(requests), file=server.stdin, flush=True)
            return list(zip(json.loads(server.stdout.readline()), map(Path.read_text, logs), strict=True))

        yield submit_runs


@pytest.fixture(scope="module")
def step_count(run_forked, reference, tmp_path_factory):
    """The number of file operations in an uninterrupted run."""
    ((status, output),) = run_forked((replace(reference, cache=tmp_path_factory.mktemp("cache")), None, None))
    assert status == 0, output
    return int(output.rpartition("steps: ")[2])


def count_stored_rows(directory):
    return sum(len(json.loads(path.read_bytes())["attributes"]["size"]) for path in directory.glob("*/*/*/zarr.json"))


def assert_recovers(config, reference, expected):
    with suppress(DepthcalError):  # a reader is refused, or gets a complete split
        cache = Cache(config.cache)
        for entry in cache.list_entries():
            np.testing.assert_equal(read_split(cache.open(entry)), expected[entry.split])
    missing_counts = 24 - count_stored_rows(config.cache / "maps"), 20 - count_stored_rows(config.cache / "views")
    assert count_new_rows(config)[:2] == missing_counts
    assert_cache_equal(config.cache, expected)
    assert not verify_cache(config.cache).errors
    for directory in "maps", "views":
        files = {name: data for name, data in read_files(config.cache / directory).items() if "/." not in name}
        assert files == read_files(reference.cache / directory)
    assert open_splits(config.cache)["train"].digest == open_splits(reference.cache)["train"].digest
    return missing_counts


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(20))
def test_sigkill_at_a_random_step(run_forked, step_count, config, reference, expected, seed):
    step = int(0.97 * step_count * (seed + random.Random(seed).random()) / 20)
    ((status, _),) = run_forked((config, signal.SIGKILL, step))
    assert status == -signal.SIGKILL
    assert_recovers(config, reference, expected)


@pytest.mark.integration
@pytest.mark.parametrize("fraction", [0.15, 0.4])
def test_sigint(run_forked, step_count, config, reference, expected, fraction):
    ((status, output),) = run_forked((config, signal.SIGINT, int(fraction * step_count)))
    assert status == 1 and "Aborted!" in output and "Traceback" not in output
    with pytest.raises(DepthcalError, match=r"not fully extracted.*Finish it with `depthcal extract"):
        (cache := Cache(config.cache)).open(cache.list_entries()[0])
    assert verify_cache(config.cache).errors and not list(config.cache.rglob(".*"))
    assert_recovers(config, reference, expected)


@pytest.mark.integration
def test_concurrent_runs_of_which_one_is_killed(run_forked, step_count, config, reference, expected):
    results = run_forked((config, None, None), (config, None, None), (config, signal.SIGKILL, step_count // 16))
    assert [status for status, _ in results] == [0, 0, -signal.SIGKILL], results
    assert not verify_cache(config.cache).errors
    assert assert_recovers(config, reference, expected) == (0, 0)


@pytest.mark.integration
def test_concurrent_runs_with_different_precisions(run_forked, config):
    results = run_forked(*[(replace(config, precision=name), None, None) for name in ("float32", "bfloat16")])
    assert [status for status, _ in results] == [0, 0], results
    assert not verify_cache(config.cache).errors


def limit_disk_space(monkeypatch, free_bytes):
    """After `free_bytes`, writes are truncated and fail with ENOSPC."""

    def write_bytes(path, data, write=Path.write_bytes):
        nonlocal free_bytes
        write(path, data[: max(free_bytes, 0)])
        free_bytes -= len(data)
        if free_bytes < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


@pytest.mark.parametrize("fraction", [0, 0.3, 0.7, 0.99])
def test_a_full_disk(config, reference, expected, monkeypatch, fraction):
    with monkeypatch.context() as patch:
        limit_disk_space(patch, int(fraction * sum(map(len, read_files(reference.cache).values()))))
        result = run_cli(*format_arguments(config))
    assert result.exit_code == 1 and "No space left on device. Check the free space" in result.stderr
    assert not list(config.cache.rglob(".*"))
    assert_recovers(config, reference, expected)


def test_an_interrupted_update_leaves_the_previous_split_with_a_warning(cached_config, expected, monkeypatch, caplog):
    write_frame(cached_config.root, "new.png", *generate_frame(50))
    limit_disk_space(monkeypatch, 4000)
    with pytest.raises(DepthcalError, match="No space"):
        extract(cached_config)
    assert_cache_equal(cached_config.cache, expected)
    assert "rooms/train is read as it was before a run that has not finished" in caplog.text

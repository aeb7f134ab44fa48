"""`depthcal list` and `depthcal remove`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from depthcal.report.experiments import HEADS_DIRECTORY
from depthcal.store import Cache, verify_cache
from depthcal.train.checkpoint import CHECKPOINT_DIRECTORY
from tests.extract.helpers import run_cli
from tests.generated import generate_cache
from tests.store.helpers import flip_bit, read_files, read_split

RELEASED = Path(__file__).parents[1] / "formats/1"


@pytest.fixture
def cache(tmp_path):
    """The released data set "generated" with two heads, and a data set "other"."""
    directory = shutil.copytree(RELEASED / "cache", tmp_path / "cache")
    for name in "default", "paper":
        shutil.copytree(RELEASED / name, directory / "heads" / f"{name}-run")
    generate_cache(directory, 3, (6, 8), dataset="other")
    return directory


def find_row(output, name):
    return re.split(r"\s{2,}", next(line for line in output.splitlines() if line.strip().startswith(name)).strip())


def test_list_shows_splits_and_heads_with_their_sizes(cache):
    output = run_cli("list", "--cache", cache).stdout
    assert f"uses {sum(map(len, read_files(cache).values())) / 1e3:.1f} kB" in output
    released_text = {f"text/{name}" for name in read_files(RELEASED / "cache/text")}
    split_files = [
        data
        for name, data in read_files(cache).items()
        if re.match("maps/other|text/", name) and name not in released_text
    ]
    assert find_row(output, "other/train") == [
        "other/train",
        "3",
        "0",
        f"{sum(map(len, split_files)) / 1e3:.1f} kB",
        "ok",
    ]
    heads_bytes = sum(map(len, read_files(RELEASED / "paper").values()))
    assert find_row(output, "paper-run")[1:3] == ["paper", "generated"] and f"{heads_bytes / 1e3:.1f} kB" in output
    assert sorted(find_row(output, name)[-1] for name in ("paper-run", "default-run")) == ["default", "ok"]


@pytest.mark.parametrize("pattern", ["heads.json", "*.safetensors"])
def test_list_shows_corrupt_heads_and_splits(cache, pattern):
    flip_bit(next((cache / "heads/paper-run").glob(pattern)))
    next(cache.glob("splits/other/train/*/index.json")).unlink()
    for path in cache.glob("splits/generated/test/*/*.json"):
        flip_bit(path)
    result = run_cli("list", "--cache", cache)
    assert result.exit_code == 0 and "not fully extracted" in result.stdout and "started.json is" in result.stdout
    statuses = [find_row(result.stdout, name)[-1] for name in ("paper-run", "default-run", "other/", "generated/")]
    assert statuses == ["skipped", "default", "unusable", "ok"]


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_remove_deletes_nothing_without_confirmation(cache, answer):
    before = read_files(cache)
    result = run_cli("remove", "--cache", cache, "--dataset", "other", "--heads", "paper-run", input=answer)
    assert result.exit_code == 1 and read_files(cache) == before


def test_removing_a_data_set_frees_exactly_its_files(cache):
    user_files = ["notes.txt", "maps/other/notes.txt", "splits/other/notes.txt", "pages/notes.json", "text/zarr.json"]
    for name in user_files:
        (cache / name).write_text("text")
    assert run_cli("remove", "--cache", cache, "--dataset", "other", input="y\n").exit_code == 0
    remaining = {name for name in read_files(cache) if not name.startswith("heads/")}
    assert remaining == {*read_files(RELEASED / "cache"), *user_files, "removed/other/train.json"}
    assert not verify_cache(cache).errors and len(read_files(cache / "heads")) == 4


def test_shared_shards_are_kept(cache):
    """The copy is another data set whose index names the same pages and text shards."""
    opened = Cache(cache)
    (entry,) = [entry for entry in opened.list_entries() if entry.dataset == "other"]
    expected = read_split(opened.open(entry))
    shutil.copytree(cache / "splits/other", cache / "splits/copy")
    assert run_cli("remove", "--cache", cache, "--dataset", "copy", "--dataset", "generated", "--yes").exit_code == 0
    np.testing.assert_equal(read_split(opened.open(entry)), expected)
    assert [path.name for path in cache.glob("[ms]*/*")] == ["other", "other"] and not verify_cache(cache).errors


def test_text_shards_are_kept_while_another_split_is_unfinished(cache):
    next(cache.glob("splits/other/train/*/index.json")).unlink()
    text_files = read_files(cache / "text")
    run_cli("remove", "--cache", cache, "--dataset", "generated", "--yes")
    assert read_files(cache / "text") == text_files and not (cache / "maps/generated").exists()


def test_removing_heads_keeps_other_files(cache):
    (cache / "heads/paper-run/scores.json").write_text("{}")
    (cache / "heads/default-run/heads.json").write_text("corrupt")
    result = run_cli(
        "remove", "--cache", cache, "--heads", "paper-run", "--heads", cache / "heads/default-run", "--yes"
    )
    assert result.exit_code == 0 and list(read_files(cache / "heads")) == ["paper-run/scores.json"]
    assert not (cache / "heads/default-run").exists() and not verify_cache(cache).errors


def test_report_heads_and_checkpoints_are_listed_and_removed(cache):
    expected = read_files(cache)
    shutil.copytree(RELEASED / "paper", cache / HEADS_DIRECTORY / "paper-run")
    (cache / CHECKPOINT_DIRECTORY).mkdir()
    (cache / CHECKPOINT_DIRECTORY / ("0" * 32)).write_bytes(bytes(2500))
    output = run_cli("list", "--cache", cache).stdout
    assert "remove --heads report" in output and "(2.5 kB). `depthcal remove --heads unfinished`" in output
    assert run_cli("remove", "--cache", cache, "--heads", "report", "--heads", "unfinished", "--yes").exit_code == 0
    assert read_files(cache) == expected and "remove --heads" not in run_cli("list", "--cache", cache).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Set --dataset or --heads"),
        (["--dataset", "other", "--dataset", "typo"], "no data set 'typo'. It has: generated, other"),
        (["--dataset", ".."], "no data set"),
        (["--dataset", "other", "--heads", "typo"], "It has: default-run, link, paper-run"),
        (["--heads", ""], "no heads"),
        (["--heads", "link"], "symbolic link"),
        (["--heads", "./outside"], "no heads"),
    ],
)
def test_remove_refuses_names_that_are_not_in_the_cache(cache, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (cache / "heads/link").symlink_to(shutil.copytree(RELEASED / "paper", tmp_path / "outside"))
    before = read_files(tmp_path)
    result = run_cli("remove", "--cache", cache, "--yes", *arguments)
    assert result.exit_code and message in result.stderr and read_files(tmp_path) == before

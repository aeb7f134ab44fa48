"""The `caption` stage: resumption, invalidation, unreadable images and use by `extract`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from depthcal import data
from depthcal.commands import main
from depthcal.errors import DepthcalError
from depthcal.extract.captioning import CaptionConfig, fill_captions, generate_captions
from depthcal.frozen.captioning import sampling
from depthcal.frozen.captioning.captioner import Captioner, load_captioner
from tests.tiny_text import write_tiny_captioner

pytestmark = pytest.mark.integration

TRAIN, TEST = 10, 2
find_splits = partial(data.find_splits, depth_scale=1000)  # which `caption` itself does not need


def save_image(path, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    Image.fromarray(pixels).save(path, compress_level=0)
    return pixels


@pytest.fixture
def config(tmp_path, llava):
    for n in range(TRAIN + TEST):
        directory = tmp_path / "cam" / ("train" if n < TRAIN else "test")
        for kind in ("rgb", "depth"):
            (directory / kind).mkdir(parents=True, exist_ok=True)
        save_image(directory / f"rgb/é {n}.png", n)
        Image.fromarray(np.full((32, 48), 2000, np.uint16)).save(directory / f"depth/é {n}.png")
    return CaptionConfig("cam", tmp_path / "cam", captioner=llava, count=2, manifests=tmp_path / "manifests")


@pytest.fixture
def generated(monkeypatch):
    """Record the generated caption indices, one range per image."""
    calls, generate = [], Captioner.generate_captions

    def record_call(self, images, caption_indices):
        calls.extend(caption_indices)
        return generate(self, images, caption_indices)

    monkeypatch.setattr(Captioner, "generate_captions", record_call)
    return calls


@pytest.fixture(autouse=True)
def short_captions(monkeypatch):
    """Limit decoding, which these tests do not examine."""
    monkeypatch.setattr(sampling, "MAX_TOKENS", 6)


def get_captions(splits):
    return {frame.image: frame.captions for split in splits for frame in split.frames}


def fill_all_splits(config, **options):
    return get_captions(fill_captions(split, config.manifests, **options) for split in find_splits("cam", config.root))


def test_command_writes_file_that_extract_reads(config, generated):
    before = sorted(config.root.rglob("*"))
    flags = ["--root", config.root, "--captioner", config.captioner, "--manifests", config.manifests]
    result = CliRunner().invoke(main, ["caption", "--dataset", "cam", *map(str, flags)])
    assert result.exit_code == 0, result.output
    assert generated == [range(5)] * TRAIN + [range(1)] * TEST
    (path,) = config.manifests.glob("captions/*.jsonl")
    assert str(path) in result.stdout
    assert fill_all_splits(config) == get_captions(find_splits("cam", config.root, captions=path))
    assert len(generated) == TRAIN + TEST
    assert sorted(config.root.rglob("*")) == before


def test_complete_captions_need_no_model_or_torch(config, tmp_path):
    model = shutil.copytree(config.captioner, tmp_path / "model")
    generate_captions(replace(config, captioner=str(model)))
    shutil.rmtree(model)
    moved = shutil.copytree(config.root, tmp_path / "moved", copy_function=shutil.copy)
    script = f"""
import sys
from depthcal.data import find_splits
from depthcal.extract.captioning import fill_captions
for split in find_splits("cam", {str(moved)!r}, depth_scale=1000):
    assert all(frame.captions for frame in fill_captions(split, {str(config.manifests)!r}).frames)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_captions_the_frames_that_extract_selects(config):
    result = generate_captions(replace(config, every=5, count=1))
    expected = find_splits("cam", config.root, every=5)
    assert (
        get_captions(result.splits).keys() == get_captions(expected).keys()
        and len(result.splits[0].frames) == TRAIN // 5
    )


def test_only_missing_captions_are_generated(config, generated, monkeypatch):
    monkeypatch.setattr("depthcal.extract.captioning.get_default_caption_count", lambda source: 2)
    (config.root / "captions.jsonl").write_text('{"image": "train/rgb/é 3.png", "captions": ["Mine."]}', "utf-8")
    first = fill_all_splits(config, captioner=config.captioner)
    assert first.pop("train/rgb/é 3.png") == ("Mine.",)
    generated.clear()
    more = get_captions(generate_captions(replace(config, count=3, test_count=3)).splits)
    assert sorted(generated, key=len) == [range(2, 3)] * (TRAIN - 1) + [range(1, 3)] * TEST + [range(3)]
    assert all(more[image][: len(captions)] == captions for image, captions in first.items())
    assert len(fill_all_splits(config)["test/rgb/é 10.png"]) == 3


def test_modified_image_invalidates_its_captions(config, generated):
    before, path = get_captions(generate_captions(config).splits), config.root / "train/rgb/é 4.png"
    status, pixels = path.stat(), save_image(path, seed=99)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    generated.clear()
    result = generate_captions(config)
    assert generated == [range(2)]
    expected = tuple(load_captioner(config.captioner).generate_captions([pixels], [range(2)])[0])
    assert expected != before["train/rgb/é 4.png"]
    assert get_captions(find_splits("cam", config.root, captions=result.path)) == before | {
        "train/rgb/é 4.png": expected
    }


def test_each_captioner_fingerprint_has_separate_file(config, tmp_path, generated):
    config = replace(config, captioner=str(write_tiny_captioner(tmp_path / "model")), limit=2)
    old = generate_captions(config)
    write_tiny_captioner(tmp_path / "model", seed=1)
    new = generate_captions(replace(config, captioner=None))
    assert new.path != old.path and get_captions(new.splits) != get_captions(old.splits)
    write_tiny_captioner(tmp_path / "model")
    generated.clear()
    assert generate_captions(config) == old and not generated


def test_two_models_partition_caption_indices(config, other_llava, generated):
    result = generate_captions(replace(config, captioner=f"{config.captioner},{other_llava}", count=15, limit=2))
    assert generated == [range(5)] * 2 + [range(1)] * 2 + [range(5, 15)] * 2
    assert [len(captions) for captions in get_captions(result.splits).values()] == [15, 15, 1, 1]


def test_killed_run_with_truncated_journal_resumes_identically(config, tmp_path, generated):
    script = f"""
import os, signal
from pathlib import PosixPath
from depthcal.extract.captioning import CaptionConfig, generate_captions
from depthcal.frozen.captioning import sampling
sampling.MAX_TOKENS = {sampling.MAX_TOKENS}
config = {replace(config, device="cpu")!r}
generate_captions(config, lambda label, done, total: done and os.kill(os.getpid(), signal.SIGKILL))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    (journal,) = config.manifests.glob("captions/*.journal")
    journal.write_bytes(journal.read_bytes()[:-40])
    resumed = generate_captions(replace(config, captioner=None, count=None, device="cpu"))
    assert len(generated) == TRAIN + TEST - 7  # the last record of the first batch of 8 was truncated
    assert not journal.exists()
    uninterrupted = generate_captions(replace(config, manifests=tmp_path / "again", device="cpu"))
    assert resumed.path.read_bytes() == uninterrupted.path.read_bytes()


def test_concurrent_runs_generate_each_caption_once(config, generated):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(generate_captions, [config, config])
    assert first == second and len(generated) == TRAIN + TEST


def test_unreadable_image_is_reported_and_skipped(config, monkeypatch):
    path = config.root / "train/rgb/é 5.png"
    path.write_bytes(path.read_bytes()[:200])
    flags = ["--root", config.root, "--captioner", config.captioner, "--manifests", config.manifests, "--count", 1]
    result = CliRunner().invoke(main, ["caption", "--dataset", "cam", *map(str, flags)])
    assert result.exit_code == 1 and "é 5.png" in result.stderr
    monkeypatch.delattr(Captioner, "load_model")  # an unreadable image must not load the model on every run
    assert [image for image, captions in fill_all_splits(config).items() if not captions] == ["train/rgb/é 5.png"]


def test_edits_are_preserved_and_corrupt_lines_are_reported(config):
    path = generate_captions(config).path
    lines = path.read_text().splitlines()
    lines[0] = json.dumps(json.loads(lines[0]) | {"captions": ["A hall."]})
    path.write_text("\r\n".join(lines), "utf-8-sig")
    assert fill_all_splits(config)["test/rgb/é 10.png"] == ("A hall.",)
    for corrupt_line in ('{"image": "a.png"}', lines[1][:30]):
        path.write_text("\n".join([lines[0], corrupt_line]))
        with pytest.raises(DepthcalError, match="line 2"):
            generate_captions(config)


def test_same_path_under_two_roots_keeps_both_records(config, tmp_path, generated):
    splits = [find_splits("cam", config.root / name, split=name, limit=1)[0] for name in ("train", "test")]
    shutil.copy(config.root / "test/rgb/é 10.png", config.root / "test" / splits[0].frames[0].image)
    splits[1] = replace(splits[1], frames=splits[0].frames)
    filled = [fill_captions(split, config.manifests, captioner=config.captioner) for split in splits * 2]
    assert len(generated) == 2 and filled[:2] == filled[2:]


def test_invalid_options_are_rejected_and_not_saved(config, tmp_path):
    good = generate_captions(replace(config, limit=1))
    for invalid_options, message in [({"captioner": str(tmp_path / "typo")}, "typo"), ({"count": 0}, "--count")]:
        with pytest.raises(DepthcalError, match=message):
            generate_captions(replace(config, **invalid_options))
    assert generate_captions(CaptionConfig("cam", config.root, limit=1, manifests=Path(config.manifests))) == good

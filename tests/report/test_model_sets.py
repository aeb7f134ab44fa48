"""Grouping of cache entries into model sets, and the conditions for showing the paper's values."""

import pytest

from depthcal.report.model_sets import find_model_sets
from depthcal.store import Cache
from depthcal.store.external import identify_relative_depth
from depthcal.utils.model_id import ModelId
from tests.report.caches import add_split, filter_rows, run_report

CLIP = ModelId("RN50-quickgelu/openai", "c" * 32)
INDOOR = ModelId("/home/weights/dpt_hybrid_nyu-2ce69ec7.pt", "1" * 32, {"size": 480, "keep_border": True})
OUTDOOR = ModelId("/home/weights/dpt_hybrid_kitti-cb926ef4.pt", "2" * 32, {"size": 352, "keep_border": True})


def test_preset_or_backbone_at_several_sizes_forms_one_model_set(tmp_path):
    small, large, other = (ModelId("/models/mine", str(size) * 11, {"size": size}) for size in (266, 518, 700))
    for dataset, backbones in {
        "nyu": [INDOOR, small],
        "ddad": [OUTDOOR, large],
        "mycam": [INDOOR, small, other],
    }.items():
        for backbone in backbones:
            add_split(tmp_path, dataset, "test", 1, backbone=backbone, text=CLIP)
    model_sets = find_model_sets(Cache(tmp_path))
    assert [(models.preset, models.backbones) for models in model_sets] == [
        (None, {"nyu": small, "ddad": large, "mycam": small}),
        (None, {"mycam": other}),
        ("paper-dpt", {"nyu": INDOOR, "ddad": OUTDOOR, "mycam": INDOOR}),
    ]
    assert len({models.name for models in model_sets}) == 3
    assert "--preset paper-dpt" in model_sets[2].describe_missing_split("kitti", "train").command
    assert [models.backbones for models in find_model_sets(Cache(tmp_path), ["700"])] == [{"mycam": other}]


def test_model_set_is_named_after_its_external_relative_depth(tmp_path):
    backbone = ModelId("/models/mine", "1" * 32)
    for model in backbone, identify_relative_depth(backbone, "sharp"):
        add_split(tmp_path, "mycam", "test", 1, backbone=model, text=CLIP)
    names = {models.name for models in find_model_sets(Cache(tmp_path))}
    assert names == {"mine with CLIP RN50", "mine (relative depth from sharp) with CLIP RN50"}


@pytest.mark.integration
def test_published_values_appear_only_for_matching_setup(tmp_path):
    cache = tmp_path / "cache"
    for dataset, split, backbone, standard in [
        ("nyu", "train", INDOOR, True),
        ("nyu", "test", INDOOR, True),
        ("kitti", "train", OUTDOOR, False),
        ("sunrgbd", "test", INDOOR, False),
        ("ddad", "test", OUTDOOR, True),
    ]:
        add_split(cache, dataset, split, 3, backbone=backbone, text=CLIP, standard=standard)
    add_split(cache, "nyu", "train", 3, standard=True)
    add_split(cache, "nyu", "test", 3, standard=True)

    def get_published_values(rows):
        rows = [row for row in filter_rows(rows, metric="abs_rel") if row["paper"]]
        return {(row["table"], row["method"], row["trained_on"]): float(row["paper"]) for row in rows}

    rows = run_report(cache, tmp_path / "short")
    assert len({row["models"] for row in filter_rows(rows, table="I")}) == 2
    assert get_published_values(rows) == {
        ("I", "global", "nyu"): 0.109,
        ("I", "oracle", ""): 0.094,
        ("IV", "oracle", ""): 0.163,
    }
    text = (tmp_path / "short/report.md").read_text(encoding="utf-8")
    for reason in ("--epochs is 1", "KITTI is not the standard one", "3 test images are not the paper's", "presets"):
        assert reason in text

    full = get_published_values(
        run_report(cache, tmp_path / "full", epochs=None, datasets=["nyu"], text_encoder=CLIP.source)
    )
    assert [full["I", method, "nyu"] for method in ("image", "rsa", "paper")] == [0.097, 0.097, 0.095]
    assert (full["V", "no-envelope", "nyu"], full["VII", "no-oracle", "nyu"]) == (0.096, 0.103)
    assert "(0.095)" in (tmp_path / "full/report.html").read_text(encoding="utf-8")

"""The report on a cache that holds views of its training frames."""

import pytest

from depthcal.demo.scenes import render_dataset
from depthcal.evaluate import EvaluateConfig, evaluate_heads
from depthcal.extract import ExtractConfig, extract
from depthcal.train import TrainConfig, train_heads
from tests.report.caches import filter_rows, run_report
from tests.tiny import write_tiny_backbone
from tests.tiny_text import write_tiny_text_encoder

pytestmark = pytest.mark.integration


def test_views_add_no_tables_and_rows_match_train_heads(tmp_path):
    cache = tmp_path / "cache"
    root = render_dataset(tmp_path / "data", "rooms", train=12, test=3, size=(42, 56))
    models = {
        "backbone": write_tiny_backbone(tmp_path / "model", size=42),
        "text_encoder": write_tiny_text_encoder(tmp_path / "text"),
    }
    extract(ExtractConfig("rooms", root, cache=cache, manifests=tmp_path / "manifests", views=2, **models))
    rows = run_report(cache, tmp_path / "report")
    assert {(row["dataset"], row["images"]) for row in filter_rows(rows, split="test")} == {("rooms", "3")}
    heads = train_heads(TrainConfig(cache, ["rooms"], "default", "sketch", 1))
    expected = evaluate_heads(EvaluateConfig(cache, heads, "rooms"))[0].methods["heads"]["abs_rel"]
    [row] = filter_rows(rows, table="own:rooms", method="default", metric="abs_rel")
    assert float(row["mean"]) == pytest.approx(expected, rel=1e-4)

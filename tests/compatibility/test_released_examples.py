"""The Python examples in the manual of release 0.1.0 still run. `0.1.0/` holds them verbatim: never edit it."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import depthcal
from depthcal.calibration.recipes import RECIPES
from depthcal.demo.scenes import render_dataset, render_scene
from tests.documentation import run_examples
from tests.generated import generate_cache

PAGES = Path(__file__).with_name("0.1.0")


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.integration
def test_python_api(capsys):
    render_dataset("data/mycam", "rooms", 2, 1, (64, 64))
    Image.fromarray(render_scene("rooms", 5).pixels).save("photo.jpg")
    variables = run_examples(PAGES / "python.md")
    assert np.all((variables["near"] <= variables["metres"]) & (variables["metres"] <= variables["far"]))
    assert variables["points"].dtype.names == ("x", "y", "z", "red", "green", "blue")
    assert variables["results"][0].dataset == "mycam" and Path("depth/photo.npy").exists()
    assert "162-degree" in capsys.readouterr().out


@pytest.mark.integration
def test_backbones():
    assert run_examples(PAGES / "backbones.md")["seen"].y.isfinite().all()


@pytest.mark.integration
def test_captions():
    variables = run_examples(PAGES / "captions.md")
    assert variables["embeddings"].shape == (2, 384) and variables["cut"].tolist() == [False, False]


@pytest.mark.integration
def test_onnx():
    import onnxruntime

    rgb, caption = render_scene("rooms", 5, (96, 128)).pixels, "A kitchen."
    depthcal.export_onnx(depthcal.ExportConfig("kitchen.onnx", caption=caption, size=(96, 128)))
    metres = run_examples(PAGES / "predict.md", onnxruntime=onnxruntime, rgb=rgb)["metres"]
    np.testing.assert_allclose(metres, depthcal.load()(rgb, caption).depth, rtol=0.02)


def test_cache():
    generate_cache("cache", 8, dataset="mycam")
    variables = run_examples(PAGES / "cache.md")
    assert variables["y"].shape == variables["metres"].shape == (48, 64) and len(variables["embeddings"]) == 3


def test_kernels():
    # Both predictions are 1 / (0.5 * y + 0.5), and the derivative of each error by beta is +-depth ** 2.
    assert run_examples(PAGES / "kernels.md")["d_beta"].item() == pytest.approx((1 - 0.25) / 2)


def test_extending(monkeypatch):
    monkeypatch.setitem(RECIPES, "wide", None)  # removes the example's entry afterwards
    generate_cache("cache", 8)
    weights = run_examples(PAGES / "extending.md")["heads"].model.state_dict()["network.selector.layers.0.weight"]
    assert weights.shape[1:] == (16 + 48, 512)


def test_clusters(monkeypatch):
    cluster, configs = SimpleNamespace(scale=lambda jobs: None, scheduler_address="tcp://127.0.0.1:1"), []
    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=lambda **_: nullcontext(cluster)))
    monkeypatch.setattr("depthcal.extract.extract", configs.append)
    run_examples(PAGES / "clusters.md")
    assert [(config.dataset, config.scheduler) for config in configs] == [("kitti", cluster.scheduler_address)]

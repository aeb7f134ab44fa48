"""`depthcal export`, verified in onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import depthcal
from depthcal.demo.scenes import render_scene
from depthcal.predict import onnx_export

CAPTION = "A small room."


@pytest.fixture(scope="module")
def traced(trained, tmp_path_factory):
    """The path of a `fixed_rank` export. Tracing is slow, so the other tests reuse its graph."""
    path = tmp_path_factory.mktemp("onnx") / "fixed.onnx"
    depthcal.export_onnx(
        depthcal.ExportConfig(path, CAPTION, size=(90, 61), focal=70, fixed_rank=True, cache=trained / "cache")
    )
    return path


@pytest.fixture
def export(cli, trained, traced, monkeypatch):
    """Run the command with the traced graph."""

    def load_graph(graph):
        model = onnx.load(traced)
        del model.metadata_props[:]
        return model

    monkeypatch.setattr(onnx_export, "trace_graph", load_graph)
    options = "--caption", CAPTION, "--size", 90, 61, "--focal", 70, "--cache", trained / "cache"
    return lambda *arguments: cli("export", *options, *arguments)


@pytest.fixture(scope="module")
def predictor(trained):
    return depthcal.load(cache=trained / "cache", precision="float32")


def assert_outputs_match(outputs, prediction):
    depth, near, far, out_of_range, novelty = outputs
    np.testing.assert_allclose([depth, near, far], [prediction.depth, *prediction.bounds()], rtol=1e-2)
    assert np.mean(out_of_range != prediction.out_of_range) < 1e-3
    assert (np.shape(novelty), novelty) == ((), pytest.approx(prediction.novelty, rel=2e-2))


@pytest.mark.integration
def test_single_image_call_uses_the_exported_camera_at_any_size(export, predictor, trained):
    assert export("--out", "models/room.onnx").exit_code == 0
    assert [path.name for path in Path("models").iterdir()] == ["room.onnx"]
    for directory in (Path(onnx_export.__file__).parent, trained):
        assert str(directory).encode() not in Path("models/room.onnx").read_bytes()
    session = onnxruntime.InferenceSession("models/room.onnx")
    assert [output.name for output in session.get_outputs()] == ["depth", "near", "far", "out_of_range", "novelty"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["depthcal"])["caption"] == CAPTION
    for size, focal in (((90, 61), 70), ((122, 150), 140)):
        image = render_scene("rooms", 5, size).pixels
        assert_outputs_match(session.run(None, {"image": image}), predictor(image, CAPTION, focal=(focal, focal, 9, 9)))


@pytest.mark.integration
def test_batch_takes_one_focal_length_per_image_or_one_for_all(export, predictor, traced):
    export("--out", "room.onnx")
    images = np.stack([render_scene("rooms", seed, (50, 80)).pixels for seed in range(3)])
    onnx.checker.check_model(traced)
    for path, focals in (("room.onnx", [45, 90, np.nan]), (traced, [45, 90, np.nan]), ("room.onnx", 75)):
        outputs = onnxruntime.InferenceSession(path).run(None, {"image": images, "focal": np.array(focals, np.float32)})
        for index, focal in enumerate(np.broadcast_to(focals, 3)):
            expected = predictor(images[index], CAPTION, focal=None if np.isnan(focal) else (focal, focal, 9, 9))
            assert_outputs_match([output[index] for output in outputs], expected)


@pytest.mark.integration
def test_failed_verification_keeps_the_existing_file(export, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: [1.05 * run(*arguments)[0]])
    Path("room.onnx").write_text("earlier")
    result = export("--out", "room.onnx")
    assert (result.exit_code, "differs from PyTorch's by 5." in result.stderr) == (1, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"room.onnx": "earlier"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "a.onnx"], "--caption"),
        (["--out", "photo.jpg", "--caption", "A room."], ".onnx"),
        (["--out", "a.onnx", "--caption", "A room.", "--size", 0, 640], "each side must be"),
        (["--out", "a.onnx", "--caption", "A room.", "--focal", 26], "field of view"),
    ],
)
def test_invalid_options_are_refused(cli, fake_predictor, options, message):
    result = cli("export", *options)
    assert (result.exit_code, message in result.stderr) == (1, True)


def test_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: None)
    assert "`onnx` extra. Run `pip install" in cli("export", "--out", "a.onnx", "--caption", "A room.").stderr

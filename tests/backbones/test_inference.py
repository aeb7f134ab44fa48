"""Input sizes, batching, precision and devices of a loaded backbone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from depthcal.errors import DepthcalError
from depthcal.frozen.backbones import load_backbone, runtime
from depthcal.frozen.backbones.preprocessing import compute_input_size
from depthcal.presets import get_preset
from tests.backbones.images import add_white_border, make_image


def outputs_equal(a, b):
    return torch.equal(a.y, b.y) and all(torch.equal(a.features[name], b.features[name]) for name in a.features)


@pytest.mark.parametrize(
    ("frame", "size", "expected"),
    [
        ((480, 640), 518, (518, 686)),
        ((427, 561), 518, (518, 686)),
        ((352, 1216), 518, (518, 1792)),
        ((8064, 6048), 518, (686, 518)),
        ((5, 5), 518, (518, 518)),
        ((480, 640), 266, (266, 350)),
        ((100, 100), 300, (308, 308)),
        ((1000, 12000), 518, (168, 2072)),
        ((480, 640), (434, 560), (434, 560)),
    ],
)
def test_input_size(frame, size, expected):
    assert compute_input_size(*frame, size, 14) == expected


@given(st.integers(1, 100_000), st.integers(1, 100_000))
def test_input_size_is_positive_and_bounded(height, width):
    sides = compute_input_size(height, width, 518, 14)
    assert all(side % 14 == 0 and 14 <= side <= 4 * 518 for side in sides) and min(sides) <= 518


def test_presets_give_rsas_sizes_and_share_models_with_the_zero_shot_sets():
    anything, dpt = get_preset("paper-depth-anything"), get_preset("paper-dpt")
    assert compute_input_size(480, 640, anything.get_backbone_config("nyu").size, 14) == (434, 560)
    assert compute_input_size(352, 1216, anything.get_backbone_config("kitti").size, 14) == (350, 1204)
    assert compute_input_size(480, 640, dpt.get_backbone_config("nyu").size, 32) == (480, 640)
    assert compute_input_size(352, 1216, dpt.get_backbone_config("kitti").size, 32) == (352, 1216)
    assert "nyu" in dpt.get_backbone_config("sunrgbd").backbone and "kitti" in dpt.get_backbone_config("ddad").backbone
    with pytest.raises(DepthcalError, match="--backbone"):
        dpt.get_backbone_config("mycam")
    with pytest.raises(DepthcalError, match="paper-dpt"):
        get_preset("dpt")


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (3, 900), (900, 40)])
def test_output_has_image_size_for_extreme_shapes(model_directory, shape):
    y = load_backbone(model_directory).run([make_image(*shape)]).y
    assert y.shape == (1, *shape) and y.dtype == torch.float32 and y.isfinite().all()


def test_read_only_and_strided_arrays_are_accepted(model_directory):
    backbone, image = load_backbone(model_directory), make_image(60, 80)
    view = image[::-1, ::-1].copy()[::-1, ::-1]
    view.flags.writeable = False
    assert outputs_equal(backbone.run([view]), backbone.run([image]))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_output_is_independent_of_batch_and_thread(model_directory, precision):
    backbone = load_backbone(model_directory, precision=precision)
    images = [make_image(120, 160, seed) for seed in range(5)] + [add_white_border(make_image(116, 156), 2, 2, 2, 2)]
    alone = [backbone.run([image]) for image in images]
    together = backbone.run(images)
    assert torch.equal(together.y, torch.cat([one.y for one in alone]))
    for name, value in together.features.items():
        assert value.dtype == torch.float32 and torch.equal(value, torch.cat([one.features[name] for one in alone]))
    with ThreadPoolExecutor(3) as pool:
        assert all(map(outputs_equal, pool.map(lambda image: backbone.run([image]), images * 3), alone * 3))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_reduced_precision_is_accurate_and_not_quantized(model_directory, precision):
    image = make_image(56, 70)  # at the network's size, so that resizing does not hide quantization steps
    exact, reduced = (load_backbone(model_directory, precision=name).run([image]).y for name in ("float32", precision))
    assert (reduced - exact).abs().mean() < 0.02 * exact.mean()
    assert reduced.unique().numel() > 0.9 * exact.unique().numel()


def test_aspect_feature_is_width_over_height_before_cropping(model_directory):
    images = [make_image(120, 200), add_white_border(make_image(116, 196), 2, 2, 2, 2)]
    torch.testing.assert_close(
        load_backbone(model_directory).run(images).features["aspect"], torch.full((2, 1), 200 / 120)
    )


def test_dtype_argument_converts_only_y(model_directory):
    backbone, images = load_backbone(model_directory), [make_image(60, 80)]
    output = backbone.run(images, dtype=torch.float16)
    assert torch.equal(output.y, backbone.run(images).y.half())
    assert {vector.dtype for vector in output.features.values()} == {torch.float32}


def test_public_layers_are_used_without_private_onednn_operators(model_directory, monkeypatch):
    images = [make_image(60, 80)]
    expected = load_backbone(model_directory, precision="float32").run(images).y
    monkeypatch.setattr(runtime, "ONEDNN_OPERATORS", ("_no_such_operator",))
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    torch.testing.assert_close(
        load_backbone(model_directory, precision="float32").run(images).y, expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_cuda_matches_cpu_before_and_after_graph_capture(model_directory, precision):
    """Three input shapes share the graph pool, from three threads. The largest image is resized on the CPU."""
    batches = [
        batch
        for seed in range(6)
        for batch in (
            [make_image(120, 160, seed), add_white_border(make_image(116, 156, seed), 2, 2, 2, 2)],
            [make_image(160, 120, seed)],
            [make_image(600, 600, seed)],
        )
    ]
    reference = load_backbone(model_directory, precision="float32", device="cpu")
    backbone = load_backbone(model_directory, precision=precision, device="cuda")
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(backbone.run, batches))
    assert len(backbone._model.graphs) == 3
    for output, expected in zip(outputs, map(reference.run, batches), strict=True):
        assert output.y.is_cpu and (output.y - expected.y).abs().mean() < 0.02 * expected.y.mean()
        torch.testing.assert_close(output.features, expected.features, rtol=0.05, atol=0.1)

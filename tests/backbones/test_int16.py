"""The int16 kernels against their definitions in float64."""

import pytest
import torch
import torch.nn.functional as F

from depthcal.errors import DepthcalError
from depthcal.frozen.backbones import load_backbone
from depthcal.frozen.backbones.int16.attention import attend_int16
from depthcal.frozen.backbones.int16.matmul import Int16Layer
from depthcal.frozen.backbones.layers import ACTIVATIONS
from depthcal.frozen.backbones.runtime import select_runtime, supports_int16
from tests.backbones.attention import compute_attention
from tests.backbones.images import make_image
from tests.tiny import write_tiny_dpt

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not supports_int16(CPU), reason="needs AVX2 and OpenMP")


def make_tensor(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_accurate(actual, expected, tolerance=1e-3):
    assert actual.shape == expected.shape and actual.dtype == torch.float32
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("row_count", "inputs", "outputs"), [(1, 8, 16), (7, 384, 48), (97, 1536, 32), (192, 24, 16)])
def test_linear_matches_definition(row_count, inputs, outputs, activation):
    x, weight, bias = make_tensor(2, row_count, inputs), make_tensor(outputs, inputs, seed=1), make_tensor(outputs)
    expected = ACTIVATIONS[activation](F.linear(x.double(), weight.double(), bias.double()))
    assert_accurate(Int16Layer(weight, bias, activation).apply_linear(x), expected)


def test_gelu_is_accurate_over_its_whole_range():
    x = torch.cat([torch.linspace(-8, 8, 1596), torch.tensor([-1e6, -300, 300, 1e6])])
    actual = Int16Layer(torch.zeros(1600, 8), x, "gelu").apply_linear(torch.zeros(1, 8))[0]
    torch.testing.assert_close(actual.double(), F.gelu(x.double()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("kernel_size", "stride", "padding"), [(1, 1, 0), (3, 1, 1), (3, 2, 1), (7, 2, 0)])
@pytest.mark.parametrize("size", [(7, 7), (9, 31)])
def test_convolution_matches_definition(size, kernel_size, stride, padding):
    x, weight = make_tensor(2, 24, *size), make_tensor(32, 24, kernel_size, kernel_size, seed=1)
    expected = F.conv2d(x.double(), weight.double(), None, stride, padding)
    assert_accurate(Int16Layer(weight, None, "none").apply_convolution(x, stride, padding), expected)


@pytest.mark.parametrize("size", [(5, 9), (32, 20), (33, 20), (70, 98)])
def test_upsampled_convolution_matches_definition(size):
    x, weight = make_tensor(1, 8, 5, 9), make_tensor(16, 8, 3, 3, seed=1)
    upsampled = F.interpolate(x.double(), size, mode="bilinear", align_corners=True)
    bands = list(Int16Layer(weight, None, "none").iterate_upsampled_bands(x[0], size))
    assert_accurate(torch.cat(bands), F.conv2d(upsampled, weight.double(), padding=1)[0].movedim(0, -1))


def test_parallel_operands_do_not_overflow():
    """Equality in the Cauchy-Schwarz inequality gives the largest possible integer sums."""
    linear = Int16Layer(torch.ones(16, 4096), None, "none").apply_linear(torch.full((1, 4096), -1e6))
    assert_accurate(linear, torch.full((1, 16), -4096e6), 3e-3)
    convolution = Int16Layer(torch.ones(16, 1024, 3, 3), None, "none").apply_convolution(
        torch.ones(1, 1024, 3, 3), 1, 0
    )
    assert_accurate(convolution, torch.full((1, 16, 1, 1), 9216.0), 3e-3)
    qkv = torch.full((1, 192, 192), 50.0)
    qkv[:, ::96, 64:128] *= -1  # the largest difference between two scores
    assert_accurate(attend_int16(qkv, 1), torch.full((1, 192, 64), 50.0))


def test_outlier_and_nan_rows_do_not_affect_other_rows():
    x, layer = make_tensor(4, 64), Int16Layer(make_tensor(16, 64, seed=1), None, "relu")
    expected = layer.apply_linear(x)
    x[0, 0], x[1, 0] = 1e8, torch.nan
    actual = layer.apply_linear(x)
    assert torch.equal(actual[2:], expected[2:]) and actual[1].isnan().all()


def test_results_are_independent_of_the_default_dtype_and_device():
    weight, x, qkv = make_tensor(16, 8, 3, 3, seed=1), make_tensor(1, 8, 5, 9), make_tensor(1, 7, 192)

    def run_kernels():
        layer = Int16Layer(weight, None, "none")
        return layer.apply_convolution(x, 1, 1), *layer.iterate_upsampled_bands(x[0], (9, 11)), attend_int16(qkv, 1)

    expected = run_kernels()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = run_kernels()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(8, 8), (16, 4), (16, 8, 1, 3)])
def test_weights_that_the_kernel_would_read_out_of_bounds_are_unsupported(shape):
    assert not Int16Layer.supports_weight(make_tensor(*shape))


def test_wrong_channel_count_is_refused():
    with pytest.raises(RuntimeError, match="Expected 64 input channels, got 32"):
        Int16Layer(make_tensor(16, 64), None, "none").apply_linear(make_tensor(2, 32))


@pytest.mark.parametrize("token_count", [1, 2, 17, 95, 96, 97, 301])
@pytest.mark.parametrize("std", [0.1, 3])
def test_attention_matches_definition(token_count, std):
    qkv = std * make_tensor(2, token_count, 3 * 192)
    assert_accurate(attend_int16(qkv, 3), compute_attention(qkv, 3), 3e-3)


def test_attention_ignores_padding_when_all_scores_are_negative():
    qkv = make_tensor(1, 101, 192)
    qkv[..., :64] += 5
    qkv[..., 64:128] -= 5
    assert_accurate(attend_int16(qkv, 1), compute_attention(qkv, 1), 5e-3)


def test_output_is_independent_of_thread_count(set_thread_count):
    qkv, layer = make_tensor(1, 300, 384), Int16Layer(make_tensor(32, 128, seed=1), None, "gelu")
    outputs = []
    for thread_count in 1, 3:
        set_thread_count(thread_count)
        outputs.append(layer.apply_linear(attend_int16(qkv, 2)))
    assert torch.equal(*outputs)


def test_backbones_match_float32(model_directory, tmp_path):
    for directory in (model_directory, write_tiny_dpt(tmp_path)):
        backbone, images = load_backbone(directory, size=128, precision="int16"), [make_image(60, 80)]
        actual, expected = backbone.run(images), load_backbone(directory, size=128, precision="float32").run(images)
        assert backbone.precision == "int16" and not torch.equal(actual.y, expected.y)
        assert_accurate(actual.y, expected.y, 5e-3)
        for name, vector in actual.features.items():
            assert_accurate(vector, expected.features[name], 2e-3)


@pytest.mark.parametrize(("capability", "expected"), [("AVX2", "int16"), ("AVX512", "float32"), ("DEFAULT", "float32")])
def test_auto_selects_int16_only_on_avx2(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert select_runtime("auto", CPU).precision == expected


def test_int16_is_refused_on_cuda():
    with pytest.raises(DepthcalError, match="int16 needs"):
        select_runtime("int16", torch.device("cuda"))

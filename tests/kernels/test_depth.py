"""The depth loss and the metrics, on every backend, against float64 autograd and plain NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from depthcal.kernels import COLUMNS, Pixels, compute_depth_loss, depth_loss, depth_metrics, metric_depth
from tests.kernels.images import DTYPES, create_image, densities, seeds

KINDS = "l1", "relative"
RAGGED_SIZES = 1, 0, 7, 4096, 17, 16385, 2047, 9007  # a multiple of 8 in all, for which Triton uses wide loads


def create_tensors(device, *rows):
    return [torch.tensor(row, device=device) for row in rows]


def pack_maps(maps, device="cpu", per_metre=None):
    return Pixels.pack(*zip(*maps, strict=True), per_metre or [1000] * len(maps)).to(device)


def compute_loss_table(pixels, index, alpha, beta, kind="l1"):
    return torch.stack(depth_loss(pixels, *create_tensors(pixels.y.device, index, alpha, beta), kind), 1).cpu().numpy()


def check_loss(actual, y, metres, alpha, beta, kind, weight=None):
    valid = metres > 0
    if not valid.any():
        assert_array_equal(actual, 0)
        return
    weight = np.ones(len(y)) if weight is None else weight
    y, metres, weight = (torch.tensor(part[valid].astype(np.float64)) for part in (y, metres, weight))
    a, b = (torch.full_like(y, float(np.float32(value)), requires_grad=True) for value in (alpha, beta))
    depth = 1 / (a * y + b).clamp(min=1e-6)
    error = depth / metres - 1 if kind == "relative" else depth - metres
    loss = (error.abs() * weight).sum() / weight.sum()
    assert actual[0] == pytest.approx(loss.item(), rel=2e-5, abs=1e-5)
    # The terms of a gradient cancel, and float32 may give either sign to a pixel that is fitted almost exactly.
    tied = (depth / metres - 1).abs() < 1e-6
    for value, terms in zip(actual[1:], torch.autograd.grad(loss, (a, b)), strict=True):
        assert abs(value - terms.sum()) <= 2e-5 * terms.abs().sum() + 2 * terms[tied].abs().sum()


def check_metrics(actual, y, metres, alpha, beta, min_depth, max_depth, spread):
    y, truth = y[metres > 0].astype(np.float64), metres[metres > 0]
    assert actual[9] == len(y)
    if not len(y):
        assert np.isnan(actual[:9]).all()
        return
    depth = np.clip(1 / np.maximum(alpha * y + beta, 1e-6), min_depth, max_depth)
    ratio, width = np.maximum(depth / truth, truth / depth), spread[0] + spread[1] * depth + spread[2] / depth
    means = {
        "abs_rel": np.mean(np.abs(depth - truth) / truth),
        "rmse": np.sqrt(np.mean((depth - truth) ** 2)),
        "rmse_log": np.sqrt(np.mean((np.log(depth) - np.log(truth)) ** 2)),
        "log10": np.mean(np.abs(np.log10(depth) - np.log10(truth))),
        "log_width": np.mean(2 * width),
    }
    for name, value in means.items():
        assert actual[COLUMNS.index(name)] == pytest.approx(value, rel=2e-5, abs=1e-5), name
    for name, bound in {"delta1": 1.25, "delta2": 1.25**2, "delta3": 1.25**3, "coverage": np.exp(width)}.items():
        assert np.mean(ratio < bound * 0.999998) <= actual[COLUMNS.index(name)] <= np.mean(ratio < bound * 1.000002)


def check_loss_and_metrics(device, maps, index, alpha, beta, per_metre):
    pixels = pack_maps(maps, device, per_metre)
    spread = [[0.1 + 0.02 * m, 0.005 * (m % 3 != 1), 0.05 * (m % 3 != 1)] for m in range(len(index))]
    metrics = (
        depth_metrics(pixels, *create_tensors(device, index, alpha, beta), 0.7, 40, *create_tensors(device, spread))
        .cpu()
        .numpy()
    )
    losses = {kind: compute_loss_table(pixels, index, alpha, beta, kind) for kind in KINDS}
    for m, n in enumerate(index):
        case = maps[n][0], maps[n][1].astype(np.float64) / per_metre[n], alpha[m], beta[m]
        check_metrics(metrics[m], *case, 0.7, 40, spread[m])
        for kind in KINDS:
            check_loss(losses[kind][m], *case, kind)


class TestEveryBackend:
    def test_matches_a_manual_calculation(self, backend_device):
        # Predictions of 1 and 1/2 m against 2 and 1/4 m. The third pixel has no ground truth.
        pixels = pack_maps([(np.float16([1, 3, 5]), np.uint16([2000, 250, 0]))], backend_device)
        assert_allclose(
            compute_loss_table(pixels, [0], [0.5], [0.5]), [[0.625, (1 - 3 / 4) / 2, (1 - 1 / 4) / 2]], rtol=1e-6
        )
        assert_allclose(
            compute_loss_table(pixels, [0], [0.5], [0.5], "relative"),
            [[0.75, (1 / 2 - 3) / 2, (1 / 2 - 1) / 2]],
            rtol=1e-6,
        )
        metrics = depth_metrics(pixels, *create_tensors(backend_device, [0], [0.5], [0.5]), 0.001, 10)
        assert metrics.dtype == torch.float64
        expected = 0.75, np.sqrt(17 / 32), np.log(2), np.log10(2), 0, 0, 0, np.nan, np.nan, 2
        assert_allclose(metrics.cpu()[0], expected, rtol=1e-6)

    def test_delta_is_strict(self, backend_device):
        pixels = pack_maps(
            [(np.float16([1, 1, 1]), np.uint16([319, 320, 500]))], backend_device, [256]
        )  # 320 / 256 = 1.25
        metrics = depth_metrics(pixels, *create_tensors(backend_device, [0], [1.0], [0.0]), 0.001, 10)
        assert metrics[0, 4:7].tolist() == [1 / 3, 2 / 3, 2 / 3]

    @pytest.mark.parametrize("dtypes", DTYPES)
    def test_ragged_sparse_and_empty_images(self, backend_device, dtypes):
        per_metre = [1000, 256] * 4
        maps = [
            create_image(n, size, (1, 0.9, 0, 0.05)[n % 4], dtypes, per_metre[n]) for n, size in enumerate(RAGGED_SIZES)
        ]
        index = [7, 5, 0, 1, 2, 3, 4, 5, 6]
        check_loss_and_metrics(backend_device, maps, index, [0.15 + 0.01 * m for m in range(9)], [0.02] * 9, per_metre)

    @settings(max_examples=20)
    @given(
        st.lists(st.builds(create_image, seeds, st.integers(0, 5000), densities), min_size=1, max_size=3),
        st.floats(0.01, 2),
        st.floats(0.005, 1),
    )
    def test_random_images(self, backend_device, maps, ratio, beta):
        n = len(maps)
        check_loss_and_metrics(
            backend_device, maps, list(range(n))[::-1], [ratio * beta * 10] * n, [beta] * n, [1000] * n
        )

    @pytest.mark.parametrize("kind", KINDS)
    def test_clamped_pixels_add_to_the_loss_but_not_to_the_gradient(self, backend_device, kind):
        y, depth = np.float16([-1, 0, 6e-8, 2] * 20), np.uint16([3000] * 80)
        actual = compute_loss_table(pack_maps([(y, depth)], backend_device), [0, 0], [0.5, -1.0], [0.0, -2.0], kind)
        check_loss(actual[0], y, depth / 1000, 0.5, 0.0, kind)
        assert_allclose(actual[1], [1e6 - 3 if kind == "l1" else 1e6 / 3 - 1, 0, 0], rtol=1e-6)

    def test_an_exact_fit_has_no_gradient(self, backend_device):
        pixels = pack_maps([(np.float16([0.5, 1, 2]), np.uint16([512, 256, 128]))], backend_device, [256])
        for kind in KINDS:
            assert_array_equal(compute_loss_table(pixels, [0], [1.0], [0.0], kind), 0)

    def test_sketches_are_weighted(self, backend_device):
        y, metres = (part.reshape(3, 1024) for part in create_image(0, 3072, 0.8, DTYPES[3], per_metre=1))
        weight = np.random.default_rng(0).random((3, 1024), np.float32)
        pixels = Pixels.from_sketches(y, metres, weight)
        assert np.shares_memory(pixels.y.numpy(), y)
        for kind in KINDS:
            for n, actual in zip(
                [2, 0], compute_loss_table(pixels.to(backend_device), [2, 0], [0.2] * 2, [0.02] * 2, kind), strict=True
            ):
                check_loss(actual, y[n], metres[n], 0.2, 0.02, kind, weight[n])

    def test_non_finite_values_at_invalid_pixels_are_ignored(self, backend_device):
        y, depth = np.float16([np.nan, np.inf, 1, 1, 1] * 9), np.float32([0, 0, np.nan, -1, 2000] * 9)
        assert_allclose(
            compute_loss_table(pack_maps([(y, depth)], backend_device), [0], [1.0], [0.0]), [[1, 1, 1]], rtol=1e-6
        )

    def test_nan_calibration_propagates(self, backend_device):
        pixels = pack_maps([create_image(0, 100)], backend_device)
        for kind in KINDS:
            assert np.isnan(compute_loss_table(pixels, [0], [np.nan], [0.1], kind)[0, 0])
        metrics = depth_metrics(pixels, *create_tensors(backend_device, [0], [np.nan], [0.1]), 0.001, 10)
        assert metrics[0, :4].isnan().all()
        assert not metrics[0, 4:7].any()

    def test_no_pixels_and_no_images(self, backend_device):
        pixels = pack_maps([create_image(0, 0)], backend_device)
        assert_array_equal(compute_loss_table(pixels, [0], [1.0], [0.0]), 0)
        empty = torch.zeros(0, device=backend_device)
        assert depth_loss(pixels, empty.long(), empty, empty)[0].shape == (0,)

    def test_takes_strided_float64_tensors_under_autograd(self, backend_device):
        pixels = pack_maps([create_image(0, 100), create_image(1, 50)], backend_device)
        parameters = torch.tensor(
            [[0.25, 0.125], [0.5, 0.25]], dtype=torch.float64, device=backend_device, requires_grad=True
        )
        actual = torch.stack(depth_loss(pixels, torch.arange(2, device=backend_device), *parameters.unbind(1)), 1)
        assert_array_equal(actual.cpu(), compute_loss_table(pixels, [0, 1], [0.25, 0.5], [0.125, 0.25]))

    @pytest.mark.parametrize("kind", KINDS)
    def test_autograd_function_matches_float64_autograd(self, backend_device, kind):
        maps = [create_image(0, 300), create_image(1, 200), create_image(2, 10, density=0)]
        index, upstream = create_tensors(backend_device, [1, 0, 1, 2], [1.0, -2.0, 0.5, 3.0])
        theta = torch.tensor(
            [[-1.5, -4.0], [-1.8, -3.0], [-1.2, -5.0], [0, 0]], device=backend_device, requires_grad=True
        )
        loss = compute_depth_loss(pack_maps(maps, backend_device), index, *theta.exp().unbind(1), kind)
        loss *= upstream  # in place
        loss.sum().backward()

        exact_theta, exact_losses = theta.detach().cpu().double().requires_grad_(), []
        for (alpha, beta), n in zip(exact_theta.exp()[:3], index[:3].tolist(), strict=True):
            y, truth = (torch.from_numpy(values[maps[n][1] > 0].astype(float)) for values in maps[n])
            error = (1 / (alpha * y + beta).clamp(min=1e-6) - truth / 1000).abs()
            exact_losses.append((error / (truth / 1000) if kind == "relative" else error).mean())
        expected = torch.stack([*exact_losses, torch.zeros(())]) * upstream.cpu()
        expected.sum().backward()
        assert_allclose(loss.detach().cpu(), expected.detach(), rtol=1e-5)
        assert_allclose(theta.grad.cpu(), exact_theta.grad, rtol=1e-4)

    def test_repeated_calls_with_unaligned_tensors(self, backend_device):
        """The CUDA backend reuses a compiled kernel, which must not assume the first call's address alignment."""
        y, depth = create_image(0, 4104)
        maps = pack_maps([(y, depth)], backend_device)
        index, alpha, beta = create_tensors(backend_device, [0] * 3, [0.2] * 3, [0.02] * 3)
        for first in 0, 0, 1, 1:
            planes = maps.y[first : first + 4096], maps.depth[first : first + 4096], None
            pixels = Pixels(*planes, maps.start, maps.count - 8, maps.per_metre)
            arguments = pixels, index[first:], alpha[first:], beta[first:]
            case = y[first : first + 4096], depth[first : first + 4096] / 1000, 0.2, 0.02
            check_loss(torch.stack(depth_loss(*arguments), 1).cpu().numpy()[-1], *case, "l1")
            spread = torch.full((4, 3), 0.1, device=backend_device)[1 + first :]
            check_metrics(depth_metrics(*arguments, 0.7, 40, spread).cpu().numpy()[-1], *case, 0.7, 40, [0.1] * 3)


@pytest.mark.integration
def test_autograd_function_runs_under_torch_compile():
    pixels = pack_maps([(np.float16([1, 3, 5]), np.uint16([2000, 250, 0]))])
    parameters = torch.ones(2, 1, requires_grad=True)
    compiled = torch.compile(lambda x: compute_depth_loss(pixels, torch.tensor([0]), *(x / 2)).sum(), backend="eager")
    compiled(parameters).backward()
    assert_allclose(parameters.grad, [[1 / 16], [3 / 16]], rtol=1e-6)


def test_sums_are_accurate_over_a_large_image():
    check_loss_and_metrics("cpu", [create_image(0, 1216 * 1936)], [0], [0.2], [0.02], [1000])


@pytest.mark.generic_cpu
def test_every_float16_is_read_exactly():
    y = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ones = torch.ones(len(y), dtype=torch.int64)
    pixels = Pixels(torch.from_numpy(y), 2 * ones.float(), None, torch.arange(len(y)), ones, ones.float())
    # With alpha 0 and beta 1 the prediction is 1 m, short of 2 m, and the derivative by alpha is Y itself.
    loss, d_alpha, _ = depth_loss(pixels, pixels.start, 0 * ones, ones)
    assert_array_equal(d_alpha[np.isfinite(y)], y[np.isfinite(y)])
    assert loss[~np.isfinite(y)].isnan().all()


def test_the_logarithm_is_accurate_over_its_range():
    metres = torch.cat([torch.logspace(-9, 9, 4001), torch.linspace(0.5, 2, 4001)])
    ones = torch.ones_like(metres)
    pixels = Pixels.from_sketches(ones[:, None], metres[:, None], ones[:, None])
    actual = depth_metrics(pixels, pixels.start, ones, 0 * ones, 0.001, 10)[:, COLUMNS.index("log10")]
    assert_allclose(actual, metres.double().log10().abs(), rtol=4e-7, atol=5e-8)


def test_results_are_independent_of_thread_count(set_thread_count):
    pixels = pack_maps([create_image(n, 50_001 * n) for n in range(4)])
    arguments = pixels, *create_tensors("cpu", [3, 1, 2, 0], [0.2] * 4, [0.02] * 4)

    def run_kernels(_=None):
        return np.column_stack([*depth_loss(*arguments), depth_metrics(*arguments, 0.001, 80)])

    set_thread_count(1)
    expected = run_kernels()
    set_thread_count(3)
    with ThreadPoolExecutor(3) as pool:
        for actual in run_kernels(), *pool.map(run_kernels, range(6)):
            assert_array_equal(actual, expected)


def test_eq_2_clamps_at_epsilon():
    assert_allclose(metric_depth(torch.tensor([3.0, -1.0]), torch.tensor(0.5), torch.tensor(0.5)), [0.5, 1e6])


def test_pack_mixes_dtypes_and_shapes():
    pixels = Pixels.pack(
        [np.float16([[1, 2]]), np.float32([3])], [np.uint16([[60000, 0]]), np.float32([0.5])], [256, 1]
    )
    assert (pixels.y.tolist(), pixels.depth.tolist()) == ([1, 2, 3], [60000, 0, 0.5])
    assert (pixels.start.tolist(), pixels.count.tolist(), pixels.longest) == ([0, 2], [2, 1], 2)


def test_out_of_bounds_arguments_raise():
    pixels = pack_maps([create_image(0, 10)])
    for index in 1, -1:
        with pytest.raises(IndexError):
            compute_loss_table(pixels, [index], [1.0], [0.0])
    with pytest.raises(ValueError, match="must all have shape"):
        compute_loss_table(pixels, [0, 0], [1.0], [0.0])
    with pytest.raises(ValueError, match="dtype int64"):
        compute_loss_table(pixels, [0.0], [1.0], [0.0])
    with pytest.raises(ValueError, match="on one device"):
        depth_loss(pixels, torch.tensor([0]), torch.ones(1, device="meta"), torch.ones(1))
    with pytest.raises(ValueError, match="`kind` must be"):
        compute_loss_table(pixels, [0], [1.0], [0.0], "l2")
    with pytest.raises(ValueError, match="spread"):
        depth_metrics(pixels, *create_tensors("cpu", [0], [1.0], [0.0]), 0.001, 10, torch.zeros(1, 2))
    with pytest.raises(ValueError, match="outside"):
        Pixels(pixels.y, pixels.depth, None, pixels.start + 1, pixels.count, pixels.per_metre)
    with pytest.raises(ValueError, match="`depth` must be contiguous, of shape"):
        Pixels(pixels.y, pixels.depth[1:], None, pixels.start, pixels.count, pixels.per_metre)
    with pytest.raises(ValueError, match="`depth` must have one of the dtypes"):
        pack_maps([(np.float16([1]), np.int16([1]))])
    with pytest.raises(ValueError, match="equal pixel counts"):
        pack_maps([(np.float16([1]), np.uint16([1, 2]))])

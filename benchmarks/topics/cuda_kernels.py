"""The Triton kernels against `torch.compile` at batch 8, and against the memory bandwidth on a large batch.

Each kernel is timed twice: called from Python, where launch overhead dominates, and replayed in a CUDA graph, which
measures GPU time. The peer is the faster of `kernels.reference` compiled, and the same arithmetic on dense maps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from depthcal.kernels import Pixels, depth_loss, depth_metrics, linear_step, reference

from ..hardware import compare_to_bandwidth
from ..inputs import BATCH_SIZE, MAP_PIXELS, WEIGHT_COUNT, create_random_layers, create_random_maps
from ..measurement import Context, Measurement
from ..peers import create_plain_update
from ..timing import Work, time_alternately

MIN_DEPTH, MAX_DEPTH = 0.001, 10.0


def measure_topic(context: Context) -> Iterator[Measurement]:
    device, image_count = context.device, context.select_size(1024, 16)
    pixels = create_random_maps(image_count, device)
    order = torch.randperm(image_count, device=device)
    batches = [batch.clone() for batch in order.split(BATCH_SIZE)[:64]]  # together far larger than the L2 cache
    alpha, beta = (torch.full((BATCH_SIZE,), value, device=device) for value in (0.18, 0.02))
    spread = torch.full((BATCH_SIZE, 3), 0.05, device=device)
    dense_maps = pixels.y.view(image_count, -1), pixels.depth.view(torch.int16).view(image_count, -1)

    loss_peers = [
        partial(torch.compile(reference.compute_loss_and_gradient), pixels, alpha=alpha, beta=beta, relative=False),
        partial(torch.compile(compute_dense_loss), *dense_maps, alpha=alpha, beta=beta),
    ]
    yield from compare_kernel(
        "depth loss and gradient", partial(depth_loss, pixels, alpha=alpha, beta=beta), loss_peers, batches
    )
    options = {"alpha": alpha, "beta": beta, "min_depth": MIN_DEPTH, "max_depth": MAX_DEPTH, "spread": spread}
    metric_peers = [
        partial(torch.compile(reference.compute_metrics), pixels, **options),
        partial(torch.compile(compute_dense_metrics), *dense_maps, alpha=alpha, beta=beta, spread=spread),
    ]
    yield from compare_kernel("all metrics", partial(depth_metrics, pixels, **options), metric_peers, batches)
    yield from measure_large_batch(pixels, order)

    layers = create_random_layers(device)
    works = (lambda: [linear_step(**layer) for layer in layers]), create_plain_update(layers)
    seconds, peer_seconds = time_calls([[work] * 16 for work in works], device, use_graph=True)
    yield Measurement(
        "backward pass and AdamW of the paper's heads, in a CUDA graph",
        seconds,
        "cuBLAS and capturable fused AdamW",
        peer_seconds,
        required=1,
        **compare_to_bandwidth(24 * WEIGHT_COUNT, seconds, device),
    )


def compare_kernel(
    name: str, kernel: Callable, peers: Sequence[Callable], batches: Sequence[Tensor]
) -> Iterator[Measurement]:
    result, device = kernel(batches[0]), batches[0].device.type
    for peer in peers:
        actual = torch.stack(result) if isinstance(result, tuple) else result
        torch.testing.assert_close(actual, peer(batches[0]), rtol=1e-3, atol=1e-3)
    calls = [[partial(function, batch) for batch in batches] for function in (kernel, *peers)]
    for mode, use_graph in ("called from Python", False), ("in a CUDA graph", True):
        seconds, reference_seconds, dense_seconds = time_calls(calls, device, use_graph)
        yield Measurement(
            f"{name}, {BATCH_SIZE} maps, {mode}",
            seconds,
            "`torch.compile`",
            min(reference_seconds, dense_seconds),
            required=2,
            note=f"{reference_seconds / seconds:.1f}x the reference, {dense_seconds / seconds:.1f}x the dense form",
            **compare_to_bandwidth(4 * BATCH_SIZE * MAP_PIXELS, seconds, device),
        )


def measure_large_batch(pixels: Pixels, index: Tensor) -> Iterator[Measurement]:
    device, arguments = index.device.type, (pixels, index, *torch.full((2, len(index)), 0.1, device=index.device))
    kernels = {
        "depth loss and gradient": lambda: depth_loss(*arguments),
        "all metrics": lambda: depth_metrics(*arguments, MIN_DEPTH, MAX_DEPTH),
    }
    for name, kernel in kernels.items():
        (seconds,) = time_calls([[kernel] * 10], device, use_graph=False)
        limit = compare_to_bandwidth(4 * len(index) * MAP_PIXELS, seconds, device)
        yield Measurement(f"{name}, {len(index):,} maps", seconds, **limit)


def time_calls(call_lists: Sequence[Sequence[Work]], device: str, use_graph: bool) -> list[float]:
    """Return the seconds per call in each list, with one synchronization after the whole list."""

    def create_runner(calls: Sequence[Work]) -> Work:
        def run_calls() -> None:
            for call in calls:
                call()

        run = capture_graph(run_calls) if use_graph else run_calls
        return lambda: (run(), torch.get_device_module(device).synchronize())

    times = time_alternately(*map(create_runner, call_lists), repeats=9)
    return [seconds / len(calls) for seconds, calls in zip(times, call_lists, strict=True)]


def capture_graph(work: Work) -> Work:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def compute_dense_loss(ys: Tensor, millimetres: Tensor, index: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """The loss with its gradient in closed form, for (N, P) maps of one size."""
    y, truth = ys[index].float(), millimetres[index] * 0.001
    inverse, valid = alpha[:, None] * y + beta[:, None], truth > 0
    depth = 1 / inverse.clamp(min=1e-6)
    residual = (truth - depth) * valid
    slope = residual.sign() * depth**2 * (inverse >= 1e-6)
    return torch.stack([term.sum(1) for term in (residual.abs(), slope * y, slope)]) / valid.float().sum(1)


def compute_dense_metrics(
    ys: Tensor, millimetres: Tensor, index: Tensor, alpha: Tensor, beta: Tensor, spread: Tensor
) -> Tensor:
    y, truth = ys[index].float(), millimetres[index] * 0.001
    depth = reference.metric_depth(y, alpha[:, None], beta[:, None]).clamp(MIN_DEPTH, MAX_DEPTH)
    ratio, error = torch.maximum(depth / truth, truth / depth), depth - truth
    log_error, half_width = ratio.log(), reference.compute_half_width(depth, spread[:, None])
    terms = error.abs() / truth, error**2, log_error**2, log_error * reference.LOG10_E
    terms += *(ratio < delta for delta in reference.DELTAS), log_error <= half_width, 2 * half_width, truth > 0
    sums = torch.stack([torch.where(truth > 0, term.float(), 0).sum(1) for term in terms], 1)
    return reference.normalize_metric_sums(sums.double())

"""Replay a model as one CUDA graph per input shape, to remove the launch overhead of its several hundred kernels."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

ModelOutput = tuple[Tensor, dict[str, Tensor]]

EAGER_CALL_COUNT = 2
"""Calls with one shape before it is captured. A capture costs several calls, so rare shapes stay eager."""
MAX_GRAPH_COUNT = 8


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_input: Tensor
    static_output: ModelOutput


class CudaGraphCache:
    """A thread-safe replacement for `model`. All callers must use the same CUDA stream."""

    def __init__(self, model: Callable[[Tensor], ModelOutput], device: torch.device) -> None:
        self.model, self.device = model, device
        self.graphs: dict[torch.Size, CapturedGraph] = {}
        self._call_counts: Counter[torch.Size] = Counter()
        self._lock = threading.Lock()
        # Graphs can share one memory pool because replays are serialized and their outputs are copied at once.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(device)

    def __call__(self, pixels: Tensor) -> ModelOutput:
        with self._lock, torch.cuda.device(self.device):
            if pixels.shape not in self.graphs:
                self._call_counts[pixels.shape] += 1
                if self._call_counts[pixels.shape] <= EAGER_CALL_COUNT or len(self.graphs) == MAX_GRAPH_COUNT:
                    return self.model(pixels)
                self.graphs[pixels.shape] = self._capture_graph(pixels.clone())
            graph, static_input, (y, features) = self.graphs[pixels.shape]
            static_input.copy_(pixels)
            graph.replay()
            return y.clone(), {name: vector.clone() for name, vector in features.items()}

    def _capture_graph(self, static_input: Tensor) -> CapturedGraph:
        # cuBLAS and cuDNN create handles and workspaces per thread and stream, which is not allowed during capture.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            self.model(static_input)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory_pool, self._capture_stream, capture_error_mode="thread_local"):
            static_output = self.model(static_input)
        return CapturedGraph(graph, static_input, static_output)

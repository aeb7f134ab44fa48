"""CUDA graph replay for training steps, whose kernels take less time to run than to launch from Python."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphStep:
    """Replays a function that only updates tensors in place. It keeps one graph for each set of argument shapes."""

    def __init__(self) -> None:
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._warm_shapes: set[tuple[torch.Size, ...]] = set()
        self._stream: torch.cuda.Stream | None = None

    def run(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Apply `function(*tensors)`. `function` must be the same in every call.

        The first call with given shapes runs eagerly, so that Triton compiles and cuBLAS allocates its workspace.
        """
        shapes = tuple(tensor.shape for tensor in tensors)
        with torch.cuda.device(tensors[0].device):
            stream = self._stream = self._stream or torch.cuda.Stream()
            if shapes not in self._warm_shapes:
                self._warm_shapes.add(shapes)
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):  # contiguous clones have the layout that the capture will see
                    function(*map(_clone_contiguous, tensors))
                torch.cuda.current_stream().wait_stream(stream)
                return
            if shapes not in self.graphs:
                graph, static_inputs = torch.cuda.CUDAGraph(), list(map(_clone_contiguous, tensors))
                gc.collect()  # freeing an earlier trainer's graphs during a capture would invalidate it
                with torch.cuda.graph(graph, stream=stream):  # records the kernels without running them
                    function(*static_inputs)
                self.graphs[shapes] = graph, static_inputs
            graph, static_inputs = self.graphs[shapes]
            for static_input, tensor in zip(static_inputs, tensors, strict=True):
                static_input.copy_(tensor)
            graph.replay()


def _clone_contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)

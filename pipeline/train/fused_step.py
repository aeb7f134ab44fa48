"""The fast path for built-in heads: AdamW steps on Eq. 10 as compiled kernels.

It computes what `train_module` does with `losses.compute_objective`. Inputs are gathered for a chunk of steps at once,
and on a GPU with all pixels in its memory a chunk is one replay of a CUDA graph.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.heads import CalibrationHeads
from ..calibration.losses import TERM_NAMES
from ..calibration.recipes import Recipe
from ..kernels import Pixels, create_moments
from ..kernels.training_step import LayerState, Objective, run_training_steps
from .cuda_graph import CudaGraphStep
from .examples import Examples, InMemoryPixelLoader, PixelLoader
from .fused_objective import select_objective

MAX_CHUNK_STEPS = 64
MAX_CHUNK_BYTES = {"cpu": 1 << 21, "cuda": 1 << 26}
"""The size limit of a chunk's gathered inputs. On a CPU they must not evict the weights from the cache."""


class FrameTargets(NamedTuple):
    """The per-frame constants of Eq. 10, each (N, 2)."""

    units: Tensor
    """The factors from the heads' (alpha, beta) to those for raw Y."""
    oracle: Tensor
    """The clamped oracle, in the heads' units."""
    oracle_theta: Tensor
    """The oracle in the unconstrained space."""


class FusedStep:
    """Trains the G members of `network` independently. `recipes` gives each member's loss weights."""

    def __init__(
        self,
        network: CalibrationHeads,
        recipes: Sequence[Recipe],
        examples: Examples,
        targets: FrameTargets,
        pixel_loader: PixelLoader,
    ) -> None:
        self._network, self._recipes, self._examples, self._pixel_loader = network, recipes, examples, pixel_loader
        self._targets = torch.cat(targets, 1).float()
        self._layers = {
            name: [LayerState(weight, bias, create_moments(weight)) for weight, bias in mlp.get_layer_tensors()]
            for name, mlp in network.mlps.items()
        }
        self.moments = {name: [layer.moments for layer in layers] for name, layers in self._layers.items()}
        self._term_sums = self._targets.new_zeros(len(recipes), len(TERM_NAMES), dtype=torch.float64)
        use_graph = self._targets.is_cuda and isinstance(pixel_loader, InMemoryPixelLoader)
        self.graph_step = CudaGraphStep() if use_graph else None
        input_width = sum(layers[0].weight.shape[1] for layers in self._layers.values())
        step_bytes = 4 * len(recipes) * network.recipe.batch * input_width
        self._chunk_steps = min(max(MAX_CHUNK_BYTES[self._targets.device.type] // step_bytes, 1), MAX_CHUNK_STEPS)

    @cached_property
    def objective(self) -> Objective:
        """Selected at the first step, so `network.centre` may be set until then."""
        return select_objective(self._network, self._recipes)

    def run_steps(self, samples: Tensor, schedule: Tensor) -> Tensor:
        """Take one step for each batch of `samples`. The last batch may be partial.

        Args:
            samples: (2, G, N) frame indices and rows of the caption embeddings, in each member's order.
            schedule: (steps, G, 4) values of `compute_adamw_hyperparameters`.

        Returns:
            (4, G): each of `TERM_NAMES`, summed over the N samples.
        """
        self._term_sums.zero_()
        chunks = self._split_samples(samples)
        schedules = schedule.contiguous().split([chunk.shape[1] for chunk in chunks])
        pixel_batches = self._iterate_pixel_batches(chunks)
        for chunk, hyper in zip(chunks, schedules, strict=True):
            if self.graph_step:
                self.graph_step.run(self._run_resident_chunk, chunk, hyper)
            else:
                self._run_chunk(chunk, hyper, islice(pixel_batches, len(hyper)))
        return self._term_sums.T.contiguous()

    def _split_samples(self, samples: Tensor) -> list[Tensor]:
        """Return (2, K, G, B) chunks of K consecutive batches. A partial batch is a chunk of its own."""
        batch_size = self._network.recipe.batch
        full_count, remainder = divmod(samples.shape[2], batch_size)
        full, partial = samples.split([full_count * batch_size, remainder], 2)
        batches = full.unflatten(2, (full_count, batch_size)).transpose(1, 2).contiguous()
        chunks = [*batches.split(self._chunk_steps, 1), partial[:, None].contiguous()]
        return [chunk for chunk in chunks if chunk.numel()]

    def _iterate_pixel_batches(self, chunks: Iterable[Tensor]) -> Iterator[tuple[Pixels, Tensor]]:
        return self._pixel_loader.iterate_batches(frames for chunk in chunks for frames in chunk[0].flatten(1))

    def _run_resident_chunk(self, chunk: Tensor, hyper: Tensor) -> None:
        self._run_chunk(chunk, hyper, self._iterate_pixel_batches([chunk]))

    def _run_chunk(self, chunk: Tensor, hyper: Tensor, pixel_batches: Iterable[tuple[Pixels, Tensor]]) -> None:
        """Updates only preallocated tensors and never synchronizes, so it can be captured in a CUDA graph."""
        recipe, (frames, captions), inputs = self._network.recipe, chunk.flatten(1), {}
        for name in self._layers:
            if name == "prior":
                x = self._examples.embeddings.index_select(0, captions).float()
            else:
                x = self._examples.gather_features(recipe.features, frames)
            x = self._network.standardizers[name](x) if recipe.standardise else x
            inputs[name] = x.unflatten(0, chunk.shape[1:])
        targets = self._targets.index_select(0, frames).unflatten(0, chunk.shape[1:])
        terms = run_training_steps(
            self._layers, self.objective, inputs, targets, hyper, pixel_batches, recipe.pixel_loss
        )
        self._term_sums += terms.sum((0, 2), dtype=torch.float64)

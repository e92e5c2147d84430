"""CUDA graphs for decode steps and short prefills, which would otherwise be bound by launching kernels."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor

from disagg.engine.batch import Shape
from disagg.models.batch import Batch

MOST_SEQUENCES = 512
SHORT_PREFILLS = (32, 64, 128, 192, 256, 320, 384, 448, 512)
PROMPTS_IN_A_SHORT_PREFILL = 8


def decode_shapes(max_num_seqs: int) -> list[Shape]:
    most = min(max_num_seqs, MOST_SEQUENCES)
    sizes = [size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 16)) if size < most]
    return [Shape(size, size, 0, size) for size in (*sizes, most)]


def prefill_shapes(max_tokens: int, tile_tokens: int) -> list[Shape]:
    prompts = PROMPTS_IN_A_SHORT_PREFILL
    return [Shape(n, 0, ceil(n / tile_tokens) + prompts, prompts) for n in SHORT_PREFILLS if n <= max_tokens]


class Graphs:
    """All graphs read one input buffer and share one memory pool."""

    def __init__(self, shapes: list[Shape], most_blocks: int) -> None:
        self.shapes = shapes
        size = max(shape.starts()[-1] for shape in shapes) + most_blocks + 1
        self.inputs = torch.zeros(size, dtype=torch.int32, device="cuda")
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, Batch, Tensor]] = {}

    def capture(self, batch_of: Callable[[Tensor, Shape], Batch], forward: Callable[[Batch], Tensor]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in sorted(self.shapes, key=lambda shape: -shape.tokens):  # the rest fit in the first's memory
                batch, graph = batch_of(self.inputs, shape), torch.cuda.CUDAGraph()
                forward(batch)  # compiles, which a capture must not
                stream.synchronize()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                hidden = forward(batch)
                graph.capture_end()
                self._captured[shape] = graph, batch, hidden
        torch.cuda.synchronize()

    def fitting(self, needed: Shape) -> Shape | None:
        return next((shape for shape in self.shapes if shape.holds(needed)), None)

    def replay(self, shape: Shape, packed: Tensor) -> tuple[Batch, Tensor]:
        graph, batch, hidden = self._captured[shape]
        self.inputs[: len(packed)].copy_(packed.pin_memory(), non_blocking=True)
        graph.replay()
        return batch, hidden

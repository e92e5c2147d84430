"""CUDA graphs for decode steps and short prefills, which would otherwise be bound by launching kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from disagg.engine.batch import Shape
from disagg.models.batch import Batch
from kv_transfer.sender import LAYER_GROUPS

MOST_SEQUENCES = 512  # those beyond every graph run eagerly, as do longer prefills
PREFILLS = (16, 32, *range(64, 1024, 64), *range(1024, 2049, 128))
PROMPTS_IN_A_PAGED_PREFILL = 8
STREAMED_BEYOND = 512  # tokens
AfterLayers = Callable[[int], None]


def decode_shapes(max_num_seqs: int) -> list[Shape]:
    most = min(max_num_seqs, MOST_SEQUENCES)
    sizes = [size for size in (1, 2, 4, *range(8, 128, 8), *range(128, most, 16)) if size < most]
    return [Shape(size, size, 0, size) for size in (*sizes, most)]


def prefill_shapes(most_tokens: int, tile_tokens: int, dense: range) -> list[Shape]:
    prompts = PROMPTS_IN_A_PAGED_PREFILL
    return [
        Shape(n, 0, 0, 1, lone_prompt=True) if n in dense else Shape(n, 0, ceil(n / tile_tokens) + prompts, prompts)
        for n in PREFILLS
        if n <= most_tokens
    ]


@dataclass(frozen=True)
class _Recording:
    pieces: list[tuple[torch.cuda.CUDAGraph, int]]  # each with the layers whose KV is written by its end
    batch: Batch
    hidden: Tensor


class Graphs:
    """All graphs read one input buffer and share one memory pool."""

    def __init__(self, shapes: list[Shape], most_blocks: int) -> None:
        self._shapes = shapes
        size = max(shape.starts()[-1] for shape in shapes) + most_blocks + 1
        self._inputs = torch.zeros(size, dtype=torch.int32, device="cuda")
        self._pool = torch.cuda.graph_pool_handle()
        self._recordings: dict[Shape, _Recording] = {}

    def capture(
        self, batch_of: Callable[[Tensor, Shape], Batch], forward: Callable[[Batch, AfterLayers], Tensor], layers: int
    ) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for shape in sorted(self._shapes, key=lambda shape: -shape.tokens):  # the rest fit in the first's memory
                batch, step = batch_of(self._inputs, shape), ceil(layers / LAYER_GROUPS)
                forward(batch, lambda _: None)  # compiles, which a capture must not
                torch.cuda.current_stream().synchronize()
                # A longer prompt's graph is cut into pieces, so that its KV can leave between them.
                cuts = [*range(step, layers, step), layers] if shape.tokens > STREAMED_BEYOND else []
                self._recordings[shape] = self._record(batch, forward, cuts, layers)
        torch.cuda.synchronize()

    def fitting(self, needed: Shape) -> Shape | None:
        return next((shape for shape in self._shapes if shape.tokens >= needed.tokens and shape.holds(needed)), None)

    def replay(self, shape: Shape, packed: Tensor, after_layers: AfterLayers) -> tuple[Batch, Tensor]:
        recording, written = self._recordings[shape], 0
        self._inputs[: len(packed)].copy_(packed.pin_memory(), non_blocking=True)
        for graph, layers in recording.pieces:
            graph.replay()
            if layers > written:
                after_layers(written := layers)
        return recording.batch, recording.hidden

    def _record(
        self, batch: Batch, forward: Callable[[Batch, AfterLayers], Tensor], cuts: list[int], layers: int
    ) -> _Recording:
        graphs: list[torch.cuda.CUDAGraph] = []

        def begin_piece() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def cut(layers_done: int) -> None:
            if layers_done in cuts:
                graphs[-1].capture_end()
                begin_piece()

        begin_piece()
        hidden = forward(batch, cut)
        graphs[-1].capture_end()
        return _Recording(list(zip(graphs, [*cuts, layers], strict=True)), batch, hidden)

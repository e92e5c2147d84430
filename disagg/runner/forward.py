"""The forward pass, which can be paused between layers so that the worker can send KV and serve its sockets.

Decode steps, short prefills and small mixed batches would be bound by kernel launches, so they replay CUDA graphs. A
step that fits no graph runs eagerly.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg.cache.groups import CacheSpec, CompositeSpec
from disagg.kernels.specs import PagedCache
from disagg.layers.context import LayerBatch, Pausing
from disagg.models.base import Decoder
from disagg.runner.batch import Batch, BatchBuilder, BatchLayout, BatchShape
from disagg.runner.dual_batch import DualBatchBuilder
from disagg.runner.request_state import RequestStates
from disagg.scheduler.graph_limits import (
    FP8_SPEEDUP,
    LAUNCH_BOUND_HIDDEN_SIZE,
    LAUNCH_BOUND_TOKENS,
    MAX_DECODE_SIZE,
    MAX_PROMPTS_PER_GRAPH,
)
from kv_transfer.sender import FRAMES_PER_PASS
from kv_transfer.tensor import TORCH_DTYPES, KVTensor

DECODE_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 512, 32), *range(512, 1024, 64))
PREFILL_SIZES = (16, 32, *range(64, 1024, 64), *range(1024, 2049, 128))
MIXED_SIZES: tuple[int, ...] = (*range(64, 1024, 64), *range(1024, 1536, 128), *range(1536, 4097, 256))
MIXED_DECODES = (64, 256, MAX_DECODE_SIZE)  # each has its own mixed graphs, as padding slows attention
# From each number of tokens on, graphs that share prefixes come in multiples of the second number.
SHARING_DECODE_STEPS = ((512, 128), (128, 64), (16, 16), (0, 8))
SHARING_MIXED_STEPS = ((1024, 256), (0, 128))
MAX_UNSPLIT_TOKENS = 512  # a larger graph is captured in pieces, so that KV can be sent between them
MAX_OWN_OUTPUT_ROWS = 128  # a graph with more output rows copies them to a tensor that all graphs share


class LayerCache(NamedTuple):
    group: int
    kv: KVTensor  # [parts, kv_heads, slots, dim]


class Forward(Protocol):
    """A forward pass that runs some layers at each `advance`."""

    batch: Batch

    @property
    def hidden(self) -> Tensor: ...

    @property
    def num_layers_done(self) -> int: ...

    @property
    def finished(self) -> bool: ...

    def advance(self) -> None: ...


class OnePiece:
    """Work on a batch that has no output and never pauses, in the form that `capture_graphs` takes."""

    def __init__(self, batch: Batch, run: Callable[[Batch], None]) -> None:
        self.batch = batch
        self.hidden = batch.inputs.token_ids
        self.num_layers_done = 0
        self.finished = False
        self._run = run

    def advance(self) -> None:
        self._run(self.batch)
        self.num_layers_done, self.finished = 1, True


def fill_token_ids(batch: Batch, states: RequestStates) -> None:
    """The decodes' tokens come from the device, as the previous step may still be sampling them."""
    inputs = batch.inputs
    if num_decodes := len(inputs.decode_request_indices):
        # Add rather than copy: in a mixed graph, the rows of absent decodes hold a prompt's tokens.
        inputs.token_ids[:num_decodes].add_(states.input_tokens.index_select(0, inputs.decode_request_indices))


def layer_batch(
    batch: Batch,
    spec: CacheSpec,
    caches: list[LayerCache],
    embeddings: Tensor,
    picks: Tensor | None = None,
    is_last_layer: bool = False,
) -> LayerBatch:
    """One layer's view of a batch. `spec` and `caches` are that layer's."""
    group, cache = caches[0]
    attention = batch.attention[group]
    output_rows = None
    if batch.last_layer_attention and is_last_layer:
        attention = batch.last_layer_attention[group]
        output_rows = batch.inputs.logits_indices
    paged_caches = []
    if isinstance(spec, CompositeSpec):
        for (index, kv), part in zip(caches, spec.caches, strict=True):
            metadata = batch.attention[index]
            table = (metadata.block_tables, metadata.block_size)
            paged_caches.append(
                PagedCache(kv, batch.slot_mappings[index], *table, part.ratio, part.window, metadata.first_key)
            )
    return LayerBatch(
        batch.inputs.token_ids,
        embeddings,
        batch.inputs.positions,
        cache,
        batch.slot_mappings[group],
        attention,
        output_rows,
        batch.dp_max_tokens,
        batch.inputs.table_offsets,
        paged_caches,
        picks,
        batch.inputs.adapter_slots if len(batch.inputs.adapter_slots) else None,
    )


class EagerForward:
    hidden: Tensor  # once finished: [tokens, hidden], or [samples, hidden] if the last layer is trimmed

    def __init__(
        self, model: Decoder, caches: list[list[LayerCache]], states: RequestStates | None, batch: Batch
    ) -> None:
        """`caches` has an entry for each layer. On a later pipeline stage, the caller fills `hidden` first.

        `states` is None if the batch already has all its token ids.
        """
        self._model = model
        self._caches = caches
        self._states = states
        self._picks: Tensor | None = None
        self._normed: Tensor | None = None
        self.batch = batch
        self.tapped: dict[int, Tensor] = {}  # the inputs of the model's `tapped_layers`
        self.num_layers_done = 0  # their kernels have been launched, though a GPU may not have run them yet
        self.receives_hidden = not model.is_first_stage
        if self.receives_hidden:
            shape = (len(batch.inputs.token_ids), *model.hidden_shape)
            self.hidden = batch.inputs.token_ids.new_zeros(shape, dtype=TORCH_DTYPES[model.context.dtype])

    @property
    def finished(self) -> bool:
        return self.num_layers_done == len(self._model.layers)

    def advance(self) -> None:
        index = self.num_layers_done
        if index == 0:
            self._start()
        inputs = self._start_layer(index)
        self.hidden = self._model.layers[index].forward(self.hidden, inputs)
        self._end_layer(inputs)

    def run_pausing(self) -> Pausing[None]:
        """Runs every layer, and yields whenever an expert all-to-all is in flight."""
        self._start()
        for index, layer in enumerate(self._model.layers):
            inputs = self._start_layer(index)
            self.hidden = yield from layer.forward_pausing(self.hidden, inputs)
            self._end_layer(inputs)

    def _start(self) -> None:
        if self._states:
            self._states.update_device(self.batch.inputs.state_changes)
            fill_token_ids(self.batch, self._states)
        if self._model.is_first_stage:
            self.hidden = self._model.embed(self.batch.inputs.token_ids)
        self._embeddings = self.hidden

    def _start_layer(self, index: int) -> LayerBatch:
        layers = self._model.layers
        if index in self._model.tapped_layers:
            self.tapped[index] = self.hidden.clone()  # the layer overwrites its input
        spec = layers[index].attention.cache_spec
        ends_stage = index == len(layers) - 1
        is_last_layer = ends_stage and self._model.is_last_stage
        inputs = layer_batch(self.batch, spec, self._caches[index], self._embeddings, self._picks, is_last_layer)
        inputs.next_norm = None if ends_stage else layers[index + 1].input_norm
        inputs.normed, self._normed = self._normed, None
        return inputs

    def _end_layer(self, inputs: LayerBatch) -> None:
        self._picks, self._normed = inputs.picks, inputs.normed
        self.num_layers_done += 1


class DualBatchForward(EagerForward):
    """Alternates between two microbatches, so that one computes while the other's all-to-all is in flight."""

    def __init__(self, model: Decoder, caches: list[list[LayerCache]], states: RequestStates, batch: Batch) -> None:
        super().__init__(model, caches, states, batch)
        assert batch.halves
        self._first = EagerForward(model, caches, states, batch.halves.first)
        self._second = EagerForward(model, caches, states, batch.halves.second)
        self._rows = batch.halves.rows
        self._passes = (self._first.run_pausing(), self._second.run_pausing())

    def advance(self) -> None:
        """Runs until the second half has finished another layer. The first is then in a later layer, or finished."""
        if not self.num_layers_done and self.receives_hidden:
            sizes = [len(half.hidden) for half in (self._first, self._second)]
            halves = self.hidden.new_zeros(sum(sizes), *self.hidden.shape[1:])
            # Add rather than copy: a graph's rows of padding are zeros, and all have the index 0.
            self._first.hidden, self._second.hidden = halves.index_add_(0, self._rows, self.hidden).split(sizes)
        while self._second.num_layers_done == self.num_layers_done:
            for each in self._passes:
                next(each, None)
        self.num_layers_done = self._second.num_layers_done
        if self.finished:
            self.hidden = self._join(self._first.hidden, self._second.hidden)
            self.tapped = {at: self._join(first, self._second.tapped[at]) for at, first in self._first.tapped.items()}

    def _join(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second]).index_select(0, self._rows)


def decode_shapes(max_decodes: int) -> list[BatchShape]:
    largest = min(max_decodes, MAX_DECODE_SIZE)
    smaller = [size for size in DECODE_SIZES if size < largest]
    return [BatchShape(size, num_decodes=size, num_samples=size, num_sequences=size) for size in (*smaller, largest)]


def prefill_shapes(max_tokens: int, layout: BatchLayout) -> list[BatchShape]:
    shapes = []
    for size in PREFILL_SIZES:
        if size > max_tokens:
            break
        if size in layout.dense.lengths:
            shapes.append(BatchShape(size, num_samples=1, num_sequences=1, one_dense_prefill=True))
        else:
            shapes.append(_paged_shape(size, 0, layout))
    return shapes


def launch_bound_tokens(hidden_size: int, tp: int, in_fp8: bool = False) -> int:
    """The largest mixed batch that gains from a graph. A token's work in a layer grows as hidden_size squared."""
    speedup = tp * (LAUNCH_BOUND_HIDDEN_SIZE / hidden_size) ** 2 * (FP8_SPEEDUP if in_fp8 else 1)
    num_tokens = LAUNCH_BOUND_TOKENS * max(1, speedup)
    return max(size for size in MIXED_SIZES if size <= num_tokens)


def mixed_shapes(max_tokens: int, max_decodes: int, layout: BatchLayout) -> list[BatchShape]:
    """Graphs for decodes mixed with prefills. They always use the paged kernel, as cuDNN's has fixed lengths."""
    shapes = [
        _paged_shape(size, min(num_decodes, max_decodes, size), layout)
        for size in MIXED_SIZES
        for num_decodes in MIXED_DECODES
        if size <= max(max_tokens, MIXED_SIZES[0])
    ]
    return list(dict.fromkeys(shapes))


def sharing_shapes(shapes: list[BatchShape]) -> list[BatchShape]:
    """Graphs for steps with shared prefixes. They cover what `shapes` do, in fewer sizes, to save start-up time."""
    kept = []
    for has_prompts, steps in ((False, SHARING_DECODE_STEPS), (True, SHARING_MIXED_STEPS)):
        own = [shape for shape in shapes if shape.num_decodes > 1 and shape.has_prompts == has_prompts]
        largest = max((shape.num_tokens for shape in own), default=0)
        for shape in own:
            step = next(step for size, step in steps if shape.num_tokens >= size)
            if shape.num_tokens % step == 0 or shape.num_tokens == largest:
                kept.append(replace(shape, shares_prefixes=True))
    return kept


def _paged_shape(num_tokens: int, num_decodes: int, layout: BatchLayout) -> BatchShape:
    num_tiles = ceil(num_tokens / layout.tile_tokens) + MAX_PROMPTS_PER_GRAPH  # each prompt may end in a partial tile
    num_sequences = min(num_decodes + MAX_PROMPTS_PER_GRAPH, num_tokens)
    return BatchShape(num_tokens, num_decodes, num_tiles, num_samples=num_sequences, num_sequences=num_sequences)


@dataclass(frozen=True)
class CapturedPass:
    shape: BatchShape
    pieces: list[tuple[torch.cuda.CUDAGraph, int]]  # each with the number of layers that are done after it
    buffer: Tensor  # the packed inputs, of which `batch` has views
    batch: Batch
    hidden: Tensor
    received: Tensor | None = None  # on a later pipeline stage, its input: [tokens, hidden]


class GraphForward:
    """Replays a captured EagerForward, a few layers at each `advance`."""

    def __init__(self, captured: CapturedPass, packed: Tensor) -> None:
        captured.buffer[: len(packed)].copy_(
            packed.pin_memory() if captured.buffer.is_cuda else packed, non_blocking=True
        )
        self._pieces_left = captured.pieces[::-1]
        self.batch = captured.batch
        self.num_layers_done = 0
        self._captured = captured
        if captured.received is not None:
            captured.received.zero_()  # the previous stage sends no padding

    @property
    def hidden(self) -> Tensor:
        """As in EagerForward, a later pipeline stage fills this first."""
        captured = self._captured
        return captured.hidden if self.finished or captured.received is None else captured.received

    @property
    def finished(self) -> bool:
        return not self._pieces_left

    def advance(self) -> None:
        graph, self.num_layers_done = self._pieces_left.pop()
        graph.replay()


def graph_inputs(layout: BatchLayout, shape: BatchShape, buffer: Tensor, in_lockstep: bool) -> Batch:
    """The views of the input buffer that a graph of this shape reads."""
    padded_tokens = (shape.halves[0] if shape.halves else shape).num_tokens
    trim_last_layer = shape.has_prompts and not in_lockstep
    return _empty_builder(layout, shape).view(buffer, shape, trim_last_layer, padded_tokens if in_lockstep else 0)


def _empty_builder(layout: BatchLayout, shape: BatchShape) -> BatchBuilder:
    return (DualBatchBuilder if shape.halves else BatchBuilder)(layout, chunks=())


def capture_graphs(
    shapes: list[BatchShape],
    layout: BatchLayout,
    start_forward: Callable[[Batch], Forward],
    num_layers: int,
    in_lockstep: bool,
) -> list[CapturedPass]:
    """A graph for each shape, in the same order. All read one input buffer, and share one memory pool."""
    num_ints = max(_empty_builder(layout, shape).num_ints(shape) for shape in shapes)
    buffer = torch.zeros(num_ints, dtype=torch.int32, device=layout.states.leads.device)
    pool = torch.cuda.graph_pool_handle()
    hidden_rows: Tensor | None = None

    def shared_rows(like: Tensor) -> Tensor:
        """The graphs share one tensor for the hidden states of all their tokens. One for each would take gigabytes."""
        nonlocal hidden_rows
        if hidden_rows is None:
            hidden_rows = like.new_empty(max(shape.num_tokens for shape in shapes), *like.shape[1:])
        return hidden_rows[: len(like)]

    def capture(shape: BatchShape) -> CapturedPass:
        buffer.zero_()  # a forward pass changes its token ids in place
        batch = graph_inputs(layout, shape, buffer, in_lockstep)
        forward = start_forward(batch)
        while not forward.finished:  # compiles kernels, which must not happen during a capture
            forward.advance()
        torch.cuda.current_stream().synchronize()

        layers_per_piece = ceil(num_layers / FRAMES_PER_PASS) if shape.num_tokens > MAX_UNSPLIT_TOKENS else num_layers
        owns_output = len(forward.hidden) <= min(shape.num_samples, MAX_OWN_OUTPUT_ROWS)
        output = None if owns_output else shared_rows(forward.hidden)
        forward, received = start_forward(batch), None
        if isinstance(forward, EagerForward) and forward.receives_hidden:
            forward.hidden = received = shared_rows(forward.hidden).zero_()
        pieces = []
        while not forward.finished:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            end_layer = min(forward.num_layers_done + layers_per_piece, num_layers)
            while forward.num_layers_done < end_layer:
                forward.advance()
            if forward.finished and output is not None:
                output.copy_(forward.hidden)
            graph.capture_end()
            pieces.append((graph, forward.num_layers_done))
        buffer.zero_()
        for graph, _ in pieces:  # the first replay uploads the graph to the GPU
            graph.replay()
        return CapturedPass(shape, pieces, buffer, batch, forward.hidden if output is None else output, received)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The largest comes first, so that the rest fit in its memory.
        captured = {shape: capture(shape) for shape in sorted(shapes, key=lambda shape: -shape.num_tokens)}
    torch.cuda.synchronize()
    return [captured[shape] for shape in shapes]

"""Turns a step's chunks into the model's input tensors, which are all copied to the device in one int32 buffer.

A "row" is a token's index in the step's tensors. A "decode" is any one-token chunk, even if it is part of a prompt.
A decode's drafts are further decodes, which join its span, so that attention reads the sequence's KV once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, DenseRule, QuerySpan
from disagg.runner.key_splits import MERGE_INTS, SPAN_INTS, SPLIT_INTS, Splitter
from disagg.runner.request_state import RequestStates, aligned, aligned_slices
from disagg.runner.shared_splits import SharedSplitter
from disagg.runner.vision.mrope import RopeShifts
from disagg.scheduler.plan import Chunk, SharedPrefix

T = TypeVar("T")
STATE_CHANGE_INTS = 1024  # enough for a new sequence of 8,000 tokens in blocks of 16


class BatchSections(NamedTuple, Generic[T]):
    """The parts of the buffer, in order."""

    state_changes: T  # [STATE_CHANGE_INTS], for RequestStates.update_device
    token_ids: T  # [tokens]; those of decodes are filled in on the device
    positions: T  # [tokens]
    rope_positions: T  # [tokens] with M-RoPE, and otherwise empty
    adapter_slots: T  # [tokens] in a shape that has adapters, and otherwise empty
    table_offsets: T  # [tokens]: where each token's sequence begins in the block tables
    slot_mappings: T  # [cache groups, tokens], each row aligned
    decode_request_indices: T  # [decodes]: their indices in RequestStates.input_tokens
    decode_splits: T  # [splits, 6]
    decode_merges: T  # [merges, 4]
    prefill_splits: T  # the same for the prompts' tiles
    prefill_merges: T
    sequences: T  # [sequences, 4]: QuerySpans
    logits_indices: T  # [samples]: the rows whose logits are needed
    sample_request_indices: T  # [samples]: their indices in RequestStates
    sample_splits: T  # the sampled rows as decodes, for the last layer
    sample_merges: T
    shared_decodes: T  # see SharedSplitter; empty unless the shape shares prefixes
    shared_samples: T  # the same for the last layer


@dataclass(frozen=True)
class BatchShape:
    """The sizes of a batch's tensors. A CUDA graph's shape may be larger than the step: the rest is padding.

    Padding is all zeros, so its tokens write to block 0 and its spans are empty.
    """

    num_tokens: int
    num_decodes: int = 0
    num_tiles: int = 0
    num_samples: int = 0
    num_sequences: int = 0
    one_dense_prefill: bool = False  # the batch is a single prompt's first chunk, which uses dense attention
    halves: "tuple[BatchShape, BatchShape] | None" = None  # see dual_batch.py
    has_adapters: bool = False  # steps with none have graphs of their own, with no LoRA kernels
    shares_prefixes: bool = False  # likewise

    def holds(self, other: "BatchShape") -> bool:
        return (
            self.num_tokens >= other.num_tokens
            and self.num_decodes >= other.num_decodes
            and self.num_tiles >= other.num_tiles
            and self.num_samples >= other.num_samples
            and self.num_sequences >= other.num_sequences
            and self.one_dense_prefill == other.one_dense_prefill
            and self.has_adapters >= other.has_adapters
            and self.shares_prefixes == other.shares_prefixes
        )

    @property
    def has_prompts(self) -> bool:
        return self.num_sequences > self.num_decodes or bool(self.num_tiles)


@dataclass(frozen=True)
class Batch:
    """A step's inputs on the device."""

    inputs: BatchSections[Tensor]
    # For each cache group:
    slot_mappings: list[Tensor]
    attention: list[AttentionMetadata]
    last_layer_attention: list[AttentionMetadata] | None  # if set, the last layer outputs only `logits_indices`
    dp_max_tokens: int
    halves: "Halves | None" = None  # if set, the layers run on these


class Halves(NamedTuple):
    first: Batch
    second: Batch
    rows: Tensor  # [tokens]: each row's index in the concatenation of the halves' outputs


@dataclass(frozen=True)
class BatchLayout:
    """What all of a runner's batches have in common."""

    states: RequestStates
    tile_tokens: int  # the most query tokens that one program of the paged attention kernel takes
    decodes: Splitter
    prefill_splits: int  # about this many splits of prefill tiles fill the device
    decode_tokens: int = 1  # the most query tokens in a decode's tile; more than 1 only with drafts
    dense: DenseRule = field(default_factory=DenseRule)
    rope_shifts: RopeShifts | None = None  # with M-RoPE

    def splitters(self, shape: BatchShape) -> tuple[Splitter, Splitter]:
        return self.decodes, Splitter.for_tiles(self.prefill_splits, shape.num_tiles)

    @property
    def shared_splitter(self) -> SharedSplitter:
        block_size = max(self.states.block_sizes)  # only a window's is smaller
        return SharedSplitter(self.decodes, self.decode_tokens, self.prefill_splits, self.tile_tokens, block_size)

    def sections(self, shape: BatchShape) -> BatchSections[slice]:
        splitters = (*self.splitters(shape), self.shared_splitter if shape.shares_prefixes else None)
        return _sections(shape, len(self.states.block_tables), self.rope_shifts is not None, *splitters)


@lru_cache(maxsize=1024)
def _sections(
    shape: BatchShape,
    num_groups: int,
    has_mrope: bool,
    decodes: Splitter,
    tiles: Splitter,
    shared: SharedSplitter | None,
) -> BatchSections[slice]:
    sizes = BatchSections(
        state_changes=STATE_CHANGE_INTS,
        token_ids=shape.num_tokens,
        positions=shape.num_tokens,
        rope_positions=shape.num_tokens * has_mrope,
        adapter_slots=shape.num_tokens * shape.has_adapters,
        table_offsets=shape.num_tokens,
        slot_mappings=num_groups * aligned(shape.num_tokens),
        decode_request_indices=shape.num_decodes,
        decode_splits=decodes.split_ints(shape.num_decodes),
        decode_merges=decodes.merge_ints(shape.num_decodes),
        prefill_splits=tiles.split_ints(shape.num_tiles),
        prefill_merges=tiles.merge_ints(shape.num_tiles),
        sequences=SPAN_INTS * shape.num_sequences,
        logits_indices=shape.num_samples,
        sample_request_indices=shape.num_samples,
        sample_splits=decodes.split_ints(shape.num_samples),
        sample_merges=decodes.merge_ints(shape.num_samples),
        shared_decodes=shared.num_ints(shape.num_decodes) if shared else 0,
        shared_samples=shared.num_ints(shape.num_samples) if shared and shape.has_prompts else 0,
    )
    return BatchSections(*aligned_slices(sizes))


class BatchBuilder:
    """Groups a step's chunks by attention kernel, packs them into a buffer, and views that buffer as a Batch."""

    def __init__(
        self,
        layout: BatchLayout,
        chunks: tuple[Chunk, ...],
        may_be_dense: bool = True,
        shared_prefixes: Sequence[SharedPrefix] = (),
    ) -> None:
        self._layout = layout
        self._chunks = chunks
        self._shared_prefixes = shared_prefixes
        self._spans: list[QuerySpan] = []
        self.dense_prefills: list[QuerySpan] = []
        self._prefill_tiles: list[QuerySpan] = []
        self._decode_request_indices: list[int] = []
        self._logits_indices: list[int] = []
        self._sample_request_indices: list[int] = []
        self._sample_spans: list[QuerySpan] = []
        self._adapter_slots: list[int] = []
        row = 0
        for chunk in chunks:
            state = layout.states[chunk.id]
            index = state.index
            self._adapter_slots.append(state.adapter_slot)
            span = QuerySpan(row, chunk.num_tokens, chunk.start, table_offset=index * layout.states.max_blocks)
            if chunk.depth and self._spans and self._spans[-1].table_offset == span.table_offset:
                self._spans[-1] = self._spans[-1]._replace(length=self._spans[-1].length + 1)
            else:
                self._spans.append(span)
            row += span.length
            if span.length == 1:
                self._decode_request_indices.append(index * layout.states.tokens_per_slot + chunk.depth)
            elif may_be_dense and layout.dense.holds(span.position, span.length):
                self.dense_prefills.append(span)
            else:
                self._prefill_tiles += _cut_into_tiles(span, layout.tile_tokens)
            if chunk.sample:
                self._logits_indices.append(row - 1)
                self._sample_request_indices.append(index)
                self._sample_spans.append(QuerySpan(len(self._sample_spans), 1, chunk.end - 1, span.table_offset))

        # Kernels need at least one row, so a step with no tokens or no samples gets one of padding.
        self.shape = BatchShape(
            num_tokens=max(1, row),
            num_decodes=len(self._decode_request_indices),
            num_tiles=len(self._prefill_tiles),
            num_samples=max(1, len(self._sample_spans)),
            num_sequences=max(1, len(self._spans)),
            one_dense_prefill=len(chunks) == len(self.dense_prefills) == 1 and not chunks[0].start,
            has_adapters=any(self._adapter_slots),
            shares_prefixes=bool(shared_prefixes and self._decode_request_indices),
        )

    def num_ints(self, shape: BatchShape) -> int:
        return int(self._layout.sections(shape)[-1].stop)

    def pack(self, shape: BatchShape, state_changes: list[int]) -> NDArray[np.int32]:
        """The buffer for this step, padded to `shape`."""
        layout = self._layout
        buffer = np.zeros(layout.sections(shape)[-1].stop, np.int32)
        out = BatchSections(*(buffer[section] for section in layout.sections(shape)))
        num_decodes = self.shape.num_decodes
        spans = _as_array(self._spans)

        # Repeat each span's fields for each of its tokens.
        _, lengths, _, _ = spans.T
        first_rows, _, first_positions, table_offsets = spans.repeat(lengths, axis=0).T
        positions = np.arange(len(first_rows), dtype=np.int32) + first_positions - first_rows
        out.positions[: len(positions)] = positions
        if layout.rope_shifts:
            out.rope_positions[: len(positions)] = layout.rope_shifts.apply(positions, table_offsets)
        out.table_offsets[: len(positions)] = table_offsets
        if shape.has_adapters:
            lengths = [chunk.num_tokens for chunk in self._chunks]
            out.adapter_slots[: len(positions)] = np.repeat(self._adapter_slots, lengths)
        slot_mappings = out.slot_mappings.reshape(len(layout.states.block_sizes), -1)[:, : len(positions)]
        for group, block_size in enumerate(layout.states.block_sizes):
            block_indices, block_offsets = np.divmod(positions, block_size)
            blocks = layout.states.host_block_tables[group].take(table_offsets + block_indices)
            slot_mappings[group] = blocks * block_size + block_offsets

        for chunk, span in zip(self._chunks[num_decodes:], self._spans[num_decodes:], strict=True):
            token_ids = layout.states[chunk.id].token_ids[chunk.start : chunk.end]
            out.token_ids[span.rows] = token_ids
        out.sequences[: spans.size] = spans.ravel()
        decodes, tiles = layout.splitters(shape)
        decode_tiles = spans[:num_decodes]
        if len(self._spans) < len(self._chunks):  # the step has drafts, and so no prompts
            decode_tiles = _as_array([t for span in self._spans for t in _cut_into_tiles(span, layout.decode_tokens)])
        decodes.split(decode_tiles, out.decode_splits, out.decode_merges)
        if shape.has_prompts:
            tiles.split(_as_array(self._prefill_tiles), out.prefill_splits, out.prefill_merges)
            decodes.split(_as_array(self._sample_spans), out.sample_splits, out.sample_merges)
        if shape.shares_prefixes:
            self._pack_shared(shape, out, decode_tiles)
        _fill(out.state_changes, state_changes)
        out.decode_request_indices[:] = layout.states.padding_index
        _fill(out.decode_request_indices, self._decode_request_indices)
        _fill(out.logits_indices, self._logits_indices)
        _fill(out.sample_request_indices, self._sample_request_indices)
        return buffer

    def _pack_shared(
        self, shape: BatchShape, out: BatchSections[NDArray[np.int32]], decode_tiles: NDArray[np.int32]
    ) -> None:
        splitter, prefixes = self._layout.shared_splitter, self._shared_prefixes
        ids = dict.fromkeys(chunk.id for chunk in self._chunks)  # a decode and its drafts have one span
        spans = dict(zip(ids, self._spans, strict=True))
        splitter.pack(out.shared_decodes, shape.num_decodes, decode_tiles, spans, prefixes)
        if shape.has_prompts:
            spans = dict(zip((chunk.id for chunk in self._chunks if chunk.sample), self._sample_spans, strict=True))
            splitter.pack(out.shared_samples, shape.num_samples, _as_array(self._sample_spans), spans, prefixes)

    def view(self, buffer: Tensor, shape: BatchShape, trim_last_layer: bool, dp_max_tokens: int) -> Batch:
        """Views of the packed buffer, once it is on the device."""
        layout = self._layout
        block_tables = list(zip(layout.states.block_tables, layout.states.block_sizes, strict=True))
        tensors = BatchSections(*(buffer[section] for section in layout.sections(shape)))
        tiles = (tensors.prefill_splits.view(-1, SPLIT_INTS), tensors.prefill_merges.view(-1, MERGE_INTS))
        spans = self._spans
        dense_prefills = self.dense_prefills
        if shape.one_dense_prefill and not self._chunks:  # a graph is captured with no sequences
            spans = dense_prefills = [QuerySpan(0, shape.num_tokens, 0, 0)]
        sequences = tensors.sequences.view(-1, SPAN_INTS)
        decodes = (tensors.decode_splits.view(-1, SPLIT_INTS), tensors.decode_merges.view(-1, MERGE_INTS))
        shared = None
        if shape.shares_prefixes:
            shared = layout.shared_splitter.view(tensors.shared_decodes, shape.num_decodes)
        queries = (spans, *decodes, *tiles, dense_prefills, sequences)
        attention = [
            AttentionMetadata(*queries, table, block_size, layout.decode_tokens, shared=shared)
            for table, block_size in block_tables
        ]

        last_layer_attention = None
        if trim_last_layer:
            decodes = (tensors.sample_splits.view(-1, SPLIT_INTS), tensors.sample_merges.view(-1, MERGE_INTS))
            no_tiles = (tiles[0][:0], tiles[1][:0])
            if shared:
                shared = layout.shared_splitter.view(tensors.shared_samples, shape.num_samples)
            queries = (self._sample_spans, *decodes, *no_tiles, [], sequences)
            last_layer_attention = [
                AttentionMetadata(*queries, table, block_size, shared=shared) for table, block_size in block_tables
            ]
        if layout.rope_shifts:
            for group in (attention, last_layer_attention or []):
                group[:] = [replace(each, rope_positions=tensors.rope_positions) for each in group]
        return Batch(
            inputs=tensors,
            slot_mappings=list(tensors.slot_mappings.view(len(block_tables), -1)[:, : shape.num_tokens]),
            attention=attention,
            last_layer_attention=last_layer_attention,
            dp_max_tokens=dp_max_tokens,
        )


def _cut_into_tiles(span: QuerySpan, tile_tokens: int) -> list[QuerySpan]:
    return [
        QuerySpan(span.row + offset, min(tile_tokens, span.length - offset), span.position + offset, span.table_offset)
        for offset in range(0, span.length, tile_tokens)
    ]


def _as_array(spans: list[QuerySpan]) -> NDArray[np.int32]:
    flat = list(chain.from_iterable(spans))  # numpy converts a flat list several times faster
    return np.array(flat, np.int32).reshape(-1, SPAN_INTS)


def _fill(section: NDArray[np.int32], values: list[int]) -> None:
    section[: len(values)] = values

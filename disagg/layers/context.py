"""What layers are given: a BuildContext when they are built, and a LayerBatch at each step."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from disagg.kernels.specs import PagedCache, RowPositions
from disagg.layers.lora import LoraShape
from disagg.layers.module import Tensor
from disagg.layers.quant.interface import WeightFormat
from disagg.layers.quant.unquantized import UnquantizedFormat
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.kernels.interface import AttentionMetadata
    from disagg.layers.norm import RMSNorm
    from kv_transfer.tensor import KVTensor

T = TypeVar("T")
# A generator that yields after starting each collective, so that dual-batch overlap can run the other microbatch.
Pausing = Generator[None, None, T]


def run_through(computation: Pausing[T]) -> T:
    """Runs a `Pausing` generator to completion, and returns its result."""
    try:
        while True:
            next(computation)
    except StopIteration as end:
        result: T = end.value
        return result


class InFlight(NamedTuple):
    """A handle on an asynchronous collective."""

    is_done: Callable[[], bool]
    wait: Callable[[], Tensor]  # returns the result; with NCCL, this blocks the CUDA stream but not the host

    def then(self, function: Callable[[Tensor], Tensor]) -> InFlight:
        return InFlight(self.is_done, lambda: function(self.wait()))


def _done(x: Tensor) -> InFlight:
    return InFlight(lambda: True, lambda: x)


class Communicator:
    """A process group: this rank's index, the group's size, and its collectives (see worker/distributed.py).

    This base class does no communication. It serves a group of one, and the planner, which needs only shard sizes.
    """

    supports_cuda_graphs = True
    min_dispatch_tokens: int | None = None  # steps with this many tokens may use all-to-all dispatch for EP

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def shard(self, total: int) -> range:
        """This rank's share of range(total). If the split is uneven, the last rank's share is a largest one."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        return x

    def all_reduce_and_norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """Sums x [tokens, hidden] over the ranks in place, and returns the sum's norm. A subclass may fuse the two."""
        return norm(self.all_reduce(x))

    def tune_all_reduce(self, hidden_size: int, dtype: str) -> None:
        """A collective that chooses the fastest way to sum the model's hidden states."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[...] from each rank -> [size, ...]"""
        return x[None]

    def start_all_gather(self, x: Tensor) -> InFlight:
        return _done(x[None])

    def start_reduce_scatter(self, x: Tensor) -> InFlight:
        """[size, ...] from each rank -> this rank's row of their sum, [...]"""
        return _done(x[0])

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> InFlight:
        """[sum(sent), ...] -> [sum(received), ...]. The lists give the rows sent to and received from each rank."""
        return _done(x)

    def start_broadcast(self, x: Tensor) -> InFlight:
        """Copies the first rank's tensor into the others'."""
        return _done(x)


@dataclass(frozen=True)
class BuildContext:
    dtype: str  # of activations, and of weights that are never quantized
    weight_format: WeightFormat
    tp: Communicator  # divides heads, MLP widths and the vocabulary
    ep: Communicator  # divides experts
    stage: int = 0  # this rank's pipeline stage
    num_stages: int = 1
    lora: LoraShape | None = None  # None if the engine takes no adapters

    def unquantized(self) -> BuildContext:
        """A context for the matrices that a model family's checkpoints never quantize."""
        return replace(self, weight_format=UnquantizedFormat(self.dtype))

    def shard_width(self, width: int) -> range:
        """This rank's share of an MLP's intermediate size. Quantization groups stay whole, so shares may be uneven."""
        multiple = self.weight_format.column_multiple
        num_groups = ceil(width / multiple)
        if num_groups < self.tp.size:
            raise Refused(
                f"TP {self.tp.size} would split a quantization group: an MLP's width of {width} has only {num_groups} "
                f"of {multiple}. Lower the TP size."
            )
        groups = self.tp.shard(num_groups)
        return range(width)[groups.start * multiple : groups.stop * multiple]


@dataclass(slots=True)
class LayerBatch:
    """The inputs and attention metadata of one step, for one layer."""

    token_ids: Tensor  # [tokens]
    embeddings: Tensor  # [tokens, hidden]: the first layer's input, unless that layer has overwritten it
    positions: Tensor  # [tokens]
    cache: KVTensor  # this layer's: [parts, kv_heads, slots, dim]
    slot_mapping: Tensor  # [tokens]: where each token's KV goes
    attention: AttentionMetadata
    # Set in the last layer, which must cache every token but needs outputs only for the rows that are sampled.
    # Attention then returns only these rows, and `attention` describes only them.
    output_rows: Tensor | None
    dp_max_tokens: int  # with EP, the token count that every DP rank pads its batch to; otherwise 0
    # For sparse attention:
    table_offsets: Tensor  # [tokens]: where each token's sequence starts in the flattened block tables
    caches: list[PagedCache]  # those of the layer's CompositeSpec, in its order
    picks: Tensor | None  # [tokens, top_k]: the entries that the latest indexer selected, for later layers to reuse
    adapter_slots: Tensor | None = None  # [tokens] (see lora.py); None if no token has an adapter
    # A layer's last kernel may also compute the next layer's `input_norm`, and leave the result in `normed`.
    next_norm: RMSNorm | None = None
    normed: Tensor | None = None  # [tokens, hidden]

    @property
    def row_positions(self) -> RowPositions:
        return RowPositions(self.positions, self.table_offsets)

    @property
    def output_positions(self) -> RowPositions:
        return RowPositions(self.outputs_of(self.positions), self.outputs_of(self.table_offsets))

    @property
    def output_slots(self) -> Tensor | None:
        return None if self.adapter_slots is None else self.outputs_of(self.adapter_slots)

    def outputs_of(self, x: Tensor) -> Tensor:
        """Selects `output_rows`, if set: [tokens, ...] -> [rows, ...]"""
        return x if self.output_rows is None else x[self.output_rows]

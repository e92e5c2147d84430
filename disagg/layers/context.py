"""What layers are given: a BuildContext when they are built, and a LayerBatch at each step."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from disagg.kernels.specs import PagedCache, RowPlaces
from disagg.layers.module import Tensor
from disagg.layers.quant.interface import WeightFormat
from disagg.layers.quant.unquantized import UnquantizedFormat
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.kernels.interface import AttentionMetadata
    from kv_transfer.tensor import KVTensor

T = TypeVar("T")
# A computation that pauses whenever it has started a collective, so that another may run meanwhile.
Pausing = Generator[None, None, T]


def run_through(computation: Pausing[T]) -> T:
    """Runs it to its end without pausing, and returns its result."""
    try:
        while True:
            next(computation)
    except StopIteration as end:
        result: T = end.value
        return result


class InFlight(NamedTuple):
    """A collective that has been started."""

    is_done: Callable[[], bool]
    wait: Callable[[], Tensor]  # returns its result; under NCCL, only the GPU waits

    def then(self, function: Callable[[Tensor], Tensor]) -> InFlight:
        return InFlight(self.is_done, lambda: function(self.wait()))


def _done(x: Tensor) -> InFlight:
    return InFlight(lambda: True, lambda: x)


class Communicator:
    """A rank's place among those that share a model, and the collectives between them (see worker/distributed.py).

    This base class is connected to nobody. It serves a lone rank, and the planner, which needs only shard sizes.
    """

    supports_cuda_graphs = True
    min_dispatch_tokens: int | None = None  # a step this long may send each token only to its experts' ranks

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def shard(self, total: int) -> range:
        """This rank's part of `total` things. No part is larger than the last rank's."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """[...] from each rank -> [size, ...]"""
        return x[None]

    def start_all_gather(self, x: Tensor) -> InFlight:
        return _done(x[None])

    def start_reduce_scatter(self, x: Tensor) -> InFlight:
        """[size, ...] from each rank -> this rank's row of their sum, [...]"""
        return _done(x[0])

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> InFlight:
        """[sum(sent), ...] -> [sum(received), ...]. Both lists have a number of rows for each rank."""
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
    stage: int = 0  # of the pipeline, which divides layers
    num_stages: int = 1

    def unquantized(self) -> BuildContext:
        """For the matrices that no checkpoint of a family quantizes."""
        return replace(self, weight_format=UnquantizedFormat(self.dtype))

    def shard_width(self, width: int) -> range:
        """This rank's part of an MLP's width. It has whole quantization groups, so the parts may be uneven."""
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
    """A step, as one layer sees it."""

    token_ids: Tensor  # [tokens]
    embeddings: Tensor  # [tokens, hidden]: the first layer's input, unless that layer has overwritten it
    positions: Tensor  # [tokens]
    cache: KVTensor  # this layer's: [parts, kv_heads, slots, dim]
    slot_mapping: Tensor  # [tokens]: where each token's KV goes
    attention: AttentionMetadata
    # The last layer must cache every token, but its output is needed only for the rows that are sampled. If this
    # is set, attention returns just these rows, and `attention` describes just them.
    output_rows: Tensor | None
    dp_max_tokens: int  # with sharded experts, every data-parallel rank pads its tokens to this many; else 0
    # For sparse attention:
    table_offsets: Tensor  # [tokens]
    caches: list[PagedCache]  # those of the layer's CompositeSpec, in its order
    picks: Tensor | None  # [tokens, top_k]: the latest indexer's. A layer may set them, for the layers after it.

    @property
    def places(self) -> RowPlaces:
        return RowPlaces(self.positions, self.table_offsets)

    @property
    def output_places(self) -> RowPlaces:
        return RowPlaces(self.outputs_of(self.positions), self.outputs_of(self.table_offsets))

    def outputs_of(self, x: Tensor) -> Tensor:
        """[tokens, ...] -> the rows that attention returns."""
        return x if self.output_rows is None else x[self.output_rows]

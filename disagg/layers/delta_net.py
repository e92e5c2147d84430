"""Gated DeltaNet: linear attention, which keeps a fixed-size recurrent state per sequence instead of a KV cache.

TP shards the key heads. Each key head comes with one query head and a group of value heads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from disagg.cache.groups import StateSpec
from disagg.kernels.specs import DeltaNetShape
from disagg.layers.attention import Attention, CacheRead
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from disagg.layers.module import Tensor, TensorSlice, Weight, as_slice
from disagg.layers.norm import RMSNorm
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.kernels.interface import AttentionMetadata
    from kv_transfer.tensor import KVTensor


@dataclass(frozen=True)
class DeltaNetConfig:
    hidden_size: int
    num_key_heads: int
    shape: DeltaNetShape
    norm_eps: float

    @property
    def num_channels(self) -> int:
        return self.num_key_heads * self.shape.channels

    def channels_of(self, head: int) -> list[slice]:
        """The slices of one key head's q, k and v, in a vector laid out as [all queries, all keys, all values]."""
        shape = self.shape
        key_size = self.num_key_heads * shape.key_dim
        only = range(head, head + 1)
        values = as_slice(only, shape.group_size * shape.value_dim, offset=2 * key_size)
        return [as_slice(only, shape.key_dim), as_slice(only, shape.key_dim, offset=key_size), values]


class HeadProjections(NamedTuple):
    """The rows of the checkpoint's input projections that belong to one key head."""

    qkv: list[Projection]
    output_gate: Projection
    beta: Projection  # `b` in transformers: how strongly a token updates the state
    step: Projection  # `a` in transformers: the time step, which sets how much the state decays


class GatedDeltaNet(Attention):
    def __init__(
        self, context: BuildContext, name: str, config: DeltaNetConfig, locate: Callable[[int], HeadProjections]
    ) -> None:
        shape = config.shape
        if config.num_key_heads % context.tp.size:
            raise Refused(f"TP {context.tp.size} does not divide the {config.num_key_heads} linear-attention heads.")
        heads = context.tp.shard(config.num_key_heads)
        num_value_heads = config.num_key_heads * shape.group_size
        local_values = as_slice(heads, shape.group_size * shape.value_dim)
        value_size = num_value_heads * shape.value_dim
        o_proj = RowParallelLinear(
            context, f"{name}.out_proj", value_size, config.hidden_size, local_values, lora=context.lora
        )
        super().__init__(context, o_proj)
        self.cache_spec = self._state = StateSpec(config.num_key_heads, shape.state_rows, shape.value_dim)
        self._shape = shape
        self._num_heads = len(heads)
        self.kept_inputs: tuple[Tensor, Tensor] | None = None  # see `keep_inputs`

        stored = [locate(head) for head in heads]
        qkvz = [part for each in stored for part in each.qkv] + [each.output_gate for each in stored]
        self._qkvz_proj = ColumnParallelLinear(context, config.hidden_size, qkvz, lora=context.lora)
        gates = [each.beta for each in stored] + [each.step for each in stored]
        self._gates_proj = ColumnParallelLinear(context, config.hidden_size, gates, lora=context.lora)

        taps_shape = (config.num_channels, 1, shape.kernel_size)
        channels = [part for head in heads for part in config.channels_of(head)]
        self._taps = Weight([TensorSlice(f"{name}.conv1d.weight", taps_shape, (each,)) for each in channels], "float32")
        value_heads = (as_slice(heads, shape.group_size),)
        self._log_rate = Weight([TensorSlice(f"{name}.A_log", (num_value_heads,), value_heads)], "float32")
        self._step_bias = Weight([TensorSlice(f"{name}.dt_bias", (num_value_heads,), value_heads)], "float32")
        self._norm = RMSNorm(context, f"{name}.norm", shape.value_dim, config.norm_eps)

    def cache_reads(self) -> list[CacheRead]:
        """A token decays, reads, updates and queries each state matrix."""
        return [CacheRead(self._state, flops=8 * self._num_heads * self._shape.matrix_rows * self._shape.value_dim)]

    @property
    def input_width(self) -> int:
        """The numbers that `keep_inputs` keeps for each row."""
        return self._num_heads * (self._shape.channels + 2 * self._shape.group_size)

    def keep_inputs(self, like: Tensor) -> None:
        """From now on, keeps the recurrence's inputs of each batch that has at most as many rows as `like` [rows]."""
        qkv = like.new_zeros(len(like), self._num_heads, self._shape.channels)
        self.kept_inputs = qkv, like.new_zeros(len(like), 2 * self._num_heads * self._shape.group_size)

    def repeat_recurrence(self, num_rows: int, cache: "KVTensor", metadata: "AttentionMetadata") -> None:
        """Updates the states from the kept inputs, for the spans in `metadata`."""
        assert self.kept_inputs
        qkv, gates = self.kept_inputs
        self._recur(qkv[:num_rows], gates[:num_rows], cache, metadata)

    def _recur(self, qkv: Tensor, gates: Tensor, cache: "KVTensor", metadata: "AttentionMetadata") -> Tensor:
        weights = (self._taps.data, self._log_rate.data, self._step_bias.data)
        return self.kernels.gated_delta_rule(qkv, gates, weights, self._shape, cache.values[0], metadata)

    def _attend(self, x: Tensor, batch: LayerBatch) -> Tensor:
        shape = self._shape
        qkv, gate = self._qkvz_proj(x, batch.adapter_slots).tensor_split([self._num_heads * shape.channels], 1)
        qkv = qkv.unflatten(1, (self._num_heads, -1))
        gates = self._gates_proj(x, batch.adapter_slots)
        if self.kept_inputs and len(x) <= len(self.kept_inputs[0]):
            for kept, inputs in zip(self.kept_inputs, (qkv, gates), strict=True):
                kept[: len(x)] = inputs
        heads = self._recur(qkv, gates, batch.cache, batch.attention)
        gate = batch.outputs_of(gate)
        normalized = self._norm(batch.outputs_of(heads).flatten(0, 1)).view(gate.shape)
        return normalized.mul_(gate * gate.sigmoid())

"""The feed-forward blocks: a gated MLP, and a mixture of experts with optional shared ones.

Tensor parallelism divides the width of each. Expert parallelism divides the experts among data-parallel ranks.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from disagg.kernels.epilogue import NO_EPILOGUE, Epilogue
from disagg.kernels.specs import SILU, Activation, PackedWeight, Routing, Scoring
from disagg.layers.context import BuildContext, LayerBatch, Pausing, run_through
from disagg.layers.expert_parallel import PaddedExchange, TokenDispatch
from disagg.layers.linear import ALL, ColumnParallelLinear, Projection, RowParallelLinear
from disagg.layers.module import (
    WEIGHT_BYTES,
    Module,
    Tensor,
    TensorSlice,
    WantedTensor,
    Weight,
    WeightLoader,
    as_slice,
    even_slices,
)
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.interface import ExpertBiases, ExpertMatrices, Matrix
from topology.errors import Refused

# The MLP has a step's largest activations, so it runs in slices of at most this many tokens. Larger is no faster.
MAX_ROWS = 4096
MAX_SIDE_STREAM_TOKENS = 256  # shared experts overlap with routed ones up to here; larger batches fill the GPU anyway
SERIAL_VARIABLE = "VLLM_DISABLE_SHARED_EXPERTS_STREAM"
USUAL_NAMES = ("gate_proj", "up_proj", "down_proj")


class FeedForward(Module, ABC):
    local_width: int  # intermediate activations per token on this rank, for memory estimates
    exchange_width = 0  # with EP: worst-case buffer elements on this rank, per token of the largest batch

    def __init__(self, context: BuildContext) -> None:
        self._tp = context.tp

    def __call__(self, x: Tensor, batch: LayerBatch, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """residual + scale * block(x), all [tokens, hidden]. The result reuses the residual's memory."""
        return run_through(self.pausing(x, batch, residual, scale))

    def pausing(
        self, x: Tensor, batch: LayerBatch, residual: Tensor | None = None, scale: float = 1.0
    ) -> Pausing[Tensor]:
        """Like `__call__`, but yields while EP collectives are in flight."""
        return self._tp.all_reduce((yield from self.partial_sum(x, batch, residual, scale)))

    def add_and_norm(
        self, x: Tensor, batch: LayerBatch, residual: Tensor, scale: float, norm: RMSNorm
    ) -> Pausing[tuple[Tensor, Tensor]]:
        """The result of `pausing`, and its norm."""
        hidden = yield from self.partial_sum(x, batch, residual, scale)
        return hidden, self._tp.all_reduce_and_norm(hidden, norm)

    def input_weight(self) -> Tensor | PackedWeight | None:
        """The weight of the main GEMM that reads x, for `RMSNorm.next_weight`."""
        return None

    @abstractmethod
    def partial_sum(self, x: Tensor, batch: LayerBatch, residual: Tensor | None, scale: float) -> Pausing[Tensor]:
        """This TP rank's term of `pausing`, which the caller must all-reduce."""


class MLP(FeedForward):
    def __init__(
        self,
        context: BuildContext,
        name: str,
        hidden_size: int,
        width: int,
        activation: Activation = SILU,
        names: tuple[str, str, str] = USUAL_NAMES,
    ) -> None:
        super().__init__(context)
        gate, up, down = names
        local = context.shard_width(width)
        projections = [Projection(f"{name}.{part}", width, as_slice(local)) for part in (gate, up)]
        self.gate_up_proj = ColumnParallelLinear(context, hidden_size, projections, lora=context.lora)
        self.down_proj = RowParallelLinear(
            context, f"{name}.{down}", width, hidden_size, as_slice(local), lora=context.lora
        )
        self.local_width = len(local)
        self._activation = activation

    def add_and_norm(
        self, x: Tensor, batch: LayerBatch, residual: Tensor, scale: float, norm: RMSNorm
    ) -> Pausing[tuple[Tensor, Tensor]]:
        if len(x) > MAX_ROWS:
            return (yield from super().add_and_norm(x, batch, residual, scale, norm))
        slots = batch.output_slots
        activations = self.gate_up_proj.gated_for(self.down_proj, x, slots, self._activation)
        return residual, self.down_proj.add_and_norm(activations, slots, residual, scale, norm)

    def input_weight(self) -> Tensor | PackedWeight:
        return self.gate_up_proj.weight

    def partial_sum(self, x: Tensor, batch: LayerBatch, residual: Tensor | None, scale: float) -> Pausing[Tensor]:
        yield from ()
        slots = batch.output_slots
        if len(x) <= MAX_ROWS:
            return self._apply(x, slots, residual, scale)
        out = x.new_zeros(x.shape) if residual is None else residual
        for rows in even_slices(len(x), MAX_ROWS):
            self._apply(x[rows], None if slots is None else slots[rows], out[rows], scale)
        return out

    def _apply(self, x: Tensor, slots: Tensor | None, residual: Tensor | None, scale: float) -> Tensor:
        if residual is None:
            return self.down_proj(self.gate_up_proj.gated(x, slots, self._activation), slots, None, scale)
        activations = self.gate_up_proj.gated_for(self.down_proj, x, slots, self._activation)
        return self.down_proj.add_to(residual, activations, slots, scale)


@dataclass(frozen=True)
class MoEConfig:
    hidden_size: int
    width: int  # the intermediate size of each routed expert
    num_experts: int
    top_k: int
    scoring: Scoring = "softmax"  # other scorings have a bias, which affects expert selection but not the weights
    normalize: bool = True  # the chosen experts' weights sum to 1
    routed_scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1  # grouped top-k: a token's experts all come from this many groups
    activation: Activation = SILU


class Router(Module, ABC):
    needs_token_ids = False

    def __init__(self, name: str, config: MoEConfig) -> None:
        self._weight = Weight([TensorSlice(f"{name}.weight", (config.num_experts, config.hidden_size))], "float32")

    @abstractmethod
    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[tokens, hidden] and [tokens] -> the chosen experts' ids and weights, both [tokens, top_k]."""

    def _logits(self, x: Tensor) -> Tensor:
        """[tokens, hidden] -> float32 partial sums, [parts, tokens, experts]"""
        return self.kernels.float32_linear(x, self._weight.data)


class TopKRouter(Router):
    def __init__(self, name: str, config: MoEConfig, choice_bias_name: str | None = None) -> None:
        super().__init__(name, config)
        self._routing = Routing(
            config.top_k, config.scoring, config.normalize, config.routed_scale, config.num_groups, config.top_groups
        )
        self._bias = None
        if config.scoring != "softmax":
            bias_name = choice_bias_name or f"{name}.e_score_correction_bias"
            self._bias = Weight([TensorSlice(bias_name, (config.num_experts,))], "float32")

    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.kernels.route(self._logits(x), self._bias.data if self._bias else None, self._routing)


class HashRouter(Router):
    """Looks up each token id's experts in a fixed table. Only their weights are computed, as sqrt(softplus(logit))."""

    needs_token_ids = True

    def __init__(self, name: str, config: MoEConfig, vocab_size: int) -> None:
        super().__init__(name, config)
        self._config = config
        self._stored_table = TensorSlice(f"{name}.tid2eid", (vocab_size, config.top_k))

    def load_own_weights(self, loader: WeightLoader) -> None:
        stored = loader.read(self._stored_table, "index")
        if not 0 <= stored.min() <= stored.max() < self._config.num_experts:
            raise Refused(f"{self._stored_table.name} names an expert that the model does not have")
        self._table = loader.empty(self._stored_table.shape, "int32").copy_(stored)

    def own_tensors(self) -> list[WantedTensor]:
        return [WantedTensor(self._stored_table, "index")]

    def own_weight_bytes(self) -> int:
        return prod(self._stored_table.shape) * WEIGHT_BYTES["int32"]

    def __call__(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert token_ids is not None
        expert_ids = self._table.index_select(0, token_ids)
        logits = self._logits(x).sum(0).gather(1, expert_ids.long())
        scores = logits.logaddexp(logits.new_zeros(())).sqrt_()
        return expert_ids, scores * (self._config.routed_scale / (scores.sum(1, keepdim=True) + 1e-20))


# Maps an expert's id and this rank's share of its intermediate size to the expert's matrices in the checkpoint.
ExpertLocator = Callable[[int, range], ExpertMatrices]


def separate_experts(
    name: str, config: MoEConfig, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> ExpertLocator:
    """The usual checkpoint layout: each expert is a module with three matrices."""

    def locate(expert: int, local: range) -> ExpertMatrices:
        return ExpertMatrices(
            gate=Matrix(f"{name}.{expert}.{gate}", (config.width, config.hidden_size), (as_slice(local),)),
            up=Matrix(f"{name}.{expert}.{up}", (config.width, config.hidden_size), (as_slice(local),)),
            down=Matrix(f"{name}.{expert}.{down}", (config.hidden_size, config.width), (ALL, as_slice(local))),
        )

    return locate


class Experts(Module):
    """This rank's routed experts."""

    biases: ExpertBiases | None = None

    def __init__(self, context: BuildContext, config: MoEConfig, locate: ExpertLocator) -> None:
        local_experts = context.ep.shard(config.num_experts)
        local_width = context.shard_width(config.width)
        self._method = context.weight_format.experts(local_experts, lambda expert: locate(expert, local_width))
        self._shard = (local_experts.start, config.num_experts)
        self.config = config
        self.local_width = config.top_k * len(local_width)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        """x [tokens, hidden], ids and weights [tokens, top_k] -> this rank's partial sum, [tokens, hidden]."""
        matrices, activation = (self._method.gate_up, self._method.down), self.config.activation
        return self.kernels.experts(x, *matrices, expert_ids, weights, activation, self.biases, self._shard, epilogue)


class SharedExperts(Module):
    """An MLP that every token passes through. With `gate_name`, a learned gate scales it for each token."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        hidden_size: int,
        width: int,
        gate_name: str | None = None,
        activation: Activation = SILU,
        names: tuple[str, str, str] = USUAL_NAMES,
    ) -> None:
        self._mlp = MLP(context, name, hidden_size, width, activation, names)
        self._activation = activation
        self._gate = (
            Weight([TensorSlice(f"{gate_name}.weight", (1, hidden_size))], context.dtype) if gate_name else None
        )
        self.local_width = self._mlp.local_width
        self._max_side_stream_tokens = 0 if os.environ.get(SERIAL_VARIABLE) == "1" else MAX_SIDE_STREAM_TOKENS

    def start(self, x: Tensor, slots: Tensor | None) -> Callable[[], Tensor]:
        """Returns a function that waits for this rank's partial sum. Small batches run on a side stream."""
        if len(x) <= self._max_side_stream_tokens:
            return self.kernels.start_on_side_stream(lambda x: self._partial_sum(x, slots), x)
        result = self._partial_sum(x, slots)
        return lambda: result

    def _partial_sum(self, x: Tensor, slots: Tensor | None) -> Tensor:
        activations = self._mlp.gate_up_proj.gated(x, slots, self._activation)
        if self._gate:
            activations *= (x @ self._gate.data.T).sigmoid()
        return self._mlp.down_proj(activations, slots)


class MoE(FeedForward):
    expert_counts: "Tensor | None" = None  # with EP, int32 [experts]: if set, it counts this rank's tokens' choices

    def __init__(
        self, context: BuildContext, router: Router, experts: Experts, shared: SharedExperts | None = None
    ) -> None:
        super().__init__(context)
        self._ep = context.ep
        self._router = router
        self._experts = experts
        self._shared = shared
        self.num_experts = experts.config.num_experts
        self.local_width = experts.local_width + (shared.local_width if shared else 0)
        if context.ep.size > 1:
            # Worst case: every rank's tokens come here, each with its input, top_k expert outputs and their sum.
            config = experts.config
            self.exchange_width = context.ep.size * ((2 + config.top_k) * config.hidden_size + experts.local_width)

    def partial_sum(self, x: Tensor, batch: LayerBatch, residual: Tensor | None, scale: float) -> Pausing[Tensor]:
        token_ids = batch.outputs_of(batch.token_ids) if self._router.needs_token_ids else None
        slots = batch.output_slots  # kept here, as a side stream may read it until the end
        # Only TP rank 0 keeps the residual, so that the all-reduce adds it once.
        epilogue = Epilogue(residual, self._tp.rank == 0, scale, self._shared.start(x, slots) if self._shared else None)
        if batch.dp_max_tokens:
            return epilogue.apply((yield from self._routed_across_ranks(x, token_ids, batch)))
        return self._experts(*self._route(x, token_ids), epilogue)

    def _route(self, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The experts' input [tokens, hidden], and their ids and weights [tokens, top_k]."""
        return x, *self._router(x, token_ids)

    def _routed_across_ranks(self, x: Tensor, token_ids: Tensor | None, batch: LayerBatch) -> Pausing[Tensor]:
        """Runs the routed experts with EP: dispatches the tokens, computes, and combines the results."""
        ep, padded_tokens = self._ep, batch.dp_max_tokens
        if ep.min_dispatch_tokens and padded_tokens >= ep.min_dispatch_tokens:
            inputs, expert_ids, weights = self._route(x, token_ids)
            exchange = TokenDispatch(ep, expert_ids, self.num_experts)
            if exchange.beats_all_gather(padded_tokens, token_bytes=x[0].nbytes):
                self._count(expert_ids, batch.positions)
                inputs, expert_ids, weights = yield from exchange.dispatch(inputs, expert_ids.int(), weights)
                results = self._experts(inputs, expert_ids, weights) if len(inputs) else inputs
                return (yield from exchange.combine(results))
        padded = PaddedExchange(ep, len(x), padded_tokens)
        if token_ids is None:
            (x,) = yield from padded.dispatch(x)
        else:
            x, token_ids = yield from padded.dispatch(x, token_ids)
        inputs, expert_ids, weights = self._route(x, token_ids)
        self._count(expert_ids[ep.rank * padded_tokens :][: len(batch.positions)], batch.positions)
        return (yield from padded.combine(self._experts(inputs, expert_ids, weights)))

    def _count(self, expert_ids: Tensor, positions: Tensor) -> None:
        """[tokens, top_k] and [tokens]. Padding has position 0, so it is left out, as is each prompt's first token."""
        if self.expert_counts is not None:
            is_counted = positions[:, None].expand_as(expert_ids).clamp(max=1)
            self.expert_counts.index_add_(0, expert_ids.flatten(), is_counted.flatten())

"""Tensor-parallel linear layers and embedding. The weight format (see quant/) loads and multiplies each matrix."""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from disagg.kernels.specs import Activation, Fp8Tokens, PackedWeight
from disagg.layers.context import BuildContext
from disagg.layers.lora import Lora, LoraShape
from disagg.layers.module import Module, Tensor, TensorSlice, Weight
from disagg.layers.norm import RMSNorm
from disagg.layers.quant.interface import Matrix

ALL = slice(None)


class Projection(NamedTuple):
    name: str
    out_features: int
    local_features: slice = ALL  # the output features that this rank computes


def _lora(matrices: Sequence[Matrix], shape: LoraShape | None) -> Lora | None:
    return Lora(matrices, shape) if shape else None


class ColumnParallelLinear(Module):
    """Each rank computes a shard of the outputs. Several projections of one input are fused into one GEMM."""

    def __init__(
        self,
        context: BuildContext,
        in_features: int,
        projections: Sequence[Projection],
        bias: bool = False,
        lora: LoraShape | None = None,
    ) -> None:
        """With `lora`, it takes adapters, and every call must pass its tokens' adapter `slots`."""
        matrices = [Matrix(name, (size, in_features), (local,)) for name, size, local in projections]
        biases = [TensorSlice(f"{name}.bias", (size,), (local,)) for name, size, local in projections]
        self._method = context.weight_format.linear(matrices)
        self._bias = Weight(biases, context.dtype) if bias else None
        self._lora = _lora(matrices, lora)

    @property
    def weight(self) -> Tensor | PackedWeight:
        return self._method.weight

    def __call__(self, x: Tensor, slots: Tensor | None = None, spare_rows: int = 0) -> Tensor:
        """[tokens, in_features] -> [tokens, local features], followed in memory by `spare_rows` rows of zeros."""
        out = self._method.apply(x, self._bias.data if self._bias else None, spare_rows)
        if self._lora and slots is not None:
            self._lora.add_to(out, x, slots)
        return out

    def gated(self, x: Tensor, slots: Tensor | None, activation: Activation) -> Tensor:
        """For a gate and an up projection with no bias: activation(gate(x), up(x))."""
        if self._lora and slots is not None:
            return self.kernels.activate(self(x, slots), activation)
        out = self._method.apply_gated(x, activation, None)
        assert not isinstance(out, Fp8Tokens)
        return out

    def gated_for(
        self, down: "RowParallelLinear", x: Tensor, slots: Tensor | None, activation: Activation
    ) -> Tensor | Fp8Tokens:
        """`gated`, for only `down` to read. So it may come quantized, unless an adapter needs it in 16 bits."""
        if slots is not None:
            return self.gated(x, slots, activation)
        return self._method.apply_gated(x, activation, down.weight)


class RowParallelLinear(Module):
    """Each rank has a shard of the inputs, so its output is a partial sum. The caller does the all-reduce."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        in_features: int,
        out_features: int,
        local_features: slice,
        bias: bool = False,
        lora: LoraShape | None = None,
    ) -> None:
        matrices = [Matrix(name, (out_features, in_features), (ALL, local_features))]
        self._lora = _lora(matrices, lora)
        self._tp = context.tp
        self._out_features = out_features
        self._method = context.weight_format.linear(matrices)
        self._bias = Weight([TensorSlice(f"{name}.bias", (out_features,))], context.dtype) if bias else None

    @property
    def weight(self) -> Tensor | PackedWeight:
        return self._method.weight

    def __call__(self, x: Tensor, slots: Tensor | None, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """x [tokens, local features] -> this rank's term of residual + scale * linear(x), written over `residual`."""
        if residual is None:
            return self.add_to(x.new_empty(len(x), self._out_features), x, slots, scale, keep_residual=False)
        return self.add_to(residual, x, slots, scale)

    def add_to(
        self, residual: Tensor, x: Tensor | Fp8Tokens, slots: Tensor | None, scale: float, keep_residual: bool = True
    ) -> Tensor:
        """Only rank 0 includes the residual and the bias, so that the all-reduce adds them once."""
        is_first_rank = self._tp.rank == 0
        self._method.apply_and_add(x, residual, scale, keep_residual and is_first_rank)
        if self._lora and slots is not None:
            assert not isinstance(x, Fp8Tokens)
            self._lora.add_to(residual, x, slots, scale)
        if self._bias and is_first_rank:
            residual.add_(self._bias.data, alpha=scale)
        return residual

    def add_and_norm(
        self, x: Tensor | Fp8Tokens, slots: Tensor | None, residual: Tensor, scale: float, norm: RMSNorm
    ) -> Tensor:
        """Adds all ranks' scale * linear(x) to `residual` in place, and returns the sum's norm.

        The norm is fused into the last step: the all-reduce, or with one rank the kernel that finishes the GEMM.
        """
        if self._tp.size > 1 or self._bias or slots is not None:
            return self._tp.all_reduce_and_norm(self.add_to(residual, x, slots, scale), norm)
        return self._method.apply_and_add(x, residual, scale, True, norm.fused)


class VocabParallelEmbedding(Module):
    def __init__(
        self, context: BuildContext, name: str, vocab_size: int, hidden_size: int, columns: slice = ALL
    ) -> None:
        self._tp = context.tp
        self._vocab_size = vocab_size
        self._num_rows = ceil(vocab_size / self._tp.size)  # the same on every rank, as all-gather needs
        self._first_token = self._num_rows * self._tp.rank
        rows = slice(self._first_token, self._first_token + self._num_rows)
        shard = TensorSlice(f"{name}.weight", (vocab_size, hidden_size), (rows, columns))
        self._weight = Weight([shard], context.dtype, padded_rows=self._num_rows)

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        if self._tp.size == 1:
            return self._weight.data.index_select(0, token_ids)
        rows = token_ids - self._first_token
        clamped = rows.clamp(0, self._num_rows - 1)
        is_local = clamped == rows
        return self._tp.all_reduce(self._weight.data.index_select(0, clamped) * is_local[:, None])

    def embed_scaled(self, token_ids: Tensor) -> Tensor:
        """`embed` times sqrt(width). The factor is rounded to the model's dtype, as it was when Gemma was trained."""
        embeddings = self.embed(token_ids)
        return embeddings * embeddings.new_full((), embeddings.shape[1] ** 0.5)

    def local_logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocab shard]"""
        return self.kernels.linear(hidden, self._weight.data)

    def gather(self, local_logits: Tensor) -> Tensor:
        """[tokens, vocab shard] -> [tokens, vocab]"""
        if self._tp.size == 1:
            return local_logits
        return self._tp.all_gather(local_logits).transpose(0, 1).flatten(1)[:, : self._vocab_size]

    def argmax(self, local_logits: Tensor) -> Tensor:
        """[tokens, vocab shard] -> the int32 argmax over all ranks, [tokens]. Ties go to the lowest token id.

        Like `Kernels.sample`, it returns -1 if the largest logit is not finite, or if any is NaN.
        """
        local_logits[:, max(0, self._vocab_size - self._first_token) :] = -inf  # padding
        best, rows = local_logits.max(1)
        if self._tp.size == 1:
            return rows.where(best.abs() < inf, -1).int()
        candidates = best.new_empty(2, len(best)).double()  # float64 holds both a logit and a token id exactly
        candidates[0], candidates[1] = best, rows + self._first_token
        logits, token_ids = self._tp.all_gather(candidates).unbind(1)  # each [ranks, tokens]
        greatest, rank = logits.max(0, keepdim=True)
        return token_ids.gather(0, rank).where(greatest.abs() < inf, -1)[0].int()

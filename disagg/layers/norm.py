"""RMS and layer normalization."""

from collections.abc import Callable

from disagg.kernels.specs import FusedNorm, PackedWeight
from disagg.layers.context import BuildContext
from disagg.layers.module import Module, Tensor, TensorSlice, Weight, WeightLoader
from kv_transfer.layout import ITEM_BYTES


class RMSNorm(Module):
    # If set, it returns the weight of the GEMM that reads the result, so that the norm can also quantize for that GEMM.
    next_weight: Callable[[], Tensor | PackedWeight | None] | None = None

    def __init__(self, context: BuildContext, name: str, size: int, eps: float, zero_centered: bool = False) -> None:
        """A zero-centered norm multiplies by 1 + weight. That sum is kept in float32, as 16 bits would round it."""
        self.weight = Weight([TensorSlice(f"{name}.weight", (size,))], "float32" if zero_centered else context.dtype)
        self.eps = eps
        self._zero_centered = zero_centered

    def load_own_weights(self, loader: WeightLoader) -> None:
        if self._zero_centered:
            self.weight.data += 1

    @property
    def fused(self) -> FusedNorm:
        return FusedNorm(self.weight.data, self.eps, self.next_weight() if self.next_weight else None)

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, size] -> [tokens, size]"""
        return self.kernels.rms_norm(x, *self.fused)


class LayerNorm(Module):
    def __init__(self, name: str, size: int, eps: float) -> None:
        self._weight = Weight([TensorSlice(f"{name}.weight", (size,))], "float32")
        self._bias = Weight([TensorSlice(f"{name}.bias", (size,))], "float32")
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, size] -> [tokens, size]"""
        centered = x - x.float().mean(1, keepdim=True)
        return self.kernels.rms_norm(centered, self._weight.data, self._eps).add_(self._bias.data).to(x.dtype)


class UnscaledRMSNorm(Module):
    """RMSNorm without a learned weight."""

    def __init__(self, context: BuildContext, size: int, eps: float) -> None:
        self._size = size
        self._dtype = context.dtype
        self._eps = eps

    def load_own_weights(self, loader: WeightLoader) -> None:
        self._ones = loader.empty((self._size,), self._dtype).fill_(1)

    def own_weight_bytes(self) -> int:
        return self._size * ITEM_BYTES[self._dtype]

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, size] -> [tokens, size]"""
        return self.kernels.rms_norm(x, self._ones, self._eps)


class ShardedRMSNorm(Module):
    """RMSNorm of a vector that is sharded evenly across TP ranks. The mean square is all-reduced."""

    def __init__(self, context: BuildContext, name: str, size: int, local: slice, eps: float) -> None:
        self._weight = Weight([TensorSlice(f"{name}.weight", (size,), (local,))], context.dtype)
        self._eps = eps
        self._tp = context.tp

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, local size] -> [tokens, local size]"""
        if self._tp.size == 1:
            return self.kernels.rms_norm(x, self._weight.data, self._eps)
        mean_square = self._tp.all_reduce(x.float().square().mean(1, keepdim=True)) / self._tp.size
        return (x * (mean_square + self._eps).rsqrt() * self._weight.data).to(x.dtype)

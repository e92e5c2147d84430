"""Manifold-constrained hyper-connections (mHC): several residual streams, which each token mixes by its own gates."""

from dataclasses import dataclass

from disagg.kernels.specs import StreamMixing
from disagg.layers.module import Module, Tensor, TensorSlice, Weight
from disagg.layers.norm import RMSNorm


@dataclass(frozen=True)
class HyperConnectionConfig:
    hidden_size: int
    num_streams: int
    mixing: StreamMixing


class _StreamGates(Module):
    def __init__(self, name: str, config: HyperConnectionConfig, num_gates: int, num_scales: int) -> None:
        self._mixing = config.mixing
        self._weight = Weight(
            [TensorSlice(f"{name}_fn", (num_gates, config.num_streams * config.hidden_size))], "float32"
        )
        self._base = Weight([TensorSlice(f"{name}_base", (num_gates,))], "float32")
        self._scale = Weight([TensorSlice(f"{name}_scale", (num_scales,))], "float32")

    def _logits(self, streams: Tensor) -> Tensor:
        """[tokens, streams, hidden] -> float32 partial sums, [parts, tokens, gates]"""
        return self.kernels.float32_linear(streams.flatten(1), self._weight.data)


class HyperConnection(_StreamGates):
    """Replaces the residual connection around one attention or MLP block."""

    def __init__(self, name: str, config: HyperConnectionConfig) -> None:
        super().__init__(name, config, num_gates=(2 + config.num_streams) * config.num_streams, num_scales=3)

    def collapse(self, streams: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, streams, hidden] -> the block's input [tokens, hidden] after `norm`, and the gates for `expand`."""
        logits, gain = self._logits(streams), (norm.weight.data, norm.eps)
        return self.kernels.collapse_streams(streams, logits, self._scale.data, self._base.data, self._mixing, gain)

    def expand(self, output: Tensor, streams: Tensor, gates: Tensor, transfer: Tensor) -> Tensor:
        """Mixes the block's output [tokens, hidden] back into the streams: [tokens, streams, hidden]."""
        return self.kernels.expand_streams(streams, output, gates, transfer)


class HyperHead(_StreamGates):
    """Merges the residual streams into one after the last layer."""

    def __init__(self, name: str, config: HyperConnectionConfig) -> None:
        super().__init__(name, config, num_gates=config.num_streams, num_scales=1)

    def __call__(self, streams: Tensor) -> Tensor:
        """[tokens, streams, hidden] -> [tokens, hidden]"""
        inverse_rms = (streams.float().square().mean((1, 2)) + self._mixing.norm_eps).rsqrt()[:, None]
        logits = self._logits(streams).sum(0)
        gates = (logits * inverse_rms * self._scale.data + self._base.data).sigmoid() + self._mixing.eps
        return (gates[..., None] * streams).sum(1).to(streams.dtype)

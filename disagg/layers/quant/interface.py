"""The interface of a weight format: it creates the methods that load, size and apply linear and expert weights.

A layer names the matrices that it needs, and this rank's shard of each. The format decides how they are stored, in the
checkpoint and in memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from disagg.kernels.specs import Activation, Fp8Tokens, FusedNorm, PackedKind, PackedWeight
from disagg.layers.module import Module, Tensor, TensorSlice, Weight

# A matrix is described as a slice of the unquantized [out_features, in_features] weight, whatever the checkpoint's
# format. Its name is the module's, without ".weight".
Matrix = TensorSlice
ExpertBiases = tuple[Tensor, Tensor]  # [experts, 2 * width] for the gate and up, and [experts, hidden]


class ExpertMatrices(NamedTuple):
    gate: Matrix  # [width, hidden]
    up: Matrix  # [width, hidden]
    down: Matrix  # [hidden, width]


class LinearMethod(Module):
    """A linear layer's weight and GEMMs. Each format's subclass loads `weight`. x is always [tokens, in_features]."""

    weight: Tensor | PackedWeight
    num_parameters: int
    kind: PackedKind | None = None  # None if it is not quantized

    def apply(self, x: Tensor, bias: Tensor | None, spare_rows: int) -> Tensor:
        """x @ weight.T + bias, followed in memory by `spare_rows` rows of zeros.

        cuDNN attention rounds a prompt's length up to a bucket, and so reads past the end of q, k and v.
        """
        return self.kernels.linear(x, self.weight, bias, spare_rows)

    def apply_gated(
        self, x: Tensor, activation: Activation, next_weight: Tensor | PackedWeight | None
    ) -> Tensor | Fp8Tokens:
        """activation(gate, up), where gate and up are the two halves of the GEMM's output."""
        return self.kernels.gated_linear(x, self.weight, activation, next_weight)

    def apply_and_add(
        self, x: Tensor | Fp8Tokens, residual: Tensor, scale: float, keep_residual: bool, norm: FusedNorm | None = None
    ) -> Tensor:
        """residual = keep_residual * residual + scale * x @ weight.T. Returns it, or its `norm`."""
        return self.kernels.add_linear(residual, x, self.weight, scale, keep_residual, norm)


class ExpertsMethod(Module):
    """The weights of this rank's routed experts. Each format's subclass loads the two tensors below."""

    gate_up: Tensor | PackedWeight  # [experts, 2 * width, hidden]
    down: Tensor | PackedWeight  # [experts, hidden, width]
    num_parameters: int
    kind: PackedKind | None = None


class WeightFormat(Protocol):
    @property
    def column_multiple(self) -> int:
        """The alignment that a TP shard of the input dimension needs, so that no quantization group is split."""

    def linear(self, matrices: Sequence[Matrix]) -> LinearMethod:
        """Concatenates the matrices along the output dimension, so that one GEMM computes them all."""

    def experts(self, local_experts: range, matrices_of: Callable[[int], ExpertMatrices]) -> ExpertsMethod: ...

    def expanded(self, matrix: Matrix) -> Weight:
        """The matrix dequantized to the model's dtype, for a layer that uses it other than in a plain GEMM."""

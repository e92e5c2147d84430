"""Weights in the model's own dtype."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod

from disagg.layers.module import TensorSlice, WantedTensor, Weight, WeightLoader
from disagg.layers.quant.interface import ExpertMatrices, ExpertsMethod, LinearMethod, Matrix
from kv_transfer.layout import ITEM_BYTES


@dataclass(frozen=True)
class UnquantizedFormat:
    dtype: str
    column_multiple = 1

    def linear(self, matrices: Sequence[Matrix]) -> LinearMethod:
        return UnquantizedLinear(matrices, self.dtype)

    def experts(self, local_experts: range, matrices_of: Callable[[int], ExpertMatrices]) -> ExpertsMethod:
        return UnquantizedExperts(local_experts, matrices_of, self.dtype)

    def expanded(self, matrix: Matrix) -> Weight:
        return Weight([weight_of(matrix)], self.dtype)


class UnquantizedLinear(LinearMethod):
    def __init__(self, matrices: Sequence[Matrix], dtype: str) -> None:
        self._stacked = Weight([weight_of(matrix) for matrix in matrices], dtype)
        self.num_parameters = prod(self._stacked.shape)

    def load_own_weights(self, loader: WeightLoader) -> None:
        self.weight = self._stacked.data


class UnquantizedExperts(ExpertsMethod):
    def __init__(self, local_experts: range, matrices_of: Callable[[int], ExpertMatrices], dtype: str) -> None:
        self._local_experts = local_experts
        self._matrices_of = matrices_of
        self._dtype = dtype
        self._width, self._hidden_size = matrices_of(0).gate.shape
        self.num_parameters = len(local_experts) * 3 * self._width * self._hidden_size

    def load_own_weights(self, loader: WeightLoader) -> None:
        experts = [self._matrices_of(expert) for expert in self._local_experts]
        self.gate_up = all_gate_up = loader.empty((len(experts), 2 * self._width, self._hidden_size), self._dtype)
        self.down = all_down = loader.empty((len(experts), self._hidden_size, self._width), self._dtype)
        for gate_up, matrices in zip(all_gate_up, experts, strict=True):
            loader.read_into(gate_up[: self._width], weight_of(matrices.gate))
            loader.read_into(gate_up[self._width :], weight_of(matrices.up))
        for down, matrices in zip(all_down, experts, strict=True):
            loader.read_into(down, weight_of(matrices.down))

    def own_tensors(self) -> Iterable[WantedTensor]:
        return (WantedTensor(weight_of(each)) for expert in self._local_experts for each in self._matrices_of(expert))

    def own_weight_bytes(self) -> int:
        return self.num_parameters * ITEM_BYTES[self._dtype]


def weight_of(matrix: Matrix) -> TensorSlice:
    return matrix._replace(name=f"{matrix.name}.weight")

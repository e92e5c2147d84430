"""LoRA: the low-rank matrices that adapters add to a linear layer. Adapters lie side by side, each in a slot.

A batch gives each token's slot, counted from 1, or 0 for the base model. runner/adapters.py fills the slots.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

from disagg.kernels.specs import LoraWeights
from disagg.layers.module import Module, Tensor
from disagg.layers.quant.interface import Matrix
from kv_transfer.layout import ITEM_BYTES

ALIGNMENT = 16  # numbers; Triton loads 16 bytes at a time only from aligned addresses


class LoraShape(NamedTuple):
    num_slots: int
    rank: int  # an adapter with a lower one is padded with zeros
    dtype: str


class Lora(Module):
    """Adds B @ A @ x for each matrix of a fused linear layer. A and B are sharded as that matrix is."""

    weights: LoraWeights  # set by runner/adapters.py

    def __init__(self, matrices: Sequence[Matrix], shape: LoraShape) -> None:
        self.matrices = matrices
        self.names = list(dict.fromkeys(matrix.name for matrix in matrices))  # several may be slices of one
        ends = accumulate(matrix.shape[0] for matrix in matrices)
        self.segments = tuple(
            (end - matrix.shape[0], end, self.names.index(matrix.name))
            for matrix, end in zip(matrices, ends, strict=True)
        )
        self.a_shape = (len(self.names) * shape.rank, matrices[0].shape[1])
        self.b_shape = (self.segments[-1][1], shape.rank)
        self.sizes = [ceil(rows * columns / ALIGNMENT) * ALIGNMENT for rows, columns in (self.a_shape, self.b_shape)]
        self._shape = shape

    def add_to(self, out: Tensor, x: Tensor, slots: Tensor, scale: float = 1.0) -> None:
        """out [tokens, out_features], x [tokens, in_features], slots [tokens]"""
        self.kernels.add_lora(out, x, self.weights, slots, scale)

    def own_weight_bytes(self) -> int:
        return self._shape.num_slots * sum(self.sizes) * ITEM_BYTES[self._shape.dtype]


def loras_of(model: Module) -> list[Lora]:
    return [module for module in model.modules() if isinstance(module, Lora)]

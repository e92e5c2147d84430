"""Finds NaN and infinity in the tensors that a rank loads."""

import math

import torch
from torch import Tensor

from topology.errors import Refused

MAX_PENDING = 1024  # each pending scalar holds a block of the CUDA allocator
CLIPPING_BOUNDS = (".input_min", ".input_max", ".output_min", ".output_max")  # in Gemma 4's tower; infinite if unused


class FiniteCheck:
    """Reduces each tensor to its extremes on the device, and reads those back in batches to avoid frequent syncs."""

    def __init__(self) -> None:
        self._extremes: list[Tensor] = []  # scalars
        self._rules: list[tuple[float, str]] = []  # for each extreme: its limit, and the error if it is not below that

    def add_floats(self, name: str, values: Tensor, stored_dtype: torch.dtype) -> None:
        problem = f"{name} holds NaN or infinity, so the checkpoint is damaged"
        if torch.finfo(values.dtype).max < 1e-3 * torch.finfo(stored_dtype).max:
            problem = f"{name} holds NaN, infinity or a number too large for {str(values.dtype).split('.')[1]}"
        if name.endswith(CLIPPING_BOUNDS):
            values = values.clamp(-1, 1)
        if values.numel():
            self._add(values.aminmax(), math.inf, problem)  # NaN propagates, and is not below any limit

    def add_bytes(self, name: str, values: Tensor, signed: bool) -> None:
        """Checks 8-bit floats viewed as uint8. They have no infinity, and NaN has all bits set except any sign bit."""
        problem = f"{name} holds NaN, so the checkpoint is damaged"
        if values.numel():
            self._add((values.amax(),), 0xFF, problem)
            if signed:
                self._add((values.view(torch.int8).amax().clamp_(min=0),), 0x7F, problem)

    def finish(self) -> None:
        """Raises Refused if a tensor that was added since the last call is bad."""
        extremes, rules = self._extremes, self._rules
        self._extremes, self._rules = [], []
        for dtype in dict.fromkeys(each.dtype for each in extremes):
            indices = [index for index, each in enumerate(extremes) if each.dtype == dtype]
            for index, value in zip(indices, torch.stack([extremes[each] for each in indices]).tolist(), strict=True):
                limit, problem = rules[index]
                if not abs(value) < limit:
                    raise Refused(problem)

    def _add(self, extremes: tuple[Tensor, ...], limit: float, problem: str) -> None:
        self._extremes += extremes
        self._rules += [(limit, problem)] * len(extremes)
        if len(self._extremes) >= MAX_PENDING:
            self.finish()

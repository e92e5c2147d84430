"""What every layer of one rank is built from."""

from dataclasses import dataclass

from torch import Tensor

from disagg.checkpoint.spec import ModelSpec
from disagg.kernels.interface import Kernels
from disagg.models.groups import Group

ALL = slice(None)


@dataclass(frozen=True)
class Shard:
    spec: ModelSpec
    kernels: Kernels
    tp: Group  # divides heads, MLP widths and the vocabulary
    ep: Group  # divides experts

    def add_partial(self, residual: Tensor, x: Tensor, weight: Tensor) -> None:
        """Adds this rank's part of a layer's output. Only one rank keeps the residual, which the sum restores."""
        self.kernels.add_linear(residual, x, weight, self.spec.residual_scale, keep=self.tp.rank == 0)


def widened(part: slice, width: int, offset: int = 0) -> slice:
    """The rows of some heads."""
    return slice(offset + part.start * width, offset + part.stop * width)

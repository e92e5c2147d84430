"""The gated feed-forward block."""

import torch
from torch import Tensor

from disagg.models.batch import Batch
from disagg.models.shard import ALL, Shard
from disagg.models.weights import Weights

ROWS_AT_ONCE = 4096  # as fast as more, and this block's activations are a step's largest


class Mlp:
    def __init__(
        self,
        shard: Shard,
        weights: Weights,
        name: str,
        width: int,
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        hidden, mine = shard.spec.hidden, shard.tp.share(width)
        gate, up, down = (f"{name}.{projection}.weight" for projection in projections)
        self._shard = shard
        self.gate_up = torch.cat([weights.take(half, (width, hidden), mine) for half in (gate, up)])
        self.down = weights.take(down, (hidden, width), ALL, mine)

    def add_to(self, residual: Tensor, x: Tensor, batch: Batch) -> None:
        parts = -(-len(x) // ROWS_AT_ONCE)
        for out, rows in zip(residual.chunk(parts), x.chunk(parts), strict=True) if parts > 1 else [(residual, x)]:
            self._shard.add_partial(out, self._shard.kernels.gated_linear(rows, self.gate_up), self.down)

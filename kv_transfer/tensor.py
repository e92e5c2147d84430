"""KV tensors. A rank's cache and a frame in staging have the same form, so one copy serves both directions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kv_transfer.layout import KVLayout

TORCH_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
}
FP8_MAX = 448.0


@dataclass(frozen=True)
class KVTensor:
    """Token `i` of block `b` lives in slot `b * block_size + i`, so the shape does not depend on the block size."""

    values: Tensor  # [..., heads, slots, dim]; a whole cache group has [layers, parts] in front
    scales: Tensor | None  # [..., heads, slots], for fp8 only

    @staticmethod
    def allocate(layout: KVLayout, num_slots: int, device: torch.device) -> "KVTensor":
        shape = (layout.rank_layers, layout.parts, len(layout.heads_of(0)), num_slots)
        values = torch.empty(*shape, layout.dim, dtype=TORCH_DTYPES[layout.dtype], device=device)
        scales = torch.empty(shape, device=device) if layout.dtype == "fp8" else None
        return KVTensor(values, scales)

    @staticmethod
    def quantize(values: Tensor, dtype: torch.dtype) -> "KVTensor":
        """Converts [..., dim] to `dtype`. In fp8, each vector is scaled to fill the range."""
        if dtype != torch.float8_e4m3fn:
            return KVTensor(values.to(dtype), None)
        scales = values.float().abs().amax(-1).clamp(min=1e-12) / FP8_MAX
        return KVTensor((values.float() / scales[..., None]).to(dtype), scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        return (self.values.float() * self.scales[..., None]).to(dtype)

    def __getitem__(self, leading: int | tuple[slice, ...]) -> "KVTensor":
        return KVTensor(self.values[leading], None if self.scales is None else self.scales[leading])

    def to(self, dtype: torch.dtype) -> "KVTensor":
        if dtype == self.values.dtype:
            return self
        return KVTensor.quantize(self.dequantize(torch.float32), dtype)

    def read(self, slots: Tensor) -> "KVTensor":
        """A copy of the slots [n]: [..., heads, n, dim]."""
        values = self._indexable().index_select(-2, slots).view(self.values.dtype)
        return KVTensor(values, None if self.scales is None else self.scales.index_select(-1, slots))

    def read_blocks(self, blocks: Tensor, block_size: int) -> "KVTensor":
        """A copy of the blocks [n]: [..., heads, n * block_size, dim]. Faster than `read`."""
        values = self._indexable().unflatten(-2, (-1, block_size)).index_select(-3, blocks).flatten(-3, -2)
        if self.scales is None:
            return KVTensor(values, None)
        scales = self.scales.unflatten(-1, (-1, block_size)).index_select(-2, blocks).flatten(-2)
        return KVTensor(values.view(self.values.dtype), scales)

    def write(self, slots: Tensor, rows: "KVTensor") -> None:
        """Stores rows [..., heads, n, dim] in the slots [n], converting them to this tensor's dtype."""
        rows = rows.to(self.values.dtype)
        self._indexable()[..., slots, :] = rows._indexable()
        if self.scales is not None and rows.scales is not None:
            self.scales[..., slots] = rows.scales

    def _indexable(self) -> Tensor:
        return self.values if self.scales is None else self.values.view(torch.uint8)  # torch cannot index fp8


def slots_of(block_table: Tensor, block_size: int, start: int, end: int) -> Tensor:
    """The slots [end - start] of a sequence's positions, given its block table [blocks]."""
    positions = torch.arange(start, end, device=block_table.device)
    return block_table[positions // block_size].long() * block_size + positions % block_size

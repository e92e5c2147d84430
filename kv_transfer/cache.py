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
    """Token `i` of block `b` lives in slot `b * block_size + i`, so the block size is no part of the form."""

    values: Tensor  # [..., heads, slots, dim]; a whole cache has [layers, parts] in front
    scales: Tensor | None  # [..., heads, slots], for fp8 only

    @staticmethod
    def allocate(layout: KVLayout, slots: int, device: torch.device) -> "KVTensor":
        shape = (layout.layers, layout.parts, len(layout.heads_of(0)), slots)
        values = torch.empty(*shape, layout.dim, dtype=TORCH_DTYPES[layout.dtype], device=device)
        return KVTensor(values, torch.empty(shape, device=device) if layout.dtype == "fp8" else None)

    @staticmethod
    def of(numbers: Tensor, dtype: torch.dtype) -> "KVTensor":
        if dtype != torch.float8_e4m3fn:
            return KVTensor(numbers.to(dtype), None)
        scales = numbers.float().abs().amax(-1).clamp(min=1e-12) / FP8_MAX
        return KVTensor((numbers.float() / scales[..., None]).to(dtype), scales)

    def numbers(self, dtype: torch.dtype) -> Tensor:
        return (self.values if self.scales is None else self.values.float() * self.scales[..., None]).to(dtype)

    def __getitem__(self, leading: int | tuple[slice, ...]) -> "KVTensor":
        return KVTensor(self.values[leading], None if self.scales is None else self.scales[leading])

    def to(self, dtype: torch.dtype) -> "KVTensor":
        return self if dtype == self.values.dtype else KVTensor.of(self.numbers(torch.float32), dtype)

    def read(self, slots: Tensor) -> "KVTensor":
        values = self._indexable().index_select(-2, slots).view(self.values.dtype)
        return KVTensor(values, None if self.scales is None else self.scales.index_select(-1, slots))

    def read_blocks(self, blocks: Tensor, block_size: int) -> "KVTensor":
        """Faster than `read`, as it copies whole blocks."""
        values = self._indexable().unflatten(-2, (-1, block_size)).index_select(-3, blocks).flatten(-3, -2)
        if self.scales is None:
            return KVTensor(values, None)
        scales = self.scales.unflatten(-1, (-1, block_size)).index_select(-2, blocks).flatten(-2)
        return KVTensor(values.view(self.values.dtype), scales)

    def write(self, slots: Tensor, rows: "KVTensor") -> None:
        rows = rows.to(self.values.dtype)
        self._indexable()[..., slots, :] = rows._indexable()
        if self.scales is not None and rows.scales is not None:
            self.scales[..., slots] = rows.scales

    def _indexable(self) -> Tensor:
        return self.values if self.scales is None else self.values.view(torch.uint8)  # torch cannot index fp8


def slots_of(blocks: Tensor, block_size: int, start: int, end: int) -> Tensor:
    positions = torch.arange(start, end, device=blocks.device)
    return blocks[positions // block_size].long() * block_size + positions % block_size

"""KV tensors. A rank's cache and a frame in staging have the same form, so one copy serves both directions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kv_transfer.layout import ROTATED_DTYPE, KVLayout

TORCH_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
}
FP8_MAX = 448.0

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]  # like torch.empty, on one device


def torch_allocator(device: torch.device) -> Allocator:
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


@dataclass(frozen=True)
class KVTensor:
    """Token `i` of block `b` lives in slot `b * block_size + i`, so the shape does not depend on the block size."""

    values: Tensor  # [..., heads, slots, dim]; a whole cache group has [layers, parts] in front
    scales: Tensor | None  # [..., heads, slots], for fp8 only
    rotated: Tensor | None = None  # [..., heads, slots, rotated_dim]: the end of an fp8 latent, which `values` lacks

    @staticmethod
    def allocate(
        layout: KVLayout, num_slots: int, device: torch.device, allocator: Allocator | None = None
    ) -> "KVTensor":
        empty = allocator or torch_allocator(device)
        shape = (layout.rank_layers, layout.parts, len(layout.heads_of(0)), num_slots)
        rotated_dim = layout.rotated_dim if layout.dtype == "fp8" else 0
        values = empty((*shape, layout.dim - rotated_dim), TORCH_DTYPES[layout.dtype])
        scales = empty(shape, torch.float32) if layout.dtype == "fp8" else None
        rotated = empty((*shape, rotated_dim), TORCH_DTYPES[ROTATED_DTYPE]) if rotated_dim else None
        return KVTensor(values, scales, rotated)

    @staticmethod
    def quantize(values: Tensor, dtype: torch.dtype, rotated_dim: int = 0) -> "KVTensor":
        """Converts [..., dim] to `dtype`. In fp8, each vector except its RoPE part is scaled to fill the range."""
        if dtype != torch.float8_e4m3fn:
            return KVTensor(values.to(dtype), None)
        rotated = None
        if rotated_dim:
            rotated = values[..., -rotated_dim:].to(TORCH_DTYPES[ROTATED_DTYPE]).contiguous()
            values = values[..., :-rotated_dim]
        scales = values.float().abs().amax(-1).clamp(min=1e-12) / FP8_MAX
        return KVTensor((values.float() / scales[..., None]).to(dtype), scales, rotated)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.values, self.scales, self.rotated) if each is not None]

    @property
    def rotated_dim(self) -> int:
        return 0 if self.rotated is None else self.rotated.shape[-1]

    @property
    def dim(self) -> int:
        return self.values.shape[-1] + self.rotated_dim

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        values = (self.values.float() * self.scales[..., None]).to(dtype)
        return values if self.rotated is None else torch.cat([values, self.rotated.to(dtype)], -1)

    def __getitem__(self, leading: int | tuple[slice, ...]) -> "KVTensor":
        scales, rotated = (None if each is None else each[leading] for each in (self.scales, self.rotated))
        return KVTensor(self.values[leading], scales, rotated)

    def in_format_of(self, other: "KVTensor") -> "KVTensor":
        if other.values.dtype == self.values.dtype:
            return self
        return KVTensor.quantize(self.dequantize(torch.float32), other.values.dtype, other.rotated_dim)

    def read(self, slots: Tensor) -> "KVTensor":
        """A copy of the slots [n]: [..., heads, n, dim]."""
        return self._gather(lambda vectors: vectors.index_select(-2, slots))

    def read_blocks(self, blocks: Tensor, block_size: int) -> "KVTensor":
        """A copy of the blocks [n]: [..., heads, n * block_size, dim]. Faster than `read`."""
        return self._gather(lambda x: x.unflatten(-2, (-1, block_size)).index_select(-3, blocks).flatten(-3, -2))

    def write(self, slots: Tensor, rows: "KVTensor") -> None:
        """Stores rows [..., heads, n, dim] in the slots [n], converting them to this tensor's dtype."""
        rows = rows.in_format_of(self)
        self._indexable()[..., slots, :] = rows._indexable()
        if self.scales is not None and rows.scales is not None:
            self.scales[..., slots] = rows.scales
        if self.rotated is not None and rows.rotated is not None:
            self.rotated[..., slots, :] = rows.rotated

    def _gather(self, select: Callable[[Tensor], Tensor]) -> "KVTensor":
        """`select` copies some slots of any [..., slots, columns]."""
        scales = None if self.scales is None else select(self.scales[..., None])[..., 0]
        rotated = None if self.rotated is None else select(self.rotated)
        return KVTensor(select(self._indexable()).view(self.values.dtype), scales, rotated)

    def _indexable(self) -> Tensor:
        return self.values if self.scales is None else self.values.view(torch.uint8)  # torch cannot index fp8


def slots_of(block_table: Tensor, block_size: int, start: int, end: int) -> Tensor:
    """The slots [end - start] of a sequence's positions, given its block table [blocks]."""
    positions = torch.arange(start, end, device=block_table.device)
    return block_table[positions // block_size].long() * block_size + positions % block_size

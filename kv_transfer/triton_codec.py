"""The GPU's codec: one kernel gathers or scatters a frame, converts it and sums it, on a stream of its own."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from kv_transfer.cache import KVTensor
from kv_transfer.codec import Fence
from kv_transfer.staged_frame import TILE_TOKENS, StagedFrame


class TritonCodec:
    def __init__(self, cache: KVTensor, block_size: int, first_head: int) -> None:
        self._cache, self._block_size, self._first_head = cache, block_size, first_head
        self._stream = torch.cuda.Stream(priority=-1)

    def table(self, blocks: bytes) -> Tensor:
        with torch.cuda.stream(self._stream):
            return torch.frombuffer(bytearray(blocks), dtype=torch.int32).pin_memory().cuda(non_blocking=True)

    def mark(self) -> Fence:
        return cast(Fence, torch.cuda.current_stream().record_event())

    def pack(self, staged: StagedFrame, table: Tensor) -> Fence:
        return self._move(staged, table, None)

    def unpack(self, staged: StagedFrame, table: Tensor, corrupt: Tensor) -> Fence:
        return self._move(staged, table, corrupt)

    def settle(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)

    def _move(self, staged: StagedFrame, table: Tensor, corrupt: Tensor | None) -> Fence:
        with torch.cuda.stream(self._stream):
            move_frame(self._cache, self._block_size, self._first_head, staged, table, corrupt)
        return cast(Fence, self._stream.record_event())


def move_frame(
    cache: KVTensor, block_size: int, first_head: int, staged: StagedFrame, table: Tensor, corrupt: Tensor | None
) -> None:
    """Packs; or, given a flag to raise on a wrong checksum, unpacks."""
    frame = staged.frame
    layers, parts, heads, tokens, dim = staged.kv.values.shape
    _move[(triton.cdiv(tokens, TILE_TOKENS), layers * parts * heads)](
        cache.values, cache.scales, staged.kv.values, staged.kv.scales, staged.sums, table, corrupt,
        frame.seed | 1 << 62,  # always an int64, or a small seed would compile a second kernel
        frame.layers[0] * parts, frame.heads[0] - first_head, heads, frame.tokens[0], tokens,
        cache.values.shape[2], cache.values.shape[3],
        BLOCK_SIZE=block_size, DIM=dim, PADDED_DIM=triton.next_power_of_2(dim), TILE=TILE_TOKENS,
        num_warps=4 if dim <= 256 else 8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["seed", "first_plane", "first_head", "heads", "first_token", "tokens", "cache_slots"])
def _move(
    cache: tl.tensor, cache_scales: tl.tensor, frame: tl.tensor, frame_scales: tl.tensor, sums: tl.tensor,
    table: tl.tensor, corrupt: tl.tensor, seed: tl.tensor, first_plane: tl.tensor, first_head: tl.tensor,
    heads: tl.tensor, first_token: tl.tensor, tokens: tl.tensor, cache_heads: tl.tensor, cache_slots: tl.tensor,
    BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    tile, strip = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token = tile * TILE + tl.arange(0, TILE)
    real = token < tokens
    position = first_token + token
    slot = tl.load(table + position // BLOCK_SIZE, real, 0).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
    cache_row = ((first_plane + strip // heads) * cache_heads + first_head + strip % heads) * cache_slots + slot
    frame_row = strip * tokens + token
    column = tl.arange(0, PADDED_DIM)
    inside = real[:, None] & (column < DIM)[None, :]
    in_cache = cache + cache_row[:, None] * DIM + column[None, :]
    in_frame = frame + frame_row[:, None] * DIM + column[None, :]
    checksum = sums + strip * tl.num_programs(0) + tile

    if corrupt is None:
        values, scales = _load(in_cache, cache_scales, cache_row, inside, real)
        values, scales = _store(values, scales, in_frame, frame_scales, frame_row, inside, real)
        tl.store(checksum, _checksum(values, scales, frame_row, column, inside, seed))
    else:
        values, scales = _load(in_frame, frame_scales, frame_row, inside, real)
        if tl.load(checksum) != _checksum(values, scales, frame_row, column, inside, seed):
            tl.store(corrupt, 1)
        _store(values, scales, in_cache, cache_scales, cache_row, inside, real)


@triton.jit
def _load(
    source: tl.tensor, source_scales: tl.tensor, row: tl.tensor, inside: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.full(row.shape, 1.0, tl.float32)
    if source_scales is not None:
        scales = tl.load(source_scales + row, real, 1.0)
    return tl.load(source, inside, 0.0), scales


@triton.jit
def _store(
    values: tl.tensor, scales: tl.tensor, target: tl.tensor, target_scales: tl.tensor, row: tl.tensor,
    inside: tl.tensor, real: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Converts to the target's dtype, and returns what it stored."""
    if values.dtype == target.dtype.element_ty:
        stored = values
    else:
        numbers = values.to(tl.float32) * scales[:, None]
        scales = tl.full(row.shape, 1.0, tl.float32)
        if target_scales is not None:
            scales = tl.maximum(tl.max(tl.abs(numbers), 1), 1e-12) / 448.0
        stored = (numbers / scales[:, None]).to(target.dtype.element_ty)
    tl.store(target, stored, inside)
    if target_scales is not None:
        tl.store(target_scales + row, scales, real)
    return stored, scales


@triton.jit
def _checksum(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor, seed: tl.tensor
) -> tl.tensor:
    """The sum of each number's hash, salted with its place and the seed."""
    if values.dtype.primitive_bitwidth == 32:
        bits = values.to(tl.uint32, bitcast=True)
    elif values.dtype.primitive_bitwidth == 16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
    else:  # exact; and ptxas 12.8 never finishes if it has to take the bytes of fresh fp8 apart
        bits = values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    row_salt = _hash(_hash(row.to(tl.uint32) ^ seed.to(tl.uint32)) ^ scales.to(tl.uint32, bitcast=True))
    salt = row_salt[:, None] + _hash(column.to(tl.uint32) ^ (seed >> 32).to(tl.uint32))[None, :]
    return tl.sum(tl.where(inside, _hash(bits ^ salt), 0)).to(tl.int64)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    return x ^ (x >> 15)

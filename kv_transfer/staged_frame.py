"""A frame in a staging slot: its values, then their scales, then checksums."""

import math

import torch
from torch import Tensor

from kv_transfer.cache import TORCH_DTYPES, KVTensor
from kv_transfer.frame import Frame
from kv_transfer.layout import ITEM_BYTES, SCALE_BYTES, KVLayout

TILE_TOKENS = 16  # on a GPU, each tile of one head has a checksum of its own


class StagedFrame:
    def __init__(self, frame: Frame, layout: KVLayout, slot: Tensor) -> None:
        layers, heads, tokens = (end - start for start, end in (frame.layers, frame.heads, frame.tokens))
        shape = (layers, layout.parts, heads, tokens)
        vectors, scaled = math.prod(shape), frame.dtype == "fp8"
        value_bytes = vectors * layout.dim * ITEM_BYTES[frame.dtype]
        scales_at = _aligned(value_bytes)
        sums_at = _aligned(scales_at + vectors * SCALE_BYTES * scaled)
        self.frame = frame
        self.size = sums_at + 8 * (vectors // tokens) * math.ceil(tokens / TILE_TOKENS)
        self.kv = KVTensor(
            slot[:value_bytes].view(TORCH_DTYPES[frame.dtype]).view(*shape, layout.dim),
            slot[scales_at:sums_at].view(torch.float32)[:vectors].view(shape) if scaled else None,
        )
        self.payload = slot[:sums_at]
        self.sums = slot[sums_at : self.size].view(torch.int64)


def slot_bytes_for(payload_bytes: int, layout: KVLayout) -> int:
    """Room for a payload and its checksums. A vector has at least `dim` bytes, and each head may end in a part tile."""
    tiles = payload_bytes // (layout.dim * TILE_TOKENS) + layout.layers * layout.parts * layout.heads
    return _aligned(payload_bytes + 8 * tiles + 512)


def _aligned(size: int) -> int:
    return -(-size // 256) * 256

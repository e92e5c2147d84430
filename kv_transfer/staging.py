"""Staging buffers: the only memory that peers write to. So a late remote write cannot corrupt the KV cache."""

import math
from collections.abc import Sequence
from copy import copy

import torch
from msgspec.structs import replace
from torch import Tensor

from kv_transfer.cuda_driver import DriverMemory, pin
from kv_transfer.layout import ITEM_BYTES, ROTATED_DTYPE, KVLayout
from kv_transfer.messages import Frame, PathName
from kv_transfer.tensor import TORCH_DTYPES, KVTensor

# By the kind of memory. On a slow link, small frames let packing, writing and unpacking overlap.
NUM_SLOTS = {"cuda": 6, "cpu": 16, "host": 16}
FRAME_BYTES = {"cuda": 128 << 20, "cpu": 2 << 20, "host": 8 << 20}
TILE_TOKENS = 16  # on a GPU, this many tokens of one head share a checksum
CHECKSUM_BYTES = 8
ALIGNMENT = 256


class StagingRing:
    """One buffer, registered with the transport once and divided into slots that each hold a frame."""

    def __init__(self, layouts: Sequence[KVLayout], device: torch.device, path: PathName) -> None:
        """`device` is the cache's."""
        on_gpu = device.type == "cuda"
        kind = device.type if path == "direct" else "host"
        num_slots = NUM_SLOTS[kind]
        largest_token = max(layout.layers * layout.heads * layout.row_bytes("float32") for layout in layouts)
        self.frame_bytes = max(FRAME_BYTES[kind], largest_token)
        self.slot_bytes = max(_slot_bytes(self.frame_bytes, layout) for layout in layouts)

        size = num_slots * self.slot_bytes
        self.memory = torch.as_tensor(DriverMemory(size)) if kind == "cuda" else torch.zeros(size, dtype=torch.uint8)
        if on_gpu and kind == "host":
            pin(self.memory, owner=self)
        self.slots = self.memory.view(num_slots, -1).unbind()
        self.free = list(range(num_slots))
        # The GPU sets these flags in host memory, so that reading one takes no copy and no synchronization.
        # Each is padded to the 16 bytes that kernels are compiled for.
        self.corrupt = torch.zeros(num_slots, 4, dtype=torch.int32, pin_memory=on_gpu).unbind()

    @property
    def in_use(self) -> int:
        return len(self.slots) - len(self.free)


class StagedFrame:
    """Views of a frame in a slot: its values, their scales, their rotated parts, and then the checksums."""

    def __init__(self, frame: Frame, layout: KVLayout, slot: Tensor) -> None:
        """`slot` is [bytes], or [slots, bytes] for a frame of this shape in each."""
        shape = (*slot.shape[:-1], *_vectors_shape(frame, layout))
        scales_offset, rotated_offset, checksums_offset, self.num_bytes = frame_offsets(frame, layout)
        value_bytes, scale_bytes, rotated_bytes = layout.vector_bytes(frame.dtype)

        def vectors(offset: int, vector_bytes: int, dtype: str) -> Tensor:
            end = offset + math.prod(shape[-4:]) * vector_bytes
            return slot[..., offset:end].view(TORCH_DTYPES[dtype]).view(*shape, vector_bytes // ITEM_BYTES[dtype])

        values = vectors(0, value_bytes, frame.dtype)
        scales = vectors(scales_offset, scale_bytes, "float32")[..., 0] if scale_bytes else None
        rotated = vectors(rotated_offset, rotated_bytes, ROTATED_DTYPE) if rotated_bytes else None
        self.frame = frame
        self.first_cache_layer = layout.index_in_cache(frame.layers[0])
        self.kv = KVTensor(values, scales, rotated)  # [layers, parts, heads, tokens, dim]
        self.checksums = slot[..., checksums_offset : self.num_bytes].view(torch.int64)
        self._slot = slot
        self._checksums_offset = checksums_offset

    @property
    def payload(self) -> Tensor:
        return self._slot[: self._checksums_offset]

    def in_slot(self, index: int, handoff: int) -> "StagedFrame":
        """Views of the frame in slot `index`, with another hand-off id. Only for a StagedFrame over several slots."""
        staged = copy(self)
        staged.frame = replace(self.frame, handoff=handoff)
        staged.kv, staged.checksums, staged._slot = self.kv[index], self.checksums[index], self._slot[index]
        return staged


def frame_offsets(frame: Frame, layout: KVLayout) -> tuple[int, int, int, int]:
    """In bytes: where the scales, the rotated parts and the checksums start, and where the frame ends."""
    *leading, tokens = _vectors_shape(frame, layout)
    num_vectors = math.prod(leading) * tokens
    value_bytes, scale_bytes, rotated_bytes = layout.vector_bytes(frame.dtype)
    scales_offset = align(num_vectors * value_bytes)
    rotated_offset = align(scales_offset + num_vectors * scale_bytes)
    checksums_offset = align(rotated_offset + num_vectors * rotated_bytes)
    num_checksums = math.prod(leading) * math.ceil(tokens / TILE_TOKENS)
    return scales_offset, rotated_offset, checksums_offset, checksums_offset + CHECKSUM_BYTES * num_checksums


def _vectors_shape(frame: Frame, layout: KVLayout) -> tuple[int, int, int, int]:
    layers, heads, tokens = (end - start for start, end in (frame.layers, frame.heads, frame.tokens))
    return layers, layout.parts, heads, tokens


def _slot_bytes(payload_bytes: int, layout: KVLayout) -> int:
    """Room for a payload, its checksums and the padding between them."""
    full_tiles = payload_bytes // (layout.dim * TILE_TOKENS)  # a vector has at least `dim` bytes
    partial_tiles = layout.layers * layout.parts * layout.heads  # each head may end in one
    return align(payload_bytes + CHECKSUM_BYTES * (full_tiles + partial_tiles) + 3 * ALIGNMENT)


def align(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT

"""How a trainer's tensors are cut into broadcasts, and where each piece goes in a safetensors file. Needs no torch."""

import json
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from disagg.checkpoint.headers import TensorHeader
from topology.errors import Refused

# torch's name of each dtype, with safetensors' name and its bytes
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
}
ALIGNMENT = 16

# vLLM's ways to fill a broadcast. Up to 0.34, "whole" tensors are added until the buffer's size is exceeded. Since
# 0.35, tensors are aligned, and "split" wherever the buffer is full.
Packing = Literal["none", "whole", "split"]


class SentTensor(NamedTuple):
    name: str
    dtype: str  # torch's name
    shape: tuple[int, ...]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


class Piece(NamedTuple):
    buffer_offset: int
    file_offset: int
    num_bytes: int


Broadcast = list[Piece]  # its buffer ends with its last piece


class FileLayout:
    """safetensors can only write tensors that are all in memory at once, so the header is made here."""

    def __init__(self, tensors: Sequence[SentTensor]) -> None:
        for tensor in tensors:
            if tensor.dtype not in DTYPES:
                raise Refused(f"{tensor.name} has the dtype {tensor.dtype!r}. Send one of: {', '.join(DTYPES)}.")
        self.tensors = tensors
        self.headers = {each.name: TensorHeader(DTYPES[each.dtype][0], each.shape) for each in tensors}
        if len(self.headers) < len(tensors):
            raise Refused("A tensor's name is given twice.")

        entries, starts, end = {}, {}, 0
        for tensor in sorted(tensors, key=lambda each: -DTYPES[each.dtype][1]):  # so that each is aligned, with no gaps
            starts[tensor.name], end = end, end + tensor.num_bytes
            entries[tensor.name] = self.headers[tensor.name]._asdict() | {"data_offsets": [starts[tensor.name], end]}
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.num_bytes = len(self.header) + end
        self._offsets = {name: len(self.header) + start for name, start in starts.items()}

    def broadcasts(self, packing: Packing, buffer_bytes: int) -> list[Broadcast]:
        limit = buffer_bytes // ALIGNMENT * ALIGNMENT
        broadcasts: list[Broadcast] = [[]]
        used = 0
        for tensor in self.tensors:
            offset, remaining = self._offsets[tensor.name], tensor.num_bytes
            while remaining:
                size = min(remaining, limit - used) if packing == "split" else remaining
                broadcasts[-1].append(Piece(used, offset, size))
                used, offset, remaining = used + size, offset + size, remaining - size
                if packing == "split":
                    used += -used % ALIGNMENT
                if {"none": True, "whole": used > buffer_bytes, "split": used == limit}[packing]:
                    broadcasts.append([])
                    used = 0
        return list(filter(None, broadcasts))

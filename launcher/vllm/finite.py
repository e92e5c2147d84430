"""Finds NaN and infinity in the bytes of a safetensors file, without torch. vLLM would load and serve them."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from topology.errors import Refused

MAX_HEADER_BYTES = 100 << 20  # safetensors' own limit


class FloatBits(NamedTuple):
    """Thresholds on a float's bits without the sign. Read as an integer, they order finite values, inf, then NaN."""

    num_bytes: int
    first_nan: int
    first_not_finite: int
    first_beyond_float16: int


FORMATS = {
    "F32": FloatBits(4, 0x7F800001, 0x7F800000, 0x477FF000),
    "BF16": FloatBits(2, 0x7F81, 0x7F80, 0x4780),
    "F16": FloatBits(2, 0x7C01, 0x7C00, 0x7C00),
    "F8_E5M2": FloatBits(1, 0x7D, 0x7C, 0x7C),
    "F8_E4M3": FloatBits(1, 0x7F, 0x7F, 0x7F),
}
E8M0_NAN = 0xFF  # this format has no sign


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    start: int  # in the file
    end: int


class FiniteScan:
    def __init__(self, to_float16: bool) -> None:
        """`to_float16`: vLLM will cast the weights to that dtype."""
        self._to_float16 = to_float16
        self._tensors_of = cache(_read_header)

    def check(self, path: Path, start: int, piece: memoryview) -> None:
        """Raises Refused if this piece of the file, which begins at byte `start`, holds a bad number."""
        for tensor in self._tensors_of(path):
            first, end = max(tensor.start, start), min(tensor.end, start + len(piece))
            if first < end and self._is_bad(tensor, piece[first - start : end - start], first):
                if self._to_float16:
                    raise Refused(f"{tensor.name} holds NaN, infinity or a number too large for float16")
                raise Refused(f"{tensor.name} holds NaN or infinity, so the checkpoint is damaged")

    def _is_bad(self, tensor: StoredTensor, part: memoryview, position: int) -> bool:
        if tensor.dtype == "F8_E8M0" or (tensor.dtype == "U8" and tensor.name.endswith("_scales")):  # MXFP4's
            return bool(np.frombuffer(part, np.uint8).max() == E8M0_NAN)
        bits = FORMATS.get(tensor.dtype)
        if bits is None:
            return False
        size = bits.num_bytes
        limit = bits.first_beyond_float16 if self._to_float16 else bits.first_not_finite
        if tensor.end - tensor.start == size:  # a scalar may be infinite on purpose, as a mask or a clipping bound
            limit = bits.first_nan

        part = part[(tensor.start - position) % size :]  # in an unaligned file, a piece may begin within a number
        unsigned = np.frombuffer(part, f"<u{size}", len(part) // size)
        # The maximum as signed integers is the largest positive float. As unsigned, it is the most negative float.
        largest_positive = int(unsigned.view(f"<i{size}").max(initial=0))
        largest_negative = int(unsigned.max(initial=0)) - (1 << (8 * size - 1))
        return max(largest_positive, largest_negative) >= limit


def _read_header(path: Path) -> list[StoredTensor]:
    """Empty for a damaged file, which vLLM reports itself."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        return [
            StoredTensor(name, entry["dtype"], *(8 + length + offset for offset in entry["data_offsets"]))
            for name, entry in header.items()
        ]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []

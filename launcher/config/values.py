"""The kinds of value that options take, and their spellings."""

import re
import shlex
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from topology.errors import Refused
from topology.gpu_ids import format_gpu_ids, parse_gpu_ids
from topology.inventory import GpuId

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp32", "float"), "float32"),
    **dict.fromkeys(("fp16", "half"), "float16"),
    **dict.fromkeys(("fp8_e4m3", "float8_e4m3fn"), "fp8"),
    "bf16": "bfloat16",
}


def parse_size(value: Any) -> int:
    """Every unit is a power of 1024, as memory is sold: an "80 GB" GPU has 80 GiB."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise ValueError(f"{value!r} is not a size; write it like 10GiB, 512M or a whole number of bytes")
    return int(Fraction(match[1]) * UNITS[match[2] or ""])


def write_size(size: int) -> int | str:
    unit = max((unit for unit in UNITS if size % UNITS[unit] == 0), key=UNITS.__getitem__)
    return f"{size // UNITS[unit]}{unit.upper()}iB" if unit else size


def _gpu_ids(value: Any) -> tuple[GpuId, ...]:
    try:
        return parse_gpu_ids(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    except Refused as error:
        raise ValueError(str(error)) from None


def _command(text: str) -> str:
    shlex.split(text)  # raises on an open quote
    return text


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be an environment variable; write NAME: value")
    return env


Lower = BeforeValidator(lambda value: str(value).strip().lower())
Upper = BeforeValidator(lambda value: str(value).strip().upper())
DtypeSpelling = BeforeValidator(lambda value: DTYPE_SPELLINGS.get(name := str(value).strip().lower(), name))

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1), BeforeValidator(parse_size), PlainSerializer(write_size)]
GpuIds = Annotated[tuple[GpuId, ...], BeforeValidator(_gpu_ids), PlainSerializer(format_gpu_ids)]
Command = Annotated[Text, AfterValidator(_command)]
Arguments = Annotated[list[str], BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)]
Variables = Annotated[dict[str, str], AfterValidator(_variables)]

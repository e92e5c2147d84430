"""The values of the LoRA options."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from disagg.checkpoint.hub import absolute_location

LORA_RANKS = (16, 32, 64, 128, 256)  # that the kernels have
MAX_ADAPTERS = 1024
MAX_NAME_LENGTH = 256


def lora_paths(entries: list[str]) -> dict[str, str]:
    """Each adapter's folder or hub name, by the adapter's name."""
    return {name: path for name, _, path in (entry.partition("=") for entry in entries)}


def lora_entry(name: Any, path: Any) -> str:
    name, path = (str(part).strip() if part is not None else "" for part in (name, path))
    if not (name and path):
        raise ValueError("should be NAME=PATH")
    if "=" in name or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"an adapter's name must have at most {MAX_NAME_LENGTH} printable characters, and no '='")
    return f"{name}={absolute_location(path)}"


def _parse_entry(entry: Any) -> str:
    """vLLM also takes a JSON object with `name` and `path`."""
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    if isinstance(entry, Mapping):
        return lora_entry(entry.get("name"), entry.get("path"))
    return lora_entry(*str(entry).partition("=")[::2])


def _to_entries(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        entries = [lora_entry(name, path) for name, path in value.items()]
    else:
        entries = list(map(_parse_entry, value if isinstance(value, list) else [value]))
    if len(entries) > MAX_ADAPTERS:
        raise ValueError(f"has {len(entries)} adapters, and the limit is {MAX_ADAPTERS}")
    paths = lora_paths(entries)
    for name, _, path in (entry.partition("=") for entry in entries):
        if paths[name] != path:
            raise ValueError(f"gives {name!r} two paths")
    return list(dict.fromkeys(entries))


LoraModules = Annotated[list[str], BeforeValidator(_to_entries)]
LoraRank = Annotated[
    int, Field(ge=1, le=LORA_RANKS[-1]), AfterValidator(lambda rank: min(each for each in LORA_RANKS if each >= rank))
]

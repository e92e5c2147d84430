"""The file behind --inventory: hardware to plan for without having it."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from launcher.config.files import read_mapping
from launcher.config.parsing import Schema, parse
from launcher.config.values import Count, GpuIds, Size, Text, parse_size
from topology.errors import Refused
from topology.inventory import Gpu, Inventory, Node
from topology.planner import MAX_RANKS


class GpuEntry(Schema):
    """One GPU, or several alike."""

    id: GpuIds
    memory: Size | None = None
    memory_free: Annotated[int, BeforeValidator(parse_size)] | None = None


def _entries(value: Any) -> Any:
    """A lone number counts GPUs; anything else names them."""
    if str(value).strip().isdecimal():
        count = TypeAdapter(Annotated[int, Field(le=MAX_RANKS)]).validate_python(value)
        return [{"id": list(range(count))}] if count else []
    return [
        item if isinstance(item, dict) else {"id": item} for item in (value if isinstance(value, list) else [value])
    ]


class NodeEntry(Schema):
    name: Text
    gpus: Annotated[list[GpuEntry], BeforeValidator(_entries)] = Field(default_factory=list)
    gpu_memory: Size | None = None
    islands: list[GpuIds] = Field(default_factory=list)
    cores: Count = Field(0, le=MAX_RANKS)
    memory: Size | None = None

    @model_validator(mode="after")
    def _names_each_gpu_once(self) -> Self:
        ids = Counter(gpu_id for entry in self.gpus for gpu_id in entry.id)
        linked = Counter(gpu_id for island in self.islands for gpu_id in island)
        for key, counts in (("gpus", ids), ("islands", linked)):
            if repeated := [gpu_id for gpu_id, count in counts.items() if count > 1]:
                raise ValueError(f"GPU {repeated[0]} is repeated in {key!r}; list each once")
        if unknown := [gpu_id for gpu_id in linked if gpu_id not in ids]:
            raise ValueError(f"'islands' names GPU {unknown[0]}, which is not in 'gpus'")
        return self

    def node(self) -> Node:
        island_of = {gpu_id: number for number, island in enumerate(self.islands) for gpu_id in island}
        gpus: list[Gpu] = []
        for entry in self.gpus:
            for gpu_id in entry.id:
                # A GPU that `islands` leaves out has no NVLink: it is an island of its own.
                island = island_of.get(gpu_id, len(self.islands) + len(gpus) if self.islands else 0)
                uuid = gpu_id if isinstance(gpu_id, str) else None
                gpus.append(Gpu(gpu_id, uuid, entry.memory or self.gpu_memory, entry.memory_free, island))
        return Node(self.name, tuple(gpus), tuple(range(self.cores)), self.memory)


class InventoryFile(Schema):
    nodes: list[NodeEntry] = Field(min_length=1)


def read_inventory(path: Path) -> Inventory:
    nodes = parse(InventoryFile, read_mapping(path), path).nodes
    if repeated := [name for name, count in Counter(node.name for node in nodes).items() if count > 1]:
        raise Refused(f"{path}: two nodes are named {repeated[0]!r}; give each its own name.")
    return Inventory(tuple(entry.node() for entry in nodes))

"""The hardware that a plan may use."""

from dataclasses import dataclass

GpuId = int | str  # an index as nvidia-smi shows it, or a UUID

GIB = 1 << 30
DRIVER_RESERVE = GIB  # an idle GPU already shows some memory as used


def format_size(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / (1 << 20):.4g} MiB"


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG slice. What is not known is None, and is not checked."""

    id: GpuId
    uuid: str | None = None
    memory_total: int | None = None
    memory_free: int | None = None
    island: int = 0  # a node's GPUs with the same number reach each other by NVLink
    product: str | None = None

    @property
    def is_mig(self) -> bool:
        return str(self.uuid or self.id).startswith("MIG-")

    def is_busy(self, utilization: float) -> bool:
        """Whether other processes have left less than the share that we would take."""
        if self.memory_total is None or self.memory_free is None:
            return False
        return self.memory_free < min(utilization * self.memory_total, self.memory_total - DRIVER_RESERVE)


@dataclass(frozen=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...] = ()
    cores: tuple[int, ...] = ()
    memory: int | None = None  # host memory that is available


@dataclass(frozen=True)
class Inventory:
    nodes: tuple[Node, ...]

    @property
    def gpu_count(self) -> int:
        return sum(len(node.gpus) for node in self.nodes)

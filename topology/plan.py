"""Who runs where: the only source of placement."""

from dataclasses import dataclass
from typing import Any, Literal

from topology.inventory import Gpu, GpuId
from topology.wishes import Section

Role = Literal["prefill", "decode", "colocated"]


@dataclass(frozen=True)
class RankPlan:
    node: str
    gpu: Gpu | None
    cores: tuple[int, ...] = ()  # empty: not pinned
    memory_fraction: float = 1.0  # of the GPU's whole memory
    memory_bytes: int | None = None  # what it holds if its KV size is fixed; otherwise it fills its fraction


@dataclass(frozen=True)
class InstancePlan:
    name: str
    role: Role
    node: str  # of its first rank
    gpus: tuple[GpuId, ...]  # one for each rank; none on the CPU
    tp: int
    dp: int
    pp: int
    ranks: tuple[RankPlan, ...]  # rank = dp_rank * tp + tp_rank
    section: Section = "decode"  # whose options it runs with, whatever its role

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rank.node for rank in self.ranks))

    @property
    def repeats_a_gpu(self) -> bool:
        return len({(rank.node, rank.gpu.id) for rank in self.ranks if rank.gpu}) < len(self.gpus)

    def summary(self) -> dict[str, Any]:
        """As `disagg plan --json` shows it."""
        where = {"node": self.node, "nodes": list(self.nodes), "gpus": list(self.gpus)}
        return {"name": self.name, "role": self.role, **where, "tp": self.tp, "dp": self.dp, "pp": self.pp}


@dataclass(frozen=True)
class DeploymentPlan:
    instances: tuple[InstancePlan, ...]
    notes: tuple[str, ...] = ()

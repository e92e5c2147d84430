"""What a router reports about a deployment. The supervisor reads these types, and `to_json` makes /status from them."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from topology.plan import Role

Pause = Literal["paused", "sleeping"]


class InstanceState(StrEnum):
    """The state of an instance, or of a router process."""

    STARTING = auto()
    READY = auto()  # the only state in which it gets new requests
    DRAINING = auto()  # it finishes the requests that it has
    RESTARTING = auto()  # STARTING is reported as this once it has served before
    FAILED = auto()  # it will not be restarted

    # Only the supervisor tells these apart. It reports them like STARTING.
    PENDING = auto()  # it has never been started
    STOPPING = auto()  # its processes are being killed, usually after a failure
    STOPPED = auto()  # it has no processes
    TERMINATING = auto()  # it is being removed, and may still hold its GPUs


@dataclass(frozen=True)
class InstanceStats:
    """What an instance's engines report, summed over its data-parallel ranks."""

    block_size: int | None = None
    kv_cache_dtype: str | None = None
    total_blocks: int = 0
    free_blocks: int = 0
    running: int = 0
    waiting: int = 0
    staging_in_use: int = 0
    expert_imbalance: float | None = None  # these two are as in ExpertImbalance; None until it is measured
    expert_rank_imbalance: float | None = None
    counters: dict[str, int | None] = field(default_factory=dict)  # named as in EngineCounters; None if unknown

    @property
    def kv_usage(self) -> float:
        return 1 - self.free_blocks / self.total_blocks if self.total_blocks else 0.0


@dataclass(frozen=True)
class InstanceStatus:
    name: str
    role: Role
    state: InstanceState  # a ready instance is STARTING here until the router can use it
    version: int
    system_fingerprint: str | None = None
    pids: tuple[int, ...] = ()
    restarts: int = 0
    active_requests: int = 0
    queued_tokens: int = 0
    plan: dict[str, Any] = field(default_factory=dict)
    stats: InstanceStats = field(default_factory=InstanceStats)

    def to_json(self) -> dict[str, Any]:
        own = vars(self) | vars(self.stats) | {"pids": list(self.pids)}
        flat = {name: value for name, value in own.items() if name not in ("plan", "stats", "counters")}
        return self.plan | flat | self.stats.counters


@dataclass(frozen=True)
class LinkReport:
    """A KV link. Each end is named INSTANCE, or INSTANCE/DP_RANK."""

    source: str
    target: str
    bytes_per_second: float | None = None  # None until the link has been timed
    path: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class RouterStatus:
    """The defaults describe a deployment on which no router has reported yet."""

    model: str = ""
    ready: bool = False
    pause: Pause | None = None
    routers: int = 1
    active_requests: int = 0
    tenants: list[str] = field(default_factory=list)
    engine: dict[str, Any] = field(default_factory=dict)  # /status's `engine`, `dtype` and `local_prefill_tokens`
    instances: list[InstanceStatus] = field(default_factory=list)
    links: list[LinkReport] = field(default_factory=list)
    requests_by_version: dict[int, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            **self.engine,
            "instances": [instance.to_json() for instance in self.instances],
            "links": [asdict(link) for link in self.links],
            "requests_by_version": {str(version): count for version, count in sorted(self.requests_by_version.items())},
        }

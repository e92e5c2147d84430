"""An instance as its supervisor describes it to the router."""

from dataclasses import dataclass, field
from typing import Any, Literal

from disagg.wire import Address
from topology.plan import Role

State = Literal["starting", "ready", "draining", "restarting", "failed"]


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    state: State  # only a ready instance gets new requests; a draining one finishes those that it has
    life: str = ""  # new whenever its processes are
    addresses: tuple[Address, ...] = ()  # of each data-parallel rank's leader, or of vLLM's server
    pids: tuple[int, ...] = ()
    restarts: int = 0
    plan: dict[str, Any] = field(default_factory=dict)  # shown in /status as it is

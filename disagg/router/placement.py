"""The placement policy, which picks the engines that run a request. It is a pure function of the engines' load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from topology.plan import Role

ViewT = TypeVar("ViewT")
ViewT_contra = TypeVar("ViewT_contra", contravariant=True)


class LinkState(Enum):
    """Whether KV can be transferred from a prefill engine to a decode engine."""

    UP = auto()  # also if it is not open yet, as the first request will open it
    SUSPECT = auto()  # its last hand-off failed, or it is slow to open, so it is used only if no link is UP
    DOWN = auto()


class RoutingMode(Enum):
    """Which instances a request needs, when prefill and decode are separate."""

    HANDOFF = auto()  # a prefill and a decode instance
    PREFILL_ONLY = auto()
    DECODE_ONLY = auto()
    ANY_INSTANCE = auto()


@dataclass(frozen=True)
class RouteOverride:
    """Where the client's X-Disagg-Route header sends a request. Each target is `INSTANCE` or `INSTANCE/RANK`."""

    prefill: str | None = None
    decode: str | None = None
    alone: str | None = None  # runs both prefill and decode
    force_handoff: bool = False

    @property
    def targets(self) -> list[str]:
        return [target for target in (self.prefill, self.decode, self.alone) if target]


@dataclass(frozen=True)
class Placement(Generic[ViewT]):
    prefill: ViewT  # computes the prompt
    decode: ViewT  # generates the answer; the same engine, unless there is a hand-off

    @property
    def is_handoff(self) -> bool:
        return self.prefill is not self.decode

    @property
    def endpoints(self) -> tuple[ViewT, ...]:
        return (self.prefill, self.decode) if self.is_handoff else (self.prefill,)


class Demand(Protocol[ViewT_contra]):
    """A request as the policy sees it. Each back end has its own measure of cost."""

    route: RouteOverride

    def routing_mode(self) -> RoutingMode: ...

    def prefill_cost(self, engine: ViewT_contra) -> int:
        """Of the prefill engines, the one with the lowest cost is chosen."""

    def decode_cost(self, engine: ViewT_contra) -> int:
        """Of the engines that could generate the answer, the one with the lowest cost is chosen."""

    def prefers_local_prefill(self, decode: ViewT_contra) -> bool:
        """Whether this decode engine should compute the prompt itself, without a hand-off."""


class Fleet(Protocol[ViewT]):
    """The engines that one request may use."""

    @property
    def is_colocated(self) -> bool: ...

    def candidates(self, role: Role | None, target: str | None) -> Sequence[ViewT]:
        """The engines with this role and name. None matches any."""

    def link_state(self, prefill: ViewT, decode: ViewT) -> LinkState: ...

    def num_failures(self, engine: ViewT) -> int:
        """How many of the request's KV transfers have failed on this engine."""

    def last_chosen(self, engine: ViewT) -> int: ...


def place(request: Demand[ViewT], fleet: Fleet[ViewT]) -> Placement[ViewT] | None:
    """The best engines for the request, or None if none can take it now."""

    def ranked(role: Role | None, target: str | None, cost: Callable[[ViewT], int]) -> Sequence[ViewT]:
        engines = fleet.candidates(role, target)
        if len(engines) == 1:  # skip the costs, so that hashing the prompt does not add to TTFT
            return engines
        # Prefer engines where this request's transfers have not failed, then the lowest cost, then round robin.
        return sorted(engines, key=lambda each: (fleet.num_failures(each), cost(each), fleet.last_chosen(each)))

    route, mode = request.route, request.routing_mode()
    if route.alone or mode is RoutingMode.ANY_INSTANCE:
        return _on_first(ranked(None, route.alone, request.decode_cost))
    if fleet.is_colocated:
        return _on_first(ranked("colocated", None, request.decode_cost))
    if mode is RoutingMode.PREFILL_ONLY:
        return _on_first(ranked("prefill", route.prefill, request.prefill_cost))

    decodes = ranked("decode", route.decode, request.decode_cost)
    if mode is RoutingMode.DECODE_ONLY:
        return _on_first(decodes)
    if decodes and not route.force_handoff and request.prefers_local_prefill(decodes[0]):
        return _on_first(decodes)

    prefills = ranked("prefill", route.prefill, request.prefill_cost)
    for state in (LinkState.UP, LinkState.SUSPECT):
        for decode in decodes:
            for prefill in prefills:
                if fleet.link_state(prefill, decode) is state:
                    return Placement(prefill, decode)
    return None


def _on_first(engines: Sequence[ViewT]) -> Placement[ViewT] | None:
    """Places both prefill and decode on the first engine."""
    return Placement(prefill=engines[0], decode=engines[0]) if engines else None

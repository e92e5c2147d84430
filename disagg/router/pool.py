"""The instance pool, which keeps the router connected to the instances that the supervisor lists.

During a rolling update, instances may run different versions of the model. A request is bound to one version before it
is tokenized, and runs only on instances of that version.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import countOf
from pathlib import Path
from typing import Any, Generic, TypeVar

from disagg.router.admission import Ticket
from disagg.router.errors import ApiError
from disagg.router.placement import LinkState
from disagg.router.quarantine import Quarantine
from disagg.router.status import InstanceState, InstanceStats, InstanceStatus, LinkReport, Pause, RouterStatus
from disagg.settings import Address, RouterSettings
from topology.plan import Role

FIRST_VERSION = 1
RETIRED = "The model was updated before this answer was complete (see --version-timeout). Send the request again."


@dataclass(frozen=True)
class InstanceInfo:
    """An instance as its supervisor describes it to the router."""

    name: str
    role: Role
    state: InstanceState  # only a ready instance gets new requests; a draining one finishes those that it has
    incarnation: str = ""  # identifies its engines: a restart or a new KV cache changes it, but a new name does not
    addresses: tuple[Address, ...] = ()  # one for each data-parallel rank
    pids: tuple[int, ...] = ()
    restarts: int = 0
    plan: dict[str, Any] = field(default_factory=dict)  # shown in /status as it is
    version: int = FIRST_VERSION  # of the model
    fingerprint: str | None = None  # of the weights that it has loaded; the same for all instances of a version
    admits: bool = True  # whether new requests may be bound to its version
    is_retired: bool = False  # its version is out of time, so that version's remaining requests fail
    stands_alone: bool = False  # an update in place has left its version with one role, so it does both jobs
    pause: Pause | None = None  # it gets no requests, and they wait for it
    num_aborts: int = 0  # how often a pause has ended all requests


@dataclass(frozen=True)
class VersionInfo:
    """A version of the model as the supervisor describes it. vLLM has no `vocab_size`, as it tokenizes by itself."""

    settings: RouterSettings
    tokenizer_folder: Path | None = None
    vocab_size: int | None = None


@dataclass
class PoolLoad:
    """The requests that one router, or all routers together, have on the instances."""

    requests_by_version: dict[int, int] = field(default_factory=dict)
    active_requests: dict[str, int] = field(default_factory=dict)  # by incarnation
    queued_tokens: dict[str, int] = field(default_factory=dict)  # likewise

    def add(self, other: "PoolLoad") -> None:
        for name, counts in vars(self).items():
            for key, count in getattr(other, name).items():
                counts[key] = counts.get(key, 0) + count


@dataclass
class EngineTotals:
    """The engines' counters, summed by instance name so that they survive an instance's restarts.

    An engine reports the same counters to every router, so the deployment's total is the maximum over routers.
    """

    by_name: dict[str, dict[str, int]] = field(default_factory=dict)
    counted: dict[str, dict[str, int]] = field(default_factory=dict)  # the last values seen, by endpoint key

    def of(self, name: str) -> Counter[str]:
        return Counter(self.by_name.get(name))

    def add(self, name: str, increase: Mapping[str, int]) -> None:
        totals = self.by_name.setdefault(name, {})
        for counter, count in increase.items():
            totals[counter] = totals.get(counter, 0) + count

    def count(self, endpoint: "Endpoint", counters: dict[str, int]) -> dict[str, int]:
        """Records an engine's cumulative counters. Returns their increase since the last call."""
        earlier = self.counted.get(endpoint.key, {})
        increase = {name: max(count - earlier.get(name, 0), 0) for name, count in counters.items()}
        self.counted[endpoint.key] = counters
        self.add(endpoint.instance.name, increase)
        return increase

    def catch_up(self, other: "EngineTotals") -> None:
        """Raises each counter to another router's value, if that is higher."""
        for name, totals in other.by_name.items():
            self.by_name[name] = dict(self.of(name) | Counter(totals))
        for key, counted in other.counted.items():
            self.counted[key] = dict(Counter(self.counted.get(key, {})) | Counter(counted))


class Endpoint:
    """A connection that requests can be sent to: one data-parallel rank of an instance, or all of its ranks."""

    def __init__(self, instance: InstanceInfo, dp_rank: int | None) -> None:
        self.instance = instance  # the pool keeps this up to date
        self.dp_rank = dp_rank  # None if the endpoint covers all ranks
        self.key = f"{instance.incarnation}/{dp_rank}"
        self.healthy = False
        self.last_chosen = 0  # when it last got a request, in nanoseconds

    @property
    def name(self) -> str:
        if self.dp_rank is None or len(self.instance.addresses) == 1:
            return self.instance.name
        return f"{self.instance.name}/{self.dp_rank}"

    @property
    def may_serve(self) -> bool:
        return self.healthy and not self.instance.pause

    def matches(self, target: str) -> bool:
        """Whether it can take a request for `INSTANCE` or `INSTANCE/RANK`."""
        name, _, rank = target.partition("/")
        if name != self.instance.name:
            return False
        return not rank or self.dp_rank is None or rank == str(self.dp_rank)


EndpointT = TypeVar("EndpointT", bound=Endpoint)


class InstancePool(ABC, Generic[EndpointT]):
    """Runs one task for each live instance. A back end supplies that task, which adds and removes the endpoints."""

    def __init__(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.instances: list[InstanceInfo] = []  # a pending replacement may have the same name as an earlier entry
        self.endpoints: dict[str, EndpointT] = {}  # by key
        self.engine_totals = EngineTotals()
        self.quarantine = Quarantine(self._wake_requests)
        self.bound: dict[Ticket, int] = {}  # the version of each unfinished request
        self.num_aborts = 0
        self._live: dict[str, InstanceInfo] = {}  # the ready and draining instances, by incarnation
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by incarnation
        self._changed = asyncio.Event()

    @abstractmethod
    async def keep_connected(self, instance: InstanceInfo) -> None:
        """Maintains the instance's endpoints, until the task is cancelled."""

    @abstractmethod
    def link_state(self, prefill: EndpointT, decode: EndpointT) -> LinkState: ...

    @abstractmethod
    def link_failure(self, prefill: EndpointT, decode: EndpointT) -> str | None:
        """The link's error if it has been down so long that requests should fail, and otherwise None."""

    @abstractmethod
    def is_usable(self, instance: InstanceInfo) -> bool:
        """Whether the router has finished connecting to an instance that its supervisor calls ready."""

    @abstractmethod
    def load_on(self, endpoint: EndpointT) -> tuple[int, int]:
        """This router's requests on the endpoint, and their prompt tokens that are yet to be computed."""

    @abstractmethod
    def instance_stats(self, instance: InstanceInfo, totals: Counter[str]) -> InstanceStats:
        """The gauges and counters that the instance reports, for /status."""

    @abstractmethod
    def engine_status(self) -> dict[str, Any]:
        """`engine`, `dtype` and `local_prefill_tokens`, for /status."""

    @abstractmethod
    def link_status(self) -> list[LinkReport]:
        """`links`, for /status."""

    def update(self, instances: list[InstanceInfo]) -> None:
        """Connects to new instances and disconnects from those that are gone."""
        self.instances = instances
        self._live = {
            each.incarnation: each for each in instances if each.state in (InstanceState.READY, InstanceState.DRAINING)
        }

        for incarnation in sorted(self._tasks.keys() - self._live.keys()):  # so that a simulation replays
            self._tasks.pop(incarnation).cancel()
        for incarnation, instance in self._live.items():
            if incarnation not in self._tasks:
                self._tasks[incarnation] = asyncio.create_task(self.keep_connected(instance))

        for endpoint in list(self.endpoints.values()):
            if endpoint.instance.incarnation in self._live:
                endpoint.instance = self.latest_info(endpoint.instance)
            else:
                del self.endpoints[endpoint.key]
        counted = self.engine_totals.counted
        self.engine_totals.counted = {key: counted[key] for key in counted if key.rpartition("/")[0] in self._live}
        self.quarantine.keep_only(self._live)
        self.num_aborts = max([self.num_aborts, *(each.num_aborts for each in instances)])
        if retired := {each.version for each in instances if each.is_retired}:
            for ticket in [ticket for ticket, version in self.bound.items() if version in retired]:
                ticket.interrupt(ApiError(503, RETIRED, code="version_retired"))
        self.notify_changed()

    def latest_info(self, instance: InstanceInfo) -> InstanceInfo:
        """A live instance's name, role and state can change while its task runs."""
        return self._live.get(instance.incarnation, instance)

    def add(self, endpoint: EndpointT) -> None:
        # A cancelled task can run on for a moment, so its instance may already be gone.
        if endpoint.instance.incarnation in self._live:
            endpoint.instance = self.latest_info(endpoint.instance)
            self.endpoints[endpoint.key] = endpoint
            self.notify_changed()

    def remove(self, endpoint: EndpointT) -> None:
        if self.endpoints.get(endpoint.key) is endpoint:
            del self.endpoints[endpoint.key]
            self.notify_changed()

    def notify_changed(self) -> None:
        """Call it when an endpoint or a link has changed."""
        self._wake_requests()

    def _wake_requests(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    def choose_version(self, fallback: int) -> int | None:
        """The version for a new request, or None if none admits requests. `fallback` is for an empty pool."""
        versions = {each.version for each in self.instances if each.admits} if self.instances else {fallback}
        return versions.pop() if len(versions) == 1 else min(versions, key=self._version_cost, default=None)

    def _version_cost(self, version: int) -> tuple[bool, float]:
        """Balances requests across versions in proportion to how many engines each has."""
        num_endpoints = max(1, len(self.available(None, version)))
        return not self._can_serve(version), (countOf(self.bound.values(), version) + 1) / num_endpoints

    def instances_of(self, version: int | None) -> list[InstanceInfo]:
        return [instance for instance in self.instances if instance.version == version]

    @property
    def colocated(self) -> bool:
        return any(instance.role == "colocated" for instance in self.instances)

    @property
    def pause(self) -> Pause | None:
        return next((instance.pause for instance in self.instances if instance.pause), None)

    def stands_alone(self, version: int | None) -> bool:
        return any(instance.stands_alone and instance.version == version for instance in self.instances)

    @property
    def ready(self) -> bool:
        """Whether a request could be served now, or once a pause ends. Trainers wait for this before they resume."""
        if self.pause:
            return bool(self._live)
        return any(map(self._can_serve, {instance.version for instance in self.instances if instance.admits}))

    def _can_serve(self, version: int) -> bool:
        if self.available(None if self.stands_alone(version) else "colocated", version):
            return True
        prefills = self.available("prefill", version)
        decodes = self.available("decode", version)
        return any(self.has_working_link(prefill, decode) for prefill in prefills for decode in decodes)

    def has_working_link(self, prefill: EndpointT, decode: EndpointT) -> bool:
        return self.link_state(prefill, decode) is not LinkState.DOWN

    def available(self, role: Role | None, version: int | None) -> list[EndpointT]:
        """The endpoints that accept new requests. A role of None matches any."""
        return [
            endpoint
            for endpoint in self.endpoints.values()
            if endpoint.may_serve and endpoint.instance.state == InstanceState.READY
            if role in (None, endpoint.instance.role) and endpoint.instance.version == version
        ]

    def endpoints_of(self, instance: InstanceInfo) -> list[EndpointT]:
        return [endpoint for endpoint in self.endpoints.values() if endpoint.instance is instance]

    def load(self) -> PoolLoad:
        requests: Counter[str] = Counter()
        tokens: Counter[str] = Counter()
        for endpoint in self.endpoints.values():
            num_requests, num_tokens = self.load_on(endpoint)
            requests[endpoint.instance.incarnation] += num_requests
            tokens[endpoint.instance.incarnation] += num_tokens
        return PoolLoad(Counter(self.bound.values()), requests, tokens)

    def status(self, load: PoolLoad, totals: EngineTotals) -> RouterStatus:
        by_name: dict[str, InstanceInfo] = {}
        for instance in self.instances:
            by_name.setdefault(instance.name, instance)
        return RouterStatus(
            pause=self.pause,
            engine=self.engine_status(),
            instances=[self._instance_status(instance, load, totals) for instance in by_name.values()],
            links=self.link_status(),
            requests_by_version=load.requests_by_version,
        )

    def _instance_status(self, instance: InstanceInfo, load: PoolLoad, totals: EngineTotals) -> InstanceStatus:
        is_connecting = instance.state == InstanceState.READY and not self.is_usable(instance)
        return InstanceStatus(
            name=instance.name,
            role=instance.role,
            state=InstanceState.STARTING if is_connecting else instance.state,
            version=instance.version,
            system_fingerprint=instance.fingerprint,
            pids=instance.pids,
            restarts=instance.restarts,
            active_requests=load.active_requests.get(instance.incarnation, 0),
            queued_tokens=load.queued_tokens.get(instance.incarnation, 0),
            plan=instance.plan,
            stats=self.instance_stats(instance, totals.of(instance.name)),
        )

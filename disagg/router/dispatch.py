"""The dispatcher. It waits until a request can be placed, runs it on either kind of engine, and retries failures."""

import asyncio
import logging
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sized
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from disagg.router.context import RequestContext
from disagg.router.errors import ApiError
from disagg.router.event_loop import yield_if_busy
from disagg.router.metrics import RouterMetrics
from disagg.router.placement import Demand, LinkState, Placement, RouteOverride, RoutingMode, place
from disagg.router.pool import FIRST_VERSION, EndpointT, InstanceInfo, InstancePool
from disagg.router.quarantine import Crash, Suspect, WatchedAttempt
from disagg.router.status import InstanceState
from disagg.router.tenants import Tenant
from disagg.router.timeline import Attempt, Timeline, WeightSpan
from topology.plan import Role

log = logging.getLogger(__name__)
OutputT = TypeVar("OutputT", bound=Sized)  # a batch of tokens or chunks that arrived together

ROUTE_HEADER = "X-Disagg-Route"
MAX_ATTEMPTS = 6  # consecutive attempts that make no progress
SILENT_SECONDS_TO_PROVE = 1.0  # without streaming, running this long counts as progress (see quarantine.py)
MAX_WAIT_SECONDS = 600.0  # long enough for an instance to restart
CRASHES_ENGINE = "This request crashes the engine, even when it runs alone, so it is refused. Tell the operator."


def parse_route_header(headers: Mapping[str, str], instances: list[InstanceInfo], tenant: Tenant) -> RouteOverride:
    header = headers.get(ROUTE_HEADER)
    if header is None:
        return RouteOverride()
    tenant.require_operator(f"send {ROUTE_HEADER}")
    if header == "handoff":
        return RouteOverride(force_handoff=True)

    roles = {}
    for instance in instances:
        roles[instance.name] = instance.role
        for rank in range(len(instance.addresses)):
            roles[f"{instance.name}/{rank}"] = instance.role

    header, has_source, source = (part.strip() for part in header.partition("<"))
    targets = [target.strip() for target in header.split(",")]
    if not has_source or source in roles:
        if len(targets) == 1 and targets[0] in roles:
            return RouteOverride(alone=targets[0], source=source or None)
        if [roles.get(target) for target in targets] == ["prefill", "decode"]:
            return RouteOverride(targets[0], targets[1], force_handoff=True, source=source or None)
    names = ", ".join(instance.name for instance in instances)
    raise ApiError(
        400,
        f"{ROUTE_HEADER} takes `handoff`, one instance, or PREFILL,DECODE. The last two may end with <SOURCE. "
        f"The instances are {names}.",
    )


async def bind_version(pool: InstancePool[Any], context: RequestContext, fallback: int = FIRST_VERSION) -> int:
    """Returns the request's model version, which the first call chooses.

    A rolling update does not stop that version's instances until the request has finished. If the old version has
    stopped admitting requests and the new one has not started yet, this waits.
    """
    while context.version is None:
        version = context.version = pool.choose_version(fallback)
        if version is None:
            await pool.wait_for_change()
        else:
            pool.bound[context.ticket] = version
            context.ticket.on_finish.callback(pool.bound.pop, context.ticket, None)
            fingerprints = (instance.fingerprint for instance in pool.instances_of(version))
            context.summary.fingerprint = next(filter(None, fingerprints), None)
    return context.version


class AttemptFailed(Exception):
    """A failure that another attempt may avoid."""

    def __init__(self, reason: str, crashed: InstanceInfo | None = None) -> None:
        super().__init__(reason)
        self.crashed = crashed  # the instance that died; None means that the KV transfer failed


class AttemptPreempted(Exception):
    """An engine dropped the attempt to make room for others. The request is placed again, and no failure is counted."""


class RequestAborted(ApiError):
    """A trainer has paused the deployment, and ended all requests. An API that can, finishes the answer instead."""

    def __init__(self) -> None:
        super().__init__(503, "The request was aborted by a pause. Send it again.", code="aborted")


class RoutedRequest(Demand[EndpointT], Generic[EndpointT, OutputT]):
    """What the dispatcher places and retries as one unit, usually one choice. Each back end has a subclass."""

    resumable: bool  # whether a new attempt can continue after the output of a failed one
    is_silent = False  # True if the engine sends no output until the answer is complete

    def __init__(self, context: RequestContext, route: RouteOverride) -> None:
        self.context = context
        self.request_id = context.request_id
        self.route = route
        self.times = Timeline(arrived=time.monotonic())
        self.suspect: Suspect | None = None  # set while the request is suspected of causing a crash
        # The back end records failed KV transfers here, so that the next placement can avoid those endpoints.
        self.failed_transfers: Counter[str] = Counter()  # by endpoint key
        self.num_aborts: int | None = None  # the pool's count when this was first free to run

    @property
    def num_generated(self) -> int:
        """The tokens that the next attempt would continue after."""
        return 0

    async def wait_for_capacity(self) -> None:
        """A back end may hold a request here before it is placed, unless its answer has begun."""

    @abstractmethod
    def attempt(self, placement: Placement[EndpointT]) -> AsyncGenerator[OutputT, None]:
        """Runs the request once, and may raise AttemptFailed. Closing the generator aborts the work."""

    @abstractmethod
    def digest(self) -> bytes:
        """Identifies the request's content, tenant and version, so that it is recognized if it is sent again."""

    @abstractmethod
    def canary(self, placement: Placement[EndpointT]) -> AsyncGenerator[Any, None]:
        """Runs a short, harmless request instead of this one, to check that the instances work at all."""


class Dispatcher(Generic[EndpointT]):
    def __init__(self, pool: InstancePool[EndpointT], metrics: RouterMetrics) -> None:
        self._pool = pool
        self._metrics = metrics

    async def dispatch(self, request: RoutedRequest[EndpointT, OutputT]) -> AsyncGenerator[OutputT, None]:
        """Yields the request's outputs. After a failed attempt, it places the request again."""
        num_failures = 0
        has_output = False
        cause = None  # why the previous attempt ended
        silent_seconds = SILENT_SECONDS_TO_PROVE
        await bind_version(self._pool, request.context)
        request.suspect = self._pool.quarantine.find(request.digest)
        self._raise_if_aborted(request)
        while True:
            if not has_output:
                await request.wait_for_capacity()
            placement = await self._wait_for_placement(request)
            for endpoint in placement.endpoints:
                endpoint.last_chosen = time.monotonic_ns()
            instances = ">".join(endpoint.name for endpoint in placement.endpoints)
            if placement.source:
                instances += f"<{placement.source.name}"
            request.times.attempts.append(Attempt(time.monotonic(), instances, cause))
            incarnations = {endpoint.instance.incarnation for endpoint in placement.endpoints}
            with closing(WatchedAttempt(self._pool.quarantine, incarnations, request.suspect, has_output)) as watched:
                try:
                    if watched.is_isolated:
                        await self._isolate(request, placement, watched)
                    fingerprint = request.context.fingerprint_of(placement.decode.instance.fingerprint)
                    request.context.summary.fingerprint = fingerprint
                    span: WeightSpan | None = WeightSpan(request.num_generated, fingerprint)
                    watched.start(silent_seconds if request.is_silent else None)
                    async with aclosing(request.attempt(placement)) as outputs:
                        async for output in outputs:
                            watched.on_outputs(len(output))
                            if span:
                                request.times.on_weights(span)
                                span = None
                            if not has_output:
                                has_output = True
                                request.context.ticket.input.protect()  # an answer that has begun is never evicted
                            yield output
                except GeneratorExit:  # the caller has its last output
                    watched.prove()
                    raise
                except AttemptPreempted:
                    cause = "preempted"
                except AttemptFailed as failure:
                    num_failures = 1 if watched.is_proven and request.resumable else num_failures + 1
                    log.warning("request %s: an attempt failed: %s", request.request_id, failure)
                    if failure.crashed:
                        crash = Crash(failure.crashed.name, failure.crashed.incarnation)
                        request.suspect = watched.on_crash(crash, request.digest)
                        # The next attempt starts over, so it must outlast this one to count as progress.
                        silent_seconds = max(silent_seconds, 2 * watched.seconds_running)
                    self._check_may_retry(request, failure, num_failures, has_output)
                    cause = "crash" if failure.crashed else "transfer"
                    self._metrics.totals.count("retries", cause)
                else:
                    watched.prove()
                    return

    def _check_may_retry(
        self, request: RoutedRequest[EndpointT, Any], failure: AttemptFailed, num_failures: int, has_output: bool
    ) -> None:
        if request.suspect and request.suspect.is_culprit:
            crashed = ", ".join(crash.instance for crash in request.suspect.crashes)
            log.error("request %s is the cause of the crashes of %s, and is refused", request.request_id, crashed)
            self._refuse_if_culprit(request)
        if has_output and not request.resumable:
            raise ApiError(503, f"The answer is incomplete: {failure}. Send the request again.") from None
        if num_failures == MAX_ATTEMPTS:
            raise ApiError(503, f"The request failed {num_failures} times. The last time, {failure}.") from None

    def _refuse_if_culprit(self, request: RoutedRequest[EndpointT, Any]) -> None:
        """Looks the request up again, as an identical one may have been identified as the culprit in the meantime."""
        known = request.suspect and self._pool.quarantine.suspects.get(request.suspect.digest)
        if known and known.is_culprit:
            raise ApiError(400, CRASHES_ENGINE, code="request_crashes_engine") from None

    async def _isolate(
        self, request: RoutedRequest[EndpointT, Any], placement: Placement[EndpointT], watched: WatchedAttempt
    ) -> None:
        """Waits until this request would be the only possible cause of a crash of the placement's instances."""
        while watched.must_wait:
            await self._pool.wait_for_change()
        self._check_still_available(placement, request.context.version)
        if watched.needs_canary:
            async with aclosing(request.canary(placement)) as outputs:
                async for _ in outputs:
                    pass
            self._check_still_available(placement, request.context.version)

    def _check_still_available(self, placement: Placement[EndpointT], version: int | None) -> None:
        available = self._pool.available(None, version)
        if not all(endpoint in available for endpoint in placement.endpoints):
            raise AttemptPreempted

    async def _wait_for_placement(self, request: RoutedRequest[EndpointT, Any]) -> Placement[EndpointT]:
        await yield_if_busy()
        if placement := self._place(request):  # the common case, which needs no timeout
            return placement
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_WAIT_SECONDS):
                    return await self._place_when_possible(request)
            # Keep waiting while a replacement loads its weights. The supervisor stops one that makes no progress.
            if not self._pool.pause and not any(
                instance.state in (InstanceState.DRAINING, InstanceState.STARTING) for instance in self._pool.instances
            ):
                raise ApiError(503, f"No instance could serve the request for {MAX_WAIT_SECONDS:g} s.")

    async def _place_when_possible(self, request: RoutedRequest[EndpointT, Any]) -> Placement[EndpointT]:
        while True:
            await yield_if_busy()  # a thousand choices can get here at once
            placement = self._place(request)
            if placement:
                return placement
            if not self._can_be_served_later(request):
                raise ApiError(503, "No instance can serve the request, and none is starting.")
            self._check_links(request)
            await self._pool.wait_for_change()

    def _place(self, request: RoutedRequest[EndpointT, Any]) -> Placement[EndpointT] | None:
        """The best endpoints for the request, or None if none can take it now."""
        self._refuse_if_culprit(request)
        self._raise_if_aborted(request)
        return place(request, _UsableEndpoints(self._pool, request))

    def _raise_if_aborted(self, request: RoutedRequest[EndpointT, Any]) -> None:
        """A request that arrives during a pause only waits, even if that pause goes on to abort the running ones."""
        if request.num_aborts is None and not self._pool.pause:
            request.num_aborts = self._pool.num_aborts
        if request.num_aborts not in (None, self._pool.num_aborts):
            raise RequestAborted

    def _can_be_served_later(self, request: RoutedRequest[EndpointT, Any]) -> bool:
        """Whether every instance that the request needs is up or starting. A draining one counts, as it may restart."""
        route = request.route
        expected = [
            each for each in self._pool.instances_of(request.context.version) if each.state != InstanceState.FAILED
        ]
        names = {instance.name for instance in expected}
        if any(target.partition("/")[0] not in names for target in route.targets):
            return False
        if route.alone or any(instance.stands_alone for instance in expected):
            return True
        roles = {instance.role for instance in expected}
        return "colocated" in roles or roles == {"prefill", "decode"}

    def _check_links(self, request: RoutedRequest[EndpointT, Any]) -> None:
        """Refuses a hand-off if every link that it could use has failed, and no other instance is starting."""
        route = request.route
        if route.alone or request.routing_mode() is not RoutingMode.HANDOFF:
            return
        instances = self._pool.instances_of(request.context.version)
        prefills = self._all_endpoints(instances, "prefill", route.prefill)
        decodes = self._all_endpoints(instances, "decode", route.decode)
        failures = [self._pool.link_failure(prefill, decode) for prefill in prefills for decode in decodes]
        if failures and all(failures):
            raise ApiError(
                503, f"No link works. {prefills[0].name} cannot send KV to {decodes[0].name}: {failures[0]}."
            )

    def _all_endpoints(self, instances: list[InstanceInfo], role: Role, target: str | None) -> list[EndpointT]:
        """All endpoints that could take a request. The list is empty if any instance has yet to connect."""
        endpoints = []
        for instance in instances:
            is_wanted = instance.role == role and (not target or instance.name == target.partition("/")[0])
            if is_wanted and instance.state not in (InstanceState.FAILED, InstanceState.DRAINING):
                connected = self._pool.endpoints_of(instance)
                if not connected:
                    return []
                endpoints += [endpoint for endpoint in connected if not target or endpoint.matches(target)]
        return endpoints


@dataclass
class _UsableEndpoints(Generic[EndpointT]):
    """The placement policy's `Fleet`, for one request."""

    pool: InstancePool[EndpointT]
    request: RoutedRequest[EndpointT, Any]

    @property
    def is_colocated(self) -> bool:
        return self.pool.colocated or self._stands_alone

    @property
    def _stands_alone(self) -> bool:
        return not self.request.route.targets and self.pool.stands_alone(self.request.context.version)

    def candidates(self, role: Role | None, target: str | None) -> list[EndpointT]:
        request = self.request
        if role == "colocated" and self._stands_alone:
            role = None
        endpoints = self.pool.available(role, request.context.version)
        if target:
            endpoints = [endpoint for endpoint in endpoints if endpoint.matches(target)]

        if reserved := self.pool.quarantine.reserved:
            endpoints = [endpoint for endpoint in endpoints if endpoint.instance.incarnation not in reserved]

        # Retry a suspect on the instances that it has already crashed, if any are left, to spare the others.
        if request.suspect and request.suspect.needs_isolation:
            crashed = {crash.instance for crash in request.suspect.crashes}
            harmed = {
                instance.name
                for instance in self.pool.instances_of(request.context.version)
                if instance.name in crashed and role in (None, instance.role) and instance.state != InstanceState.FAILED
            }
            if harmed and not target:
                endpoints = [endpoint for endpoint in endpoints if endpoint.instance.name in harmed]
        return endpoints

    def link_state(self, prefill: EndpointT, decode: EndpointT) -> LinkState:
        return self.pool.link_state(prefill, decode)

    def num_failures(self, engine: EndpointT) -> int:
        return self.request.failed_transfers[engine.key]

    def last_chosen(self, engine: EndpointT) -> int:
        return engine.last_chosen

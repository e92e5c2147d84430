"""The life cycle of a supervised service: a router (routers.py) or an instance (instances.py).

A service starts its actors when told to, watches them, and kills them all when one fails. It never restarts itself:
the reconciler decides that.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NoReturn

from disagg.router.status import InstanceState
from disagg.tasks import run_all
from launcher.errors import Failed, as_failure
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext
from launcher.supervisor.reconciler import ServiceStatus
from topology.errors import Refused

STABLE_SECONDS = 60  # after serving for this long, a service's earlier failures no longer count
log = logging.getLogger(__name__)


class PermanentFailure(Failed):
    """A restart would fail in the same way, so the service is marked FAILED at once."""


class PlannedStop(Failed):
    """The service itself is healthy, so this does not count towards --max-restarts."""


class SupervisedService(ABC):
    def __init__(self, context: DeploymentContext, name: str, on_change: Callable[[], None]) -> None:
        """`on_change` wakes the reconciler."""
        self.context = context
        self.actors = ActorGroup(context, name)
        self.state = InstanceState.PENDING
        self.restarts = 0
        self.last_error: Refused | Failed | None = None
        self._on_change = on_change
        self._state_since = time.monotonic()
        self._serving_since = time.monotonic()
        self.excused: set[str] = set()  # incarnations whose crash is blamed on a request, and so is not counted
        self._failures: list[str] = []  # the incarnations that have failed in a row
        self._failed_starts = 0
        self._has_served = False
        self._task: asyncio.Task[None] | None = None
        self._stop_reasons: asyncio.Queue[Failed] = asyncio.Queue()

    @property
    def name(self) -> str:
        return self.actors.name

    @property
    def status(self) -> ServiceStatus:
        seconds_in_state = time.monotonic() - self._state_since
        failures = sum(incarnation not in self.excused for incarnation in self._failures)
        return ServiceStatus(self.state, seconds_in_state, failures, self._has_served, self._failed_starts)

    @property
    def reported_state(self) -> InstanceState:
        """The state that users and the routers see."""
        if self.state in (InstanceState.READY, InstanceState.DRAINING, InstanceState.FAILED):
            return self.state
        return InstanceState.RESTARTING if self._has_served else InstanceState.STARTING

    def set_state(self, state: InstanceState) -> None:
        if self.state is InstanceState.TERMINATING:  # a failure during removal changes nothing
            return
        self.state = state
        self._state_since = time.monotonic()
        if state in (InstanceState.READY, InstanceState.DRAINING):
            self.actors.announce(state)
        self._on_change()

    def start(self) -> None:
        """Starts new actors, in the background."""
        if self.state is not InstanceState.PENDING:
            self.actors = ActorGroup(self.context, self.actors.name)
            self.restarts += 1
            log.info("Restarting %s", self.name)
        self.set_state(InstanceState.STARTING)
        self._stop_reasons = asyncio.Queue()
        self._task = asyncio.create_task(self._run())

    def stop(self, reason: Failed) -> None:
        """Kills its actors, in the background, as if they had failed."""
        self._stop_reasons.put_nowait(reason)
        self.set_state(InstanceState.STOPPING)

    def give_up(self) -> None:
        if self._has_served:
            log.warning("Giving up on %s", self.name)
        self.set_state(InstanceState.FAILED)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.actors.stop()

    @abstractmethod
    async def _start_actors(self) -> None:
        """Spawns the actors and starts their loading. Their health checks then show when they are ready."""

    @abstractmethod
    async def _check_health(self) -> None:
        """Takes up to a second if all is well. Raises Failed if it is not."""

    async def _prepare_to_serve(self) -> None:  # noqa: B027
        """Runs once the actors are ready. Raises Failed if they must not serve."""

    def _on_stopped(self) -> None:  # noqa: B027
        """Runs after a failure, once its processes have ended."""

    async def _run(self) -> None:
        try:
            await run_all([self._serve(), self.actors.watch_processes(), self._await_stop(), self._keep_copying_logs()])
        except Exception as error:
            self.last_error = as_failure(error, log)

        if isinstance(self.last_error, PlannedStop):
            log.info("Stopping %s: %s", self.name, self.last_error)
        else:
            self._failures.append(self.actors.incarnation)
            if self.state is InstanceState.STARTING:
                self._failed_starts += 1
            if self._has_served:  # otherwise the launch or the change reports the error
                log.warning("%s failed: %s", self.name, self.last_error)
        self.set_state(InstanceState.STOPPING)
        await self.actors.stop()
        self._on_stopped()
        if isinstance(self.last_error, PermanentFailure):
            self.give_up()
        else:
            self.set_state(InstanceState.STOPPED)

    async def _serve(self) -> None:
        await self._start_actors()
        await self.actors.wait_until_ready(poll_seconds=0.1)
        await self.actors.copy_logs()  # so that `disagg logs` has all of its start-up output once it is ready
        await self._prepare_to_serve()
        if self.restarts:
            log.info("%s is back", self.name)
        self._has_served = True
        self._failed_starts = 0
        self._serving_since = time.monotonic()
        self.set_state(InstanceState.READY)
        while True:
            await self._check_health()
            if time.monotonic() - self._serving_since > STABLE_SECONDS:
                self._failures.clear()

    async def _await_stop(self) -> NoReturn:
        raise await self._stop_reasons.get()

    async def _keep_copying_logs(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.actors.copy_logs()

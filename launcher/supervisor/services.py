"""The life cycle of a service under supervision, and the router's service. The instances' is in instances.py.

A service starts its actors when told to, watches them, and kills them all when one fails. It never restarts itself:
the reconciler decides that.
"""

import asyncio
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from disagg.router.pool import FIRST_VERSION, InstanceInfo, InstanceState, VersionInfo
from disagg.settings import RouterSettings
from launcher.config.vllm_options import vllm_flag_values
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.ray.actors import GapTotals, RouterActor
from launcher.supervisor.actor_group import FROZEN_SECONDS, ActorGroup, DeploymentContext, run_all
from launcher.supervisor.links import links_of
from launcher.supervisor.reconciler import ServicePhase, ServiceStatus
from topology.errors import Refused
from topology.plan import RankPlan

STABLE_SECONDS = 60  # after serving for this long, a service's earlier failures no longer count
log = logging.getLogger(__name__)


class PermanentFailure(Failed):
    """Another start would end in the same way, so the service is given up at once."""


class PlannedStop(Failed):
    """The service itself is sound, so this does not count towards --max-restarts."""


class SupervisedService(ABC):
    def __init__(self, context: DeploymentContext, name: str, on_change: Callable[[], None]) -> None:
        """`on_change` wakes the reconciler."""
        self.context = context
        self.actors = ActorGroup(context, name)
        self.phase = ServicePhase.PENDING
        self.restarts = 0
        self.last_error: Refused | Failed | None = None
        self._on_change = on_change
        self._phase_began = time.monotonic()
        self._serving_since = time.monotonic()
        self.excused: set[str] = set()  # incarnations whose failure does not count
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
        seconds_in_phase = time.monotonic() - self._phase_began
        failures = sum(incarnation not in self.excused for incarnation in self._failures)
        return ServiceStatus(self.phase, seconds_in_phase, failures, self._has_served, self._failed_starts)

    @property
    def state(self) -> InstanceState:
        """The phase, as users and the router see it."""
        match self.phase:
            case ServicePhase.READY:
                return "ready"
            case ServicePhase.DRAINING:
                return "draining"
            case ServicePhase.FAILED:
                return "failed"
            case _:
                return "restarting" if self._has_served else "starting"

    def set_phase(self, phase: ServicePhase) -> None:
        if self.phase is ServicePhase.TERMINATING:  # a failure during removal changes nothing
            return
        self.phase = phase
        self._phase_began = time.monotonic()
        if phase in (ServicePhase.READY, ServicePhase.DRAINING):
            self.actors.announce(self.state)
        self._on_change()

    def start(self) -> None:
        """Starts new actors, in the background."""
        if self.phase is not ServicePhase.PENDING:
            self.actors = ActorGroup(self.context, self.name)
            self.restarts += 1
            log.info("Restarting %s", self.name)
        self.set_phase(ServicePhase.STARTING)
        self._stop_reasons = asyncio.Queue()
        self._task = asyncio.create_task(self._run())

    def stop(self, reason: Failed) -> None:
        """Kills its actors, in the background, as if they had failed."""
        self._stop_reasons.put_nowait(reason)
        self.set_phase(ServicePhase.STOPPING)

    def give_up(self) -> None:
        if self._has_served:
            log.warning("Giving %s up", self.name)
        self.set_phase(ServicePhase.FAILED)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self.actors.stop()

    @abstractmethod
    async def _start_actors(self) -> None:
        """Spawns the actors and sets them loading. Their health checks then say when they are ready."""

    @abstractmethod
    async def _check_health(self) -> None:
        """Takes up to a second if all is well. Raises Failed if it is not."""

    async def _prepare_to_serve(self) -> None:  # noqa: B027
        """Runs once the actors are ready. Raises Failed if they must not serve."""

    async def _run(self) -> None:
        try:
            await run_all([self._serve(), self.actors.watch_processes(), self._await_stop(), self._keep_copying_logs()])
        except (Refused, Failed) as error:
            self.last_error = error
        except Exception as error:
            log.exception("Supervising %s went wrong", self.name)
            self.last_error = Failed(f"{type(error).__name__}: {error}")

        if isinstance(self.last_error, PlannedStop):
            log.info("Stopping %s: %s", self.name, self.last_error)
        else:
            self._failures.append(self.actors.incarnation)
            if self.phase is ServicePhase.STARTING:
                self._failed_starts += 1
            if self._has_served:  # otherwise the launch or the scale reports the error
                log.warning("%s failed: %s", self.name, self.last_error)
        self.set_phase(ServicePhase.STOPPING)
        await self.actors.stop()
        if isinstance(self.last_error, PermanentFailure):
            self.give_up()
        else:
            self.set_phase(ServicePhase.STOPPED)

    async def _serve(self) -> None:
        await self._start_actors()
        await self.actors.wait_until_ready(poll_seconds=0.1)
        await self.actors.copy_logs()  # so that `disagg logs` has its whole start as soon as it is ready
        await self._prepare_to_serve()
        if self.restarts:
            log.info("%s is back", self.name)
        self._has_served = True
        self._failed_starts = 0
        self._serving_since = time.monotonic()
        self.set_phase(ServicePhase.READY)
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


class RouterService(SupervisedService):
    """Keeps the router's list of instances up to date, and fetches its status."""

    def __init__(
        self, context: DeploymentContext, get_infos: Callable[[], list[InstanceInfo]], on_change: Callable[[], None]
    ) -> None:
        super().__init__(context, "router", on_change)
        self.port = context.resolved.config.port  # once a router has bound one, every restart takes the same
        self.report: dict[str, Any] = {}  # the router's latest /status
        self.blamed_on_requests: set[str] = set()  # see RouterReport
        self.versions = {FIRST_VERSION: context.resolved}  # those that it has been told of
        self._tokenizer_folders: dict[int, Path | None] = {}  # by version
        self._get_infos = get_infos
        self._synced_infos: list[InstanceInfo] = []
        self._actor: Any = None

    @property
    def in_sync(self) -> bool:
        """Whether `report` comes from a router that knew the instances as they are now."""
        return self.phase is ServicePhase.READY and bool(self.report) and self._synced_infos == self._get_infos()

    def cannot_use(self, name: str) -> bool:
        """Whether the router lacks a connection or a working link to an instance that it knows to be ready."""
        if not self.in_sync:
            return False
        links = links_of({name}, self.report["links"])
        lists_every_link = self.context.resolved.engine == "native"  # of vLLM's, it lists only those that have failed
        if lists_every_link and links and all(link["error"] for link in links):
            return True
        return any(row["state"] == "starting" for row in self.report["instances"] if row["name"] == name)

    def has_drained(self, name: str) -> bool:
        if not self.in_sync:
            return False
        return not any(row["active_requests"] for row in self.report["instances"] if row["name"] == name)

    def has_requests_of(self, version: int) -> bool:
        return not self.in_sync or str(version) in self.report.get("requests_by_version", ())

    async def configure(self, versions: dict[int, ResolvedConfig]) -> None:
        """Has the router load these versions' tokenizers and options, and forget any others. It keeps serving."""
        infos = await self._describe(versions)
        while self.phase is not ServicePhase.READY:
            await asyncio.sleep(0.1)
        await self._load(self._actor.configure.remote(infos), infos, versions)
        self.versions = versions
        self._remember_folders(infos)

    async def gap_totals(self) -> GapTotals:
        if self.phase is not ServicePhase.READY:
            raise Failed("the router is not running")
        return GapTotals(*await self._ask(self._actor.gap_totals.remote()))

    async def drain(self) -> None:
        """Turns new requests away, and returns when the others have finished."""
        await self._ask(self._actor.drain.remote())
        if active := await self._active_requests():
            seconds = self.context.resolved.config.drain_timeout
            log.info("Waiting up to %g s for %d requests. Ctrl-C stops at once.", seconds, active)
        while await self._active_requests():
            await asyncio.sleep(0.1)

    async def end_requests(self) -> int:
        """Ends those that are left, each with an error. Returns how many there were."""
        return int(await self._ask(self._actor.end_requests.remote()))

    async def _active_requests(self) -> int:
        report = await self._ask(self._actor.sync.remote(self._get_infos()))
        return int(report.status["active_requests"])

    async def _ask(self, call: Awaitable[Any]) -> Any:
        """Clients decide how busy the router is, so being slow to answer is no failure while it is at work."""
        return await self.actors.get(call, FROZEN_SECONDS, patient=True)

    async def _start_actors(self) -> None:
        self.report = {}
        self._synced_infos = []
        spawn = self.actors.spawn(RouterActor, RankPlan(self._node, None), env={"CUDA_VISIBLE_DEVICES": ""})
        self._actor, infos = await run_all([spawn, self._describe(self.versions)])
        self.port = await self._load(self._actor.start.remote(infos, self.restarts), infos, self.versions)
        self._remember_folders(infos)
        if self.context.record.port != self.port:  # never at a restart, which must work even on a full disk
            self.context.record.port = self.port
            self.context.record.save()

    async def _check_health(self) -> None:
        await self.actors.check_health(patient=True)
        infos = self._get_infos()
        self.report, self.blamed_on_requests = await self._ask(self._actor.sync.remote(infos))
        self._synced_infos = infos
        self._on_change()
        # Sync again after 0.5 s; after 0.1 s while an instance is in transition; at once if the instances change.
        steady = all(row["state"] in ("ready", "failed") for row in self.report["instances"])
        for _ in range(10 if steady else 2):
            await asyncio.sleep(0.05)
            if not self.in_sync:
                return

    async def _describe(self, versions: dict[int, ResolvedConfig]) -> dict[int, VersionInfo]:
        infos = {}
        for version, resolved in versions.items():
            folder = self._tokenizer_folders.get(version)  # a restart loads the same copy
            if folder is None:
                source = _with_tokenizer_as_model(resolved)
                fetcher = ActorGroup(self.context.with_resolved(source), self.name)
                if source is resolved:
                    folder = await fetcher.copy_tokenizer(self._node, version)
                else:  # those files are no part of the version
                    folder = await fetcher.download_model(self._node, weights=False)
            vocab_size = resolved.spec.vocab_size if resolved.engine == "native" and resolved.spec else None
            infos[version] = VersionInfo(self._settings(resolved), folder, vocab_size)
        return infos

    async def _load(
        self, call: Awaitable[Any], infos: dict[int, VersionInfo], versions: dict[int, ResolvedConfig]
    ) -> Any:
        """Awaits a call that loads tokenizers. Its error names the user's model, and not our copy of the files."""
        try:
            return await self.actors.get(call)
        except Refused as error:
            message = str(error)
            for version, info in infos.items():
                if info.tokenizer_folder and version in versions:
                    message = message.replace(str(info.tokenizer_folder), versions[version].model_location)
            raise Refused(message) from None

    def _remember_folders(self, infos: dict[int, VersionInfo]) -> None:
        self._tokenizer_folders = {version: info.tokenizer_folder for version, info in infos.items()}

    @property
    def _node(self) -> str:
        return next(iter(self.context.nodes))

    def _settings(self, resolved: ResolvedConfig) -> RouterSettings:
        config = resolved.config
        return RouterSettings(
            served_model_name=resolved.served_model_name,
            max_model_len=resolved.max_model_len,
            secret=self.context.secret,
            host=config.host,
            port=self.port,
            api_keys=tuple(config.api_key),
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            trust_remote_code=config.trust_remote_code,
            hf_overrides=json.dumps(resolved.hf_overrides),
            chat_template=resolved.chat_template,
            local_prefill_tokens=config.local_prefill_tokens,
            local_prefill_backlog=config.local_prefill_backlog,
            max_queued_requests=config.max_queued_requests,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            otlp_traces_endpoint=config.otlp_traces_endpoint,
            vllm_dtype=None if config.dtype == "auto" else config.dtype,
        )


def _with_tokenizer_as_model(resolved: ResolvedConfig) -> ResolvedConfig:
    """vLLM may take its tokenizer from elsewhere, and the router must know that one's control tokens."""
    flags = vllm_flag_values(resolved.role_config(resolved.plan.instances[0]).vllm_args)
    if "--tokenizer" not in flags:
        return resolved
    source = {"model": flags["--tokenizer"], "revision": flags.get("--tokenizer-revision")}
    return replace(resolved, config=resolved.config.model_copy(update=source))

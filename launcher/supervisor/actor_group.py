"""The Ray actors behind one service. They start together, and when one fails, all are killed."""

import asyncio
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError

from disagg.checkpoint.digests import LoadedFiles
from disagg.checkpoint.hub import absolute_location
from disagg.tasks import run_all
from launcher.config.deployment import DeploymentConfig
from launcher.errors import Failed
from launcher.planning.tiers import pool_sizes
from launcher.processes import ProcessActivity, ProcessId
from launcher.ray.actors import HUNG_SECONDS, ActorConfig, ActorHealth, SupervisedActor
from launcher.ray.cluster import ClusterNode, GpuReservation
from launcher.supervisor.adapters import AdapterStore
from launcher.supervisor.reconciler import DesiredState, PauseState
from launcher.supervisor.record import LaunchRecord
from launcher.supervisor.rolling_update import base_name
from launcher.supervisor.tasks import ProgressDeadline
from topology.errors import Refused
from topology.inventory import format_size
from topology.plan import RankPlan

FROZEN_SECONDS = 10  # an actor has failed if it is stopped for this long, or is ready and takes longer to answer
BUSY_CPU_SECONDS = 0.1  # a process that uses this much CPU time in one second counts as busy
READ_AT_PROCESS_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_")  # prefixes of environment variables
LOG_ROTATE_BYTES = 64 << 20
RAY_LOG_MARKERS = (b":job_id:", b":actor_name:", b":task_name:", b":task_attempt")


@dataclass
class DeploymentContext:
    """What all of a deployment's services share."""

    desired: DesiredState  # only the Supervisor replaces it
    nodes: Mapping[str, ClusterNode]  # the launcher's node comes first
    reservation: GpuReservation
    record: LaunchRecord
    dashboard: str | None = None  # its URL
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    pause: PauseState = field(default_factory=PauseState)  # only the Supervisor replaces it
    unfinished_updates: set[str] = field(default_factory=set)  # a trainer's files that are not yet in force
    adapters: AdapterStore = field(init=False)

    def __post_init__(self) -> None:
        self.adapters = AdapterStore(self.desired.target)

    def free_unused_updates(self) -> None:
        targets = [self.desired.in_force, *(spec.target for spec in self.desired.instances.values())]
        names = self.unfinished_updates.union(each.name for target in targets for each in target.files.received)
        for node in self.nodes.values():
            node.agent.keep_received_files.remote(names)

    @property
    def config(self) -> DeploymentConfig:
        return self.desired.target.config

    @property
    def host_pools(self) -> defaultdict[str, Counter[str]]:
        """The bytes of each host cache that the desired instances need, by node and name."""
        return pool_sizes(spec.target.resolved.host_pool_shares(spec.plan) for spec in self.desired.instances.values())

    @property
    def user_env(self) -> dict[str, str]:
        """The user's environment variables that an actor needs and does not inherit."""
        if self.config.address is None:
            return {"HOME": str(Path.home())}  # the private Ray runs with another HOME
        return {"HF_TOKEN": os.environ["HF_TOKEN"]} if "HF_TOKEN" in os.environ else {}


class LogCopier:
    """Copies an actor's output from its node into the launch's folder, where it outlives the actor and Ray."""

    def __init__(self, node: ClusterNode, source: str, prefix: str) -> None:
        self._node = node
        self._source = source
        self._prefix = prefix.encode()
        self._offset = 0
        self._partial_line = b""
        self._lock = asyncio.Lock()

    async def copy_to(self, target: Path, *, final: bool) -> None:
        async with self._lock:
            with suppress(RayError, TimeoutError, OSError):  # a lost node or a full disk must not stop supervision
                while data := await self._read():
                    self._offset += len(data)
                    lines = (self._partial_line + data).replace(b"\r", b"\n").split(b"\n")
                    self._partial_line = lines.pop()
                    self._append(target, lines)
                if final:
                    self._append(target, [self._partial_line])

    async def _read(self) -> bytes:
        async with asyncio.timeout(5):
            return bytes(await self._node.agent.read.remote(self._source, self._offset))

    def _append(self, target: Path, lines: list[bytes]) -> None:
        if target.exists() and target.stat().st_size > LOG_ROTATE_BYTES:
            target.rename(target.with_suffix(".old"))
        with target.open("ab") as file:
            for line in lines:
                if line and not line.startswith(RAY_LOG_MARKERS):
                    file.write(self._prefix + line + b"\n")


@dataclass
class SpawnedActor:
    handle: Any
    node: ClusterNode
    title: str  # such as "rank 0"; empty for a group's only actor
    process: ProcessId | None = None  # None until Ray has started it
    log: LogCopier | None = None
    health: ActorHealth = field(default_factory=lambda: ActorHealth("starting"))
    busy: bool = False
    stopped_checks: int = 0  # consecutive checks that found it stopped by a signal
    cpu_seconds: float = 0.0

    async def check_process(self) -> None:
        activity = ProcessActivity(cpu_seconds=self.cpu_seconds)
        if self.process:
            with suppress(RayError, TimeoutError):  # the node itself may be gone
                async with asyncio.timeout(5):
                    activity = await self.node.agent.activity.remote(self.process, self.health.pids)
        self.busy = activity.runnable or activity.cpu_seconds - self.cpu_seconds >= BUSY_CPU_SECONDS
        self.stopped_checks = self.stopped_checks + 1 if activity.stopped else 0
        self.cpu_seconds = activity.cpu_seconds

    async def kill(self) -> None:
        if self.process:
            with suppress(RayError, TimeoutError):  # the node itself may be gone
                async with asyncio.timeout(60):
                    await self.node.agent.kill.remote(self.process, self.health.subreapers)
        ray.kill(self.handle)


class ActorGroup:
    """Each restart gets a new group. Methods that wait for an actor raise Failed, or the actor's own Refused."""

    def __init__(self, context: DeploymentContext, name: str) -> None:
        self.context = context
        self.name = name
        self.stage = "starting"
        self._actors: list[SpawnedActor] = []
        self.new_incarnation()

    def new_incarnation(self) -> None:
        """A new incarnation tells the routers that these are new engines, with empty caches and no links."""
        self.incarnation = secrets.token_hex(4)

    @property
    def handles(self) -> list[Any]:
        return [actor.handle for actor in self._actors]

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(pid for actor in self._actors for pid in actor.health.pids)

    @property
    def loaded_files(self) -> list[LoadedFiles]:
        return [actor.health.loaded for actor in self._actors if actor.health.loaded]

    async def spawn(
        self,
        actor_class: type[SupervisedActor],
        rank: RankPlan,
        title: str = "",
        env: Mapping[str, str] | None = None,
        default_env: Mapping[str, str] | None = None,
    ) -> Any:
        """Starts an actor on the rank's GPU and cores, and returns its handle."""
        context = self.context
        node = context.nodes[rank.node]
        label = f"{base_name(self.name)} {title}".strip()  # Ray cannot rename an actor
        if rank.gpu:
            label += f" on GPU {rank.gpu.id}"
        env = {**context.user_env, **(env or {})}
        if threads := os.environ.get("OMP_NUM_THREADS"):
            env.setdefault("OMP_NUM_THREADS", threads)
        node_address = node.address if len(context.nodes) > 1 else None

        options = context.reservation.actor_options(rank, context.config.share_gpus)
        options |= {"name": f"{label} ({self.incarnation})", "enable_task_events": False}
        # Ray expands `$` in a runtime_env and displays its values, secrets included. So it gets only the variables
        # that must be set before the process starts, and the actor sets the rest itself.
        early_env = {name: value for name, value in env.items() if name.startswith(READ_AT_PROCESS_START)}
        if early_env:
            options["runtime_env"] = {"env_vars": early_env}
        config = ActorConfig(label, node_address, env, rank.cores, dict(default_env or {}))
        handle = ray.remote(actor_class).options(**options).remote(config)

        actor = SpawnedActor(handle, node, title)
        self._actors.append(actor)
        actor.process, log_path = await self.get(actor.handle.identify.remote())
        actor.log = LogCopier(node, log_path, f"[{title}] " if title else "")
        return handle

    async def call_all(self, call: Callable[[Any], Awaitable[Any]], timeout: int | None = None) -> list[Any]:
        """Makes `call` with every actor's handle, and waits for all the results."""
        return await run_all(self.get(call(handle), timeout) for handle in self.handles)

    async def get(self, call: Awaitable[Any], timeout: int | None = None, *, patient: bool = False) -> Any:
        """Waits for the result of an actor's method, like `ray.get`.

        The default timeout is --start-timeout, because imports and compilers hold the GIL. If `patient`, time in which
        the actor's process is busy counts towards HUNG_SECONDS instead.
        """
        timeout = timeout or self.context.config.start_timeout
        future = asyncio.ensure_future(call)
        idle_seconds = 0
        busy_seconds = 0
        try:
            # Count one-second waits rather than reading the clock, as the launcher itself may have been suspended.
            while idle_seconds < timeout and busy_seconds < HUNG_SECONDS:
                await asyncio.wait([future], timeout=1)
                if future.done():
                    return future.result()
                if patient and any(actor.busy for actor in self._actors):
                    busy_seconds += 1
                else:
                    idle_seconds += 1
        except RayTaskError as error:
            if isinstance(error.cause, Refused):
                raise Refused(str(error.cause)) from None
            raise Failed(f"{type(error.cause).__name__}: {error.cause}") from None
        except RayError as error:
            all_started = all(actor.process for actor in self._actors)
            raise Failed("its process died" if all_started else f"Ray could not start it: {error}") from None
        finally:
            future.cancel()
        if idle_seconds < timeout:
            raise Failed(f"it is hung: it has computed for {HUNG_SECONDS} s without an answer")
        raise Failed(f"it is frozen: no answer for {timeout} s")

    async def watch_processes(self) -> NoReturn:
        """Tracks which actors are busy. Raises Failed if one stays stopped by a signal, even during its start."""
        while True:
            await asyncio.sleep(1)
            await run_all(actor.check_process() for actor in self._actors)
            for actor in self._actors:
                if actor.stopped_checks > FROZEN_SECONDS:
                    raise Failed(f"it is frozen: {actor.title or 'a process'} has been stopped for {FROZEN_SECONDS} s")

    async def download_model(
        self, node: str, config: DeploymentConfig, *, weights: bool, tokenizer: bool = True
    ) -> Path:
        """Has the node's agent fetch the config's model. Returns its folder on that node."""
        agent = self.context.nodes[node].agent
        model = absolute_location(config.model or "")
        call = agent.download.remote(model, config.revision, weights, self.context.user_env, tokenizer)
        download = asyncio.ensure_future(call)
        deadline = ProgressDeadline(config.start_timeout)
        while True:
            await asyncio.wait([download], timeout=0.5)
            if download.done():
                return Path(await self.get(download))
            done, total = await self.get(agent.download_progress.remote())
            if total and weights:
                self.stage = f"downloading ({done / total:.0%} of {format_size(total)})"
            if deadline.expired(done):
                ray.cancel(call)  # so that the next attempt does not queue behind this one
                raise _stalled("fetching the model", config.start_timeout)

    async def check_health(self, timeout: int = FROZEN_SECONDS, *, patient: bool = False) -> None:
        """Updates `stage` and `pids`. Raises Failed if any actor has failed."""
        calls = [actor.handle.health.remote() for actor in self._actors]
        reports = await run_all(self.get(call, timeout, patient=patient) for call in calls)
        errors = []
        for actor, health in zip(self._actors, reports, strict=True):
            actor.health = health
            if health.error:
                errors.append(f"{actor.title}: {health.error}" if actor.title else health.error)
        if errors:
            # A rank with a connection error has probably just lost the peer that failed first, so prefer other errors.
            causes = [error for error in errors if "Connection" not in error]
            raise Failed(causes[0] if causes else errors[0])
        self.stage = next((health.stage for health in reports if health.stage != "ready"), "ready")

    async def wait_until_ready(self, poll_seconds: float) -> None:
        """Progress by any actor counts, since the others may be waiting for that one."""
        timeout = self.context.config.start_timeout
        deadline = ProgressDeadline(timeout)
        while True:
            await self.check_health(timeout)
            if self.stage == "ready":
                return
            if deadline.expired(tuple(actor.health.progress for actor in self._actors)):
                raise _stalled(self.stage, timeout)
            await asyncio.sleep(poll_seconds)

    def announce(self, state: str) -> None:
        """Shows the state in each actor's log, and as the name of its latest task in Ray's dashboard."""
        text = f"{self.name} is {state}"
        for actor in self._actors:
            actor.handle.announce.options(name=text, enable_task_events=True).remote(text)

    async def copy_logs(self, *, final: bool = False) -> None:
        target = self.context.record.log_path(self.name)
        await run_all(actor.log.copy_to(target, final=final) for actor in self._actors if actor.log)

    async def stop(self) -> None:
        """Returns once the processes have ended, and so have released their GPUs."""
        await run_all(actor.kill() for actor in self._actors)
        await self.copy_logs(final=True)
        self._actors = []


def _stalled(stage: str, seconds: int) -> Failed:
    return Failed(f"it made no progress for {seconds} s while {stage}; --start-timeout sets that limit")

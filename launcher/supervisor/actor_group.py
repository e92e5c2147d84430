"""The Ray actors behind one service. They start together, and when one fails, all are killed."""

import asyncio
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from disagg.checkpoint.digests import LoadedFiles
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.processes import ProcessActivity, ProcessId
from launcher.ray.actors import HUNG_SECONDS, ActorConfig, ActorHealth, SupervisedActor
from launcher.ray.cluster import ClusterNode, GpuReservation
from launcher.supervisor.record import LaunchRecord
from launcher.supervisor.rollout import base_name
from launcher.supervisor.version_files import VersionFiles, list_names
from topology.errors import Refused
from topology.inventory import format_size
from topology.plan import RankPlan

T = TypeVar("T")

FROZEN_SECONDS = 10  # an actor has failed if it is stopped for this long, or is ready and takes longer to answer
BUSY_CPU_SECONDS = 0.1  # a process that uses this much between two checks, a second apart, is at work
READ_AT_PROCESS_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_")  # prefixes of environment variables
LOG_ROTATE_BYTES = 64 << 20
RAY_LOG_MARKERS = (b":job_id:", b":actor_name:", b":task_name:", b":task_attempt")


@dataclass(frozen=True)
class DeploymentContext:
    """What all of a deployment's services share."""

    resolved: ResolvedConfig
    nodes: Mapping[str, ClusterNode]  # the launcher's comes first
    reservation: GpuReservation
    record: LaunchRecord
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    files: dict[int, VersionFiles] = field(default_factory=lambda: defaultdict(VersionFiles))  # by version

    def with_resolved(self, resolved: ResolvedConfig) -> "DeploymentContext":
        """The context of a service that runs with these options. During a rollout, services differ in theirs."""
        return replace(self, resolved=resolved)

    @property
    def user_env(self) -> dict[str, str]:
        """The user's variables that an actor needs and does not inherit."""
        if self.resolved.config.address is None:
            return {"HOME": str(Path.home())}  # the private Ray runs with another home
        if "HF_TOKEN" in os.environ:
            return {"HF_TOKEN": os.environ["HF_TOKEN"]}
        return {}


async def run_all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them concurrently. The first error cancels the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


class ProgressDeadline:
    """Fails a wait once the thing that it waits for has not changed for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progress: Hashable = None
        self._stalled_seconds = 0.0
        self._checked_at = time.monotonic()

    def expired(self, progress: Hashable) -> bool:
        """Call it at least once a second. A longer gap counts as one: a suspended launcher must not blame others."""
        now = time.monotonic()
        self._stalled_seconds += min(now - self._checked_at, 1)
        self._checked_at = now
        if progress != self._progress:
            self._progress = progress
            self._stalled_seconds = 0
        return self._stalled_seconds >= self._seconds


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
    stopped_checks: int = 0  # in a row
    cpu_seconds: float = 0.0

    async def check_process(self) -> None:
        activity = ProcessActivity(cpu_seconds=self.cpu_seconds)
        if self.process:
            with suppress(RayError, TimeoutError):  # the node itself may be gone
                async with asyncio.timeout(5):
                    activity = await self.node.agent.activity.remote(self.process)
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
    """A restart makes a new group. A method that waits for an actor raises Failed, or the actor's own Refused."""

    def __init__(self, context: DeploymentContext, name: str) -> None:
        self.context = context
        self.name = name
        self.stage = "starting"
        self._actors: list[SpawnedActor] = []
        self._start_timeout = context.resolved.config.start_timeout
        self.new_incarnation()

    def new_incarnation(self) -> None:
        """Tells the router that these are new engines, with empty caches and no links."""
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
        self, actor_class: type[SupervisedActor], rank: RankPlan, title: str = "", env: Mapping[str, str] | None = None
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

        options = context.reservation.actor_options(rank, context.resolved.config.share_gpus)
        options |= {"name": f"{label} ({self.incarnation})", "enable_task_events": False}
        # Ray expands `$` in a runtime_env and shows its values, secrets included. So the actor sets all that it can.
        early_env = {name: value for name, value in env.items() if name.startswith(READ_AT_PROCESS_START)}
        if early_env:
            options["runtime_env"] = {"env_vars": early_env}
        handle = ray.remote(actor_class).options(**options).remote(ActorConfig(label, node_address, env, rank.cores))

        actor = SpawnedActor(handle, node, title)
        self._actors.append(actor)
        actor.process, log_path = await self.get(actor.handle.identify.remote())
        actor.log = LogCopier(node, log_path, f"[{title}] " if title else "")
        return handle

    async def get(self, call: Awaitable[Any], timeout: int | None = None, *, patient: bool = False) -> Any:
        """The result of an actor's method, like `ray.get`.

        The default timeout is a start's, because imports and compilers hold the GIL. If `patient`, the seconds in
        which the actor's process is at work do not count, until there are HUNG_SECONDS of them.
        """
        timeout = timeout or self._start_timeout
        future = asyncio.ensure_future(call)
        idle_seconds = 0
        busy_seconds = 0
        try:
            # Count seconds, not clock time: a launcher that was suspended must not blame its actors.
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
        """Keeps track of which actors are at work. Raises Failed if one stays stopped, even while it starts."""
        while True:
            await asyncio.sleep(1)
            await run_all(actor.check_process() for actor in self._actors)
            for actor in self._actors:
                if actor.stopped_checks > FROZEN_SECONDS:
                    raise Failed(
                        f"it is frozen: {actor.title or 'its process'} has been stopped for {FROZEN_SECONDS} s"
                    )

    async def download_model(self, node: str, *, weights: bool) -> Path:
        """Returns the model's folder on that node."""
        context = self.context
        agent = context.nodes[node].agent
        resolved = context.resolved
        call = agent.download.remote(resolved.model_location, resolved.config.revision, weights, context.user_env)
        download = asyncio.ensure_future(call)
        deadline = ProgressDeadline(self._start_timeout)
        while True:
            await asyncio.wait([download], timeout=0.5)
            if download.done():
                return Path(await self.get(download))
            done, total = await self.get(agent.download_progress.remote())
            if total and weights:
                self.stage = f"downloading ({done / total:.0%} of {format_size(total)})"
            if deadline.expired(done):
                ray.cancel(call)  # so that the next attempt does not queue behind this one
                raise self._stalled("fetching the model")

    async def copy_tokenizer(self, node: str, version: int) -> Path:
        """Returns a folder on that node with the version's text files, which never changes."""
        resolved = self.context.resolved
        folder = await self.download_model(node, weights=False)
        call = self.context.nodes[node].agent.copy_text_files.remote(folder, resolved.config.trust_remote_code)
        copy, digests = await self.get(call)
        files = self.context.files[version]
        if changed := files.changed({}, digests):
            raise Refused(f"{list_names(changed)} in {folder} changed after the plan was made. Try again.")
        files.text |= digests
        return Path(copy)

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
            # A rank with a connection error has probably only lost the peer that failed first.
            causes = [error for error in errors if "Connection" not in error]
            raise Failed(causes[0] if causes else errors[0])
        self.stage = next((health.stage for health in reports if health.stage != "ready"), "ready")

    async def wait_until_ready(self, poll_seconds: float) -> None:
        """Progress by any actor counts, since the others may be waiting for that one."""
        deadline = ProgressDeadline(self._start_timeout)
        while True:
            await self.check_health(self._start_timeout)
            if self.stage == "ready":
                return
            if deadline.expired(tuple(actor.health.progress for actor in self._actors)):
                raise self._stalled(self.stage)
            await asyncio.sleep(poll_seconds)

    def _stalled(self, stage: str) -> Failed:
        return Failed(f"it made no progress for {self._start_timeout} s while {stage}; --start-timeout sets that limit")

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

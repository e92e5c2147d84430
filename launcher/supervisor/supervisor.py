"""The reconcile loop, and the waits for it to converge. Everything here runs on one event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from ray.exceptions import RayError

from disagg.router.pool import InstanceInfo
from disagg.router.status import InstanceState, LinkReport, Pause
from disagg.settings import AWAKE
from disagg.tasks import run_all
from launcher.errors import Failed
from launcher.ray.cluster import lost_nodes
from launcher.supervisor.actor_group import DeploymentContext
from launcher.supervisor.instances import InstanceService, expected_instance
from launcher.supervisor.links import instances_of, link_failure, links_of, slow_link_warning
from launcher.supervisor.progress import StartupProgress
from launcher.supervisor.rank_control import NeedsRestart, Weights
from launcher.supervisor.reconciler import (
    ROUTER_UID,
    UNLINKED_SECONDS,
    ActionKind,
    ActualState,
    DesiredState,
    ObservedInstance,
    PauseState,
    ReconcileAction,
    Specs,
    next_actions,
)
from launcher.supervisor.replanning import plan_move
from launcher.supervisor.rolling_update import StepSummary
from launcher.supervisor.routers import Routers
from launcher.supervisor.services import PermanentFailure, PlannedStop, SupervisedService
from launcher.supervisor.target import Target
from launcher.supervisor.tasks import ProgressDeadline
from topology.errors import Refused
from topology.inventory import Inventory
from topology.plan import InstancePlan

POLL_SECONDS = 0.05
BROKEN_LINK_POLLS = 20  # a peer's death also breaks a link, but the router drops that link within a second
LINK_TIMEOUT_SECONDS = UNLINKED_SECONDS - 5  # a command gives up before the reconciler would restart its instances
log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, context: DeploymentContext) -> None:
        self.context = context
        self.uids = count(max(context.desired.instances) + 1)
        self.launched = False

        self._changed = asyncio.Event()  # wakes the loop
        self.routers = Routers(context, self._instance_infos, self._changed.set)
        self._instances: dict[int, InstanceService] = {}
        self._removals: set[asyncio.Task[None]] = set()
        self._planned: list[InstancePlan] = []  # what the change in progress will run, or may roll back to
        self._reservation_lock = asyncio.Lock()
        self._lost_nodes: frozenset[str] = frozenset()
        self._loop_tasks: list[asyncio.Task[None]] = []
        self._outdated_since: dict[int, float] = {}  # when each running version left the desired state

    @property
    def desired(self) -> DesiredState:
        return self.context.desired

    @property
    def instances_by_uid(self) -> dict[int, InstanceService]:
        """As users and the routers see them: prefill first, in numerical order, without those being removed."""
        in_order = sorted(self._instances.items(), key=lambda item: _display_order(item[1]))
        return {uid: instance for uid, instance in in_order if instance.state is not InstanceState.TERMINATING}

    @property
    def instances(self) -> list[InstanceService]:
        return list(self.instances_by_uid.values())

    @property
    def plans(self) -> dict[str, InstancePlan]:
        return {instance.name: instance.plan for instance in self.instances}

    def links(self) -> list[LinkReport]:
        names = self.plans.keys()
        return [link for link in self.routers.latest_status.links if instances_of(link) <= names]

    def _instance_infos(self) -> list[InstanceInfo]:
        """The routers refuse a request that no instance will serve, so they are also told about future instances."""
        desired = self.desired
        present = self.instances_by_uid
        infos = []
        for uid, instance in present.items():
            info = instance.info()
            if info.state is InstanceState.FAILED and desired.rollback_target and uid in desired.instances:
                info = replace(info, state=InstanceState.RESTARTING)  # requests should wait for the rollback
            infos.append(info)
        for uid, spec in desired.instances.items():
            if uid not in present or (present[uid].name != spec.plan.name and present[uid].plan.role == spec.plan.role):
                infos.append(expected_instance(spec))
        admitted = set(filter(desired.admits, desired.versions))
        earliest = time.monotonic() - desired.target.config.version_seconds
        retired = {version for version, since in self._outdated_since.items() if since <= earliest}
        ready_roles = {(info.version, info.role) for info in infos if info.state is InstanceState.READY}
        paired = {version for version, role in ready_roles if role == "prefill" and (version, "decode") in ready_roles}
        pause = self.context.pause
        word: Pause = "paused" if pause.residency == AWAKE else "sleeping"
        return [
            replace(
                info,
                admits=info.version in admitted,
                is_retired=info.version in retired,
                stands_alone=desired.serves_alone and info.version not in paired,
                pause=word if pause.holds_requests else None,
                num_aborts=pause.num_aborts,
            )
            for info in infos
        ]

    # The loop

    async def start(self, *other_loops: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Each loop runs until `close`. If one fails, `check` raises its error, which ends the deployment."""
        self.context.record.port = self.routers.port.number
        self.context.record.save()
        loops = [self._reconcile_forever, self._drop_unused_adapters, *other_loops]
        if len(self.context.nodes) > 1:
            loops.append(self._watch_nodes)
        self._loop_tasks = [asyncio.create_task(loop()) for loop in loops]

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                lost = await asyncio.to_thread(lost_nodes, self.context.nodes)
            except RayError:  # Ray's head node did not answer, which says nothing about the other nodes
                continue
            for name in lost - self._lost_nodes:
                log.warning("Node %s is lost", name)
                async with self._reservation_lock:
                    self.context.reservation.forget_node(name)
                    self._lost_nodes |= {name}
                self._changed.set()

    async def _drop_unused_adapters(self) -> None:
        while True:
            await asyncio.sleep(1)
            if self.context.adapters.has_unloaded:
                self.context.adapters.drop_unused(await self.routers.adapters_in_use())

    async def _reconcile_forever(self) -> None:
        while True:
            self._changed.clear()
            actions = next_actions(self.desired, self._observe())
            if actions:
                await self._apply(actions[0])  # only one: the state may change while it is applied
                continue
            # No event marks the end of a drain or a back-off, so those must be polled.
            states = {service.state for service in (*self.routers.services, *self._instances.values())}
            must_poll = InstanceState.DRAINING in states or InstanceState.STOPPED in states
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if must_poll else None):
                    await self._changed.wait()

    def _observe(self) -> ActualState:
        routers = self.routers
        routers_know = routers.in_sync or not routers.serving  # otherwise they would take a planned stop for a crash
        movable = routers_know and self.desired.target.backend.resumes_streams
        is_suspended = self.context.pause.is_suspended
        observed = {}
        for uid, instance in self._instances.items():
            drained = instance.state is InstanceState.DRAINING and routers.has_drained(instance.name)
            is_unlinked = instance.state is InstanceState.READY and routers.cannot_use(instance.name)
            unlinked_seconds = instance.track_unlinked_seconds(is_unlinked and not is_suspended)
            pinned = instance.track_pinned_gpus(self._instances.values())
            instance.excused = routers.blamed_on_requests
            status = instance.status
            is_over_limit = status.state is InstanceState.STOPPED and status.failures > self.context.config.max_restarts
            if is_over_limit and not routers_know:  # do not give up yet: the routers may blame the crash on a request
                status = replace(status, state=InstanceState.STOPPING)
            observed[uid] = ObservedInstance(instance.spec, status, drained, unlinked_seconds, pinned, movable)
        versions = {instance.spec.version for instance in self._instances.values()}
        busy_versions = frozenset(filter(routers.has_requests_of, versions))
        statuses = [router.status for router in routers.services]
        return ActualState(statuses, observed, self._lost_nodes, busy_versions, is_suspended)

    async def _apply(self, action: ReconcileAction) -> None:
        uid = action.uid
        match action.kind:
            case ActionKind.CREATE:
                self._instances[uid] = InstanceService(self.context, self.desired.instances[uid], self._changed.set)
            case ActionKind.START:
                self._service(uid).start()
            case ActionKind.GIVE_UP:
                self._service(uid).give_up()
            case ActionKind.STOP_UNLINKED:
                cause = link_failure(links_of({self._instances[uid].name}, self.links()))
                self._instances[uid].stop(Failed(f"it had no working link for {UNLINKED_SECONDS} s: {cause}"))
            case ActionKind.STOP_PINNING:
                self._instances[uid].stop(PlannedStop("it kept a dead peer's KV cache mapped, and so its GPU memory"))
            case ActionKind.STOP_LOST:
                self._instances[uid].stop(Failed(self._describe_loss(self._instances[uid])))
            case ActionKind.MOVE:
                await self._move(uid)
            case ActionKind.DRAIN:
                self._instances[uid].set_state(InstanceState.DRAINING)
            case ActionKind.CHANGE_ROLE:
                spec = self.desired.instances[uid]
                if spec.plan.name != self._instances[uid].name:
                    log.info("%s becomes %s", self._instances[uid].name, spec.plan.name)
                await self._instances[uid].change_role(spec)
            case ActionKind.REMOVE:
                self._instances[uid].set_state(InstanceState.TERMINATING)
                removal = asyncio.create_task(self._remove(uid))
                self._removals.add(removal)
                removal.add_done_callback(self._removals.discard)

    def _service(self, uid: int) -> SupervisedService:
        return self.routers.services[ROUTER_UID - uid] if uid <= ROUTER_UID else self._instances[uid]

    async def _remove(self, uid: int) -> None:
        try:
            # An old version's blocks would only evict the new version's.
            await self._instances[uid].flush_cache(
                to_host=self._instances[uid].spec.version == self.desired.target.version
            )
            await self._instances[uid].close()
            self._instances[uid].free_unused_host_pools()
            log.info("%s is removed", self._instances[uid].name)
        finally:
            del self._instances[uid]
            self._changed.set()

    async def _move(self, uid: int) -> None:
        instance = self._instances[uid]
        async with self.free_hardware() as inventory:
            specs = self.desired.instances
            if specs.get(uid) != instance.spec:  # a change replaced it while we waited for the lock
                return
            others = {other: each.plan for other, each in self._instances.items()}
            others |= {other: spec.plan for other, spec in specs.items()}
            del others[uid]
            loss = self._describe_loss(instance)
            try:
                plan = plan_move(instance.spec.target.resolved, instance.plan, list(others.values()), inventory)
            except Refused as error:
                instance.last_error = Failed(f"{loss}, and it fits nowhere else. {error}")
                log.warning("Giving up on %s: %s", instance.name, instance.last_error)
                instance.set_state(InstanceState.FAILED)
                return
            log.info("%s moves to %s", instance.name, " and ".join(plan.nodes))
            instance.last_error = Failed(loss)
            instance.move(replace(instance.spec, plan=plan))
            self.context.desired = replace(self.desired, instances={**specs, uid: instance.spec})

    def _describe_loss(self, instance: InstanceService) -> str:
        node = next(node for node in instance.plan.nodes if node in self._lost_nodes)
        return f"its node {node} is lost"

    @asynccontextmanager
    async def free_hardware(self) -> AsyncIterator[Inventory]:
        """Holds every free GPU while a new desired state is planned, so that no other job takes one meanwhile."""
        reservation = self.context.reservation
        async with self._reservation_lock:
            try:
                await asyncio.to_thread(reservation.reserve_free)
                yield reservation.restrict(self.desired.target.resolved.inventory)
            finally:
                self._release_unused_gpus()

    def _release_unused_gpus(self) -> None:
        present = [instance.plan for instance in self._instances.values()]
        desired = [spec.plan for spec in self.desired.instances.values()]
        self.context.reservation.keep_only([*present, *desired, *self._planned])

    # Changes of the desired state

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Wraps a change. Until it ends, the GPUs that a rollback would need stay reserved."""
        self._planned = [spec.plan for spec in self.desired.instances.values()]
        try:
            yield
        finally:
            self._planned = []
            async with self._reservation_lock:
                self._release_unused_gpus()

    async def spread_adapters(self, target: Target) -> None:
        """Returns once every instance that serves has the target's adapters. Others take them before they serve."""
        self.context.adapters.offer(target)
        while lacking := [each for each in self.instances if each.serving and not each.has_adapters]:
            self.check()
            for instance in lacking:
                instance.wake()
            await asyncio.sleep(POLL_SECONDS / 5)
        self.context.adapters.end_trial()

    def keep_gpus_of(self, steps: Sequence[Specs]) -> None:
        self._planned += {uid: spec.plan for step in steps for uid, spec in step.items()}.values()

    def begin_step(self, target: Target, specs: Specs, trial_version: int | None) -> None:
        """Sets the desired state for one step of a change."""
        serves_alone = self.desired.serves_alone or bool(StepSummary.between(self.desired.instances, specs).update)
        self.context.desired = DesiredState(target, specs, self.desired.in_force, trial_version, serves_alone)
        outdated = {instance.spec.version for instance in self._instances.values()} - self.desired.versions
        self._outdated_since = {version: self._outdated_since.get(version, time.monotonic()) for version in outdated}
        for uid, instance in self._instances.items():
            if specs.get(uid) == instance.spec:
                instance.spec = specs[uid]  # the new target may differ in options that need no restart
        self._changed.set()

    def set_pause(self, pause: PauseState) -> None:
        """The instances also take up any new weights of a trainer's."""
        self.context.pause = pause
        for instance in self._instances.values():
            instance.wake()
        self._changed.set()

    async def stage(self, weights: Weights, instances: Iterable[InstanceService]) -> None:
        """Raises if the weights cannot be loaded in place. An instance that dies checks them as it restarts."""

        async def stage_on(instance: InstanceService) -> None:
            try:
                await instance.stage(weights)
            except (NeedsRestart, PermanentFailure):
                raise
            except Failed as error:
                log.warning("%s could not check the new weights: %s", instance.name, error)

        serving = [instance for instance in instances if instance.serving]
        try:
            await run_all(map(stage_on, serving))
        except (Failed, Refused):
            for instance in serving:
                instance.drop_staged()
            raise

    def end_trial(self) -> None:
        self.context.desired = replace(self.desired, trial_version=None)

    def end_change(self, target: Target) -> None:
        """Puts `target` in force: the change's own if it succeeded, or else the earlier one."""
        had_updates = bool(self.desired.in_force.files.received)
        self.context.desired = DesiredState(target, self.desired.instances)
        self._outdated_since = {}
        self.context.adapters.end_change(target)
        if had_updates:
            self.context.free_unused_updates()
        self.context.record.drain_timeout = target.config.drain_timeout  # `disagg down` reads it there
        with suppress(Refused):
            self.context.record.save()

    # Waiting for the desired state

    async def wait_until_launched(self) -> None:
        await self.wait_until_serving(self.desired.instances)
        self.launched = True

    async def wait_until_serving(self, uids: Collection[int]) -> None:
        """Waits until the desired instances and no others exist, and those with these uids serve."""
        while {uid: instance.spec for uid, instance in self._instances.items()} != self.desired.instances:
            self.check()
            await asyncio.sleep(POLL_SECONDS)
        await self._wait_until_linked([each for uid, each in self.instances_by_uid.items() if uid in uids])

    async def wait_until_all_usable(self) -> None:
        while lagging := [each for each in self.instances if not self._is_usable(each)]:
            await self._wait_until_linked(lagging)

    def _is_usable(self, instance: InstanceService) -> bool:
        return instance.state is InstanceState.READY and not self.routers.cannot_use(instance.name)

    async def _wait_until_linked(self, instances: Sequence[InstanceService]) -> None:
        """Waits until the routers can use these instances and all their links work. Raises if one cannot start."""
        services = instances if self.launched else [*self.routers.services, *instances]
        names = {instance.name for instance in instances}
        progress = StartupProgress()
        broken_polls = 0
        deadline = ProgressDeadline(LINK_TIMEOUT_SECONDS)
        while True:
            self.check()
            for service in services:
                progress.show(service.name, service.actors.stage)
                if service.state is InstanceState.FAILED:
                    raise self._start_error(service)

            links = links_of(names, self.links())
            working = [link for link in links if link.bytes_per_second and not link.error]
            ready = {row.name for row in self.routers.status.instances if row.state is InstanceState.READY}
            have_started = self.launched or self.routers.serving == self.routers.services
            if self.routers.in_sync and have_started and names <= ready and working == links:
                break

            # A link that has a measured rate has worked before, so it gets until the deadline to recover.
            broken = any(link.error and not link.bytes_per_second for link in links)
            broken_polls = broken_polls + 1 if broken and self.routers.in_sync else 0
            linking = self.routers.in_sync and have_started and all(instance.serving for instance in instances)
            # The deadline runs only once links are all that is missing. Until then, each service has its own timeout.
            stalled = deadline.expired(len(working) if linking else time.monotonic())
            if broken_polls > BROKEN_LINK_POLLS or stalled:
                raise Failed(
                    f"{link_failure(links)}. Run `disagg doctor` on their nodes, and check UCX_TLS and UCX_NET_DEVICES."
                )
            await asyncio.sleep(POLL_SECONDS)

        for link in links:
            if warning := slow_link_warning(link, self.plans):
                log.warning(warning)

    def _start_error(self, service: SupervisedService) -> Exception:
        if isinstance(service.last_error, Refused):
            return Refused(f"{service.name}: {service.last_error}")
        reason = str(service.last_error).rstrip(".")
        log_path = self.context.record.log_path(service.actors.name)
        if reason == "its process died" and log_path.exists():
            tail = log_path.read_text(errors="replace").splitlines()[-10:]
            reason += ". Its log ends:\n" + "\n".join(tail)
        return Failed(f"{service.name} failed to start: {reason}\nIts log: {self._logs_command(service.actors.name)}")

    def _logs_command(self, name: str) -> str:
        return f"disagg logs {name} --port {self.context.record.port}"

    def check(self) -> None:
        """Raises once the deployment can never serve again. It only reads, so any thread may call it."""
        routers = self.routers.services
        if self.launched and all(router.state is InstanceState.FAILED for router in routers):
            raise Failed(
                f"The router cannot start again: {routers[0].last_error}. See `{self._logs_command('router')}`."
            )
        for task in self._loop_tasks:
            if task.done():
                task.result()  # raises whatever ended the loop

    async def flush_disk_caches(self) -> None:
        await run_all(instance.flush_cache(to_host=False) for instance in self.instances)

    async def close(self) -> None:
        for task in self._loop_tasks:
            task.cancel()
        self.routers.port.close()
        await run_all(service.close() for service in (*self.routers.services, *self.instances))
        await asyncio.gather(*self._removals)


def _display_order(instance: InstanceService) -> tuple[bool, int, str]:
    return instance.plan.section != "prefill", len(instance.name), instance.name

"""The reconcile loop, and the waits for it to reach a desired state. Everything here runs on one event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from ray.exceptions import RayError

from disagg.router.pool import FIRST_VERSION, InstanceInfo
from disagg.router.status import InstanceState
from launcher.config.deployment import DeploymentConfig
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.ray.cluster import lost_nodes
from launcher.supervisor.actor_group import DeploymentContext, ProgressDeadline, run_all
from launcher.supervisor.instances import InstanceService, expected_instance
from launcher.supervisor.links import LinkStatus, describe_links, link_failure, links_of
from launcher.supervisor.progress import StartupProgress
from launcher.supervisor.reconciler import (
    ROUTER_UID,
    UNLINKED_SECONDS,
    ActionKind,
    ActualState,
    DesiredState,
    InstanceSpec,
    ObservedInstance,
    ReconcileAction,
    ServicePhase,
    Specs,
    next_actions,
)
from launcher.supervisor.replanning import plan_move
from launcher.supervisor.routers import Routers
from launcher.supervisor.services import PlannedStop, SupervisedService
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
        config = context.resolved.config
        self.uids = count(ROUTER_UID + 1)
        plans = context.resolved.plan.instances
        specs = {next(self.uids): InstanceSpec(plan, FIRST_VERSION, context.resolved) for plan in plans}
        self.launched = False
        self.desired = DesiredState(specs, config.max_restarts, config.drain_timeout)

        self._changed = asyncio.Event()  # wakes the loop
        self.routers = Routers(context, self._instance_infos, self._changed.set)
        self._instances: dict[int, InstanceService] = {}
        self._removals: set[asyncio.Task[None]] = set()
        self._is_changing = False  # a change has set a desired state, and may yet roll it back
        self._planned: list[InstancePlan] = []  # what the change in progress will run, or may go back to
        self._reservation_lock = asyncio.Lock()
        self._lost_nodes: frozenset[str] = frozenset()
        self._loop_tasks: list[asyncio.Task[None]] = []

    @property
    def instances(self) -> list[InstanceService]:
        """As users and the router see them: prefill first, in numerical order, without those being removed."""
        return list(self.instances_by_uid.values())

    @property
    def instances_by_uid(self) -> dict[int, InstanceService]:
        in_order = sorted(self._instances.items(), key=lambda item: _display_order(item[1]))
        return {uid: instance for uid, instance in in_order if instance.phase is not ServicePhase.TERMINATING}

    @property
    def url(self) -> str:
        config = self.context.resolved.config
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
        if ":" in host:
            host = f"[{host}]"
        return f"{'https' if config.ssl_certfile else 'http'}://{host}:{self.routers.port.number}"

    def _instance_infos(self) -> list[InstanceInfo]:
        """The router refuses a request that no instance will serve. So it also learns of those that are to come."""
        present = self.instances_by_uid
        infos = []
        for uid, instance in present.items():
            info = instance.info()
            may_be_rolled_back = info.state == "failed" and self._is_changing and uid in self.desired.instances
            infos.append(replace(info, state=InstanceState.RESTARTING) if may_be_rolled_back else info)
        for uid, spec in self.desired.instances.items():
            if uid not in present or (present[uid].name != spec.plan.name and present[uid].plan.role == spec.plan.role):
                infos.append(expected_instance(spec))
        admitted = set(filter(self.desired.admits, self.desired.versions))
        return [replace(info, admits=info.version in admitted) for info in infos]

    # The loop

    async def start(self, *other_loops: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Each loop runs until `close`. If one ends before, so does the deployment."""
        self.context.record.port = self.routers.port.number
        self.context.record.save()
        loops = [self._reconcile_forever, *other_loops]
        if len(self.context.nodes) > 1:
            loops.append(self._watch_nodes)
        self._loop_tasks = [asyncio.create_task(loop()) for loop in loops]

    async def _watch_nodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                lost = await asyncio.to_thread(lost_nodes, self.context.nodes)
            except RayError:  # the cluster's head does not answer, which says nothing about the other nodes
                continue
            for name in lost - self._lost_nodes:
                log.warning("Node %s is lost", name)
                async with self._reservation_lock:
                    self.context.reservation.forget_node(name)
                    self._lost_nodes |= {name}
                self._changed.set()

    async def _reconcile_forever(self) -> None:
        while True:
            self._changed.clear()
            actions = next_actions(self.desired, self._observe())
            if actions:
                await self._apply(actions[0])  # only one: the state may change while it is applied
                continue
            # A drain or a back-off ends without a change of phase, so those must be polled.
            phases = {service.phase for service in (*self.routers.services, *self._instances.values())}
            must_poll = ServicePhase.DRAINING in phases or ServicePhase.STOPPED in phases
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if must_poll else None):
                    await self._changed.wait()

    def _observe(self) -> ActualState:
        # vLLM cannot continue another server's answer. And the router must know that a stop is planned.
        router_knows = self.routers.in_sync or not self.routers.serving
        movable = self.context.resolved.engine == "native" and router_knows
        observed = {}
        for uid, instance in self._instances.items():
            drained = instance.phase is ServicePhase.DRAINING and self.routers.has_drained(instance.name)
            instance.set_unlinked(instance.phase is ServicePhase.READY and self.routers.cannot_use(instance.name))
            pinned = instance.track_pinned_gpus()
            instance.excused = self.routers.blamed_on_requests
            status = instance.status
            if (
                status.phase is ServicePhase.STOPPED
                and status.failures > self.desired.max_restarts
                and not router_knows
            ):
                status = replace(status, phase=ServicePhase.STOPPING)  # the router may yet blame a request
            observed[uid] = ObservedInstance(instance.spec, status, drained, instance.unlinked_seconds, pinned, movable)
        versions = {instance.spec.version for instance in self._instances.values()}
        busy_versions = frozenset(filter(self.routers.has_requests_of, versions))
        routers = [router.status for router in self.routers.services]
        return ActualState(routers, observed, self._lost_nodes, busy_versions)

    async def _apply(self, action: ReconcileAction) -> None:
        uid = action.uid
        match action.kind:
            case ActionKind.CREATE:
                spec = self.desired.instances[uid]
                self._instances[uid] = InstanceService(self.context, spec, self._instances.values, self._changed.set)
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
                self._instances[uid].set_phase(ServicePhase.DRAINING)
            case ActionKind.CHANGE_ROLE:
                spec = self.desired.instances[uid]
                if spec.plan.name != self._instances[uid].name:
                    log.info("%s becomes %s", self._instances[uid].name, spec.plan.name)
                await self._instances[uid].change_role(spec)
            case ActionKind.REMOVE:
                self._instances[uid].set_phase(ServicePhase.TERMINATING)
                removal = asyncio.create_task(self._remove(uid))
                self._removals.add(removal)
                removal.add_done_callback(self._removals.discard)

    def _service(self, uid: int) -> SupervisedService:
        return self.routers.services[ROUTER_UID - uid] if uid <= ROUTER_UID else self._instances[uid]

    async def _remove(self, uid: int) -> None:
        try:
            await self._instances[uid].close()
            log.info("%s is removed", self._instances[uid].name)
        finally:
            del self._instances[uid]
            self._changed.set()

    async def _move(self, uid: int) -> None:
        instance = self._instances[uid]
        async with self.free_hardware() as inventory:
            specs = self.desired.instances
            if specs.get(uid) != instance.spec:  # a change came first
                return
            others = {other: each.plan for other, each in self._instances.items()}
            others |= {other: spec.plan for other, spec in specs.items()}
            del others[uid]
            loss = self._describe_loss(instance)
            try:
                plan = plan_move(instance.spec.resolved, instance.plan, list(others.values()), inventory)
            except Refused as error:
                instance.last_error = Failed(f"{loss}, and it fits nowhere else. {error}")
                log.warning("Giving %s up: %s", instance.name, instance.last_error)
                instance.set_phase(ServicePhase.FAILED)
                return
            log.info("%s moves to %s", instance.name, " and ".join(plan.nodes))
            instance.last_error = Failed(loss)
            instance.move(replace(instance.spec, plan=plan))
            self.desired = replace(self.desired, instances={**specs, uid: instance.spec})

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
                yield reservation.restrict(self.context.resolved.inventory)
            finally:
                self._release_unused_gpus()

    def _release_unused_gpus(self) -> None:
        present = [instance.plan for instance in self._instances.values()]
        desired = [spec.plan for spec in self.desired.instances.values()]
        self.context.reservation.keep_only([*present, *desired, *self._planned])

    # Changes of the desired state

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Surrounds a change. Until it is over, the GPUs that it would need to go back stay reserved."""
        self._planned = [spec.plan for spec in self.desired.instances.values()]
        try:
            yield
        finally:
            self._is_changing = False
            self._planned = []
            async with self._reservation_lock:
                self._release_unused_gpus()

    def keep_gpus_of(self, steps: Sequence[Specs]) -> None:
        self._planned += {uid: spec.plan for step in steps for uid, spec in step.items()}.values()

    def set_desired(self, specs: Specs, config: DeploymentConfig, trial_version: int | None) -> None:
        self._is_changing = True
        self.desired = DesiredState(specs, config.max_restarts, config.drain_timeout, trial_version)
        for uid, instance in self._instances.items():
            if specs.get(uid) == instance.spec:
                instance.adopt(specs[uid])  # for the options that need no new processes
        self._changed.set()

    def end_trial(self) -> None:
        self.desired = replace(self.desired, trial_version=None)

    def adopt(self, resolved: ResolvedConfig) -> None:
        """Takes the options that a change has ended with."""
        self.context = self.routers.context = self.context.with_resolved(resolved)
        for router in self.routers.services:
            router.context = self.context
        record = self.context.record
        if record.drain_timeout != resolved.config.drain_timeout:  # `disagg down` reads it there
            record.drain_timeout = resolved.config.drain_timeout
            with suppress(Refused):
                record.save()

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
        return instance.phase is ServicePhase.READY and not self.routers.cannot_use(instance.name)

    async def _wait_until_linked(self, instances: Sequence[InstanceService]) -> None:
        """Waits until the router has connected to these and timed their links. Raises as soon as one cannot start."""
        services = instances if self.launched else [*self.routers.services, *instances]
        names = {instance.name for instance in instances}
        progress = StartupProgress()
        broken_polls = 0
        deadline = ProgressDeadline(LINK_TIMEOUT_SECONDS)
        while True:
            self.check()
            for service in services:
                progress.show(service.name, service.actors.stage)
                if service.phase is ServicePhase.FAILED:
                    raise self._start_error(service)

            links = links_of(names, self.links())
            working = [link for link in links if link["bytes_per_second"] and not link["error"]]
            ready = {row["name"] for row in self.routers.report.get("instances", ()) if row["state"] == "ready"}
            have_started = self.launched or self.routers.serving == self.routers.services
            if self.routers.in_sync and have_started and names <= ready and working == links:
                break

            # A link that has been timed has worked, and gets the time to pass the router's next probe.
            broken = any(link["error"] and not link["bytes_per_second"] for link in links)
            broken_polls = broken_polls + 1 if broken and self.routers.in_sync else 0
            linking = self.routers.in_sync and have_started and all(instance.serving for instance in instances)
            # Until only links are left to wait for, each service's own time limit applies.
            stalled = deadline.expired(len(working) if linking else time.monotonic())
            if broken_polls > BROKEN_LINK_POLLS or stalled:
                raise Failed(
                    f"{link_failure(links)}. Run `disagg doctor` on their nodes, and check UCX_TLS and UCX_NET_DEVICES."
                )
            await asyncio.sleep(POLL_SECONDS)

        for link in links:
            if link["warning"]:
                log.warning(link["warning"])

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

    def links(self) -> list[LinkStatus]:
        return describe_links(self.routers.report.get("links", ()), (instance.plan for instance in self.instances))

    def check(self) -> None:
        """Raises once the deployment can never serve again. It only reads, so any thread may call it."""
        routers = self.routers.services
        if self.launched and all(router.phase is ServicePhase.FAILED for router in routers):
            raise Failed(
                f"The router cannot start again: {routers[0].last_error}. See `{self._logs_command('router')}`."
            )
        for task in self._loop_tasks:
            if task.done():
                task.result()  # raises whatever ended the loop

    async def end_requests(self) -> None:
        """Gives an error to each request that has outlasted the drain. `disagg down` reads their number."""
        record = self.context.record
        record.requests_cut_off = await self.routers.end_requests()
        if record.requests_cut_off:
            log.warning(record.describe_cut_off())
            with suppress(Refused):
                record.save()

    async def close(self) -> None:
        for task in self._loop_tasks:
            task.cancel()
        self.routers.port.close()
        await run_all(service.close() for service in (*self.routers.services, *self.instances))
        await asyncio.gather(*self._removals)


def _display_order(instance: InstanceService) -> tuple[bool, int, str]:
    return instance.plan.section != "prefill", len(instance.name), instance.name

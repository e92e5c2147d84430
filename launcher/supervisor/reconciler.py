"""Decides how to bring a deployment to the state that is wanted. Everything here is pure: no Ray, no clock, no I/O.

A command, such as `apply`, only sets one `DesiredState` after another. The supervisor's loop observes the
`ActualState`, asks `next_actions` what to do, and does it.

As in Kubernetes, an instance has a uid that is never reused, whereas its name can change or pass to another instance.
A new uid in the desired state means new processes. A new plan under the same uid means a new name or role, in place.
An instance that is moved off a lost node keeps its uid: its desired and its actual plan change together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from launcher.planning import ResolvedConfig
from topology.inventory import NodeGpu
from topology.plan import InstancePlan

ROUTER_UID = 0  # the first router's; the other routers count down from it, and instances count up
MAX_BACKOFF_SECONDS = 10
UNLINKED_SECONDS = 60  # how long a ready instance may go without a working link


class ServicePhase(Enum):
    """Where a service, which is the router or an instance, is in its life."""

    PENDING = auto()  # it has never been started
    STARTING = auto()
    READY = auto()
    DRAINING = auto()  # it finishes its requests, and gets no new ones
    STOPPING = auto()  # it has failed, or must start afresh, and its processes are being killed
    STOPPED = auto()  # it has no processes
    FAILED = auto()  # it will not be restarted
    TERMINATING = auto()  # it is being removed, but may still hold its GPUs


@dataclass(frozen=True)
class ServiceStatus:
    phase: ServicePhase
    seconds_in_phase: float = 0.0
    failures: int = 0  # in a row
    has_served: bool = False  # whether it has ever been ready
    failed_starts: int = 0  # the latest failures in a row that came before it was ready


@dataclass(frozen=True)
class InstanceSpec:
    plan: InstancePlan
    version: int  # of the model; only instances of one version work together
    resolved: ResolvedConfig = field(compare=False, repr=False)  # the options that its processes start with


Specs = Mapping[int, InstanceSpec]  # by uid


@dataclass(frozen=True)
class ObservedInstance:
    spec: InstanceSpec
    status: ServiceStatus
    drained: bool = False  # the router knows that it is draining, and has no request on it
    unlinked_seconds: float = 0.0  # for how long it has been ready while the router could not use it
    pinned_gpus: frozenset[NodeGpu] = frozenset()  # where its processes keep a dead peer's KV cache allocated
    movable: bool = True  # if it were stopped now, the router would move its requests

    @property
    def plan(self) -> InstancePlan:
        return self.spec.plan


@dataclass(frozen=True)
class ActualState:
    routers: Sequence[ServiceStatus]
    instances: Mapping[int, ObservedInstance]  # by uid
    lost_nodes: frozenset[str] = frozenset()
    busy_versions: frozenset[int] = frozenset()  # those that requests may still be bound to


@dataclass(frozen=True)
class DesiredState:
    instances: Specs
    max_restarts: int
    drain_timeout: float
    trial_version: int | None = None  # a new one, which gets no requests until it is known to work

    @property
    def versions(self) -> set[int]:
        return {spec.version for spec in self.instances.values()}

    def admits(self, version: int) -> bool:
        """Whether new requests may be bound to it."""
        return version in self.versions and version != self.trial_version


class ActionKind(Enum):
    CREATE = auto()  # add an instance, as PENDING
    START = auto()  # start a service's processes, for the first time or again
    GIVE_UP = auto()
    STOP_UNLINKED = auto()  # kill an instance that has no working link; this counts as a failure
    STOP_PINNING = auto()  # kill an instance to free its `pinned_gpus`; this does not
    STOP_LOST = auto()  # stop waiting for an instance that has a rank on a lost node
    MOVE = auto()  # plan a stopped instance again on the nodes that are left, or give it up if it does not fit
    DRAIN = auto()
    CHANGE_ROLE = auto()  # take the desired plan, keep the processes, and stop draining
    REMOVE = auto()


class ReconcileAction(NamedTuple):
    kind: ActionKind
    uid: int


def next_actions(desired: DesiredState, actual: ActualState) -> list[ReconcileAction]:
    """What can be done now, with at most one action for each service. Empty if nothing can, or nothing needs to be.

    Removals finish before roles change, and both finish before instances are created. So an instance never takes
    a name, a GPU or host memory that another still holds. Restarts wait for none of this.
    """
    removing = any(uid not in desired.instances for uid in actual.instances)
    holders = {instance.plan.name: uid for uid, instance in actual.instances.items()}
    kinds = {
        ROUTER_UID - index: _keep_running(router, may_restart_router(router, desired.max_restarts))
        for index, router in enumerate(actual.routers)
    }
    # A request cannot move to another version. So one that ends keeps every instance until its last request has.
    finishing = actual.busy_versions - desired.versions
    for uid, instance in actual.instances.items():
        if instance.spec.version in finishing and instance.status.has_served:
            kinds[uid] = _keep_running(instance.status, may_restart(instance.status, desired.max_restarts))
        else:
            spec = desired.instances.get(uid)
            name_is_taken = spec is not None and holders.get(spec.plan.name, uid) != uid
            kinds[uid] = _instance_action(desired, spec, instance, must_wait=removing or name_is_taken)

    # Recovery overrides those actions. Where several kinds of it apply to one instance, the last wins.
    unchanged = {uid: each for uid, each in actual.instances.items() if desired.instances.get(uid) == each.spec}
    kinds |= _restart_unlinked(unchanged)
    kinds |= _free_pinned_gpus(desired, actual, unchanged)
    kinds |= _leave_lost_nodes(desired, unchanged, actual.lost_nodes)

    if len(unchanged) == len(actual.instances):
        kinds |= {uid: ActionKind.CREATE for uid in desired.instances if uid not in actual.instances}
    return [ReconcileAction(kind, uid) for uid, kind in kinds.items() if kind]


def _instance_action(
    desired: DesiredState, spec: InstanceSpec | None, instance: ObservedInstance, must_wait: bool
) -> ActionKind | None:
    """`spec` is the desired one, or None if the instance must go. `must_wait` puts a new name or role off."""
    status = instance.status
    restartable = may_restart(status, desired.max_restarts)
    if status.phase is ServicePhase.TERMINATING:
        return None
    if spec == instance.spec:
        if status.phase is ServicePhase.DRAINING:  # for a change that is no longer wanted
            return ActionKind.CHANGE_ROLE
        return _keep_running(status, restartable)

    only_renamed = spec is not None and replace(spec.plan, name=instance.plan.name) == instance.plan
    if status.phase is ServicePhase.READY and not only_renamed:
        return ActionKind.DRAIN
    if _is_still_draining(desired, instance):
        return None
    if spec is None:
        return ActionKind.REMOVE
    if must_wait:
        return _keep_running(status, restartable)
    return ActionKind.CHANGE_ROLE


def _is_still_draining(desired: DesiredState, instance: ObservedInstance) -> bool:
    """After the timeout, the router moves the remaining requests, as it does when an instance dies."""
    timed_out = instance.movable and instance.status.seconds_in_phase >= desired.drain_timeout
    return instance.status.phase is ServicePhase.DRAINING and not instance.drained and not timed_out


def _keep_running(status: ServiceStatus, restartable: bool) -> ActionKind | None:
    if status.phase is ServicePhase.PENDING:
        return ActionKind.START
    if status.phase is not ServicePhase.STOPPED:
        return None
    if not restartable:
        return ActionKind.GIVE_UP
    if status.seconds_in_phase >= backoff_seconds(status.failures):
        return ActionKind.START
    return None


def _restart_unlinked(instances: Mapping[int, ObservedInstance]) -> dict[int, ActionKind | None]:
    """Either end may be to blame for a dead link. So the instances take turns, and the newest goes first."""
    unlinked = {
        uid: instance.status
        for uid, instance in instances.items()
        if instance.status.phase is ServicePhase.READY and instance.unlinked_seconds >= UNLINKED_SECONDS
    }
    if not unlinked:
        return {}
    suspect = min(unlinked, key=lambda uid: (unlinked[uid].failures, unlinked[uid].seconds_in_phase))
    return {suspect: ActionKind.STOP_UNLINKED}


def _free_pinned_gpus(
    desired: DesiredState, actual: ActualState, wanted: Mapping[int, ObservedInstance]
) -> dict[int, ActionKind | None]:
    """An instance does not start on a pinned GPU. It waits while those that pin the GPU drain and restart.

    `wanted` are the instances that already have their desired spec.
    """
    pinned = {gpu for instance in actual.instances.values() for gpu in instance.pinned_gpus}
    if not pinned:
        return {}
    blocked = {uid for uid, each in wanted.items() if _is_due_to_start(desired, each) and pinned & each.plan.node_gpus}
    needed = {gpu for uid in blocked for gpu in wanted[uid].plan.node_gpus}

    # While requests can still be served, one instance restarts at a time.
    ready_roles = {each.plan.role for each in wanted.values() if each.status.phase is ServicePhase.READY}
    serving = {"prefill", "decode"} <= ready_roles
    settled = (ServicePhase.READY, ServicePhase.FAILED)
    must_wait = any(each.status.phase not in settled for uid, each in wanted.items() if uid not in blocked)

    # A planned start can wait for every request. One that ends an outage waits only for the drain's timeout.
    planned = all(wanted[uid].status.phase is ServicePhase.PENDING for uid in blocked)

    kinds: dict[int, ActionKind | None] = dict.fromkeys(blocked)
    for uid, instance in wanted.items():
        if not instance.pinned_gpus & needed:
            continue
        if instance.status.phase is ServicePhase.DRAINING:
            still_draining = _is_still_draining(desired, instance if planned else replace(instance, movable=True))
            kinds[uid] = None if still_draining else ActionKind.STOP_PINNING
        elif instance.status.phase is ServicePhase.READY and not (serving and must_wait):
            kinds[uid] = ActionKind.DRAIN
            must_wait = True
    return kinds


def _is_due_to_start(desired: DesiredState, instance: ObservedInstance) -> bool:
    status = instance.status
    if status.phase is ServicePhase.STOPPED:
        return may_restart(status, desired.max_restarts)
    return status.phase is ServicePhase.PENDING


def _leave_lost_nodes(
    desired: DesiredState, instances: Mapping[int, ObservedInstance], lost_nodes: frozenset[str]
) -> dict[int, ActionKind | None]:
    kinds: dict[int, ActionKind | None] = {}
    for uid, instance in instances.items():
        if lost_nodes.isdisjoint(instance.plan.nodes):
            continue
        match instance.status.phase:
            case ServicePhase.STARTING | ServicePhase.READY | ServicePhase.DRAINING:
                kinds[uid] = ActionKind.STOP_LOST
            case ServicePhase.PENDING:
                kinds[uid] = ActionKind.MOVE
            case ServicePhase.STOPPED:  # its count of failures says nothing: each start on the lost node added one
                movable = instance.status.has_served and desired.max_restarts > 0
                kinds[uid] = ActionKind.MOVE if movable else ActionKind.GIVE_UP
    return kinds


def may_restart(status: ServiceStatus, max_restarts: int) -> bool:
    """An instance that fails at its first start is not restarted: it would only fail in the same way."""
    return status.has_served and status.failures <= max_restarts


def may_restart_router(status: ServiceStatus, max_restarts: int) -> bool:
    """Giving the last router up ends the deployment. So only failed starts count, which no client can cause."""
    return status.has_served and status.failed_starts <= max_restarts


def backoff_seconds(failures: int) -> int:
    """0, 1, 3, 7, and then the maximum."""
    return min((1 << max(0, failures - 1)) - 1, MAX_BACKOFF_SECONDS)

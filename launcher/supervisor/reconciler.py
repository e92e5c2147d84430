"""Decides how to bring a deployment to its desired state. Everything here is pure: no Ray, no clock, no I/O.

A command such as `apply` only sets one `DesiredState` after another. The supervisor's loop observes the `ActualState`,
asks `next_actions` what to do, and does it.

As in Kubernetes, an instance has a uid that is never reused, while its name can change or go to another instance. A new
uid in the desired state means new processes. A new spec under the same uid means a new name, role, cache or
weights, with no restart.
An instance that is moved off a lost node keeps its uid, because its desired and its actual plan change together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from disagg.router.status import InstanceState
from disagg.settings import AWAKE, Residency
from launcher.supervisor.target import Target
from topology.inventory import NodeGpu
from topology.plan import InstancePlan

ROUTER_UID = 0  # the first router's uid; other routers count down from it, and instances count up
MAX_BACKOFF_SECONDS = 10
UNLINKED_SECONDS = 60  # how long a ready instance may go without a working link


@dataclass(frozen=True)
class ServiceStatus:
    """The actual state of a service, which is a router or an instance."""

    state: InstanceState
    seconds_in_state: float = 0.0
    failures: int = 0  # consecutive failures
    has_served: bool = False  # whether it has ever been ready
    failed_starts: int = 0  # consecutive starts that failed before it became ready


@dataclass(frozen=True)
class InstanceSpec:
    plan: InstancePlan
    target: Target  # the options and the model version that its processes run with
    options: object = field(init=False, repr=False)  # those of the target that concern this instance

    def __post_init__(self) -> None:
        section, target = self.plan.section, self.target
        options = target.backend.instance_options(section), target.resolved.batch_limits[section]
        object.__setattr__(self, "options", options)

    @property
    def version(self) -> int:
        return self.target.version


Specs = Mapping[int, InstanceSpec]  # by uid


@dataclass(frozen=True)
class ObservedInstance:
    spec: InstanceSpec
    status: ServiceStatus
    drained: bool = False  # the routers know that it is draining, and have no request on it
    unlinked_seconds: float = 0.0  # how long it has been ready but unusable by the routers
    pinned_gpus: frozenset[NodeGpu] = frozenset()  # where its processes keep a dead peer's KV cache allocated
    movable: bool = True  # if it stopped now, the routers would resume its requests elsewhere

    @property
    def plan(self) -> InstancePlan:
        return self.spec.plan


@dataclass(frozen=True)
class PauseState:
    """How far a trainer or `disagg sleep` has stopped the deployment. Each field is set only after those above it."""

    holds_requests: bool = False  # the routers send no request to an engine
    num_aborts: int = 0
    is_suspended: bool = False  # the engines have handed their requests back, and open no links
    residency: Residency = AWAKE

    @property
    def is_draining(self) -> bool:
        return self.holds_requests and not self.is_suspended


@dataclass(frozen=True)
class ActualState:
    routers: Sequence[ServiceStatus]
    instances: Mapping[int, ObservedInstance]  # by uid
    lost_nodes: frozenset[str] = frozenset()
    busy_versions: frozenset[int] = frozenset()  # versions that may still have unfinished requests
    is_suspended: bool = False  # a new engine could open no link, and a trainer may have its GPU


@dataclass(frozen=True)
class DesiredState:
    """What should run. All of the supervisor reads the deployment's config from here."""

    target: Target
    instances: Specs
    rollback_target: Target | None = None  # set while a change is in progress
    trial_version: int | None = None  # a new version that gets no requests until its first instances work
    serves_alone: bool = False  # during an update in place, a role whose version lacks the other does both jobs

    @classmethod
    def at_launch(cls, target: Target) -> Self:
        specs = (InstanceSpec(plan, target) for plan in target.resolved.plan.instances)
        return cls(target, dict(enumerate(specs, ROUTER_UID + 1)))

    @property
    def in_force(self) -> Target:
        """The target of the last change that succeeded, or of the launch."""
        return self.rollback_target or self.target

    @property
    def versions(self) -> set[int]:
        return {spec.version for spec in self.instances.values()}

    def admits(self, version: int) -> bool:
        """Whether new requests may use this version."""
        return version in self.versions and version != self.trial_version


class ActionKind(Enum):
    CREATE = auto()  # add an instance, as PENDING
    START = auto()  # start a service's processes, for the first time or again
    GIVE_UP = auto()  # mark it FAILED
    STOP_UNLINKED = auto()  # kill an instance that has no working link; this counts as a failure
    STOP_PINNING = auto()  # kill an instance to free its `pinned_gpus`; this does not count as one
    STOP_LOST = auto()  # stop waiting for an instance that has a rank on a lost node
    MOVE = auto()  # place a stopped instance on the remaining nodes, or give up if it does not fit
    DRAIN = auto()
    CHANGE_ROLE = auto()  # take the desired spec, keep the processes, and stop draining
    REMOVE = auto()


class ReconcileAction(NamedTuple):
    kind: ActionKind
    uid: int


def next_actions(desired: DesiredState, actual: ActualState) -> list[ReconcileAction]:
    """The actions that are possible now, at most one for each service.

    Removals finish before roles change, and both finish before instances are created. So an instance never takes
    a name, a GPU or host memory that another still holds. Restarts do not wait for any of this.
    """
    removing = any(uid not in desired.instances for uid in actual.instances)
    holders = {instance.plan.name: uid for uid, instance in actual.instances.items()}
    kinds = {
        ROUTER_UID - index: _keep_running(router, _may_restart_router(desired, router))
        for index, router in enumerate(actual.routers)
    }
    # A request cannot move to another version. So an old version keeps its instances until its last request ends.
    finishing = actual.busy_versions - desired.versions
    for uid, instance in actual.instances.items():
        if instance.spec.version in finishing and instance.status.has_served:
            kinds[uid] = _keep_running(instance.status, _may_restart(desired, instance.status))
        else:
            spec = desired.instances.get(uid)
            name_is_taken = spec is not None and holders.get(spec.plan.name, uid) != uid
            kinds[uid] = _instance_action(desired, spec, instance, must_wait=removing or name_is_taken)

    # Recovery actions override the ones above. If several apply to one instance, the last wins.
    unchanged = {uid: each for uid, each in actual.instances.items() if desired.instances.get(uid) == each.spec}
    kinds |= _restart_unlinked(unchanged)
    kinds |= _free_pinned_gpus(desired, actual, unchanged)
    kinds |= _leave_lost_nodes(desired, unchanged, actual.lost_nodes)

    if actual.is_suspended:
        postponed = (ActionKind.START, ActionKind.STOP_UNLINKED)
        kinds = {uid: kind for uid, kind in kinds.items() if uid <= ROUTER_UID or kind not in postponed}
    if len(unchanged) == len(actual.instances):
        kinds |= {uid: ActionKind.CREATE for uid in desired.instances if uid not in actual.instances}
    return [ReconcileAction(kind, uid) for uid, kind in kinds.items() if kind]


def _instance_action(
    desired: DesiredState, spec: InstanceSpec | None, instance: ObservedInstance, must_wait: bool
) -> ActionKind | None:
    """`spec` is the desired spec, or None if the instance must go. `must_wait` postpones a new name or role."""
    status = instance.status
    restartable = _may_restart(desired, status)
    if status.state is InstanceState.TERMINATING:
        return None
    if spec == instance.spec:
        if status.state is InstanceState.DRAINING:  # it was draining for a change that has been rolled back
            return ActionKind.CHANGE_ROLE
        return _keep_running(status, restartable)

    only_renamed = spec is not None and replace(spec, plan=replace(spec.plan, name=instance.plan.name)) == instance.spec
    if status.state is InstanceState.READY and not only_renamed:
        return ActionKind.DRAIN
    if _is_still_draining(desired, instance):
        return None
    if spec is None:
        return ActionKind.REMOVE
    if must_wait or status.state is InstanceState.STOPPING:  # its failure must not count against the new spec
        return _keep_running(status, restartable)
    return ActionKind.CHANGE_ROLE


def _is_still_draining(desired: DesiredState, instance: ObservedInstance) -> bool:
    """After the timeout, the routers resume the remaining requests elsewhere, as they do when an instance dies."""
    timed_out = instance.movable and instance.status.seconds_in_state >= desired.target.config.drain_timeout
    return instance.status.state is InstanceState.DRAINING and not instance.drained and not timed_out


def _keep_running(status: ServiceStatus, restartable: bool) -> ActionKind | None:
    if status.state is InstanceState.PENDING:
        return ActionKind.START
    if status.state is not InstanceState.STOPPED:
        return None
    if not restartable:
        return ActionKind.GIVE_UP
    if status.seconds_in_state >= backoff_seconds(status.failures):
        return ActionKind.START
    return None


def _restart_unlinked(instances: Mapping[int, ObservedInstance]) -> dict[int, ActionKind | None]:
    """Either end of a dead link may be at fault. So restart them alternately, beginning with the newest."""
    unlinked = {
        uid: instance.status
        for uid, instance in instances.items()
        if instance.status.state is InstanceState.READY and instance.unlinked_seconds >= UNLINKED_SECONDS
    }
    if not unlinked:
        return {}
    suspect = min(unlinked, key=lambda uid: (unlinked[uid].failures, unlinked[uid].seconds_in_state))
    return {suspect: ActionKind.STOP_UNLINKED}


def _free_pinned_gpus(
    desired: DesiredState, actual: ActualState, wanted: Mapping[int, ObservedInstance]
) -> dict[int, ActionKind | None]:
    """An instance cannot start on a pinned GPU, so it waits while the instances that pin the GPU drain and restart.

    `wanted` are the instances that already have their desired spec.
    """
    pinned = {gpu for instance in actual.instances.values() for gpu in instance.pinned_gpus}
    if not pinned:
        return {}
    blocked = {uid for uid, each in wanted.items() if _is_due_to_start(desired, each) and pinned & each.plan.node_gpus}
    needed = {gpu for uid in blocked for gpu in wanted[uid].plan.node_gpus}

    # As long as requests can be served, restart only one instance at a time.
    ready_roles = {each.plan.role for each in wanted.values() if each.status.state is InstanceState.READY}
    serving = {"prefill", "decode"} <= ready_roles
    settled = (InstanceState.READY, InstanceState.FAILED)
    must_wait = any(each.status.state not in settled for uid, each in wanted.items() if uid not in blocked)

    # A planned start can wait for all requests to finish. A restart after a crash waits only for the drain timeout.
    planned = all(wanted[uid].status.state is InstanceState.PENDING for uid in blocked)

    kinds: dict[int, ActionKind | None] = dict.fromkeys(blocked)
    for uid, instance in wanted.items():
        if not instance.pinned_gpus & needed:
            continue
        if instance.status.state is InstanceState.DRAINING:
            still_draining = _is_still_draining(desired, instance if planned else replace(instance, movable=True))
            kinds[uid] = None if still_draining else ActionKind.STOP_PINNING
        elif instance.status.state is InstanceState.READY and not (serving and must_wait):
            kinds[uid] = ActionKind.DRAIN
            must_wait = True
    return kinds


def _is_due_to_start(desired: DesiredState, instance: ObservedInstance) -> bool:
    status = instance.status
    if status.state is InstanceState.STOPPED:
        return _may_restart(desired, status)
    return status.state is InstanceState.PENDING


def _leave_lost_nodes(
    desired: DesiredState, instances: Mapping[int, ObservedInstance], lost_nodes: frozenset[str]
) -> dict[int, ActionKind | None]:
    kinds: dict[int, ActionKind | None] = {}
    for uid, instance in instances.items():
        if lost_nodes.isdisjoint(instance.plan.nodes):
            continue
        match instance.status.state:
            case InstanceState.STARTING | InstanceState.READY | InstanceState.DRAINING:
                kinds[uid] = ActionKind.STOP_LOST
            case InstanceState.PENDING:
                kinds[uid] = ActionKind.MOVE
            case InstanceState.STOPPED:  # ignore its failure count, which each start on the lost node increased
                movable = instance.status.has_served and desired.target.config.max_restarts > 0
                kinds[uid] = ActionKind.MOVE if movable else ActionKind.GIVE_UP
    return kinds


def _may_restart(desired: DesiredState, status: ServiceStatus) -> bool:
    """An instance whose first start fails is not restarted, since it would only fail in the same way."""
    return status.has_served and status.failures <= desired.target.config.max_restarts


def _may_restart_router(desired: DesiredState, status: ServiceStatus) -> bool:
    """Losing the last router ends the deployment. So only failed starts count, which no client can cause."""
    return status.has_served and status.failed_starts <= desired.target.config.max_restarts


def backoff_seconds(failures: int) -> int:
    """0, 1, 3, 7, and then the maximum."""
    return min((1 << max(0, failures - 1)) - 1, MAX_BACKOFF_SECONDS)

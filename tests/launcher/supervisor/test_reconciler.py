"""The reconciler's decisions, against a simulated deployment in which anything can fail at any time."""

from dataclasses import replace
from functools import cache
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.router.status import InstanceState
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.supervisor.reconciler import (
    ROUTER_UID,
    UNLINKED_SECONDS,
    ActionKind,
    ActualState,
    DesiredState,
    InstanceSpec,
    ObservedInstance,
    ServiceStatus,
    next_actions,
)
from launcher.supervisor.replanning import plan_move
from launcher.supervisor.rolling_update import plan_rolling_update
from launcher.supervisor.target import Target
from topology.errors import Refused
from topology.inventory import Gpu, Inventory, Node

EIGHT = Inventory((Node("a", tuple(Gpu(index) for index in range(8))),))
MAX_RESTARTS = 2
DRAIN_TIMEOUT = 30
LAYOUTS = {
    "roles change in place": {"prefill": {"instances": 2}, "decode": {"instances": 2}},
    "roles differ": {"prefill": {"tp": 2}, "decode": {"instances": 2}},
    "colocated": {"colocated": True},
}


@cache
def resolved(layout="roles change in place", max_restarts=MAX_RESTARTS):
    options = LAYOUTS[layout] | {"max_restarts": max_restarts, "drain_timeout": DRAIN_TIMEOUT}
    return resolve(load_config(None, options), trust_hardware=True, inventory=EIGHT)


def desired_state(specs, max_restarts=MAX_RESTARTS):
    return DesiredState(Target(resolved(max_restarts=max_restarts)), specs)


class SimulatedDeployment:
    """Does what the supervisor and its services do, and checks each action before it applies it."""

    def __init__(self, layout):
        self.config = resolved(layout)
        self.desired = DesiredState.at_launch(Target(self.config))
        self.uids = count(max(self.desired.instances) + 1)
        self.statuses = {ROUTER_UID: ServiceStatus(InstanceState.PENDING)}
        self.specs = {}
        self.drained = set()

    @property
    def plans(self):
        return {uid: spec.plan for uid, spec in self.specs.items()}

    def actions(self):
        instances = {
            uid: ObservedInstance(spec, self.statuses[uid], uid in self.drained) for uid, spec in self.specs.items()
        }
        return next_actions(self.desired, ActualState([self.statuses[ROUTER_UID]], instances))

    def enter(self, uid, state, **changes):
        self.statuses[uid] = replace(self.statuses[uid], state=state, seconds_in_state=0, **changes)
        self.drained.discard(uid)

    def pick(self, index):
        return list(self.statuses)[index % len(self.statuses)]

    def act(self, index):
        """Any of the actions that are offered must be safe, not only the first."""
        actions = self.actions()
        assert len({action.uid for action in actions}) == len(actions)
        if actions:
            self.apply(*actions[index % len(actions)])
        names = [plan.name for plan in self.plans.values()]
        gpus = [gpu for plan in self.plans.values() for gpu in plan.gpus]
        assert len(set(names)) == len(names) and len(set(gpus)) == len(gpus)

    def apply(self, kind, uid):
        status = self.statuses.get(uid)
        wanted = self.desired.instances.get(uid)
        if kind is ActionKind.CREATE:
            assert status is None
            self.specs[uid] = wanted
            self.statuses[uid] = ServiceStatus(InstanceState.PENDING)
        elif kind is ActionKind.START:
            assert wanted or uid == ROUTER_UID
            if status.state is not InstanceState.PENDING:
                assert status.state is InstanceState.STOPPED and status.has_served
                assert uid == ROUTER_UID or status.failures <= MAX_RESTARTS
                assert status.seconds_in_state >= min(status.failures - 1, 10)
            self.enter(uid, InstanceState.STARTING)
        elif kind is ActionKind.GIVE_UP:
            assert status.state is InstanceState.STOPPED
            assert not status.has_served or status.failures > MAX_RESTARTS
            self.enter(uid, InstanceState.FAILED)
        elif kind is ActionKind.DRAIN:
            assert status.state is InstanceState.READY and wanted != self.specs[uid]
            self.enter(uid, InstanceState.DRAINING)
        elif kind is ActionKind.REMOVE:
            assert wanted is None and not self.has_requests(uid)
            self.enter(uid, InstanceState.TERMINATING)
        else:
            assert wanted.plan.ranks == self.plans[uid].ranks
            assert wanted == self.specs[uid] or not self.has_requests(uid)
            self.specs[uid] = wanted
            if status.state is InstanceState.DRAINING:
                self.enter(uid, InstanceState.READY)

    def has_requests(self, uid):
        status = self.statuses[uid]
        if status.state is InstanceState.DRAINING:
            return uid not in self.drained and status.seconds_in_state < DRAIN_TIMEOUT
        return status.state is InstanceState.READY

    def advance(self, index):
        """One service finishes whatever it is doing in the background."""
        uid = self.pick(index)
        state = self.statuses[uid].state
        if state is InstanceState.STARTING:
            self.enter(uid, InstanceState.READY, has_served=True)
        elif state is InstanceState.STOPPING:
            self.enter(uid, InstanceState.STOPPED)
        elif state is InstanceState.TERMINATING:
            del self.statuses[uid], self.specs[uid]

    def finish_requests(self, index):
        uid = self.pick(index)
        if self.statuses[uid].state is InstanceState.DRAINING:
            self.drained.add(uid)

    def crash(self, index):
        uid = self.pick(index)
        status = self.statuses[uid]
        if status.state in (InstanceState.STARTING, InstanceState.READY, InstanceState.DRAINING):
            self.enter(uid, InstanceState.STOPPING, failures=status.failures + 1)

    def wait(self, seconds):
        for uid, status in self.statuses.items():
            self.statuses[uid] = replace(status, seconds_in_state=status.seconds_in_state + seconds)

    def scale(self, index):
        self.resize(*divmod(index, 6))

    def resize(self, prefill, decode):
        gone = (InstanceState.FAILED, InstanceState.TERMINATING)
        running = {uid: spec for uid, spec in self.specs.items() if self.statuses[uid].state not in gone}
        try:
            target = Target(self.config).with_counts({"prefill": prefill, "decode": decode})
            [specs] = plan_rolling_update(target, running, EIGHT, self.uids)
        except Refused:
            return
        assert sorted(spec.plan.section for spec in specs.values()) == ["decode"] * decode + ["prefill"] * prefill
        self.desired = replace(self.desired, instances=specs)

    def settle(self, _=None):
        """No more failures and no more commands. Requests never finish, so each drain must time out."""
        for _ in range(6):
            for _ in range(40):
                self.act(0)
            for index in reversed(range(len(self.statuses))):
                self.advance(index)
            self.wait(DRAIN_TIMEOUT)


EVENT_NAMES = ["act"] * 5 + ["advance"] * 3 + ["crash", "crash", "scale", "wait", "finish_requests", "settle"]
EVENTS = st.lists(st.tuples(st.sampled_from(EVENT_NAMES), st.integers(0, 35)), min_size=20, max_size=120)


@settings(max_examples=150)
@given(st.sampled_from(list(LAYOUTS)), EVENTS)
def test_every_action_is_safe_and_the_desired_state_is_reached(layout, events):
    deployment = SimulatedDeployment(layout)
    for name, number in events:
        getattr(deployment, name)(number)
    deployment.settle()
    assert deployment.actions() == []
    assert deployment.specs == deployment.desired.instances
    assert {status.state for status in deployment.statuses.values()} <= {InstanceState.READY, InstanceState.FAILED}


@pytest.mark.parametrize(("failures", "seconds"), [(1, 0), (2, 1), (3, 3), (4, 7), (5, 10), (9, 10)])
def test_restarts_back_off(failures, seconds):
    def actions_after(waited):
        router = ServiceStatus(InstanceState.STOPPED, waited, failures, has_served=True)
        return next_actions(desired_state({}, 9), ActualState([router], {}))

    assert actions_after(seconds - 0.1) == []
    assert actions_after(seconds) == [(ActionKind.START, ROUTER_UID)]


def test_a_restart_does_not_wait_for_another_instance_to_drain():
    deployment = SimulatedDeployment("roles change in place")
    deployment.settle()
    deployment.resize(prefill=2, decode=1)
    deployment.act(0)
    deployment.crash(1)
    deployment.advance(1)
    assert deployment.statuses[4].state is InstanceState.DRAINING
    assert deployment.actions() == [(ActionKind.START, 1)]


def test_a_change_of_role_waits_until_its_new_name_is_free():
    deployment = SimulatedDeployment("roles change in place")
    deployment.settle()
    deployment.enter(4, InstanceState.FAILED)
    deployment.resize(prefill=1, decode=2)
    assert deployment.desired.instances[2].plan.name == deployment.plans[4].name
    assert deployment.actions() == [(ActionKind.DRAIN, 2), (ActionKind.REMOVE, 4)]
    deployment.act(0)
    deployment.act(0)
    deployment.finish_requests(2)
    assert deployment.actions() == []
    deployment.advance(4)
    assert deployment.actions() == [(ActionKind.CHANGE_ROLE, 2)]


@pytest.mark.parametrize(("failed_starts", "kind"), [(MAX_RESTARTS, ActionKind.START), (3, ActionKind.GIVE_UP)])
def test_the_router_is_given_up_only_if_it_cannot_start(failed_starts, kind):
    router = ServiceStatus(InstanceState.STOPPED, 10, failures=1000, has_served=True, failed_starts=failed_starts)
    assert next_actions(desired_state({}), ActualState([router], {})) == [(kind, ROUTER_UID)]


READY = ServiceStatus(InstanceState.READY, 1000, has_served=True)
STOPPED = ServiceStatus(InstanceState.STOPPED, 0, failures=1, has_served=True)


def two_by_two():
    """Prefill has the uids 1 and 2, decode 3 and 4."""
    return dict(enumerate(resolved().plan.instances, 1))


def as_specs(plans, version=1):
    return {uid: InstanceSpec(plan, Target(resolved(), version)) for uid, plan in plans.items()}


def actions_if(changes, lost_nodes=(), max_restarts=MAX_RESTARTS, wanted=None, busy_versions=(1,)):
    """`changes` says, by uid, how an instance differs from one that serves."""
    specs = as_specs(two_by_two())
    instances = {uid: replace(ObservedInstance(spec, READY), **changes.get(uid, {})) for uid, spec in specs.items()}
    actual = ActualState([READY], instances, frozenset(lost_nodes), frozenset(busy_versions))
    desired = desired_state(wanted or specs, max_restarts)
    return {uid: kind for kind, uid in next_actions(desired, actual)}


def test_instances_without_a_link_are_restarted_in_turn():
    assert actions_if({1: {"unlinked_seconds": UNLINKED_SECONDS - 1}}) == {}
    unlinked = {"unlinked_seconds": UNLINKED_SECONDS}
    newer = replace(READY, seconds_in_state=UNLINKED_SECONDS)
    assert actions_if({1: unlinked, 3: unlinked | {"status": newer}}) == {3: ActionKind.STOP_UNLINKED}
    tried = replace(newer, failures=1)
    assert actions_if({1: unlinked, 3: unlinked | {"status": tried}}) == {1: ActionKind.STOP_UNLINKED}


def test_a_start_waits_for_its_pinned_gpu_and_the_readers_restart_one_at_a_time():
    pins = {"pinned_gpus": two_by_two()[1].node_gpus}
    dead = {"status": STOPPED}
    draining = pins | {"status": replace(READY, state=InstanceState.DRAINING, seconds_in_state=0)}
    starting = {"status": replace(READY, state=InstanceState.STARTING)}
    assert actions_if({1: dead, 3: pins, 4: pins}) == {3: ActionKind.DRAIN}
    assert actions_if({1: dead, 3: draining, 4: pins}) == {}
    assert actions_if({1: dead, 3: draining | {"drained": True}, 4: pins}) == {3: ActionKind.STOP_PINNING}
    assert actions_if({1: dead, 3: starting, 4: pins}) == {}
    assert actions_if({1: dead, 4: pins}) == {4: ActionKind.DRAIN}
    assert actions_if({1: dead}) == {1: ActionKind.START}


def test_readers_restart_together_if_nothing_serves_and_not_at_all_if_nothing_needs_the_gpu():
    pins = {"pinned_gpus": two_by_two()[1].node_gpus}
    failed = {"status": replace(STOPPED, state=InstanceState.FAILED)}
    assert actions_if({1: {"status": STOPPED}, 2: failed, 3: pins, 4: pins}) == dict.fromkeys((3, 4), ActionKind.DRAIN)
    assert actions_if({1: {"status": STOPPED}, 3: pins}, max_restarts=0) == {1: ActionKind.GIVE_UP}
    assert actions_if({2: {"status": STOPPED}, 3: pins}) == {2: ActionKind.START}


def test_instances_on_a_lost_node_are_stopped_and_moved():
    changes = {
        2: {"status": replace(STOPPED, failures=MAX_RESTARTS + 1)},
        3: {"status": replace(STOPPED, state=InstanceState.STOPPING)},
        4: {"status": replace(STOPPED, has_served=False)},
    }
    assert actions_if(changes, ["a"]) == {1: ActionKind.STOP_LOST, 2: ActionKind.MOVE, 4: ActionKind.GIVE_UP}
    assert actions_if({}, ["b"]) == {}


def test_a_moved_instance_keeps_its_name_and_takes_free_gpus():
    config = resolved("roles differ")
    lost, *others = config.plan.instances
    moved = plan_move(config, lost, others, Inventory((Node("b", (Gpu(0), Gpu(1))),)))
    assert (moved.name, moved.role, moved.node, moved.gpus) == ("prefill-0", "prefill", "b", (0, 1))
    with pytest.raises(Refused, match="Not enough GPUs"):
        plan_move(config, others[0], [moved], Inventory((Node("b", (Gpu(0), Gpu(1))),)))


def test_a_version_keeps_and_restarts_its_instances_until_its_last_request_has_ended():
    wanted = as_specs({uid + 4: plan for uid, plan in two_by_two().items()}, version=2)
    assert actions_if({}, wanted=wanted) == {}
    assert actions_if({3: {"status": STOPPED}}, wanted=wanted) == {3: ActionKind.START}
    assert actions_if({}, wanted=wanted, busy_versions=()) == dict.fromkeys((1, 2, 3, 4), ActionKind.DRAIN)


OVERDUE = replace(READY, state=InstanceState.DRAINING, seconds_in_state=DRAIN_TIMEOUT)


def test_a_drain_times_out_only_if_its_requests_can_move():
    wanted = as_specs({uid: plan for uid, plan in two_by_two().items() if uid != 4})
    assert actions_if({4: {"status": OVERDUE}}, wanted=wanted) == {4: ActionKind.REMOVE}
    assert actions_if({4: {"status": OVERDUE, "movable": False}}, wanted=wanted) == {}


def test_a_pinned_gpu_is_freed_at_the_cost_of_requests_only_after_a_crash():
    pinning = {"pinned_gpus": two_by_two()[1].node_gpus, "status": OVERDUE, "movable": False}
    assert actions_if({1: {"status": ServiceStatus(InstanceState.PENDING)}, 3: pinning}) == {}
    assert actions_if({1: {"status": STOPPED}, 3: pinning}) == {3: ActionKind.STOP_PINNING}


def test_a_new_name_needs_no_drain():
    plans = two_by_two()
    wanted = as_specs(plans | {4: replace(plans[4], name="decode-7")})
    assert actions_if({}, wanted=wanted) == {4: ActionKind.CHANGE_ROLE}


def test_a_crashed_instance_waits_for_the_wake_but_a_router_does_not():
    desired = DesiredState.at_launch(Target(resolved()))
    stopped = ServiceStatus(InstanceState.STOPPED, has_served=True)
    actual = ActualState([stopped], {uid: ObservedInstance(spec, stopped) for uid, spec in desired.instances.items()})
    assert {action.uid for action in next_actions(desired, actual)} == {ROUTER_UID, *desired.instances}
    assert next_actions(desired, replace(actual, is_suspended=True)) == [(ActionKind.START, ROUTER_UID)]

"""The autoscaler's policy, alone and against a simulated deployment whose queues and gaps follow from its size."""

import asyncio
import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.router.status import InstanceState, InstanceStats, InstanceStatus, RouterStatus
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.ray.router_actor import RouterReport
from launcher.supervisor.autoscaler import Autoscaler
from launcher.supervisor.autoscaling import UP_SECONDS, AutoscaleLimits, AutoscalePolicy, LoadSample
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.reconciler import DesiredState
from launcher.supervisor.target import Target
from topology.errors import Refused

LIMITS = AutoscaleLimits(
    bounds={"prefill": (1, 4), "decode": (1, 4)}, queued_tokens=32768, target_gap_ms=25, max_num_seqs=256,
    decode_dp=1, down_seconds=40, converts_in_place=True,
)  # fmt: skip
TWO_AND_TWO = {"prefill": 2, "decode": 2}
BUSY = dict(queued_tokens=2000, busy_prefills=1, kv_used=1, sequences=50, itl_ms=15)  # neither short nor spare


def proposed(limits=LIMITS, counts=TWO_AND_TWO, seconds=UP_SECONDS, **load):
    policy = AutoscalePolicy(limits)
    for time in range(seconds + 1):
        policy.observe(LoadSample(time, counts, **BUSY | load))
    return [(*each.counts.values(), each.reason) for each in policy.proposals(counts)]


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ({"queued_tokens": 80000}, (3, 2, "each prefill instance has 40,000 prompt tokens queued (over 32,768)")),
        ({"kv_used": 1.8}, (2, 3, "decode's KV cache is 90% full (over 85%)")),
        ({"sequences": 600}, (2, 3, "each decode engine has 300 sequences (over 256)")),
        ({"itl_ms": 30}, (2, 3, "the inter-token latency is 30 ms (over 25)")),
    ],
)
def test_each_signal_adds_an_instance_once_it_has_lasted(load, expected):
    assert proposed(**load) == [expected]
    assert proposed(seconds=UP_SECONDS - 1, **load) == []
    assert proposed(replace(LIMITS, bounds=dict.fromkeys(TWO_AND_TWO, (1, 2))), **load) == []


def test_a_high_inter_token_latency_counts_only_with_a_target_and_a_batch_to_divide():
    assert proposed(replace(LIMITS, target_gap_ms=None), itl_ms=99) == []
    assert proposed(itl_ms=99, sequences=2) == []


def test_a_spare_instance_changes_role_at_once_and_is_removed_only_after_the_delay():
    idle_prefill = {"queued_tokens": 0, "busy_prefills": 0}
    assert [each[:2] for each in proposed(kv_used=2, **idle_prefill)] == [(1, 3), (2, 3)]
    reloads = replace(LIMITS, converts_in_place=False)
    assert [each[:2] for each in proposed(reloads, kv_used=2, **idle_prefill)] == [(2, 3), (1, 3)]
    assert proposed(seconds=39, **idle_prefill) == []
    assert proposed(seconds=40, **idle_prefill) == [(1, 2, "prefill has been 0% busy for 40 s")]


@pytest.mark.parametrize(("kv_used", "is_spare"), [(0.4, False), (0.04, True)])
def test_decode_stays_at_the_rate_that_it_was_short_at_unless_the_sequences_have_shrunk(kv_used, is_spare):
    policy = AutoscalePolicy(LIMITS)
    for time in range(11):
        policy.observe(LoadSample(time, {"prefill": 1, "decode": 1}, kv_used=0.9, sequences=20, token_rate=1000))
    grown = {"prefill": 1, "decode": 2}
    for time in range(20, 61):
        policy.observe(LoadSample(time, grown, kv_used=kv_used, sequences=10, token_rate=1000))
    assert bool(policy.proposals(grown)) == is_spare


def ready(role, **stats):
    return InstanceStatus(f"{role}-0", role, InstanceState.READY, 1, queued_tokens=999, stats=InstanceStats(**stats))


def test_a_queue_that_a_full_decode_causes_is_not_held_against_prefill():
    full = {"total_blocks": 10, "running": 5, "waiting": 5}
    prefill = ready("prefill", **full)
    assert LoadSample.of(0, [prefill, ready("decode", **full)], 0, 0).queued_tokens == 0
    assert LoadSample.of(0, [prefill, ready("decode", free_blocks=5, **full)], 0, 0).queued_tokens == 999


@pytest.mark.parametrize(
    ("counts", "before", "after", "expected"),
    [
        ((2, 1), {"queued_tokens": 30000, "busy_prefills": 2}, {"kv_used": 0.95, "sequences": 50}, (1, 2)),
        ((1, 2), {"kv_used": 1.5, "sequences": 50}, {"queued_tokens": 50000, "busy_prefills": 1}, (2, 1)),
    ],
)
def test_a_sudden_shift_of_the_load_converts_an_instance_instead_of_adding_one(counts, before, after, expected):
    counts = dict(zip(TWO_AND_TWO, counts, strict=True))
    policy = AutoscalePolicy(LIMITS)
    for time in range(40):
        policy.observe(LoadSample(time, counts, **before if time < 20 else after))
        if proposals := policy.proposals(counts):
            break
    assert time > 20 and tuple(proposals[0].counts.values()) == expected


@dataclass
class Simulation:
    """Requests arrive at a set rate, whatever the answers' speed, which is the case that makes autoscalers flap."""

    gpus: int
    limits: AutoscaleLimits = LIMITS
    time: float = 0
    backlog: float = 0

    def __post_init__(self):
        self.policy = AutoscalePolicy(self.limits)
        self.counts = {"prefill": 1, "decode": 1}
        self.noise = random.Random(0)

    def sample(self, prefill_load, decode_load):
        """A load of 1 saturates one instance."""
        prefills, decodes = self.counts.values()
        self.backlog = min(max(0, self.backlog + 20000 * (prefill_load - prefills)), 50000 * prefills)
        chance_of_busy = 1 if self.backlog else prefill_load / prefills
        busy = sum(self.noise.random() < chance_of_busy for _ in range(prefills))
        utilization = min(decode_load / decodes, 0.95) * self.noise.uniform(0.97, 1.03)
        gap_ms = 5 / (1 - utilization)
        token_rate = 4000 * utilization * decodes
        sequences = token_rate * gap_ms / 1000
        queued = self.backlog + 1000 * busy
        return LoadSample(self.time, self.counts, queued, busy, sequences / 300, sequences, token_rate, gap_ms)

    def run(self, seconds, prefill_load, decode_load):
        """Returns when each change came, and the counts that it set."""
        changes = []
        start = self.time
        while self.time < start + seconds:
            self.time += 0.5
            self.policy.observe(self.sample(prefill_load, decode_load))
            fitting = [each for each in self.policy.proposals(self.counts) if sum(each.counts.values()) <= self.gpus]
            if fitting:
                self.counts = fitting[0].counts
                changes.append((self.time - start, tuple(self.counts.values())))
                self.time += 3
                self.policy.forget_samples()
        return changes


def test_it_follows_a_load_from_long_prompts_to_long_answers_and_back_within_a_minute():
    simulation = Simulation(gpus=4)
    for load, size in [((2.5, 0.2), (3, 1)), ((0.2, 2.2), (1, 3)), ((2.5, 0.2), (3, 1))]:
        changes = simulation.run(300, *load)
        assert len(changes) == 2 and changes[-1][0] < 60 and changes[-1][1] == size


LOADS = st.tuples(st.floats(0, 5), st.floats(0, 5))


@settings(max_examples=40)
@given(st.integers(2, 8), LOADS, LOADS, st.booleans())
def test_any_steady_load_gets_a_steady_size_within_the_bounds(gpus, earlier, load, in_place):
    simulation = Simulation(gpus, replace(LIMITS, converts_in_place=in_place))
    changes = simulation.run(100, *earlier) + simulation.run(300, *load)
    assert all(1 <= number <= 4 for _, counts in changes for number in counts)
    assert simulation.run(200, *load) == []


BOUNDS = {"prefill": {"max_instances": 2}, "decode": {"min_instances": 2, "max_instances": 3}}


def test_a_launch_begins_at_the_lower_bounds():
    config = load_config(None, {"autoscale": True} | BOUNDS)
    assert (config.prefill.instances, config.decode.instances) == (1, 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"colocated": True}, "--colocated"),
        ({"prefill": {"max_instances": 2, "instances": 3}}, "--prefill-instances 3 is outside"),
        ({"prefill": {"max_instances": 2, "min_instances": 3}}, "--prefill-min-instances 3 exceeds"),
    ],
)
def test_bounds_that_make_no_sense_are_refused(options, words):
    with pytest.raises(Refused, match=words):
        load_config(None, {"autoscale": True} | BOUNDS | options)


def test_no_load_is_sampled_while_the_launch_waits_for_a_link():
    """A change that followed from it would be refused, and that would end the launch."""
    report = RouterReport(RouterStatus(instances=[ready(role) for role in TWO_AND_TWO]))
    routers = SimpleNamespace(in_sync=True, fetch_report=AsyncMock(return_value=report))
    supervisor = SimpleNamespace(routers=routers, launched=False)
    autoscaler = Autoscaler(supervisor, SimpleNamespace(busy=False))
    assert [asyncio.run(autoscaler._sample()) for _ in range(2)] == [None, None]
    supervisor.launched = True
    assert asyncio.run(autoscaler._sample()).ready == {"prefill": 1, "decode": 1}


def test_every_proposal_is_tried_while_the_earlier_ones_do_not_fit():
    """The autoscaler must not take its own refused change for a user's change that is still running."""

    async def overload_both_roles():
        for time in range(UP_SECONDS + 1):
            sample = LoadSample(time, {"prefill": 1, "decode": 1}, queued_tokens=1e6, kv_used=1)
            autoscaler._sample = AsyncMock(return_value=sample)
            await autoscaler._step()

    bounds = {"max_instances": 2}
    config = load_config(None, {"device": "cpu", "autoscale": True, "prefill": bounds, "decode": bounds})
    desired = DesiredState.at_launch(Target(resolve(config, trust_hardware=True)))
    no_gpus = Mock(side_effect=Refused("No GPU is free."))
    supervisor = SimpleNamespace(launched=True, desired=desired, changing=nullcontext, free_hardware=no_gpus)
    queue = ChangeQueue(supervisor)
    autoscaler = Autoscaler(supervisor, queue)
    asyncio.run(overload_both_roles())
    assert [change.state for change in queue.changes.values()] == ["refused", "refused"]

"""Which prompts a step takes and how much of them, on a real scheduler with pretend devices."""

import random
from array import array
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams
from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.plan import Chunk, StepPlan, StepResult
from tests.disagg.scheduler.test_scheduler import make_scheduler

# Seconds: to read the weights, for each token once that is hidden, for each cached key, and for each query-key pair.
DEVICES = {"fast": (0.005, 21e-6, 45e-9, 1.3e-9), "slow": (0.011, 90e-6, 60e-9, 8e-9)}


class Engine:
    def __init__(self, device="fast", **options):
        options = dict(max_model_len=40_000, max_num_seqs=64, max_num_batched_tokens=16384) | options
        self.scheduler = make_scheduler(50_000, prefix_caching=False, **options)
        self.device, self.ids = DEVICES[device], iter(range(10_000))

    def add(self, length, max_tokens=1, **options):
        name = next(self.ids)
        params = SamplingParams(max_tokens, **options)
        self.scheduler.add_request(AddRequest(name, "", Prompt(array("i", [1] * length).tobytes()), length, params))
        return name

    def step(self):
        """The tokens of each sequence, and the seconds."""
        plan = self.scheduler.schedule()
        weights, token, key, pair = self.device
        seconds = max(weights, token * plan.num_tokens) + 0.1 * min(weights, token * plan.num_tokens)
        for chunk in plan.chunks:
            seconds += key * chunk.end + pair * chunk.num_tokens * (chunk.start + chunk.end) / 2
        self.scheduler.update(plan, StepResult({chunk.id: [1] for chunk in plan.chunks if chunk.sample}))
        self.scheduler.chunking.record(plan, seconds)
        return {chunk.id: chunk.num_tokens for chunk in plan.chunks}, seconds

    def steps_until_done(self, name):
        steps = []
        while name in self.scheduler.sequences:
            steps.append(self.step())
        return steps


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target_ms", [25, 60])
def test_steps_come_close_to_the_target_on_any_device_and_at_any_depth_of_a_prompt(device, target_ms):
    engine = Engine(device, target_gap_ms=target_ms)
    for _ in range(20):
        engine.add(1000, max_tokens=30_000)
    engine.steps_until_done(engine.add(1000))
    seconds = [seconds for length in (20_000, 3000) for _, seconds in engine.steps_until_done(engine.add(length))]
    assert max(seconds) < 1.1 * target_ms / 1e3
    assert median(seconds) > 0.75 * target_ms / 1e3


def test_a_step_that_cuts_a_prompt_ends_on_a_whole_tile_though_others_wait():
    engine = Engine(target_gap_ms=25)
    for _ in range(20):
        engine.add(100, max_tokens=30_000)
    engine.steps_until_done(engine.add(5000))
    first, *_ = [engine.add(3000) for _ in range(3)]
    *steps, _ = engine.steps_until_done(first)
    assert steps and all(len(tokens) == 21 and sum(tokens.values()) % 128 == 0 for tokens, _ in steps)


def test_uneven_step_times_leave_room_below_the_target():
    model, rng, load, seconds = CostModel(), random.Random(0), StepLoad(tokens=20, decode_keys=20_000), []
    for _ in range(400):
        step = load.with_prompt(0, model.largest_chunk(load, 0, 0.025))
        seconds.append((0.005 + 20e-6 * step.tokens) * rng.uniform(0.9, 1.1))
        model.record(step, seconds[-1])
    assert median(seconds) > 0.02 and sum(each > 0.025 for each in seconds) < 0.15 * len(seconds)


def test_the_next_step_is_planned_later_while_steps_run_slow():
    policy, plan = Engine().scheduler.chunking, StepPlan((Chunk(0, 100, 1, True),))
    for _ in range(60):
        policy.record(plan, 0.01)
    assert 0.005 < policy.planning_delay(plan) < 0.01
    policy.record(plan, 0.02)
    assert 0.012 < policy.planning_delay(plan) < 0.02


def test_with_nobody_decoding_a_prompt_runs_at_full_speed():
    engine = Engine(target_gap_ms=25)
    name = engine.add(16_000, max_tokens=2)
    assert engine.step()[0] == {name: 16_000}


def test_a_prompt_advances_even_if_decoding_alone_misses_the_target():
    engine = Engine(target_gap_ms=1)
    stream = engine.add(100, max_tokens=30_000)
    engine.step()
    alone = engine.step()[1]
    steps = engine.steps_until_done(engine.add(5000))
    assert all(stream in tokens for tokens, _ in steps) and len(steps) < 50
    assert median(seconds for _, seconds in steps) < 1.5 * alone


@pytest.mark.parametrize("streams", [0, 1])
def test_a_short_prompt_joins_the_next_step_of_a_long_one(streams):
    engine = Engine(target_gap_ms=25)
    for _ in range(streams):
        engine.add(10, max_tokens=30_000)
    long = engine.add(30_000)
    while long not in engine.step()[0]:
        pass
    steps = engine.steps_until_done(engine.add(3))
    assert len(steps) == 1 and steps[0][1] < 0.03
    assert long in engine.scheduler.sequences


@pytest.mark.parametrize("streams", [0, 1])
def test_no_flood_of_short_prompts_starves_a_long_one(streams):
    engine = Engine(target_gap_ms=25)
    for _ in range(streams):
        engine.add(10, max_tokens=30_000)
    long, others = engine.add(30_000), 0
    while long in engine.scheduler.sequences:
        while len(engine.scheduler.waiting) < 30:
            engine.add(400)
        others += sum(count for name, count in engine.step()[0].items() if name > long)
        assert others < 9.2 * 30_000


@pytest.mark.parametrize("catch_up_ms", [None, 40])
def test_steps_grow_to_the_catch_up_target_only_while_a_prompt_is_kept_waiting(catch_up_ms):
    engine = Engine(target_gap_ms=25, catch_up_gap_ms=catch_up_ms)
    for _ in range(20):
        engine.add(100, max_tokens=30_000)
    engine.steps_until_done(engine.add(5000))

    def longest_step(*lengths):
        names = [engine.add(length) for length in lengths]
        return 1e3 * max(seconds for name in names for _, seconds in engine.steps_until_done(name))

    assert longest_step(8000, 3000) < 27
    assert longest_step(8000, 2000, 3000) == pytest.approx(catch_up_ms or 25, rel=0.15)
    assert longest_step(3000, 3000, 8000) < 27


def test_a_prompt_that_was_kept_waiting_is_recomputed_at_the_usual_target():
    engine = Engine(target_gap_ms=25, catch_up_gap_ms=40)
    engine.add(100, max_tokens=30_000)
    engine.steps_until_done(engine.add(5000))
    long = engine.scheduler.sequences[engine.add(8000, max_tokens=100)]
    engine.steps_until_done(engine.add(5000))
    while not long.is_streaming:
        engine.step()
    engine.scheduler.queues.preempt(long, "a test")
    assert max(seconds for _, seconds in engine.steps_until_done(long.id)) < 0.027


def test_a_lower_priority_is_scheduled_first_and_preempted_last():
    engine = Engine(max_num_seqs=2)
    names = [engine.add(16, max_tokens=40, priority=priority) for priority in (5, 0, -1)]
    assert set(engine.step()[0]) == set(names[1:])
    engine.scheduler.cache._pools[0][1].allocate([], engine.scheduler.cache.num_free_blocks - 1)
    assert set(engine.step()[0]) == {names[2]}


LOADS = st.builds(
    StepLoad,
    st.integers(1, 20_000),
    *[st.integers(0, 10**9)] * 3,
    st.just(0),
    st.integers(0, 10**15),
    st.integers(0, 10**9),
)  # drafts never meet prompts


@given(st.lists(st.tuples(LOADS, st.floats(0, 100)), max_size=8), LOADS, st.integers(0, 10**5), st.integers(1, 10**4))
def test_whatever_was_measured_more_work_never_costs_less_and_a_first_prompt_gets_a_chunk(steps, load, start, more):
    model = CostModel()
    for step in steps:
        model.record(*step)
    assert 0 <= model.predict(load) <= model.predict(load.with_prompt(start, more))
    assert model.largest_chunk(load._replace(prompt_keys=0, encoder_flops=0), start, 0.001) >= 16
    assert model.encoder_layers(load._replace(prompt_keys=0, encoder_flops=0), 10**12, 3, 0.001) in (1, 2, 3)

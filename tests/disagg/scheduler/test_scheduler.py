"""Two schedulers and a pretend model, which caches each token together with all before it, and checks what it reads.

So it notices a block that is stale, shared wrongly, overwritten or freed too early. Like the real runner, the
pretend one knows only what the plans have told it.
"""

import itertools
import random
from array import array
from collections import deque
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.cache.block_pool import BlockPool
from disagg.cache.groups import AttentionSpec, CacheGroups, StateSpec
from disagg.cache.host_index import HostIndex
from disagg.cache.manager import CacheManager
from disagg.cache.tiers import TierSetup
from disagg.prompt import Prompt
from disagg.protocol import (
    AddRequest,
    BlocksReserved,
    FirstToken,
    Peer,
    ReservationRevoked,
    SamplingParams,
    Scheduled,
    StartTransfer,
    TokenOutput,
)
from disagg.scheduler import shared_prefixes
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.plan import NO_TOKEN, Chunk, StepResult
from disagg.scheduler.scheduler import Scheduler
from kv_transfer.messages import CopyBlocks, Receive, Release, Send, SendFrom, TransferDone, TransferFailed
from tests.local_stack import SETTINGS, replace

EOS, LONGEST, VOCAB = 0, 60, 23
DECODE = Peer("decode", ("", 0))
SPECS = [AttentionSpec(2, 2, 8), AttentionSpec(1, 1, 16)]
WINDOW, NARROW_WINDOW, STATE = AttentionSpec(2, 2, 8, window=11), AttentionSpec(2, 2, 8, window=2), StateSpec(1, 1, 8)
MODELS = st.sampled_from([SPECS, [WINDOW], [WINDOW, SPECS[0]], [STATE, SPECS[0]], [SPECS[0], NARROW_WINDOW, STATE]])


@contextmanager
def always_sharing():
    """Makes even the shortest prefix of two tiny sequences worth reading once."""
    with patch.multiple(shared_prefixes, SHARED_READS=1, MEMBER_KEYS=0, DECODE_KEYS=0, STEP_BYTES=0):
        yield


def make_scheduler(num_blocks, specs=SPECS, host_blocks=0, **options):
    engine_settings = replace(SETTINGS, **options)
    groups = CacheGroups(specs, engine_settings)
    indexes = [HostIndex.private(size) for size in groups.pool_sizes(host_blocks)] if host_blocks else ()
    cache = CacheManager(groups, num_blocks, engine_settings.prefix_caching, TierSetup(indexes))
    return Scheduler(engine_settings, cache, ConstraintManager(Path(), VOCAB))


def next_token(context):
    """It often repeats itself, so that drafts are made, and some are right."""
    mixed = hash(tuple(context))
    return context[-2] if len(context) > 1 and mixed % 7 else mixed % VOCAB


def expected(prompt, max_tokens):
    answer = []
    while len(answer) < max_tokens and EOS not in answer:
        answer.append(next_token(prompt + answer))
    return answer


class Engine:
    def __init__(self, specs, options, spare_blocks):
        self.specs = specs
        options = options | ({"speculate": None} if STATE in specs else {})
        self.options = SimpleNamespace(**options)
        with patch("disagg.cache.groups.MIN_WINDOW_BLOCK", 2):  # so that a window divides even these small blocks
            self.scheduler = make_scheduler(-(-LONGEST // self.options.block_size) + spare_blocks, specs, **options)
        self.memory, self.states, self.launched = {}, {}, deque()
        self.transfers, self.starts = {}, {}  # the connectors' open hand-offs
        self.host_memory, self.copies = {}, []

    def slot(self, block_tables, group, position):
        block, offset = divmod(position, self.scheduler.cache.groups.block_sizes[group])
        return group, array("i", block_tables[group])[block], 0 if self.specs[group] is STATE else offset

    def launch(self):
        if len(self.launched) < 2 and (plan := self.scheduler.schedule()):
            assert plan.num_tokens <= self.options.max_num_batched_tokens
            assert len({chunk.id for chunk in plan.chunks}) <= self.options.max_num_seqs
            self.launched.append(plan)

    def finish(self):
        """The work happens only now, as late as a GPU could do it."""
        if not self.launched:
            return
        plan = self.launched.popleft()
        for removed in plan.removed_ids:
            del self.states[removed]
        for new in plan.new_sequences:
            assert new.id not in self.states
            self.states[new.id] = SimpleNamespace(
                tokens=list(array("i", new.token_ids)), tables=[b""] * len(self.specs), adapter=new.adapter
            )
        assert len(self.states) <= self.options.max_num_seqs
        assert len({each.adapter for each in self.states.values()} - {""}) <= self.options.max_loras

        chunks = []
        for chunk in plan.chunks:
            state = self.states[chunk.id]
            for group, blocks in enumerate(chunk.new_blocks):
                state.tables[group] += blocks
            start = len(state.tokens) - 1 if chunk.max_lead else chunk.start  # the device knows what was accepted
            assert chunk.start <= start <= chunk.start + chunk.max_lead
            chunks.append(Chunk(chunk.id, start, chunk.num_tokens + plan.num_drafts, chunk.sample))
            for _ in range(plan.num_drafts):
                state.tokens.append(state.tokens[-2:][0])
            if STATE in self.specs and chunk.start:  # a step reads every state before it writes any
                self.check(state, self.specs.index(STATE), [chunk.start - 1])
        for chunk in chunks:
            state = self.states[chunk.id]
            for group, position in itertools.product(range(len(self.specs)), range(chunk.start, chunk.end)):
                self.memory[self.slot(state.tables, group, position)] = state.tokens[: position + 1]
        self.check_shared_prefixes(plan)
        sampled = {}
        for chunk in chunks:
            state = self.states[chunk.id]
            for group, spec in enumerate(self.specs):
                if spec is not STATE:
                    self.check(state, group, range(max(0, chunk.start - (spec.window or LONGEST) + 1), chunk.end))
            if chunk.sample:
                first = end = chunk.end - plan.num_drafts
                while end < chunk.end and state.tokens[end] == next_token(state.tokens[:end]):
                    end += 1
                state.tokens[end:] = [next_token(state.tokens[:end])]
                sampled[chunk.id] = state.tokens[first:]
        self.scheduler.update(plan, StepResult(sampled))
        self.scheduler.chunking.record(plan, 0.01 + plan.num_tokens / 1e3)

    def check(self, state, group, positions):
        for position in positions:
            assert self.memory[self.slot(state.tables, group, position)] == state.tokens[: position + 1]

    def check_shared_prefixes(self, plan):
        own_starts = dict.fromkeys((chunk.id for chunk in plan.chunks if chunk.num_tokens == 1 and chunk.sample), 0)
        for prefix in plan.shared_prefixes:
            assert {own_starts[each] for each in prefix.ids} == {prefix.start}
            own_starts.update(dict.fromkeys(prefix.ids, prefix.end))
            for group, at in itertools.product(self.scheduler.cache.groups.sharing_groups, range(prefix.end)):
                assert len({self.slot(self.states[each].tables, group, at) for each in prefix.ids}) == 1
        assert all(own_starts.get(chunk.id, 0) <= chunk.start for chunk in plan.chunks)

    def copy(self, rng):
        """Finishes one of the copies to or from the host, in any order. A load may find damage."""
        self.scheduler.cache.tiers.advance(0)
        self.apply_commands()
        if not self.copies:
            return
        command = self.copies.pop(rng.randrange(len(self.copies)))
        copies = [
            (part.group, *pair) for part in command.parts for pair in zip(part.device_blocks, part.slots, strict=True)
        ]
        lost = frozenset(copy[:2] for copy in copies if not command.is_store and rng.random() < 0.1)
        for (group, block, slot), offset in itertools.product(copies, range(self.options.block_size)):
            on_device, on_host = (group, block, offset), (group, slot, offset)
            if command.is_store:
                self.host_memory[on_host] = self.memory.get(on_device)
            else:
                self.memory[on_device] = -1 if (group, block) in lost else self.host_memory[on_host]
        for rank in range(self.options.tp):
            self.scheduler.transfers.on_report(TransferDone(command.id, lost=frozenset() if rank else lost))

    @property
    def is_busy(self):
        return self.launched or self.scheduler.transfers.running

    def apply_commands(self):
        for command in self.scheduler.outbox.take_commands():
            if isinstance(command, Send | Receive):
                self.transfers[command.id] = command
            elif isinstance(command, SendFrom):
                self.starts[command.id] = command.starts
            elif isinstance(command, Release):
                self.transfers.pop(command.id, None)
            elif isinstance(command, CopyBlocks):
                self.copies.append(command)


class World:
    """Plays the router and the network. Like the router, it retries a failed attempt from the tokens delivered."""

    def __init__(self, prefill, decode, requests, num_failures, seed):
        self.prefill, self.decode, self.engines = prefill, decode, (prefill, decode)
        self.requests, self.failures_left, self.random = requests, num_failures, random.Random(seed)
        self.unsent, self.answers = deque(range(len(requests))), [[] for _ in requests]
        self.attempts, self.attempt_ids = {}, itertools.count()  # the open attempts' requests
        self.for_decode = {}  # until prefill has scheduled them
        self.events = deque()  # that ranks have yet to report: (engine, event)

    def submit(self):
        if not self.unsent:
            return
        index, attempt = self.unsent.popleft(), next(self.attempt_ids)
        prompt, max_tokens, local, _ = self.requests[index]
        token_ids = array("i", prompt + self.answers[index]).tobytes()
        params = SamplingParams(max_tokens, stop_tokens=(EOS,), priority=max_tokens % 3 // 2)
        adapter = ("", "a", "b", "c")[index % 4] if all(each.options.max_loras for each in self.engines) else ""
        request = (attempt, "", Prompt(token_ids, adapter=adapter), len(prompt), params)
        if local:
            self.decode.scheduler.add_request(AddRequest(*request))
        else:
            self.prefill.scheduler.add_request(AddRequest(*request, send_to=DECODE), link="peer")
            self.for_decode[attempt] = AddRequest(*request, receive_from="prefill", is_retry=bool(self.answers[index]))
        self.attempts[attempt] = index

    def close(self, attempt):
        for engine in self.engines:
            engine.scheduler.abort(attempt)
        return self.attempts.pop(attempt)

    def route(self):
        for engine in self.engines:
            messages = engine.scheduler.outbox.take_messages()
            for message in messages.get("peer", ()):
                if isinstance(message, StartTransfer):
                    self.prefill.scheduler.handoffs.on_start_transfer(message)
                elif isinstance(message, FirstToken):
                    self.decode.scheduler.handoffs.on_first_token(message)
            for output in messages.get("", ()):
                if output.id not in self.attempts:
                    continue
                if isinstance(output, Scheduled) and engine is self.prefill:
                    self.decode.scheduler.add_request(self.for_decode.pop(output.id), link="peer")
                elif isinstance(output, ReservationRevoked | TransferFailed):
                    self.unsent.appendleft(self.close(output.id))
                elif isinstance(output, TokenOutput):
                    self.answers[self.attempts[output.id]].append(output.token)
                    if output.finish_reason:
                        self.close(output.id)

    def transfer(self):
        prefill, decode = self.engines
        for engine in self.engines:
            engine.apply_commands()
        for handoff in sorted(prefill.starts.keys() & prefill.transfers.keys() & decode.transfers.keys()):
            if handoff in prefill.scheduler.sequences:  # its prompt is still being computed
                continue
            send, receive = prefill.transfers.pop(handoff), decode.transfers.pop(handoff)
            assert prefill.starts[handoff] == receive.starts
            for group, (start, end) in enumerate(zip(receive.starts, receive.ends, strict=True)):
                for at in range(start, end):
                    sent = prefill.memory[prefill.slot(send.block_tables, group, at)]
                    decode.memory[decode.slot(receive.block_tables, group, at)] = sent
            for engine in self.engines:
                self.events += [(engine, TransferDone(handoff, 1))] * engine.options.tp

    def fail_a_transfer(self):
        """On either side, at any stage. Other ranks may succeed, and decode's blocks are left holding rubbish."""
        engine = self.random.choice(self.engines)
        engine.apply_commands()
        if not (self.failures_left and engine.transfers):
            return
        self.failures_left -= 1
        command = engine.transfers.pop(self.random.choice(sorted(engine.transfers)))
        if isinstance(command, Receive):
            for group, (start, end) in enumerate(zip(command.starts, command.ends, strict=True)):
                for at in range(start, end):
                    engine.memory[engine.slot(command.block_tables, group, at)] = -1
        events = [TransferFailed(command.id, "a fault")]
        events += [self.random.choice([*events, TransferDone(command.id, 1)])] * (engine.options.tp - 1)
        self.random.shuffle(events)
        self.events += [(engine, event) for event in events]

    def report(self):
        if self.events:
            engine, event = self.events.popleft()
            engine.scheduler.transfers.on_report(event)


OPTIONS = st.fixed_dictionaries({
    "block_size": st.integers(1, 9), "max_num_batched_tokens": st.integers(1, 50), "max_num_seqs": st.integers(1, 6),
    "prefix_caching": st.booleans(), "tp": st.integers(1, 2), "target_gap_ms": st.sampled_from([None, 1, 20]),
    "speculate": st.sampled_from([None, "ngram"]), "host_blocks": st.sampled_from([0, 3, 100]),
    "max_loras": st.integers(0, 2), "device": st.just("cuda"),
})  # fmt: skip
ENGINES = st.tuples(OPTIONS, st.integers(0, 6))
PROMPTS = st.builds(
    lambda token, common, own: [token] * common + own,
    st.integers(1, 4),
    st.integers(1, 25),
    st.lists(st.integers(1, 3), max_size=10),
)
REQUESTS = st.lists(st.tuples(PROMPTS, st.integers(1, 25), st.booleans(), st.none() | st.integers(0, 300)), max_size=12)


@settings(max_examples=500)
@given(MODELS, ENGINES, ENGINES, REQUESTS, st.integers(0, 8), st.integers())
@always_sharing()
def test_any_order_of_events_gives_the_right_tokens_with_no_deadlock_and_no_leak(
    specs, prefill, decode, requests, num_failures, seed
):
    world = World(Engine(specs, *prefill), Engine(specs, *decode), requests, num_failures, seed)
    moves = [world.submit, world.route, world.transfer, world.fail_a_transfer, world.report]
    for engine in world.engines:
        moves += [engine.launch, engine.launch, engine.finish, engine.scheduler.queues.admit_receivers]
        moves.append(partial(engine.copy, world.random))
    aborted, turn = set(), 0
    while world.unsent or world.attempts or any(engine.is_busy for engine in world.engines):
        turn += 1
        assert turn < 100_000, "deadlock"
        world.random.choice(moves)()
        for attempt, index in list(world.attempts.items()):
            if requests[index][3] == turn:
                aborted.add(world.close(attempt))
    for index, (prompt, max_tokens, _, _) in enumerate(requests):
        answer = world.answers[index]
        assert answer == expected(prompt, max_tokens)[: len(answer) if index in aborted else None]
    for engine in world.engines:
        engine.apply_commands()
        assert engine.scheduler.cache.num_free_blocks == engine.scheduler.cache.num_blocks
        host = engine.scheduler.cache.tiers.host
        assert not host or not any(index._leased_until.any() for index in host._indexes)
        assert not engine.scheduler.sequences and not engine.transfers


def test_a_sequence_larger_than_the_pool_fails_and_blocks_nobody():
    scheduler = make_scheduler(num_blocks=2)
    for sequence_id, max_tokens in enumerate((100, 5)):
        scheduler.add_request(AddRequest(sequence_id, "", Prompt(bytes(40)), 10, SamplingParams(max_tokens)))
    assert "the pool holds 32" in scheduler.outbox.messages[""][0].reason
    assert [chunk.id for chunk in scheduler.schedule().chunks] == [1]


def run_alone(scheduler, sequence_id, prompt, max_tokens=1):
    """Returns the tokens that came from the prefix cache, and the most blocks that the first group ever gave it."""
    scheduler.add_request(
        AddRequest(sequence_id, "", Prompt(array("i", prompt).tobytes()), len(prompt), SamplingParams(max_tokens))
    )
    _, pool = scheduler.cache._pools[0]
    cached_before, most_blocks = scheduler.counters.prompt_tokens_cached, 0
    while plan := scheduler.schedule():
        most_blocks = max(most_blocks, pool.num_blocks - pool.num_free)
        scheduler.update(plan, StepResult({chunk.id: [5] for chunk in plan.chunks if chunk.sample}))
    return scheduler.counters.prompt_tokens_cached - cached_before, most_blocks


@pytest.mark.parametrize("spec", [WINDOW, STATE])
def test_a_window_or_a_state_takes_no_more_blocks_for_a_longer_sequence(spec):
    scheduler = make_scheduler(128, [spec, SPECS[0]])
    peaks = [run_alone(scheduler, length, [length] * length, length // 4)[1] for length in (320, 640, 1600)]
    assert len(set(peaks)) == 1 and peaks[0] <= 12


@pytest.mark.parametrize("spec", [WINDOW, STATE])
def test_snapshots_are_kept_where_the_next_turn_resumes_and_where_prompts_diverge(spec):
    scheduler = make_scheduler(512, [spec, SPECS[0]])
    system, turn = list(range(320)), list(range(1000, 1500))
    assert run_alone(scheduler, 1, system + turn)[0] == 0
    assert run_alone(scheduler, 2, system + turn[:-4] + [7] * 300)[0] >= 800
    assert run_alone(scheduler, 3, system + [8] * 500)[0] == 0  # which shows where prompts part
    assert run_alone(scheduler, 4, system + [9] * 500)[0] == 320


def test_a_handoff_does_not_store_shared_blocks_whose_step_has_not_run():
    scheduler = make_scheduler(20, host_blocks=20)
    scheduler.add_request(AddRequest(1, "", Prompt(bytes(4 * 40)), 40, SamplingParams(3)))
    scheduler.schedule()
    scheduler.add_request(AddRequest(2, "", Prompt(bytes(4 * 50)), 50, SamplingParams(3), receive_from="prefill"))
    scheduler.queues.admit_receivers()
    scheduler.transfers.on_report(TransferDone(2, 1))
    scheduler.handoffs.on_first_token(FirstToken(2, 5))
    for pool, table in zip(scheduler.cache.tiers.device.pools, scheduler.sequences[2].blocks.tables, strict=True):
        assert pool.find(pool.computed) == [table.ids[2]]


def test_a_prefix_that_several_sequences_share_is_copied_once_in_each_direction():
    scheduler, names, copied = make_scheduler(20, SPECS[:1], host_blocks=40), itertools.count(), []

    def run(prompt, num_choices):
        for name in itertools.islice(names, num_choices):
            scheduler.add_request(
                AddRequest(name, "", Prompt(array("i", prompt).tobytes()), len(prompt), SamplingParams(1))
            )
        copied.clear()
        while scheduler.sequences:
            if plan := scheduler.schedule():
                scheduler.update(plan, StepResult({chunk.id: [5] for chunk in plan.chunks if chunk.sample}))
            scheduler.cache.tiers.advance(0)
            for command in scheduler.outbox.take_commands():
                copied.extend(slot for part in command.parts for slot in part.slots)
                scheduler.transfers.on_report(TransferDone(command.id))

    run([1] * 50, num_choices=4)
    assert len(copied) == 3
    run([2] * 320, num_choices=1)  # which takes every block of the device
    run([1] * 50, num_choices=4)
    assert len(copied) == 3 and scheduler.counters.prompt_tokens_cached == (3 + 4) * 48


@pytest.mark.parametrize(("specs", "num_reserved"), [([WINDOW, SPECS[0]], 1), ([WINDOW], 3)])
def test_handoffs_wait_for_a_common_prefix_only_if_they_can_reuse_it(specs, num_reserved):
    scheduler = make_scheduler(100, specs)
    for name in range(3):
        scheduler.add_request(
            AddRequest(name, "", Prompt(bytes(4 * 50)), 50, SamplingParams(3), receive_from="prefill"), link="peer"
        )
    scheduler.queues.admit_receivers()
    assert scheduler.outbox.messages[""] == [BlocksReserved(name) for name in range(num_reserved)]


def test_a_plan_says_only_what_has_changed():
    scheduler = make_scheduler(num_blocks=4)
    scheduler.add_request(AddRequest(7, "", Prompt(bytes(4 * 15)), 15, SamplingParams(9)))
    plans = []
    for _ in range(3):
        plans.append(scheduler.schedule())
        scheduler.update(plans[-1], StepResult({7: [5]}))
    assert [len(plan.new_sequences) for plan in plans] == [1, 0, 0]
    assert [len(b"".join(plan.chunks[0].new_blocks)) // 4 for plan in plans] == [len(SPECS), 0, len(SPECS)]


@pytest.mark.parametrize(("tokens", "reasons"), [([4, EOS, 6], [None, "stop"]), ([4, 5, 6, 7], [None, None, "length"])])
def test_a_step_with_several_tokens_ends_at_the_first_reason_to_finish(tokens, reasons):
    scheduler = make_scheduler(num_blocks=4)
    scheduler.add_request(AddRequest(7, "", Prompt(bytes(40)), 10, SamplingParams(3, stop_tokens=(EOS,))))
    scheduler.update(scheduler.schedule(), StepResult({7: tokens}))
    outputs = [output for output in scheduler.outbox.messages[""] if isinstance(output, TokenOutput)]
    assert [(output.token, output.finish_reason) for output in outputs] == list(zip(tokens, reasons, strict=False))
    assert scheduler.cache.num_free_blocks == 4


@pytest.mark.parametrize(
    "end",
    [
        lambda scheduler: scheduler.transfers.on_report(TransferDone(7)),
        lambda scheduler: scheduler.transfers.on_report(TransferFailed(7, "a fault")),
        lambda scheduler: scheduler.handoffs.fail_all("link", "a fault"),
        lambda scheduler: scheduler.abort(7),
        lambda scheduler: scheduler.abort_all("router"),
    ],
)
def test_a_send_outlives_its_sequence_and_pins_the_blocks_until_it_ends(end):
    prefill = make_scheduler(num_blocks=4)
    prefill.add_request(AddRequest(7, "", Prompt(bytes(40)), 10, SamplingParams(3), send_to=DECODE), "router", "link")
    prefill.update(prefill.schedule(), StepResult({7: [5]}))
    assert not prefill.sequences and prefill.cache.num_free_blocks == 3
    end(prefill)
    assert not prefill.transfers.running and not prefill.handoffs.open and prefill.cache.num_free_blocks == 4


def test_a_send_may_end_while_its_sequence_is_preempted():
    prefill = make_scheduler(num_blocks=4)
    prefill.add_request(AddRequest(7, "", Prompt(bytes(40)), 10, SamplingParams(3), send_to=DECODE), "router", "link")
    plan = prefill.schedule()
    prefill.sequences[7].must_restart, prefill.sequences[7].num_pending_tokens = True, 0  # as after a late mask
    prefill.update(plan, StepResult({}))
    prefill.transfers.on_report(TransferDone(7))
    prefill.update(prefill.schedule(), StepResult({7: [5]}))
    assert not prefill.handoffs.open and prefill.cache.num_free_blocks == 4


@pytest.mark.parametrize("order", [1, -1])
def test_decode_starts_only_with_both_the_kv_and_the_first_token(order):
    decode = make_scheduler(num_blocks=4)
    decode.add_request(AddRequest(7, "", Prompt(bytes(40)), 10, SamplingParams(3), receive_from="prefill"))
    events = [(decode.transfers.on_report, TransferDone(7)), (decode.handoffs.on_first_token, FirstToken(7, 5))]
    for handle, event in events[::order]:
        assert decode.schedule() is None
        handle(event)
    assert [(chunk.start, chunk.num_tokens) for chunk in decode.schedule().chunks] == [(10, 1)]


def test_kv_that_gave_non_finite_logits_is_not_cached_by_a_store_that_was_running():
    scheduler = make_scheduler(20, host_blocks=20, max_num_batched_tokens=32)
    scheduler.add_request(AddRequest(1, "", Prompt(bytes(4 * 60)), 60, SamplingParams(3)))
    scheduler.update(scheduler.schedule(), StepResult({}))
    scheduler.cache.tiers.host.on_freed(0, [])  # another sequence has ended, so stores are due
    scheduler.cache.tiers.advance(0)
    scheduler.update(scheduler.schedule(), StepResult({1: [NO_TOKEN]}))
    stores = scheduler.outbox.take_commands()
    for store in stores:
        scheduler.transfers.on_report(TransferDone(store.id))
    assert stores and not any(each.added for each in scheduler.cache.all_hashes())
    assert scheduler.cache.num_free_blocks == 20


def test_a_live_stream_outranks_a_reservation_whose_retry_goes_to_the_front_of_the_queue():
    scheduler = make_scheduler(num_blocks=8)
    handoff = ("", Prompt(bytes(4 * 6 * 16)), 6 * 16, SamplingParams(9))
    scheduler.add_request(AddRequest(1, "", Prompt(array("i", [3] * 10).tobytes()), 10, SamplingParams(60)))
    scheduler.add_request(AddRequest(2, *handoff, receive_from="prefill"))
    for _ in range(40):
        plan = scheduler.schedule()
        assert [chunk.id for chunk in plan.chunks] == [1]
        scheduler.update(plan, StepResult({1: [5]}))
    assert ReservationRevoked(2) in scheduler.outbox.messages[""]
    assert (scheduler.counters.preemptions, scheduler.counters.tokens_recomputed) == (1, 0)

    scheduler.add_request(AddRequest(3, *handoff, receive_from="prefill"))
    scheduler.add_request(AddRequest(4, *handoff, receive_from="prefill", is_retry=True))
    assert [sequence.id for sequence in scheduler.waiting] == [4, 3]


def test_the_pool_evicts_the_end_of_the_least_recently_used_prefix_first():
    pool = BlockPool(4)
    for name in "ab":
        blocks = pool.allocate([], 2)
        for place, block in enumerate(blocks):
            pool.cache(block, f"{name}{place}".encode())
        pool.free(blocks)
    assert pool.num_free == 4
    pool.allocate([], 1)
    assert (len(pool.find([b"a0", b"a1"])), len(pool.find([b"b0", b"b1"]))) == (1, 2)


def test_a_step_is_planned_while_the_last_one_verifies_its_drafts():
    scheduler = make_scheduler(20, speculate="ngram")
    scheduler.drafts.choose = lambda load: 3
    scheduler.add_request(AddRequest(1, "", Prompt(bytes(40)), 10, SamplingParams(30)))
    prompt, first = scheduler.schedule(), scheduler.schedule()
    scheduler.update(prompt, StepResult({1: [5]}))
    second = scheduler.schedule()
    scheduler.update(first, StepResult({1: [5, 5, 5]}))
    plans = (prompt, first, second, scheduler.schedule())
    positions = [(plan.chunks[0].start, plan.chunks[0].max_lead, plan.num_drafts) for plan in plans]
    assert positions == [(0, 0, 0), (10, 0, 3), (11, 3, 3), (14, 3, 3)]

"""Two schedulers and a pretend model whose next token is a hash of what it finds in its blocks.

A block that is stale, shared wrongly or freed too early therefore changes the answer.
"""

import random
from array import array
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.engine.block_pool import BlockPool
from disagg.engine.scheduler import Scheduler
from disagg.engine.step import Receive, Release, Send, StepResult
from disagg.protocol import Reserved, Sampling, Submit, Token, Want
from tests.local_stack import SETTINGS, replace

EOS, LONGEST = 0, 60


def next_token(context):
    return hash(tuple(context)) % 23


def expected(prompt, max_tokens):
    answer = []
    while len(answer) < max_tokens and EOS not in answer:
        answer.append(next_token(prompt + answer))
    return answer


class Engine:
    def __init__(self, options, spare_blocks):
        self.size, self.budget, self.seats = (
            options["block_size"],
            options["max_num_batched_tokens"],
            options["max_num_seqs"],
        )
        self.scheduler = Scheduler(replace(SETTINGS, **options), -(-LONGEST // self.size) + spare_blocks)
        self.memory, self.queued, self.previous, self.transfers, self.wanted = {}, deque(), [], {}, set()

    def slot(self, blocks, position):
        return array("i", blocks)[position // self.size], position % self.size

    def launch(self):
        if len(self.queued) < 2 and (plan := self.scheduler.schedule()):
            assert plan.size <= self.budget and len(plan.chunks) <= self.seats
            self.queued.append(plan)

    def finish(self):
        """The work happens only now, as late as a GPU could do it."""
        if not self.queued:
            return
        plan = self.queued.popleft()
        for chunk in plan.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.memory[self.slot(chunk.blocks, position)] = token if token >= 0 else self.previous[-1 - token]
        contexts = [[self.memory[self.slot(c.blocks, at)] for at in range(c.end)] for c in plan.chunks if c.draw]
        tokens = [next_token(context) for context in contexts]
        self.previous = tokens or self.previous
        self.scheduler.finish(plan, StepResult(tokens))

    def obey(self):
        for command in self.scheduler.commands:
            if isinstance(command, Send | Receive):
                self.transfers[command.id] = command
            elif isinstance(command, Want):
                self.wanted.add(command.id)
            elif isinstance(command, Release):
                self.transfers.pop(command.id, None)
        self.scheduler.commands.clear()


class World:
    def __init__(self, prefill, decode, requests, seed):
        self.prefill, self.decode, self.random = prefill, decode, random.Random(seed)
        self.unsent, self.answers, self.open = deque(enumerate(requests)), {}, set()

    def submit(self):
        if self.unsent:
            id, (prompt, max_tokens, local, _) = self.unsent.popleft()
            order = (id, "", array("i", prompt).tobytes(), len(prompt), Sampling(max_tokens, stop_tokens=(EOS,)))
            self.decode.scheduler.submit(Submit(*order, receive_from=None if local else "prefill"))
            if not local:
                self.prefill.scheduler.submit(Submit(*order, send_to="decode"))
            self.answers[id] = []
            self.open.add(id)

    def close(self, id):
        self.open.discard(id)
        for engine in (self.prefill, self.decode):
            engine.scheduler.end(id)

    def route(self):
        for engine in (self.prefill, self.decode):
            reports, engine.scheduler.reports = engine.scheduler.reports, []
            for report in [report for report in reports if report.id in self.open]:
                if isinstance(report, Reserved):
                    self.prefill.scheduler.want(Want(report.id, report.start))
                elif isinstance(report, Token):
                    self.answers[report.id].append(report.token)
                    if report.finish_reason:
                        self.close(report.id)
                    elif engine is self.prefill:
                        self.decode.scheduler.resume(report.id, report.token)

    def transfer(self):
        prefill, decode = self.prefill, self.decode
        prefill.obey()
        decode.obey()
        for id in sorted(prefill.wanted & prefill.transfers.keys() & decode.transfers.keys()):
            sequence = prefill.scheduler.sequences[id]
            if sequence.computed == sequence.submitted and not sequence.steps_in_flight:
                send, receive = prefill.transfers.pop(id), decode.transfers.pop(id)
                for at in range(*receive.tokens):
                    decode.memory[decode.slot(receive.blocks, at)] = prefill.memory[prefill.slot(send.blocks, at)]
                prefill.scheduler.transferred(id, 1)
                decode.scheduler.transferred(id, 1)


OPTIONS = st.fixed_dictionaries({
    "block_size": st.integers(1, 9), "max_num_batched_tokens": st.integers(1, 50), "max_num_seqs": st.integers(1, 6),
    "prefix_caching": st.booleans(),
})  # fmt: skip
ENGINES = st.tuples(OPTIONS, st.integers(0, 6))
PROMPTS = st.builds(
    lambda common, own: [1] * common + own, st.integers(1, 25), st.lists(st.integers(1, 3), max_size=10)
)
REQUESTS = st.lists(st.tuples(PROMPTS, st.integers(1, 25), st.booleans(), st.none() | st.integers(0, 300)), max_size=12)


@settings(max_examples=300)
@given(ENGINES, ENGINES, REQUESTS, st.integers())
def test_any_order_of_events_gives_the_right_tokens_with_no_deadlock_and_no_leak(prefill, decode, requests, seed):
    world = World(Engine(*prefill), Engine(*decode), requests, seed)
    engines = (world.prefill, world.decode)
    moves = [world.submit, world.route, world.transfer, world.decode.scheduler.reserve]
    moves += [move for engine in engines for move in (engine.launch, engine.launch, engine.finish)]
    aborted, turn = set(), 0
    while world.unsent or world.open or any(engine.queued for engine in engines):
        turn += 1
        assert turn < 100_000, "deadlock"
        world.random.choice(moves)()
        for id in [id for id in world.open if requests[id][3] == turn]:
            aborted.add(id)
            world.close(id)
    for id, (prompt, max_tokens, _, _) in enumerate(requests):
        answer = world.answers[id]
        assert answer == expected(prompt, max_tokens)[: len(answer) if id in aborted else None]
    assert all(engine.scheduler.pool.free == engine.scheduler.pool.total for engine in engines)


def test_a_sequence_larger_than_the_pool_fails_and_blocks_nobody():
    scheduler = Scheduler(SETTINGS, total_blocks=2)
    for id, max_tokens in enumerate((100, 5)):
        scheduler.submit(Submit(id, "", bytes(40), 10, Sampling(max_tokens)))
    assert "the pool holds 32" in scheduler.reports[0].reason
    assert [chunk.id for chunk in scheduler.schedule().chunks] == [1]


def test_the_pool_evicts_the_end_of_the_least_recently_used_prefix_first():
    pool = BlockPool(4)
    for name in "ab":
        blocks = pool.take([], 2)
        for place, block in enumerate(blocks):
            pool.publish(block, f"{name}{place}".encode())
        pool.give_back(blocks)
    assert pool.free == 4
    pool.take([], 1)
    assert (len(pool.find([b"a0", b"a1"])), len(pool.find([b"b0", b"b1"]))) == (1, 2)

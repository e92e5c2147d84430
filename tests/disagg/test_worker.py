"""The leader, a follower and lockstep, over real sockets, with a stand-in for the device and the connector."""

import asyncio
import socket
from array import array
from contextlib import asynccontextmanager, closing, suppress
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from disagg.cache.groups import AttentionSpec, CacheGroups
from disagg.cache.manager import CacheManager
from disagg.protocol import (
    Abort,
    AddRequest,
    BlocksReserved,
    EngineInfo,
    EngineOutput,
    EngineStats,
    FirstToken,
    KVReceived,
    SamplingParams,
    StartTransfer,
    TokenOutput,
)
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.plan import Chunk, StepPlan, StepResult, TokenMasks
from disagg.scheduler.scheduler import Scheduler
from disagg.wire import Channel, Listener, connect
from disagg.worker.executor import Executor
from disagg.worker.follower import Follower, LeaderMessage
from disagg.worker.leader import MAX_STEPS_IN_FLIGHT, Leader
from disagg.worker.lockstep import Lockstep, StepAnnouncement
from kv_transfer.messages import (
    ConnectorEvent,
    Link,
    LinkReady,
    Receive,
    Release,
    Send,
    SendFrom,
    TransferDone,
    TransferFailed,
    Unlink,
)
from tests.local_stack import SETTINGS, replace

LAYERS = 3
TOKEN = 5
INFO = EngineInfo((), 16, 1000, "float32", "float32", True)
GROUPS = CacheGroups([AttentionSpec(2, 2, 8)] * LAYERS, SETTINGS)


def run_async(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))  # the limit only turns a hang into a failure

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class FakeForward:
    def __init__(self):
        self.num_layers_done = 0

    @property
    def finished(self):
        return self.num_layers_done == LAYERS

    def advance(self):
        self.num_layers_done += 1


class FakeRank:
    """A runner and a connector in one, which logs what it is asked to do."""

    def __init__(self):
        self.log, self.events, self.sending = [], [], set()
        self.device_is_stuck, self.heartbeats, self.busy = False, 0, True
        self.paths, self.sender = SimpleNamespace(device=torch.device("cpu"), slots_in_use=0), self
        self.first_layer = 0
        self.executor = Executor(self, self, GROUPS)

    def logged(self, kind):
        return [entry for entry in self.log if isinstance(entry, kind)]

    def heartbeat(self):
        self.heartbeats += 1

    def prepare(self, plan):
        self.log.append(plan)
        return SimpleNamespace(plan=plan, forward=FakeForward())

    def sample(self, step, masks):
        if masks:
            self.log.append(masks)
        result = StepResult({chunk.id: [TOKEN] for chunk in step.plan.chunks if chunk.sample})
        return SimpleNamespace(is_ready=lambda: not self.device_is_stuck, result=lambda: result)

    def apply(self, command):
        self.log.append(command)
        if isinstance(command, Send):
            self.sending.add(command.handoff)

    def is_open(self, handoff):
        return handoff in self.sending

    def on_layers_launched(self, handoff, ends, num_layers):
        self.log.append((*ends, *num_layers))

    def poll(self):
        if self.log and isinstance(self.log[-1], tuple):
            self.log.append("polled")
        events, self.events = self.events, []
        return events


async def channel_pair(first_receives, second_receives):
    ends = [await asyncio.open_connection(sock=sock) for sock in socket.socketpair()]
    return Channel(ends[0], first_receives, "the second"), Channel(ends[1], second_receives, "the first")


class FakeRouter:
    def __init__(self, streams):
        self.channel, self.outputs = Channel(streams, EngineOutput, "the engine"), []

    def send(self, *requests):
        self.channel.send(requests)

    async def next(self, kind):
        while not (found := [output for output in self.outputs if isinstance(output, kind)]):
            self.outputs += await self.channel.receive()
        self.outputs.remove(found[0])
        return found[0]


@asynccontextmanager
async def tp_group(size, **options):
    """A running leader with its followers, and a router that is connected to it."""
    settings = replace(SETTINGS, tp=size, **options)
    ranks = [FakeRank() for _ in range(size)]
    channels = [await channel_pair(ConnectorEvent, LeaderMessage) for _ in ranks[1:]]
    scheduler = Scheduler(settings, CacheManager(GROUPS, 100_000, prefix_caching=False), ConstraintManager(Path(), 16))
    listener = Listener("127.0.0.1", "secret")
    leader = Leader(
        ranks[0].executor, scheduler, INFO, listener, [ends[0] for ends in channels], None, ranks[0].heartbeat
    )
    followers = [
        Follower(rank.executor, ends[1], rank.heartbeat) for rank, ends in zip(ranks[1:], channels, strict=True)
    ]

    async def new_router():
        return FakeRouter(await connect(listener.address, "secret", "router"))

    with closing(await listener.start()):
        tasks = [asyncio.create_task(loop.run()) for loop in (leader, *followers)]
        try:
            router = await new_router()
            yield SimpleNamespace(
                ranks=ranks, scheduler=scheduler, router=router, new_router=new_router, tasks=tasks, channels=channels
            )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def request(sequence_id, length=10, max_tokens=3, **more):
    return AddRequest(sequence_id, "", array("i", [7] * length).tobytes(), length, SamplingParams(max_tokens), **more)


@run_async
async def test_followers_run_the_leaders_plans_in_its_order():
    async with tp_group(3) as group:
        assert await group.router.next(EngineOutput.__args__) == INFO
        group.router.send(request(1), request(2, length=300))
        outputs = [await group.router.next(TokenOutput) for _ in range(6)]
        assert [output.finish_reason for output in outputs if output.id == 2] == [None, None, "length"]
        await until(lambda: all(rank.log == group.ranks[0].log for rank in group.ranks))


@run_async
async def test_a_mask_waits_for_the_token_before_it_and_reaches_every_rank(monkeypatch):
    monkeypatch.setattr("disagg.scheduler.mask_jobs.DEADLINE_SECONDS", 60)  # or a pause would defer a mask
    async with tp_group(2) as group:
        leader, follower = group.ranks
        leader.device_is_stuck = True
        group.router.send(AddRequest(1, "", bytes(40), 10, SamplingParams(2, bad_words=((TOKEN, 0),))))
        await until(lambda: len(follower.logged(StepPlan)) == 2)  # the second forward pass does not wait
        assert leader.logged(TokenMasks) == [TokenMasks((1,), b"\xff\xff")]
        leader.device_is_stuck = False
        await until(lambda: len(follower.logged(TokenMasks)) == 2)
        assert follower.log == leader.log and leader.log[-1] == TokenMasks((1,), b"\xfe\xff")


@run_async
async def test_all_that_has_arrived_is_read_before_the_next_step():
    async with tp_group(1) as group:
        await group.router.next(EngineInfo)
        for number in range(500):  # each in a packet of its own
            group.router.send(request(number, length=100, max_tokens=1000))
        for number in range(500):
            group.router.send(Abort(number))
        group.router.send(request(500, max_tokens=1))
        while (await group.router.next(TokenOutput)).id != 500:
            pass
        assert len(group.ranks[0].logged(StepPlan)) <= 2


@run_async
async def test_every_rank_drops_its_links_when_the_router_is_gone():
    async with tp_group(2) as group:
        group.router.send(Link("decode", (), True))
        await until(lambda: group.ranks[1].logged(Link))
        group.router.channel.close()
        await until(lambda: all(rank.logged(Unlink) == [Unlink("decode")] for rank in group.ranks))


@run_async
async def test_a_handoff_that_finishes_during_a_step_joins_the_next():
    async with tp_group(1) as group:
        rank = group.ranks[0]
        group.scheduler.chunking.record(plan_of(10), seconds=1000)
        rank.device_is_stuck = True
        group.router.send(request(1, max_tokens=50), request(2, receive_from="prefill"))
        await group.router.next(BlocksReserved)
        rank.events.append(TransferDone(2, 100))
        group.router.send(FirstToken(2, TOKEN))
        await until(lambda: group.scheduler.sequences[2].num_output_tokens)
        rank.device_is_stuck = False
        await until(lambda: len(rank.logged(StepPlan)) > 1)
        assert [{chunk.id for chunk in plan.chunks} for plan in rank.logged(StepPlan)[:2]] == [{1}, {1, 2}]


@run_async
async def test_a_plan_larger_than_the_sockets_buffers_has_left_before_the_leader_starts_it():
    async with tp_group(2, max_model_len=2_000_000) as group:
        unsent = []
        transport, prepare = group.channels[0][0]._writer.transport, group.ranks[0].prepare
        group.ranks[0].prepare = lambda plan: unsent.append(transport.get_write_buffer_size()) or prepare(plan)
        group.router.send(request(1, length=1_000_000))
        await until(lambda: group.ranks[1].log)
        assert unsent[0] == 0


@run_async
async def test_kv_is_offered_and_the_connector_polled_after_each_layer_on_every_rank():
    async with tp_group(2) as group:
        group.router.send(request(1, send_to="decode"), StartTransfer(1, 0))
        await group.router.next(TokenOutput)
        await until(lambda: len(group.ranks[1].log) == len(group.ranks[0].log))
        for rank in group.ranks:
            assert [type(entry) for entry in rank.log[:3]] == [Send, SendFrom, StepPlan]
            assert rank.log[3:] == [(10, 1), "polled", (10, 2), "polled", (10, 3), "polled"]


@run_async
async def test_a_transfer_is_done_only_when_every_rank_says_so():
    async with tp_group(3) as group:
        group.router.send(request(1, receive_from="prefill"), FirstToken(1, TOKEN))
        await group.router.next(BlocksReserved)
        for rank in group.ranks[:2]:
            rank.events.append(TransferDone(1, 100))
        await until(lambda: group.scheduler.handoffs._handoffs[1].num_ranks_done == 2)
        assert not group.ranks[0].logged(StepPlan)
        group.ranks[2].events.append(TransferDone(1, 100))
        await group.router.next(KVReceived)
        await group.router.next(TokenOutput)
        assert group.scheduler.counters.kv_bytes_received == 300


@run_async
async def test_a_transfer_that_fails_on_one_rank_is_released_on_all():
    async with tp_group(3) as group:
        group.router.send(request(1, receive_from="prefill"))
        await until(lambda: group.ranks[2].logged(Receive))
        group.ranks[2].events.append(TransferFailed(1, "a bad frame"))
        assert await group.router.next(TransferFailed) == TransferFailed(1, "a bad frame")
        await until(lambda: all(rank.logged(Release) == [Release(1)] for rank in group.ranks))
        assert not group.scheduler.sequences


@pytest.mark.parametrize(
    ("answers", "worst"),
    [([(9.0, None), (4.0, None), (None, None)], 1), ([(1.0, None), (9.0, None), (None, "no route")], 2)],
)
@run_async
async def test_a_link_is_as_good_as_its_worst_rank(answers, worst):
    async with tp_group(3) as group:
        group.router.send(Link("peer", (), True))
        await until(lambda: all(rank.logged(Link) for rank in group.ranks))
        for rank, answer in zip(group.ranks, answers, strict=True):
            rank.events.append(LinkReady("peer", *answer))
        assert await group.router.next(LinkReady) == LinkReady("peer", *answers[worst])


@run_async
async def test_a_stuck_device_stops_the_heartbeat_and_keeps_an_aborted_sequences_blocks():
    async with tp_group(1) as group:
        rank = group.ranks[0]
        rank.device_is_stuck = True
        group.router.send(request(1, max_tokens=50))
        await until(lambda: len(rank.logged(StepPlan)) == MAX_STEPS_IN_FLIGHT)
        heartbeats = rank.heartbeats
        group.router.send(Abort(1))
        await until(lambda: not group.scheduler.running)
        assert rank.heartbeats == heartbeats and len(rank.logged(StepPlan)) == MAX_STEPS_IN_FLIGHT
        assert group.scheduler.cache.num_free_blocks < group.scheduler.cache.num_blocks
        rank.device_is_stuck = False
        await until(lambda: group.scheduler.cache.num_free_blocks == group.scheduler.cache.num_blocks)
        assert rank.heartbeats > heartbeats


@pytest.mark.parametrize("first_closes", [True, False])
@run_async
async def test_a_routers_sequences_end_with_it_and_the_next_router_starts_afresh(first_closes):
    async with tp_group(1) as group:
        group.router.send(request(1, receive_from="prefill"))
        await group.router.next(BlocksReserved)
        if first_closes:
            group.router.channel.close()
            await until(lambda: not group.scheduler.sequences)
        second = await group.new_router()
        assert await second.next(EngineOutput.__args__) == INFO
        assert (await second.next(EngineStats)).running == 0
        second.send(request(2))
        assert (await second.next(TokenOutput)).id == 2


@run_async
async def test_a_router_that_reads_nothing_holds_up_no_step():
    async with tp_group(1) as group:
        group.router.channel._writer.transport.pause_reading()
        group.router.send(Link("peer", (), True))
        await until(lambda: group.ranks[0].logged(Link))
        group.ranks[0].events.append(LinkReady("peer", error="x" * 50_000_000))  # more than any socket holds
        await until(lambda: not group.ranks[0].events)
        group.router.send(request(1, max_tokens=20))
        await until(lambda: len(group.ranks[0].logged(StepPlan)) == 20)


@pytest.mark.parametrize("dead", [0, 1])
@run_async
async def test_a_rank_ends_when_the_other_is_gone(dead):
    async with tp_group(2) as group:
        group.channels[0][dead].close()
        with pytest.raises(ExceptionGroup) as caught:
            await group.tasks[1 - dead]
        assert caught.group_contains(ConnectionError, match="is gone")


@asynccontextmanager
async def lockstep_ranks(count):
    peers = [[] for _ in range(count)]
    for first in range(count):
        for second in range(first):
            ends = await channel_pair(StepAnnouncement, StepAnnouncement)
            peers[first].append(ends[0])
            peers[second].append(ends[1])
    ranks = [Lockstep(channels) for channels in peers]
    readers = asyncio.gather(*(rank.read_peers(wake=lambda: None) for rank in ranks))
    yield ranks
    readers.cancel()
    with suppress(asyncio.CancelledError):
        await readers


def plan_of(*lengths):
    return StepPlan(tuple(Chunk(index, 0, length, True) for index, length in enumerate(lengths)))


@run_async
async def test_lockstep_ranks_agree_on_each_step_and_idle_ones_pad():
    work = [[plan_of(1, 1), plan_of(1), plan_of(1, 1, 1)], [plan_of(1, 40)], []]

    async def steps(rank, plans):
        agreed = []
        while len(agreed) < 3:
            if plan := rank.next_plan(lambda: plans.pop(0) if plans else None):
                agreed.append((plan.num_tokens, plan.dp_max_tokens, plan.dp_all_decode))
            await asyncio.sleep(0)
        return agreed

    async with lockstep_ranks(3) as ranks:
        assert await asyncio.gather(*map(steps, ranks, work)) == [
            [(2, 41, False), (1, 1, True), (3, 3, True)],
            [(41, 41, False), (0, 1, True), (0, 3, True)],
            [(0, 41, False), (0, 1, True), (0, 3, True)],
        ]
        for _ in range(20):  # with no work left, nobody starts a step
            assert [rank.next_plan(lambda: None) for rank in ranks] == [None] * 3
            await asyncio.sleep(0)


@run_async
async def test_lockstep_waits_for_the_slowest_rank_and_schedules_only_once():
    async with lockstep_ranks(2) as (busy, slow):
        plans = [plan_of(5), plan_of(6)]
        for _ in range(20):
            assert busy.next_plan(plans.pop) is None
            await asyncio.sleep(0)
        assert len(plans) == 1
        await until(lambda: slow.next_plan(lambda: None))
        while not (plan := busy.next_plan(plans.pop)):
            await asyncio.sleep(0)
        assert plan.num_tokens == 6

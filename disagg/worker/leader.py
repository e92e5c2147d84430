"""The loop of an engine's first rank. It talks to the router, runs the scheduler, and leads the other ranks.

Everything runs on one thread, as asyncio tasks: one launches steps and polls the device and the connector, and the
others read sockets. A step is launched a few layers at a time, so messages and KV keep moving during it.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from msgspec.structs import replace

from disagg.protocol import (
    TOKEN_BYTES,
    Abort,
    AddRequest,
    CacheChanged,
    EngineInfo,
    EngineRequest,
    EngineStats,
    FirstToken,
    StartTransfer,
)
from disagg.runner.sampler import PendingResult
from disagg.scheduler.plan import StepPlan, StepResult, TokenMasks
from disagg.scheduler.scheduler import Scheduler
from disagg.wire import Channel, Listener
from disagg.worker.executor import Executor
from disagg.worker.follower import FollowerMessage
from disagg.worker.lockstep import Lockstep
from disagg.worker.pipeline import LastStageResults
from kv_transfer.messages import BlocksCopied, ConnectorEvent, Link, LinkReady, TransferDone, TransferFailed, Unlink

log = logging.getLogger(__name__)
MAX_STEPS_IN_FLIGHT = 2  # the next step is planned and launched while the GPU runs this one
MAX_READ_SECONDS = 0.25  # between two steps, so that a flood of requests cannot stop the running ones


class _LaunchedStep(NamedTuple):
    plan: StepPlan
    pending: PendingResult | LastStageResults
    launch_time: float
    planning_delay: float  # from its start until the next step is planned


class Leader:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        info: EngineInfo,
        listener: Listener,
        followers: list[Channel[FollowerMessage]],
        lockstep: Lockstep | None,
        heartbeat: Callable[[], None],
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._outbox = scheduler.outbox
        self._info = info
        self._listener = listener
        self._followers = followers
        self._lockstep = lockstep
        self._heartbeat = heartbeat
        self._router: Channel[EngineRequest] | None = None
        self._steps_in_flight: deque[_LaunchedStep] = deque()
        self._max_steps_in_flight = MAX_STEPS_IN_FLIGHT + scheduler.settings.pp - 1  # one more for each later stage
        self._last_stage_results = LastStageResults()
        self._last_finish_time = 0.0
        self._peers: set[str] = set()
        self._link_answers: dict[str, list[LinkReady]] = {}  # by peer, from the ranks that have answered so far
        self._last_stats = EngineStats()

    @property
    def is_idle(self) -> bool:
        """A sequence is kept until its last step has finished. Padding for other ranks has no sequences."""
        host = self._scheduler.cache.host
        return not (self._scheduler.sequences or self._steps_in_flight or (host and host.is_copying))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._scheduler.constraints.on_job_done = lambda: loop.call_soon_threadsafe(self._executor.wake)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._run_steps())
                tasks.create_task(self._accept_routers(tasks))
                for follower in self._followers:
                    tasks.create_task(self._read_follower(follower))
                if self._lockstep:
                    tasks.create_task(self._lockstep.read_peers(self._executor.wake))
        finally:
            self._drop_router()
            self._scheduler.constraints.close()

    # Steps

    async def _run_steps(self) -> None:
        while True:
            await self._catch_up_with_router()
            self._poll()
            plan = self._next_plan()
            if plan:
                await self._launch(plan)
            else:
                self._send_commands()
                self._send_outputs()
                await self._executor.sleep(steps_in_flight=bool(self._steps_in_flight))

    async def _catch_up_with_router(self) -> None:
        """An abort may be behind megabytes of requests, and each turn of the event loop reads only 256 KiB."""
        deadline = time.monotonic() + MAX_READ_SECONDS
        while self._router and self._router.has_unread_bytes and time.monotonic() < deadline:
            for _ in range(3):  # the socket is read, the reader is woken, and it handles the messages
                await asyncio.sleep(0)

    def _next_plan(self) -> StepPlan | None:
        if len(self._steps_in_flight) >= self._max_steps_in_flight:
            return None
        for step in self._steps_in_flight:
            if self._seconds_running(step) < step.planning_delay:
                return None
        if self._steps_in_flight and self._scheduler.needs_results:
            return None
        if self._lockstep:
            return self._lockstep.next_plan(self._scheduler.schedule)
        return self._scheduler.schedule()

    async def _launch(self, plan: StepPlan) -> None:
        launch_time = time.monotonic()
        self._send_commands()
        await self._tell_followers(plan)
        runner = self._executor.runner
        step = runner.prepare(plan)
        async for _ in self._executor.run_layers(step):
            self._poll()
            self._send_outputs()
        pending = runner.sample(step, await self._token_masks(plan) if plan.needs_masks else None)
        if self._executor.pipeline:  # the first stage is free for the next step at once
            self._steps_in_flight.append(_LaunchedStep(plan, self._last_stage_results, launch_time, 0))
            return

        # Planning late lets a hand-off or a prompt join the very next step. Steady decoding has no need of it.
        host = self._scheduler.cache.host
        is_worth_waiting = self._scheduler.handoffs.any_open or not plan.only_decodes or (host and host.is_loading)
        delay = self._scheduler.chunking.planning_delay(plan) if is_worth_waiting else 0
        self._steps_in_flight.append(_LaunchedStep(plan, pending, launch_time, delay))

    async def _token_masks(self, plan: StepPlan) -> TokenMasks:
        while self._steps_in_flight:  # the masks depend on the tokens that these sample
            await self._executor.sleep(steps_in_flight=True)
            self._poll()
        masks = self._scheduler.token_masks(plan)
        await self._tell_followers(masks)
        return masks

    async def _tell_followers(self, message: StepPlan | TokenMasks) -> None:
        for follower in self._followers:
            follower.send([message])
        for follower in self._followers:
            await follower.drain()  # a collective would block this thread, with part of the message still unsent

    def _seconds_running(self, oldest: _LaunchedStep) -> float:
        """The device starts a step when it has been launched and the one before it has finished."""
        return time.monotonic() - max(oldest.launch_time, self._last_finish_time)

    def _poll(self) -> None:
        """Collects finished steps and the connector's events.

        Tokens are sent at once. Other outputs stay in the outbox, so that sending them does not delay the next step.
        """
        if not self._steps_in_flight:  # a step that never ends must not look alive
            self._heartbeat()
        is_timed = True
        while self._steps_in_flight and self._steps_in_flight[0].pending.is_ready():
            step = self._steps_in_flight.popleft()
            seconds = self._seconds_running(step)
            self._last_finish_time = time.monotonic()
            self._scheduler.update(step.plan, step.pending.result())
            self._send_outputs()
            if is_timed:
                self._scheduler.chunking.record(step.plan, seconds)
            is_timed = False  # if the next has finished too, this poll came late, and nobody saw how long it took
            self._heartbeat()
        self._send_commands()
        for event in self._executor.connector.poll():
            self._on_connector_event(event)
        self._scheduler.advance_handoffs()
        self._send_commands()

    def _send_commands(self) -> None:
        if host := self._scheduler.cache.host:
            self._outbox.to_connectors += host.take_commands()
        if commands := self._outbox.to_connectors:
            self._outbox.to_connectors = []
            for follower in self._followers:
                follower.send(commands)
            for command in commands:
                self._executor.connector.apply(command)

    def _send_outputs(self) -> None:
        outputs = self._outbox.to_router
        self._outbox.to_router = []
        added, removed = self._scheduler.cache.take_changes()
        if added or removed:
            outputs.insert(0, CacheChanged(added, removed))  # before the token after which a client may come back
        stats = self._stats()
        if stats != self._last_stats:
            self._last_stats = replace(stats, counters=copy(stats.counters))
            outputs.insert(0, stats)  # a client that has its last token then finds the counters up to date
        if outputs and self._router:
            self._router.send(outputs)

    def _stats(self) -> EngineStats:
        return EngineStats(
            free_blocks=self._scheduler.cache.num_free_blocks,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            staging_in_use=self._executor.connector.paths.slots_in_use,
            counters=self._scheduler.counters,
        )

    # The router

    async def _accept_routers(self, tasks: asyncio.TaskGroup) -> None:
        """A router that has restarted takes the place of the last one."""
        while True:
            _, streams = await self._listener.accept()
            self._drop_router()
            self._router = Channel(streams, EngineRequest, "the router")
            self._router.send([self._info])
            self._outbox.to_router = [CacheChanged(*self._scheduler.cache.take_changes(everything=True))]
            self._last_stats = EngineStats()
            tasks.create_task(self._read_router(self._router))
            self._executor.wake()

    async def _read_router(self, router: Channel[EngineRequest]) -> None:
        while True:
            try:
                requests = await router.receive()
            except ConnectionError:
                break
            if router is not self._router:
                return
            for request in requests:
                self._on_request(request)
            self._executor.wake()
            for request in requests:
                if isinstance(request, AddRequest):  # later, so that an idle engine starts its step first
                    asyncio.get_running_loop().call_soon(_log_request, request)
        if router is self._router:
            self._drop_router()

    def _drop_router(self) -> None:
        """Its clients went with it, so their sequences end.

        So do its links. Nobody would report a peer's death, and a link keeps the peer's staging memory allocated.
        """
        if self._router:
            self._router.close()
            self._router = None
        for sequence_id in list(self._scheduler.sequences):
            self._scheduler.abort(sequence_id)
        for peer in list(self._peers):
            self._on_request(Unlink(peer))
        self._executor.wake()

    def _on_request(self, request: EngineRequest) -> None:
        match request:
            case AddRequest():
                self._scheduler.add_request(request)
            case StartTransfer():
                self._scheduler.handoffs.on_start_transfer(request)
            case FirstToken():
                self._scheduler.handoffs.on_first_token(request)
            case Abort():
                self._scheduler.abort(request.id)
            case Link():
                self._peers.add(request.peer)
                self._link_answers[request.peer] = []
                self._outbox.to_connectors.append(request)
            case Unlink():
                self._peers.discard(request.peer)
                self._link_answers.pop(request.peer, None)
                self._outbox.to_connectors.append(request)

    # The ranks' connectors

    async def _read_follower(self, follower: Channel[FollowerMessage]) -> None:
        while True:
            for message in await follower.receive():
                if isinstance(message, StepResult):
                    self._last_stage_results.arrived.append(message)
                else:
                    self._on_connector_event(message)
            self._executor.wake()

    def _on_connector_event(self, event: ConnectorEvent) -> None:
        match event:
            case TransferDone():
                self._scheduler.handoffs.on_rank_done(event)
            case TransferFailed():
                self._scheduler.handoffs.on_rank_failed(event)
            case BlocksCopied() if self._scheduler.cache.host:
                self._scheduler.cache.host.on_copied(event)
            case LinkReady() if event.peer in self._link_answers:
                answers = self._link_answers[event.peer]
                answers.append(event)
                if len(answers) == 1 + len(self._followers):
                    del self._link_answers[event.peer]
                    self._outbox.to_router.append(_worst(answers))


def _worst(answers: list[LinkReady]) -> LinkReady:
    """A link is as good as its worst rank: one with an error, or else the slowest."""
    for answer in answers:
        if answer.error:
            return answer
    return min(answers, key=lambda answer: answer.bytes_per_second or math.inf)


def _log_request(request: AddRequest) -> None:
    work = "prefill and decode"
    if request.send_to:
        work = "prefill"
    elif request.receive_from:
        work = "decode"
    log.info("request %s: %s, %d tokens", request.request_id, work, len(request.token_ids) // TOKEN_BYTES)

"""The loop of an engine's first rank. It moves events into the engine core, and its plans and messages out.

Everything runs on one thread, as asyncio tasks: one launches steps and polls the device and the connector, and the
others read sockets. A step is launched a few layers at a time, so messages and KV keep moving during it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from disagg.core.engine_core import EngineCore
from disagg.core.lockstep import StepAnnouncement
from disagg.runner.outputs import Step
from disagg.runner.sampler import PendingResult
from disagg.scheduler.plan import StepPlan, StepResult, TokenMasks
from disagg.wire import Channel, Listener
from disagg.worker.connections import Connections
from disagg.worker.executor import Executor
from disagg.worker.expert_load import ExpertLoad
from disagg.worker.follower import FollowerMessage, Suspended
from disagg.worker.pipeline import LastStageResults


class Leader:
    def __init__(
        self,
        executor: Executor,
        core: EngineCore,
        listener: Listener,
        followers: Sequence[Channel[FollowerMessage]],
        lockstep_peers: Sequence[Channel[StepAnnouncement]],
        heartbeat: Callable[[], None],
        expert_load: ExpertLoad | None = None,
    ) -> None:
        self.core = core
        self._executor = executor
        self._connections = Connections(core, listener, executor.wake)
        self._followers = followers
        self._lockstep_peers = lockstep_peers
        self._heartbeat = heartbeat
        self._expert_load = expert_load
        self._results: deque[PendingResult | LastStageResults] = deque()  # one for each step in flight
        self._last_stage_results = LastStageResults()
        self._has_suspended_followers = False

    @property
    def is_quiescent(self) -> bool:
        """Whether the engine is suspended, and this rank has finished with its weights and its KV cache."""
        return self._has_suspended_followers and self.core.is_idle and not self._executor.connector.busy

    def resume(self) -> None:
        self._suspend_followers(False)
        self.core.resume(time.monotonic())

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        constraints = self.core.scheduler.constraints
        constraints.on_job_done = lambda: loop.call_soon_threadsafe(self._executor.wake)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._connections.serve())
                tasks.create_task(self._run_steps())
                for follower in self._followers:
                    tasks.create_task(self._read_follower(follower))
                for index, peer in enumerate(self._lockstep_peers):
                    tasks.create_task(self._read_lockstep_peer(index, peer))
        finally:
            constraints.close()

    async def _run_steps(self) -> None:
        while True:
            await self._connections.catch_up()
            self._poll()
            plan = self.core.next_plan(time.monotonic())
            if self.core.lockstep and (announcements := self.core.lockstep.take_announcements()):
                for peer in self._lockstep_peers:
                    peer.send(announcements)
            if plan:
                await self._launch(plan)
            else:
                self._send_commands()
                self._send_messages()
                if self.core.is_suspended and self.core.is_idle:
                    self._suspend_followers(True)
                await self._executor.sleep(steps_in_flight=bool(self._results))

    def _suspend_followers(self, is_suspended: bool) -> None:
        if is_suspended != self._has_suspended_followers:
            self._has_suspended_followers = is_suspended
            for follower in self._followers:
                follower.send([Suspended(is_suspended)])

    async def _launch(self, plan: StepPlan) -> None:
        launch_time = time.monotonic()
        self._send_commands()
        await self._tell_followers(plan)
        if self._expert_load:
            self._expert_load.before_step()
        runner = self._executor.runner
        step = runner.prepare(plan)
        async for _ in self._executor.run_layers(step):
            self._poll()
            self._send_messages()
        pending = runner.sample(step, await self._token_masks(step) if plan.needs_masks else None)
        self._results.append(self._last_stage_results if self._executor.pipeline else pending)
        self.core.on_launched(plan, launch_time)

    async def _token_masks(self, step: Step) -> TokenMasks:
        while self._results or not step.drafts.is_ready():
            await self._executor.sleep(steps_in_flight=True)
            self._poll()
        masks = self.core.token_masks(step.plan, step.drafts.result().token_ids)
        await self._tell_followers(masks)
        return masks

    async def _tell_followers(self, message: StepPlan | TokenMasks) -> None:
        for follower in self._followers:
            follower.send([message])
        for follower in self._followers:
            await follower.drain()  # a collective would block this thread, with part of the message still unsent

    def _poll(self) -> None:
        """Collects finished steps and the connector's events.

        Tokens are sent at once. Other messages stay in the outbox, so that sending them does not delay the next step.
        """
        if not self._results:  # a hung step must stop the heartbeat
            self._heartbeat()
        if self._expert_load and (imbalance := self._expert_load.poll()):
            self.core.expert_imbalance = imbalance
        is_timed = True
        while self._results and self._results[0].is_ready():
            now = time.monotonic()
            self.core.on_step_finished(self._results.popleft().result(), now, is_timed)
            self._send_messages()
            is_timed = False  # if the next step has finished too, this poll is too late to time it
            self._heartbeat()
        self._send_commands()
        events = self._executor.connector.poll()
        now = time.monotonic()
        for event in events:
            self.core.on_connector_event(event, now)
        self.core.advance(now)
        self._send_commands()

    def _send_commands(self) -> None:
        if commands := self.core.outbox.take_commands():
            for follower in self._followers:
                follower.send(commands)
            for command in commands:
                self._executor.connector.apply(command)

    def _send_messages(self) -> None:
        self._connections.flush(self._executor.connector.paths.slots_in_use)

    async def _read_follower(self, follower: Channel[FollowerMessage]) -> None:
        while True:
            for message in await follower.receive():
                if isinstance(message, StepResult):
                    self._last_stage_results.arrived.append(message)
                else:
                    self.core.on_connector_event(message, time.monotonic())
            self._executor.wake()

    async def _read_lockstep_peer(self, index: int, peer: Channel[StepAnnouncement]) -> None:
        assert self.core.lockstep
        while True:
            self.core.lockstep.received[index].extend(await peer.receive())
            self._executor.wake()

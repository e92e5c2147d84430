"""The loop of every rank of an engine but the first. It runs its leader's plans and commands, and reports back."""

import asyncio
from collections import deque
from collections.abc import Callable

from disagg.runner.sampler import PendingResult
from disagg.scheduler.plan import StepPlan, StepResult, TokenMasks
from disagg.wire import Channel
from disagg.worker.executor import Executor
from kv_transfer.messages import ConnectorCommand, ConnectorEvent, Message


class Suspended(Message, frozen=True):
    """The leader has sent its last command before new weights or sleep, or has resumed."""

    is_suspended: bool


LeaderMessage = StepPlan | TokenMasks | ConnectorCommand | Suspended
FollowerMessage = StepResult | ConnectorEvent


class Follower:
    def __init__(
        self,
        executor: Executor,
        leader: Channel[LeaderMessage],
        heartbeat: Callable[[], None],
        reports_results: bool = False,
    ) -> None:
        """`reports_results` is for one rank of a pipeline's last stage, as the leader then does not sample."""
        self._executor = executor
        self._leader = leader
        self._heartbeat = heartbeat
        self._reports_results = reports_results
        self._unreported: deque[PendingResult] = deque()
        self._plans: deque[StepPlan] = deque()
        self._masks: deque[TokenMasks] = deque()
        self._is_suspended = False

    @property
    def is_quiescent(self) -> bool:
        """Whether the engine is suspended, and this rank has finished with its weights and its KV cache."""
        return self._is_suspended and not (self._plans or self._unreported or self._executor.connector.busy)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_leader())
            tasks.create_task(self._run_steps())

    async def _read_leader(self) -> None:
        while True:
            for message in await self._leader.receive():
                if isinstance(message, StepPlan):
                    self._plans.append(message)
                elif isinstance(message, TokenMasks):
                    self._masks.append(message)
                elif isinstance(message, Suspended):
                    self._is_suspended = message.is_suspended
                else:
                    self._executor.connector.apply(message)
            self._executor.wake()

    async def _run_steps(self) -> None:
        runner = self._executor.runner
        while True:
            self._poll()
            if not self._plans:
                await self._executor.sleep(steps_in_flight=bool(self._unreported))
                continue
            step = runner.prepare(self._plans.popleft())
            async for _ in self._executor.run_layers(step):
                self._poll()
            while step.plan.needs_masks and not self._masks:
                await self._executor.sleep(steps_in_flight=True)
                self._poll()
            # The ranks of a TP group all sample the same tokens, so none are sent between them.
            pending = runner.sample(step, self._masks.popleft() if step.plan.needs_masks else None)
            if self._reports_results:
                self._unreported.append(pending)

    def _poll(self) -> None:
        self._heartbeat()
        while self._unreported and self._unreported[0].is_ready():
            self._leader.send([self._unreported.popleft().result()])
        if events := self._executor.connector.poll():
            self._leader.send(events)

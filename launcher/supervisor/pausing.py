"""Pause, sleep and a reset of the prefix cache, for the whole deployment.

A pause happens in the routers, which hold requests back, and in the engines, which hand theirs back to the routers. A
request that is kept goes on from its last token afterwards, as it would after a crash. So its KV is always that of the
weights that continue it.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from disagg.router.status import InstanceState
from disagg.settings import AWAKE, Residency, WeightsPlace
from launcher.errors import Failed
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.instances import InstanceService
from launcher.supervisor.rank_control import Weights
from launcher.supervisor.supervisor import Supervisor
from topology.errors import Refused

PauseMode = Literal["abort", "wait", "keep"]  # what happens to running requests
WakeTag = Literal["weights", "kv_cache", "scheduling"]
WEIGHTS_BY_LEVEL: dict[int, WeightsPlace] = {1: "host", 2: "discarded"}
IN_TRANSITION = (InstanceState.STARTING, InstanceState.STOPPING)
POLL_SECONDS = 0.01
log = logging.getLogger(__name__)


class Pauser:
    def __init__(self, supervisor: Supervisor, queue: ChangeQueue) -> None:
        self._supervisor = supervisor
        self._context = supervisor.context
        self._queue = queue
        self._is_paused = False  # by a call of `pause`, as opposed to a sleep or an update
        self.is_sleeping = False

    @property
    def is_paused(self) -> bool:
        return self._is_paused or self.is_sleeping

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        async with self._queue.exclusive():
            self._is_paused = True
            await self._suspend(mode)
            if clear_cache:
                await self._reset_cache()
        log.info("Paused")

    async def resume(self) -> None:
        """A deployment that sleeps goes on only once it has been woken."""
        async with self._queue.exclusive():
            self._is_paused = False
            await self._resume_if_free()

    async def sleep(self, level: int, mode: PauseMode, drain_seconds: float = 0) -> None:
        """Level 0 only pauses. Level 1 moves the weights to host memory, and level 2 discards them."""
        async with self._queue.exclusive():
            instances = self._supervisor.instances
            if level and not all(each.can_sleep for each in instances):
                raise Refused("On GPUs, sleep needs --enable-sleep-mode. Run `disagg apply --enable-sleep-mode` first.")
            if level == 2:
                await self._check_reloadable()
            self.is_sleeping = True
            await self._drain(drain_seconds)
            await self._suspend(mode)
            if level and self._context.pause.residency.weights != "discarded":
                await self._set(residency=Residency(WEIGHTS_BY_LEVEL[level], has_kv_cache=False))
            # One that is restarting takes memory until it is up and has followed, and the trainer needs that memory.
            await self._until(lambda: all(each.state not in IN_TRANSITION for each in instances))
        log.info("Asleep at level %d", level)

    async def wake(self, tags: Collection[WakeTag] = (), ends_pause: bool = True) -> None:
        """Without tags, it takes all its memory back. Once it has, it serves again, as vLLM does."""
        async with self._queue.exclusive():
            before = self._context.pause.residency
            weights: WeightsPlace = "device" if not tags or "weights" in tags else before.weights
            await self._set(residency=Residency(weights, not tags or "kv_cache" in tags or before.has_kv_cache))
            if refusal := next(filter(None, (each.refusal for each in self._supervisor.instances)), None):
                await self._set(residency=before)
                raise refusal
            if self.is_sleeping and self._context.pause.residency == AWAKE:
                self.is_sleeping = False
                self._is_paused &= not ends_pause
                await self._resume_if_free()

    async def reset_prefix_cache(self) -> None:
        async with self._queue.exclusive():
            await self._reset_cache()

    async def change_weights(self, weights: Weights) -> None:
        """Call it within `exclusive`. Unless a trainer has paused them, running requests finish on the old weights."""
        files, instances = weights.target.files, self._supervisor.instances
        await self._supervisor.stage(weights, instances)
        await self._suspend("keep" if self.is_paused else "wait")
        before, files.received = files.received, weights.received
        await self._set()
        is_taken = any(each.serving for each in instances)
        if not is_taken:  # if they were bad, no instance could ever start again
            files.received = before
        await self._resume_if_free()
        if not is_taken:
            raise Failed(f"no instance is running that could take it. {_last_failure(instances)}")

    async def _check_reloadable(self) -> None:
        """The ranks also keep the files open, which shortens the wake."""
        try:
            await self._supervisor.stage(Weights.of(self._queue.target), self._supervisor.instances)
        except (Failed, Refused) as error:
            raise Refused(f"Level 2 would discard weights that cannot be loaded again: {error}") from None

    async def _reset_cache(self) -> None:
        """With a new salt, no earlier block matches in any tier. Those blocks are evicted like any unused ones."""
        self._supervisor.routers.cache_epoch = secrets.token_hex(8)
        await self._supervisor.routers.configure(self._queue.target, is_final=True)

    async def _drain(self, seconds: float) -> bool:
        """Holds new requests back. Returns whether the running ones have finished in time."""
        routers, instances = self._supervisor.routers, self._supervisor.instances
        await self._set(holds_requests=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._until(lambda: all(routers.has_drained(each.name) for each in instances))
                return True
        return False

    async def _suspend(self, mode: PauseMode) -> None:
        has_drained = await self._drain(self._context.config.version_seconds if mode == "wait" else 0)
        if mode == "abort" or (mode == "wait" and not has_drained):
            await self._set(num_aborts=self._context.pause.num_aborts + 1)
        await self._set(is_suspended=True)

    async def _resume_if_free(self) -> None:
        if self._context.pause.holds_requests and not self.is_paused:
            running = [each for each in self._supervisor.instances if each.serving]
            await self._set(is_suspended=False)  # discarded weights are loaded here
            have_all_failed = running and not any(each.serving for each in running)
            await self._set(holds_requests=False)
            if have_all_failed:
                raise Failed(f"No instance could resume. {_last_failure(running)}")
            log.info("Resumed")

    async def _set(self, **changes: Any) -> None:
        """Returns once the routers and all running instances have followed. One that fails meanwhile restarts later."""
        supervisor = self._supervisor
        supervisor.set_pause(replace(self._context.pause, **changes))
        await self._until(lambda: all(each.is_settled for each in supervisor.instances) and supervisor.routers.in_sync)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._supervisor.check()
            await asyncio.sleep(POLL_SECONDS)


def _last_failure(instances: Sequence[InstanceService]) -> str:
    causes = (f"{each.name} failed: {str(each.last_error).rstrip('.')}. " for each in instances if each.last_error)
    return next(causes, "") + "See `disagg status`."

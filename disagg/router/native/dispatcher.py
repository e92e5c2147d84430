"""Turns a job into tokens, moving it to other engines, with its tokens so far, whenever an attempt fails."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import closing

from disagg.protocol import Token
from disagg.router.errors import ApiError
from disagg.router.metrics import Metrics
from disagg.router.native.attempt import Attempt
from disagg.router.native.fleet import Fleet
from disagg.router.native.job import Job
from disagg.router.native.placement import Placement, place

log = logging.getLogger(__name__)
MOST_ATTEMPTS = 6
MOST_CRASHES = 3
LONGEST_WAIT = 600.0  # for a restart


class Dispatcher:
    def __init__(self, fleet: Fleet, metrics: Metrics, local_prefill_tokens: int) -> None:
        self._fleet, self._metrics, self._local_prefill_tokens = fleet, metrics, local_prefill_tokens

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        last = job.moments["arrived"]
        try:
            for attempts in range(1, MOST_ATTEMPTS + 1):
                placement = await self._place(job)
                with closing(Attempt(job, placement)) as attempt:
                    while isinstance(outcome := await attempt.outcomes.get(), Token):
                        last = self._record(job, outcome, last)
                        yield outcome
                        if outcome.finish_reason:
                            return
                job.crashed += filter(None, [outcome.crashed])
                log.warning("request %s: attempt %d failed: %s", job.label, attempts, outcome.reason)
                if len(job.crashed) == MOST_CRASHES or attempts == MOST_ATTEMPTS:
                    raise ApiError(503, f"The request failed {attempts} times. The last time, {outcome.reason}.")
                self._metrics.retries.labels("crash" if outcome.crashed else "transfer").inc()
        finally:
            if "first token" in job.moments:
                self._conclude(job, placement)

    async def _place(self, job: Job) -> Placement:
        try:
            async with asyncio.timeout(LONGEST_WAIT):
                while not (placement := place(self._fleet, job, self._local_prefill_tokens)):
                    if not self._worth_waiting(job):
                        raise ApiError(503, "No instance can serve the request, and none is starting.")
                    await self._fleet.changed.wait()
        except TimeoutError:
            raise ApiError(503, f"No instance could serve the request for {LONGEST_WAIT:g} s.") from None
        return placement

    def _worth_waiting(self, job: Job) -> bool:
        coming = [member for member in self._fleet.members if member.state not in ("failed", "draining")]
        pinned = {pin.partition("/")[0] for pin in (job.pins.prefill, job.pins.decode, job.pins.alone) if pin}
        roles = {member.role for member in coming}
        complete = bool(job.pins.alone) or "colocated" in roles or roles == {"prefill", "decode"}
        return complete and pinned <= {member.name for member in coming}

    def _record(self, job: Job, token: Token, last: float) -> float:
        now = time.monotonic()
        (self._metrics.token_gap if "first token" in job.moments else self._metrics.first_token).observe(now - last)
        job.moments.setdefault("first token", now)
        job.moments["ended"] = now
        job.tokens.append(token.token)
        return now

    def _conclude(self, job: Job, placement: Placement) -> None:
        self._metrics.request.observe(job.moments["ended"] - job.moments["arrived"])
        if "received" in job.moments:
            self._metrics.transfer.observe(job.timings()["transfer_ms"] / 1e3)
        writer = placement.decode or placement.prefill  # a chat's next turn starts with this answer
        writer.remember(job.keys(writer.hello.block_size), len(job.tokens) - 1)

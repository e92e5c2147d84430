"""Turns a job into tokens, moving it to other engines, with its tokens so far, whenever an attempt fails."""

import time
from collections.abc import AsyncGenerator
from contextlib import closing

from disagg.protocol import Token
from disagg.router.metrics import Metrics
from disagg.router.native.attempt import Attempt
from disagg.router.native.fleet import Fleet
from disagg.router.native.job import Job
from disagg.router.native.placement import Placement, place
from disagg.router.retries import Retries, wait_for_place


class Dispatcher:
    def __init__(self, fleet: Fleet, metrics: Metrics, local_prefill_tokens: int) -> None:
        self._fleet, self._metrics, self._local_prefill_tokens = fleet, metrics, local_prefill_tokens

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        fleet, last, retries = self._fleet, job.moments["arrived"], Retries(job.label, self._metrics)
        try:
            while True:
                placement = await wait_for_place(fleet, job.pins, lambda: place(fleet, job, self._local_prefill_tokens))
                with closing(Attempt(job, placement)) as attempt:
                    while isinstance(outcome := await attempt.outcomes.get(), Token):
                        last = self._record(job, outcome, last)
                        yield outcome
                        if outcome.finish_reason:
                            return
                job.crashed += filter(None, [outcome.crashed])
                retries.count(outcome.reason, bool(outcome.crashed))
        finally:
            if "first token" in job.moments:
                self._conclude(job, placement)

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

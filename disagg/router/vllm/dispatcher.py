"""Turns a job into vLLM's reply, trying again for as long as nothing has come of it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from disagg.router.errors import ApiError
from disagg.router.metrics import Metrics
from disagg.router.retries import Retries, wait_for_place
from disagg.router.vllm.attempt import attempt
from disagg.router.vllm.fleet import Fleet
from disagg.router.vllm.job import Job
from disagg.router.vllm.placement import place
from disagg.router.vllm.server import Setback


async def dispatch(job: Job, fleet: Fleet, metrics: Metrics) -> AsyncGenerator[bytes, None]:
    retries, begun = Retries(job.label, metrics), False
    while True:
        placement = await wait_for_place(fleet, job.pins, lambda: place(fleet, job))
        try:
            async with aclosing(attempt(job, placement)) as payloads:
                async for payload in payloads:
                    begun = True
                    yield payload
            return
        except Setback as setback:
            crashed = not await setback.server.check()
            if begun:  # vLLM cannot take up a sequence where another left off
                raise ApiError(503, f"The answer is incomplete: {setback}. Send the request again.") from None
            retries.count(str(setback), crashed)

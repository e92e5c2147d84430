"""Keeps long CPU work from stalling the event loop, and with it every stream and health check.

Without this, /health took 7.8 s behind 5,000 requests. A thread would not help, as parsing, validating and encoding
JSON hold the GIL.
"""

import asyncio
import time

WORK_SECONDS = 0.05  # per iteration of the loop

_deadlines: dict[asyncio.AbstractEventLoop, float] = {}  # for the loop's current iteration


def is_loop_busy() -> bool:
    """Whether this iteration has used up its time. The time counts from the iteration's first call."""
    loop = asyncio.get_running_loop()
    if loop in _deadlines:
        return time.monotonic() >= _deadlines[loop]
    _deadlines[loop] = time.monotonic() + WORK_SECONDS
    loop.call_soon(_deadlines.pop, loop)
    return False


async def yield_if_busy(is_new_request: bool = False) -> None:
    """Call it before each piece of work that grows with the request, or that thousands of tasks may start at once.

    New requests go first, in order of arrival: a task that slept on a timer wakes after those that only yielded.
    """
    while is_loop_busy():
        await asyncio.sleep(0 if is_new_request else 0.001)

"""An event loop on a virtual clock: where a real one would sleep, time jumps."""

import asyncio
import math
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")
CLOCK_RESOLUTION = 1e-9  # asyncio runs the timers that are due before the time plus this


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation is stuck: every task waits, and no timer is set")
        self.now += timeout
        if self.now + CLOCK_RESOLUTION == self.now:  # after months, rounding would keep a due timer waiting forever
            self.now = math.nextafter(self.now, math.inf)
        return []


def run_virtually(main: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine, with `time.monotonic` on the virtual clock. An error in any callback or task ends it."""
    selector = _JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    errors: list[BaseException] = []

    def stop_at(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        errors.append(context.get("exception") or RuntimeError(context["message"]))
        task.cancel()

    loop.set_exception_handler(stop_at)
    with (
        patch("time.monotonic", lambda: selector.now),
        patch("time.monotonic_ns", lambda: int(selector.now * 1e9)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        task = loop.create_task(main)
        runner.run(asyncio.wait([task]))
    if errors:
        raise errors[0]
    return task.result()

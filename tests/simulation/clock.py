"""An event loop on a virtual clock: where a real one would sleep, time jumps."""

import asyncio
import selectors
from unittest.mock import patch


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could ever happen"
        self.now += timeout
        return []


def run_virtually(main):
    """Runs the coroutine. An exception in any callback or task ends it too."""
    selector = _JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    errors = []

    def stop_at(_, context):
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


def later(seconds, function, *arguments):
    return asyncio.get_running_loop().call_later(seconds, function, *arguments)

"""The supervisor's asyncio helpers."""

import asyncio
import threading
import time
from collections.abc import Coroutine, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class ProgressDeadline:
    """A timeout that restarts whenever the observed progress value changes."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progress: Hashable = None
        self._stalled_seconds = 0.0
        self._checked_at = time.monotonic()

    def expired(self, progress: Hashable) -> bool:
        """Call it at least once a second. A longer pause counts as 1 s, as the launcher may have been suspended."""
        now = time.monotonic()
        self._stalled_seconds += min(now - self._checked_at, 1)
        self._checked_at = now
        if progress != self._progress:
            self._progress = progress
            self._stalled_seconds = 0
        return self._stalled_seconds >= self._seconds


class BackgroundLoop:
    """An event loop on its own thread, so that supervision continues while the main thread runs, say, a benchmark."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="supervisor", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result(timeout)
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)

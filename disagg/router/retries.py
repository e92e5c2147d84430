"""How long a request waits for an instance, and how often it is tried, whatever the engine."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from disagg.router.errors import ApiError
from disagg.router.member import Member
from disagg.router.metrics import Metrics
from disagg.router.pins import Pins

T = TypeVar("T")
log = logging.getLogger(__name__)
MOST_ATTEMPTS = 6
MOST_CRASHES = 3
LONGEST_WAIT = 600.0  # for a restart


class Roster(Protocol):
    members: list[Member]
    changed: asyncio.Event


class Retries:
    def __init__(self, label: str, metrics: Metrics) -> None:
        self._label, self._metrics = label, metrics
        self._attempts = self._crashes = 0

    def count(self, reason: str, crashed: bool) -> None:
        """Notes a failed attempt, and raises if it was the last."""
        self._attempts += 1
        self._crashes += crashed
        log.warning("request %s: attempt %d failed: %s", self._label, self._attempts, reason)
        if self._crashes == MOST_CRASHES or self._attempts == MOST_ATTEMPTS:
            raise ApiError(503, f"The request failed {self._attempts} times. The last time, {reason}.")
        self._metrics.retries.labels("crash" if crashed else "transfer").inc()


async def wait_for_place(roster: Roster, pins: Pins, place: Callable[[], T | None]) -> T:
    try:
        async with asyncio.timeout(LONGEST_WAIT):
            while not (placement := place()):
                if not _worth_waiting(roster.members, pins):
                    raise ApiError(503, "No instance can serve the request, and none is starting.")
                await roster.changed.wait()
    except TimeoutError:
        raise ApiError(503, f"No instance could serve the request for {LONGEST_WAIT:g} s.") from None
    return placement


def _worth_waiting(members: list[Member], pins: Pins) -> bool:
    coming = [member for member in members if member.state not in ("failed", "draining")]
    pinned = {pin.partition("/")[0] for pin in (pins.prefill, pins.decode, pins.alone) if pin}
    roles = {member.role for member in coming}
    complete = bool(pins.alone) or "colocated" in roles or roles == {"prefill", "decode"}
    return complete and pinned <= {member.name for member in coming}

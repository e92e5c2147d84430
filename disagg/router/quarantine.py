"""Finds a request that crashes the instances that run it, and keeps it from harming the others.

An attempt is unproven until it has made some progress. A crash makes suspects of the unproven attempts on that
instance, and progress clears a suspect. After two crashes a suspect is tried in isolation: its instances start nothing
else until it has made progress. If it crashes one again, it is the culprit, and is refused from then on.

A request may also crash an instance late in its answer, and then resume without harm. Such a crash is noted against
every answer that it broke off. If one of those is sent again, it is unproven until it has passed that point.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

CRASHES_BEFORE_ISOLATION = 2  # the first may have had any cause, and isolation is slow
OUTPUTS_TO_PROVE = 4  # more than one, as prefill makes the first
REMEMBER_SECONDS = 3600.0
MAX_REMEMBERED = 4096


class Crash(NamedTuple):
    instance: str
    incarnation: str


@dataclass(eq=False)
class Suspect:
    """One request's record. It outlives the request, as a client's retry must not start with a clean one."""

    digest: bytes  # of the request's content
    crashes: list[Crash] = field(default_factory=list)
    outputs_to_prove: int = OUTPUTS_TO_PROVE
    num_isolated_crashes: int = 0
    is_culprit: bool = False
    last_crash_time: float = 0.0

    @property
    def is_late(self) -> bool:
        return self.outputs_to_prove > OUTPUTS_TO_PROVE

    @property
    def needs_isolation(self) -> bool:
        return len(self.crashes) >= CRASHES_BEFORE_ISOLATION


class Quarantine:
    """Instances are named by their incarnation, as a restart gives one a clean slate."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change  # wakes the requests that wait
        self.suspects: OrderedDict[bytes, Suspect] = OrderedDict()  # by digest; the latest crash last
        self.reserved: set[str] = set()  # for a suspect's isolated attempt
        self.has_served: set[str] = set()
        self.attempts: defaultdict[str, set[WatchedAttempt]] = defaultdict(set)

    def find(self, digest: Callable[[], bytes]) -> Suspect | None:
        """The digest is computed only if there are suspects."""
        self._forget_old_suspects()
        return self.suspects.get(digest()) if self.suspects else None

    def remember(self, suspect: Suspect) -> None:
        known = self.suspects.get(suspect.digest)
        if known and known.is_culprit:  # the same request, sent twice at once
            known.crashes += [crash for crash in suspect.crashes if crash not in known.crashes]
            return
        self.suspects[suspect.digest] = suspect
        self.suspects.move_to_end(suspect.digest)
        if suspect.is_culprit:  # its crashes are explained, so the other suspects need not wait for isolation
            for other in [each for each in self.suspects.values() if not each.is_culprit]:
                other.crashes = [crash for crash in other.crashes if crash not in suspect.crashes]
                if not other.crashes:
                    self.clear(other)
            self.on_change()

    def clear(self, suspect: Suspect) -> None:
        if not suspect.is_culprit:
            suspect.crashes = []
            suspect.num_isolated_crashes = 0
            if self.suspects.get(suspect.digest) is suspect:
                del self.suspects[suspect.digest]

    def blamed_on_requests(self) -> set[str]:
        """The incarnations whose crash a request has caused, or may have. The supervisor does not count those."""
        self._forget_old_suspects()
        suspects = (each for each in self.suspects.values() if not each.is_late or len(each.crashes) > 1)
        crashed = {crash.incarnation for suspect in suspects for crash in suspect.crashes}
        return crashed | set(filter(self.has_unproven_attempt, self.attempts))

    def has_unproven_attempt(self, incarnation: str) -> bool:
        return any(not attempt.is_proven for attempt in self.attempts.get(incarnation, ()))

    def keep_only(self, live: Collection[str]) -> None:
        self.has_served.intersection_update(live)
        for incarnation in [each for each, attempts in self.attempts.items() if not attempts]:
            del self.attempts[incarnation]

    def _forget_old_suspects(self) -> None:
        while self.suspects:
            oldest = next(iter(self.suspects.values()))
            if len(self.suspects) <= MAX_REMEMBERED and time.monotonic() - oldest.last_crash_time < REMEMBER_SECONDS:
                return
            del self.suspects[oldest.digest]


class WatchedAttempt:
    """One attempt, from its placement to its end."""

    def __init__(self, quarantine: Quarantine, incarnations: set[str], suspect: Suspect | None, resumes: bool) -> None:
        self._resumes = resumes
        self._outputs_to_prove = suspect.outputs_to_prove if suspect else OUTPUTS_TO_PROVE
        self.is_isolated = bool(suspect and suspect.needs_isolation)
        self.is_proven = False
        self._start_time: float | None = None
        self._quarantine = quarantine
        self._incarnations = incarnations
        self._suspect = suspect
        self._num_outputs = 0
        self._shared: set[str] = set()  # the incarnations that were running other attempts at its start
        self._timer: asyncio.TimerHandle | None = None
        if self.is_isolated:
            quarantine.reserved |= incarnations

    @property
    def seconds_running(self) -> float:
        return 0 if self._start_time is None else time.monotonic() - self._start_time

    @property
    def must_wait(self) -> bool:
        """Whether another attempt on its instances could still be the cause of a crash."""
        return any(map(self._quarantine.has_unproven_attempt, self._incarnations))

    @property
    def needs_canary(self) -> bool:
        """A crash says nothing about a request until the instance has served another."""
        return not self._incarnations <= self._quarantine.has_served

    def start(self, seconds_to_prove: float | None) -> None:
        """With `seconds_to_prove`, lasting that long counts as progress."""
        self._start_time = time.monotonic()
        for incarnation in self._incarnations:
            if self._quarantine.attempts[incarnation]:
                self._shared.add(incarnation)
            self._quarantine.attempts[incarnation].add(self)
        if seconds_to_prove is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds_to_prove, self.prove)

    def on_outputs(self, count: int) -> None:
        self._num_outputs += count
        if not self.is_proven and self._num_outputs >= self._outputs_to_prove:
            self.prove()

    def prove(self) -> None:
        if not self.is_proven:
            self._quarantine.has_served |= self._incarnations
            if self._suspect:
                self._quarantine.clear(self._suspect)
            self._end_probation()
            self.is_proven = True

    def on_crash(self, crash: Crash, digest: Callable[[], bytes]) -> Suspect | None:
        """Returns the request's record, if its next attempt is under suspicion."""
        if self.is_proven:
            if self._num_outputs and not self._resumes:
                late = Suspect(
                    digest(), [crash], self._num_outputs + OUTPUTS_TO_PROVE, last_crash_time=time.monotonic()
                )
                self._quarantine.remember(late)
            return None
        if self._start_time is None:  # the canary crashed it, so the earlier crashes were the instances' fault too
            assert self._suspect
            self._quarantine.clear(self._suspect)
            return None
        suspect = self._suspect or Suspect(digest())
        if crash not in suspect.crashes:  # equal requests share a record
            suspect.crashes.append(crash)
        suspect.last_crash_time = time.monotonic()
        if self.is_isolated:
            # An answer that was already running there may have reached the token at which it crashes.
            suspect.num_isolated_crashes += 1
            suspect.is_culprit = crash.incarnation not in self._shared or suspect.num_isolated_crashes > 1
        self._quarantine.remember(suspect)
        skips_the_point = suspect.is_late and self._num_outputs > 0  # so the next attempt could not clear it
        return None if skips_the_point and not suspect.is_culprit else suspect

    def close(self) -> None:
        if not self.is_proven:
            self._end_probation()
        for incarnation in self._incarnations:
            self._quarantine.attempts[incarnation].discard(self)

    def _end_probation(self) -> None:
        quarantine = self._quarantine
        if self._timer:
            self._timer.cancel()
        if not quarantine.reserved.isdisjoint(self._incarnations):
            if self.is_isolated:
                quarantine.reserved -= self._incarnations
            quarantine.on_change()

"""Finds a request that crashes the instances that run it, and keeps it from disrupting other requests.

An attempt is unproven until it has made some progress. When an instance crashes, every request with an unproven
attempt on it becomes a suspect. A suspect is cleared when it makes progress. After two crashes it is retried in
isolation: its instances start no other request until it has made progress. If one of them crashes again, the request is
the culprit, and is refused from then on.

A request may also crash an instance late in its answer, and then resume without harm. Such a crash is recorded for
every request that it interrupted. If a client sends one of them again, it stays unproven until it is past that token.

Routers exchange their suspects and a summary of their attempts (peers.py). An isolated attempt starts only once every
other router has confirmed its reservation, and has no unproven attempt left on those instances.
"""

import asyncio
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

CRASHES_BEFORE_ISOLATION = 2  # one crash could have any cause, and isolation delays other requests
OUTPUTS_TO_PROVE = 4  # more than one, as the first token does not involve decode
REMEMBER_SECONDS = 3600.0
MAX_REMEMBERED = 4096


class Crash(NamedTuple):
    instance: str
    incarnation: str


@dataclass(eq=False)
class Suspect:
    """One request's crash history. It outlives the request, so that it also applies when the client retries."""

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


@dataclass
class SuspectList:
    suspects: list[Suspect]
    cleared: dict[bytes, float]  # by digest: when the request last proved harmless


@dataclass
class AttemptSummary:
    """The incarnations on which one router has attempts. A reservation is identified by its timestamp."""

    running: set[str] = field(default_factory=set)
    unproven: set[str] = field(default_factory=set)
    reservations: dict[str, int] = field(default_factory=dict)
    confirmed: set[int] = field(default_factory=set)  # the other routers' reservations that it has seen


class Quarantine:
    """Instances are identified by incarnation, so a restarted instance has no history."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.on_change = on_change  # wakes the requests that wait
        self.suspects: OrderedDict[bytes, Suspect] = OrderedDict()  # by digest; the latest crash last
        self.reservations: dict[str, int] = {}  # for this router's isolated attempts, with the time of each
        self.other_routers: list[AttemptSummary] = []
        self._reserved_by_others: set[str] = set()
        self._cleared: OrderedDict[bytes, float] = OrderedDict()  # stops a merge from restoring cleared suspects
        self._have_suspects_changed = False
        self.has_served: set[str] = set()  # the incarnations on which some attempt has made progress
        self.attempts: defaultdict[str, set[WatchedAttempt]] = defaultdict(set)

    @property
    def reserved(self) -> set[str]:
        """The instances that are reserved for an isolated attempt, and so start no others."""
        return self._reserved_by_others.union(self.reservations)

    def find(self, digest: Callable[[], bytes]) -> Suspect | None:
        """The digest is computed only if there are suspects."""
        self._forget_old_suspects()
        return self.suspects.get(digest()) if self.suspects else None

    def remember(self, suspect: Suspect) -> None:
        self._have_suspects_changed = True
        known = self.suspects.get(suspect.digest)
        if known and known.is_culprit:  # the same request, sent twice at once
            known.crashes += [crash for crash in suspect.crashes if crash not in known.crashes]
            return
        self.suspects[suspect.digest] = suspect
        self.suspects.move_to_end(suspect.digest)
        if suspect.is_culprit:
            self._drop_explained_crashes()

    def clear(self, suspect: Suspect) -> None:
        if not suspect.is_culprit:
            suspect.crashes = []
            suspect.num_isolated_crashes = 0
            if self.suspects.get(suspect.digest) is suspect:
                del self.suspects[suspect.digest]
                self._note_cleared(suspect.digest, time.monotonic())
                self._have_suspects_changed = True

    def take_changed_suspects(self) -> SuspectList | None:
        """The list to publish to the other routers, or None if it has not changed since the last call."""
        if not self._have_suspects_changed:
            return None
        self._have_suspects_changed = False
        self._forget_old_suspects()
        return SuspectList(list(self.suspects.values()), self._cleared)

    def merge(self, other: SuspectList) -> None:
        """Merges another router's suspects into ours. It updates them in place, as running requests refer to them."""
        for digest, cleared_time in other.cleared.items():
            known = self.suspects.get(digest)
            if known and known.last_crash_time <= cleared_time and not known.is_culprit:
                self.suspects.pop(digest).crashes = []
                known.num_isolated_crashes = 0
            if cleared_time > self._cleared.get(digest, 0):
                self._note_cleared(digest, cleared_time)
        for theirs in other.suspects:
            if theirs.is_culprit or theirs.last_crash_time > self._cleared.get(theirs.digest, 0):
                own = self.suspects.setdefault(theirs.digest, replace(theirs, crashes=[]))
                own.crashes += [crash for crash in theirs.crashes if crash not in own.crashes]
                own.outputs_to_prove = max(own.outputs_to_prove, theirs.outputs_to_prove)
                own.num_isolated_crashes = max(own.num_isolated_crashes, theirs.num_isolated_crashes)
                own.last_crash_time = max(own.last_crash_time, theirs.last_crash_time)
                own.is_culprit |= theirs.is_culprit
        self.suspects = OrderedDict(sorted(self.suspects.items(), key=lambda item: item[1].last_crash_time))
        self._drop_explained_crashes()

    def summary(self) -> AttemptSummary:
        running = {incarnation for incarnation, attempts in self.attempts.items() if attempts}
        confirmed = {made for other in self.other_routers for made in other.reservations.values()}
        return AttemptSummary(running, set(filter(self.has_unproven_attempt, running)), self.reservations, confirmed)

    def set_other_routers(self, summaries: list[AttemptSummary]) -> None:
        may_unblock = bool(self.reserved) and summaries != self.other_routers
        self.other_routers = summaries
        self._reserved_by_others = {incarnation for other in summaries for incarnation in other.reservations}
        if may_unblock:
            self.on_change()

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

    def _drop_explained_crashes(self) -> None:
        """Removes the crashes that a culprit caused from the other suspects, so that those need no isolation."""
        explained = {crash for each in self.suspects.values() if each.is_culprit for crash in each.crashes}
        for other in [each for each in self.suspects.values() if not each.is_culprit]:
            other.crashes = [crash for crash in other.crashes if crash not in explained]
            if not other.crashes:
                self.clear(other)
        self.on_change()

    def _note_cleared(self, digest: bytes, cleared_time: float) -> None:
        self._cleared[digest] = cleared_time
        self._cleared.move_to_end(digest)
        if len(self._cleared) > MAX_REMEMBERED:
            self._cleared.popitem(last=False)

    def _forget_old_suspects(self) -> None:
        while self.suspects:
            oldest = next(iter(self.suspects.values()))
            if len(self.suspects) <= MAX_REMEMBERED and time.monotonic() - oldest.last_crash_time < REMEMBER_SECONDS:
                return
            del self.suspects[oldest.digest]


class WatchedAttempt:
    """Tracks one attempt's progress, from its placement to its end."""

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
            self._reserved_at = time.monotonic_ns()
            quarantine.reservations |= dict.fromkeys(incarnations, self._reserved_at)

    @property
    def seconds_running(self) -> float:
        return 0 if self._start_time is None else time.monotonic() - self._start_time

    @property
    def must_wait(self) -> bool:
        """Whether another attempt on its instances could still be the cause of a crash."""
        for other in self._quarantine.other_routers:
            # Two routers may reserve an instance at once. The earlier reservation goes first.
            rivals = [made for incarnation, made in other.reservations.items() if incarnation in self._incarnations]
            if self._reserved_at not in other.confirmed or any(made < self._reserved_at for made in rivals):
                return True
            if other.unproven & self._incarnations:
                return True
        return any(map(self._quarantine.has_unproven_attempt, self._incarnations))

    @property
    def needs_canary(self) -> bool:
        """A crash cannot be blamed on a request until the instance has shown that it can serve another one."""
        return not self._incarnations <= self._quarantine.has_served

    def start(self, seconds_to_prove: float | None) -> None:
        """If `seconds_to_prove` is given, running that long without a crash counts as progress."""
        self._start_time = time.monotonic()
        for incarnation in self._incarnations:
            others = self._quarantine.other_routers
            if self._quarantine.attempts[incarnation] or any(incarnation in other.running for other in others):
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
        if crash not in suspect.crashes:  # identical requests share a record
            suspect.crashes.append(crash)
        suspect.last_crash_time = time.monotonic()
        if self.is_isolated:
            # If other requests were still running on the instance, one of them may be the cause, so allow one retry.
            suspect.num_isolated_crashes += 1
            suspect.is_culprit = crash.incarnation not in self._shared or suspect.num_isolated_crashes > 1
        self._quarantine.remember(suspect)
        # A resumed attempt counts its outputs from 0 again, so it might never have enough to clear a late suspect.
        will_resume = suspect.is_late and self._num_outputs > 0
        return None if will_resume and not suspect.is_culprit else suspect

    def close(self) -> None:
        if not self.is_proven:
            self._end_probation()
        for incarnation in self._incarnations:
            self._quarantine.attempts[incarnation].discard(self)

    def _end_probation(self) -> None:
        quarantine = self._quarantine
        if self._timer:
            self._timer.cancel()
        if not self._incarnations.isdisjoint(quarantine.reservations):
            if self.is_isolated:
                for incarnation in self._incarnations:
                    del quarantine.reservations[incarnation]
            quarantine.on_change()

"""Keeps data-parallel ranks in lockstep under expert parallelism, where every rank must join each step's collectives.

Before a step, every leader announces its batch to the others. An idle leader announces only in reply, and then runs a
dummy batch. So when all leaders are idle, none sends anything.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from disagg.scheduler.graph_limits import decodes_in_mixed_graph
from disagg.scheduler.halves import MIN_SPLIT_TOKENS, half_tokens
from disagg.scheduler.plan import StepPlan


class StepAnnouncement(NamedTuple):
    num_tokens: int
    only_decodes: bool
    half_tokens: int | None  # its microbatch size for dual-batch overlap; if any rank has None, no rank splits
    num_decodes: int | None  # if any rank has None, no rank replays a mixed graph
    shares_prefixes: bool


class Lockstep:
    def __init__(self, num_peers: int, dual_batch_overlap: bool = False) -> None:
        self.received: list[deque[StepAnnouncement]] = [deque() for _ in range(num_peers)]
        self._may_split = dual_batch_overlap
        self._announced: StepPlan | None = None  # this rank's next plan, once the others have been told of it
        self._unsent: list[StepAnnouncement] = []

    def take_announcements(self) -> list[StepAnnouncement]:
        """The announcements to send to every peer."""
        announcements, self._unsent = self._unsent, []
        return announcements

    def next_plan(self, schedule: Callable[[], StepPlan | None]) -> StepPlan | None:
        """This rank's next plan, once every rank has announced its own. Until then, None."""
        if self._announced is None:
            self._announced = schedule()
            if self._announced is None and any(self.received):
                self._announced = StepPlan()
            if self._announced is None:
                return None
            self._unsent.append(self._announcement(self._announced))
        if not all(self.received):
            return None

        plan = self._announced
        self._announced = None
        announcements = [self._announcement(plan), *(received.popleft() for received in self.received)]
        max_tokens = max(each.num_tokens for each in announcements)
        halves = [each.half_tokens for each in announcements if each.half_tokens is not None]
        is_split = max_tokens >= MIN_SPLIT_TOKENS and len(halves) == len(announcements)
        decodes = [each.num_decodes for each in announcements if each.num_decodes is not None]
        return replace(
            plan,
            dp_max_tokens=max_tokens,
            dp_all_decode=all(each.only_decodes for each in announcements),
            dp_half_tokens=max(halves) if is_split else 0,
            dp_max_decodes=max(decodes) if len(decodes) == len(announcements) else None,
            dp_shares_prefixes=any(each.shares_prefixes for each in announcements),
        )

    def _announcement(self, plan: StepPlan) -> StepAnnouncement:
        half = half_tokens(plan) if self._may_split else None
        decodes = decodes_in_mixed_graph(plan)
        return StepAnnouncement(plan.num_tokens, plan.only_decodes, half, decodes, bool(plan.shared_prefixes))

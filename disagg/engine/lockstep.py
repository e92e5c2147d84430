"""Keeps data-parallel ranks in step when they share experts.

Before each step, every rank tells every other how many tokens it has. A rank with work speaks first; an idle one
answers zero and runs a step of padding. When none has work, nobody speaks and all sleep.
"""

from collections import deque

from msgspec.structs import replace

from disagg.engine.step import StepPlan
from disagg.wire import Channel

Vote = tuple[int, bool]  # a rank's tokens, and whether it only decodes


class Lockstep:
    def __init__(self, peers: list[Channel[Vote]]) -> None:
        self.peers = peers
        self._votes: list[deque[Vote]] = [deque() for _ in peers]
        self._spoken = False

    @property
    def called(self) -> bool:
        """Whether another rank wants a step."""
        for peer, votes in zip(self.peers, self._votes, strict=True):
            votes.extend(peer.receive())
        return any(self._votes)

    def agree(self, plan: StepPlan) -> StepPlan | None:
        """The plan with what the other ranks do, once all have spoken. Call it again until then."""
        own = (plan.size, plan.only_decodes)
        if not self._spoken:
            self._spoken = True
            for peer in self.peers:
                peer.send([own])
        if not (self.called and all(self._votes)):
            return None
        self._spoken = False
        sizes, decoding = zip(own, *(votes.popleft() for votes in self._votes), strict=True)
        return replace(plan, widest=max(sizes), all_replay=all(decoding))

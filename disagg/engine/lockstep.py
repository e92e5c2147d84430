"""Keeps data-parallel ranks in step when they share experts.

Before each step, every rank tells every other how many tokens it has. A rank with work speaks first; an idle one
answers zero and runs a step of padding. When none has work, nobody speaks and all sleep.
"""

from collections import deque

from disagg.wire import Channel


class Lockstep:
    def __init__(self, peers: list[Channel[int]]) -> None:
        self.peers = peers
        self._votes: list[deque[int]] = [deque() for _ in peers]
        self._own: int | None = None

    @property
    def called(self) -> bool:
        """Whether another rank wants a step."""
        for peer, votes in zip(self.peers, self._votes, strict=True):
            votes.extend(peer.receive())
        return any(self._votes)

    def agree(self, tokens: int) -> int | None:
        """The most tokens that any rank has, once all have spoken. Call it again until then."""
        if self._own is None:
            self._own = tokens
            for peer in self.peers:
                peer.send([tokens])
        if not (self.called and all(self._votes)):
            return None
        self._own = None
        return max(tokens, *(votes.popleft() for votes in self._votes))

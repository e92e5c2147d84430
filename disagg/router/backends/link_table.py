"""The KV links between built-in engines, as their senders report them.

Engines open links on demand. A router asks for a few in advance, so that a fault shows at launch, and so that the
first requests of a small deployment do not wait for theirs.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import nsmallest

from disagg.protocol import LinkStatus

LINKS_IN_ADVANCE = 4  # for each engine


class LinkTable:
    """Senders and receivers are identified by their engine keys."""

    def __init__(self) -> None:
        self.sent_by: defaultdict[str, dict[str, LinkStatus]] = defaultdict(dict)  # by sender, then receiver

    def get(self, sender: str, receiver: str) -> LinkStatus | None:
        return self.sent_by[sender].get(receiver)

    def update(self, sender: str, status: LinkStatus) -> None:
        if status.state == "closed":
            self.sent_by[sender].pop(status.receiver, None)
        else:
            self.sent_by[sender][status.receiver] = status

    def open_in_advance(self, senders: Sequence[str], receivers: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yields the links to request, and marks them as opening. It prefers the peers with the fewest links."""
        peers: dict[str, set[str]] = {key: set() for key in (*senders, *receivers)}
        for sender in senders:
            for receiver in self.sent_by[sender].keys() & peers.keys():
                peers[sender].add(receiver)
                peers[receiver].add(sender)
        for own_side, other_side in ((senders, receivers), (receivers, senders)):
            for key in own_side:
                num_missing = min(LINKS_IN_ADVANCE, len(other_side)) - len(peers[key])
                unlinked = (other for other in other_side if other not in peers[key])
                for other in nsmallest(num_missing, unlinked, key=lambda each: len(peers[each])):
                    peers[key].add(other)
                    peers[other].add(key)
                    sender, receiver = (key, other) if own_side is senders else (other, key)
                    self.update(sender, LinkStatus(receiver, "opening"))
                    yield sender, receiver

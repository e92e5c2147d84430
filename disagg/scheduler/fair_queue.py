"""Fair queuing between tenants: round robin across tenants, and FIFO within each."""

from collections import OrderedDict, defaultdict


class FairQueue:
    """Start-time fair queuing. A tenant with no waiting request joins at the head of the queue, not at its end."""

    def __init__(self) -> None:
        self._waiting: defaultdict[str, OrderedDict[object, int]] = defaultdict(OrderedDict)  # positions, by tenant
        self._last_position = 0

    def join(self, tenant: str, request: object) -> int:
        """Returns the request's position. The lowest is served first, and preempted last."""
        own = self._waiting[tenant]
        if own:
            position = next(reversed(own.values())) + 1
        else:
            heads = (next(iter(waiting.values())) for waiting in self._waiting.values() if waiting)
            position = min(heads, default=self._last_position + 1)
        own[request] = position
        self._last_position = max(self._last_position, position)
        return position

    def leave(self, tenant: str, request: object) -> None:
        """Does nothing if the request has already left."""
        self._waiting[tenant].pop(request, None)

"""A rank's connection to the pipeline stages before and after its own.

Every stage runs every plan on its own layers, and passes the hidden states on without waiting. So the first stage
works on the next chunk while the later ones finish this one. The last stage samples, and reports to the leader.
"""

from collections import deque

import torch
from torch import Tensor

from disagg.layers.context import Communicator, InFlight
from disagg.scheduler.plan import StepResult


class Pipeline:
    def __init__(self, previous: Communicator | None, following: Communicator | None) -> None:
        """Each communicator pairs this rank with the same TP rank of an adjacent stage. The earlier is its rank 0."""
        self._previous = previous
        self._following = following
        self._sends: deque[InFlight] = deque()

    def start_receiving(self, hidden: Tensor) -> InFlight:
        """Fills [tokens, ...] with the previous stage's output."""
        assert self._previous
        return self._previous.start_broadcast(hidden)

    def send(self, hidden: Tensor) -> None:
        """Starts to send [tokens, ...] to the next stage, if there is one."""
        while self._sends and self._sends[0].is_done():
            self._sends.popleft().wait()  # raises its error, if it has one
        if self._following:
            copy = hidden.clone(memory_format=torch.contiguous_format)  # the next graph may overwrite `hidden`
            self._sends.append(self._following.start_broadcast(copy))

    def minimum(self, x: Tensor) -> Tensor:
        """The minimum of a scalar over all stages. It is passed along to the last stage, and back."""
        for neighbour in (self._previous, self._following, self._following, self._previous):
            if neighbour:
                x = torch.min(neighbour.all_gather(x))
        return x


class LastStageResults:
    """The leader's stand-in for the PendingResult of its oldest step. The last stage reports steps in order."""

    def __init__(self) -> None:
        self.arrived: deque[StepResult] = deque()

    def is_ready(self) -> bool:
        return bool(self.arrived)

    def result(self) -> StepResult:
        return self.arrived.popleft()

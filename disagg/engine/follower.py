"""The loop of a TP rank other than the first: it does as its leader says, and reports its transfers."""

from collections import deque
from collections.abc import Callable

from disagg.engine.rank import Rank
from disagg.engine.step import StepPlan, TransferCommand
from disagg.wire import Channel, wait


class Follower:
    def __init__(self, rank: Rank, leader: Channel[StepPlan | TransferCommand], beat: Callable[[], None]) -> None:
        self._rank, self._leader, self._beat = rank, leader, beat
        self._plans: deque[StepPlan] = deque()

    def run(self) -> None:
        while True:
            self._serve()
            if self._plans:
                self._rank.launch(self._plans.popleft(), self._serve)
            else:
                wait([self._leader], self._rank.patience(stepping=False))

    def _serve(self) -> None:
        self._beat()
        for message in self._leader.receive():
            if isinstance(message, StepPlan):
                self._plans.append(message)
            else:
                self._rank.apply(message)
        if events := self._rank.connector.poll():
            self._leader.send(events)

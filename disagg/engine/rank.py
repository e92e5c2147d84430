"""What every rank of a TP group does, in the order that its scheduler says: run steps and move KV."""

from collections.abc import Callable

from disagg.engine.results import PendingResult
from disagg.engine.runner import ModelRunner
from disagg.engine.step import Expect, Receive, Release, Send, StepPlan, TransferCommand
from disagg.protocol import Link, Unlink, Want
from kv_transfer.connector import Connector

IDLE_WAIT = 0.05


class Rank:
    def __init__(self, runner: ModelRunner, connector: Connector, total_blocks: int) -> None:
        self._runner, self.connector, self.total_blocks = runner, connector, total_blocks
        # A GPU's host has cores to spare, and even the shortest sleep delays each stage of a hand-off. On the CPU,
        # polling would take time from the neighbours.
        self._busy_wait = 0.0 if connector.ring.memory.is_cuda else 1e-3

    def patience(self, stepping: bool) -> float:
        """How long to wait for a message before looking at the device and the links again."""
        return self._busy_wait if stepping or self.connector.busy else IDLE_WAIT

    def launch(self, plan: StepPlan, between_layers: Callable[[], None]) -> PendingResult:
        sending = [chunk for chunk in plan.chunks if chunk.sends]

        def after_layers(layers: int) -> None:
            for chunk in sending:
                self.connector.computed(chunk.id, chunk.end, layers)
            between_layers()

        return self._runner.launch(plan, after_layers)

    def apply(self, command: TransferCommand) -> None:
        match command:
            case Link(peer, cards, sending):
                self.connector.link(peer, cards, sending)
            case Unlink(peer):
                self.connector.unlink(peer)
            case Send(id, peer, blocks, tokens):
                self.connector.send(id, peer, blocks, tokens)
            case Want(id, start):
                self.connector.want(id, start)
            case Receive(id, peer, blocks, span):
                self.connector.receive(id, peer, blocks, span)
            case Expect(id):
                self.connector.expect(id)
            case Release(id):
                self.connector.release(id)

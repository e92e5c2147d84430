"""What drafters with weights share: one greedy decode step for each draft, and a pass that keeps their KV complete.

A draft network's caches follow the model's in the cache groups, and every step writes them after the model's. So
wherever a token has KV, in a hand-off, a fetch or any cache tier, it has the drafter's too, and a sequence can draft at
once. An engine that does not speculate still writes them, for the engines that do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from disagg.models.base import Decoder
from disagg.runner.batch import Batch, BatchBuilder, BatchLayout, BatchShape
from disagg.runner.forward import (
    CapturedPass,
    EagerForward,
    Forward,
    GraphForward,
    LayerCache,
    OnePiece,
    capture_graphs,
    decode_shapes,
    fill_token_ids,
)
from disagg.runner.request_state import to_device
from disagg.runner.speculation import Drafter, apply_leads
from disagg.scheduler.plan import MAX_DRAFT_ROWS, StepPlan


class NetworkDrafter(Drafter, ABC):
    reads_last_layer = False  # if true, the model's last layer must compute every row

    def __init__(self, model: Decoder, caches: list[list[LayerCache]], layout: BatchLayout) -> None:
        """`caches` are the draft network's."""
        self._model = model
        self._caches = caches
        self._layout = layout
        self._states = layout.states
        self._graphs: list[CapturedPass] = []

    @abstractmethod
    def next_tokens(self, batch: Batch) -> Tensor:
        """Runs the network on a batch of decodes. Returns its greedy tokens, [tokens]."""

    @abstractmethod
    def write_kv(self, batch: Batch, forward: EagerForward) -> None:
        """Fills the network's caches for a batch, which `forward` has just computed."""

    def propose(self, plan: StepPlan) -> None:
        for depth in range(plan.num_drafts):
            builder = BatchBuilder(self._layout, tuple(chunk.draft_row(depth) for chunk in plan.chunks))
            shape = replace(builder.shape, has_adapters=False)  # the network drafts for the base model
            if graph := next((each for each in self._graphs if each.shape.holds(shape)), None):
                GraphForward(graph, torch.from_numpy(builder.pack(graph.shape, []))).advance()
            else:
                buffer = to_device(torch.from_numpy(builder.pack(shape, [])), self._states.leads.device)
                self._draft_one(builder.view(buffer, shape, False, 0))

    def graph_shapes(self) -> list[BatchShape]:
        return decode_shapes(min(len(self._states.leads), MAX_DRAFT_ROWS // 2))

    def capture_graphs(self, on_progress: Callable[[], None]) -> None:
        def start(batch: Batch) -> Forward:
            on_progress()
            return OnePiece(batch, self._draft_one)

        self._graphs = capture_graphs(self.graph_shapes(), self._layout, start, num_layers=1, in_lockstep=False)

    def _draft_one(self, batch: Batch) -> None:
        """Reads one of each sequence's input tokens, and writes the next."""
        apply_leads(batch, self._states)
        fill_token_ids(batch, self._states)
        drafts = self.next_tokens(batch).clamp(0, self._model.config.vocab_size - 1)
        self._states.input_tokens.index_put_((batch.inputs.decode_request_indices + 1,), drafts)

    def follow(self, batch: Batch, forward: EagerForward) -> Forward:
        """`forward`, and then `write_kv`."""

        def write_kv() -> None:
            if batch.halves:  # only the halves have had their tokens filled in
                fill_token_ids(batch, self._states)
            self.write_kv(batch, forward)

        return _Followed(batch, forward, write_kv, len(self._caches))


class _Followed:
    def __init__(self, batch: Batch, forward: EagerForward, write_kv: Callable[[], None], num_layers: int) -> None:
        self.batch = batch
        self.num_layers_done = 0
        self.finished = False
        self._forward = forward
        self._write_kv = write_kv
        self._num_layers = num_layers

    @property
    def hidden(self) -> Tensor:
        return self._forward.hidden

    def advance(self) -> None:
        forward = self._forward
        if not forward.finished:
            forward.advance()
            self.num_layers_done = forward.num_layers_done
            return
        self._write_kv()
        if self.batch.last_layer_attention and not forward.batch.last_layer_attention:  # see `reads_last_layer`
            forward.hidden = forward.hidden[self.batch.inputs.logits_indices]
        self.num_layers_done += self._num_layers
        self.finished = True

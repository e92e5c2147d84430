"""Executes step plans on one rank. On a GPU, `launch` only queues work and never waits for it."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import cast

import torch
from torch import Tensor

from disagg.engine.batch import Shape, StepInputs, to_device
from disagg.engine.graphs import Graphs, decode_shapes, prefill_shapes
from disagg.engine.results import PendingResult, Scores, to_host
from disagg.engine.sampler import resolve, sample
from disagg.engine.step import Chunk, Draw, StepPlan
from disagg.models.batch import Batch
from disagg.models.transformer import Transformer
from disagg.protocol import Sampling
from disagg.settings import EngineSettings
from kv_transfer.cache import KVTensor
from kv_transfer.codec import Fence

SCORED_AT_ONCE = 256  # prompt tokens; bounds the memory of their logits


class ModelRunner:
    def __init__(self, model: Transformer, cache: KVTensor, settings: EngineSettings) -> None:
        self._model, self._cache, self._settings = model, cache, settings
        self._device = cache.values.device
        self._previous = torch.zeros(settings.max_num_seqs, dtype=torch.int32, device=self._device)
        self._tile_tokens = model.kernels.tile_tokens(model.query_shape, cache[0])
        self._dense = range(0)
        self._graphs: Graphs | None = None

    def launch(self, plan: StepPlan, after_layers: Callable[[int], None] = lambda _: None) -> PendingResult:
        """`after_layers(n)` is called once the KV of the first n layers has been launched."""
        inputs = self._inputs(plan.chunks)
        scored = any(chunk.targets for chunk in plan.chunks)
        if self._graphs and not scored and (shape := self._graph_for(plan, inputs)):
            batch, hidden = self._graphs.replay(shape, torch.from_numpy(inputs.pack(shape)), after_layers)
        else:
            packed = to_device(torch.from_numpy(inputs.pack(inputs.shape)), self._device)
            trim = not (scored or plan.widest) and inputs.shape.draws < inputs.shape.tokens
            batch = inputs.batch(packed, inputs.shape, trim, plan.widest)
            hidden = self._forward(batch, after_layers)
        result = PendingResult()
        for chunk, span in zip(plan.chunks, inputs.spans, strict=True) if scored else ():
            result.prompt_scores += self._score_prompt(chunk, hidden[span.row :])
        if draws := len(inputs.draws):
            if batch.tail is None and draws < plan.size:
                hidden = hidden[batch.drawing_rows[:draws]]
            self._draw(plan, self._model.logits(hidden[:draws]), result)
        if self._device.type == "cuda":
            result.done = cast(Fence, torch.cuda.current_stream().record_event())
        return result

    def rehearse(self, tokens: int, sequences: int = 1) -> None:
        """A step on block 0 that uses every sampling feature: it compiles kernels and shows the memory needed."""
        wish = Sampling(1, temperature=1, top_p=0.5, min_tokens=1, stop_tokens=(0,), repetition_penalty=2, logprobs=1)
        lengths = [(tokens + place) // sequences for place in range(sequences)]
        blocks = bytes(4 * ceil(lengths[-1] / self._settings.block_size))
        chunks = tuple(Chunk(0, [0] * length, 0, blocks, Draw(wish, 0, bytes(4))) for length in lengths)
        self.launch(StepPlan(chunks, tokens if self._model.in_lockstep else 0))

    def warm_up(self) -> None:
        settings, model, on_gpu = self._settings, self._model, self._device.type == "cuda"
        most = min(settings.max_num_batched_tokens, settings.max_model_len)
        self._dense = model.kernels.prepare_dense(model.query_shape, self._cache[0], model.spec.attention_scale, most)
        if on_gpu and not settings.enforce_eager and model.capturable:
            self._graphs = self._capture(most)
        self.launch(StepPlan((Chunk(0, [0], 0, bytes(4), Draw(Sampling(1), 0)),), int(model.in_lockstep)))
        if on_gpu:
            release_cached_memory()  # the allocator then keeps just what the largest step needs
            self.rehearse(most)

    def _capture(self, most_tokens: int) -> Graphs:
        settings, lockstep, padding = self._settings, self._model.in_lockstep, self._inputs(())
        shapes = decode_shapes(settings.max_num_seqs)
        if not lockstep:
            shapes += prefill_shapes(most_tokens, self._tile_tokens, self._dense)
        graphs = Graphs(shapes, settings.max_num_seqs * ceil(settings.max_model_len / settings.block_size))
        graphs.capture(
            lambda packed, shape: padding.batch(packed, shape, not shape.singles, shape.tokens * lockstep),
            self._forward,
            self._model.spec.layers,
        )
        return graphs

    def _inputs(self, chunks: tuple[Chunk, ...]) -> StepInputs:
        return StepInputs(chunks, self._settings.block_size, self._tile_tokens, self._dense)

    def _graph_for(self, plan: StepPlan, inputs: StepInputs) -> Shape | None:
        if self._graphs is None:
            return None
        if plan.widest:  # ranks in lockstep all take the same one
            return self._graphs.fitting(Shape(plan.widest, 0, 0, 0)) if plan.all_replay else None
        return self._graphs.fitting(inputs.shape) if inputs.all_paged or inputs.shape.lone_prompt else None

    def _forward(self, batch: Batch, after_layers: Callable[[int], None]) -> Tensor:
        return self._model(replace(batch, tokens=resolve(batch.tokens, self._previous)), self._cache, after_layers)

    def _draw(self, plan: StepPlan, logits: Tensor, result: PendingResult) -> None:
        draws = [(chunk.id, chunk.draw) for chunk in plan.chunks if chunk.draw]
        tokens = sample(self._model.kernels, logits, [draw for _, draw in draws], self._previous)
        self._previous[: len(draws)] = tokens
        result.tokens = to_host(tokens)
        wanted = {row: (id, n) for row, (id, draw) in enumerate(draws) if (n := draw.sampling.logprobs) is not None}
        if wanted:
            rows = to_device(torch.tensor(list(wanted)), self._device)
            result.scores = Scores(logits[rows], tokens[rows], list(wanted.values()))

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Scores]:
        scores = []
        for at in range(0, len(chunk.targets), SCORED_AT_ONCE):
            targets = to_device(torch.tensor(chunk.targets[at : at + SCORED_AT_ONCE]), self._device)
            logits = self._model.logits(hidden[at : at + len(targets)])
            scores.append(Scores(logits, targets, [(chunk.id, chunk.alternatives)] * len(targets)))
        return scores


def release_cached_memory() -> None:
    torch.cuda.synchronize()  # memory that queued work still uses would not be released
    torch.cuda.empty_cache()

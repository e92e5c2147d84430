"""Coarse simulation, for sweeps: one simulated token stands for `stride` real ones, and one step for as many steps.

Lengths shrink and step times grow by the same factor, so the real scheduler makes the same choices with less work. A
stride of 1 is exact. A larger one blurs a request's TTFT by a step or two, and rounds prefix hits down.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil, inf
from typing import NamedTuple

from disagg.cache.groups import CacheGroups, CacheSpec
from disagg.scheduler.chunking import SATURATING_TOKENS, ChunkPolicy
from disagg.scheduler.cost_model import SMALLEST_STEP_ALLOWANCE, StepLoad
from disagg.scheduler.plan import StepPlan
from disagg.settings import EngineSettings
from launcher.simulate.step_time import Batch, StepTimer
from topology.plan import Role

MAX_BLOCKS = 1 << 20  # bounds the simulation's own memory, for a tiny model on a large GPU
STEPS_BEFORE_STALL = 3  # a sequence that joins a batch waits for the running step, the planned one, and its own


class RealSteps(NamedTuple):
    """The real steps that a simulated step stands for, in seconds."""

    mean: float
    longest: float
    lag: float = 0.0  # how much sooner a prompt that ends in it would really have had its first token


class _CoarseGroups(CacheGroups):
    """A window or a state takes the same few blocks whatever the stride, so its pool keeps its real size."""

    def __init__(self, specs: Sequence[CacheSpec], settings: EngineSettings, starts: Sequence[int], stride: int):
        super().__init__(specs, settings, starts)
        self._stride = stride

    def pool_sizes(self, num_blocks: int) -> list[int]:
        real = super().pool_sizes(num_blocks * self._stride)
        return [size if group.lookback else num_blocks for group, size in zip(self, real, strict=True)]


class CoarseChunkPolicy(ChunkPolicy):
    """A step that only prefills keeps its real size. Only steps under the ITL target stand for `stride` real ones."""

    def __init__(self, scale: "EngineScale") -> None:
        super().__init__(scale.settings)
        self._scale = scale
        self.saturating_tokens = ceil(min(scale.settings.max_num_batched_tokens, SATURATING_TOKENS) / scale.stride)
        self.catch_up_tokens //= scale.stride

    def chunk_size(self, load: StepLoad, start: int, num_remaining: int, has_streams: bool) -> int:
        size = super().chunk_size(load, start, num_remaining, has_streams)
        room = self.saturating_tokens - load.tokens
        if has_streams or size <= room or self._scale.always_keeps_target:
            return size
        return 0 if load.prompt_keys else max(room, 1)

    def record(self, plan: StepPlan, seconds: float) -> None:
        load, num_steps = self._coarse_load(plan)
        self.cost_model.record(load, seconds * num_steps)

    def step_seconds(self, plan: StepPlan) -> float:
        load, num_steps = self._coarse_load(plan)
        return self.cost_model.predict(load) / num_steps

    def _coarse_load(self, plan: StepPlan) -> tuple[StepLoad, int]:
        """The cost model sees steps of one scale, so a step of real size is shown to it as `stride` such steps."""
        load, stride = StepLoad.of_plan(plan), self._scale.stride
        if load.decode_keys or self._scale.always_keeps_target:
            return load, 1
        return load._replace(tokens=load.tokens * stride, prompt_pairs=load.prompt_pairs * stride), stride


class EngineScale:
    """Converts between one engine's simulated and real sizes."""

    def __init__(
        self,
        specs: Sequence[CacheSpec],
        stage_starts: Sequence[int],
        real: EngineSettings,
        role: Role,
        stride: int,
    ) -> None:
        self.stride = stride
        self.settings = real
        self._real = real
        self.always_keeps_target = bool(real.target_gap_ms) and (real.expert_parallel or role == "decode")
        if real.target_gap_ms:
            catch_up_gap_ms = real.catch_up_gap_ms and real.catch_up_gap_ms * stride
            self.settings = replace(real, target_gap_ms=real.target_gap_ms * stride, catch_up_gap_ms=catch_up_gap_ms)
        self.real_groups = CacheGroups(specs, real, stage_starts)
        self.groups = _CoarseGroups(specs, self.settings, stage_starts, stride) if stride > 1 else self.real_groups
        self.block_bytes = [group.block_bytes * (1 if group.lookback else stride) for group in self.real_groups]

    def num_blocks(self, num_bytes: int) -> int:
        return min(ceil(self.real_groups.blocks_within(num_bytes) / self.stride), MAX_BLOCKS)

    def time_step(self, plans: Sequence[StepPlan], timer: StepTimer) -> tuple[list[float], RealSteps]:
        """A simulated step's seconds in each pipeline stage. Takes a plan for each engine that shares the experts.

        The real scheduler packs prompt tokens into as few steps as its ITL target allows, and the rest only decode.
        To spread them evenly would hide their cost behind the reading of the weights, in favour of colocated.
        """
        batches = [self._real_batch(plan) for plan in plans]
        prompt_tokens = max(sum(count for _, count in batch.prompt_chunks) for batch in batches)
        whole = timer.stage_seconds(batches)
        if self.stride == 1:
            return whole, RealSteps(sum(whole), sum(whole))
        if not prompt_tokens:
            return [each * self.stride for each in whole], RealSteps(sum(whole), sum(whole))

        has_decodes = any(batch.decode_lengths for batch in batches)
        decoding = timer.stage_seconds([batch._replace(prompt_chunks=()) for batch in batches])
        num_mixed = prompt_tokens / self._real.max_num_batched_tokens  # the real steps that have prompt tokens
        target = inf
        if self._real.target_gap_ms and (has_decodes or self.always_keeps_target):
            target = max(self._real.target_gap_ms / 1e3, SMALLEST_STEP_ALLOWANCE * sum(decoding))
            num_mixed = max(num_mixed, (sum(whole) - sum(decoding)) / (target - sum(decoding)))
            if any(not chunk.sample for plan in plans for chunk in plan.chunks):
                num_mixed = self.stride  # the target cut a prompt short, so every real step had a part of one
        num_prompts = max(len(batch.prompt_chunks) for batch in batches)  # short ones arrive in different steps
        num_mixed = min(max(num_mixed, num_prompts), self.stride)
        mixed = timer.stage_seconds([_middle_part(batch, num_mixed) for batch in batches])
        # A small chunk reads nearly as many weights as a large one, so it can take far longer than its share.
        while sum(mixed) > target and num_mixed < self.stride:
            num_mixed = min(1.2 * num_mixed, self.stride)
            mixed = timer.stage_seconds([_middle_part(batch, num_mixed) for batch in batches])
        num_decoding = self.stride - num_mixed if has_decodes else 0
        seconds = [num_mixed * one + num_decoding * other for one, other in zip(mixed, decoding, strict=True)]
        mean = sum(seconds) / (num_mixed + num_decoding)
        # On average, a prompt waits for half of the running step, and ends halfway through its last one.
        lag = (self.stride - 1) * mean + num_decoding * sum(decoding) / 2 if has_decodes else 0
        return seconds, RealSteps(mean, sum(mixed), lag)

    def _real_batch(self, plan: StepPlan) -> Batch:
        """The decodes of one real step, with all of the prompt tokens."""
        stride = self.stride
        lengths, chunks = [], []
        for chunk in plan.chunks:
            if chunk.num_tokens == 1:
                lengths.append((chunk.start + 1) * stride)
            else:
                chunks.append((chunk.start * stride, chunk.num_tokens * stride))
        shared = [((prefix.end - prefix.start) * stride, len(prefix.ids)) for prefix in plan.shared_prefixes]
        return Batch(lengths, chunks, plan.num_drafts, shared)

    def transfer_bytes(self, starts: Sequence[int], ends: Sequence[int]) -> int:
        """On one rank."""
        total = 0
        for group, start, end in zip(self.real_groups, starts, ends, strict=True):
            slots = (end - start) * (1 if group.is_recurrent else self.stride)
            if group.lookback and not group.is_recurrent:
                slots = min(slots, group.lookback)
            total += slots * group.layout.token_bytes
        return total


def _middle_part(batch: Batch, num_parts: float) -> Batch:
    """The middle one of the steps over which the batch's prompt chunks are divided."""
    sizes = [(start, count, max(round(count / num_parts), 1)) for start, count in batch.prompt_chunks]
    return batch._replace(prompt_chunks=[(start + (count - size) // 2, size) for start, count, size in sizes])


def coarse_request(prompt: "array[int]", max_tokens: int, stride: int) -> tuple["array[int]", int]:
    return prompt[::stride], 1 + max(round((max_tokens - 1) / stride), min(max_tokens - 1, 1))


class StepLog:
    """A simulated token's id is the index of the step that sampled it, so the client can tell when real tokens came."""

    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._steps: list[RealSteps] = []

    def token_for(self, steps: RealSteps) -> int:
        if self._stride == 1:
            return 0
        self._steps.append(steps)
        return len(self._steps) - 1

    def real_arrivals(self, arrivals: list[float], tokens: list[int], num_real_tokens: int) -> list[float]:
        """When each real token would have come. A wait that is longer than the steps explain was a real stall."""
        stride = self._stride
        if stride == 1:
            return arrivals
        first, *others = (self._steps[token] for token in tokens)
        latencies: list[float] = []
        for (earlier, later), steps in zip(pairwise(arrivals), others, strict=True):
            stall = max(later - earlier - STEPS_BEFORE_STALL * stride * steps.mean, 0)
            wait = (later - earlier - stall) / stride
            each = wait if latencies and not stall else steps.mean  # a sequence joins a batch only once
            peak = steps.longest - steps.mean
            latencies += [wait + stall + peak, *[each - peak / (stride - 1)] * (stride - 1)]
        latencies += latencies[-1:] * (num_real_tokens - 1 - len(latencies))
        ttft = max(arrivals[0] - first.lag, first.longest)
        return list(accumulate(latencies[: num_real_tokens - 1], initial=ttft))

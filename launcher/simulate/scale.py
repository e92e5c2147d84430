"""Coarse simulation, for sweeps: one simulated token stands for `stride` real ones, and one step for as many steps.

Lengths shrink and step times grow by the same factor, so the real scheduler makes the same choices with less work. A
stride of 1 is exact. A larger one blurs a request's TTFT by a step or two, and rounds prefix hits down.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import ceil

from disagg.cache.groups import CacheGroups, CacheSpec
from disagg.scheduler.chunking import SATURATING_TOKENS
from disagg.scheduler.plan import StepPlan
from disagg.settings import EngineSettings
from launcher.simulate.step_time import Batch
from topology.plan import Role

MAX_BLOCKS = 1 << 20  # bounds the simulation's own memory, for a tiny model on a large GPU
STEPS_BEFORE_STALL = 3  # a sequence that joins a batch waits for the running step, the planned one, and its own


class _CoarseGroups(CacheGroups):
    """A window or a state takes the same few blocks whatever the stride, so its pool keeps its real size."""

    def __init__(self, specs: Sequence[CacheSpec], settings: EngineSettings, starts: Sequence[int], stride: int):
        super().__init__(specs, settings, starts)
        self._stride = stride

    def pool_sizes(self, num_blocks: int) -> list[int]:
        real = super().pool_sizes(num_blocks * self._stride)
        return [size if group.lookback else num_blocks for group, size in zip(self, real, strict=True)]


class EngineScale:
    """Converts between one engine's simulated and real sizes."""

    def __init__(
        self, specs: Sequence[CacheSpec], stage_starts: Sequence[int], real: EngineSettings, role: Role, stride: int
    ) -> None:
        self.stride = stride
        self.settings = real
        self.real_steps = stride  # that a simulated step stands for
        if stride > 1 and role == "prefill":  # it never decodes, so it can keep the real size of its steps
            step_tokens = min(real.max_num_batched_tokens, SATURATING_TOKENS)
            self.settings = replace(real, max_num_batched_tokens=ceil(step_tokens / stride))
            self.real_steps = 1
        elif real.target_gap_ms:
            self.settings = replace(real, target_gap_ms=real.target_gap_ms * stride)
        self.real_groups = CacheGroups(specs, real, stage_starts)
        self.groups = _CoarseGroups(specs, self.settings, stage_starts, stride) if stride > 1 else self.real_groups
        self.block_bytes = [group.block_bytes * (1 if group.lookback else stride) for group in self.real_groups]

    def num_blocks(self, num_bytes: int) -> int:
        return min(ceil(self.real_groups.blocks_within(num_bytes) / self.stride), MAX_BLOCKS)

    def real_batch(self, plan: StepPlan) -> Batch:
        """The middle one of the real steps that this one stands for."""
        stride = self.stride
        size = stride // self.real_steps  # the real tokens in each real step, for each simulated token
        lengths, chunks = [], []
        for chunk in plan.chunks:
            if chunk.num_tokens * size == 1:
                lengths.append((chunk.start + 1) * stride)
            else:
                chunks.append((chunk.start * stride + chunk.num_tokens * (stride - size) // 2, chunk.num_tokens * size))
        return Batch(lengths, chunks)

    def transfer_bytes(self, starts: Sequence[int], ends: Sequence[int]) -> int:
        """On one rank."""
        total = 0
        for group, start, end in zip(self.real_groups, starts, ends, strict=True):
            slots = (end - start) * (1 if group.is_recurrent else self.stride)
            if group.lookback and not group.is_recurrent:
                slots = min(slots, group.lookback)
            total += slots * group.layout.token_bytes
        return total

    def token_for(self, plan: StepPlan, seconds: float) -> int:
        """A simulated token's id tells `real_arrivals` the microseconds of each real decode step behind it."""
        has_decodes = self.real_steps > 1 and any(chunk.num_tokens == 1 for chunk in plan.chunks)
        return min(round(seconds / self.real_steps * 1e6), 2**31 - 1) if has_decodes else 0


def coarse_request(prompt: "array[int]", max_tokens: int, stride: int) -> tuple["array[int]", int]:
    return prompt[::stride], 1 + max(round((max_tokens - 1) / stride), min(max_tokens - 1, 1))


def real_arrivals(arrivals: list[float], tokens: list[int], num_real_tokens: int, stride: int) -> list[float]:
    """When each real token would have come. A wait that is longer than the steps explain was a real stall."""
    if stride == 1:
        return arrivals
    # A prompt on a decoding engine waits for the running step, and ends within its last: half a step each, on average.
    first = arrivals[0] - (stride - 1) * tokens[0] / 1e6
    latencies: list[float] = []
    for (earlier, later), token in zip(pairwise(arrivals), tokens[1:], strict=True):
        step = token / 1e6
        wait = later - earlier
        is_joining = not latencies
        stall = max(wait - STEPS_BEFORE_STALL * stride * step, 0)
        each = step if is_joining or stall else wait / stride
        latencies += [each + stall, *[each] * (stride - 1)]
    latencies += latencies[-1:] * (num_real_tokens - 1 - len(latencies))
    return list(accumulate(latencies[: num_real_tokens - 1], initial=first))

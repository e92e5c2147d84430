"""Chunked prefill: which prompts a step takes, how many tokens of each, and when the step is planned."""

from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.plan import StepPlan
from disagg.scheduler.sequence import Sequence
from disagg.settings import EngineSettings

# This many prompt tokens saturate a GPU. A larger step has no more throughput, and delays other requests.
SATURATING_TOKENS = 4096
TOKEN_MULTIPLE = 128  # GEMM tiles pad a step to a multiple of this, so chunks are cut there
LARGE_STEP_TOKENS = 1024  # from this step size on, GEMM tiles are twice as large
MAX_OVERTAKING = 8  # with a lower limit, a burst raises the TTFT of most requests, not only of the longest
CATCH_UP_TOKENS = 4096  # an engine is behind once this many tokens have overtaken its oldest prompt
# The next step is planned this long before the running one ends: a share of its predicted time, plus launch time.
LEAD_SHARE = 0.15
LEAD_SECONDS = 0.003
LEAD_SECONDS_PER_SEQUENCE = 15e-6  # a large batch takes longer to plan and launch


class ChunkPolicy:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._target_seconds = (settings.target_gap_ms or 0) / 1e3
        self.cost_model = CostModel()
        self.saturating_tokens = SATURATING_TOKENS
        self.catch_up_tokens = CATCH_UP_TOKENS

    def record(self, plan: StepPlan, seconds: float) -> None:
        """Gives the cost model the duration of a finished step."""
        self.cost_model.record(StepLoad.of_plan(plan), seconds)

    def order(self, prompts: list[Sequence], oldest: Sequence) -> list[Sequence]:
        """Orders prompts by priority, and then shortest first.

        To prevent starvation, once other prompts have been given MAX_OVERTAKING times as many tokens as the oldest
        prompt has, that prompt gets half of all prefill tokens. It is promoted for one chunk at a time.
        """
        ordered = sorted(prompts, key=lambda each: (each.params.priority, each.num_remaining_tokens, each.queue_order))
        if oldest.num_overtaking_tokens > MAX_OVERTAKING * len(oldest.token_ids) + oldest.num_computed_tokens:
            ordered.remove(oldest)
            ordered.insert(0, oldest)
        return ordered

    def set_target(self, oldest: Sequence) -> None:
        """Sets the latency target for the step that is being planned.

        In a burst, the longest prompts would bear all of the delay. So once one has been kept waiting, streams share
        the delay until its prefill ends.
        """
        settings = self._settings
        is_behind = oldest.num_overtaking_tokens > self.catch_up_tokens
        self._target_seconds = ((is_behind and settings.catch_up_gap_ms) or settings.target_gap_ms or 0) / 1e3

    def keeps_target(self, has_streams: bool) -> bool:
        """Expert-parallel ranks step together, so a rank with no decodes must still keep the others' latency target."""
        return bool(self._target_seconds) and (has_streams or self._settings.expert_parallel)

    def encoder_layers(self, load: StepLoad, layer_flops: int, num_remaining: int) -> int:
        """How many of the vision tower's remaining layers to add to a step that keeps the latency target."""
        return self.cost_model.encoder_layers(load, layer_flops, num_remaining, self._target_seconds)

    def chunk_size(self, load: StepLoad, start: int, num_remaining: int, has_streams: bool) -> int:
        """How many of a prompt's remaining tokens to add to a step that already has `load`."""
        settings = self._settings
        room = settings.max_num_batched_tokens - load.tokens
        if self.keeps_target(has_streams):
            room = min(room, self.cost_model.largest_chunk(load, start, self._target_seconds))
            if num_remaining <= room:
                return num_remaining
            # Round the step down to whole GEMM tiles, unless its first prompt would lose half its chunk.
            step_tokens = load.tokens + room
            in_last_tile = step_tokens % (TOKEN_MULTIPLE * (2 if step_tokens >= LARGE_STEP_TOKENS else 1))
            if load.prompt_keys or room > 2 * in_last_tile:
                return max(0, room - in_last_tile)
            return room
        if load.prompt_keys:  # add a further prompt only whole, as chunked attention is slower, and only if it is short
            return num_remaining if num_remaining <= min(room, SATURATING_TOKENS) else 0
        # Only a prompt's first chunk uses cuDNN's attention, the fastest, so only that chunk gains from being longer.
        return min(num_remaining, room, SATURATING_TOKENS if start else room)

    def planning_delay(self, plan: StepPlan) -> float:
        """How long after this step starts to plan the next one. Requests that arrive until then can join the next."""
        lead_seconds = max(LEAD_SECONDS, LEAD_SECONDS_PER_SEQUENCE * len(plan.chunks))
        return (1 - LEAD_SHARE) * self.cost_model.slowdown * self.step_seconds(plan) - lead_seconds

    def step_seconds(self, plan: StepPlan) -> float:
        return self.cost_model.predict(StepLoad.of_plan(plan))

"""Which prompts a step takes, how much of each, and when the step is planned."""

from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.plan import StepPlan
from disagg.scheduler.sequence import Sequence
from disagg.settings import EngineSettings

# A step with this many prompt tokens keeps a GPU busy. More would compute no faster, and keep others waiting longer.
SATURATING_TOKENS = 4096
TOKEN_MULTIPLE = 128  # matrix tiles pad a step to this, so a prompt is cut where nothing is wasted
LARGE_STEP_TOKENS = 1024  # from here on, tiles are twice as large
MAX_OVERTAKING = 4  # with less, a burst makes most requests late, and not only the few longest
# A step is planned when the one before it has this far to go: a share of its predicted time, and time to launch.
LEAD_SHARE = 0.15
LEAD_SECONDS = 0.003


class ChunkPolicy:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self.cost_model = CostModel()

    def record(self, plan: StepPlan, seconds: float) -> None:
        """Takes the time of a finished step."""
        self.cost_model.record(_load(plan), seconds)

    def order(self, prompts: list[Sequence], oldest: Sequence) -> list[Sequence]:
        """The shortest first, within each priority.

        Once the oldest has been passed by a few times its own tokens, it gets one for each that others get. So a short
        prompt waits for one step of a long one at most, and none starves.
        """
        ordered = sorted(prompts, key=lambda each: (each.params.priority, each.num_remaining_tokens, each.queue_order))
        if oldest.num_overtaking_tokens > MAX_OVERTAKING * len(oldest.token_ids) + oldest.num_computed_tokens:
            ordered.remove(oldest)
            ordered.insert(0, oldest)
        return ordered

    def chunk_size(self, load: StepLoad, start: int, num_remaining: int, has_streams: bool) -> int:
        """How many of a prompt's remaining tokens join a step that already has `load`."""
        settings = self._settings
        room = settings.max_num_batched_tokens - load.tokens
        # Ranks that share experts step together, so one without streams must still think of the others'.
        if settings.target_gap_ms and (has_streams or settings.expert_parallel):
            room = min(room, self.cost_model.largest_chunk(load, start, settings.target_gap_ms / 1e3))
            if num_remaining <= room:
                return num_remaining
            # The step ends on a whole tile, unless that would cost its first prompt half of its chunk.
            step_tokens = load.tokens + room
            in_last_tile = step_tokens % (TOKEN_MULTIPLE * (2 if step_tokens >= LARGE_STEP_TOKENS else 1))
            if load.prompt_keys or room > 2 * in_last_tile:
                return max(0, room - in_last_tile)
            return room
        if load.prompt_keys:  # cutting a prompt slows its attention, and a long one would delay the others' tokens
            return num_remaining if num_remaining <= min(room, SATURATING_TOKENS) else 0
        # Only a first chunk has cuDNN's attention, the fastest, so only that gains from being as long as it can.
        return min(num_remaining, room, SATURATING_TOKENS if start else room)

    def planning_delay(self, plan: StepPlan) -> float:
        """How long after this step starts the next should be planned. Whatever arrives until then can join it."""
        return (1 - LEAD_SHARE) * self.cost_model.slowdown * self.cost_model.predict(_load(plan)) - LEAD_SECONDS


def _load(plan: StepPlan) -> StepLoad:
    load = StepLoad.of(plan.chunks)
    return load._replace(tokens=max(load.tokens, plan.dp_max_tokens))

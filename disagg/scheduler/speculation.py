"""Speculative decoding: how many draft tokens a step verifies. `runner/speculation.py` does the rest.

Every sequence in a step gets the same number of drafts, and a step that has a prompt gets none.
"""

from math import inf

from disagg.cache.manager import CacheManager
from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.plan import MAX_DRAFT_ROWS, MAX_DRAFTS
from disagg.scheduler.sequence import Sequence
from disagg.settings import EngineSettings

DECAY = 0.9  # the acceptance rate is a moving average, which decays by this factor with each step
# While drafts do not pay, a probe step has one anyway, to measure the acceptance rate. The number of steps between
# probes doubles up to this.
PROBE_STEPS = 64
MIN_GAIN = 1.02  # a further draft must raise the predicted throughput by this factor


class DraftPolicy:
    """Chooses the number of drafts that maximizes throughput, from the measured acceptance rate and step times."""

    def __init__(self, settings: EngineSettings, cost_model: CostModel) -> None:
        self._max_rows = min(MAX_DRAFT_ROWS, settings.max_num_batched_tokens)
        self._target_seconds = settings.target_gap_ms / 1e3 if settings.target_gap_ms else inf
        self._cost_model = cost_model
        self._num_accepted = 0.0
        self._num_judged = 0.0  # the drafts after a rejected one say nothing about the rate
        self._probe_interval = 1
        self._steps_until_probe = 0

    @property
    def acceptance_rate(self) -> float:
        """The probability that a draft is accepted, if those before it were."""
        return self._num_accepted / (self._num_judged + 0.5)

    def record(self, num_drafts: int, num_accepted: int) -> None:
        """Takes one sequence's outcome in a step."""
        self._num_accepted += num_accepted
        self._num_judged += min(num_accepted + 1, num_drafts)

    def choose(self, load: StepLoad) -> int:
        """The drafts for each sequence of a step that only decodes. `load` is that step without drafts."""
        limit = min(MAX_DRAFTS, self._max_rows // load.tokens - 1)
        num_drafts = self._most_profitable(load, limit)
        self._num_accepted *= DECAY
        self._num_judged *= DECAY
        self._steps_until_probe -= 1
        if num_drafts:
            self._probe_interval, self._steps_until_probe = 1, 0
        elif limit > 0 and self._steps_until_probe < 0:
            self._steps_until_probe = self._probe_interval
            self._probe_interval = min(2 * self._probe_interval, PROBE_STEPS)
            return 1
        return num_drafts

    def _most_profitable(self, load: StepLoad, limit: int) -> int:
        rate = self.acceptance_rate
        if rate < MIN_GAIN - 1:  # even a free draft would not pay
            return 0
        tokens, seconds = 1.0, self._cost_model.predict(load)
        for num_drafts in range(limit):
            more_tokens = tokens + rate ** (num_drafts + 1)
            more_seconds = self._cost_model.predict(load.with_drafts(num_drafts + 1))
            misses_itl_target = seconds <= self._target_seconds < more_seconds
            if misses_itl_target or more_tokens * seconds <= MIN_GAIN * tokens * more_seconds:
                return num_drafts
            tokens, seconds = more_tokens, more_seconds
        return max(limit, 0)


def reserve_drafts(decoding: list[Sequence], num_drafts: int, cache: CacheManager, max_model_len: int) -> int:
    """Adds blocks for the drafts of sequences that are scheduled to decode. Returns how many drafts all have room for.

    Drafts leave a free block for each sequence, so they are given up before any sequence is preempted.
    """
    for sequence in decoding:
        end = sequence.num_computed_tokens + sequence.num_pending_drafts
        num_drafts = min(num_drafts, max_model_len - end)
        while sequence.blocks.capacity < end + num_drafts and cache.can_append([sequence.blocks], len(decoding)):
            cache.append_block(sequence.blocks)
        num_drafts = min(num_drafts, sequence.blocks.capacity - end)
    return num_drafts

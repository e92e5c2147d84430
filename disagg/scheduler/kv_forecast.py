"""Forecasts how much more KV the running sequences will need, so that a large batch is not admitted and then preempted.

A sequence grows by a token in each step, and frees all its KV when it ends: at its max_tokens, or before that at a stop
token or an abort. max_tokens is often far beyond the real length, so such stops are expected at their recent rate.
"""

from collections.abc import Collection

import numpy as np

from disagg.scheduler.sequence import Sequence

# A smaller batch is bound by reading the weights, so one more sequence gains more than an occasional preemption costs.
MIN_FORECAST_BATCH = 128
HORIZON = 1024  # in steps; it bounds what is reserved for a sequence whose end cannot be predicted
FORECAST_STEPS = np.arange(HORIZON + 1)
PRIOR_TOKENS = 256  # until tokens have been counted, one in this many is expected to be a stop token
REMEMBERED_TOKENS = 1 << 18


class KVForecast:
    def __init__(self) -> None:
        self._num_tokens = float(PRIOR_TOKENS)
        self._num_stops = 1.0

    def record(self, num_tokens: int, is_stop: bool) -> None:
        """Counts a sequence's new output tokens, and whether it stopped after them, before its max_tokens."""
        self._num_tokens += num_tokens
        self._num_stops += is_stop
        if self._num_tokens > REMEMBERED_TOKENS:
            self._num_tokens /= 2
            self._num_stops /= 2

    def peak_growth(self, sequences: Collection[Sequence]) -> int:
        """The most tokens of KV that these are expected to hold at any later step, beyond what they hold now."""
        if len(sequences) < MIN_FORECAST_BATCH:
            return 0
        lengths = np.array([len(each.token_ids) for each in sequences])
        steps_left = np.array([each.num_prompt_tokens + each.params.max_tokens for each in sequences]) - lengths
        order = steps_left.argsort()
        num_ended = steps_left[order].searchsorted(FORECAST_STEPS)
        freed = np.concatenate([[0], lengths[order].cumsum()])[num_ended]
        held = lengths.sum() - freed + (len(lengths) - num_ended) * FORECAST_STEPS
        not_stopped = np.exp(-FORECAST_STEPS * self._num_stops / self._num_tokens)
        return max(0, int((held * not_stopped).max() - lengths.sum()))

"""Predicts how long a step will take, from this engine's own recent steps. So it fits any model and any device."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from disagg.scheduler.plan import Chunk

NUM_SAMPLES = 64  # of steps with prompts, and as many without, so that a long run of one kind keeps the other
REFIT_ERROR = 0.03
COMPUTE_BOUND_TOKENS = 256  # a GPU's matrix products take about as long for any fewer: they only read the weights
MIN_CHUNK_TOKENS = 16
# If even the smallest chunk misses the target, a step may take this much longer than with that chunk.
SMALLEST_STEP_ALLOWANCE = 1.25
# Steps aim below the target by what the model misses, so that this share of them keep it. Stalls count only so far.
KEPT_SHARE = 0.95
MAX_HEADROOM = 1.2
MAX_SLOWDOWN = 2.0


class StepLoad(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    decode_keys: int = 0  # the lengths of the decoding sequences
    prompt_keys: int = 0  # the same for prompts, whose kernel reads them at another rate
    prompt_pairs: int = 0  # of a prompt's query and a key

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "StepLoad":
        decode_lengths = []
        load = cls()
        for chunk in chunks:
            if chunk.num_tokens == 1:
                decode_lengths.append(chunk.start + 1)
            else:
                load = load.with_prompt(chunk.start, chunk.num_tokens)
        return load._replace(tokens=load.tokens + len(decode_lengths), decode_keys=sum(decode_lengths))

    def with_prompt(self, start: int, num_tokens: int) -> "StepLoad":
        pairs = num_tokens * (start + num_tokens // 2)
        keys = start + num_tokens
        return StepLoad(self.tokens + num_tokens, self.decode_keys, self.prompt_keys + keys, self.prompt_pairs + pairs)

    @property
    def terms(self) -> tuple[int, ...]:
        return (1, max(0, self.tokens - COMPUTE_BOUND_TOKENS), *self)


class CostModel:
    """A step's seconds are a weighted sum of its load's terms. No weight is negative, so more work never costs less."""

    def __init__(self) -> None:
        self._decode_steps: deque[tuple[StepLoad, float]] = deque(maxlen=NUM_SAMPLES)
        self._prompt_steps: deque[tuple[StepLoad, float]] = deque(maxlen=NUM_SAMPLES)
        self._weights = [0.0] * len(StepLoad().terms)
        self._headroom = 1.0
        self._is_stale = False
        self.slowdown = 1.0  # of the last step over its prediction, as when another process is using the GPU

    def record(self, load: StepLoad, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        (self._prompt_steps if load.prompt_keys else self._decode_steps).append((load, seconds))
        predicted = self._predict_from_last_fit(load)  # a fit takes time, so it waits until a prediction is needed
        self._is_stale |= abs(predicted - seconds) > REFIT_ERROR * seconds
        if predicted:
            self.slowdown = min(max(seconds / predicted, 1), MAX_SLOWDOWN)

    def predict(self, load: StepLoad) -> float:
        """0 until a step has been recorded."""
        if self._is_stale:
            self._fit()
        return self._predict_from_last_fit(load)

    def largest_chunk(self, load: StepLoad, start: int, target_seconds: float) -> int:
        """How many tokens of a prompt, from position `start`, fit in a step that already has `load`.

        A step's first prompt always gets some, or it would starve whenever decoding alone takes the target.
        """
        if self._is_stale:
            self._fit()
        target_seconds /= self._headroom
        is_first = not load.prompt_keys
        if is_first:
            smallest_step = self.predict(load.with_prompt(start, MIN_CHUNK_TOKENS))
            target_seconds = max(target_seconds, SMALLEST_STEP_ALLOWANCE * smallest_step)
        # The model is trusted only near what it has seen.
        most_seen = max((seen.tokens for seen, _ in self._prompt_steps), default=0)
        limit = max(2 * most_seen - load.tokens, MIN_CHUNK_TOKENS if is_first else 0)
        sizes = range(1, limit + 1)
        return bisect_right(sizes, target_seconds, key=lambda size: self.predict(load.with_prompt(start, size)))

    def _predict_from_last_fit(self, load: StepLoad) -> float:
        return sum(weight * term for weight, term in zip(self._weights, load.terms, strict=True))

    def _fit(self) -> None:
        """Least squares on the relative errors, which also keeps one stalled step from counting for much."""
        samples = [*self._decode_steps, *self._prompt_steps]
        terms = np.array([load.terms for load, _ in samples]) / np.array([[seconds] for _, seconds in samples])
        scales = np.maximum(terms.max(0), 1e-9)
        weights = np.zeros(len(scales))
        is_used = np.ones(len(scales), bool)
        while True:
            weights[is_used] = np.linalg.lstsq((terms / scales)[:, is_used], np.ones(len(samples)), rcond=1e-4)[0]
            most_negative = weights.argmin()
            if weights[most_negative] >= 0:
                break
            weights[most_negative] = 0
            is_used[most_negative] = False
        self._weights = (weights / scales).tolist()
        if self._prompt_steps:
            predicted_shares = np.sort(terms[len(self._decode_steps) :] @ self._weights)  # of the real times
            underestimate = float(predicted_shares[int((1 - KEPT_SHARE) * len(predicted_shares))])
            self._headroom = 1 / min(max(underestimate, 1 / MAX_HEADROOM), 1)
        self._is_stale = False

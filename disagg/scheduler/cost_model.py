"""Predicts a step's duration from this engine's own recent steps, so it needs no profile of the model or the GPU."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from disagg.protocol import StepTiming
from disagg.scheduler.plan import Chunk, SharedPrefix, StepPlan

NUM_SAMPLES = 64  # kept for each kind of step (decodes, prefill, encoding), so that none displaces the others
REFIT_ERROR = 0.03
COMPUTE_BOUND_TOKENS = 256  # below this, GEMMs are bound by reading the weights, and take about constant time
MIN_CHUNK_TOKENS = 16
# If even the smallest chunk misses the latency target, a step may take this many times as long as with that chunk.
SMALLEST_STEP_ALLOWANCE = 1.25
# The share of steps that must meet the latency target. We lower the target by this quantile of the cost model's error,
# but by no more than a factor of MAX_HEADROOM, so that stalls do not shrink every chunk.
ON_TARGET_SHARE = 0.95
MAX_HEADROOM = 1.2
MAX_SLOWDOWN = 2.0


class StepLoad(NamedTuple):
    """What a step's time depends on."""

    tokens: int = 0
    decode_keys: int = 0  # the summed context lengths of the decodes, in which a shared prefix counts once
    prompt_keys: int = 0  # the same for prefill chunks, whose kernel reads keys at another rate
    prompt_pairs: int = 0  # the query-key pairs of the prefill chunks
    drafts: int = 0  # for each decode; a draft model runs once for each
    encoder_flops: int = 0  # of the vision tower
    shared_pairs: int = 0  # the query-key pairs of the decodes' shared prefixes

    @classmethod
    def of(cls, chunks: Iterable[Chunk], shared_prefixes: Iterable[SharedPrefix] = ()) -> "StepLoad":
        decode_lengths = []
        load = cls()
        for chunk in chunks:
            if chunk.num_tokens == 1:
                decode_lengths.append(chunk.start + 1)
            else:
                load = load.with_prompt(chunk.start, chunk.num_tokens)
        keys, pairs = sum(decode_lengths), 0
        for prefix in shared_prefixes:
            keys -= (len(prefix.ids) - 1) * (prefix.end - prefix.start)
            pairs += len(prefix.ids) * (prefix.end - prefix.start)
        return load._replace(tokens=load.tokens + len(decode_lengths), decode_keys=keys, shared_pairs=pairs)

    @classmethod
    def of_plan(cls, plan: StepPlan) -> "StepLoad":
        """Ranks that share experts all wait for the one with the most tokens."""
        load = cls.of(plan.chunks, plan.shared_prefixes)
        if plan.num_drafts:
            load = load.with_drafts(plan.num_drafts)
        if plan.images:
            load = load.with_encoding(plan.images.flops)
        return load._replace(tokens=max(load.tokens, plan.dp_max_tokens))

    def with_drafts(self, num_drafts: int) -> "StepLoad":
        """For a step that only decodes. A sequence's drafts share its read of the KV cache."""
        rows = 1 + num_drafts
        return StepLoad(self.tokens * rows, self.decode_keys, drafts=num_drafts, shared_pairs=self.shared_pairs * rows)

    def with_prompt(self, start: int, num_tokens: int) -> "StepLoad":
        pairs = self.prompt_pairs + num_tokens * (start + num_tokens // 2)
        keys = self.prompt_keys + start + num_tokens
        return StepLoad(
            self.tokens + num_tokens, self.decode_keys, keys, pairs, 0, self.encoder_flops, self.shared_pairs
        )

    def with_encoding(self, flops: int) -> "StepLoad":
        return self._replace(encoder_flops=self.encoder_flops + flops)

    @property
    def terms(self) -> tuple[int, ...]:
        return (1, max(0, self.tokens - COMPUTE_BOUND_TOKENS), *self)


class CostModel:
    """Duration is linear in `StepLoad.terms`. No weight is negative, so more work never predicts less time."""

    def __init__(self) -> None:
        self._decode_steps: deque[tuple[StepLoad, float]] = deque(maxlen=NUM_SAMPLES)
        self._prompt_steps: deque[tuple[StepLoad, float]] = deque(maxlen=NUM_SAMPLES)
        self._encoder_steps: deque[tuple[StepLoad, float]] = deque(maxlen=NUM_SAMPLES)
        self._weights = [0.0] * len(StepLoad().terms)
        self._headroom = 1.0
        self._is_stale = False
        self.slowdown = 1.0  # the last step's duration over its prediction; it rises if another process shares the GPU

    @property
    def most_prompt_tokens(self) -> int:
        """The size of the largest recent step that had a prompt."""
        return max((seen.tokens for seen, _ in self._prompt_steps), default=0)

    @property
    def most_prompt_keys(self) -> int:
        """The longest context of a recent step's prompts."""
        return max((seen.prompt_keys for seen, _ in self._prompt_steps), default=0)

    def record(self, load: StepLoad, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if load.encoder_flops:
            self._encoder_steps.append((load, seconds))
        if load.prompt_keys:
            self._prompt_steps.append((load, seconds))
        elif not load.encoder_flops:
            self._decode_steps.append((load, seconds))
        predicted = self._predict_from_last_fit(load)  # refitting is slow, so it waits until a prediction is needed
        self._is_stale |= abs(predicted - seconds) > REFIT_ERROR * seconds
        if predicted:
            self.slowdown = min(max(seconds / predicted, 1), MAX_SLOWDOWN)

    def predict(self, load: StepLoad) -> float:
        """In seconds. Returns 0 until a step has been recorded."""
        if self._is_stale:
            self._fit()
        return self._predict_from_last_fit(load)

    def largest_chunk(self, load: StepLoad, start: int, target_seconds: float) -> int:
        """How many tokens of a prompt, from position `start`, fit in a step that already has `load`.

        A step's first prompt always gets some tokens, or it would starve whenever decodes alone exceed the target.
        """
        if self._is_stale:
            self._fit()
        target_seconds /= self._headroom
        is_first = not (load.prompt_keys or load.encoder_flops)
        if is_first:
            smallest_step = self.predict(load.with_prompt(start, MIN_CHUNK_TOKENS))
            target_seconds = max(target_seconds, SMALLEST_STEP_ALLOWANCE * smallest_step)
        # Do not extrapolate beyond twice the largest step that has been measured.
        limit = max(2 * self.most_prompt_tokens - load.tokens, MIN_CHUNK_TOKENS if is_first else 0)
        sizes = range(1, limit + 1)
        return bisect_right(sizes, target_seconds, key=lambda size: self.predict(load.with_prompt(start, size)))

    def encoder_layers(self, load: StepLoad, layer_flops: int, num_layers: int, target_seconds: float) -> int:
        """`largest_chunk` for the vision tower: how many of these layers fit in a step that already has `load`."""
        least = 0 if load.prompt_keys or load.encoder_flops else 1
        allowed = SMALLEST_STEP_ALLOWANCE * self.predict(load.with_encoding(layer_flops)) if least else 0
        target_seconds = max(target_seconds / self._headroom, allowed)
        most_flops = max((seen.encoder_flops for seen, _ in self._encoder_steps), default=0)
        counts = range(1, min(num_layers, (2 * most_flops - load.encoder_flops) // layer_flops) + 1)
        return max(
            least, bisect_right(counts, target_seconds, key=lambda n: self.predict(load.with_encoding(n * layer_flops)))
        )

    def timing(self, decodes: StepLoad) -> StepTiming:
        """The fit, as routers use it. `decodes` is a step of the running streams."""
        if not (self._decode_steps or self._prompt_steps):
            return StepTiming()
        decode_step = self.predict(decodes)
        step, compute_bound_token, token, _, prompt_key, pair, *_ = self._weights
        timing = StepTiming(step, decode_step if decodes.tokens else 0.0)
        if not self._prompt_steps:
            return timing
        largest = max((load for load, _ in self._prompt_steps), key=attrgetter("prompt_pairs"))
        pair += prompt_key * largest.prompt_keys / largest.prompt_pairs
        return replace(
            timing, prompt_token=compute_bound_token + token, prompt_pair=pair, most_pairs=largest.prompt_pairs
        )

    def _predict_from_last_fit(self, load: StepLoad) -> float:
        return sum(weight * term for weight, term in zip(self._weights, load.terms, strict=True))

    def _fit(self) -> None:
        """Non-negative least squares on relative errors, which also limits the influence of one stalled step."""
        samples = [*self._decode_steps, *self._prompt_steps, *self._encoder_steps]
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
        if self._prompt_steps or self._encoder_steps:
            predicted_shares = np.sort(terms[len(self._decode_steps) :] @ self._weights)  # predicted / measured
            underestimate = float(predicted_shares[int((1 - ON_TARGET_SHARE) * len(predicted_shares))])
            self._headroom = 1 / min(max(underestimate, 1 / MAX_HEADROOM), 1)
        self._is_stale = False

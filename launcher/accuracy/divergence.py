"""Tells rounding noise from wrong KV, given two greedy continuations of one prompt."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean, median

STEADY_MEDIAN = 8  # positions; the median of fewer is noisier, and gets more room


@dataclass(frozen=True)
class Step:
    token: str
    top: dict[str, float]  # the likeliest tokens' logprobs

    def gap(self, other: "Step", token: str) -> float:
        """A token that is not listed is at most as likely as the last one that is, so this never overstates."""
        if token in self.top and token in other.top:
            return abs(self.top[token] - other.top[token])
        listed, unlisted = (self, other) if token in self.top else (other, self)
        return max(0.0, listed.top[token] - min(unlisted.top.values()))


@dataclass(frozen=True)
class Tolerance:
    """In nats. A near-tie or a flipped expert moves few positions, a little. Wrong KV moves many, or one a lot."""

    drift: float  # the median over positions, of the mean gap over the likeliest tokens
    jump: float  # the gap of a chosen token, at any one position

    def times(self, factor: float) -> "Tolerance":
        return Tolerance(self.drift * factor, self.jump * factor)


TOLERANCES = {
    "float32": Tolerance(0.005, 0.5),
    "float16": Tolerance(0.1, 1.0),
    "bfloat16": Tolerance(0.3, 1.5),
    "fp8": Tolerance(0.6, 2.5),
}


def tolerance_for(dtype: str | None, kv_dtypes: Iterable[str | None]) -> Tolerance:
    """That of the coarsest type involved. A model's unknown dtype counts as bfloat16."""
    names = [dtype if dtype in TOLERANCES else "bfloat16"]
    names += [name if name in TOLERANCES else "fp8" for name in kv_dtypes if name not in (None, "auto")]
    return max((TOLERANCES[str(name)] for name in names), key=lambda tolerance: tolerance.drift)


@dataclass(frozen=True)
class Comparison:
    compared: int  # positions after the first token
    drift: float
    jump: float
    position: int | None  # of the first divergence, where 0 is the first token
    problem: str | None


def compare(handoff: Sequence[Step], alone: Sequence[Step], tolerance: Tolerance) -> Comparison:
    jumps, drifts = [], []
    for ours, theirs in zip(handoff, alone, strict=True):
        jumps.append(max(ours.gap(theirs, token) for token in (ours.token, theirs.token)))
        drifts.append(fmean(ours.gap(theirs, token) for token in ours.top.keys() | theirs.top.keys()))
        if ours.token != theirs.token:
            break  # from here on they continue different texts
    later = drifts[1:]  # the first token needs no transferred KV
    drift, jump = median(later or [0.0]), max(jumps)
    position = problem = None
    allowed = tolerance.drift * sqrt(STEADY_MEDIAN / min(STEADY_MEDIAN, len(later) or 1))
    if drift > allowed:
        position = next(index for index, each in enumerate(later, 1) if each > allowed)
        problem = f"logprobs drift by {drift:.3g} (at most {allowed:.3g} allowed)"
    elif jump > tolerance.jump:
        position = next(index for index, each in enumerate(jumps) if each > tolerance.jump)
        problem = f"a chosen token's logprob differs by {jumps[position]:.3g} (at most {tolerance.jump:g} allowed)"
    if problem and ours.token != theirs.token:
        problem += f"; at position {len(jumps) - 1} the hand-off gave {ours.token} for {theirs.token}"
    return Comparison(len(later), drift, jump, position, problem)

"""When one choice entered each stage, and where it ran. The request's log line and trace are built from this."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Attempt(NamedTuple):
    started: float
    instances: str  # such as prefill-0>decode-1, or prefill-0>decode-1<decode-1 if a prefix is fetched
    cause: str | None  # why the previous attempt ended: crash, transfer or preempted


class WeightSpan(NamedTuple):
    start: int  # the index of the first generated token that came from these weights
    fingerprint: str | None


@dataclass(slots=True)
class Timeline:
    """Times are from `time.monotonic`. None means that the choice never got there, or the engine does not report it."""

    arrived: float
    scheduled: float | None = None
    first_token: float | None = None
    kv_received: float | None = None
    last_token: float | None = None
    worst_gap: float | None = None  # the longest inter-token latency, in seconds
    attempts: list[Attempt] = field(default_factory=list)
    weights: list[WeightSpan] = field(default_factory=list)  # several if a trainer kept it across an update

    def on_weights(self, span: WeightSpan) -> None:
        if not self.weights or self.weights[-1].fingerprint != span.fingerprint:
            self.weights.append(span)

    def on_tokens(self, now: float) -> None:
        if self.last_token is None:
            self.first_token = now
        elif self.worst_gap is None or now - self.last_token > self.worst_gap:
            self.worst_gap = now - self.last_token
        self.last_token = now

    def stages(self) -> dict[str, tuple[float, float]]:
        """Each stage's start and end. `transfer` covers only the part of the KV transfer after the first token."""
        ends = dict(queue=self.scheduled, prefill=self.first_token, transfer=self.kv_received, decode=self.last_token)
        stages = {}
        start = self.arrived
        for stage, end in ends.items():
            if end is None or end < start:  # the stage was skipped, or overlapped the one before
                end = start
            stages[stage] = start, end
            start = end
        return stages

    def stage_durations(self) -> dict[str, float]:
        return {f"{stage}_ms": round((end - start) * 1e3, 3) for stage, (start, end) in self.stages().items()}

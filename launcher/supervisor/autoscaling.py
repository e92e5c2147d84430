"""The autoscaler's policy: from samples of the load to the sizes worth trying. Pure: no clock, no I/O.

A role is short of instances once one of its signals has been over its limit for most of UP_SECONDS. It has one to
spare if the others would be well under every limit without it. The room between the two keeps it from flapping.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple

from launcher.config.deployment import SECTIONS
from launcher.planning import ResolvedConfig
from launcher.supervisor.replanning import can_change_role
from topology.plan import Section

UP_SECONDS = 10
FULL_KV = 0.85
HEADROOM = 0.7  # how near to a limit the instances that stay may come
QUEUED_STEPS = 2  # the default limit of prefill's queue, in steps of max_num_batched_tokens
MIN_BATCH = 2  # with fewer sequences on an engine, more engines would not narrow the gap


@dataclass(frozen=True)
class LoadSample:
    """Sums over the ready instances."""

    time: float
    ready: Mapping[Section, int]
    queued_tokens: float = 0  # on prefill, with those being computed
    busy_prefills: float = 0
    kv_used: float = 0  # on decode, in whole instances' caches
    sequences: float = 0  # on decode, running or waiting
    token_rate: float = 0  # tokens a second, since the last sample
    gap_ms: float = 0  # the mean gap between those

    @classmethod
    def of(cls, time: float, rows: Sequence[Mapping[str, Any]], token_rate: float, gap_ms: float) -> "LoadSample":
        """`rows` are the ready instances in the router's status."""
        prefills, decodes = ([row for row in rows if row["role"] == role] for role in SECTIONS)
        # A prefill instance also fills up when decode has no room for its KV. More of them would not help then.
        decode_is_full = all(row["waiting"] and _kv_used(row) > FULL_KV for row in decodes)
        queues = [row["queued_tokens"] for row in prefills if not (decode_is_full and _kv_used(row) > FULL_KV)]
        return cls(
            time,
            ready={"prefill": len(prefills), "decode": len(decodes)},
            queued_tokens=sum(queues),
            busy_prefills=sum(map(bool, queues)),
            kv_used=sum(map(_kv_used, decodes)),
            sequences=sum(row["running"] + row["waiting"] for row in decodes),
            token_rate=token_rate,
            gap_ms=gap_ms,
        )


def _kv_used(row: Mapping[str, Any]) -> float:
    return 1 - row["free_blocks"] / row["total_blocks"] if row["total_blocks"] else 0.0


def _kv_per_sequence(window: Sequence[LoadSample]) -> float:
    return sum(each.kv_used for each in window) / max(1, sum(each.sequences for each in window))


@dataclass(frozen=True)
class AutoscaleLimits:
    bounds: Mapping[Section, tuple[int, int]]  # the fewest and the most instances
    queued_tokens: int  # for each prefill instance
    target_gap_ms: float | None
    max_num_seqs: int  # for each decode engine
    decode_dp: int
    down_seconds: float
    converts_in_place: bool

    @classmethod
    def of(cls, resolved: ResolvedConfig) -> "AutoscaleLimits":
        config = resolved.config
        prefill, decode = map(resolved.section_settings, SECTIONS)
        roles = {section: config.role(section) for section in SECTIONS}
        return cls(
            bounds={name: (role.min_instances, role.max_instances or role.instances) for name, role in roles.items()},
            queued_tokens=config.autoscale_queued_tokens or QUEUED_STEPS * prefill.dp * prefill.max_num_batched_tokens,
            target_gap_ms=decode.target_gap_ms,
            max_num_seqs=decode.max_num_seqs,
            decode_dp=decode.dp,
            down_seconds=config.autoscale_down_delay,
            converts_in_place=can_change_role(resolved),
        )


class Proposal(NamedTuple):
    counts: dict[Section, int]
    reason: str


class AutoscalePolicy:
    def __init__(self, limits: AutoscaleLimits) -> None:
        self.limits = limits
        self._samples: list[LoadSample] = []
        # KV use and the gap both fall by more than an added instance's share, as requests then finish sooner. So they
        # cannot tell when it is spare again. The rate of tokens can: this is each instance's when it last was short.
        self._decode_capacity: float | None = None
        self._kv_per_sequence = 0.0  # when decode was last short

    def observe(self, sample: LoadSample) -> None:
        if self._samples and self._samples[-1].ready != sample.ready:
            self.forget_samples()
        self._samples.append(sample)
        horizon = sample.time - max(UP_SECONDS, self.limits.down_seconds)
        while len(self._samples) > 1 and self._samples[1].time <= horizon:
            del self._samples[0]

        recent = self._window(UP_SECONDS)
        if recent and self._decode_shortage(recent):
            self._decode_capacity = median(each.token_rate for each in recent) / sample.ready["decode"] or None
            self._kv_per_sequence = _kv_per_sequence(recent)

    def forget_samples(self) -> None:
        """Call it when the instances change. The wait for new samples is the cool-down."""
        self._samples = []

    def proposals(self, counts: Mapping[Section, int]) -> list[Proposal]:
        """Best first: whoever takes them goes on to the next if one does not fit."""
        recent = self._window(UP_SECONDS)
        if not recent:
            return []
        shortages = {"prefill": self._prefill_shortage(recent), "decode": self._decode_shortage(recent)}
        proposals = []
        for section, other in (SECTIONS[::-1], SECTIONS):  # decode first, as a full decode holds prefill up too
            shortage = shortages[section]
            if not shortage or counts[section] >= self.limits.bounds[section][1]:
                continue
            grown = {**counts, section: counts[section] + 1}
            options = [Proposal(grown, shortage)]
            if not shortages[other] and (surplus := self._surplus(other, recent)):
                conversion = Proposal(grown | {other: counts[other] - 1}, f"{shortage}, and {surplus}")
                options.insert(0 if self.limits.converts_in_place else 1, conversion)  # in place, nothing is loaded
            proposals += options

        lasting = self._window(self.limits.down_seconds)
        for section in SECTIONS:
            is_spare_now = not shortages[section] and self._surplus(section, recent)
            if lasting and is_spare_now and (surplus := self._surplus(section, lasting)):
                reason = f"{surplus} for {self.limits.down_seconds:g} s"
                proposals.append(Proposal({**counts, section: counts[section] - 1}, reason))
        return proposals

    def _window(self, seconds: float) -> list[LoadSample]:
        """Empty until the samples reach that far back."""
        if not self._samples or self._samples[-1].time - self._samples[0].time < seconds:
            return []
        return [each for each in self._samples if each.time >= self._samples[-1].time - seconds]

    def _prefill_shortage(self, window: Sequence[LoadSample]) -> str | None:
        queued = median(each.queued_tokens for each in window) / window[-1].ready["prefill"]
        if queued > self.limits.queued_tokens:
            return f"each prefill instance has {queued:,.0f} prompt tokens queued (over {self.limits.queued_tokens:,})"
        return None

    def _decode_shortage(self, window: Sequence[LoadSample]) -> str | None:
        return self._decode_overload(window, median, window[-1].ready["decode"], margin=1)

    def _decode_overload(
        self, window: Sequence[LoadSample], average: Callable[[list[float]], float], instances: int, margin: float
    ) -> str | None:
        """The limit that this many instances would exceed, if each limit were `margin` times what it is."""
        limits = self.limits
        kv_used = average([each.kv_used for each in window]) / instances
        batch = average([each.sequences for each in window]) / instances / limits.decode_dp
        gap_ms = median(each.gap_ms for each in window)
        if kv_used > margin * FULL_KV:
            return f"decode's KV cache is {kv_used:.0%} full (over {FULL_KV:.0%})"
        if batch > margin * limits.max_num_seqs:
            return f"each decode engine has {batch:.0f} sequences (over {limits.max_num_seqs})"
        if limits.target_gap_ms and gap_ms > margin * limits.target_gap_ms and batch > margin * MIN_BATCH:
            return f"the gap between tokens is {gap_ms:.0f} ms (over {limits.target_gap_ms:g})"
        return None

    def _surplus(self, section: Section, window: Sequence[LoadSample]) -> str | None:
        """Why the role can do with one instance less, if it can."""
        ready = window[-1].ready[section]
        left = ready - 1
        if left < self.limits.bounds[section][0]:
            return None
        if section == "prefill":
            busy = fmean(each.busy_prefills for each in window)
            queued = fmean(each.queued_tokens for each in window)
            is_spare = busy <= HEADROOM * left and queued <= HEADROOM * self.limits.queued_tokens * left
            return f"prefill has been {busy / ready:.0%} busy" if is_spare else None

        token_rate = fmean(each.token_rate for each in window)
        is_same_load = _kv_per_sequence(window) >= self._kv_per_sequence / 2  # shorter sequences decode faster
        if self._decode_capacity and is_same_load and token_rate > HEADROOM * self._decode_capacity * left:
            return None
        if self._decode_overload(window, fmean, left, margin=HEADROOM):
            return None
        return f"decode's KV cache has been {fmean(each.kv_used for each in window) / ready:.0%} full"

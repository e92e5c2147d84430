"""The autoscaler's policy: it turns load samples into proposed instance counts. It is pure: no clock, no I/O.

A role needs another instance once one of its signals has been over its limit for most of UP_SECONDS. It has a spare
instance if the others would stay well under every limit without it. The margin between the two prevents flapping.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from disagg.router.status import InstanceStatus
from launcher.config.deployment import SECTIONS
from launcher.planning import ResolvedConfig
from launcher.supervisor.replanning import can_change_role
from topology.plan import Section

UP_SECONDS = 10
FULL_KV = 0.85
HEADROOM = 0.7  # after a scale-down, the remaining instances must be below this share of each limit
QUEUED_STEPS = 2  # the default limit of prefill's queue, as a multiple of max_num_batched_tokens
MIN_BATCH = 2  # below this batch size, more engines would not lower the inter-token latency


@dataclass(frozen=True)
class LoadSample:
    """Sums over the ready instances."""

    time: float
    ready: Mapping[Section, int]
    queued_tokens: float = 0  # on prefill, including those being computed
    busy_prefills: float = 0
    kv_used: float = 0  # on decode; one instance's full cache counts as 1
    sequences: float = 0  # on decode, running or waiting
    token_rate: float = 0  # tokens a second, since the last sample
    itl_ms: float = 0  # the mean inter-token latency, since the last sample

    @classmethod
    def of(cls, time: float, rows: Sequence[InstanceStatus], token_rate: float, itl_ms: float) -> "LoadSample":
        """`rows` are the ready instances in the router's status."""
        prefills = [row for row in rows if row.role == "prefill"]
        decodes = [row.stats for row in rows if row.role == "decode"]
        # Prefill also backs up when decode has no room for its KV. More prefill instances would not help then.
        decode_is_full = all(each.waiting and each.kv_usage > FULL_KV for each in decodes)
        queues = [row.queued_tokens for row in prefills if not (decode_is_full and row.stats.kv_usage > FULL_KV)]
        return cls(
            time,
            ready={"prefill": len(prefills), "decode": len(decodes)},
            queued_tokens=sum(queues),
            busy_prefills=sum(map(bool, queues)),
            kv_used=sum(each.kv_usage for each in decodes),
            sequences=sum(each.running + each.waiting for each in decodes),
            token_rate=token_rate,
            itl_ms=itl_ms,
        )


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
        # An added decode instance makes requests finish sooner, so KV usage and inter-token latency fall by more than
        # its share, and would make it look spare. The token rate does not have that problem. So we remember the rate
        # for each instance at which decode was last overloaded.
        self._decode_capacity: float | None = None
        self._kv_per_sequence = 0.0  # when decode was last overloaded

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
        """Best first. The caller tries the next proposal if one does not fit."""
        recent = self._window(UP_SECONDS)
        if not recent:
            return []
        shortages = {"prefill": self._prefill_shortage(recent), "decode": self._decode_shortage(recent)}
        # A shortage shows once it has lasted for half of the window. The other half may still hold the load from before
        # a shift, which would hide that the other role now has an instance to spare.
        since_shortage = self._window(UP_SECONDS / 2)
        proposals = []
        for section, other in (SECTIONS[::-1], SECTIONS):  # decode first, as a full decode also stalls prefill
            shortage = shortages[section]
            if not shortage or counts[section] >= self.limits.bounds[section][1]:
                continue
            grown = {**counts, section: counts[section] + 1}
            options = [Proposal(grown, shortage)]
            if not shortages[other] and (surplus := self._surplus(other, since_shortage)):
                conversion = Proposal(grown | {other: counts[other] - 1}, f"{shortage}, and {surplus}")
                options.insert(0 if self.limits.converts_in_place else 1, conversion)  # in place is quickest
            proposals += options

        lasting = self._window(self.limits.down_seconds)
        for section in SECTIONS:
            is_spare_now = not shortages[section] and self._surplus(section, recent)
            if lasting and is_spare_now and (surplus := self._surplus(section, lasting)):
                reason = f"{surplus} for {self.limits.down_seconds:g} s"
                proposals.append(Proposal({**counts, section: counts[section] - 1}, reason))
        return proposals

    def _window(self, seconds: float) -> list[LoadSample]:
        """The samples of the last `seconds`. Empty until the samples cover that much time."""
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
        """Describes a limit that this many instances would exceed, with every limit scaled by `margin`."""
        limits = self.limits
        kv_used = average([each.kv_used for each in window]) / instances
        batch = average([each.sequences for each in window]) / instances / limits.decode_dp
        itl_ms = median(each.itl_ms for each in window)
        if kv_used > margin * FULL_KV:
            return f"decode's KV cache is {kv_used:.0%} full (over {FULL_KV:.0%})"
        if batch > margin * limits.max_num_seqs:
            return f"each decode engine has {batch:.0f} sequences (over {limits.max_num_seqs})"
        if limits.target_gap_ms and itl_ms > margin * limits.target_gap_ms and batch > margin * MIN_BATCH:
            return f"the inter-token latency is {itl_ms:.0f} ms (over {limits.target_gap_ms:g})"
        return None

    def _surplus(self, section: Section, window: Sequence[LoadSample]) -> str | None:
        """If the role could manage with one instance fewer, says why."""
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

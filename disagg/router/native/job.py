"""One choice of one request, across all its attempts."""

import time
from array import array
from dataclasses import dataclass, field

from disagg.prefix import PrefixKeys
from disagg.protocol import Sampling
from disagg.router.pins import Pins


@dataclass
class Job:
    label: str
    tokens: "array[int]"  # the prompt, then the tokens delivered so far
    prompt_len: int
    sampling: Sampling
    salt: str = ""
    pins: Pins = field(default_factory=Pins)
    cached_tokens: int = 0
    crashed: list[str] = field(default_factory=list)  # the instances that died while they had it
    failed_on: list[str] = field(default_factory=list)  # the engines of its failed transfers
    moments: dict[str, float] = field(default_factory=lambda: {"arrived": time.monotonic()})
    _keys: dict[int, PrefixKeys] = field(default_factory=dict)

    @property
    def tokens_left(self) -> int:
        return self.prompt_len + self.sampling.max_tokens - len(self.tokens)

    def keys(self, block_size: int) -> PrefixKeys:
        if block_size not in self._keys:
            self._keys[block_size] = PrefixKeys(self.tokens, block_size, self.salt)
        return self._keys[block_size]

    def mark(self, moment: str) -> None:
        self.moments.setdefault(moment, time.monotonic())

    def timings(self) -> dict[str, float]:
        """Milliseconds by stage. `transfer` is the part that prefill did not hide."""
        stages = {"queue_ms": "started", "prefill_ms": "first token", "transfer_ms": "received", "decode_ms": "ended"}
        timings, before = {}, self.moments["arrived"]
        for stage, moment in stages.items():
            after = max(before, self.moments.get(moment, before))
            timings[stage], before = round((after - before) * 1e3, 3), after
        return timings

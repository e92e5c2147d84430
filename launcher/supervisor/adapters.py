"""The LoRA adapters that the ranks should hold, by digest.

An adapter reaches every instance before any router offers it. It stays there until no request uses it, so an answer
that began with it can still be handed off, preempted or resumed after it has been unloaded or replaced.
"""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from disagg.checkpoint.adapter import Adapter
from launcher.supervisor.target import Target

KEPT_SECONDS = 10  # after its last use, so that engines have seen their last requests aborted
log = logging.getLogger(__name__)


@dataclass
class _Entry:
    adapter: Adapter
    last_needed: float = 0.0
    fits: set[object] = field(default_factory=set)  # the models and slots that the plan has checked it for


class AdapterStore:
    def __init__(self, target: Target) -> None:
        self._entries: dict[str, _Entry] = {}
        self.offer(target)

    def offer(self, target: Target) -> None:
        """Adds the adapters of a change that is beginning."""
        self._offered = {adapter.digest for adapter in target.resolved.adapters.values()}
        for adapter in target.resolved.adapters.values():
            entry = self._entries.setdefault(adapter.digest, _Entry(adapter))
            entry.last_needed = time.monotonic()
            entry.fits.add(target.lora_layout)

    def wanted_by(self, target: Target) -> dict[str, Adapter]:
        return {digest: each.adapter for digest, each in self._entries.items() if target.lora_layout in each.fits}

    def has_others_than(self, target: Target) -> bool:
        return bool(self._entries.keys() - {adapter.digest for adapter in target.resolved.adapters.values()})

    def drop_unused(self, in_use: Collection[str]) -> None:
        now = time.monotonic()
        for digest, entry in list(self._entries.items()):
            if digest in in_use or digest in self._offered:
                entry.last_needed = now
            elif now - entry.last_needed > KEPT_SECONDS:
                log.info("An adapter is freed, as nothing uses it any more: %s", digest[:12])
                del self._entries[digest]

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
from topology.errors import Refused

KEPT_SECONDS = 10  # after its last use, so that engines have seen their last requests aborted
log = logging.getLogger(__name__)


@dataclass
class _Entry:
    adapter: Adapter
    is_on_trial: bool = True  # no router has offered it yet
    unused_since: float | None = None
    fits: set[object] = field(default_factory=set)  # the models and slots that the plan has checked it for


class AdapterStore:
    def __init__(self, target: Target) -> None:
        self._entries: dict[str, _Entry] = {}
        self._needed: set[str] = set()  # those in force, and those of the change in progress
        self.offer(target)
        self.end_trial()

    def offer(self, target: Target) -> None:
        """Adds the adapters of a change that is beginning. Those in force stay, as it may be rolled back."""
        self._refusal: Refused | None = None
        for adapter in target.resolved.adapters.values():
            entry = self._entries.setdefault(adapter.digest, _Entry(adapter))
            entry.unused_since = None
            entry.fits.add(target.lora_layout)
            self._needed.add(adapter.digest)

    def on_refused(self, digest: str, error: Refused) -> None:
        """A rank cannot take this adapter. That fails the change that offers it, or else the rank's instance."""
        if digest in self._entries and not self._entries[digest].is_on_trial:
            raise error
        self._entries.pop(digest, None)
        self._refusal = error

    def end_trial(self) -> None:
        """Raises if a rank has refused one of the offered adapters."""
        if self._refusal:
            raise self._refusal
        for digest in self._needed:
            self._entries[digest].is_on_trial = False

    def end_change(self, in_force: Target) -> None:
        self._needed = {adapter.digest for adapter in in_force.resolved.adapters.values()}

    def wanted_by(self, target: Target) -> dict[str, Adapter]:
        return {digest: each.adapter for digest, each in self._entries.items() if target.lora_layout in each.fits}

    @property
    def has_unloaded(self) -> bool:
        return bool(self._entries.keys() - self._needed)

    def drop_unused(self, in_use: Collection[str]) -> None:
        now = time.monotonic()
        for digest, entry in list(self._entries.items()):
            if digest in in_use or digest in self._needed:
                entry.unused_since = None
            elif entry.unused_since is None:
                entry.unused_since = now
            elif now - entry.unused_since > KEPT_SECONDS:
                log.info("An adapter is freed, as nothing uses it any more: %s", digest[:12])
                del self._entries[digest]

"""The interface of a cache tier: a place besides the device where the prefix cache keeps blocks.

Blocks are stored as soon as they are computed, so eviction from the device never waits for a copy. A load puts blocks
back in the device's prefix cache, where a sequence then finds them like any others.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from disagg.cache.transfers import Transfer


class Tier(Protocol):
    """`load` and `store` take block hashes for each cache group, and return a transfer for the caller to start."""

    def hashes(self, group: int) -> Collection[bytes]:
        """The blocks that it can load now."""

    def watch(self, group: int, changes: set[bytes]) -> None:
        """From now on, adds every hash that enters or leaves `hashes(group)` to `changes`."""

    def load(self, hashes: Sequence[list[bytes]]) -> Transfer:
        """Loads those that the device lacks, and pins the others meanwhile. The device must have room."""

    def store(self, hashes: Sequence[Iterable[bytes]]) -> Transfer | None:
        """Stores those that it lacks and has room for. Their blocks on the device must have been computed."""

    def touch(self, group: int, hashes: Iterable[bytes]) -> None:
        """Marks a prefix as most recently used."""

    def forget(self, group: int, hashes: Iterable[bytes]) -> None:
        """Drops these blocks. A running transfer of them will not put them in any cache."""

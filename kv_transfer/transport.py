"""What the connector needs from a network: one-sided writes between staging rings, and small notices."""

from typing import Protocol


class TransportError(Exception):
    """A peer cannot be reached."""


class Write(Protocol):
    def done(self) -> bool:
        """Raises TransportError if it failed."""

    def close(self) -> None: ...


class Transport(Protocol):
    name: str  # new in every process, so that a restarted peer is never mistaken for its predecessor

    def card(self) -> bytes:
        """What a peer needs to connect."""

    def connect(self, peer: str, card: bytes) -> None: ...

    def disconnect(self, peer: str) -> None: ...

    def notify(self, peer: str, notice: bytes) -> None: ...

    def write(self, peer: str, offset: int, peer_offset: int, size: int, notice: bytes) -> Write:
        """Copies from this ring to the peer's, which gets the notice once the bytes have landed."""

    def notices(self) -> list[tuple[str, bytes]]:
        """(peer, notice) pairs. Calling this also drives the transfers in progress."""

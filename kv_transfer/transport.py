"""What the connector needs from a network: one-sided writes between staging rings, and small notifications."""

from typing import Protocol


class TransportError(Exception):
    """A remote rank cannot be reached."""


class Write(Protocol):
    def done(self) -> bool:
        """Raises TransportError if the write failed."""

    def close(self) -> None: ...


class Transport(Protocol):
    """In every method, `remote` is the name of another rank's transport."""

    name: str  # new in every process, so that a restarted rank is never mistaken for its predecessor

    def metadata(self) -> bytes:
        """What another rank needs to connect to this one."""

    def connect(self, remote: str, metadata: bytes) -> None: ...

    def disconnect(self, remote: str) -> None: ...

    def notify(self, remote: str, notification: bytes) -> None: ...

    def write(self, remote: str, offset: int, remote_offset: int, size: int, notification: bytes) -> Write:
        """Copies from this ring to the remote one, which gets the notification once the bytes have landed."""

    def notifications(self) -> list[tuple[str, bytes]]:
        """(remote, notification) pairs. Calling this also drives the writes in progress."""

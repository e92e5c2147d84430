"""What connectors tell each other, and what they tell their engine."""

from msgspec import Struct

from kv_transfer.frame import Frame
from kv_transfer.layout import KVLayout


class Message(Struct, frozen=True, tag=True, array_like=True):
    """Travels with its class's name, so that a union of messages can be decoded."""


class RankCard(Message, frozen=True):
    """All that a peer needs to exchange frames with one rank."""

    name: str
    transport: bytes
    layout: KVLayout
    frame_bytes: int
    slot_bytes: int


class Offer(Message, frozen=True):
    """Sender to receiver, as packing starts: lend me a slot for this frame. Without a frame it times the link."""

    serial: int
    frame: Frame | None


class Credit(Message, frozen=True):
    serial: int
    slot: int


class Written(Message, frozen=True):
    serial: int


Notice = Offer | Credit | Written


class TransferDone(Message, frozen=True):
    """This rank has sent, or received and checked, its whole part of a hand-off."""

    handoff: int
    size: int


class TransferFailed(Message, frozen=True):
    handoff: int
    reason: str


class LinkReady(Message, frozen=True):
    peer: str
    bytes_per_second: float | None = None  # None if this rank timed nothing
    error: str | None = None


Event = TransferDone | TransferFailed | LinkReady

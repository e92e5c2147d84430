"""The X-Disagg-Route header, with which a check chooses where its request runs."""

from collections.abc import Iterable
from dataclasses import dataclass

from disagg.router.errors import ApiError
from disagg.router.member import Member

HEADER = "X-Disagg-Route"


@dataclass(frozen=True)
class Pins:
    """Each is an instance's name, perhaps with /N for a data-parallel rank."""

    prefill: str | None = None
    decode: str | None = None
    alone: str | None = None
    handoff: bool = False


def read_pins(header: str | None, members: Iterable[Member]) -> Pins:
    if header is None or header == "handoff":
        return Pins(handoff=header is not None)
    roles = {
        name: member.role
        for member in members
        for name in (member.name, *(f"{member.name}/{rank}" for rank in range(len(member.addresses))))
    }
    names = [name.strip() for name in header.split(",")]
    if len(names) == 1 and names[0] in roles:
        return Pins(alone=names[0])
    if [roles.get(name) for name in names] == ["prefill", "decode"]:
        return Pins(names[0], names[1], handoff=True)
    known = ", ".join(name for name in roles if "/" not in name)
    raise ApiError(400, f"{HEADER} takes `handoff`, one instance, or PREFILL,DECODE. The instances are {known}.")

"""What the server needs from the part that talks to one kind of engine."""

from typing import Any, Protocol

from aiohttp import web

from disagg.router.member import Member


class Backend(Protocol):
    @property
    def ready(self) -> bool:
        """Whether a request could be served now."""

    def routes(self) -> list[web.RouteDef]:
        """The OpenAI API."""

    def update(self, members: list[Member]) -> None: ...

    def status(self) -> dict[str, Any]:
        """`engine`, `dtype`, `instances` and `links`, for /status."""


def describe(member: Member) -> dict[str, Any]:
    """The part of an instance's status that its supervisor knows."""
    return member.plan | {
        "name": member.name,
        "role": member.role,
        "state": member.state,
        "pids": list(member.pids),
        "restarts": member.restarts,
    }

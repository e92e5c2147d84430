"""A chat's answer as typed events. Either engine produces them, and each API writes them in its own format."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from disagg.router.errors import ApiError
from disagg.router.http import ApiRequest

DeltaKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Delta:
    """The next piece of an answer. A call's text is its arguments, as JSON."""

    kind: DeltaKind
    text: str
    name: str = ""  # only in a call's first delta
    call_id: str = ""  # likewise


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(slots=True)
class ChatUpdate:
    """The new output since the last update. Without streaming, one update has the whole answer."""

    model: str
    deltas: list[Delta]
    usage: Usage  # so far
    finish_reason: str | None = None
    stop_string: str | None = None


ChatUpdates = AsyncGenerator[ChatUpdate, None]
# The request's body is that of a chat completion with one choice.
ChatHandler = Callable[[ApiRequest], Awaitable[ChatUpdates]]


def malformed_call(name: str, stop_string: str | None) -> ApiError:
    """The error for a tool call that cannot be completed. If the answer ended normally, the client would run it."""
    if stop_string:
        message = f"The stop string {stop_string!r} cut off the arguments for {name}. Leave it out of the request."
        return ApiError(400, message, code="malformed_call")
    return ApiError(
        500, f"The model wrote malformed arguments for {name}. Send the request again.", code="malformed_call"
    )

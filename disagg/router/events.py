"""Server-sent events."""

from typing import Any

import msgspec
from aiohttp import web

from disagg.router.gate import ID, ID_HEADER

DONE = b"data: [DONE]\n\n"


def event(payload: Any) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"


async def open_stream(request: web.Request) -> web.StreamResponse:
    """Call it only with something to send: until then, a failure can still have a status of its own."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", ID_HEADER: ID.get()}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    return response

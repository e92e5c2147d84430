"""Writes a response to the client: whole JSON, or a stream of server-sent events."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.http import StreamWriter

from disagg.router.errors import Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.memory import Account

WRITE_BYTES = 64 << 10  # the most that is written to a socket at once


class BufferedResponse:
    """Buffers what the client has not read yet, so that a slow client never keeps its choices from finishing."""

    def __init__(self, request: web.Request, headers: dict[str, str], account: Account) -> None:
        self.response = web.StreamResponse(headers=headers)
        self._request = request
        self._protocol = request.protocol
        self._writer = cast(StreamWriter, request.writer)
        self._account = account
        self._buffer = bytearray()
        self._flushing: asyncio.Task[None] | None = None

    @property
    def is_behind(self) -> bool:
        return self._flushing is not None or self._protocol.writing_paused

    def append(self, data: bytes) -> None:
        self._buffer += data
        self._account.set("response", len(self._buffer))

    async def send_json(self) -> web.StreamResponse:
        """Sends everything that was appended as one JSON response."""
        self.response.content_type = "application/json"
        if len(self._buffer) <= WRITE_BYTES:  # aiohttp then sends the headers and the body in one write
            return web.Response(body=self._buffer[:], headers=self.response.headers)
        self.response.content_length = len(self._buffer)
        await self.response.prepare(self._request)
        await self._flush()
        return await self.finish(b"")

    async def start_events(self) -> None:
        self.response.headers.update({"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        await self.response.prepare(self._request)

    async def send_events(self, data: bytes) -> None:
        """Never waits for the client."""
        if not self.is_behind and len(data) <= WRITE_BYTES:
            await self._writer.write(data, drain=False)
            return
        self.append(data)
        if not self._flushing:
            self._flushing = asyncio.create_task(self._flush())

    async def finish(self, data: bytes) -> web.StreamResponse:
        if self._flushing:
            await self._flushing
        await self.response.write_eof(data)
        return self.response

    def close(self) -> None:
        self._buffer.clear()
        if self._flushing:
            self._flushing.cancel()

    async def _flush(self) -> None:
        with suppress(ConnectionError):  # aiohttp then cancels the request's own task
            while self._buffer:
                await yield_if_busy()
                piece = self._buffer[:WRITE_BYTES]
                del self._buffer[:WRITE_BYTES]
                self._account.set("response", len(self._buffer))
                await self.response.write(piece)
        self._flushing = None


def as_events(chunks: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(chunks)


def as_named_events(chunks: list[bytes]) -> bytes:
    """Each chunk begins `{"type":"NAME"`, which gives the event its name."""
    return b"".join(b"event: %b\ndata: %b\n\n" % (chunk.split(b'"', 4)[3], chunk) for chunk in chunks)


def response_pieces(fields: Json, choices: Iterable[bytes]) -> Iterator[bytes]:
    """The JSON of a response with these fields and these encoded choices, without copying the choices."""
    start, _, end = msgspec.json.encode(fields | {"choices": []}).partition(b'"choices":[]')
    yield start + b'"choices":['
    for index, choice in enumerate(choices):
        if index:
            yield b","
        yield choice
    yield b"]" + end

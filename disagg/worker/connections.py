"""A leader's sockets to routers and to other engines. The engine core knows each only by its name."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from disagg.core.engine_core import EngineCore
from disagg.protocol import ENGINE_CALLER, AddRequest, EngineRequest, PeerMessage
from disagg.settings import Address
from disagg.wire import Channel, Listener, Streams, connect, keep_alive
from kv_transfer.messages import Message

log = logging.getLogger(__name__)
MAX_READ_SECONDS = 0.25  # the limit between two steps, so that a flood of requests cannot stall running ones
PARTITION_SECONDS = 20  # for TCP, as a hand-off has no deadline until the engines have exchanged messages


class _Call(NamedTuple):
    task: asyncio.Task[None]
    unsent: list[Message]


class Connections:
    def __init__(self, core: EngineCore, listener: Listener, wake: Callable[[], None]) -> None:
        """`wake` is called after each event that is passed to the core."""
        self._core = core
        self._listener = listener
        self._wake = wake
        self._routers: dict[str, Channel[EngineRequest]] = {}
        self._peers: dict[str, Channel[PeerMessage]] = {}
        self._calls: dict[str, _Call] = {}  # outgoing connections that are still being opened
        self._tasks = asyncio.TaskGroup()

    async def serve(self) -> None:
        async with self._tasks:
            for serial in itertools.count():
                caller, streams = await self._listener.accept()
                serve = self._serve_peer if caller == ENGINE_CALLER else self._serve_router
                self._tasks.create_task(serve(f"from-{serial}", streams))

    async def catch_up(self) -> None:
        """Reads all pending messages, as asyncio reads 256 KiB at once and an abort may be behind megabytes."""
        deadline = time.monotonic() + MAX_READ_SECONDS
        while self._has_unread_bytes() and time.monotonic() < deadline:
            for _ in range(3):  # the socket is read, the reader is woken, and it handles the messages
                await asyncio.sleep(0)

    def flush(self, staging_in_use: int) -> None:
        """Delivers the core's outbox."""
        outbox = self._core.outbox
        while outbox.to_call:
            name, address = outbox.to_call.pop()
            self._calls[name] = _Call(self._tasks.create_task(self._call_peer(name, address)), [])
        for name, messages in self._core.take_messages(staging_in_use, time.monotonic()).items():
            if channel := self._routers.get(name) or self._peers.get(name):
                channel.send(messages)
            elif name in self._calls:
                self._calls[name].unsent.extend(messages)
        while outbox.to_close:
            name = outbox.to_close.pop()
            if name in self._calls:
                self._calls.pop(name).task.cancel()
            elif name in self._peers:
                self._peers[name].close()

    def _has_unread_bytes(self) -> bool:
        return any(router.has_unread_bytes for router in self._routers.values()) or any(
            peer.has_unread_bytes for peer in self._peers.values()
        )

    async def _serve_router(self, name: str, streams: Streams) -> None:
        keep_alive(streams)
        router = self._routers[name] = Channel[EngineRequest](streams, EngineRequest, "a router")
        self._core.on_router_connected(name)
        self._wake()
        with closing(router), suppress(ConnectionError):
            while True:
                messages = await router.receive()
                now = time.monotonic()
                for message in messages:
                    self._core.on_router_message(name, message, now)
                self._wake()
                for message in messages:
                    if isinstance(message, AddRequest):  # log later, so that an idle engine launches its step first
                        asyncio.get_running_loop().call_soon(_log_request, message)
        del self._routers[name]
        self._on_lost(name)

    async def _call_peer(self, name: str, address: Address) -> None:
        try:
            streams = await connect(address, self._listener.secret, ENGINE_CALLER)
        except OSError:
            del self._calls[name]
            self._on_lost(name)
        else:
            await self._serve_peer(name, streams)

    async def _serve_peer(self, name: str, streams: Streams) -> None:
        keep_alive(streams, PARTITION_SECONDS)
        peer = self._peers[name] = Channel[PeerMessage](streams, PeerMessage, "another engine")
        if name in self._calls:
            peer.send(self._calls.pop(name).unsent)
        with closing(peer), suppress(ConnectionError):
            while True:
                for message in await peer.receive():
                    self._core.on_peer_message(name, message, time.monotonic())
                self._wake()
        del self._peers[name]
        self._on_lost(name)

    def _on_lost(self, name: str) -> None:
        self._core.on_connection_lost(name, time.monotonic())
        self._wake()


def _log_request(request: AddRequest) -> None:
    work = "prefill and decode"
    if request.send_to:
        work = "prefill"
    elif request.receive_from:
        work = "decode"
    log.info("request %s: %s, %d tokens", request.request_id, work, len(request.prompt))

"""A leader's sockets to routers and to other engines. The engine core knows each only by its name."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress

from disagg.core.engine_core import EngineCore
from disagg.protocol import ENGINE_CALLER, TOKEN_BYTES, AddRequest, EngineRequest, PeerMessage
from disagg.settings import Address
from disagg.wire import HANDSHAKE_SECONDS, Channel, Listener, Streams, connect, keep_alive
from kv_transfer.messages import Message

log = logging.getLogger(__name__)
MAX_READ_SECONDS = 0.25  # between two steps, so that a flood of requests cannot stop the running ones


class Connections:
    def __init__(self, core: EngineCore, listener: Listener, wake: Callable[[], None]) -> None:
        """`wake` is called when the core has had an event."""
        self._core = core
        self._listener = listener
        self._wake = wake
        self._routers: dict[str, Channel[EngineRequest]] = {}
        self._peers: dict[str, Channel[PeerMessage]] = {}
        self._calling: dict[str, list[Message]] = {}  # with the messages that wait for each call to be answered
        self._tasks = asyncio.TaskGroup()

    async def serve(self) -> None:
        async with self._tasks:
            for serial in itertools.count():
                caller, streams = await self._listener.accept()
                serve = self._serve_peer if caller == ENGINE_CALLER else self._serve_router
                self._tasks.create_task(serve(f"from-{serial}", streams))

    async def catch_up(self) -> None:
        """An abort may be behind megabytes of requests, and each turn of the event loop reads only 256 KiB."""
        deadline = time.monotonic() + MAX_READ_SECONDS
        while any(router.has_unread_bytes for router in self._routers.values()) and time.monotonic() < deadline:
            for _ in range(3):  # the socket is read, the reader is woken, and it handles the messages
                await asyncio.sleep(0)

    def flush(self, staging_in_use: int) -> None:
        """Delivers the core's outbox."""
        outbox = self._core.outbox
        while outbox.to_call:
            name, address = outbox.to_call.pop()
            self._calling[name] = []
            self._tasks.create_task(self._call_peer(name, address))
        for name, messages in self._core.take_messages(staging_in_use, time.monotonic()).items():
            if channel := self._routers.get(name) or self._peers.get(name):
                channel.send(messages)
            elif name in self._calling:
                self._calling[name] += messages
        while outbox.to_close:
            name = outbox.to_close.pop()
            self._calling.pop(name, None)
            if name in self._peers:
                self._peers[name].close()

    async def _serve_router(self, name: str, streams: Streams) -> None:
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
                    if isinstance(message, AddRequest):  # later, so that an idle engine starts its step first
                        asyncio.get_running_loop().call_soon(_log_request, message)
        del self._routers[name]
        self._on_lost(name)

    async def _call_peer(self, name: str, address: Address) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                streams = await connect(address, self._listener.secret, ENGINE_CALLER)
        except OSError:
            self._calling.pop(name, None)
            self._on_lost(name)
            return
        if name in self._calling:
            await self._serve_peer(name, streams)
        else:  # the core has given up on it
            streams[1].close()

    async def _serve_peer(self, name: str, streams: Streams) -> None:
        keep_alive(streams)  # nobody else reports that a peer's host is gone, and a link holds its staging memory
        peer = self._peers[name] = Channel[PeerMessage](streams, PeerMessage, "another engine")
        if waiting := self._calling.pop(name, None):
            peer.send(waiting)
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
    log.info("request %s: %s, %d tokens", request.request_id, work, len(request.token_ids) // TOKEN_BYTES)

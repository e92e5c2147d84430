"""The router's connection to one built-in engine.

An engine is one scheduler with its TP group. An instance has one for each data-parallel rank.
"""

import asyncio
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from disagg.protocol import (
    Abort,
    AddRequest,
    CacheChanged,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    EngineStats,
    FirstToken,
    RequestUpdate,
    StartTransfer,
    TokenOutput,
)
from disagg.router.pool import Endpoint, InstanceInfo
from disagg.wire import Channel
from kv_transfer.messages import Link, LinkReady, TransferFailed

MAX_UNSENT_BYTES = 1 << 20  # beyond this, requests wait unencoded, and so still share their prompt


class AttemptCallbacks(Protocol):
    """How an engine's messages reach the attempt that they are about."""

    def on_update(self, engine: "EngineClient", update: RequestUpdate) -> None: ...

    def on_engine_lost(self, engine: "EngineClient") -> None: ...


class EngineClient(Endpoint):
    """The connection to one engine, and what the router knows of that engine's load and prefix cache."""

    def __init__(
        self,
        instance: InstanceInfo,
        dp_rank: int,
        channel: Channel[EngineOutput],
        unsent_bytes: Callable[[], int],
        info: EngineInfo,
        on_stats: Callable[["EngineClient"], None],
    ) -> None:
        super().__init__(instance, dp_rank)
        self.healthy = True
        self.info = info
        self.stats = EngineStats()
        self.attempts: dict[int, AttemptCallbacks] = {}  # by attempt id
        self.pending_tokens: dict[int, int] = {}  # by attempt id: prompt tokens yet to be computed or given blocks
        self.prompt_attempts: set[int] = set()  # the attempts whose prompt it has yet to compute itself
        self.link_lock = asyncio.Lock()  # one link at a time, so that each one's bandwidth is measured alone
        self._on_stats = on_stats
        self._channel = channel
        self._unsent_bytes = unsent_bytes
        self._backlog: OrderedDict[int, list[EngineRequest]] = OrderedDict()  # by attempt id; AddRequest comes first
        self._backlog_sender: asyncio.Task[None] | None = None
        self._link_replies: dict[str, asyncio.Future[LinkReady]] = {}  # by the peer's key
        self._cached_blocks: set[int] = set()  # short hashes, as the engine reports them
        # The hashes of blocks that it will cache once it has got to the prompts that it has been sent
        self._coming_blocks: set[int] = set()
        self._coming_by_attempt: dict[int, list[int]] = {}

    def submit(self, request: AddRequest, attempt: AttemptCallbacks) -> None:
        """Requests reach the engine in the order of these calls."""
        self.attempts[request.id] = attempt
        if not self._backlog and self._unsent_bytes() < MAX_UNSENT_BYTES:
            self._channel.send([request])
            return
        self._backlog[request.id] = [request]
        if not self._backlog_sender or self._backlog_sender.done():
            self._backlog_sender = asyncio.create_task(self._send_backlog())

    def send(self, message: EngineRequest) -> None:
        if isinstance(message, StartTransfer | FirstToken) and message.id in self._backlog:
            self._backlog[message.id].append(message)
        else:
            self._channel.send([message])

    def abort(self, attempt_id: int) -> None:
        """Ends whatever the engine still has of an attempt. It may be called more than once."""
        self.pending_tokens.pop(attempt_id, None)
        self._coming_blocks.difference_update(self._coming_by_attempt.pop(attempt_id, ()))
        self.prompt_attempts.discard(attempt_id)
        is_known = self.attempts.pop(attempt_id, None) is not None
        was_sent = self._backlog.pop(attempt_id, None) is None
        if is_known and was_sent:
            self._channel.send([Abort(attempt_id)])

    def close(self) -> None:
        """Closes the connection, and tells the attempts that were using it."""
        self.healthy = False
        self._channel.close()
        for attempt in list(self.attempts.values()):
            attempt.on_engine_lost(self)

    async def link_to(self, peer: "EngineClient", sending: bool) -> LinkReady:
        """Asks the engine to set up its end of a KV link."""
        reply: asyncio.Future[LinkReady] = asyncio.get_running_loop().create_future()
        self._link_replies[peer.key] = reply
        self.send(Link(peer.key, peer.info.ranks, sending))
        return await reply

    def estimate_cached_tokens(self, block_hashes: list[int], num_tokens: int) -> int:
        """How many of the tokens its prefix cache holds, or soon will."""
        num_blocks = min(len(block_hashes), (num_tokens - 1) // self.info.block_size)  # the last token is computed
        # A prefix is forgotten from its end, so the first miss can be found by bisection.
        return bisect_left(block_hashes, True, hi=num_blocks, key=self._lacks) * self.info.block_size

    def expect_blocks(self, attempt_id: int, block_hashes: list[int]) -> None:
        """Counts them as cached until the attempt ends, so that a burst with one prefix goes to one engine."""
        if self.info.prefix_caching:
            new = block_hashes[bisect_left(block_hashes, True, key=self._lacks) :]
            self._coming_by_attempt[attempt_id] = new
            self._coming_blocks.update(new)

    def _lacks(self, block_hash: int) -> bool:
        return block_hash not in self._cached_blocks and block_hash not in self._coming_blocks

    async def read_outputs(self) -> None:
        """Runs until the connection closes, and then raises ConnectionError."""
        while True:
            for output in await self._channel.receive():
                if type(output) is not TokenOutput:
                    self._on_output(output)
                elif attempt := self.attempts.get(output.id):
                    attempt.on_update(self, output)

    async def _send_backlog(self) -> None:
        with suppress(OSError):  # `read_outputs` finds out too
            while self._backlog:
                await self._channel.drain()
                while self._backlog and self._unsent_bytes() < MAX_UNSENT_BYTES:
                    self._channel.send(self._backlog.popitem(last=False)[1])
                    await asyncio.sleep(0)

    def _on_output(self, output: EngineOutput) -> None:
        if isinstance(output, EngineStats):
            counters_changed = output.counters != self.stats.counters
            self.stats = output
            if counters_changed:
                self._on_stats(self)
        elif isinstance(output, CacheChanged):
            self._cached_blocks.update(output.added)
            self._cached_blocks.difference_update(output.removed)
        elif isinstance(output, LinkReady):
            reply = self._link_replies.pop(output.peer, None)
            if reply and not reply.done():
                reply.set_result(output)
        elif not isinstance(output, EngineInfo):
            attempt_id = output.handoff if isinstance(output, TransferFailed) else output.id
            attempt = self.attempts.get(attempt_id)
            if attempt:
                attempt.on_update(self, output)

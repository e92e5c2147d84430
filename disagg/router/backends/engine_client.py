"""The router's connection to one built-in engine.

An engine is one scheduler with its TP group. An instance has one for each data-parallel rank.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from disagg import protocol
from disagg.protocol import AddRequest, EngineInfo, EngineOutput, LinkStatus, RequestUpdate, TokenOutput
from disagg.router.backends.engine_view import EngineView
from disagg.router.pool import Endpoint, InstanceInfo
from disagg.wire import Channel

MAX_UNSENT_BYTES = 1 << 20  # beyond this, requests are queued unencoded, so that choices still share one prompt


class AttemptCallbacks(Protocol):
    """An attempt's handlers for the engine's messages about it."""

    def on_update(self, engine: "EngineClient", update: RequestUpdate) -> None: ...

    def on_engine_lost(self, engine: "EngineClient") -> None: ...


class EngineClient(Endpoint):
    def __init__(
        self,
        instance: InstanceInfo,
        dp_rank: int,
        channel: Channel[EngineOutput],
        info: EngineInfo,
        on_counters: Callable[["EngineClient"], None],
        on_link: Callable[["EngineClient", LinkStatus], None],
        on_new_weights: Callable[[], None],
    ) -> None:
        super().__init__(instance, dp_rank)
        self.healthy = True
        self.info = info
        self.peer = protocol.Peer(
            info.key, instance.addresses[dp_rank]
        )  # the address at which other engines connect to it
        self.view = EngineView(info)
        self.attempts: dict[int, AttemptCallbacks] = {}  # by attempt id
        self._on_counters = on_counters
        self._on_link = on_link
        self._on_new_weights = on_new_weights
        self._channel = channel
        self._backlog: OrderedDict[int, AddRequest] = OrderedDict()  # by attempt id
        self._backlog_sender: asyncio.Task[None] | None = None

    @property
    def may_serve(self) -> bool:
        """The engine and the supervisor each announce new weights. Until both have, the version is in doubt."""
        expected = self.instance.fingerprint
        return super().may_serve and (not expected or self.info.weights in (expected, ""))

    def submit(self, request: AddRequest, attempt: AttemptCallbacks) -> None:
        """Requests reach the engine in the order of these calls."""
        self.attempts[request.id] = attempt
        if not self._backlog and self._channel.unsent_bytes < MAX_UNSENT_BYTES:
            self._channel.send([request])
            return
        self._backlog[request.id] = request
        if not self._backlog_sender or self._backlog_sender.done():
            self._backlog_sender = asyncio.create_task(self._send_backlog())

    async def send_pixels(self, pixels: protocol.Pixels) -> None:
        """Waits until the socket has taken them, so that a large image does not hold up other requests."""
        self._channel.send([pixels])
        with suppress(OSError):  # `read_outputs` gets the error too, and handles it
            await self._channel.drain()

    def open_link(self, receiver: "EngineClient") -> None:
        self._channel.send([protocol.OpenLink(receiver.peer)])

    def close_link(self, receiver: str) -> None:
        self._channel.send([protocol.CloseLink(receiver)])

    def abort(self, attempt_id: int) -> None:
        """Aborts the attempt on the engine, if it is still there. It is idempotent."""
        self.view.remove_attempt(attempt_id)
        is_known = self.attempts.pop(attempt_id, None) is not None
        was_sent = self._backlog.pop(attempt_id, None) is None
        if is_known and was_sent:
            self._channel.send([protocol.Abort(attempt_id)])

    def close(self) -> None:
        """Closes the connection, and tells the attempts that were using it."""
        self.healthy = False
        self._channel.close()
        for attempt in list(self.attempts.values()):
            attempt.on_engine_lost(self)

    async def read_outputs(self, first: list[EngineOutput]) -> None:
        """Runs until the connection closes, and then raises ConnectionError."""
        outputs = first
        while True:
            for output in outputs:
                if type(output) is not TokenOutput:
                    self._on_output(output)
                elif attempt := self.attempts.get(output.id):
                    attempt.on_update(self, output)
            outputs = await self._channel.receive()

    async def _send_backlog(self) -> None:
        with suppress(OSError):  # `read_outputs` gets the error too, and handles it
            while self._backlog:
                await self._channel.drain()
                while self._backlog and self._channel.unsent_bytes < MAX_UNSENT_BYTES:
                    self._channel.send([self._backlog.popitem(last=False)[1]])
                    await asyncio.sleep(0)

    def _on_output(self, output: EngineOutput) -> None:
        view = self.view
        match output:
            case protocol.EngineStats():
                counters_changed = output.counters != view.stats.counters
                view.stats = output
                if counters_changed:
                    self._on_counters(self)
            case protocol.StepTiming():
                view.timing = output
            case protocol.CacheChanged() | protocol.LoadTimes():
                view.on_cache_changed(output)
            case protocol.OtherLoad():
                view.other_load = output
            case LinkStatus():
                self._on_link(self, output)
            case EngineInfo():  # it has new weights, which must not finish a hand-off that began with the old
                self.info = view.info = output
                for attempt_id, waiting in list(self.attempts.items()):
                    waiting.on_update(self, protocol.ReservationRevoked(attempt_id))
                self._on_new_weights()
            case _:
                if attempt := self.attempts.get(output.id):
                    attempt.on_update(self, output)

"""The KV links between built-in engines: the router connects and times each, and tests it again when it fails."""

import asyncio
import logging
import secrets
import time
from array import array
from collections.abc import Callable
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from disagg import protocol
from disagg.router.backends.engine_client import EngineClient
from disagg.router.pool import LinkState, retry_delay
from kv_transfer.messages import LinkReady, PathName, TransferFailed, Unlink

log = logging.getLogger(__name__)
LINK_TIMEOUT_SECONDS = 60.0  # an engine may compile its codec, and then takes 20 s to give up on a silent peer
GRACE_SECONDS = 5.0  # a peer's death breaks a link too, and requests should wait for its restart


class EngineLink:
    """A link from a prefill engine to a decode engine.

    A failed hand-off makes it suspect, and a hand-off of the router's own then tests it. If that fails too, or the
    engines cannot connect, it is down until it has been connected afresh and has passed the test.
    """

    def __init__(self, prefill: EngineClient, decode: EngineClient, on_change: Callable[[], None]) -> None:
        self.prefill = prefill
        self.decode = decode
        self.state = LinkState.DOWN
        self.error: str | None = None
        self.bytes_per_second: float | None = None
        self.path: PathName | None = None
        self.has_connected = False
        self._on_change = on_change
        self._num_failures = 0  # since it last carried a client's request
        self._down_since: float | None = None
        self._suspected = asyncio.Event()
        self._task = asyncio.create_task(self._maintain())

    @property
    def given_up(self) -> bool:
        """Whether it has been down for so long that requests should not wait for it."""
        return self._down_since is not None and time.monotonic() - self._down_since >= GRACE_SECONDS

    def on_transfer(self, error: str | None) -> None:
        """Takes the outcome of a client's hand-off."""
        if self.state is LinkState.DOWN:
            return
        if error:
            self._set_state(LinkState.SUSPECT, error)
            self._suspected.set()
        else:
            self._num_failures = 0
            self._set_state(LinkState.UP)

    def close(self) -> None:
        self._task.cancel()
        self._unlink()

    def status(self) -> dict[str, Any]:
        return {
            "source": self.prefill.name,
            "target": self.decode.name,
            "bytes_per_second": self.bytes_per_second,
            "path": self.path,
            "error": self.error,
        }

    async def _maintain(self) -> None:
        while True:
            error = await self._connect()
            if not error and self.has_connected:
                error = await _probe(self.prefill, self.decode)
            while not error:
                self.has_connected = True
                self._down_since = None
                self._suspected.clear()
                self._set_state(LinkState.UP)
                await self._suspected.wait()
                # A link that passes the test but fails real requests is left alone for longer each time.
                await self._back_off()
                error = await _probe(self.prefill, self.decode)

            log.warning("cannot send KV from %s to %s: %s", self.prefill.name, self.decode.name, error)
            if self._down_since is None:
                self._down_since = time.monotonic()
                asyncio.get_running_loop().call_later(GRACE_SECONDS + 0.01, self._on_change)  # timers can be early
            self._set_state(LinkState.DOWN, error)
            self._unlink()  # also fails the hand-offs that are waiting on it, so that they move
            await self._back_off()

    async def _back_off(self) -> None:
        self._num_failures += 1
        await asyncio.sleep(retry_delay(self._num_failures))

    async def _connect(self) -> str | None:
        """Returns the error, if there is one."""
        async with self.prefill.link_lock, self.decode.link_lock:
            # The receiver goes first, because the sender times the link with a test transfer at once.
            result = await _ask_to_link(self.decode, self.prefill, sending=False)
            if not result.error:
                result = await _ask_to_link(self.prefill, self.decode, sending=True)
        if not result.error:
            self.bytes_per_second = result.bytes_per_second
            self.path = result.path
        return result.error

    def _unlink(self) -> None:
        self.prefill.send(Unlink(self.decode.key))
        self.decode.send(Unlink(self.prefill.key))

    def _set_state(self, state: LinkState, error: str | None = None) -> None:
        changed = state is not self.state or state is LinkState.DOWN
        self.state = state
        self.error = error
        if changed:
            self._on_change()


async def _ask_to_link(engine: EngineClient, peer: EngineClient, sending: bool) -> LinkReady:
    try:
        async with asyncio.timeout(LINK_TIMEOUT_SECONDS):
            return await engine.link_to(peer, sending)
    except TimeoutError:
        return LinkReady(peer.key, error=f"{engine.name} did not answer within {LINK_TIMEOUT_SECONDS:g} s")


async def _probe(prefill: EngineClient, decode: EngineClient) -> str | None:
    """Returns the error, if there is one. The engines' own deadlines bound the wait for frames."""
    while True:
        with closing(ProbeHandoff(prefill, decode)) as handoff:
            outcome = await handoff.outcomes.get()
        if not isinstance(outcome, protocol.ReservationRevoked):  # that says nothing about the link
            return outcome.reason if isinstance(outcome, TransferFailed) else None


class ProbeHandoff:
    """Hands off a prompt of two tokens, so that no client's request has to find out whether a link works."""

    def __init__(self, prefill: EngineClient, decode: EngineClient) -> None:
        self.outcomes: asyncio.Queue[protocol.RequestUpdate] = asyncio.Queue()
        self._prefill = prefill
        self._decode = decode
        self._id = secrets.randbits(63)
        prompt = array("i", [0, 0])
        params = protocol.SamplingParams(max_tokens=2)
        # The salt keeps it out of the caches, and the default position puts it first in each queue.
        self._request = protocol.AddRequest(
            self._id, "link-probe", prompt.tobytes(), len(prompt), params, str(self._id)
        )
        prefill.submit(replace(self._request, send_to=decode.key), self)

    def on_update(self, engine: EngineClient, update: protocol.RequestUpdate) -> None:
        match update:
            case protocol.Scheduled() if engine is self._prefill:
                self._decode.submit(replace(self._request, receive_from=engine.key), self)
            case protocol.BlocksReserved():
                self._prefill.send(protocol.StartTransfer(self._id, update.cached_tokens))
            case protocol.TokenOutput() if engine is self._prefill:
                self._decode.send(protocol.FirstToken(self._id, update.token))
            case protocol.KVReceived() | protocol.ReservationRevoked() | TransferFailed():
                self.outcomes.put_nowait(update)

    def on_engine_lost(self, engine: EngineClient) -> None:
        self.outcomes.put_nowait(TransferFailed(self._id, f"{engine.name} is gone"))

    def close(self) -> None:
        self._prefill.abort(self._id)
        self._decode.abort(self._id)

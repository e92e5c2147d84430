"""A prefill engine's link to a decode engine, connected and timed before it carries a request."""

import asyncio
import logging
from collections.abc import Callable

from disagg import protocol
from disagg.router.native.engine_client import EngineClient
from kv_transfer.messages import LinkReady

log = logging.getLogger(__name__)
RETRY_SECONDS = 2


class Link:
    def __init__(self, source: EngineClient, target: EngineClient, changed: Callable[[], None]) -> None:
        self.source, self.target, self._changed = source, target, changed
        self.answer: LinkReady | None = None
        self._task = asyncio.create_task(self._connect())

    @property
    def ready(self) -> bool:
        return self.answer is not None and self.answer.error is None

    def close(self) -> None:
        self._task.cancel()
        self.source.send(protocol.Unlink(self.target.key))
        self.target.send(protocol.Unlink(self.source.key))

    def status(self) -> dict[str, object]:
        rate, error = (self.answer.bytes_per_second, self.answer.error) if self.answer else (None, None)
        return {"source": self.source.name, "target": self.target.name, "bytes_per_second": rate, "error": error}

    async def _connect(self) -> None:
        while True:
            async with self.source.linking, self.target.linking:
                answer = await _ask(self.target, self.source, sending=False)
                self.answer = answer if answer.error else await _ask(self.source, self.target, sending=True)
            self._changed()
            if self.ready:
                return
            log.warning("cannot link %s to %s: %s", self.source.name, self.target.name, self.answer.error)
            await asyncio.sleep(RETRY_SECONDS)


async def _ask(engine: EngineClient, peer: EngineClient, sending: bool) -> LinkReady:
    engine.link_answers[peer.key] = asyncio.get_running_loop().create_future()
    engine.send(protocol.Link(peer.key, peer.hello.cards, sending))
    return await engine.link_answers[peer.key]

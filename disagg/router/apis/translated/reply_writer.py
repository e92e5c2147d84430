"""Reply handling that /v1/responses and /v1/messages share: it groups an answer's events into content blocks."""

from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import dataclass, field

import msgspec

from disagg.router.apis.events import ChatUpdate, ChatUpdates, Delta, DeltaKind, Usage, malformed_call
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, Payloads

ARGUMENTS = msgspec.json.Decoder(dict[str, msgspec.Raw])


@dataclass
class Block:
    """Reasoning, text or a call. A call's text is its arguments."""

    index: int
    kind: DeltaKind
    name: str = ""
    call_id: str = ""
    utf8: bytearray = field(default_factory=bytearray)
    is_cut: bool = False  # by max_tokens

    @property
    def text(self) -> str:
        return self.utf8.decode()

    def arguments(self) -> Json | None:
        """A tool call's arguments, with the values still encoded. None if they are malformed or incomplete."""
        try:
            return ARGUMENTS.decode(self.utf8 or b"{}")
        except (ValueError, RecursionError):
            return None


class ReplyWriter(ABC):
    """A subclass writes the blocks as its API's events, and as its whole response."""

    def __init__(self, request: ApiRequest) -> None:
        self.response_id = request.response_id
        self.model = ""
        self.blocks: list[Block] = []
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self.summary = request.summary
        self._stream = request.stream
        self._has_started = False
        request.error_events = lambda error: [self.encode(event) for event in self.on_error(error)]

    @abstractmethod
    def response(self) -> Json: ...

    @abstractmethod
    def on_start(self) -> list[Json]: ...

    @abstractmethod
    def on_block_start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_finish(self) -> list[Json]: ...

    @abstractmethod
    def on_error(self, error: ApiError) -> list[Json]: ...

    def encode(self, event: Json) -> bytes:
        return msgspec.json.encode(event)

    def is_runnable(self, call: Block) -> bool:
        return call.arguments() is not None

    def write(self, updates: ChatUpdates) -> Payloads:
        return self._write_stream(updates) if self._stream else self._write_whole(updates)

    async def _write_whole(self, updates: ChatUpdates) -> Payloads:
        async with aclosing(updates):
            async for update in updates:
                self._read(update)
        self._end_last_block()
        yield [msgspec.json.encode(self.response())]

    async def _write_stream(self, updates: ChatUpdates) -> Payloads:
        async with aclosing(updates):
            async for update in updates:
                events = [self.encode(event) for event in self._read(update)]
                self._has_started = True
                if events:
                    yield events
        yield [self.encode(event) for event in self._end_last_block() + self.on_finish()]

    def _read(self, update: ChatUpdate) -> list[Json]:
        self.model, self.usage = update.model, update.usage
        if update.finish_reason:
            self.finish_reason, self.stop_string = update.finish_reason, update.stop_string
        events = [] if self._has_started else self.on_start()
        for delta in update.deltas:
            if delta.name or not self.blocks or self.blocks[-1].kind != delta.kind:
                events += self._start_block(delta)
            if delta.text:
                self.blocks[-1].utf8 += delta.text.encode()
                events += self.on_text(self.blocks[-1], delta.text)
        return events

    def _start_block(self, delta: Delta) -> list[Json]:
        events = self._end_block(self.blocks[-1]) if self.blocks else []
        self.blocks.append(Block(len(self.blocks), delta.kind, delta.name, delta.call_id))
        return events + self.on_block_start(self.blocks[-1])

    def _end_last_block(self) -> list[Json]:
        if not self.blocks:
            return []
        self.blocks[-1].is_cut = self.finish_reason == "length"
        return self._end_block(self.blocks[-1])

    def _end_block(self, block: Block) -> list[Json]:
        """Checks a call before its block ends, as agents then run the tool, and vLLM lets malformed calls through."""
        if block.kind == "call" and not block.is_cut and not self.is_runnable(block):
            raise malformed_call(block.name, self.stop_string)
        return self.on_block_end(block)

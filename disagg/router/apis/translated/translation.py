"""What /v1/responses and /v1/messages share. A request becomes a chat completion, on either engine."""

import re
from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import msgspec

from disagg.router.admission import Ticket
from disagg.router.apis.chat_reply import CHAT_REPLY, ChatCall, ChatDelta, ChatUsage
from disagg.router.apis.request_body import RequestBody
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, GenerationHandler, Payloads, whole_payload

CHAT_PATH = "/v1/chat/completions"
IMAGE_TYPES = ("image", "input_image")
BlockKind = Literal["reasoning", "text", "call"]


class ChatOptions(RequestBody):
    """These go to the chat completion as they are, and are checked there."""

    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    logit_bias: Any = None
    priority: Any = None
    cache_salt: Any = None
    chat_template_kwargs: Json | None = None


class TranslatedRequest(ChatOptions):
    own_names: ClassVar[dict[str, str]]  # what this API calls a chat completion's fields
    stream: bool = False

    @abstractmethod
    def chat_fields(self) -> Json:
        """The chat completion's other fields. None leaves one out."""

    def to_chat(self) -> Json:
        chat = {name: getattr(self, name) for name in ChatOptions.model_fields} | self.chat_fields()
        if self.stream:
            chat |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        return without_nulls(chat)

    def rename_field(self, error: ApiError) -> ApiError:
        """The chat completion's error, about the field that the client sent."""
        if error.param not in self.own_names:
            return error
        name = self.own_names[error.param]
        return ApiError(error.status, re.sub(rf"^{error.param}\b", name, str(error)), name, error.code)


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def text_as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in IMAGE_TYPES:
            raise ValueError(f"an image can be sent only to {CHAT_PATH}, with --engine vllm")
    return content


def join_system_messages(messages: list[Json]) -> list[Json]:
    """Most chat templates take only one, at the start."""
    count = 0
    while count < len(messages) and messages[count]["role"] in ("system", "developer"):
        count += 1
    text = "\n\n".join(message["content"] for message in messages[:count] if message["content"])
    system = [{"role": "system", "content": text}] if text else []
    return system + messages[count:]


@dataclass
class Block:
    """Both APIs give an answer as a list of these. A call's text is its arguments."""

    index: int
    kind: BlockKind
    name: str = ""
    call_id: str = ""
    utf8: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.utf8.decode()


class ReplyTranslator(ABC):
    """Cuts a chat's reply into blocks. A subclass writes them in its API's events, and as its whole response."""

    def __init__(self, request: ApiRequest) -> None:
        self.request_id = request.request_id
        self.model = ""
        self.blocks: list[Block] = []
        self.usage = ChatUsage()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._ticket: Ticket = request.ticket
        self._has_started = False

    @abstractmethod
    def response(self) -> Json: ...

    @abstractmethod
    def on_start(self) -> list[Json]: ...

    @abstractmethod
    def on_block_start(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def on_block_end(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_finish(self) -> list[Json]: ...

    @abstractmethod
    def on_error(self, error: ApiError) -> list[Json]: ...

    def encode(self, event: Json) -> bytes:
        return msgspec.json.encode(event)

    async def run(self, chat: GenerationHandler, request: ApiRequest, body: TranslatedRequest) -> Payloads:
        await request.ticket.take_turn()
        request.path = CHAT_PATH
        request.body = body.to_chat()
        await request.ticket.take_turn()
        try:
            payloads = await chat(request)
        except ApiError as error:
            raise body.rename_field(error) from None
        return self._stream(payloads) if request.stream else self._whole(payloads)

    async def _whole(self, payloads: Payloads) -> Payloads:
        self._read(await whole_payload(payloads, self._ticket))
        yield [msgspec.json.encode(self.response())]

    async def _stream(self, payloads: Payloads) -> Payloads:
        try:
            with self._ticket.interruptible():
                async with aclosing(payloads):
                    async for chunks in payloads:
                        events = [self.encode(event) for chunk in chunks for event in self._read(chunk)]
                        if events:
                            yield events
            last_events = self._end_block() + self.on_finish()
        except ApiError as error:
            if self._has_started:
                yield [self.encode(event) for event in self.on_error(error)]
            raise
        yield [self.encode(event) for event in last_events]

    def _read(self, payload: bytes) -> list[Json]:
        reply = CHAT_REPLY.decode(payload)
        self.usage = reply.usage or self.usage
        events = []
        if not self._has_started:
            self._has_started = True
            self.model = reply.model
            events += self.on_start()
        for choice in reply.choices:
            delta = choice.delta or choice.message or ChatDelta()
            calls = delta.tool_calls or []
            if calls and not calls[0].function.name:  # the open call goes on, so this comes before any text
                events += self._add_call(calls.pop(0))
            if delta.reasoning:
                events += self._add_text("reasoning", delta.reasoning)
            if delta.content:
                events += self._add_text("text", delta.content)
            for call in calls:
                events += self._add_call(call)
            self.finish_reason = choice.finish_reason
            self.stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        return events

    def _add_call(self, call: ChatCall) -> list[Json]:
        events = self._start_block("call", call.function.name, call.id or "") if call.function.name else []
        if call.function.arguments:
            events += self._add_text("call", call.function.arguments)
        return events

    def _add_text(self, kind: BlockKind, text: str) -> list[Json]:
        events = [] if self.blocks and self.blocks[-1].kind == kind else self._start_block(kind)
        utf8 = text.encode()
        self._ticket.keep(len(utf8))
        self.blocks[-1].utf8 += utf8
        return [*events, self.on_text(self.blocks[-1], text)]

    def _start_block(self, kind: BlockKind, name: str = "", call_id: str = "") -> list[Json]:
        events = self._end_block()
        self.blocks.append(Block(len(self.blocks), kind, name, call_id))
        return events + self.on_block_start(self.blocks[-1])

    def _end_block(self) -> list[Json]:
        return self.on_block_end(self.blocks[-1]) if self.blocks else []

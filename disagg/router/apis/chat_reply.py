"""Parses vLLM's chat completions and chunks, to turn them into events and to log their usage."""

from contextlib import aclosing

import msgspec

from disagg.router.apis.events import ChatUpdate, ChatUpdates, Delta, Usage
from disagg.router.http import ApiRequest, Payloads, whole_payload


class ChatFunction(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class ChatCall(msgspec.Struct):
    id: str | None = None
    function: ChatFunction = msgspec.field(default_factory=ChatFunction)


class ChatDelta(msgspec.Struct):
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ChatCall] | None = None


class ChatChoice(msgspec.Struct):
    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class ChatUsage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or TokenDetails()).cached_tokens or 0

    @property
    def reasoning_tokens(self) -> int:
        return (self.completion_tokens_details or TokenDetails()).reasoning_tokens or 0


class ChatReply(msgspec.Struct):
    choices: list[ChatChoice]
    model: str = ""
    usage: ChatUsage | None = None


CHAT_REPLY = msgspec.json.Decoder(ChatReply)


async def read_updates(request: ApiRequest, payloads: Payloads) -> ChatUpdates:
    if not request.stream:
        yield _read_update(await whole_payload(payloads), Usage())
        return
    usage = Usage()
    async with aclosing(payloads):
        async for chunks in payloads:
            for chunk in chunks:
                update = _read_update(chunk, usage)
                usage = update.usage
                yield update


def _read_update(payload: bytes, usage: Usage) -> ChatUpdate:
    reply = CHAT_REPLY.decode(payload)
    if given := reply.usage:
        usage = Usage(given.prompt_tokens, given.cached_tokens, given.completion_tokens, given.reasoning_tokens)
    choice = reply.choices[0] if reply.choices else ChatChoice()
    message = choice.delta or choice.message or ChatDelta()
    deltas = [Delta("reasoning", message.reasoning or ""), Delta("text", message.content or "")]
    for call in message.tool_calls or ():
        delta = Delta("call", call.function.arguments or "", call.function.name or "", call.id or "")
        is_open_call = not delta.name and len(deltas) == 2  # it continues the last call, so it precedes any text
        deltas.insert(0 if is_open_call else len(deltas), delta)
    stop_string = choice.stop_reason if isinstance(choice.stop_reason, str) else None
    deltas = [delta for delta in deltas if delta.text or delta.name]
    return ChatUpdate(reply.model, deltas, usage, choice.finish_reason, stop_string)

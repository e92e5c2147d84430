"""POST /v1/responses: OpenAI's Responses API, without stored state, as a chat completion."""

import time
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from disagg.router.apis.request_body import UNUSED_FIELDS, Options, limit_parts
from disagg.router.apis.translated.response_tools import (
    ResponseTools,
    chat_name,
    chat_tool_choice,
    chat_tools,
    namespaced_functions,
)
from disagg.router.apis.translated.translation import (
    Block,
    ReplyTranslator,
    TranslatedRequest,
    join_system_messages,
    text_as_parts,
    without_nulls,
)
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, GenerationHandler, Payloads

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")
# The response repeats these fields of the request, which have these defaults.
REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ItemPart(Options):
    type: Literal["input_text", "output_text", "text", "reasoning_text"]
    text: str


ItemParts = Annotated[list[ItemPart], Field(fail_fast=True), BeforeValidator(text_as_parts)]


class MessageItem(Options):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: ItemParts


class ReasoningItem(Options):
    type: Literal["reasoning"]
    content: ItemParts = Field([])


class CallItem(Options):
    type: Literal["function_call"]
    call_id: str
    namespace: str = ""
    name: str
    arguments: str


class CallOutputItem(Options):
    type: Literal["function_call_output"]
    call_id: str
    output: ItemParts


def _with_types(items: Any) -> Any:
    """A message need not name its type, and the whole input may be one text."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")]
Items = Annotated[list[Item], Field(fail_fast=True), BeforeValidator(_with_types), limit_parts("content")]


class TextOptions(Options):
    format: Json = Field(default={"type": "text"})


class ReasoningOptions(Options):
    effort: str | None = None


class ResponsesRequest(TranslatedRequest):
    not_supported: ClassVar[str] = "/v1/responses does not support {}."
    no_op_values: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "stream_options": [{}, {"include_obfuscation": False}],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes in the clear
    }
    unused_fields: ClassVar[set[str]] = UNUSED_FIELDS | {"client_metadata"}
    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Items
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: ResponseTools = Field([])
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()

    def chat_fields(self) -> Json:
        return {
            "messages": join_system_messages([{"role": "system", "content": self.instructions}, *self._messages()]),
            "max_completion_tokens": self.max_output_tokens,
            "tools": chat_tools(self.tools) or None,
            "tool_choice": chat_tool_choice(self.tool_choice, self.tools),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[Json]:
        """The items of one turn of the model's become one message."""
        messages: list[Json] = []

        def assistant(unless_it_has: tuple[str, ...] = ()) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or any(last.get(name) for name in unless_it_has):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            match item:
                case ReasoningItem():
                    if item.content:
                        assistant(("reasoning", "content", "tool_calls"))["reasoning"] = _text(item.content)
                case MessageItem(role="assistant"):
                    assistant(("content",))["content"] = _text(item.content)
                case MessageItem():
                    messages.append({"role": item.role, "content": _text(item.content)})
                case CallItem():
                    function = {"name": chat_name(item.namespace, item.name), "arguments": item.arguments}
                    call = {"id": item.call_id, "type": "function", "function": function}
                    assistant().setdefault("tool_calls", []).append(call)
                case CallOutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        return messages

    def _response_format(self) -> Json | None:
        fields = dict(self.text.format)
        kind = fields.pop("type", None)
        if kind == "json_schema":
            return {"type": kind, "json_schema": fields}
        return None if kind == "text" else {"type": kind}


def _text(parts: list[ItemPart]) -> str:
    return "\n".join(part.text for part in parts)


async def create_response(chat: GenerationHandler, request: ApiRequest) -> Payloads:
    for name in STATEFUL_FIELDS:
        if request.body.get(name):
            message = f"{name} is not supported, as this server stores nothing. Send the whole conversation in input."
            raise ApiError(400, message, name)
    body = ResponsesRequest.parse(request.body)
    return await ResponsesTranslator(request, body.tools).run(chat, request, body)


class ResponsesTranslator(ReplyTranslator):
    def __init__(self, request: ApiRequest, tools: ResponseTools) -> None:
        super().__init__(request)
        self._namespaced_functions = namespaced_functions(tools)
        given = REPEATED_FIELDS | without_nulls(request.body)
        self._repeated = {name: msgspec.Raw(msgspec.json.encode(given[name])) for name in REPEATED_FIELDS}
        request.ticket.hold(sum(map(len, self._repeated.values())))
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def encode(self, event: Json) -> bytes:
        return super().encode(event | {"sequence_number": next(self._sequence_numbers)})

    def response(self) -> Json:
        usage = self.usage
        is_cut = self.finish_reason == "length"
        return self._empty_response() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def on_start(self) -> list[Json]:
        return [{"type": f"response.{name}", "response": self._empty_response()} for name in ("created", "in_progress")]

    def on_block_start(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "call":
            return [added | {"item": item}]
        part_added = self._event("response.content_part.added", block, part=item["content"][0])
        return [added | {"item": item | {"content": []}}, part_added]

    def on_text(self, block: Block, text: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{TEXT_EVENTS[block.kind]}.delta", block, delta=text, **logprobs)

    def on_block_end(self, block: Block) -> list[Json]:
        item = self._item(block)
        text_done = f"{TEXT_EVENTS[block.kind]}.done"
        item_done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [self._event(text_done, block, name=item["name"], arguments=block.text), item_done]
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        part_done = self._event("response.content_part.done", block, part=item["content"][0])
        return [self._event(text_done, block, text=block.text, **logprobs), part_done, item_done]

    def on_finish(self) -> list[Json]:
        response = self.response()
        return [{"type": f"response.{response['status']}", "response": response}]

    def on_error(self, error: ApiError) -> list[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [{"type": "response.failed", "response": self._empty_response() | failure}]

    def _empty_response(self) -> Json:
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "system_fingerprint": self._ticket.fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._repeated,
        }

    def _item(self, block: Block) -> Json:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                **self._namespaced_functions.get(block.name, {"name": block.name}),
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": block.text}],
            }
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self.request_id}_{block.index}"

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        position: Json = {} if block.kind == "call" else {"content_index": 0}
        return {"type": kind, "item_id": self._item_id(block), "output_index": block.index, **position, **fields}

"""POST /v1/responses and /v1/responses/input_tokens: OpenAI's Responses API, without stored state."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field, PrivateAttr

from disagg.router.apis.events import ChatHandler
from disagg.router.apis.request_body import UNUSED_FIELDS, Options, limit_parts
from disagg.router.apis.structured.syntax import write_json
from disagg.router.apis.translated.response_tools import (
    INPUT,
    TOOL_SEARCH,
    CallForm,
    ResponseTools,
    ResponseToolSet,
    chat_name,
    chat_tool_choice,
)
from disagg.router.apis.translated.response_writer import ResponseWriter
from disagg.router.apis.translated.translation import (
    TranslatedRequest,
    chat_content,
    count_prompt_tokens,
    image_part,
    join_system_messages,
    request_chat,
    text_as_parts,
)
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, JsonHandler, Payloads

STATEFUL_FIELDS = ("previous_response_id", "conversation", "prompt", "background")


class ItemPart(Options):
    type: Literal["input_text", "output_text", "text", "reasoning_text"]
    text: str


def _refuse_file_id(_: object) -> None:
    raise ValueError("this server stores no files, so send the image as `image_url`")


class ImagePart(Options):
    type: Literal["input_image"]
    file_id: Annotated[None, BeforeValidator(_refuse_file_id)] = None
    image_url: str


ItemParts = Annotated[list[ItemPart], Field(fail_fast=True), BeforeValidator(text_as_parts)]
InputPart = Annotated[ItemPart | ImagePart, Field(discriminator="type")]
InputParts = Annotated[list[InputPart], Field(fail_fast=True), BeforeValidator(text_as_parts)]


class MessageItem(Options):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts


class ReasoningItem(Options):
    type: Literal["reasoning"]
    content: ItemParts = Field([])


class CallItem(Options):
    type: Literal["function_call"]
    call_id: str
    namespace: str = ""
    name: str
    arguments: str

    def function(self) -> Json:
        return {"name": chat_name(self.namespace, self.name), "arguments": self.arguments}


class CustomCallItem(Options):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str = ""
    name: str
    input: str

    def function(self) -> Json:
        return {"name": chat_name(self.namespace, self.name), "arguments": write_json({INPUT: self.input})}


class SearchCallItem(Options):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Json = Field({})

    def function(self) -> Json:
        return {"name": TOOL_SEARCH, "arguments": write_json(self.arguments)}


class CallOutputItem(Options):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: InputParts


class SearchOutputItem(Options):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: ResponseTools


class AdditionalToolsItem(Options):
    type: Literal["additional_tools"]
    tools: ResponseTools


def _with_types(items: Any) -> Any:
    """A message need not name its type, and the whole input may be one text."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


Item = Annotated[
    (MessageItem | ReasoningItem | AdditionalToolsItem)
    | (CallItem | CustomCallItem | SearchCallItem)
    | (CallOutputItem | SearchOutputItem),
    Field(discriminator="type"),
]
Items = Annotated[
    list[Item], Field(fail_fast=True), BeforeValidator(_with_types), limit_parts("content"), limit_parts("tools")
]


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
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning is returned as plain text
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
    _tool_set: ResponseToolSet = PrivateAttr(default_factory=ResponseToolSet)

    @property
    def call_forms(self) -> dict[str, CallForm]:
        """Empty until `chat_fields` has run."""
        return self._tool_set.call_forms

    def chat_fields(self) -> Json:
        self._tool_set.declare(self.tools)
        messages = [{"role": "system", "content": self.instructions}, *self._messages()]
        tools = self._tool_set.functions.to_chat()
        return {
            "messages": join_system_messages(messages),
            "max_completion_tokens": self.max_output_tokens,
            "tools": tools or None,
            "tool_choice": chat_tool_choice(self.tool_choice, bool(tools)),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
        }

    def _messages(self) -> list[Json]:
        """Consecutive items from the model (reasoning, text and calls) become one assistant message."""
        messages: list[Json] = []

        def assistant(unless_it_has: tuple[str, ...] = ()) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or any(last.get(name) for name in unless_it_has):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        has_begun = False  # whether there has been any message besides instructions
        for index, item in enumerate(self.input):
            has_begun = has_begun or (bool(messages) and messages[-1]["role"] not in ("system", "developer"))
            match item:
                case ReasoningItem():
                    if item.content:
                        assistant(("reasoning", "content", "tool_calls"))["reasoning"] = _text(item.content)
                case MessageItem(role="assistant"):
                    assistant(("content",))["content"] = _content(item.content, f"input.{index}.content")
                case MessageItem():
                    messages.append({"role": item.role, "content": _content(item.content, f"input.{index}.content")})
                case AdditionalToolsItem() if not has_begun:
                    self._tool_set.declare(item.tools)
                case AdditionalToolsItem():
                    messages.append({"role": "developer", "content": self._tool_set.add(item.tools)})
                case SearchOutputItem():
                    text = self._tool_set.add(item.tools) or "No tool was found."
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
                case CallItem() | CustomCallItem() | SearchCallItem():
                    call = {"id": item.call_id, "type": "function", "function": item.function()}
                    assistant().setdefault("tool_calls", []).append(call)
                case CallOutputItem():
                    content = _content(item.output, f"input.{index}.output")
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        return messages

    def _response_format(self) -> Json | None:
        fields = dict(self.text.format)
        kind = fields.pop("type", None)
        if kind == "json_schema":
            return {"type": kind, "json_schema": fields}
        return None if kind == "text" else {"type": kind}


def _text(parts: list[ItemPart]) -> str:
    return "\n".join(part.text for part in parts)


def _content(parts: list[ItemPart | ImagePart], origin: str) -> str | list[Json]:
    return chat_content(
        image_part(part.image_url, f"{origin}.{index}") if isinstance(part, ImagePart) else part.text
        for index, part in enumerate(parts)
    )


def _parse(body: Json) -> ResponsesRequest:
    for name in STATEFUL_FIELDS:
        if body.get(name):
            message = f"{name} is not supported, as this server stores nothing. Send the whole conversation in input."
            raise ApiError(400, message, name)
    return ResponsesRequest.parse(body)


async def create_response(chat: ChatHandler, request: ApiRequest) -> Payloads:
    body = _parse(request.body)
    writer = ResponseWriter(request, body.call_forms)
    return writer.write(await request_chat(chat, request, body))


async def count_input_tokens(tokenize: JsonHandler, request: ApiRequest) -> bytes:
    count = await count_prompt_tokens(tokenize, request, _parse(request.body))
    return msgspec.json.encode({"object": "response.input_tokens", "input_tokens": count})

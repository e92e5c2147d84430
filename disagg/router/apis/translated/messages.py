"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API, as a chat completion."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from disagg.router import limits
from disagg.router.apis.events import ChatHandler
from disagg.router.apis.request_body import UNUSED_FIELDS, Options, limit_parts
from disagg.router.apis.text.chat_template import thinking_switches
from disagg.router.apis.translated.message_writer import MessageWriter
from disagg.router.apis.translated.tool_set import ToolSet
from disagg.router.apis.translated.translation import (
    TranslatedRequest,
    chat_content,
    count_prompt_tokens,
    image_part,
    join_system_messages,
    request_chat,
    text_as_parts,
    without_nulls,
)
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, JsonHandler, Payloads

# Some clients begin the system prompt with such a line. It differs each time, so nothing after it would be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class TextBlock(Options):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(text_as_parts)]


class Base64Source(Options):
    type: Literal["base64"]
    media_type: str = Field("image/png", pattern=r"^[\w.+/-]{1,64}$")  # the file's own header decides its format
    data: str


class UrlSource(Options):
    type: Literal["url"]
    url: str


class ImageBlock(Options):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def to_chat(self, origin: str) -> Json:
        source = self.source
        url = source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}"
        return image_part(url, origin)


class ThinkingBlock(Options):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Options):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    def to_chat(self) -> Json:
        arguments = msgspec.json.format(msgspec.json.encode(self.input), indent=0)  # spaced as models write it
        function = {"name": self.name, "arguments": arguments.decode()}
        return {"id": self.id, "type": "function", "function": function}


class CustomTool(Options):
    # The other types run on Anthropic's servers, or have schemas that only its models know.
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool = False

    def to_chat(self) -> Json:
        function = dict(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)
        return without_nulls(function)


class ToolReference(Options):
    """A tool that the client's tool search has found."""

    type: Literal["tool_reference"]
    tool_name: str


ResultPart = Annotated[TextBlock | ImageBlock | ToolReference, Field(discriminator="type")]


class ToolResultBlock(Options):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultPart], Field(fail_fast=True), BeforeValidator(text_as_parts)] = Field([])
    is_error: bool = False

    def to_chat(self, tools: ToolSet, origin: str) -> Json:
        parts: list[str | Json] = []
        for index, part in enumerate(self.content):
            if isinstance(part, ImageBlock):
                parts.append(part.to_chat(f"{origin}.content.{index}"))
            else:
                parts.append(part.text if isinstance(part, TextBlock) else tools.add_by_name(part.tool_name))
        if self.is_error:
            parts[:1] = [f"Error: {parts[0]}"] if parts and isinstance(parts[0], str) else ["Error: ", *parts[:1]]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": chat_content(parts)}


class NamedTool(Options):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Options):
    type: Literal["tool_definition"]
    definition: CustomTool


class ToolAdditionBlock(Options):
    type: Literal["tool_addition"]
    tool: NamedTool | DefinedTool = Field(discriminator="type")


class ToolRemovalBlock(Options):
    type: Literal["tool_removal"]
    tool: NamedTool


InputBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolAdditionBlock | ToolRemovalBlock,
    Field(discriminator="type"),
]


class InputMessage(Options):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[InputBlock], Field(fail_fast=True), BeforeValidator(text_as_parts)]

    def to_chat(self, tools: ToolSet, origin: str) -> list[Json]:
        """Each tool result becomes a separate chat message."""
        blocks = self.content
        results = [
            block.to_chat(tools, f"{origin}.content.{index}")
            for index, block in enumerate(blocks)
            if isinstance(block, ToolResultBlock)
        ]
        if results and len(results) == len(blocks):
            return results
        message = {
            "role": self.role,
            "content": chat_content(self._parts(tools, origin)),
            "reasoning": "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)) or None,
            "tool_calls": [block.to_chat() for block in blocks if isinstance(block, ToolUseBlock)] or None,
        }
        return [*results, without_nulls(message)]

    def _parts(self, tools: ToolSet, origin: str) -> Iterator[str | Json]:
        for index, block in enumerate(self.content):
            match block:
                case TextBlock():
                    yield block.text
                case ImageBlock():
                    yield block.to_chat(f"{origin}.content.{index}")
                case ToolAdditionBlock(tool=NamedTool(name=name)):
                    yield tools.add_by_name(name)
                case ToolAdditionBlock(tool=DefinedTool(definition=tool)):
                    yield tools.add(tool.to_chat())
                case ToolRemovalBlock():
                    yield tools.remove(block.tool.name)


class ToolUseChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> str | Json:
        if self.type == "tool" and not self.name:
            raise ApiError(400, "tool_choice.name is missing.", "tool_choice")
        return TOOL_CHOICES.get(self.type) or {"type": "function", "function": {"name": self.name}}


class Thinking(Options):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputSchema(Options):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Options):
    effort: str | None = None
    format: OutputSchema | None = None


class CountTokensRequest(TranslatedRequest):
    not_supported: ClassVar[str] = "/v1/messages does not support {}."
    no_op_values: ClassVar[dict[str, list[Any]]] = {"mcp_servers": [[]]}
    # Prefixes are cached without being marked, and the context is never edited.
    unused_fields: ClassVar[set[str]] = UNUSED_FIELDS | {"cache_control", "context_management", "diagnostics", "speed"}
    own_names: ClassVar[dict[str, str]] = {"stop": "stop_sequences", "response_format": "output_config.format"}

    messages: Annotated[list[InputMessage], Field(min_length=1, fail_fast=True), limit_parts("content")]
    system: TextBlocks = Field([])
    tools: list[CustomTool] = Field([], max_length=limits.MAX_DECLARED_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputSchema | None = None  # where older clients put output_config.format

    def chat_fields(self) -> Json:
        tools = ToolSet()
        for tool in self.tools:
            tools.declare(tool.to_chat(), is_deferred=tool.defer_loading and tool.name != self.tool_choice.name)
        messages: list[Json] = [{"role": "system", "content": BILLING_LINE.sub("", _text(self.system))}]
        for index, message in enumerate(self.messages):
            messages += message.to_chat(tools, f"messages.{index}")
        thinks = self.thinking.type != "disabled"
        template_kwargs = without_nulls(thinking_switches(thinks) | {"reasoning_effort": self.output_config.effort})
        fields: Json = {
            "messages": join_system_messages(messages),
            "chat_template_kwargs": template_kwargs | (self.chat_template_kwargs or {}),
            "include_reasoning": thinks,
        }
        if self.thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        if messages[-1]["role"] == "assistant":  # the model continues this message
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        chat_tools = tools.to_chat()
        if chat_tools or self.tool_choice.type in ("any", "tool"):
            fields["tools"] = chat_tools
            fields["tool_choice"] = self.tool_choice.to_chat()
            fields["parallel_tool_calls"] = not self.tool_choice.disable_parallel_tool_use
        output_format = self.output_config.format or self.output_format
        if output_format:
            json_schema = {"name": "output", "schema": output_format.schema_}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return fields


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=1)
    stop_sequences: list[str] | None = Field(None, fail_fast=True)

    def chat_fields(self) -> Json:
        return super().chat_fields() | {"max_completion_tokens": self.max_tokens, "stop": self.stop_sequences}


def _text(blocks: list[TextBlock]) -> str:
    return "\n".join(block.text for block in blocks)


async def create_message(chat: ChatHandler, request: ApiRequest) -> Payloads:
    if request.body.get("thread"):
        # When Anthropic's tool runner gets this error code, it retries without a thread.
        message = "thread is not supported, as this server stores nothing. Send the whole conversation in messages."
        raise ApiError(400, message, "thread", "thread_unsupported_request")
    body = MessagesRequest.parse(request.body)
    request.may_lower_max_tokens = True  # this API requires the option, so agents ask for far more than they need
    return MessageWriter(request, body.max_tokens).write(await request_chat(chat, request, body))


async def count_tokens(tokenize: JsonHandler, request: ApiRequest) -> bytes:
    count = await count_prompt_tokens(tokenize, request, CountTokensRequest.parse(request.body))
    return msgspec.json.encode({"input_tokens": count})

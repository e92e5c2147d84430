"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API, as a chat completion."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BeforeValidator, Field

from disagg.router import limits
from disagg.router.apis.request_body import UNUSED_FIELDS, Options, limit_parts
from disagg.router.apis.text.chat_template import thinking_switches
from disagg.router.apis.translated.translation import (
    Block,
    ReplyTranslator,
    TranslatedRequest,
    join_system_messages,
    text_as_parts,
    without_nulls,
)
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, GenerationHandler, JsonHandler, Payloads

# Some clients begin the system prompt with such a line. It differs each time, so nothing after it would be cached.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# For each kind of block: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
PROMPT_FIELDS = (
    "model",
    "messages",
    "tools",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class TextBlock(Options):
    type: Literal["text"]
    text: str


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(text_as_parts)]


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


class ToolResultBlock(Options):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextBlocks = Field([])
    is_error: bool = False

    def to_chat(self) -> Json:
        text = f"Error: {_text(self.content)}" if self.is_error else _text(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


InputBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class InputMessage(Options):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[InputBlock], Field(fail_fast=True), BeforeValidator(text_as_parts)]

    def to_chat(self) -> list[Json]:
        """Each result of a tool becomes a message of its own."""
        blocks = self.content
        results = [block.to_chat() for block in blocks if isinstance(block, ToolResultBlock)]
        if results and len(results) == len(blocks):
            return results
        message = {
            "role": self.role,
            "content": _text([block for block in blocks if isinstance(block, TextBlock)]),
            "reasoning": "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)) or None,
            "tool_calls": [block.to_chat() for block in blocks if isinstance(block, ToolUseBlock)] or None,
        }
        return [*results, without_nulls(message)]


class CustomTool(Options):
    # The other types run on Anthropic's servers, or have schemas that only its models know.
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def to_chat(self) -> Json:
        function = dict(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)
        return {"type": "function", "function": without_nulls(function)}


class ToolUseChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> str | Json:
        if self.type == "tool" and not self.name:
            raise ApiError(400, "tool_choice.name is missing.", "tool_choice")
        return TOOL_CHOICES.get(self.type) or {"type": "function", "function": {"name": self.name}}


class Thinking(Options):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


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
    tools: list[CustomTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputSchema | None = None  # where older clients put output_config.format

    def chat_fields(self) -> Json:
        messages = [{"role": "system", "content": BILLING_LINE.sub("", _text(self.system))}]
        messages += [each for message in self.messages for each in message.to_chat()]
        thinks = self.thinking.type != "disabled"
        template_kwargs = without_nulls(thinking_switches(thinks) | {"reasoning_effort": self.output_config.effort})
        fields: Json = {
            "messages": join_system_messages(messages),
            "chat_template_kwargs": template_kwargs | (self.chat_template_kwargs or {}),
            "include_reasoning": thinks,
        }
        if messages[-1]["role"] == "assistant":  # the start of the answer
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        if self.tools or self.tool_choice.type in ("any", "tool"):
            fields["tools"] = [tool.to_chat() for tool in self.tools]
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


async def create_message(chat: GenerationHandler, request: ApiRequest) -> Payloads:
    if request.body.get("thread"):
        # On this code, the tool runner of Anthropic's client goes on without a thread.
        message = "thread is not supported, as this server stores nothing. Send the whole conversation in messages."
        raise ApiError(400, message, "thread", "thread_unsupported_request")
    body = MessagesRequest.parse(request.body)
    request.may_lower_max_tokens = True  # this API requires the option, so agents ask for far more than they need
    return await MessagesTranslator(request, body.max_tokens).run(chat, request, body)


class TokenCount(msgspec.Struct):
    count: int


async def count_tokens(tokenize: JsonHandler, request: ApiRequest) -> bytes:
    chat = CountTokensRequest.parse(request.body).to_chat()
    request.path = "/tokenize"
    request.body = {name: chat[name] for name in PROMPT_FIELDS if name in chat}
    await request.ticket.take_turn()
    return msgspec.json.encode({"input_tokens": msgspec.json.decode(await tokenize(request), type=TokenCount).count})


class MessagesTranslator(ReplyTranslator):
    def __init__(self, request: ApiRequest, max_tokens: int) -> None:
        super().__init__(request)
        self._max_tokens = max_tokens

    def response(self) -> Json:
        content = [_whole_block(block) for block in self.blocks]
        return self._empty_message() | self._stop() | {"content": content}

    def on_start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty_message()}]

    def on_block_start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _whole_block(block)}]

    def on_text(self, block: Block, text: str) -> Json:
        kind, field = DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def on_block_end(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def on_finish(self) -> list[Json]:
        # Anthropic's client accepts unfinished JSON, and would run the tool with only a part of its input.
        for block in self.blocks:
            if block.kind == "call" and self.finish_reason != "length" and _parse_input(block) is None:
                message = f"The model wrote malformed arguments for {block.name}. Send the request again."
                raise ApiError(500, message, code="malformed_call")
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def on_error(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _empty_message(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "system_fingerprint": self._ticket.fingerprint,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason = STOP_REASONS.get(self.finish_reason or "") or ("stop_sequence" if self.stop_string else "end_turn")
        if reason == "max_tokens" and self.usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": self.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # in this API, the two add up to the prompt
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _whole_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = _parse_input(block) if block.kind == "call" else None
    if arguments is None:  # text, or a malformed call that vLLM has passed on
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _parse_input(call: Block) -> Json | None:
    """None if the call's arguments are malformed."""
    try:
        return msgspec.json.decode(call.utf8 or b"{}", type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return None

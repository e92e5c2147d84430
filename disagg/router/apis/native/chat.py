"""POST /v1/chat/completions on the built-in engine."""

from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby, islice
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from disagg.router import limits
from disagg.router.apis.events import ChatUpdates, Delta
from disagg.router.apis.images.request_images import ImageUrl, RequestImages
from disagg.router.apis.native.formatting import ChoiceOutput, ResponseFormatter, TokenLogprobs
from disagg.router.apis.native.generation import Generation
from disagg.router.apis.native.serving import GenerationRequest, NumLogprobs, ServedModel
from disagg.router.apis.native.thinking_budget import ThinkingBudget
from disagg.router.apis.request_body import (
    NO_VIDEO_OR_AUDIO,
    NOT_SUPPORTED,
    VIDEO_AND_AUDIO,
    Options,
    RequestBody,
    limit_parts,
)
from disagg.router.apis.structured.options import AnyToolChoice, Function, ToolChoice, Tools
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.schema.parameter_types import ParameterTypes
from disagg.router.apis.structured.syntax import HERMES, ToolSyntax
from disagg.router.apis.text.chat_template import ReasoningEffort, thinking_switches
from disagg.router.apis.text.control_tokens import MarkedText
from disagg.router.apis.text.image_marks import image_mark
from disagg.router.apis.text.tool_prompt import adapt_messages, describe_tools
from disagg.router.body import measure_json
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest, Payloads

PROMPT_END_TOKENS = 16  # enough to contain a reasoning marker such as <think>
THREAD_FROM_BODY_BYTES = 1 << 16  # templates can be slow on a long chat, so those are rendered on a thread
THREAD_FROM_MESSAGES = 64  # likewise, as some templates compare every message with every other


class ImageLink(BaseModel):
    url: str  # `detail` is ignored: the model's processor chooses the size


class ContentPart(BaseModel):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageLink | None = None
    origin: str = Field("", max_length=256)  # where a translated API's request had it

    @model_validator(mode="before")
    @classmethod
    def _has_its_content(cls, part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str):
            return part
        if kind in VIDEO_AND_AUDIO:
            raise ApiError(400, NO_VIDEO_OR_AUDIO.format(kind), "messages")
        if kind not in ("text", "image_url"):
            raise ApiError(400, NOT_SUPPORTED.format(f"content of type {kind}"), "messages")
        if (content := part.get(kind)) is None:
            raise ValueError(f"content of type {kind} needs the field {kind}")
        if kind == "text":  # the other type's field is ignored, as some clients send it empty
            return {"type": kind, kind: content}
        link = {"url": content} if isinstance(content, str) else content
        return {"type": kind, kind: link, "origin": part.get("origin", "")}


class CalledFunction(Options):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Options):
    id: str = ""
    function: CalledFunction

    def for_template(self) -> Json:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"id": self.id, "type": "function", "function": function}


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # other fields, such as names and reasoning, go to the template
    role: str
    content: list[ContentPart] = Field([], fail_fast=True)
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _content_as_parts(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return content or []

    def for_template(self, image_numbers: Iterator[int]) -> Json:
        """Texts are joined by newlines, except around an image."""
        pieces = []
        for is_text, parts in groupby(self.content, lambda part: part.type == "text"):
            texts = [part.text if is_text else image_mark(next(image_numbers)) for part in parts]
            pieces.append(("\n" if is_text else "").join(texts))
        text = "".join(pieces)
        others = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        reasoning = others.get("reasoning") or others.get("reasoning_content")
        if reasoning:  # clients use either name, and templates a third too
            others |= {"reasoning": reasoning, "reasoning_content": reasoning}
            if not (text and self.tool_calls):  # gpt-oss's template refuses reasoning beside both
                others["thinking"] = reasoning
        if self.tool_calls:
            others["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return {"role": self.role, "content": text, **others}


class ChatPrompt(RequestBody):
    """The fields that determine a chat's prompt. /tokenize accepts them too."""

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True), limit_parts("tool_calls")]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    tools: Tools = Field(default_factory=list)
    documents: list[Json] | None = Field(None, fail_fast=True)
    reasoning_effort: Literal["none", ReasoningEffort] | None = None

    @field_validator("tools", "documents", mode="before")
    @classmethod
    def _small_enough_to_indent(cls, value: Any) -> Any:
        level = [value]
        room = limits.MAX_TOOL_VALUES
        for _ in range(limits.MAX_TOOL_DEPTH + 1):
            containers = (each for each in level if isinstance(each, dict | list))
            inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in containers)
            level = list(islice(inside, room + 1))
            room -= len(level)
            if room < 0:
                raise ValueError(f"they have more than {limits.MAX_TOOL_VALUES} JSON values")
        if level:
            raise ValueError(f"they have more than {limits.MAX_TOOL_DEPTH} levels of nesting")
        return value

    def template_kwargs(self) -> Json:
        kwargs: Json = {}
        if self.documents:
            kwargs["documents"] = self.documents
        if self.reasoning_effort:
            kwargs |= thinking_switches(self.reasoning_effort != "none") | {"reasoning_effort": self.reasoning_effort}
        return kwargs | self.chat_template_kwargs

    def image_urls(self) -> list[ImageUrl]:
        return [
            ImageUrl(part.image_url.url, part.origin or f"messages.{index}.content.{part_index}")
            for index, message in enumerate(self.messages)
            for part_index, part in enumerate(message.content)
            if part.type == "image_url" and part.image_url
        ]

    def check_size_of_arguments(self) -> None:
        """The arguments of earlier tool calls are JSON inside strings, so the body's limit on nodes missed them."""
        all_arguments = (call.function.arguments for message in self.messages for call in message.tool_calls or ())
        measure_json(*(arguments.encode() for arguments in all_arguments if isinstance(arguments, str)))


class ChatCompletionRequest(GenerationRequest, ChatPrompt):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tool_choice: AnyToolChoice = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: int = Field(-1, ge=-1)  # -1 sets no limit

    def callable_functions(self) -> list[Function]:
        choice = self.tool_choice
        functions = {tool.function.name: tool.function for tool in self.tools}
        names = functions.keys() if choice.names is None else dict.fromkeys(choice.names).keys()
        if names - functions.keys():
            unknown = min(names - functions.keys())
            raise ApiError(400, f"tool_choice names {unknown}, which is not in tools.", "tool_choice")
        if choice.mode == "required" and not names:
            raise ApiError(400, "tool_choice requires a call, but there are no tools.", "tool_choice")
        return [] if choice.mode == "none" else [functions[name] for name in names]

    def requested_max_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def default_max_tokens(self, generation_config: Json) -> int | None:
        return generation_config.get("max_new_tokens")

    def num_logprobs(self) -> int | None:
        if self.logprobs:
            return self.top_logprobs
        if self.top_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return None


async def create_chat_completion(model: ServedModel, request: ApiRequest) -> Payloads:
    return (await _prepare_generation(model, request)).run()


async def chat_updates(model: ServedModel, request: ApiRequest) -> ChatUpdates:
    return (await _prepare_generation(model, request)).updates()


async def _prepare_generation(model: ServedModel, request: ApiRequest) -> Generation:
    body = model.parse(ChatCompletionRequest, request)
    generation = Generation(model, request, body, ChatFormatter(model, request, body))
    constraint = body.answer_constraint()
    functions = body.callable_functions()
    constraint.must_call = body.tool_choice.mode == "required"
    if constraint.must_call or constraint.answer or any(function.strict for function in functions):
        # Descriptions are most of an agent's tools, and must not count towards the limit on a grammar's size.
        constraint.functions = [function.model_copy(update={"description": ""}) for function in functions]
    show_tools = True
    if body.tools and not functions:
        # tool_choice is none. If we can ban the tokens that start a call, keep the tools to preserve the cached prefix.
        triggers = [model.tokenizer.added_token_ids.get(trigger) for trigger in _tool_syntax(model).triggers]
        generation.forbid_tokens([token_id for token_id in triggers if token_id is not None])
        show_tools = None not in triggers

    salt = generation.cache_salt
    images = await read_images(model, request, body, salt)
    token_ids = await tokenize_chat(model, request, body, body.max_untruncated_tokens(model), salt, show_tools, images)
    if images:
        images.truncate(body.truncate(model, range(len(token_ids))))
    token_ids = body.truncate(model, token_ids)
    output_format = await _output_format(model, body, functions, token_ids, constrained=bool(constraint.functions))
    await generation.constrain(constraint, output_format)
    generation.rules.include_reasoning = body.include_reasoning
    if body.thinking_token_budget >= 0 and output_format and output_format.reasoning:
        closing_tokens = await model.encode(output_format.reasoning.end, False, model.max_model_len, salt)
        generation.rules.thinking_budget = ThinkingBudget(body.thinking_token_budget, list(closing_tokens))
    await generation.add_prompt(token_ids, "messages", images=images)
    # The body stays alive until the answer ends, so free its large fields.
    body.messages, body.tools, body.documents, body.chat_template_kwargs = [], [], None, {}
    return generation


async def read_images(
    model: ServedModel, request: ApiRequest, chat: ChatPrompt, cache_salt: str
) -> RequestImages | None:
    if not (urls := chat.image_urls()):
        return None
    if not model.tokenizer.images:
        message = f"The request has an image at {urls[0].place}, and the model is served for text only"
        raise ApiError(400, f"{message}: {model.tokenizer.why_no_images}. --engine vllm may take it.", "messages")
    images = RequestImages(model.tokenizer.images)
    await images.read(urls, model.settings, cache_salt, request.ticket.input)
    return images


async def tokenize_chat(
    model: ServedModel,
    request: ApiRequest,
    chat: ChatPrompt,
    max_tokens: int,
    cache_salt: str,
    show_tools: bool = True,
    images: RequestImages | None = None,
) -> Sequence[int]:
    template = model.tokenizer.chat_template
    controls = model.tokenizer.controls
    syntax = _tool_syntax(model) if chat.tools else model.tool_syntax or HERMES

    def render() -> MarkedText:
        chat.check_size_of_arguments()
        image_numbers = count()
        messages = [controls.mark_message(message.for_template(image_numbers)) for message in chat.messages]
        tools = [tool.function.for_template() for tool in chat.tools]
        shown = [tool for tool, given in zip(tools, chat.tools, strict=True) if show_tools and not given.in_messages]
        needs_instructions = shown and not template.tool_support.shows_tools
        return template.render(
            adapt_messages(messages, tools, syntax, template.tool_support, controls),
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            template_kwargs=chat.template_kwargs(),
            tools=shown,
            instructions=describe_tools(shown, syntax, controls) if needs_instructions else "",
            image_texts=images.texts if images else None,
        )

    is_long = request.body_bytes >= THREAD_FROM_BODY_BYTES or len(chat.messages) >= THREAD_FROM_MESSAGES
    may_be_slow = is_long or chat.tools or chat.documents
    text = await model.tokenizer.on_thread(render) if may_be_slow else render()
    token_ids = await model.encode(text, chat.add_special_tokens, max_tokens, cache_salt)
    return images.expand(token_ids, max_tokens) if images else token_ids


def _tool_syntax(model: ServedModel) -> ToolSyntax:
    """If the chat template has no tool support, the prompt asks the model to use the Hermes syntax."""
    support = model.tokenizer.chat_template.tool_support
    if model.tool_syntax is None and (support.shows_tools or support.shows_calls):
        message = "This model writes tool calls in an unknown syntax. Launch with --tool-call-parser or --engine vllm."
        raise ApiError(400, message, "tools")
    return model.tool_syntax or HERMES


async def _output_format(
    model: ServedModel,
    body: ChatCompletionRequest,
    functions: list[Function],
    token_ids: Sequence[int],
    constrained: bool,
) -> OutputFormat | None:
    """How to parse the answer. None if it is all content, with no reasoning or tool calls."""
    reasoning = model.reasoning_syntax
    prompt_end = model.tokenizer.decode(token_ids[-PROMPT_END_TOKENS:]).rstrip()
    starts_in_reasoning = bool(reasoning and prompt_end.endswith(reasoning.start))
    if reasoning and not starts_in_reasoning:
        # With channels, the same marker ends every message, and so every prompt.
        is_over = prompt_end.endswith(reasoning.end) and not reasoning.channel_markers
        if is_over or body.continue_final_message:
            reasoning = None
    if not functions:
        return OutputFormat(reasoning, starts_in_reasoning) if reasoning else None
    syntax = _tool_syntax(model)
    tools = dict.fromkeys((function.name for function in functions), ParameterTypes())
    if syntax.parameter:  # JSON arguments carry their own types; walking a large schema takes tenths of a second
        tools = await model.tokenizer.on_thread(lambda: {each.name: each.parameter_types() for each in functions})
    parallel = syntax.parallel and body.parallel_tool_calls and not body.tool_choice.single_call
    return OutputFormat(reasoning, starts_in_reasoning, syntax, tools, parallel, constrained)


class ChatFormatter(ResponseFormatter):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ApiRequest, body: ChatCompletionRequest) -> None:
        super().__init__(model, request, body)
        self._num_calls: dict[int, int] = {}  # by choice index, once the choice has output
        self._prompt_fields: Json = {}  # for the next envelope

    def format_content(self, output: ChoiceOutput) -> Json:
        fields: Json = {}
        if output.index not in self._num_calls:  # only a choice's first chunk names the role
            self._num_calls[output.index] = 0
            fields["role"] = "assistant"
        fields |= (
            {"content": output.text} if output.deltas is None else self._format_deltas(output.index, output.deltas)
        )
        return {"delta" if self.body.stream else "message": fields}

    def place_prompt_field(self, choice: Json, name: str, value: msgspec.Raw) -> None:
        self._prompt_fields[name] = value  # the choices share their prompt

    def envelope(self, choices: list[Json]) -> Json:
        prompt_fields, self._prompt_fields = self._prompt_fields, {}
        return super().envelope(choices) | prompt_fields

    def format_logprobs(self, entries: list[TokenLogprobs]) -> Json:
        content = []
        for entry in entries:
            if entry.logprobs:
                top = [self._format_logprob(token_id, logprob) for token_id, logprob in entry.logprobs.top]
                content.append(self._format_logprob(entry.token_id, entry.logprobs.chosen) | {"top_logprobs": top})
        return {"content": content}

    def _format_deltas(self, index: int, deltas: list[Delta]) -> Json:
        content = "".join(delta.text for delta in deltas if delta.kind == "text")
        reasoning = "".join(delta.text for delta in deltas if delta.kind == "reasoning")
        calls = [self._format_call(index, delta) for delta in deltas if delta.kind == "call"]
        fields: Json = {"content": content or (None if calls else "")}
        if reasoning:
            fields["reasoning"] = reasoning
        if calls:
            fields["tool_calls"] = calls
        return fields

    def _format_call(self, index: int, delta: Delta) -> Json:
        self._num_calls[index] += bool(delta.name)
        position = {"index": self._num_calls[index] - 1} if self.body.stream else {}
        if not delta.name:
            return position | {"function": {"arguments": delta.text}}
        function = {"name": delta.name, "arguments": delta.text}
        return position | {"id": delta.call_id, "type": "function", "function": function}

    def _format_logprob(self, token_id: int, logprob: float) -> Json:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": self.token_text(token_id), "logprob": logprob, "bytes": list(token_bytes)}

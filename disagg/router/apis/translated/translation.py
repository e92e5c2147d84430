"""Request handling that /v1/responses and /v1/messages share. Both become chat completions, on either engine."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from disagg.router import limits
from disagg.router.apis.events import ChatHandler, ChatUpdates
from disagg.router.apis.request_body import VIDEO_AND_AUDIO, RequestBody
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.http import ApiRequest, JsonHandler

CHAT_PATH = "/v1/chat/completions"
PROMPT_FIELDS = (
    *("model", "messages", "tools", "reasoning_effort"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
)


class ChatOptions(RequestBody):
    """Options that are passed to the chat completion unchanged, and validated there."""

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
    thinking_token_budget: Any = None
    chat_template_kwargs: Json | None = None


class TranslatedRequest(ChatOptions):
    own_names: ClassVar[dict[str, str]]  # what this API calls a chat completion's fields
    stream: bool = False

    @abstractmethod
    def chat_fields(self) -> Json:
        """The chat completion's other fields. Fields that are None are left out."""

    def to_chat(self) -> Json:
        options = {name: getattr(self, name) for name in ChatOptions.model_fields}
        return without_nulls(options | self.chat_fields() | {"stream": self.stream})

    def rename_field(self, error: ApiError) -> ApiError:
        """Rewrites a chat completion's error to name the field that the client sent."""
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
        if isinstance(part, dict) and part.get("type") in VIDEO_AND_AUDIO:
            raise ValueError(f"video and audio are not supported (a part of type {part['type']})")
    return content


def image_part(url: str, origin: str) -> Json:
    """`origin` is its path in the client's request, for errors."""
    return {"type": "image_url", "image_url": {"url": url}, "origin": origin}


def chat_content(parts: Iterable[str | Json]) -> str | list[Json]:
    """A chat message's content, from texts and image parts. It is one string, unless there is an image."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def join_system_messages(messages: list[Json]) -> list[Json]:
    """Joins the leading system messages, as most chat templates accept only one."""
    count = 0
    while count < len(messages) and messages[count]["role"] in ("system", "developer"):
        if not isinstance(messages[count]["content"], str):  # it has an image
            break
        count += 1
    text = "\n\n".join(message["content"] for message in messages[:count] if message["content"])
    system = [{"role": "system", "content": text}] if text else []
    return system + messages[count:]


async def _translate(request: ApiRequest, body: TranslatedRequest) -> Json:
    """Anthropic's images are copied into data URLs, which takes too long for the event loop if there are many."""
    return await asyncio.to_thread(body.to_chat) if request.body_bytes > limits.MAX_BODY_BYTES else body.to_chat()


async def request_chat(chat: ChatHandler, request: ApiRequest, body: TranslatedRequest) -> ChatUpdates:
    await yield_if_busy()
    request.path = CHAT_PATH
    request.body = await _translate(request, body)
    await yield_if_busy()
    try:
        return await chat(request)
    except ApiError as error:
        raise body.rename_field(error) from None


class TokenCount(msgspec.Struct):
    count: int


async def count_prompt_tokens(tokenize: JsonHandler, request: ApiRequest, body: TranslatedRequest) -> int:
    chat = await _translate(request, body)
    request.path = "/tokenize"
    request.body = {name: chat[name] for name in PROMPT_FIELDS if name in chat}
    await yield_if_busy()
    try:
        return msgspec.json.decode(await tokenize(request), type=TokenCount).count
    except ApiError as error:
        raise body.rename_field(error) from None

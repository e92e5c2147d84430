"""Request handling that /v1/responses and /v1/messages share. Both become chat completions, on either engine."""

import re
from abc import abstractmethod
from typing import Any, ClassVar

import msgspec

from disagg.router.apis.events import ChatHandler, ChatUpdates
from disagg.router.apis.request_body import RequestBody
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.http import ApiRequest, JsonHandler

CHAT_PATH = "/v1/chat/completions"
IMAGE_TYPES = ("image", "input_image")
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
        if isinstance(part, dict) and part.get("type") in IMAGE_TYPES:
            raise ValueError(f"an image can be sent only to {CHAT_PATH}, with --engine vllm")
    return content


def join_system_messages(messages: list[Json]) -> list[Json]:
    """Joins the leading system messages, as most chat templates accept only one."""
    count = 0
    while count < len(messages) and messages[count]["role"] in ("system", "developer"):
        count += 1
    text = "\n\n".join(message["content"] for message in messages[:count] if message["content"])
    system = [{"role": "system", "content": text}] if text else []
    return system + messages[count:]


async def request_chat(chat: ChatHandler, request: ApiRequest, body: TranslatedRequest) -> ChatUpdates:
    await yield_if_busy()
    request.path = CHAT_PATH
    request.body = body.to_chat()
    await yield_if_busy()
    try:
        return await chat(request)
    except ApiError as error:
        raise body.rename_field(error) from None


class TokenCount(msgspec.Struct):
    count: int


async def count_prompt_tokens(tokenize: JsonHandler, request: ApiRequest, body: TranslatedRequest) -> int:
    chat = body.to_chat()
    request.path = "/tokenize"
    request.body = {name: chat[name] for name in PROMPT_FIELDS if name in chat}
    await yield_if_busy()
    try:
        return msgspec.json.decode(await tokenize(request), type=TokenCount).count
    except ApiError as error:
        raise body.rename_field(error) from None

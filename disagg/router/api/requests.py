"""The bodies that the built-in engine accepts. Any other option is refused by name, never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from disagg.router.errors import ApiError

MOST_ALTERNATIVES = 20
LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "request_id"}
HARMLESS: dict[str, list[Any]] = {  # the values at which these options change nothing
    "best_of": [1],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "priority": [0],
}
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]  # or a million wrong ones would each get a message
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    model: str | None = None

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        given = {k: v for k, v in body.items() if v is not None and k not in LABELS and v not in HARMLESS.get(k, ())}
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = max(invalid.errors(), key=lambda each: len(each["loc"]))  # of a union, the branch that got furthest
            name = ".".join(map(str, error["loc"]))
            if error["type"] == "extra_forbidden":
                raise ApiError(400, f"The built-in engine does not support {name}.", name) from None
            raise ApiError(400, f"{name}: {error['msg']}.", str(error["loc"][0])) from None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generation(Body):
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=1024
    )
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=32, fail_fast=True)
    stop_token_ids: TokenIds = Field([], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = Field("", max_length=1024)

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class Completion(Generation):
    prompt: list[str | TokenIds] = Field(min_length=1, max_length=1024, fail_fast=True)
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if several else [prompt]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # names and tool calls are the template's business
    role: str
    content: list[TextPart] = Field([], fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"content": "\n".join(part.text for part in self.content)}


class Conversation(Body):
    messages: list[ChatMessage] = Field(min_length=1, max_length=8192, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class Chat(Generation, Conversation):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class Tokenize(Body):
    prompt: str
    add_special_tokens: bool = True


class Detokenize(Body):
    tokens: TokenIds

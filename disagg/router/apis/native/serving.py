"""What the built-in engine's routes share: the served model, and the validation of a request's options."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, Field, field_validator

from disagg.protocol import SamplingParams
from disagg.router import limits
from disagg.router.apis.request_body import NOT_SUPPORTED, RequestBody, refuse_unknown
from disagg.router.apis.structured.grammars import Constraint
from disagg.router.apis.structured.options import ResponseFormat, StructuredOutputs
from disagg.router.apis.structured.syntax import REASONING_SYNTAXES, TOOL_SYNTAXES, find_syntax
from disagg.router.apis.text.tokenizer import ModelTokenizer
from disagg.router.backends.native_pool import NativePool
from disagg.router.dispatch import Dispatcher
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest
from disagg.router.metrics import RouterMetrics
from disagg.settings import LogprobsMode, RouterSettings

MIN_TEMPERATURE = 1e-5  # any lower temperature is greedy
NumLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]  # otherwise a million wrong ids would each get a message
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIdKey = Annotated[int, Field(strict=False)]  # JSON's keys are strings
LogitBias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_STRING_LENGTH)]
BadWord = Annotated[str, Field(min_length=1, max_length=limits.MAX_BAD_WORD_LENGTH)]

BodyT = TypeVar("BodyT", bound=RequestBody)


class ServedModel:
    """One version of the model on the built-in engine: its tokenizer, settings and dispatcher."""

    def __init__(
        self,
        version: int,
        settings: RouterSettings,
        tokenizer: ModelTokenizer,
        pool: NativePool,
        metrics: RouterMetrics,
    ) -> None:
        self.version = version
        self.name = settings.served_model_name
        self.adapters = dict(settings.adapters)  # their digests, by name
        self.settings = settings
        self.tokenizer = tokenizer
        self.pool = pool
        self.metrics = metrics
        self.dispatcher = Dispatcher(pool, metrics)
        self.tool_syntax = find_syntax(TOOL_SYNTAXES, settings.tool_call_parser, tokenizer.chat_template.source)
        self.reasoning_syntax = find_syntax(
            REASONING_SYNTAXES, settings.reasoning_parser, tokenizer.chat_template.source
        )
        self._created = int(time.time())

    @property
    def max_model_len(self) -> int:
        """A KV cache can turn out smaller than was planned, and a sequence must fit in every engine's."""
        engines = [engine.info for engine in self.pool.endpoints.values() if engine.instance.version == self.version]
        return min([self.settings.max_model_len, *(engine.total_blocks * engine.block_size for engine in engines)])

    @property
    def max_tokenize_tokens(self) -> int:
        return max(self.max_model_len, limits.MAX_TOKENIZE_TOKENS)

    async def encode(self, text: str, add_special_tokens: bool, max_tokens: int, cache_salt: str) -> Sequence[int]:
        limit = max(limits.MAX_TEXT_CHARACTERS, limits.MAX_CHARACTERS_PER_TOKEN * self.max_model_len)
        if len(text) > limit:
            message = f"The prompt has {len(text)} characters; the limit for this context length is {limit}."
            raise ApiError(400, message, "prompt", "context_length_exceeded")
        return await self.tokenizer.encode(text, add_special_tokens, max_tokens, cache_salt)

    def parse(self, schema: type[BodyT], request: ApiRequest) -> BodyT:
        body = schema.parse(request.body)
        self.check_name(body.model)
        return body

    def check_name(self, name: str | None) -> None:
        if name and name != self.name and name not in self.adapters:
            others = " and the adapters that /v1/models lists" if self.adapters else ""
            message = f"There is no model {name!r} here; this server has {self.name!r}{others}."
            raise ApiError(404, message, "model", "model_not_found")

    def card(self, name: str) -> Json:
        """Of the model itself, or of an adapter."""
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "disagg",
            "max_model_len": self.max_model_len,
        } | ({"parent": self.name} if name in self.adapters else {})


async def list_models(model: ServedModel, request: ApiRequest) -> bytes:
    return msgspec.json.encode({"object": "list", "data": [model.card(name) for name in (model.name, *model.adapters)]})


async def retrieve_model(model: ServedModel, request: ApiRequest) -> bytes:
    model.check_name(request.path_params["name"])
    return msgspec.json.encode(model.card(request.path_params["name"] or model.name))


class StreamOptions(BaseModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(RequestBody):
    """The options that completions and chat completions have in common."""

    n: int = Field(1, ge=1, le=limits.MAX_SAMPLES)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)  # a plain default would be deep-copied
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
    logit_bias: dict[TokenIdKey, LogitBias] = Field(default_factory=dict)
    stop: list[StopString] = Field(default_factory=list, max_length=limits.MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = Field("", max_length=limits.MAX_CACHE_SALT_LENGTH)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    allowed_token_ids: TokenIds | None = Field(None, min_length=1, max_length=limits.MAX_ALLOWED_TOKEN_IDS)
    bad_words: list[BadWord] = Field(default_factory=list, max_length=limits.MAX_BAD_WORDS, fail_fast=True)
    priority: int = Field(0, ge=-(1 << 63), lt=1 << 63)
    prompt_logprobs: NumLogprobs | None = None
    logprobs_mode: LogprobsMode | None = None  # None takes the deployment's
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    @field_validator("stream_options", mode="before")
    @classmethod
    def _known_stream_options(cls, options: Any) -> Any:
        if isinstance(options, dict):
            options = {name: value for name, value in options.items() if value is not None}
            if options.get("include_obfuscation") is False:  # chunks are never padded
                del options["include_obfuscation"]
            refuse_unknown(options, StreamOptions, NOT_SUPPORTED, "stream_options.")
        return options

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        """pydantic would check a dict's length only after every entry."""
        if isinstance(biases, dict) and len(biases) > limits.MAX_LOGIT_BIASES:
            message = f"logit_bias has {len(biases)} entries; the limit is {limits.MAX_LOGIT_BIASES}."
            raise ApiError(400, message, "logit_bias")
        return biases

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    @abstractmethod
    def default_max_tokens(self, generation_config: Json) -> int | None:
        """The length of the answer if the request sets none. None means the rest of the context."""

    @abstractmethod
    def num_logprobs(self) -> int | None:
        """How many alternatives to report with each generated token. None reports no logprobs at all."""

    def num_prompt_logprobs(self) -> int | None:
        """How many alternatives the engine must report with each token of the prompt."""
        return self.prompt_logprobs

    def answer_constraint(self) -> Constraint:
        from_format = self.response_format.as_structured_outputs() if self.response_format else None
        if from_format and self.structured_outputs:
            raise ApiError(400, "Give either response_format or structured_outputs.", "structured_outputs")
        if from_format:
            return Constraint(from_format, "response_format")
        return Constraint(self.structured_outputs, "structured_outputs")

    def max_untruncated_tokens(self, model: ServedModel) -> int:
        return model.max_model_len if self.truncate_prompt_tokens is None else model.max_tokenize_tokens

    def truncate(self, model: ServedModel, token_ids: Sequence[int]) -> Sequence[int]:
        length = self.truncate_prompt_tokens
        if length is None:
            return token_ids
        if length == -1:  # as many as leave room for the answer
            length = max(model.max_model_len - (self.requested_max_tokens() or 1), 1)
        return token_ids[:length] if self.truncation_side == "right" else token_ids[max(len(token_ids) - length, 0) :]

    def requested_max_tokens(self) -> int | None:
        return self.max_tokens

    def resolve_max_tokens(self, model: ServedModel, prompt_len: int, may_lower: bool) -> int:
        """Returns the request's effective max_tokens. Refuses a request that does not fit the context."""
        if prompt_len == 0:
            raise ApiError(400, "The prompt is empty.", "prompt")
        max_tokens = self.requested_max_tokens()
        room = model.max_model_len - prompt_len
        if max_tokens and may_lower:
            max_tokens = min(max_tokens, room) if room > 0 else None
        needed = 1 if max_tokens is None else max_tokens
        if needed > room:
            message = f"The model's context length is {model.max_model_len} tokens, but the prompt has {prompt_len}"
            if max_tokens:
                message += f" and asks for {max_tokens} more"
            raise ApiError(400, f"{message}.", "prompt", "context_length_exceeded")

        if max_tokens is None:
            default = self.default_max_tokens(model.tokenizer.generation_config) or room
            max_tokens = min(room, max(default, self.min_tokens))
        if self.min_tokens > max_tokens:
            message = f"min_tokens is {self.min_tokens}, but at most {max_tokens} tokens may follow."
            raise ApiError(400, message, "min_tokens")
        return max_tokens

    def to_sampling_params(self, tokenizer: ModelTokenizer) -> SamplingParams:
        """The parameters that the choices share. Each then gets its own `seed` and `max_tokens`."""

        def with_default(name: str, fallback: float) -> Any:
            """The request's value, or else the model's, or else the fallback."""
            value = getattr(self, name)
            if value is None:
                value = tokenizer.generation_config.get(name)
            return fallback if value is None else value

        tokenizer.check_token_ids(self.stop_token_ids, "stop_token_ids")
        tokenizer.check_token_ids(list(self.logit_bias), "logit_bias")
        tokenizer.check_token_ids(self.allowed_token_ids or [], "allowed_token_ids")
        temperature = float(with_default("temperature", 1))
        top_k = max(with_default("top_k", 0), 0)  # both -1 and 0 keep all tokens
        eos_token_ids = () if self.ignore_eos else tokenizer.eos_token_ids
        return SamplingParams(
            max_tokens=1,
            temperature=temperature if temperature >= MIN_TEMPERATURE else 0.0,
            top_p=float(with_default("top_p", 1)),
            top_k=min(top_k, tokenizer.vocab_size),
            min_p=float(with_default("min_p", 0)),
            min_tokens=self.min_tokens,
            stop_tokens=(*self.stop_token_ids, *eos_token_ids),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=float(with_default("repetition_penalty", 1)),
            logit_bias=tuple(self.logit_bias.items()),
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
            bad_words=tuple(tokens for word in self.bad_words for tokens in tokenizer.encode_word(word)),
            priority=self.priority,
            logprobs=self.num_logprobs(),
            prompt_logprobs=self.num_prompt_logprobs(),
        )

    def seed_for(self, sample_index: int) -> int:
        if self.seed is None:
            return secrets.randbits(64)
        # The index goes in the high bits, so that requests with consecutive seeds share no samples.
        return (self.seed + (sample_index << 48)) % (1 << 64)

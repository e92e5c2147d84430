"""Validates a request's JSON. An option that the schema does not declare gets a 400 that names it."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from disagg.router import limits
from disagg.router.errors import ApiError, Json

# Fields that only label a request, or are hints to a hosted service. They are accepted and ignored.
UNUSED_FIELDS = {
    *("user", "metadata", "safety_identifier", "request_id"),
    *("store", "service_tier", "verbosity", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
# Options that a route may not support. They are still accepted with these values, which change nothing.
NO_OP_VALUES: dict[str, list[Any]] = {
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
    "echo": [False],
    "return_token_strs": [False],
}
NOT_SUPPORTED = "The built-in engine does not support {}. For options that only vLLM has, launch with --engine vllm."
VIDEO_AND_AUDIO = ("video", "video_url", "input_video", "audio", "audio_url", "input_audio")  # types of parts
NO_VIDEO_OR_AUDIO = "The built-in engine takes no video or audio (a part of type {}). Try --engine vllm."


def refuse_unknown(options: Json, schema: type[BaseModel], message: str, prefix: str = "") -> None:
    """Stops at the first unknown option. pydantic would build an error for each, which is slow for a huge body."""
    known = schema.model_fields
    for name in options:
        if name not in known:
            raise ApiError(400, message.format(prefix + name), prefix + name)


def limit_parts(field: str) -> BeforeValidator:
    """Limits the number of messages, and the total length of their `field` lists, before any are validated."""

    def check(messages: Any) -> Any:
        if isinstance(messages, list):
            if len(messages) > limits.MAX_MESSAGES:
                raise ValueError(f"it has {len(messages)} items; the limit is {limits.MAX_MESSAGES}")
            all_parts = (message.get(field) for message in messages if isinstance(message, dict))
            count = sum(len(parts) for parts in all_parts if isinstance(parts, list))
            if count > limits.MAX_MESSAGE_PARTS:
                raise ValueError(f"it has {count} entries in {field}; the limit is {limits.MAX_MESSAGE_PARTS}")
        return messages

    return BeforeValidator(check)


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    not_supported: ClassVar[str] = NOT_SUPPORTED
    no_op_values: ClassVar[dict[str, list[Any]]] = NO_OP_VALUES
    unused_fields: ClassVar[set[str]] = UNUSED_FIELDS
    model: str | None = None

    @classmethod
    def parse(cls, body: Json) -> Self:
        known = cls.model_fields

        def is_used(name: str, value: Any) -> bool:
            return name in known or not (name in cls.unused_fields or value in cls.no_op_values.get(name, ()))

        options = {name: value for name, value in body.items() if value is not None and is_used(name, value)}
        refuse_unknown(options, cls, cls.not_supported)
        try:
            return cls.model_validate(options)
        except ValidationError as invalid:
            # A union gives an error for each of its types. The deepest one is from the type that the client meant.
            error = max(invalid.errors(), key=lambda each: len(each["loc"]))
            raise ApiError(400, _describe(error), str(error["loc"][0])) from None


def _describe(error: ErrorDetails) -> str:
    """pydantic's message, without the names of Python's types."""
    path = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    problem = error["msg"].removeprefix("Value error, ").partition(" or instance of ")[0]
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        problem += f", not {error['input']!r}"
    return f"{path}: {problem}."


class Options(BaseModel):
    """An object inside a request. As at the top of the body, null is the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        present = {name: value for name, value in options.items() if value is not None}
        if cls.model_config.get("extra") == "forbid":  # as in `refuse_unknown`, stop at the first unknown option
            known = {field.alias or name for name, field in cls.model_fields.items()}
            unknown = next((name for name in present if name not in known), None)
            if unknown is not None:
                raise ValueError(f"the built-in engine does not support {unknown}; --engine vllm may")
        return present

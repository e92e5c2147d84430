"""Turns plain data into a typed schema: lenient about how keys are spelled, strict about what they mean."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from topology.errors import Refused

Location = tuple[int | str, ...]


class Schema(BaseModel):
    """Keys match in any letter case, with dashes or underscores. A key with no value counts as absent."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        fields = {_letters(name): name for name in cls.model_fields}
        matched: dict[str, Any] = {}
        for key, value in data.items():
            name = fields.get(_letters(key))
            if name is None:
                raise ValueError(f"unknown key {key!r}; {cls._suggest(str(key))}")
            if name in matched:
                raise ValueError(f"{name!r} is set twice, the second time as {key!r}; keep one")
            matched[name] = value
        return {name: value for name, value in matched.items() if value is not None}

    @classmethod
    def known_keys(cls) -> dict[str, str]:
        """What a mistaken key may resemble, and the advice for each."""
        return {name: repr(name) for name in cls.model_fields}

    @classmethod
    def _suggest(cls, key: str) -> str:
        advice = {_letters(name): text for name, text in cls.known_keys().items()}
        if nearest := get_close_matches(_letters(key), advice, n=1):
            return f"did you mean {advice[nearest[0]]}?"
        return f"the keys are {', '.join(cls.model_fields)}"


S = TypeVar("S", bound=Schema)


def parse(schema: type[S], data: Mapping[str, Any], source: object) -> S:
    """Raises Refused with a line for each mistake, naming `source` (usually the file) and the key."""
    return parse_naming(schema, data, lambda at: f"{source}: {'.'.join(map(str, at))}".removesuffix(": "))


def parse_naming(schema: type[S], data: Mapping[str, Any], name: Callable[[Location], str]) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise Refused("\n".join(f"{name(each['loc'])}: {_describe(each)}" for each in error.errors())) from None


def _describe(error: Mapping[str, Any]) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "is required"
    wanted = "should hold `key: value` lines" if error["type"] == "model_type" else error["msg"]
    wanted = re.sub(r"^(Input|String) |, unable to .*", "", wanted)
    # Only scalars are echoed: a section may hold a secret.
    return f"{wanted}, not {error['input']!r}" if isinstance(error["input"], str | int | float) else str(wanted)


def _letters(key: object) -> str:
    return re.sub(r"[-_\s]", "", str(key)).lower()

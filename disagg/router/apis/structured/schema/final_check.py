"""Validates a finished answer against the constraints that its grammar could not enforce.

This runs in the compiler's time-limited subprocess, since a client's regex can backtrack for hours.
"""

import json
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend
from referencing import Registry

from disagg.router.apis.structured.schema.lark_writer import byte_matcher
from disagg.router.errors import Json

Errors = Iterator[ValidationError]
PATTERN_TOKEN = regex.compile(
    r"\\[xu]\{(?P<code>[0-9a-fA-F]+)\}|\\k<\w+>|\\.|\[\^\](?![^\[]*\])|\[(?:\\.|[^\]\\])*\]|\$"
)
MAX_PATH_LENGTH = 200  # limits error messages, since the model chooses the keys in a path


def schema_check(cleaned_schema: Json) -> bytes:
    return json.dumps({"schema": cleaned_schema}).encode()


def input_check(lark: str) -> bytes:
    return json.dumps({"lark": lark}).encode()


def find_miss(check: bytes, text: str) -> str | None:
    """Returns a sentence that says where `text` violates the check, or None if it is valid."""
    try:
        value = json.loads(text)
    except ValueError:
        return "The text is not valid JSON."
    wanted = json.loads(check)
    if "lark" in wanted:
        return _find_input_miss(wanted["lark"], value)
    error = best_match(validator_for(wanted["schema"]).iter_errors(value))
    if error is None:
        return None
    keyword = "propertyNames" if "propertyNames" in error.schema_path else error.validator or "false"
    return f"The value at {error.json_path[:MAX_PATH_LENGTH]} does not satisfy the schema's {keyword}."


def _find_input_miss(lark: str, arguments: Any) -> str | None:
    text = arguments.get("input") if isinstance(arguments, dict) else None
    if not isinstance(text, str):
        return "The value at $.input is missing, or is not a string."
    matcher, data = byte_matcher(lark), list(text.encode(errors="replace"))
    matched = matcher.try_consume_tokens(data)
    if matched == len(data) and matcher.is_accepting():
        return None
    return f"The value at $.input does not match the tool's grammar, from byte {matched} on."


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Compiles a schema's regex with JavaScript's meaning. `re` lacks `\\p{..}` and differs on groups and `$`."""

    def translated(token: regex.Match[str]) -> str:
        if token["code"]:
            return f"\\U{token['code']:0>8}"
        if token[0].startswith("[") and token[0] != "[^]":
            return regex.sub(r"\\[xu]\{([0-9a-fA-F]+)\}", lambda code: f"\\U{code[1]:0>8}", token[0])
        end = "$" if "(?m" in pattern else r"\Z"
        return {"$": end, r"\z": r"\Z", "[^]": r"[\s\S]"}.get(token[0], token[0].replace(r"\k<", r"\g<"))

    return regex.compile(PATTERN_TOKEN.sub(translated, pattern))


def property_schemas(schema: Json, name: str) -> list[Any]:
    """The subschemas that apply to this property of an object."""
    found = [each for key, each in schema.get("patternProperties", {}).items() if compile_pattern(key).search(name)]
    if name in schema.get("properties", {}):
        found.append(schema["properties"][name])
    return found or [schema.get("additionalProperties", True)]


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not compile_pattern(pattern).search(value):
        yield ValidationError("no match")


def _undeclared_properties(validator: Any, _: Any, value: Any, schema: Json) -> Errors:
    """Validates patternProperties and additionalProperties with `compile_pattern`, where jsonschema would use `re`."""
    for name in value if isinstance(value, dict) else ():
        for subschema in property_schemas(schema, name):
            if subschema is False:
                yield ValidationError("not allowed", path=[name])
            elif subschema is not schema.get("properties", {}).get(name):
                yield from validator.descend(value[name], subschema, path=name)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    """Validates multipleOf in exact decimal arithmetic, so that 0.07 is a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError("not a multiple")


_Validator = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {"pattern": _pattern, "multipleOf": _multiple_of}
    | dict.fromkeys(("patternProperties", "additionalProperties"), _undeclared_properties),
)


def validator_for(cleaned_schema: Json) -> Validator:
    validator: Validator = _Validator(cleaned_schema, registry=Registry())  # the default registry would fetch URLs
    return validator

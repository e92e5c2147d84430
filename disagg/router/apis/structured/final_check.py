"""Checks a finished answer for what its grammar could not enforce. It runs in the compiler's time-limited process."""

import json

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry


def find_miss(check: bytes, text: str) -> str | None:
    """One sentence that says where the text fails the check, or None if it passes."""
    try:
        value = json.loads(text)
    except ValueError:
        return "The text is not valid JSON."
    validator = Draft202012Validator(json.loads(check), registry=Registry())
    error = best_match(validator.iter_errors(value))
    return error and f"The value at {error.json_path} does not satisfy {error.validator}."

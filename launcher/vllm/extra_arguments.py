"""Reads the user's `vllm_args`."""

import json
from collections.abc import Sequence
from typing import Any

from topology.errors import Refused

CONNECTOR = "--kv-transfer-config"


def flag_of(word: str) -> str:
    """vLLM takes `_` for `-`, and a value after `=`."""
    return word.partition("=")[0].replace("_", "-") if word.startswith("-") else ""


def split_connector(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The connector's settings, and the other words. vLLM keeps only the last such flag, so ours must hold them all."""
    settings: dict[str, Any] = {}
    rest, words = [], iter(arguments)
    for word in words:
        if flag_of(word).partition(".")[0] != CONNECTOR:
            rest.append(word)
            continue
        try:
            given = json.loads(word.partition("=")[2] or next(words, ""))
        except ValueError:
            given = None
        if flag_of(word) != CONNECTOR or not isinstance(given, dict):
            raise Refused(f"In vllm_args, write {CONNECTOR} with one JSON object as its value.")
        settings |= given
    return settings, rest

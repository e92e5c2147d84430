"""Reads a call's arguments where a model does not write them as JSON, and gives them out as JSON."""

import re

from pydantic_core import from_json

from disagg.router.apis.structured.syntax import ToolSyntax, write_json
from disagg.router.apis.structured.text_reader import Reading, Sink, TextReader, UnexpectedText

TAG_KEY = re.compile(r'[^<>"\n]*')
BARE_WORD = re.compile(r'[^{}\[\]:,<"]*')
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as chat templates print them

ParameterTypes = frozenset[str]  # the parameters that take a string


def read_tags(reader: TextReader, syntax: ToolSyntax, types: ParameterTypes, sink: Sink) -> Reading[None]:
    """Reads arguments that are written as tags."""
    assert syntax.parameter
    before, between, after = syntax.parameter
    string_mark, json_mark = syntax.type_marks
    ends = (after.rstrip(), after.strip())
    sink("{")
    separator = ""
    while (yield from reader.accept(before)):
        key = yield from reader.read_run(TAG_KEY)
        yield from reader.expect(between)
        if between.endswith("\n") and (yield from reader.peek("\n")):
            yield from reader.read_character()
        is_string = (yield from reader.accept(string_mark)) if string_mark else key in types
        if not is_string:
            yield from reader.expect(json_mark)
        sink(f"{separator}{write_json(key)}: ")
        separator = ", "
        pieces: list[str] = []
        if is_string:
            sink('"')
            is_whole = yield from reader.read_until(ends, _escaping(sink), is_prose=False)
            value = '"'
        else:
            is_whole = yield from reader.read_until(ends, pieces.append, is_prose=False)
            value = _as_json("".join(pieces))
        if not is_whole:
            raise UnexpectedText
        sink(value)
    if not (yield from reader.peek("</")):
        raise UnexpectedText
    sink("}")


def read_bare_json(reader: TextReader, quote: str, sink: Sink) -> Reading[None]:
    """Reads an object whose keys may be bare and whose strings may be in `quote`."""
    pieces: list[str] = []

    def add(text: str) -> None:
        pieces.append(text)
        sink(text)

    yield from reader.expect("{")
    add("{")
    depth = 1
    while depth:
        word = (yield from reader.read_run(BARE_WORD)).strip()
        if word:
            is_key = yield from reader.peek(":")
            add(write_json(word) if is_key else PYTHON_CONSTANTS.get(word, word))
        elif (yield from reader.peek('"')):
            yield from reader.read_json('"', add)
        elif (yield from reader.accept(quote)):
            add('"')
            yield from reader.read_until((quote,), _escaping(add), is_prose=False)
            add('"')
        else:
            character = yield from reader.read_character()
            depth += (character in "{[") - (character in "}]")
            add(f"{character} " if character in ":," else character)
    if not _is_json("".join(pieces)):
        raise UnexpectedText


def _escaping(sink: Sink) -> Sink:
    """A sink for the inside of a JSON string."""
    return lambda text: sink(write_json(text)[1:-1])


def _as_json(text: str) -> str:
    """A tag's value, which is a string unless it is JSON."""
    literal = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    return literal if _is_json(literal) else write_json(text)


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True

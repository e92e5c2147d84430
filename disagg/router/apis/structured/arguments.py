"""Converts tool-call arguments that a model writes in a non-JSON syntax to JSON, as they stream."""

import re

from pydantic_core import from_json

from disagg.router.apis.structured.schema.parameter_types import CONSTANTS, TEXT, TYPE_NAMES, ParameterTypes, ValueType
from disagg.router.apis.structured.syntax import ToolSyntax, write_json
from disagg.router.apis.structured.text_reader import Reading, Sink, TextReader, UnexpectedText

TAG_KEY = re.compile(r'[^<>"\n]*')
BARE_WORD = re.compile(r'[^{}\[\]:,<"]*')
ESCAPE = re.compile(r"\\.")
JSON_SPACE = " \t\r\n"
MAX_LEADING_SPACE = 64  # beyond this, buffer the value instead of rescanning it on every token
MAX_QUOTED_END_TAGS = 64  # per value; each end tag inside a JSON string costs a reparse
FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}


def read_tags(reader: TextReader, syntax: ToolSyntax, types: ParameterTypes, sink: Sink) -> Reading[None]:
    """Reads XML-style arguments, such as <parameter=key>value</parameter>, and writes a JSON object to `sink`."""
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
        is_marked_string = bool(string_mark) and (yield from reader.accept(string_mark))
        if not is_marked_string:
            yield from reader.expect(json_mark)
        sink(f"{separator}{write_json(key)}: ")
        separator = ", "
        value_type = types.of(key)
        if is_marked_string and "string" in value_type.kinds:
            value_type = TEXT
        value = _TagValue(value_type, bool(json_mark) and not is_marked_string, sink)
        while (end := (yield from reader.read_until(ends, value.add, is_prose=False))) and value.is_inside_json(end):
            value.add(end)
        if not end:
            raise UnexpectedText
        value.finish()
    if not (yield from reader.peek("</")):
        raise UnexpectedText
    sink("}")


class _TagValue:
    """One argument's value. It streams as a string once it cannot be JSON of an allowed type; else it is buffered."""

    def __init__(self, value_type: ValueType, is_marked_json: bool, sink: Sink) -> None:
        self._type = value_type
        self._is_marked_json = is_marked_json
        self._sink = sink
        self._held: list[str] = []
        self._is_streaming = False
        self._num_end_tags = 0
        self._must_wait = is_marked_json or "string" not in value_type.kinds  # buffer it all until the end tag
        self._stream_if_text()

    def add(self, text: str) -> None:
        if self._is_streaming:
            _escaping(self._sink)(text)
        else:
            self._held.append(text)
            self._stream_if_text()

    def is_inside_json(self, end_tag: str) -> bool:
        """Whether this end tag is inside a string of an unfinished JSON array or object, and so part of the value."""
        may_be_any_text = self._type.kinds == TYPE_NAMES and not self._is_marked_json
        self._num_end_tags += 1
        if self._is_streaming or may_be_any_text or self._num_end_tags > MAX_QUOTED_END_TAGS:
            return False
        text = ("".join(self._held) + end_tag).lstrip(JSON_SPACE)
        try:
            from_json(text, allow_partial=True)
        except ValueError:
            return False
        return text[0] in "[{" and ESCAPE.sub("", text).count('"') % 2 == 1

    def finish(self) -> None:
        self._sink('"' if self._is_streaming else self._as_json("".join(self._held)))

    def _stream_if_text(self) -> None:
        if self._must_wait:
            return
        text = "".join(self._held)
        start = text.strip(JSON_SPACE)
        if self._type.kinds != TEXT.kinds:
            opens_json = bool(start) and any(start[0] in FIRST_CHARACTERS.get(kind, "") for kind in self._type.kinds)
            self._must_wait = opens_json or len(text) - len(start) > MAX_LEADING_SPACE
            if self._must_wait or any(word.startswith(start) for word in CONSTANTS):
                return
        self._is_streaming = True
        self._sink(write_json(text)[:-1])

    def _as_json(self, text: str) -> str:
        literal = text.strip(JSON_SPACE)
        literal = CONSTANTS.get(literal, literal)
        if not _is_json(literal) or (text in self._type.lookalikes and not self._is_marked_json):
            return write_json(text)
        if "string" not in self._type.kinds:
            return literal
        value = from_json(literal)
        is_meant = self._is_marked_json if isinstance(value, str) else self._type.allows(value)
        return literal if is_meant else write_json(text)


def read_bare_json(reader: TextReader, quote: str, sink: Sink) -> Reading[None]:
    """Reads Gemma 4's relaxed JSON, whose keys may be unquoted and whose strings may be delimited by `quote`."""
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
            add(write_json(word) if is_key else CONSTANTS.get(word, word))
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
    """Wraps `sink` so that text is escaped for the inside of a JSON string."""
    return lambda text: sink(write_json(text)[1:-1])


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True

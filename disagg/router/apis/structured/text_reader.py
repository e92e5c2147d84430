"""Primitives for parsing streamed text. The reading methods are generators, which yield when they need more input."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

from pydantic_core import from_json

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]  # receives text as soon as it is read

SPACE = re.compile(r"\s*")
INSIDE_STRING = re.compile(r'[^"\\]*')
BETWEEN_STRINGS = re.compile(r"[\s\w.,:+-]*")


class UnexpectedText(Exception):
    """The text did not match what was expected, or ended too early."""


class TextReader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._record: list[str] = []

    def take_record(self) -> str:
        """Returns and clears the text consumed since the last call, so that a failed parse can emit it as content."""
        text = "".join(self._record)
        self._record.clear()
        return text

    def read_until(self, markers: tuple[str, ...], sink: Sink, is_prose: bool) -> Reading[str | None]:
        """Reads through the next marker and returns it; None at the end. Prose is right-trimmed and not recorded."""
        pattern = _marker_pattern(markers, trim=is_prose)
        while True:
            match = pattern.search(self.unread)
            assert match
            found = match["marker"] is not None
            length = len(self.unread) if self.ended and not found else match.start()
            self._take(length, sink)
            if is_prose:
                self._record.clear()
            if found:
                self._take(len(match[0]))
            if found or self.ended:
                return match["marker"]
            yield

    def read_run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        pieces = []
        while True:
            match = characters.match(self.unread)
            assert match
            pieces.append(self._take(match.end(), sink))
            if self.unread or self.ended:
                return "".join(pieces)
            yield

    def peek(self, text: str) -> Reading[bool]:
        while len(self.unread) < len(text) and text.startswith(self.unread) and not self.ended:
            yield
        return self.unread.startswith(text)

    def accept(self, literal: str) -> Reading[bool]:
        """Consumes `literal` if it comes next, allowing any whitespace before it and between its words."""
        for word in literal.split():
            yield from self.read_run(SPACE)
            if not (yield from self.peek(word)):
                return False
            self._take(len(word))
        return True

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.accept(literal)):
            raise UnexpectedText

    def read_json(self, opening: str, sink: Sink | None = None) -> Reading[Any]:
        """Reads a JSON string or object. `opening` is the character that it must start with."""
        yield from self.read_run(SPACE)
        if not (yield from self.peek(opening)):
            raise UnexpectedText
        start = len(self._record)
        depth = 0
        in_string = False
        while True:
            if not in_string and self.unread[:1] not in '"{}[]':
                raise UnexpectedText
            character = yield from self.read_character(sink)
            if character == "\\":
                yield from self.read_character(sink)
            elif character == '"':
                in_string = not in_string
            else:
                depth += 1 if character in "{[" else -1
            if not depth and not in_string:
                break
            yield from self.read_run(INSIDE_STRING if in_string else BETWEEN_STRINGS, sink)
        try:
            return from_json("".join(self._record[start:]), allow_inf_nan=False)
        except ValueError:
            raise UnexpectedText from None

    def read_character(self, sink: Sink | None = None) -> Reading[str]:
        while not self.unread:
            if self.ended:
                raise UnexpectedText
            yield
        return self._take(1, sink)

    def _take(self, length: int, sink: Sink | None = None) -> str:
        text = self.unread[:length]
        if text:
            self.unread = self.unread[length:]
            self._record.append(text)
            if sink:
                sink(text)
        return text


@cache
def _marker_pattern(markers: tuple[str, ...], trim: bool) -> re.Pattern[str]:
    """Matches a complete marker, or else a partial (possibly empty) marker at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    beginnings = "|".join(re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    space = r"\s{0,16}" if trim and markers else ""
    return re.compile(rf"{space}(?:(?P<marker>{whole})|(?:{beginnings})\Z)")

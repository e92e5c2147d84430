"""A streaming parser for tool calls in any `ToolSyntax`."""

import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from disagg.router.apis.events import Delta
from disagg.router.apis.structured.arguments import read_bare_json, read_tags
from disagg.router.apis.structured.schema.parameter_types import ParameterTypes
from disagg.router.apis.structured.syntax import Slot, ToolSyntax
from disagg.router.apis.structured.text_reader import SPACE, Reading, TextReader, UnexpectedText

WORD = re.compile(r"[\w.:/-]*")
HEADER = re.compile(r"[^{\n]*")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class CallReader:
    """Reads the tool calls that follow one trigger, such as <tool_call>.

    A call is passed to `emit` when it is complete, or starts streaming once its arguments exceed `held_characters`.
    """

    def __init__(
        self,
        reader: TextReader,
        syntax: ToolSyntax,
        tools: dict[str, ParameterTypes],
        held_characters: float,
        emit: Callable[[Delta], None],
    ) -> None:
        self.open_call: str | None = None  # the name of the call that is being streamed, if any
        self._reader = reader
        self._syntax = syntax
        self._tools = tools
        self._held_characters = held_characters
        self._emit = emit
        # The call that is being read
        self._name: str | None = None
        self._arguments: list[str] = []
        self._arguments_length = 0

    def read(self, on_whole_call: Callable[[Call], None]) -> Reading[None]:
        """Raises UnexpectedText if a call is malformed, is unfinished, or names an unknown tool."""
        reader, syntax = self._reader, self._syntax
        yield from reader.expect(syntax.opening)
        has_more = True
        while has_more:
            yield from self._read_call()
            on_whole_call(Call(self._name or "", "".join(self._arguments)))
            self._name = self.open_call = None
            self._arguments, self._arguments_length = [], 0
            is_closed = (yield from reader.accept(syntax.closing)) if syntax.closing else not syntax.separator
            has_more = not is_closed and (yield from reader.accept(syntax.separator))

    def _read_call(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        has_arguments = False
        for piece in syntax.call:
            if isinstance(piece, str):  # after the arguments, tolerate a missing end tag
                yield from reader.accept(piece) if has_arguments else reader.expect(piece)
            elif piece in (Slot.NAME, Slot.ID):
                yield from reader.read_run(SPACE)
                word = yield from reader.read_run(WORD)
                if piece is Slot.NAME:
                    self._set_name(word)
            elif piece is Slot.HEADER:
                yield from reader.read_run(HEADER)
            else:
                if piece is Slot.OBJECT:
                    yield from self._read_object()
                elif syntax.parameter:
                    yield from read_tags(reader, syntax, self._tools[self._name or ""], self._add_arguments)
                elif syntax.string_quote:
                    yield from read_bare_json(reader, syntax.string_quote, self._add_arguments)
                else:
                    yield from reader.read_json("{", self._add_arguments)
                has_arguments = True
        if not self.open_call:
            self._announce()

    def _read_object(self) -> Reading[None]:
        """Reads {"name": ..., "arguments": ...}. Models vary in the key order, and some write "parameters"."""
        reader = self._reader
        yield from reader.expect("{")
        has_more = True
        while has_more:
            key = yield from reader.read_json('"')
            yield from reader.expect(":")
            if key == "name" and self._name is None:
                self._set_name((yield from reader.read_json('"')))
            elif key in ("arguments", "parameters") and not self._arguments:
                yield from reader.read_json("{", self._add_arguments)
            elif key in ("id", "type"):
                yield from reader.read_json('"')
            else:
                raise UnexpectedText
            has_more = yield from reader.accept(",")
        is_closed = yield from reader.accept("}")
        yield from reader.accept("}")  # Granite often writes one too many
        if self._name is None or not (is_closed or self._arguments):
            raise UnexpectedText
        if not self._arguments:
            self._add_arguments("{}")

    def _set_name(self, name: str) -> None:
        if name not in self._tools:
            raise UnexpectedText
        self._name = name

    def _add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self._arguments_length += len(text)
        if self.open_call:
            self._emit(Delta("call", text))
        elif self._name and self._arguments_length > self._held_characters:
            self._announce()

    def _announce(self) -> None:
        assert self._name
        self.open_call = self._name
        self._emit(Delta("call", "".join(self._arguments), self._name, f"call_{secrets.token_hex(12)}"))

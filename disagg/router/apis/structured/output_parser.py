"""Splits a model's text, as it comes, into reasoning, content and tool calls.

transformers' ResponseParser (5.27) would not do. It gives a call's name and arguments only once the call has closed, so
they cannot be streamed. It raises on a malformed call. And no grammar can be derived from its templates.
"""

import re
from dataclasses import dataclass, field
from math import inf

from disagg.router.apis.structured.arguments import ParameterTypes, read_bare_json, read_tags
from disagg.router.apis.structured.syntax import ReasoningSyntax, Slot, ToolSyntax
from disagg.router.apis.structured.text_reader import SPACE, Reading, TextReader, UnexpectedText

NEWLINES = re.compile(r"\n*")
WORD = re.compile(r"[\w.:/-]*")
HEADER = re.compile(r"[^{\n]*")
HELD_CHARACTERS = 512  # of an unconstrained call's arguments: most calls fit, and a longer one is worth streaming


@dataclass(frozen=True)
class OutputFormat:
    """What one request's answers may contain."""

    reasoning: ReasoningSyntax | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it
    tool_syntax: ToolSyntax | None = None
    tools: dict[str, ParameterTypes] = field(default_factory=dict)
    parallel_calls: bool = True
    constrained_calls: bool = False

    @property
    def channel_markers(self) -> tuple[str, ...]:
        return self.reasoning.channel_markers if self.reasoning else ()

    @property
    def literals(self) -> tuple[str, ...]:
        of_reasoning = [self.reasoning.start, self.reasoning.end] if self.reasoning else []
        of_calls = self.tool_syntax.literals if self.tool_syntax else []
        return (*of_reasoning, *self.channel_markers, *of_calls)


@dataclass
class CallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: str


@dataclass
class MessageDelta:
    reasoning: str
    content: str
    calls: list[CallDelta]

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)


class OutputParser:
    """Parses one choice. A call that is malformed, or that names no tool of the request's, becomes content.

    What a stream has given out stays a call whatever follows. So a call that may yet turn out malformed is held back
    until it is whole, or its arguments have grown long.
    """

    def __init__(self, output_format: OutputFormat, stream: bool) -> None:
        self.num_calls = 0
        self.num_reasoning_tokens = 0  # with its markers
        self._format = output_format
        self._held_characters = inf  # a call is given out early once its arguments are longer than this
        if stream:
            self._held_characters = 0 if output_format.constrained_calls else HELD_CHARACTERS
        self._reader = TextReader()
        self._num_tokens = 0
        self._in_reasoning = output_format.starts_in_reasoning
        # What has not been taken yet
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[CallDelta] = []
        # The call that is being read
        self._name: str | None = None
        self._arguments: list[str] = []
        self._arguments_length = 0
        self._is_announced = False
        self._steps = self._read_answer()

    def push(self, text: str, is_last: bool) -> None:
        """Call it once for each token, with the text that the token completes."""
        self._num_tokens += 1
        self._reader.unread += text
        self._reader.ended = is_last
        next(self._steps, None)
        if self._in_reasoning:
            self.num_reasoning_tokens = self._num_tokens

    def take(self) -> MessageDelta:
        """What has become certain since the last time."""
        delta = MessageDelta("".join(self._reasoning), "".join(self._content), self._calls)
        self._reasoning.clear()
        self._content.clear()
        self._calls = []
        return delta

    def _read_answer(self) -> Reading[None]:
        if self._format.reasoning:
            yield from self._read_reasoning(self._format.reasoning)
        syntax = self._format.tool_syntax
        triggers = syntax.triggers if syntax else ()
        if syntax and "" in triggers:
            yield from self._read_calls(syntax)
        markers = (*filter(None, triggers), *self._format.channel_markers)
        while marker := (yield from self._reader.read_until(markers, self._content.append, is_prose=True)):
            if syntax and marker in triggers:
                yield from self._read_calls(syntax)

    def _read_reasoning(self, syntax: ReasoningSyntax) -> Reading[None]:
        reader = self._reader
        # Some models repeat the marker that the prompt ended with.
        if (yield from reader.accept(syntax.start)):
            self._in_reasoning = True
        else:
            reader.unread = reader.take_record() + reader.unread
        if not self._in_reasoning:
            return
        yield from reader.read_run(NEWLINES)
        yield from reader.read_until((syntax.end,), self._reasoning.append, is_prose=True)
        self._in_reasoning = False
        self.num_reasoning_tokens = self._num_tokens
        yield from reader.read_run(NEWLINES)
        reader.take_record()

    def _read_calls(self, syntax: ToolSyntax) -> Reading[None]:
        reader = self._reader
        try:
            yield from reader.expect(syntax.opening)
            has_more = True
            while has_more:
                yield from self._read_call(syntax)
                reader.take_record()
                is_closed = bool(syntax.closing) and (yield from reader.accept(syntax.closing))
                has_more = not is_closed and (yield from reader.accept(syntax.separator))
        except UnexpectedText:
            if not self._is_announced:
                self._content.append(reader.take_record())
        self._forget_call()
        reader.take_record()

    def _read_call(self, syntax: ToolSyntax) -> Reading[None]:
        reader = self._reader
        has_arguments = False
        for piece in syntax.call:
            if isinstance(piece, str):  # once the arguments are whole, a missing end tag does no harm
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
                    yield from read_tags(reader, syntax, self._format.tools[self._name or ""], self._add_arguments)
                elif syntax.string_quote:
                    yield from read_bare_json(reader, syntax.string_quote, self._add_arguments)
                else:
                    yield from reader.read_json("{", self._add_arguments)
                has_arguments = True
        if not self._is_announced:
            self._announce()
        self._forget_call()

    def _read_object(self) -> Reading[None]:
        """Models vary in the order of its members, and in what they call the arguments."""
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
        if name not in self._format.tools:
            raise UnexpectedText
        self._name = name

    def _add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self._arguments_length += len(text)
        if self._is_announced:
            self._add_delta(None, text)
        elif self._name and self._arguments_length > self._held_characters:
            self._announce()

    def _announce(self) -> None:
        self._is_announced = True
        self.num_calls += 1
        self._add_delta(self._name, "".join(self._arguments))

    def _add_delta(self, name: str | None, arguments: str) -> None:
        if self.num_calls > 1 and not self._format.parallel_calls:
            return
        if name or not self._calls:
            self._calls.append(CallDelta(self.num_calls - 1, name, arguments))
        else:
            self._calls[-1].arguments += arguments

    def _forget_call(self) -> None:
        self._name = None
        self._arguments = []
        self._arguments_length = 0
        self._is_announced = False

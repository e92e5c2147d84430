"""A streaming parser that splits a model's output into reasoning, content and tool calls.

transformers' ResponseParser (5.27) is not used: it returns a call only once complete, so calls cannot be streamed, it
raises on a malformed call, and no grammar can be derived from its templates.

Text flows through these stages. The result does not depend on token boundaries, or on whether the client streams.

    OutputParser --- reasoning ---> ReasoningParser
                 \\-- the rest ----> stop strings ---> AnswerParser
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from disagg.router.apis.events import Delta
from disagg.router.apis.structured.call_reader import Call, CallReader
from disagg.router.apis.structured.schema.parameter_types import ParameterTypes
from disagg.router.apis.structured.stop_strings import StopStringMatcher
from disagg.router.apis.structured.syntax import ReasoningSyntax, ToolSyntax
from disagg.router.apis.structured.text_reader import SPACE, Reading, TextReader, UnexpectedText

NEWLINES = re.compile(r"\n*")
HELD_CHARACTERS = 512  # buffer an unconstrained call's arguments up to this length, then start streaming them


@dataclass(frozen=True)
class OutputFormat:
    """The reasoning and tool-call syntax that one request's output may contain."""

    reasoning: ReasoningSyntax | None = None
    starts_in_reasoning: bool = False  # the prompt ends with the opening marker, such as <think>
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


class OutputParser:
    """Parses one choice. It separates the reasoning from the answer, and applies stop strings to the answer only."""

    def __init__(self, output_format: OutputFormat, stop_strings: StopStringMatcher | None = None) -> None:
        self.message = Message(output_format.parallel_calls)
        self.in_reasoning = output_format.starts_in_reasoning
        self.num_reasoning_tokens = 0  # including the opening and closing markers
        self.num_opening_tokens = 0  # the tokens up to and including the opening marker
        self._format = output_format
        self._stop_strings = stop_strings or StopStringMatcher([], include_stop=False)
        self._may_stop = True
        self._num_tokens = 0
        self._reader = TextReader()
        self._reasoning = ReasoningParser(output_format, self.message)
        self._answer = AnswerParser(output_format, self.message)
        self._steps = self._read()

    def push(self, text: str, may_stop: bool = True) -> None:
        """Call once per token, with that token's decoded text, which may be empty."""
        self._num_tokens += 1
        self._may_stop = may_stop
        self._reader.unread += text
        next(self._steps, None)
        if self.in_reasoning:
            self.num_reasoning_tokens = self._num_tokens

    def finish(self, is_cut: bool) -> None:
        """`is_cut` means that max_tokens ended the output, rather than EOS or a stop string."""
        self._reader.ended = True
        next(self._steps, None)
        if self.in_reasoning:
            self._reasoning.finish(may_end_in_calls=not is_cut)
        self._add_to_answer("", is_last=True)
        self._answer.finish(is_cut and not self._stop_strings.matched)

    def _read(self) -> Reading[None]:
        reader = self._reader
        if self._format.reasoning:
            yield from self._read_reasoning(self._format.reasoning)
        while (yield from reader.read_until(self._format.channel_markers, self._add_to_answer, is_prose=True)):
            pass

    def _read_reasoning(self, syntax: ReasoningSyntax) -> Reading[None]:
        reader = self._reader
        # Some models repeat the marker that the prompt ended with.
        if (yield from reader.accept(syntax.start)):
            self.in_reasoning = True
            self.num_opening_tokens = self._num_tokens
        else:
            reader.unread = reader.take_record() + reader.unread
        if not self.in_reasoning:
            return
        yield from reader.read_run(NEWLINES)
        if (yield from reader.read_until((syntax.end,), self._reasoning.push, is_prose=True)):
            self.in_reasoning = False
            self.num_reasoning_tokens = self._num_tokens
            self._reasoning.finish(may_end_in_calls=False)
            yield from reader.read_run(NEWLINES)

    def _add_to_answer(self, text: str, is_last: bool = False) -> None:
        if not self._stop_strings.matched:
            self._answer.push(self._stop_strings.push(text, self._may_stop, is_last)[0])


class Message:
    """Collects the parsed deltas and calls until the caller takes them."""

    def __init__(self, parallel_calls: bool) -> None:
        self.num_calls = 0  # calls that have started
        self.malformed_call: str | None = None  # the name of a streamed call that turned out to be malformed
        self.content: list[str] | None = None  # if the caller sets a list here, all content is also appended to it
        self._max_calls = inf if parallel_calls else 1  # further calls are dropped
        self._deltas: list[Delta] = []
        self._pieces: list[str] = []  # the text of the last delta
        self._whole_calls: list[Call] = []

    def add(self, delta: Delta) -> None:
        self.num_calls += bool(delta.name)
        if delta.kind == "call" and self.num_calls > self._max_calls:
            return
        if delta.kind == "text" and self.content is not None:
            self.content.append(delta.text)
        if delta.name or not self._deltas or self._deltas[-1].kind != delta.kind:
            self._join_pieces()
            self._deltas.append(delta)
        self._pieces.append(delta.text)

    def end_call(self, call: Call) -> None:
        if self.num_calls <= self._max_calls:
            self._whole_calls.append(call)

    def fail_call(self, name: str) -> None:
        if self.num_calls <= self._max_calls:
            self.malformed_call = self.malformed_call or name

    def take_deltas(self) -> list[Delta]:
        self._join_pieces()
        deltas, self._deltas = self._deltas, []
        return deltas

    def take_whole_calls(self) -> Sequence[Call]:
        calls, self._whole_calls = self._whole_calls, []
        return calls

    def _join_pieces(self) -> None:
        if self._pieces:
            self._deltas[-1].text = "".join(self._pieces)
            self._pieces.clear()


class AnswerParser:
    """Parses content and tool calls. A call that is malformed or names an unknown tool becomes content.

    A streamed call cannot be retracted, so an unconstrained call is buffered until it is complete or long.
    """

    def __init__(self, output_format: OutputFormat, message: Message) -> None:
        self._format = output_format
        self._message = message
        self._is_cut = False
        self._reader = TextReader()
        self._steps = self._read()

    def push(self, text: str) -> None:
        self._reader.unread += text
        next(self._steps, None)

    def finish(self, is_cut: bool) -> None:
        self._is_cut = is_cut
        self._reader.ended = True
        next(self._steps, None)

    def _read(self) -> Reading[None]:
        syntax = self._format.tool_syntax
        triggers = syntax.triggers if syntax else ()
        if syntax and "" in triggers:
            yield from self._read_calls(syntax)
        markers = tuple(filter(None, triggers))
        while (yield from self._reader.read_until(markers, self._add_text, is_prose=True)) and syntax:
            yield from self._read_calls(syntax)

    def _read_calls(self, syntax: ToolSyntax) -> Reading[None]:
        held_characters = 0 if self._format.constrained_calls else HELD_CHARACTERS
        calls = CallReader(self._reader, syntax, self._format.tools, held_characters, self._message.add)
        try:
            yield from calls.read(self._end_call)
        except UnexpectedText:
            if not calls.open_call:
                self._add_text(self._reader.take_record())
            elif not self._is_cut:
                self._message.fail_call(calls.open_call)
        self._reader.take_record()

    def _end_call(self, call: Call) -> None:
        self._reader.take_record()
        self._message.end_call(call)

    def _add_text(self, text: str) -> None:
        if text:
            self._message.add(Delta("text", text))


class ReasoningParser:
    """Recovers tool calls at the end of unclosed reasoning, which Qwen3.5 produces in long agent loops.

    Calls in the reasoning are buffered. If more reasoning or the closing marker follows, they were only drafts.
    """

    def __init__(self, output_format: OutputFormat, message: Message) -> None:
        self._format = output_format
        self._message = message
        self._held_text: list[str] = []
        self._held_deltas: list[Delta] = []
        self._held_calls: list[Call] = []
        self._reader = TextReader()
        self._steps = self._read()

    def push(self, text: str) -> None:
        self._reader.unread += text
        next(self._steps, None)

    def finish(self, may_end_in_calls: bool) -> None:
        self._reader.ended = True
        next(self._steps, None)
        if not may_end_in_calls:
            self._add_reasoning("")
        for delta, call in zip(self._held_deltas, self._held_calls, strict=True):
            self._message.add(delta)
            self._message.end_call(call)

    def _read(self) -> Reading[None]:
        reader, syntax = self._reader, self._format.tool_syntax
        triggers = tuple(filter(None, syntax.triggers)) if syntax else ()
        while (yield from reader.read_until(triggers, self._add_reasoning, is_prose=True)) and syntax:
            calls = CallReader(reader, syntax, self._format.tools, inf, self._held_deltas.append)
            try:
                yield from calls.read(self._held_calls.append)
            except UnexpectedText:
                self._add_reasoning(reader.take_record())
            else:
                yield from reader.read_run(SPACE)
                self._held_text.append(reader.take_record())

    def _add_reasoning(self, text: str) -> None:
        """Emits reasoning text. Buffered calls before it were only drafts, so they are emitted as reasoning too."""
        if self._held_text or self._held_calls:
            text = "".join(self._held_text) + text
            self._held_text.clear()
            self._held_deltas.clear()
            self._held_calls.clear()
        if text:
            self._message.add(Delta("reasoning", text))

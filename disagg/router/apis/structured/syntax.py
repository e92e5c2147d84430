"""Declarative descriptions of how each model family writes tool calls and reasoning.

Each entry has three users: `output_parser` parses it, `grammars` enforces it, and `tool_prompt` writes it. The names
are vLLM's parser names. The planner validates them too, so this module imports nothing heavy.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self, TypeVar

from topology.errors import Refused


def write_json(value: Any) -> str:
    """JSON as models write it: with a space after each separator, and with non-ASCII text unescaped."""
    return json.dumps(value, ensure_ascii=False)


class Slot(Enum):
    """A part of a call that the model fills in."""

    NAME = auto()
    ARGUMENTS = auto()
    OBJECT = auto()  # the name and the arguments together, as one JSON object
    ID = auto()
    HEADER = auto()  # free text between the name and the arguments, which models vary


@dataclass(frozen=True, kw_only=True)
class Syntax:
    names: tuple[str, ...]
    evidence: tuple[str, ...]  # for auto-detection: a chat template that contains all of these uses this syntax


@dataclass(frozen=True, kw_only=True)
class ReasoningSyntax(Syntax):
    start: str
    end: str
    # For gpt-oss's Harmony format: the markers that open or close a channel. The first opens the final answer.
    channel_markers: tuple[str, ...] = ()

    @property
    def literals(self) -> list[str]:
        return [self.start, self.end, *self.channel_markers]


@dataclass(frozen=True, kw_only=True)
class ToolSyntax(Syntax):
    """Calls are written as: a trigger, `opening`, each `call` with a `separator` between two, and `closing`."""

    triggers: tuple[str, ...]  # text that starts a call, the canonical form first; "" if the output can open with one
    opening: str = ""
    call: tuple[str | Slot, ...] = (Slot.OBJECT,)
    separator: str = ""
    closing: str = ""
    arguments_key: str = "arguments"  # in Slot.OBJECT
    # For XML-style arguments: the text before a key, between the key and its value, and after the value.
    parameter: tuple[str, str, str] | None = None
    type_marks: tuple[str, str] = ("", "")  # the markers before a string value and a JSON value, if tags have types
    string_quote: str = ""  # for relaxed JSON with unquoted keys: the delimiter around each unescaped string
    header: str = ""  # the canonical text for Slot.HEADER
    parallel: bool = True  # whether the chat template accepts a message with several calls
    id_length: int | None = None  # the length of a call id, if the chat template requires one

    @property
    def literals(self) -> list[str]:
        in_call = [piece for piece in self.call if isinstance(piece, str)]
        in_call += [self.header, self.string_quote, *(self.parameter or ()), *self.type_marks]
        return [*self.triggers, self.opening, *in_call, self.separator, self.closing]

    def map_literals(self, change: Callable[[str], str]) -> Self:
        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, str) else value

        return replace(self, **{name: changed(value) for name, value in vars(self).items()})

    def spell_call(self, name: str) -> list[str | Slot]:
        """The `call` template with the tool's name filled in. Only the arguments and the id remain as slots."""
        filled: dict[str | Slot, list[str | Slot]] = {
            Slot.NAME: [name],
            Slot.HEADER: [self.header],
            Slot.OBJECT: [f'{{"name": "{name}", "{self.arguments_key}": ', Slot.ARGUMENTS, "}"],
        }
        return [part for piece in self.call for part in filled.get(piece, [piece])]


HERMES = ToolSyntax(  # also Qwen 2.5 and 3, SmolLM3 and Granite 4
    names=("hermes", "granite4"),
    evidence=("<tool_call>", '"arguments'),
    triggers=("<tool_call>",),
    call=("\n", Slot.OBJECT, "\n</tool_call>"),
    separator="\n<tool_call>",
)


def _dsml(name: str, block: str) -> ToolSyntax:
    return ToolSyntax(
        names=(name,),
        evidence=("｜DSML｜", f"{block}>"),
        triggers=(f"\n\n<｜DSML｜{block}>", f"<｜DSML｜{block}>"),
        opening="\n",
        call=('<｜DSML｜invoke name="', Slot.NAME, '">\n', Slot.ARGUMENTS, "</｜DSML｜invoke>\n"),
        closing=f"</｜DSML｜{block}>",
        parameter=('<｜DSML｜parameter name="', '"', "</｜DSML｜parameter>\n"),
        type_marks=(' string="true">', ' string="false">'),
    )


# Auto-detection takes the first entry that matches the chat template, so more specific entries come first.
TOOL_SYNTAXES = (
    ToolSyntax(
        names=("qwen3_coder", "qwen3_xml"),
        evidence=("<tool_call>", "<function=", "<parameter="),
        triggers=("<tool_call>",),
        call=("\n<function=", Slot.NAME, ">\n", Slot.ARGUMENTS, "</function>\n</tool_call>"),
        separator="\n<tool_call>",
        parameter=("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    ToolSyntax(
        names=("glm45",),
        evidence=("<tool_call>", "</arg_key>\n<arg_value>"),
        triggers=("<tool_call>",),
        call=(Slot.NAME, "\n", Slot.ARGUMENTS, "</tool_call>"),
        separator="\n<tool_call>",
        parameter=("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    ToolSyntax(
        names=("glm47",),
        evidence=("<tool_call>", "<arg_key>"),
        triggers=("<tool_call>",),
        call=(Slot.NAME, Slot.ARGUMENTS, "</tool_call>"),
        separator="<tool_call>",
        parameter=("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    HERMES,
    ToolSyntax(
        names=("minimax_m2",),
        evidence=("<minimax:tool_call>",),
        triggers=("<minimax:tool_call>",),
        opening="\n",
        call=('<invoke name="', Slot.NAME, '">\n', Slot.ARGUMENTS, "</invoke>\n"),
        closing="</minimax:tool_call>",
        parameter=('<parameter name="', '">', "</parameter>\n"),
    ),
    ToolSyntax(
        names=("gemma4",),
        evidence=("<|tool_call>call:",),
        triggers=("<|tool_call>",),
        call=("call:", Slot.NAME, Slot.ARGUMENTS, "<tool_call|>"),
        separator="<|tool_call>",
        string_quote='<|"|>',
    ),
    ToolSyntax(  # gpt-oss, whose call ends with a stop token
        names=("openai",),
        evidence=("<|channel|>commentary", "<|call|>"),
        triggers=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", "to=functions."),
        call=(Slot.NAME, Slot.HEADER, Slot.ARGUMENTS),
        header=" <|constrain|>json<|message|>",
        parallel=False,
    ),
    ToolSyntax(
        names=("granite",),
        evidence=("<|start_of_role|>", "<|tool_call|>"),
        triggers=("<|tool_call|>", "<tool_call>"),
        opening="[",
        separator=", ",
        closing="]",
    ),
    ToolSyntax(
        names=("llama3_json",),
        evidence=("ipython<|end_header_id|>", '"parameters"'),
        triggers=("", "<|python_tag|>"),
        separator="; ",
        arguments_key="parameters",
        parallel=False,
    ),
    ToolSyntax(  # Mistral Small 3.2
        names=("mistral",),
        evidence=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        triggers=("[TOOL_CALLS]",),
        call=(Slot.NAME, "[CALL_ID]", Slot.ID, "[ARGS]", Slot.ARGUMENTS),
        separator="[TOOL_CALLS]",
        id_length=9,
    ),
    ToolSyntax(  # later Mistral models
        names=("mistral",),
        evidence=("[TOOL_CALLS]", "[ARGS]"),
        triggers=("[TOOL_CALLS]",),
        call=(Slot.NAME, "[ARGS]", Slot.ARGUMENTS),
        separator="[TOOL_CALLS]",
    ),
    ToolSyntax(  # earlier Mistral models
        names=("mistral",),
        evidence=("[TOOL_CALLS]",),
        triggers=("[TOOL_CALLS]",),
        opening="[",
        separator=", ",
        closing="]",
        id_length=9,
    ),
    ToolSyntax(
        names=("deepseek_v3",),
        evidence=("<｜tool▁calls▁begin｜>", "```json"),
        triggers=("<｜tool▁calls▁begin｜>",),
        call=(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            Slot.NAME,
            "\n```json\n",
            Slot.ARGUMENTS,
            "\n```<｜tool▁call▁end｜>",
        ),
        separator="\n",
        closing="<｜tool▁calls▁end｜>",
    ),
    ToolSyntax(
        names=("deepseek_v31",),
        evidence=("<｜tool▁calls▁begin｜>",),
        triggers=("<｜tool▁calls▁begin｜>",),
        call=("<｜tool▁call▁begin｜>", Slot.NAME, "<｜tool▁sep｜>", Slot.ARGUMENTS, "<｜tool▁call▁end｜>"),
        closing="<｜tool▁calls▁end｜>",
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
)

THINK = ReasoningSyntax(
    names=("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "minimax_m2", "qwen3"),
    evidence=("think>",),
    start="<think>",
    end="</think>",
)

REASONING_SYNTAXES = (
    ReasoningSyntax(
        names=("openai_gptoss",),
        evidence=("<|channel|>analysis",),
        start="<|channel|>analysis<|message|>",
        end="<|end|><|start|>assistant",
        channel_markers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
        ),
    ),
    ReasoningSyntax(names=("gemma4",), evidence=("<|channel>",), start="<|channel>thought", end="<channel|>"),
    THINK,
    ReasoningSyntax(names=("mistral",), evidence=("[THINK]",), start="[THINK]", end="[/THINK]"),
)

TOOL_CALL_PARSERS = sorted({name for syntax in TOOL_SYNTAXES for name in syntax.names})
NO_PARSER = "none"  # leaves reasoning in `content`
REASONING_PARSERS = sorted({NO_PARSER, *(name for syntax in REASONING_SYNTAXES for name in syntax.names)})

SyntaxT = TypeVar("SyntaxT", bound=Syntax)


def find_syntax(syntaxes: Sequence[SyntaxT], name: str | None, chat_template: str) -> SyntaxT | None:
    """Finds a syntax by parser name, or else from the chat template. The template also breaks ties within a name."""
    if name == NO_PARSER:
        return None
    candidates = [syntax for syntax in syntaxes if name is None or name in syntax.names]
    if not candidates:
        raise Refused(f"The built-in engine has no parser named {name!r}.")
    source = chat_template.replace('\\"', '"')
    for syntax in candidates:
        if all(text in source for text in syntax.evidence):
            return syntax
    return candidates[-1] if name else None

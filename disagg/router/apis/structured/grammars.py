"""A request's schemas and tools as one llguidance grammar.

The grammar covers the whole answer, with its reasoning and the syntax of its calls. An engine knows nothing of those.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json, to_json

from disagg.router.apis.structured.options import ANY_OBJECT, Function, StructuredOutputs, is_string_schema
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.syntax import ReasoningSyntax, Slot, ToolSyntax, write_json
from disagg.router.errors import ApiError, Json

# Without a bound, a model that is kept from what it wants to write may write spaces until max_tokens.
JSON_WHITESPACE = r"[ \t\r\n]{1,32}"
ANY_TEXT = "/(?s:.*)/"
TEXT_THAT_IS_NO_CALL = r"/([^{\s](?s:.*))?/"
# What cannot be enforced where arguments are written as tags: on all of them together, and on a string.
OBJECT_KEYWORDS = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "minProperties",
    "maxProperties",
    "dependentRequired",
)
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
# How llguidance's errors begin, and the option of its own that gets past each.
WORKAROUNDS = {"Unknown format": "lenient", "Unimplemented keys": "lenient", "oneOf constraints": "coerce_one_of"}


@dataclass
class Constraint:
    """What an answer must be, after its reasoning."""

    answer: StructuredOutputs | None = None
    answer_param: str = ""  # the option that it came from
    functions: list[Function] = field(default_factory=list)  # those that it may call instead
    must_call: bool = False

    @property
    def param(self) -> str:
        """The option to blame."""
        return self.answer_param if self.answer else "tools"


class GrammarBuilder:
    """Writes one grammar. Its methods return expressions in Lark, and collect the rules and subgrammars those name."""

    def __init__(self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int]) -> None:
        self._tokenizer = tokenizer
        # To llguidance these have no text, so a grammar must name them by id.
        self._special_tokens = {text: id for text, id in added_tokens.items() if tokenizer.is_special_token(id)}
        self._rules: list[str] = []
        self._subgrammars: list[Json] = []
        self.checks: dict[str | None, bytes] = {}  # see Grammar.checks

    def build(self, constraint: Constraint, output_format: OutputFormat) -> str:
        syntax = output_format.tool_syntax
        channels = output_format.channel_markers
        final_channel = self._literal(channels[0]) if channels else ""
        options = []
        if constraint.answer and not constraint.must_call:
            options.append(f"{final_channel} {self._answer(constraint.answer, constraint.answer_param)}")
        if syntax and constraint.functions:
            triggers = syntax.triggers[:1] if channels else syntax.triggers
            openings = [self._literal(trigger) for trigger in triggers]
            if not constraint.answer and not constraint.must_call:  # any text may come alone
                text = TEXT_THAT_IS_NO_CALL if "" in triggers else ANY_TEXT
                options.append(f"{final_channel} {text}")
                if not channels:  # or before the calls
                    openings = [self._text_until(trigger, text) if trigger else "" for trigger in triggers]
            calls = self._calls(syntax, constraint.functions, output_format.parallel_calls)
            options += [f"{opening} {calls}" for opening in openings]

        start = f"({' | '.join(options)})"
        if output_format.reasoning:
            start = f"{self._reasoning(output_format.reasoning, output_format.starts_in_reasoning)} {start}"
        lark = "\n".join([f"start: {start}", *self._rules])
        grammar = to_json({"grammars": [{"lark_grammar": lark}, *self._subgrammars]}).decode()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some grammars fail only now
        _refuse_if(matcher.get_error(), constraint.param)
        return grammar

    def _reasoning(self, syntax: ReasoningSyntax, has_started: bool) -> str:
        rest = rf"{self._text_until(syntax.end, ANY_TEXT)} /\n{{1,2}}/?"
        return rest if has_started else rf"(/\n/? {self._literal(syntax.start)} {rest})?"

    def _answer(self, answer: StructuredOutputs, param: str) -> str:
        if answer.regex is not None:
            # With Unicode's \d, a model that would rather write a word picks the digits of rare scripts.
            lark = f"start: /{regex_to_lark(answer.regex, use_ascii='d')}/"
            return self._subgrammar({"lark_grammar": lark}, f"{param}.regex")
        if answer.choice is not None:
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(write_json, answer.choice))
            return self._subgrammar({"lark_grammar": lark}, f"{param}.choice")
        if answer.grammar is not None:
            try:
                lark = any_to_lark(answer.grammar)
            except Exception as error:  # it raises every kind
                raise ApiError(400, f"{param}.grammar is neither Lark nor GBNF: {error}", param) from None
            return self._subgrammar({"lark_grammar": lark}, f"{param}.grammar")

        schema = ANY_OBJECT if answer.json_ is None else answer.json_
        if isinstance(schema, str):
            schema = _parse_schema(schema, param)
        if answer.disable_any_whitespace:
            return self._json(schema, param, whitespace_flexible=False)
        return self._json(schema, param, whitespace_pattern=answer.whitespace_pattern or JSON_WHITESPACE)

    def _calls(self, syntax: ToolSyntax, functions: list[Function], parallel: bool) -> str:
        call = self._rule(" | ".join(self._call(syntax, function) for function in functions))
        more = f"({self._literal(syntax.separator)} {call})*" if parallel else ""
        return self._rule(f"{self._literal(syntax.opening)} {call} {more} {self._literal(syntax.closing)}")

    def _call(self, syntax: ToolSyntax, function: Function) -> str:
        parts = []
        # Literals are joined, as the lexer is greedy, and one name may begin with another.
        for is_literal, pieces in groupby(syntax.spell_call(function.name), lambda piece: isinstance(piece, str)):
            if is_literal:
                parts.append(self._literal("".join(map(str, pieces))))
            elif next(pieces) is Slot.ID:
                parts.append(f"/[A-Za-z0-9]{{{syntax.id_length}}}/")
            else:
                parts.append(self._arguments(syntax, function))
        return " ".join(parts)

    def _arguments(self, syntax: ToolSyntax, function: Function) -> str:
        """A tool that is not strict gets as much of its schema as can be enforced."""
        if syntax.parameter:
            return self._parameters(syntax.parameter, syntax.type_marks, function)
        return self._tool_json(function.parameters | ANY_OBJECT, function, fallback=ANY_OBJECT)

    def _parameters(self, tags: tuple[str, str, str], type_marks: tuple[str, str], function: Function) -> str:
        """Arguments as tags, in the order of the schema's properties."""
        before, between, after = tags
        string_mark, json_mark = type_marks
        schema = function.parameters
        for keyword in OBJECT_KEYWORDS:
            _refuse_in_tags(keyword, schema, function)
        properties = schema.get("properties")
        required = schema.get("required")
        definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        parts = []
        for name, value_schema in properties.items() if isinstance(properties, dict) else ():
            if is_string_schema(value_schema):
                mark = string_mark
                value = self._raw_string(value_schema, function, after)
            else:
                mark = json_mark
                value_schema = value_schema if isinstance(value_schema, dict) else {}
                value = f"{self._tool_json(definitions | value_schema, function, fallback={})} {self._literal(after)}"
            is_required = isinstance(required, list) and name in required
            parts.append(f"({self._literal(before + name + between + mark)} {value}){'' if is_required else '?'}")
        return " ".join(parts)

    def _raw_string(self, schema: Json, function: Function, end: str) -> str:
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and isinstance(choices, list):
            return f"({' | '.join(self._literal(f'{choice}{end}') for choice in choices)})"
        for keyword in STRING_KEYWORDS:
            _refuse_in_tags(keyword, schema, function)
        end_tag = end.strip()
        return f"{self._text_until(end_tag, ANY_TEXT)} {self._literal(end.partition(end_tag)[2])}"

    def _tool_json(self, schema: Json, function: Function, fallback: Json) -> str:
        param = f"tools.{function.name}"
        try:
            return self._json(schema, param, whitespace_pattern=JSON_WHITESPACE, lenient=not function.strict)
        except ApiError:
            if function.strict:
                raise
            return self._json(fallback, param, whitespace_pattern=JSON_WHITESPACE)

    def _json(self, schema: Json, param: str, **options: str | bool) -> str:
        clients_options = schema.get("x-guidance", {})
        if not isinstance(clients_options, dict):
            raise ApiError(400, f"{param}: x-guidance must be an object.", param)
        return self._subgrammar({"json_schema": schema | {"x-guidance": options | clients_options}}, param)

    def _subgrammar(self, subgrammar: Json, param: str) -> str:
        """It is checked by itself, so that an error names its source and quotes nothing of ours."""
        _refuse_if(LLMatcher.validate_grammar(to_json({"grammars": [subgrammar]}).decode(), self._tokenizer), param)
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append(subgrammar | {"name": name})
        return f"@{name}"

    def _text_until(self, marker: str, text: str) -> str:
        starts = [marker.index(token) for token in self._special_tokens if token in marker]
        if not starts:
            return self._rule(f"{text} {write_json(marker)}", "[lazy]")
        # A regex never matches a special token, so the text ends there. Any part of the marker before that token
        # must be in the text's lexeme, or the greedy lexer would consume it.
        before, rest = marker[: min(starts)], marker[min(starts) :]
        if before:
            text = self._rule(f"{text} {write_json(before)}", kind="LEXEME")
        return f"{text} {self._literal(rest)}"

    def _literal(self, text: str) -> str:
        present = [token for token in self._special_tokens if token in text]
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        ids = self._special_tokens
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else write_json(piece) for piece in pieces if piece)

    def _rule(self, expression: str, attributes: str = "", kind: str = "rule") -> str:
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def _parse_schema(text: str, param: str) -> Json:
    try:
        schema = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"{param}.json is not valid JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise ApiError(400, f"{param}.json must be a JSON object.", param)
    return schema


def _refuse_in_tags(keyword: str, schema: Json, function: Function) -> None:
    if function.strict and keyword in schema:
        _refuse_if(f"this model writes arguments as tags, which rules out {keyword}.", f"tools.{function.name}")


def _refuse_if(error: str, param: str) -> None:
    if not error:
        return
    message = f"{param} cannot be enforced: {error.strip()}"
    for start, option in WORKAROUNDS.items():
        if error.startswith(start):
            message += f'. To go on regardless, add "x-guidance": {{"{option}": true}} at the top of the schema.'
    raise ApiError(400, message, param.partition(".")[0])

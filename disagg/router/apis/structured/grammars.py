"""Builds one llguidance grammar from a request's schemas and tools.

The grammar covers the whole output, including reasoning and tool-call syntax, so engines need not know about either.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from disagg.router.apis.structured.options import ANY_OBJECT, Function, StructuredOutputs
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.schema.input_grammar import CustomInput
from disagg.router.apis.structured.schema.json_grammar import JSON_WHITESPACE, JsonGrammar
from disagg.router.apis.structured.schema.lark_writer import ANY_TEXT, LarkWriter, grammar_error, quote, refusal
from disagg.router.apis.structured.schema.tag_grammar import TagGrammar
from disagg.router.apis.structured.syntax import ReasoningSyntax, Slot, ToolSyntax
from disagg.router.errors import ApiError, Json

TEXT_THAT_IS_NO_CALL = r"/([^{\s](?s:.*))?/"
UNSATISFIABLE = "no {} satisfies the schema. Look for bounds, types or required properties that contradict each other."


@dataclass
class Constraint:
    """What the output must match after its reasoning."""

    answer: StructuredOutputs | None = None
    answer_param: str = ""  # the request field that `answer` came from
    functions: list[Function] = field(default_factory=list)  # the tools that the model may call instead
    must_call: bool = False

    @property
    def param(self) -> str:
        """The request field to name in an error."""
        return self.answer_param if self.answer else "tools"


class GrammarBuilder:
    """Builds a grammar from a Constraint. Its private methods return Lark expressions."""

    def __init__(self, tokenizer: LLTokenizer, added_tokens: Mapping[str, int]) -> None:
        self.checks: dict[str | None, bytes] = {}  # of the last grammar built; see Grammar.checks
        self.seconds = 0.0  # the CPU time that llguidance took to compile it
        self._tokenizer = tokenizer
        self._special_tokens = {text: id for text, id in added_tokens.items() if tokenizer.is_special_token(id)}
        self._lark = LarkWriter(self._special_tokens)

    def build(self, constraint: Constraint, output_format: OutputFormat) -> str:
        self.checks, self._lark = {}, LarkWriter(self._special_tokens)
        syntax = output_format.tool_syntax
        channels = output_format.channel_markers
        final_channel = self._lark.literal(channels[0]) if channels else ""
        options = []
        if constraint.answer and not constraint.must_call:
            options.append(f"{final_channel} {self._answer(constraint.answer, constraint.answer_param)}")
        if syntax and constraint.functions:
            triggers = syntax.triggers[:1] if channels else syntax.triggers
            openings = [self._lark.literal(trigger) for trigger in triggers]
            if not constraint.answer and not constraint.must_call:  # plain text with no call is allowed
                text = TEXT_THAT_IS_NO_CALL if "" in triggers else ANY_TEXT
                text = self._lark.without(filter(None, syntax.triggers), text)
                options.append(f"{final_channel} {text}")
                if not channels:  # and text may also precede the calls
                    openings = [self._lark.text_until(trigger, text) if trigger else "" for trigger in triggers]
            calls = self._calls(syntax, constraint.functions, output_format.parallel_calls)
            options += [f"{opening} {calls}" for opening in openings]

        start = f"({' | '.join(options)})"
        if output_format.reasoning:
            start = f"{self._reasoning(output_format.reasoning, output_format.starts_in_reasoning)} {start}"
        grammar = self._lark.finish(start)
        started = time.process_time()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some errors appear only with the first mask
        if matcher.is_error():
            raise refusal(constraint.param, matcher.get_error())
        self.seconds = time.process_time() - started
        return grammar

    def _reasoning(self, syntax: ReasoningSyntax, has_started: bool) -> str:
        rest = rf"{self._lark.text_until(syntax.end)} /\n{{1,2}}/?"
        return rest if has_started else rf"(/\n/? {self._lark.literal(syntax.start)} {rest})?"

    def _answer(self, answer: StructuredOutputs, param: str) -> str:
        if answer.regex is not None:
            # Restrict \d to ASCII. Otherwise a model that wants to write a word picks digits from rare scripts.
            lark = f"start: /{regex_to_lark(answer.regex, use_ascii='d')}/"
            return self._clients_grammar(lark, f"{param}.regex")
        if answer.choice is not None:
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(quote, answer.choice))
            return self._clients_grammar(lark, f"{param}.choice")
        if answer.grammar is not None:
            try:
                lark = any_to_lark(answer.grammar)
            except Exception as error:  # any_to_lark raises many exception types
                raise ApiError(400, f"{param}.grammar is neither Lark nor GBNF: {error}", param) from None
            return self._clients_grammar(lark, f"{param}.grammar")

        schema = ANY_OBJECT if answer.json_ is None else answer.json_
        if isinstance(schema, str):
            schema = _parse_schema(schema, param)
        whitespace = None if answer.disable_any_whitespace else answer.whitespace_pattern or JSON_WHITESPACE
        grammar = JsonGrammar(self._lark, schema, param, True, whitespace)
        value = grammar.value([grammar.finder.root])
        if value is None:
            raise refusal(param, UNSATISFIABLE.format("value"))
        self._add_check(None, grammar.check())
        return value

    def _calls(self, syntax: ToolSyntax, functions: list[Function], parallel: bool) -> str:
        call = self._lark.rule(" | ".join(self._call(syntax, function) for function in functions))
        more = f"({self._lark.literal(syntax.separator)} {call})*" if parallel else ""
        return self._lark.rule(
            f"{self._lark.literal(syntax.opening)} {call} {more} {self._lark.literal(syntax.closing)}"
        )

    def _call(self, syntax: ToolSyntax, function: Function) -> str:
        parts = []
        # Merge adjacent literals, since the lexer is greedy and one tool's name may be a prefix of another's.
        for is_literal, pieces in groupby(syntax.spell_call(function.name), lambda piece: isinstance(piece, str)):
            if is_literal:
                parts.append(self._lark.literal("".join(map(str, pieces))))
            elif next(pieces) is Slot.ID:
                parts.append(f"/[A-Za-z0-9]{{{syntax.id_length}}}/")
            else:
                parts.append(self._arguments(syntax, function))
        return " ".join(parts)

    def _arguments(self, syntax: ToolSyntax, function: Function) -> str:
        param = f"tools.{function.name}"
        if function.input_grammar:
            custom = CustomInput(self._lark, function.input_grammar, param)
            arguments = custom.arguments(syntax)
            self._add_check(function.name, custom.check)
            return arguments
        grammar = JsonGrammar(self._lark, function.parameters, param, function.strict)
        if syntax.parameter:
            expression = TagGrammar(self._lark, syntax, grammar, function.parameter_types()).arguments()
        else:
            expression = grammar.value([grammar.finder.root, ANY_OBJECT])
        if expression is not None:
            self._add_check(function.name, grammar.check())
            return self._lark.rule(expression)
        if function.strict:
            raise refusal(param, UNSATISFIABLE.format("object"))
        # A non-strict tool with an unsatisfiable schema must not fail the request. Allow any object, and check later.
        arguments = self._arguments(syntax, function.model_copy(update={"parameters": ANY_OBJECT}))
        grammar.finder.needs_check()
        self._add_check(function.name, grammar.check())
        return arguments

    def _add_check(self, name: str | None, check: bytes | None) -> None:
        if check:
            self.checks[name] = check

    def _clients_grammar(self, lark: str, param: str) -> str:
        if error := grammar_error({"lark_grammar": lark}, self._tokenizer):
            raise refusal(param, error)
        return self._lark.subgrammar({"lark_grammar": lark})


def _parse_schema(text: str, param: str) -> Json:
    try:
        schema = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"{param}.json is not valid JSON: {error}.", param) from None
    if not isinstance(schema, dict):
        raise ApiError(400, f"{param}.json must be a JSON object.", param)
    return schema

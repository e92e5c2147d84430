"""Collects the rules, terminals and subgrammars of one llguidance grammar.

The methods take and return Lark expressions. llguidance's lexer is greedy and never backtracks, so alternatives that
share a prefix must be in the same terminal.
"""

import random
import re
import string
from collections.abc import Iterable, Mapping
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from pydantic_core import to_json

from disagg.router.apis.structured.syntax import write_json
from disagg.router.errors import ApiError, Json

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = r"/[^\s\S]/"
# Use this to end a negated regex: llguidance sees at once that its complement is empty, but must search for ANY_TEXT's.
ANY_BYTES = f"(~{NO_TEXT})"
TRIAL_TEXTS, TRIAL_LENGTH = 3, 32
TRIAL_FUEL = LLParserLimits().step_lexer_fuel // 4  # a real vocabulary needs more fuel than the byte tokenizer
PUNCTUATION = string.punctuation.encode()
TERMINAL_NAME = re.compile(r"T\d+")
DEFINED_NAME = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|\b((?:T|rule)\d+)\b')  # skips strings and regexes


class LarkWriter:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens  # llguidance gives these no text, so grammars refer to them by id
        self._definitions: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}
        self._trials: dict[str, bool | None] = {}
        self._subgrammars: list[Json] = []

    def finish(self, start: str) -> str:
        return to_json({"grammars": [{"lark_grammar": self.as_lark(start)}, *self._subgrammars]}).decode()

    def as_lark(self, start: str) -> str:
        """The grammar's source, with only the definitions reachable from `start`. Others may be invalid attempts."""
        needed: dict[str, str] = {}
        pending = DEFINED_NAME.findall(start)
        while pending:
            name = pending.pop()
            if name in self._definitions and name not in needed:
                needed[name] = self._definitions[name]
                pending += DEFINED_NAME.findall(needed[name])
        return "\n".join([f"start: {start}", *needed.values()])

    def reserve(self, prefix: str = "rule") -> str:
        """Reserves a name to `define` later, so that a rule can refer to itself."""
        name = f"{prefix}{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def define(self, name: str, expression: str, attributes: str = "") -> None:
        self._definitions[name] = f"{name}{attributes}: {expression}"

    def rule(self, expression: str, attributes: str = "") -> str:
        return self._named("rule", expression, attributes)

    def terminal(self, expression: str) -> str:
        return expression if TERMINAL_NAME.fullmatch(expression) else self._named("T", expression, "")

    def any_terminal(self, options: Iterable[str | None]) -> str | None:
        """The union of the options. Throughout this package, None is the expression that matches nothing."""
        expression = " | ".join(filter(None, options))
        return self.terminal(expression) if expression else None

    def subgrammar(self, subgrammar: Json) -> str:
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append(subgrammar | {"name": name})
        return f"@{name}"

    def matches_something(self, terminal: str) -> bool | None:
        """Whether the terminal matches any text. None if llguidance cannot compile it, or is too slow on it.

        An intersection may exceed llguidance's limits only partway through an answer, so a few random texts are tried.
        """
        if terminal not in self._trials:
            self._trials[terminal] = self._try_out(terminal)
        return self._trials[terminal]

    def literal(self, text: str) -> str:
        return " ".join(self._token(piece) or quote(piece) for piece in self._split(text) if piece)

    def between(self, before: str, terminal: str, after: str) -> str:
        """`before`, the terminal, then `after`. Adjacent text joins the terminal's lexeme, up to any special token."""
        *head, joined_before = self._split(before)
        joined_after, *tail = self._split(after)
        lexeme = self.terminal(f"{quote(joined_before)} {terminal} {quote(joined_after)}")
        return f"{self.literal(''.join(head))} {lexeme} {self.literal(''.join(tail))}"

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        if len(self._split(marker)) == 1:
            return self.rule(f"{text} {quote(marker)}", "[lazy]")
        # The marker contains a special token, which no regex can match, so the text stops there by itself.
        return self.between("", self.without([marker]) if text == ANY_TEXT else text, marker)

    def without(self, markers: Iterable[str], text: str = ANY_TEXT) -> str:
        """`text` that contains no marker, not even spelled in ordinary tokens, since the parser would act on that."""
        return self.terminal(f"{text} & ~({ANY_TEXT} ({' | '.join(map(quote, markers))}) {ANY_BYTES})")

    def begins_with_special_token(self, text: str) -> bool:
        return not self._split(text)[0]

    def _try_out(self, terminal: str) -> bool | None:
        framed = self.terminal(f'"<" {terminal} ">"')
        grammar = self.as_lark(f'{framed} | "!"')
        matcher = byte_matcher(grammar, TRIAL_FUEL)
        if not matcher.compute_logit_bias()[ord("<")]:
            return None if matcher.is_error() else False
        rng = random.Random(0)
        for _ in range(TRIAL_TEXTS if " & " in grammar else 0):
            trial = matcher.deep_copy()
            trial.consume_token(ord("<"))
            for _ in range(TRIAL_LENGTH):
                mask = trial.compute_logit_bias()
                if trial.is_error():
                    return None
                # Favour punctuation, since it is what advances most patterns to their next part.
                punctuation = [byte for byte in PUNCTUATION if mask[byte]]
                allowed = punctuation if punctuation and rng.random() < 0.3 else [b for b in range(128) if mask[b]]
                if not allowed:
                    break
                trial.consume_token(rng.choice(allowed))
        return True

    def _split(self, text: str) -> list[str]:
        """Splits into alternating text and special tokens. The first and last pieces are text, and may be empty."""
        present = [token for token in self._special_tokens if token in text]
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

    def _token(self, piece: str) -> str | None:
        return f"<[{self._special_tokens[piece]}]>" if piece in self._special_tokens else None

    def _named(self, prefix: str, expression: str, attributes: str) -> str:
        key = (prefix, expression, attributes)
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key], expression, attributes)
        return self._names[key]


def quote(text: str) -> str:
    """A Lark literal of ordinary text."""
    return write_json(text).replace("\x7f", r"\u007f")


def byte_matcher(grammar: str, fuel: int | None = None) -> LLMatcher:
    """A matcher whose token ids are byte values, to test a grammar without a model's vocabulary."""
    limits = LLParserLimits(step_lexer_fuel=fuel, verbose_errors=False)
    return LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=limits)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def grammar_error(subgrammar: Json, tokenizer: LLTokenizer | None = None) -> str:
    """Validates a client's grammar alone, so that errors do not quote our rules. Returns "" if it is valid."""
    return LLMatcher.validate_grammar(to_json({"grammars": [subgrammar]}).decode(), tokenizer)


def refusal(param: str, cause: str) -> ApiError:
    return ApiError(400, f"{param} cannot be enforced: {cause.strip()}", param.partition(".")[0])

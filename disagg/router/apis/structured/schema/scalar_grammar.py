"""Lark terminals for the strings, numbers and constants of a Shape (see shapes.py)."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from disagg.router.apis.structured.schema.formats import format_regex
from disagg.router.apis.structured.schema.lark_writer import NO_TEXT, LarkWriter, grammar_error, quote
from disagg.router.apis.structured.schema.number_ranges import Bound, integer_regex, number_regex
from disagg.router.apis.structured.schema.regex_syntax import UnreadableRegex, parse_regex, without_look_aheads
from disagg.router.apis.structured.schema.regex_terminals import RegexTerminals
from disagg.router.apis.structured.schema.shapes import Shape, ShapeFinder
from disagg.router.apis.structured.syntax import write_json
from disagg.router.errors import Json

STRING_KEYWORDS = ("const", "enum", "not", "pattern", "format", "minLength", "maxLength")
LARGEST_INTEGER_MULTIPLE = 2**63 - 1024  # llguidance keeps bounds as doubles, and then casts them to 64 bits
MULTIPLE_DIGITS = 12  # for a fractional multipleOf: validators divide doubles, which fails with more digits


class ScalarGrammar:
    def __init__(self, lark: LarkWriter, finder: ShapeFinder) -> None:
        self.in_json = RegexTerminals(lark, True, finder.needs_check)
        self.raw = RegexTerminals(lark, False, finder.needs_check)
        self._lark = lark
        self._finder = finder

    def text(self, shape: Shape, spelling: RegexTerminals) -> str | None:
        """The shape's strings, without quotes."""
        if "string" not in shape.kinds:
            return None
        if (constants := self._finder.constants(shape)) is not None:
            return self._lark.any_terminal(spelling.literal(each) for each in constants if isinstance(each, str))
        least, most = shape.at_least("minLength"), shape.at_most("maxLength")
        if most is not None and least > most:
            return None
        conditions = [self.matching(pattern, spelling) for pattern in shape.each("pattern")]
        for excluded in shape.each("not"):
            conditions.append(self._excluding(excluded, spelling))
        text = self.narrowed(spelling.of_length(least, most), conditions)
        for name in shape.each("format"):
            if text and (pattern := format_regex(name, most)):
                # If a pattern contradicts the format, as zod's time with no zone does, ignore the format.
                formatted = spelling.whole(parse_regex(pattern))
                text = formatted if text == spelling.of_length() else self.narrowed(text, [formatted]) or text
        return text

    def matching(self, pattern: str, spelling: RegexTerminals, is_negated: bool = False) -> str | None:
        """A condition for `narrowed`, or None if the pattern is left to the final check."""
        try:
            tree = parse_regex(pattern)
            found = spelling.containing(tree, is_negated) or NO_TEXT
            if not is_negated and self._lark.matches_something(found) is None:  # too complex: drop the look-aheads
                self._finder.needs_check()
                found = spelling.containing(without_look_aheads(tree)) or NO_TEXT
        except UnreadableRegex:
            self._finder.needs_check()
            return None
        return f"~{found}" if is_negated else found

    def narrowed(self, text: str, conditions: Sequence[str | None]) -> str | None:
        """Intersects `text` with the conditions. Those that llguidance cannot compile are left to the final check."""
        for condition in filter(None, conditions):
            is_free = text in (self.raw.of_length(), self.in_json.of_length()) and not condition.startswith("~")
            candidate = self._lark.terminal(condition if is_free else f"{text} & {condition}")
            outcome = self._lark.matches_something(candidate)
            if outcome is None:
                self._finder.needs_check()
            elif not outcome:
                return None
            else:
                text = candidate
        return text

    def others(self, shape: Shape, kinds: frozenset[str]) -> tuple[list[str], list[str]]:
        """The shape's nulls, booleans and numbers, as (terminals, rules). Only multipleOf may need a rule."""
        candidates: list[Any] = [None] * ("null" in kinds) + [True, False] * ("boolean" in kinds)
        allowed = [each for each in candidates if not any(self._finder.accepts(no, each) for no in shape.each("not"))]
        terminals = [quote(write_json(each)) for each in allowed]
        if "integer" not in kinds:
            return terminals, []
        if any(not _is_about_strings(excluded) for excluded in shape.each("not")):
            self._finder.needs_check()
        is_integer = "number" not in kinds
        low, high = bounds_of(shape, is_integer)
        pattern = (integer_regex if is_integer else number_regex)(low, high)
        steps = [step for step in shape.each("multipleOf") if not (is_integer and 1 % Fraction(repr(step)) == 0)]
        places = [Decimal(repr(step)).normalize().as_tuple() for step in steps]
        if pattern and len(steps) == 1 and steps[0] < 1 and places[0].digits == (1,):  # such as 0.01
            decimals = -int(places[0].exponent)
            digits = max(MULTIPLE_DIGITS - decimals, *(len(str(int(bound or 0))) + 1 for bound in (low, high)))
            return [*terminals, rf"(/{pattern}/ & /-?[0-9]{{1,{digits}}}(\.[0-9]{{1,{decimals}}})?/)"], []
        if pattern and steps:
            multiples = _multiples(steps, low, high, is_integer)
            error = grammar_error({"json_schema": multiples})
            if not error:
                return terminals, [self._lark.subgrammar({"json_schema": multiples})]
            self._finder.needs_check()
        return [*terminals, f"/{pattern}/"] if pattern else terminals, []

    def _excluding(self, excluded: Json, spelling: RegexTerminals) -> str | None:
        if excluded.keys() == {"pattern"}:
            return self.matching(excluded["pattern"], spelling, is_negated=True)
        if (values := _listed(excluded)) is None:
            self._finder.needs_check()
            return None
        texts = self._lark.any_terminal(spelling.literal(each) for each in values if isinstance(each, str))
        return texts and f"~{texts}"


def bounds_of(shape: Shape, is_integer: bool) -> tuple[Bound, Bound]:
    """Inclusive bounds. An exclusive one moves to the next double, since a closer decimal would round onto it."""

    def after(bound: float, direction: int) -> float:
        if is_integer:
            return math.floor(bound) + 1 if direction > 0 else math.ceil(bound) - 1
        following = math.nextafter(bound, direction * math.inf)
        return following if math.isfinite(following) else int(bound) + direction

    lows = [*shape.each("minimum"), *(after(bound, 1) for bound in shape.each("exclusiveMinimum"))]
    highs = [*shape.each("maximum"), *(after(bound, -1) for bound in shape.each("exclusiveMaximum"))]
    return max(lows, default=None), min(highs, default=None)


def _multiples(steps: list[float], low: Bound, high: Bound, is_integer: bool) -> Json:
    """A schema for llguidance's own JSON compiler, since Lark cannot express multipleOf."""
    limit = LARGEST_INTEGER_MULTIPLE if is_integer else math.ceil(max(steps) * 10**MULTIPLE_DIGITS)
    schema: Json = {"type": "integer" if is_integer else "number", "allOf": [{"multipleOf": step} for step in steps]}
    # Bounds very close to zero have too many digits for llguidance. Moving them out to half a step loses no multiple.
    low, high = (math.copysign(min(steps) / 2, x) if x and abs(x) < min(steps) / 2 else x for x in (low, high))
    schema["minimum"] = -limit if low is None else low
    schema["maximum"] = limit if high is None else high
    return schema | {"x-guidance": {"whitespace_flexible": False}}


def _listed(schema: Json) -> list[Any] | None:
    if schema.keys() == {"const"}:
        return [schema["const"]]
    return schema["enum"] if schema.keys() == {"enum"} else None


def _is_about_strings(excluded: Json) -> bool:
    values = _listed(excluded)
    return values is not None and all(isinstance(each, str) for each in values)

"""Compiles a JSON schema to Lark rules.

llguidance's own JSON compiler rejects a whole schema for one unsupported keyword, has no look-aheads, and cannot limit
the length of a number. This one enforces what it can, and records when the answer needs a final check.
"""

import json
import math
from itertools import combinations
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from disagg.router.apis.structured.schema.cleaning import Schema, clean_schema
from disagg.router.apis.structured.schema.final_check import property_schemas, schema_check
from disagg.router.apis.structured.schema.lark_writer import NO_TEXT, LarkWriter, grammar_error, quote, refusal
from disagg.router.apis.structured.schema.parameter_types import TYPE_NAMES, kind_of
from disagg.router.apis.structured.schema.regex_terminals import RegexTerminals
from disagg.router.apis.structured.schema.scalar_grammar import ScalarGrammar, bounds_of
from disagg.router.apis.structured.schema.shapes import Shape, ShapeFinder
from disagg.router.apis.structured.syntax import write_json
from disagg.router.errors import ApiError, Json

# Whitespace is bounded, since a model that is blocked from what it wants to write may emit spaces until max_tokens.
JSON_WHITESPACE = r"[ \t\r\n]{1,32}"
MAX_UNIQUE_VALUES = 64  # for uniqueItems: llguidance's parametric rules have 64 bits to track the items used
MAX_OVERLAPPING_PATTERNS = 3  # with more patternProperties, a key may match only one of them


class Member(NamedTuple):
    name: str
    schemas: list[Schema]
    is_required: bool


class JsonGrammar:
    def __init__(
        self, lark: LarkWriter, schema: Json, param: str, is_strict: bool, whitespace: str | None = JSON_WHITESPACE
    ) -> None:
        options = schema.get("x-guidance", {})
        if not isinstance(options, dict):
            raise ApiError(400, f"{param}: x-guidance must be an object.", param)
        self.finder = ShapeFinder(clean_schema(schema, param, is_strict), bool(options.get("coerce_one_of")))
        self.scalars = ScalarGrammar(lark, self.finder)
        self._lark = lark
        self._is_lenient = bool(options.get("lenient"))
        self._rules: dict[str, str | None] = {}

        if options.get("whitespace_flexible") is False:
            whitespace = None
        whitespace = options.get("whitespace_pattern") or whitespace
        space = f"{_clients_regex(whitespace, param)}?" if whitespace else ""
        self._comma = lark.terminal(f"{space} {_clients_regex(options.get('item_separator', ','), param)} {space}")
        self._colon = lark.terminal(f"{space} {_clients_regex(options.get('key_separator', ':'), param)} {space}")
        self._brackets = {
            pair: (lark.terminal(f'"{pair[0]}" {space}'), lark.terminal(f'{space} "{pair[1]}"'))
            for pair in ("[]", "{}")
        }

    def check(self) -> bytes | None:
        """The final check to run on the answer, or None if none is needed. Call this after writing all rules."""
        return None if self.finder.is_exact or self._is_lenient else schema_check(self.finder.root)

    def value(self, schemas: list[Schema]) -> str | None:
        """A rule for the values that satisfy all the schemas, or None if there are none."""
        distinct = {json.dumps(schema): schema for schema in schemas if schema is not True and schema != {}}
        key = "".join(distinct)
        if key not in self._rules:
            name = self._rules[key] = self._lark.reserve()
            terminals: list[str] = []
            rules: list[str] = []
            for shape in self.finder.shapes(list(distinct.values())):
                if text := self.scalars.text(shape, self.scalars.in_json):
                    terminals.append(self.scalars.in_json.quoted(text))
                more_terminals, more_rules = self.other_than_text(shape, TYPE_NAMES)
                terminals += more_terminals
                rules += more_rules
            expression = " | ".join(filter(None, [self._lark.any_terminal(terminals), *rules]))
            self._lark.define(name, expression or NO_TEXT)
            self._rules[key] = name if expression else None
        return self._rules[key]

    def other_than_text(self, shape: Shape, kinds: frozenset[str]) -> tuple[list[str], list[str]]:
        """The terminals and the rules for the shape's values of these kinds, except strings."""
        if (constants := self.finder.constants(shape)) is not None:
            constants = [each for each in constants if kind_of(each) in kinds - {"string"}]
            terminals = [self._constant(each) for each in constants if not isinstance(each, list | dict)]
            return terminals, [self._constant(each) for each in constants if isinstance(each, list | dict)]
        kinds &= shape.kinds
        terminals, rules = self.scalars.others(shape, kinds)
        if kinds & {"array", "object"} and shape.each("not"):
            self.finder.needs_check()
        containers = [
            build(shape) for kind, build in (("array", self._array), ("object", self._object)) if kind in kinds
        ]
        return terminals, [*rules, *filter(None, containers)]

    def members(self, shape: Shape) -> list[Member]:
        """The properties that an object of this shape names, in the schema's order."""
        required, members = set(shape.required), []
        for name in dict.fromkeys([*shape.declared, *shape.required]):
            schemas = [schema for part in shape.parts for schema in property_schemas(part, name)]
            if not all(self.finder.accepts(names, name) for names in shape.each("propertyNames")):
                schemas = [False]
            members.append(Member(name, schemas, name in required))
        return members

    def other_members(self, shape: Shape, taken: list[str], spelling: RegexTerminals) -> list[tuple[str, list[Schema]]]:
        """For the properties that the shape does not name: pairs of a terminal for the keys and the value's schemas."""
        patterns = list(dict.fromkeys(key for each in shape.each("patternProperties") for key in each))
        most = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
        # For a dict with patterned keys, pydantic emits only patternProperties, yet rejects keys that do not match.
        least = 1 if patterns and not shape.each("properties") and not shape.each("additionalProperties") else 0
        if shape.each("unevaluatedProperties"):
            self.finder.needs_check()
        found = []
        for matched in (each for count in range(least, most + 1) for each in combinations(patterns, count)):
            schemas: list[Schema] = []
            for part in shape.parts:
                by_pattern = [each for key, each in part.get("patternProperties", {}).items() if key in matched]
                schemas += by_pattern or [part.get("additionalProperties", True)]
            if not matched and not shape.each("additionalProperties"):
                schemas += shape.each("unevaluatedProperties")
            if any(schema is False for schema in schemas):
                continue
            names = self.finder.shapes(shape.each("propertyNames"))
            keys = self._lark.any_terminal(self.scalars.text(each, spelling) for each in names)
            conditions = [self.scalars.matching(key, spelling, is_negated=key not in matched) for key in patterns]
            if keys and taken:
                untaken = f"~{self._lark.any_terminal(map(spelling.literal, taken))}"
                if keys == spelling.of_length():  # keys are unconstrained, so the result cannot be empty
                    keys = self._lark.terminal(f"{keys} & {untaken}")
                else:
                    conditions.append(untaken)
            if keys := keys and self.scalars.narrowed(keys, conditions):
                found.append((keys, schemas))
        return found

    def _object(self, shape: Shape) -> str | None:
        members = self.members(shape)
        items = []
        for name, schemas, is_required in members:
            if value := self.value(schemas):
                items.append((f"{quote(write_json(name))} {self._colon} {value}", is_required))
            elif is_required:
                return None
        num_required = sum(is_required for _, is_required in items)
        least, most = max(shape.at_least("minProperties") - num_required, 0), shape.at_most("maxProperties")
        most = None if most is None else most - num_required  # both now count the members that are not required
        if most is not None and most < least:
            return None
        others = [
            f"{self.scalars.in_json.quoted(keys)} {self._colon} {value}"
            for keys, schemas in self.other_members(shape, [each.name for each in members], self.scalars.in_json)
            if (value := self.value(schemas))
        ]
        num_optional = len(items) - num_required
        if least > num_optional and not others:
            return None
        # The rules cannot enforce these property counts: a key may be repeated, and optional members are not counted.
        if least > 1 or (
            num_optional and ((least and num_required) or (most is not None and (others or most < num_optional)))
        ):
            self.finder.needs_check()
        if others and most != 0:
            count = 0 if num_optional else least
            items.append((self._repeated(self._lark.rule(" | ".join(others)), count, most), count > 0))
        return self._enclosed("{}", items, least > 0)

    def _array(self, shape: Shape) -> str | None:
        least, most = shape.at_least("minItems"), shape.at_most("maxItems")
        if shape.each("contains") or shape.each("unevaluatedItems"):
            self.finder.needs_check()
        leading: list[str] = []
        rest = self.value(shape.each("items") or shape.each("unevaluatedItems"))
        for index in range(max(map(len, shape.each("prefixItems")), default=0)):
            item = self.value([_item_schema(part, index) for part in shape.parts])
            if item is None or len(leading) == most:
                rest = None
                break
            leading.append(item)
        if rest is None:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            return None
        if leading and not shape.each("minItems"):  # zod 4.1 omits a tuple's length, yet rejects other lengths
            least = len(leading)
            if most is None and not any(map(shape.each, ("items", "unevaluatedItems", "contains"))):
                most = least
        if any(shape.each("uniqueItems")) and (most is None or most > 1):
            values = None if leading else self._few_values(shape.each("items"))
            if values is not None:
                return self._unique_items(values, least, most)
            self.finder.needs_check()

        if rest and most != len(leading):
            leading.append(self._repeated(rest, least - len(leading), None if most is None else most - len(leading)))
        required, optional = leading[: max(least, 1)], leading[max(least, 1) :]
        tail = ""
        for item in reversed(optional):
            tail = f"{self._lark.rule(f'{self._comma} {item} {tail}')}?"
        items = [(f"{f' {self._comma} '.join(required)} {tail}", least > 0)] if leading else []
        return self._enclosed("[]", items, False)

    def _few_values(self, schemas: list[Schema]) -> list[str] | None:
        """Expressions for all values that the schemas allow, or None if there are more than MAX_UNIQUE_VALUES."""
        values: list[Any] = []
        for shape in self.finder.shapes(schemas):
            listed = self.finder.constants(shape)
            if listed is None:
                low, high = bounds_of(shape, is_integer=True) if "integer" in shape.kinds else (1, 0)
                if shape.kinds - {"null", "boolean", "integer"} or low is None or high is None:
                    return None
                if high - low > MAX_UNIQUE_VALUES:
                    return None
                candidates = [None, True, False, *range(math.ceil(low), math.floor(high) + 1)]
                listed = self.finder.constants(Shape(({"enum": candidates}, *shape.parts)))
            values += listed or []
        values = self.finder.constants(Shape(({"enum": values},))) or []  # without duplicates
        return list(map(self._constant, values)) if len(values) <= MAX_UNIQUE_VALUES else None

    def _unique_items(self, values: list[str], least: int, most: int | None) -> str | None:
        """An array of distinct values, using parametric rules with one bit for each value already written."""
        if least > len(values):
            return None
        item, rest = self._lark.reserve(), self._lark.reserve()
        options = [f"{value} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, value in enumerate(values)]
        self._lark.define(item, "\n | ".join(options), "::_")
        most = len(values) if most is None else min(most, len(values))
        opening, closing = self._brackets["[]"]
        more = f"{self._comma} {item}::_ %if bit_count_lt(_, {most})"
        self._lark.define(rest, f"{closing} %if bit_count_ge(_, {least})\n | {more}", "::_")
        return self._lark.rule(f"{opening} {item}::0x0" + ("" if least else f" | {opening} {closing}"))

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return self._enclosed("[]", [(self._constant(each), True) for each in value], False)
        if isinstance(value, dict):
            items = [
                (f"{self._constant(key)} {self._colon} {self._constant(each)}", True) for key, each in value.items()
            ]
            return self._enclosed("{}", items, False)
        if isinstance(value, float) and value.is_integer():  # allow both 1.0 and 1, which validate alike
            return f'({quote(write_json(value))} | "{int(value)}")'
        return quote(write_json(value))

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        """A comma-separated list of `item`, with at least one element."""
        if most == 1:
            return item
        return f"{item} ({self._comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"

    def _enclosed(self, brackets: str, items: list[tuple[str, bool]], needs_one: bool) -> str:
        opening, closing = self._brackets[brackets]
        if not items:
            return f"{opening} {closing}"
        inside, is_required = self._some_of(items)
        return self._lark.rule(f"{opening} ({inside}){'' if is_required or needs_one else '?'} {closing}")

    def _some_of(self, items: list[tuple[str, bool]]) -> tuple[str, bool]:
        """A comma-separated, non-empty subsequence of `items` with all required ones, and whether any is required.

        Splitting in halves keeps the rules shallow. A chain of one rule per item would overflow llguidance's stack.
        """
        if len(items) == 1:
            return items[0]
        left, needs_left = self._some_of(items[: len(items) // 2])
        right, needs_right = self._some_of(items[len(items) // 2 :])
        expression = f"{left} {self._comma} {right}" if needs_right else f"{left} ({self._comma} {right})?"
        return self._lark.rule(expression if needs_left else f"{expression} | {right}"), needs_left or needs_right


def _item_schema(schema: Json, index: int) -> Schema:
    leading = schema.get("prefixItems", [])
    found: Schema = leading[index] if index < len(leading) else schema.get("items", True)
    return found


def _clients_regex(pattern: Any, param: str) -> str:
    terminal = f"/{regex_to_lark(str(pattern), use_ascii='d')}/"
    if pattern not in (JSON_WHITESPACE, ",", ":") and (error := grammar_error({"lark_grammar": f"start: {terminal}"})):
        raise refusal(param, error)
    return terminal

"""Infers the JSON types of each tool parameter, so that untyped XML-style arguments can be converted to JSON.

This runs in the router process, on unvalidated schemas. So it visits each subschema once, never runs a client's regex,
and allows every type when in doubt.
"""

from dataclasses import dataclass, field
from functools import reduce
from math import inf
from typing import Any, NamedTuple
from urllib.parse import unquote

from disagg.router.errors import Json

# A "kind" is a JSON type name, except that "number" means non-integers only. That lets sets of kinds be intersected.
TYPE_NAMES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
NUMERIC = frozenset({"integer", "number"})
BOUNDS = frozenset({"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"})
NARROWING_KEYWORDS = frozenset({"const", "enum", "$ref", "allOf", "anyOf", "oneOf", "nullable"})
MAX_DEPTH = 64  # of $refs and combinators
MAX_LOOKALIKES = 64
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def kinds_named(names: Any) -> frozenset[str]:
    """What a `type` keyword allows."""
    kinds = frozenset(str(name) for name in (names if isinstance(names, list) else [names]))
    if not kinds <= TYPE_NAMES:
        return TYPE_NAMES
    return kinds | {"integer"} if "number" in kinds else kinds


def kind_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return kinds.get(type(value), "object")


class ValueType(NamedTuple):
    kinds: frozenset[str] = TYPE_NAMES
    lookalikes: frozenset[str] = frozenset()  # enum strings that would parse as other types, such as "1" or "None"
    low: float = -inf  # the range of its numbers
    high: float = inf

    def allows(self, value: Any) -> bool:
        kind = kind_of(value)
        return kind in self.kinds and (kind not in ("integer", "number") or self.low <= value <= self.high)

    def either(self, other: "ValueType") -> "ValueType":
        a = self if self.kinds & NUMERIC else other  # the range of a type without numbers means nothing
        b = other if other.kinds & NUMERIC else a
        low, high = min(a.low, b.low), max(a.high, b.high)
        return ValueType(self.kinds | other.kinds, self._lookalikes_with(other), low, high)

    def both(self, other: "ValueType") -> "ValueType":
        if self == ANY_VALUE:
            return other
        low, high = max(self.low, other.low), min(self.high, other.high)
        return ValueType(self.kinds & other.kinds, self._lookalikes_with(other), low, high)

    def _lookalikes_with(self, other: "ValueType") -> frozenset[str]:
        return self.lookalikes | other.lookalikes if len(self.lookalikes) < MAX_LOOKALIKES else self.lookalikes


ANY_VALUE = ValueType()
NO_VALUE = ValueType(frozenset())
TEXT = ValueType(frozenset({"string"}))


@dataclass(frozen=True)
class ParameterTypes:
    named: dict[str, ValueType] = field(default_factory=dict)
    other: ValueType = ANY_VALUE

    def of(self, name: str) -> ValueType:
        return self.named.get(name, self.other)


def find_parameter_types(schema: Json) -> ParameterTypes:
    finder = _TypeFinder(schema)
    certain: dict[str, ValueType] = {}
    possible: dict[str, ValueType] = {}  # from the branches of a union
    other = NO_VALUE
    for part, is_certain in finder.parts_of_root():
        for name, subschema in _members(part, "properties").items():
            found = finder.type_of(subschema)
            if is_certain:
                certain[name] = certain[name].both(found) if name in certain else found
            else:
                possible[name] = possible[name].either(found) if name in possible else found
        undeclared = [part.get("additionalProperties"), part.get("unevaluatedProperties")]
        for subschema in [*undeclared, *_members(part, "patternProperties").values()]:
            if isinstance(subschema, dict) or subschema is True:
                other = other.either(finder.type_of(subschema))
    # A union's branch may not apply, so its type is used only for properties that have no definite type.
    named = possible | {name: each for name, each in certain.items() if each != ANY_VALUE or name not in possible}
    return ParameterTypes(named, other if other.kinds else ANY_VALUE)


class _TypeFinder:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._types: dict[int, ValueType] = {}
        self._anchors: dict[str, Any] = {}
        for definition in [*_members(root, "$defs").values(), *_members(root, "definitions").values()]:
            for keyword, prefix in (("$anchor", "#"), ("$id", "")):
                if isinstance(definition, dict) and isinstance(definition.get(keyword), str):
                    self._anchors[prefix + definition[keyword]] = definition

    def parts_of_root(self) -> list[tuple[Json, bool]]:
        """Each subschema that describes the arguments as a whole, and whether it always applies."""
        parts, seen = [(self._root, True)], {id(self._root)}
        for part, is_certain in parts:
            always = [self._target(part), *_items(part, "allOf")]
            sometimes = [*_items(part, "anyOf"), *_items(part, "oneOf"), part.get("then"), part.get("else")]
            sometimes += [*_members(part, "dependentSchemas").values(), *_members(part, "dependencies").values()]
            for subschemas, applies in ((always, is_certain), (sometimes, False)):
                for each in subschemas:
                    if isinstance(each, dict) and id(each) not in seen:
                        seen.add(id(each))
                        parts.append((each, applies))
        return parts

    def type_of(self, schema: Any, depth: int = 0) -> ValueType:
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return NO_VALUE if schema is False else ANY_VALUE
        if id(schema) not in self._types:
            self._types[id(schema)] = NO_VALUE  # a cycle adds nothing to a union
            self._types[id(schema)] = self._combine(schema, depth + 1)
        return self._types[id(schema)]

    def _combine(self, schema: Json, depth: int) -> ValueType:
        found = ValueType(kinds_named(schema["type"])) if "type" in schema else ANY_VALUE
        if not BOUNDS.isdisjoint(schema):
            low = max(_numbers(schema, "minimum", "exclusiveMinimum"), default=-inf)
            found = found._replace(low=low, high=min(_numbers(schema, "maximum", "exclusiveMaximum"), default=inf))
        if NARROWING_KEYWORDS.isdisjoint(schema):
            return found
        if constants := [schema["const"]] if "const" in schema else _items(schema, "enum"):
            found = found.both(_type_of_constants(constants))
        for subschema in filter(None, [self._target(schema), *_items(schema, "allOf")]):
            found = found.both(self.type_of(subschema, depth))
        for options in filter(None, [_items(schema, "anyOf"), _items(schema, "oneOf")]):
            found = found.both(reduce(ValueType.either, (self.type_of(option, depth) for option in options)))
        return found.either(ValueType(frozenset({"null"}))) if schema.get("nullable") is True else found

    def _target(self, schema: Json) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str):
            return None
        if reference in self._anchors:
            return self._anchors[reference]
        base, _, pointer = reference.partition("#")
        if base not in ("", self._root.get("$id")) or pointer[:1] not in ("", "/"):
            return None
        target: Any = self._root
        for step in unquote(pointer).split("/", MAX_DEPTH)[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(step) if isinstance(target, list) else step]
            except (LookupError, TypeError, ValueError):
                return None
        return target


def _type_of_constants(constants: list[Any]) -> ValueType:
    kinds = frozenset(map(kind_of, constants))
    numbers = [each for each in constants if kind_of(each) in ("integer", "number")]
    if any(isinstance(each, float) and each.is_integer() for each in numbers):
        kinds |= {"integer"}
    texts = [each for each in constants if isinstance(each, str) and (each in CONSTANTS or each[:1] in "-0123456789[{")]
    return ValueType(kinds, frozenset(texts[:MAX_LOOKALIKES]), min(numbers, default=-inf), max(numbers, default=inf))


def _members(schema: Json, keyword: str) -> Json:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def _items(schema: Json, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _numbers(schema: Json, *keywords: str) -> list[float]:
    return [schema[keyword] for keyword in keywords if type(schema.get(keyword)) in (int, float)]

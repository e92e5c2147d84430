"""Expands a cleaned schema's `$ref`s and combinators into a union of Shapes: its disjunctive normal form."""

import json
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from disagg.router.apis.structured.schema.cleaning import DEFINITIONS, Schema
from disagg.router.apis.structured.schema.final_check import property_schemas, validator_for
from disagg.router.apis.structured.schema.parameter_types import TYPE_NAMES, kind_of, kinds_named
from disagg.router.errors import Json

MAX_SHAPES = 64  # limits the cross product of unions; a union beyond it is left to the final check
MAX_COUNT = 2**31 - 1  # llguidance cannot parse a larger count, and no answer is that long
COMBINATORS = {"$defs", "$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "not", "dependentSchemas"}
OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in OPPOSITE_BOUNDS.items()}


@dataclass(frozen=True)
class Shape:
    """A conjunction: the values that satisfy all of `parts`. They have no combinators, except an irreducible `not`."""

    parts: tuple[Json, ...] = ()

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def at_least(self, keyword: str) -> int:
        return int(max(self.each(keyword), default=0))

    def at_most(self, keyword: str) -> int | None:
        return min((count for count in self.each(keyword) if count <= MAX_COUNT), default=None)

    def forbids_any(self, names: list[str]) -> bool:
        return any(each is False for name in names for part in self.parts for each in property_schemas(part, name))

    @property
    def kinds(self) -> frozenset[str]:
        return TYPE_NAMES.intersection(*map(kinds_named, self.each("type")))

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.each("required") for name in names))

    @property
    def declared(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.each("properties") for name in names))


class ShapeFinder:
    def __init__(self, cleaned_schema: Json, one_of_is_any_of: bool) -> None:
        self.root = cleaned_schema
        self.is_exact = True  # False once the grammar allows a value that the schema does not
        self._one_of_is_any_of = one_of_is_any_of
        self._validator = validator_for(cleaned_schema)
        self._open_references: list[str] = []

    def needs_check(self) -> None:
        self.is_exact = False

    def accepts(self, schema: Schema, value: Any) -> bool:
        return self._validator.evolve(schema=schema).is_valid(value)

    def shapes(self, schemas: list[Schema]) -> list[Shape]:
        """The values that satisfy all the schemas."""
        shapes = [Shape()]
        for schema in schemas:
            shapes = self._multiply(shapes, self._expand(schema))
        return shapes

    def constants(self, shape: Shape) -> list[Any] | None:
        """All of the shape's values, or None if it has no `enum` or `const`."""
        lists = [*shape.each("enum"), *([value] for value in shape.each("const"))]
        if not lists:
            return None
        kinds, others = shape.kinds, [set(map(_identity, values)) for values in lists[1:]]
        parts = ({k: v for k, v in part.items() if k not in ("type", "enum", "const")} for part in shape.parts)
        rules = list(filter(None, parts))
        return [
            value
            for identity, value in {_identity(value): value for value in lists[0]}.items()
            if kind_of(json.loads(identity)) in kinds
            and all(identity in other for other in others)
            and all(self.accepts(rule, value) for rule in rules)
        ]

    def _expand(self, schema: Schema) -> list[Shape]:
        if isinstance(schema, bool):
            return [Shape()] if schema else []
        own = {keyword: value for keyword, value in schema.items() if keyword not in COMBINATORS}
        factors = [[Shape((own,) if own else ())], *map(self._expand, schema.get("allOf", ()))]
        if "$ref" in schema:
            factors.insert(0, self._follow(schema["$ref"]))
        if "anyOf" in schema:
            factors.append(self._union(schema["anyOf"]))
        if "oneOf" in schema:
            factors.append(self._one_of(schema["oneOf"], Shape((own,)).kinds))
        if "not" in schema:
            factors.append(self._complement(schema["not"]))
        if "if" in schema:
            otherwise = self._multiply(self._complement(schema["if"]), self._expand(schema.get("else", True)))
            factors.append(self.shapes([schema["if"], schema.get("then", True)]) + otherwise)
        for name, needs in schema.get("dependentSchemas", {}).items():
            factors.append(self._union([{"properties": {name: False}}, {"required": [name], "allOf": [needs]}]))
        shapes = [Shape()]
        for factor in factors:
            shapes = self._multiply(shapes, factor)
        return shapes

    def _follow(self, reference: str) -> list[Shape]:
        if reference in self._open_references:  # a cycle that describes no value
            return []
        self._open_references.append(reference)
        shapes = self._expand(self.root["$defs"][reference.removeprefix(DEFINITIONS)])
        self._open_references.pop()
        return shapes

    def _union(self, options: list[Schema]) -> list[Shape]:
        return [shape for option in options for shape in self._expand(option)]

    def _multiply(self, left: list[Shape], right: list[Shape]) -> list[Shape]:
        if min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_SHAPES:
            self.needs_check()
            return left
        products = (Shape((*a.parts, *(part for part in b.parts if part not in a.parts))) for a in left for b in right)
        return [shape for shape in products if shape.kinds]

    def _one_of(self, options: list[Schema], kinds: frozenset[str]) -> list[Shape]:
        """Expands oneOf. Disjoint branches need no final check, so an optional discriminator is made required."""
        branches = [self._expand(option) for option in options]
        shapes = [(index, shape) for index, branch in enumerate(branches) for shape in branch]
        tags = [self._tags(shape) for _, shape in shapes]
        listed = [self.constants(shape) for _, shape in shapes]
        values = [None if each is None else set(map(_identity, each)) for each in listed]
        shape_kinds = [shape.kinds & kinds for _, shape in shapes]
        # Fast paths for common unions, since comparing all pairs of a thousand branches takes seconds.
        if len(shapes) < 2 or _are_disjoint(values):
            return [shape for _, shape in shapes]
        for name in tags[0] if len(options) > 1 and all(each == {"object"} for each in shape_kinds) else ():
            if _are_disjoint([each.get(name) for each in tags]):
                return [Shape((*shape.parts, {"required": [name]})) for _, shape in shapes]

        needed: list[set[str]] = [set() for _ in shapes]
        overlaps = False
        for a, b in combinations(range(len(shapes)), 2):
            common, values_a, values_b = shape_kinds[a] & shape_kinds[b], values[a], values[b]
            if shapes[a][0] == shapes[b][0] or not common or (values_a and values_b and not values_a & values_b):
                continue
            first, second = shapes[a][1], shapes[b][1]
            if common == {"object"} and (first.forbids_any(second.required) or second.forbids_any(first.required)):
                continue
            tag = next((name for name in tags[a] if name in tags[b] and not tags[a][name] & tags[b][name]), None)
            if tag is not None:
                needed[a].add(tag)
                needed[b].add(tag)
            overlaps |= tag is None or common != {"object"}
        tagged = [
            Shape((*shape.parts, {"required": sorted(names)})) if names else shape
            for (_, shape), names in zip(shapes, needed, strict=True)
        ]
        if not overlaps or self._one_of_is_any_of:
            return tagged
        exclusive = []  # subtract the other branches from each, where they are simple to negate
        for (index, _), shape in zip(shapes, tagged, strict=True):
            narrowed = [shape]
            for other in options[:index] + options[index + 1 :]:
                opposite = _negated(other)
                if opposite is None:
                    self.needs_check()
                    break
                narrowed = self._multiply(narrowed, self._expand(opposite))
            exclusive += narrowed
        return exclusive

    def _tags(self, shape: Shape) -> dict[str, set[str]]:
        """The candidate discriminators: properties with an `enum` or `const`, and their values."""
        tags = {}
        for properties in shape.each("properties"):
            for name, schema in properties.items():
                if isinstance(schema, dict) and "$ref" in schema:
                    schema = self.root["$defs"][schema["$ref"].removeprefix(DEFINITIONS)]
                if isinstance(schema, dict) and schema.keys() & {"const", "enum"}:
                    tags[name] = set(map(_identity, [schema["const"]] if "const" in schema else schema["enum"]))
        return tags

    def _complement(self, schema: Schema) -> list[Shape]:
        opposite = _negated(schema)
        if opposite is None or (isinstance(schema, dict) and len(schema) == 1 and _stays_negated(*schema)):
            return [Shape(({"not": schema},))]
        return self._expand(opposite)


def _are_disjoint(sets: list[set[str] | None]) -> bool:
    """Whether the sets are pairwise disjoint. None stands for any value, so it overlaps with everything."""
    members = [member for each in sets for member in each or ()]
    return None not in sets and len(members) == len(set(members))


def _stays_negated(keyword: str) -> bool:
    """Whether the string grammar can enforce `not` of this keyword directly."""
    return keyword in ("const", "enum", "pattern")


def _negated(schema: Schema) -> Schema | None:
    """A schema for the values that this one rejects, or None if that is not simple."""
    if isinstance(schema, bool):
        return not schema
    options: list[Schema] = []
    for keyword, value in schema.items():
        if keyword == "type" and kinds_named(value) & {"integer", "number"} != {"integer"}:
            options.append({"type": sorted(TYPE_NAMES - kinds_named(value))})
        elif keyword == "required":
            options += [{"type": "object", "properties": {name: False}} for name in value]
        elif keyword == "properties":
            options += [{"type": "object", "required": [k], "properties": {k: {"not": v}}} for k, v in value.items()]
        elif keyword in OPPOSITE_BOUNDS:
            options.append({"type": "number", OPPOSITE_BOUNDS[keyword]: value})
        elif keyword == "anyOf":
            options.append({"allOf": [{"not": each} for each in value]})
        elif keyword == "not":
            options.append(value)
        elif _stays_negated(keyword):
            options.append({"not": {keyword: value}})
        else:
            return None
    return {"anyOf": options}


def _identity(value: Any) -> str:
    """A key that is equal for equal JSON values: 1.0 equals 1, but true does not."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)

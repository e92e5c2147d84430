"""Normalizes a client's JSON schema, of any draft, for the grammar compiler and the final check.

The result is draft 2020-12, with only well-formed keywords that constrain a value. Every `$ref` points into one flat
`$defs`, so no later code can be made to fetch a URL.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import regex
from referencing import Registry
from referencing.jsonschema import DRAFT202012, specification_with

from disagg.router.apis.structured.schema.final_check import compile_pattern
from disagg.router.apis.structured.schema.lark_writer import refusal
from disagg.router.apis.structured.schema.parameter_types import TYPE_NAMES
from disagg.router.errors import Json

if TYPE_CHECKING:
    from referencing._core import Resolver

Schema = Json | bool
DEFINITIONS = "#/$defs/"
ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return _is_names(names) and set(names) <= TYPE_NAMES


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(compile_pattern(value))
    except regex.error:
        return False


# Keywords whose value is not a schema: a validity test, and the description to use in the error.
PLAIN_KEYWORDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "type": (_is_type, f"one or a list of {', '.join(sorted(TYPE_NAMES))}"),
    "const": (lambda value: True, "a value"),
    "enum": (lambda value: isinstance(value, list), "a list"),
    "required": (_is_names, "a list of names"),
    "pattern": (_is_pattern, "a valid regex"),
    "format": (lambda value: isinstance(value, str), "a string"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    **dict.fromkeys([*BOUNDS, *BOUNDS.values()], (_is_number, "a number")),
    **dict.fromkeys(COUNTS, (lambda value: _is_number(value) and value >= 0 and value % 1 == 0, "a whole number")),
}


def clean_schema(schema: Json, param: str, is_strict: bool) -> Json:
    """Returns the normalized schema. A malformed keyword is a 400 error if `is_strict`, and is dropped otherwise."""
    cleaner = _Cleaner(schema, param, is_strict)
    root = cleaner.clean(schema, cleaner.root_resolver, "#")
    assert isinstance(root, dict)
    while cleaner.pending:
        name, target, resolver, path = cleaner.pending.pop()
        cleaner.definitions[name] = cleaner.clean(target, resolver, path)
    return root | {"$defs": cleaner.definitions}


class _Cleaner:
    def __init__(self, root: Json, param: str, is_strict: bool) -> None:
        self.definitions: dict[str, Schema] = {}
        self.pending: list[tuple[str, Any, Resolver[Any], str]] = []
        self._names: dict[int, str] = {}  # id() of a $ref's target -> its name in $defs
        self._param = param
        self._is_strict = is_strict
        self._draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        base = _base_uri(root)
        registry: Registry[Any] = Registry().with_resource(base, self._draft.create_resource(root))
        self.root_resolver = registry.resolver(base)

    def clean(self, schema: Any, resolver: "Resolver[Any]", path: str) -> Schema:
        if not isinstance(schema, dict):
            return schema if isinstance(schema, bool) else self._malformed(path, "a schema: an object, true or false")

        def inner(value: Any, step: str) -> Schema:
            scope = resolver.in_subresource(DRAFT202012.create_resource(value)) if _base_uri(value) else resolver
            return self.clean(value, scope, f"{path}/{step}")

        cleaned: Json = {}
        for keyword, value in _upgraded(schema).items():
            if keyword in PLAIN_KEYWORDS:
                is_valid, expected = PLAIN_KEYWORDS[keyword]
                if is_valid(value):
                    cleaned[keyword] = int(value) if keyword in COUNTS else value
                else:
                    self._malformed(f"{path}/{keyword}", expected)
            elif keyword in ONE_SCHEMA:
                cleaned[keyword] = inner(value, keyword)
            elif keyword in SCHEMA_LISTS and isinstance(value, list):
                cleaned[keyword] = [inner(each, f"{keyword}/{index}") for index, each in enumerate(value)]
            elif keyword in SCHEMA_MAPS and isinstance(value, dict):
                names = [name for name in value if keyword != "patternProperties" or _is_pattern(name)]
                if len(names) < len(value):
                    self._malformed(f"{path}/{keyword}", "an object whose keys are valid regexes")
                cleaned[keyword] = {name: inner(value[name], f"{keyword}/{name}") for name in names}
            elif keyword in SCHEMA_LISTS or keyword in SCHEMA_MAPS:
                self._malformed(f"{path}/{keyword}", "a list" if keyword in SCHEMA_LISTS else "an object")
            elif keyword == "$ref" and (name := self._definition(value, resolver, path)):
                cleaned[keyword] = DEFINITIONS + name
        _open_intersection(cleaned.get("allOf", []))
        return {"anyOf": [cleaned, {"type": "null"}]} if schema.get("nullable") is True else cleaned

    def _definition(self, reference: Any, resolver: "Resolver[Any]", path: str) -> str | None:
        try:
            target = resolver.lookup(reference)
        except RecursionError:
            raise
        except Exception:  # `referencing` raises many exception types on a malformed schema
            self._malformed(f"{path}/$ref", f"a part of this schema, and {reference} is not. Put its target in $defs")
            return None
        if id(target.contents) not in self._names:
            name = self._names[id(target.contents)] = str(len(self._names))
            self.pending.append((name, target.contents, target.resolver, reference))
        return self._names[id(target.contents)]

    def _malformed(self, path: str, expected: str) -> bool:
        if self._is_strict:
            raise refusal(self._param, f"{path} must be {expected}.")
        return True


def _base_uri(schema: Any) -> str:
    """The base URI that `$id` sets, or "". A bare fragment such as `#/properties/a` (draft 7) is only an anchor."""
    given = schema.get("$id") if isinstance(schema, dict) else None
    return given.partition("#")[0] if isinstance(given, str) else ""


def _open_intersection(parts: list[Schema]) -> None:
    """Repairs zod 4.1's intersections: an allOf of closed objects, each of which forbids the others' properties.

    No value can satisfy that, so each object is changed to allow the others' properties.
    """
    closed = [part for part in parts if isinstance(part, dict) and part.get("additionalProperties") is False]
    required = {name for part in closed for name in part.get("required", ())}
    if any(required - part.get("properties", {}).keys() for part in closed):
        names = dict.fromkeys((name for part in closed for name in part.get("properties", ())), True)
        for part in closed:
            part["properties"] = names | part.get("properties", {})


def _upgraded(schema: Json) -> Json:
    """Rewrites older drafts' keywords to 2020-12, and merges all dependency keywords into `dependentSchemas`."""
    # Serializers write null for a keyword that is not set.
    schema = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for exclusive, inclusive in BOUNDS.items():
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in schema:
            schema.setdefault("$ref", schema[keyword])
    dependencies: dict[str, Any] = {}
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, needs in schema[keyword].items() if isinstance(schema.get(keyword), dict) else ():
            needs = {"required": needs} if isinstance(needs, list) else needs
            dependencies[name] = {"allOf": [dependencies[name], needs]} if name in dependencies else needs
    return schema | {"dependentSchemas": dependencies} if dependencies else schema

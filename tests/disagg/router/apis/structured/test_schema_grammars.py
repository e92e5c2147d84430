"""A schema's grammar allows valid values and only those, or else the final check catches the rest."""

import asyncio
import json
import math
import re
import sys
import time
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from disagg.router import limits
from disagg.router.apis.structured.grammar_compiler import GrammarCompiler
from disagg.router.apis.structured.grammars import Constraint
from disagg.router.apis.structured.options import Function, StructuredOutputs
from disagg.router.apis.structured.output_parser import OutputFormat, OutputParser
from disagg.router.apis.structured.schema.number_ranges import integer_regex, number_regex
from disagg.router.apis.structured.stop_strings import StopStringMatcher
from disagg.router.apis.structured.syntax import THINK
from disagg.router.apis.text.tool_prompt import write_calls
from disagg.router.errors import ApiError
from tests.grammar_sampler import Vocabulary, syntax_named
from tests.schemas import AGE, APPLY_PATCH, FLAG, PATCH, WORD, record

TAG_SYNTAXES = ["qwen3_coder", "glm45", "glm47", "minimax_m2", "deepseek_v32"]
STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
OPTIONAL_STRING = {"anyOf": [STRING, NULL]}


@pytest.fixture(scope="module")
def vocabulary(tiny, tmp_path_factory):
    return Vocabulary(tiny("llama"), tmp_path_factory.mktemp("vocabulary"), markers_are_tokens=True)


def text(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def formatted(name):
    return {"type": "string", "format": name}


def pet(kind, **properties):
    return {"type": "object", "properties": {"kind": {"const": kind, "default": kind}, **properties}}


def written(value):
    return json.dumps(value, ensure_ascii=False)


def call(syntax, arguments):
    return write_calls([{"id": "abcdefghi", "function": {"name": "f", "arguments": arguments}}], syntax)


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
IF_THEN = {
    "if": {"properties": {"a": {"const": True}}},
    "then": {"required": ["b"]},
    "else": {"properties": {"b": False}},
}
# A schema that the grammar holds entirely, values that it must allow, and values that it must not
ENFORCED = {
    "look-aheads": (text(ZOD_EMAIL, format="email"), ["a.b@c.org"], [".a@c.org", "a..b@c.org"]),
    "decimal": (text(PYDANTIC_DECIMAL + "$"), ["-12.50", "7"], ["", "+.", "1234.5"]),
    "password": (text(r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,20}$"), ["Secret-é1"], ["secret-é1", "Secret é1", "S1"]),
    "without a word": (text("^((?!no).)*$"), ["on", ""], ["a no"]),
    "search": (text("@+,|^x"), ["a@@,d", "xy"], ["a,", "yx"]),
    "escapes": (text('^["\\\\\n/]{2}[^a]$'), ['"\\\t', "\n/é"], ["ab!", '""a']),
    "shorthands": (text(r"^\d\w\s\D$"), ["1_ é"], ["٣a b", "1a ٣"]),
    "flags": (text(r'(?i)^[a-c"]x$'), ["Bx", '"X'], ["dx"]),
    "unknown format": (formatted("path"), ["a/b"], [1]),
    "date": (formatted("date"), ["2024-02-29"], ["2023-02-29", "0000-01-01"]),
    "uri": (formatted("uri"), ["https://a.org:80/b?c=d#e", "s3://b/k", "mailto:a@b.org", "file:///a"], ["a", "http:"]),
    "uri without a host": (formatted("uri"), ["arn:aws:s3:::b", "spotify:track:1"], ["arn:", "http:a"]),
    "whole doubles": ({"enum": [2.0, 2.5]}, [2, 2.0, 2.5], [3]),
    "tiny range": (NUMBER | {"minimum": 1.5e-7, "maximum": 5e-5}, [2e-7, 2e-6, 2e-5], [1e-7, 6e-5]),
    "duration": (formatted("duration"), ["P1DT2.5S", "PT5M", "P2W"], ["P", "P1DT"]),
    "pattern against format": (text(r"^\d\d:\d\d$", format="time"), ["10:30"], ["10"]),
    "tags with defaults": ({"oneOf": [pet("cat", a=FLAG), pet("dog")]}, [{"kind": "dog"}], [{}, {"a": True}]),
    "one of two keys": (
        record([], a=FLAG, b=FLAG) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": True}, {"b": True}],
        [{}, {"a": True, "b": True}],
    ),
    "closed branches": ({"oneOf": [record(a=FLAG), record(b=FLAG)]}, [{"b": True}], [{"a": True, "b": True}]),
    "huge counts": ({"type": "array", "maxItems": 2**53, "items": STRING | {"maxLength": 2**53}}, [["a"]], [[2]]),
    "key names": (
        {"type": "object", "propertyNames": text("^[a-c]+$", minLength=2), "additionalProperties": AGE},
        [{}, {"ab": 1, "cc": 2}],
        [{"a": 1}, {"xy": 1}],
    ),
    "key patterns": (
        {"type": "object", "patternProperties": {"^a": AGE, "b$": {"minimum": 100}}, "additionalProperties": False},
        [{"a": 1, "ab": 100}],
        [{"ab": 1}, {"c": 1}],
    ),
    "set of an enum": (
        {"type": "array", "items": {"enum": ["a", "b", 3]}, "uniqueItems": True, "minItems": 1, "maxItems": 2},
        [["b"], [3, "a"]],
        [[], ["a", "a"], ["a", "b", 3]],
    ),
    "not": (STRING | {"not": {"enum": ["a", ""]}}, ["ab"], ["a", ""]),
    "never": (record([], a={"not": {}}, b=FLAG), [{"b": True}], [{"a": 1}]),
    "if": (record(["a"], a=FLAG, b=AGE) | IF_THEN, [{"a": True, "b": 1}, {"a": False}], [{"a": True}]),
    "dependent": (record([], a=FLAG, b=AGE) | {"dependentRequired": {"a": ["b"]}}, [{}, {"b": 1}], [{"a": True}]),
    "tuple": ({"type": "array", "prefixItems": [AGE, FLAG], "items": NULL}, [[1, True, None]], [[1], [1, 1]]),
    "bare tuple": ({"type": "array", "prefixItems": [AGE, FLAG]}, [[1, True]], [[1], [1, True, 2]]),
    "short tuple": ({"type": "array", "prefixItems": [AGE, FLAG], "minItems": 0}, [[], [1], [1, True, 2]], [[True]]),
    "recursive": (record([], next={"$ref": "#"}), [{"next": {"next": {}}}], [{"next": 1}]),
    "merged": ({"allOf": [{"properties": {"a": AGE}}, record(a={"minimum": 100})]}, [{"a": 110}], [{"a": 9}, {}]),
    "filtered enum": ({"enum": ["a", "bb", 1, [1, {"c": None}]], "minLength": 2}, ["bb", [1, {"c": None}]], ["a"]),
    "multiples": (INTEGER | {"multipleOf": 7, "exclusiveMinimum": 0}, [7, 7 * 10**15], [0, 8]),
    "quarters": (NUMBER | {"multipleOf": 0.25, "exclusiveMinimum": 0}, [0.25, 12.75, 3], [0, 0.3]),
    "at least one": (record([], a=FLAG, b=FLAG) | {"minProperties": 1}, [{"b": True}], [{}]),
    "any": ({}, [None, {"a": [1.5e-300, "\x00"]}, 2**64 - 1], []),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_the_grammar_alone_holds_the_schema(vocabulary, name):
    schema, valid, invalid = ENFORCED[name]
    sampler = vocabulary.for_answer(schema)
    assert not sampler.check
    assert [value for value in valid + invalid if sampler.allows(written(value))] == valid
    for seed in range(4):
        jsonschema.validate(json.loads(sampler.sample(seed)), schema)


@pytest.mark.parametrize("syntax", list(map(syntax_named, TAG_SYNTAXES)), ids=TAG_SYNTAXES)
def test_tags_hold_it_too(vocabulary, syntax):
    for name, (schema, valid, invalid) in ENFORCED.items():
        schema = record(x={"$ref": "#/$defs/x"}) | {"$defs": {"x": schema | {"$id": "urn:x"}}}
        sampler = vocabulary.for_call(syntax, parameters=schema, strict=True)
        invalid = [value for value in invalid if value != 1]  # between tags, that is also the string "1"
        assert [value for value in valid + invalid if sampler.allows(call(syntax, {"x": value}))] == valid, name
        jsonschema.validate(json.loads(sampler.sample(0)), schema)


@pytest.mark.parametrize("syntax", list(map(syntax_named, TAG_SYNTAXES)), ids=TAG_SYNTAXES)
def test_tags_hold_unions_and_records_at_the_root(vocabulary, syntax):
    mixed = record(a={"anyOf": [WORD, AGE, NULL]}, b={"anyOf": [STRING, record(c=FLAG)]}, c={"enum": ["1", "None", 2]})
    union = {"oneOf": [record(kind={"const": "a"}, x=AGE), record(kind={"const": "b"}, x=WORD)]}
    for schema, valid in [
        (mixed, {"a": "12th", "b": {"c": True}, "c": "None"}),
        (union, {"kind": "b", "x": "y"}),
        ({"$ref": "#/$defs/a", "$defs": {"a": record(x=OPTIONAL_STRING)}}, {"x": "94107"}),
        (record(name=WORD) | {"additionalProperties": AGE}, {"name": "1", "n": 1, "names": 2}),
    ]:
        sampler = vocabulary.for_call(syntax, parameters=schema, strict=True)
        assert sampler.allows(call(syntax, valid)) and not sampler.check
        for seed in range(6):
            jsonschema.validate(json.loads(sampler.sample(seed)), schema)


def test_a_free_string_may_use_every_escape(vocabulary):
    sampler = vocabulary.for_answer({"type": "object", "additionalProperties": STRING | {"maxLength": 4}})
    assert sampler.allows(json.dumps({"é": "Caf😀"})) and sampler.allows(r'{"a": "\/\u001B"}')
    assert not any(sampler.allows(f'{{"a": "{each}"}}') for each in (r"Caf\u00e9s", r"\ud83d", r"\ude00", r"\x41"))
    declared = vocabulary.for_answer({"properties": {"a": FLAG}})
    assert declared.allows('{"b": 1}') and not declared.allows(r'{"\u0061": 1}')


def test_a_marker_cannot_be_spelled_in_ordinary_tokens(vocabulary):
    """The parser would act on it while the grammar is still in free text, and return what nothing has constrained."""

    def allows(constraint, output_format, *pieces):
        matcher = LLMatcher(vocabulary.for_grammars, vocabulary.builder.build(constraint, output_format), log_level=0)
        tokens = [token for piece in pieces for token in vocabulary.encode(piece)]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    functions = [Function(name="f", parameters=record(x=STRING), strict=True)]
    glm = syntax_named("glm47")
    auto = Constraint(functions=functions), OutputFormat(tool_syntax=glm)
    before, after = call(glm, {"x": "@"}).split("@")
    assert allows(*auto, "a <", "tool") and allows(*auto, f"a <b>{before}</", f"arg>{after}")
    assert not allows(*auto, "<", "tool_call>f</tool", "_call>")
    assert not allows(*auto, f"{before}</", f"arg_value>{after}")

    reasoning = OutputFormat(replace(THINK, end="</tool_call>"), starts_in_reasoning=True)  # a token here
    answer = Constraint(StructuredOutputs(json=FLAG), "response_format")
    assert allows(answer, reasoning, "Hm </", "tool> </tool_call>true")
    assert not allows(answer, reasoning, "Hm </", "tool_call> </tool_call>true")


@pytest.mark.parametrize(
    ("branch", "count", "valid"), [(lambda n: {"const": n}, 5000, "7"), (pet, 1200, '{"kind": 7}')], ids=["enum", "tag"]
)
def test_a_large_union_compiles_within_the_limit(vocabulary, branch, count, valid):
    started = time.process_time()
    sampler = vocabulary.for_answer({"oneOf": list(map(branch, range(count)))})
    assert time.process_time() - started < limits.MAX_GRAMMAR_SECONDS
    assert sampler.allows(valid) and not sampler.allows("{}") and not sampler.check


def test_a_power_of_ten_bounds_the_decimals(vocabulary):
    sampler = vocabulary.for_answer(NUMBER | {"multipleOf": 0.01, "minimum": 0})
    assert [sampler.allows(each) for each in ("0.07", "12.5", "3", "0.071", "-1")] == [True] * 3 + [False] * 2


def test_an_intersection_of_closed_objects_has_the_properties_of_both(vocabulary):
    sampler = vocabulary.for_answer({"allOf": [record(a=FLAG), record(b=AGE)]})
    texts = ['{"a":true,"b":1}', '{"a":true}', '{"a":true,"b":1,"c":1}']
    assert [sampler.allows(each) for each in texts] == [True, False, False]


def test_a_keyword_that_is_null_is_absent(vocabulary):
    sampler = vocabulary.for_answer(STRING | dict.fromkeys(["format", "maxLength", "items", "enum"]))
    assert sampler.allows('"a"') and not sampler.allows("null")
    assert not vocabulary.for_answer({"const": None}).allows('"a"')


def test_an_id_that_is_only_a_fragment_keeps_the_base_of_references(vocabulary):
    named = {"$id": "#/properties/a", "items": {"$ref": "#/definitions/b"}}
    sampler = vocabulary.for_answer(record(a=named) | {"$id": "http://127.0.0.1:9/a#", "definitions": {"b": FLAG}})
    assert sampler.allows('{"a": [true]}') and not sampler.allows('{"a": [2]}')


def test_the_forms_of_older_drafts(vocabulary):
    pair = {"type": "array", "items": [{"$ref": "#/definitions/a"}, FLAG], "additionalItems": False}
    positive = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}
    draft_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "definitions": {"a": positive}}
    sampler = vocabulary.for_answer(pair | draft_4)
    assert [sampler.allows(each) for each in ("[1,true]", "[null,true]", "[0,true]", "[1,true,1]")] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("syntax", [syntax_named("hermes"), syntax_named("qwen3_coder")], ids=["json", "tags"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"type": "array", "items": WORD, "uniqueItems": True}, ["a", "b"], ["a", "a"], "uniqueItems"),
        (text(r"^(\w)\1$"), "aa", "ab", "pattern"),
        (text(r"^\p{L}+(?<!x)$"), "éa", "ax", "pattern"),
        (text(r"(?m)^a$"), "b\na", "b", "pattern"),
        ({"type": "array", "items": AGE, "contains": {"const": 1}}, [2, 1], [2], "contains"),
        ({"oneOf": [INTEGER, NUMBER]}, 1.5, 1, "oneOf"),
        (INTEGER | {"not": {"multipleOf": 2}}, 1, 2, "not"),
        (NUMBER | {"multipleOf": 0.123456789012345}, 0.24691357802469, 1, "multipleOf"),
        ({"type": "object", "minProperties": 2, "properties": {"a": FLAG}}, {"a": True, "b": 1}, {"b": 1}, "minProp"),
    ],
)
def test_only_the_keyword_that_cannot_be_held_is_left_to_the_final_check(
    vocabulary, syntax, schema, valid, invalid, keyword
):
    sampler = vocabulary.for_call(syntax, parameters=record(x=schema, n=FLAG))
    assert sampler.allows(call(syntax, {"x": valid, "n": True})) and not sampler.allows(call(syntax, {"x": valid}))
    assert sampler.miss(written({"x": valid, "n": True})) is None
    assert f"$.x does not satisfy the schema's {keyword}" in sampler.miss(written({"x": invalid, "n": True}))


def test_x_guidance_still_turns_checks_off(vocabulary):
    assert not vocabulary.for_answer({"uniqueItems": True, "x-guidance": {"lenient": True}}).check
    sampler = vocabulary.for_answer({"oneOf": [INTEGER, NUMBER], "x-guidance": {"coerce_one_of": True}})
    assert sampler.allows("1") and not sampler.check


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "str"}, "#/properties/x/type must be one or a list of array, boolean"),
        (text("("), "#/properties/x/pattern must be a valid regex"),
        ({"required": True}, "required must be a list of names"),
        ({"$ref": "http://127.0.0.1:9/a.json"}, "Put its target in $defs"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "no object satisfies the schema"),
        (text("^a$", minLength=2), "no object satisfies the schema"),
    ],
)
def test_a_bad_schema_is_refused_only_if_it_is_strict(vocabulary, schema, cause):
    hermes = syntax_named("hermes")
    with pytest.raises(ApiError, match=re.escape(cause)):
        vocabulary.for_call(hermes, parameters=record(x=schema), strict=True)
    sampler = vocabulary.for_call(hermes, parameters=record(x=schema))
    assert sampler.allows(call(hermes, {"x": "a"}))
    assert bool(sampler.miss('{"x": "a"}')) == ("satisfies" in cause)


def test_a_check_runs_in_the_time_limited_process(tiny, monkeypatch):
    monkeypatch.setattr("disagg.router.limits.MAX_GRAMMAR_SECONDS", 0.3)

    async def main():
        constraint = Constraint(StructuredOutputs(json=text(r"^(a|aa)+(a*)\2(?<!c)$")), "response_format")
        check = (await compiler.compile(constraint, OutputFormat(), "")).checks[None]
        return [await compiler.check(check, written(each), "") for each in ("a" * 200 + "b", "aaa", "b")]

    compiler = GrammarCompiler(tiny("llama"), 0, {})
    try:
        slow, valid, invalid = asyncio.run(main())
    finally:
        compiler.close()
    assert "too complex" in slow and valid is None and "pattern" in invalid


@pytest.mark.parametrize("schema", [INTEGER, NUMBER, {}, NUMBER | {"minimum": 0.5}, NUMBER | {"multipleOf": 0.5}])
@pytest.mark.parametrize("start", ["1", "1.", "1e", "1.5e-"])
def test_a_number_ends(vocabulary, schema, start):
    matcher = vocabulary.for_answer(schema).matcher
    assert 1 <= matcher.try_consume_tokens([vocabulary.encode(each)[0] for each in start + "0" * 40]) <= 26


DOUBLES = st.floats(allow_nan=False, allow_infinity=False)
BOUNDS = st.none() | st.integers(-(2**70), 2**70) | st.floats(-50, 50) | DOUBLES


@settings(max_examples=80)
@given(BOUNDS, BOUNDS, st.data())
def test_number_regexes_match_the_range(low, high, data):
    def in_range(value):
        return (low is None or low <= value) and (high is None or value <= high)

    near = [each for bound in (low, high) if bound is not None for each in (bound, math.nextafter(bound, 0), -bound)]
    value = data.draw(st.sampled_from([0, 2**64 - 1, -(2**63), *near]) | st.floats(-99, 99) | st.integers(-99, 99))
    if abs(value) < 2**65 and value == int(value):
        assert bool(re.fullmatch(integer_regex(low, high) or "(?!)", str(int(value)))) == in_range(value)
    matches = bool(re.fullmatch(number_regex(low, high) or "(?!)", repr(value)))
    assert matches == in_range(value)
    scientific = f"{value:.2e}"
    if float(scientific):
        assert bool(re.fullmatch(number_regex(low, high) or "(?!)", scientific)) == in_range(float(scientific))


@given(DOUBLES | st.just(sys.float_info.max))
def test_every_double_can_be_written(value):
    assert re.fullmatch(number_regex(None, None), repr(value))
    assert not re.fullmatch(number_regex(None, None), "2e308")


def read_tag(syntax, parameters, raw, mark):
    """What the parser gives out for each character, when `raw` is the value of x."""
    before, between, after = syntax.parameter
    source = call(syntax, {"x": "@"}).replace(syntax.type_marks[0] + "@", mark + raw)
    assert before + "x" + between + mark + raw + after in source
    tools = {"f": Function(name="f", parameters=parameters).parameter_types()}
    output_format = OutputFormat(tool_syntax=syntax, tools=tools, constrained_calls=True)
    parser = OutputParser(output_format, StopStringMatcher([], include_stop=False))
    pieces = []
    for character in source:
        parser.push(character)
        pieces += [delta.text for delta in parser.message.take_deltas()]
    return pieces


DEFINITIONS = {"$defs": {"zip": STRING, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, STRING]}, "a/b": STRING}}


@pytest.mark.parametrize(
    ("schema", "raw", "expected"),
    [
        (OPTIONAL_STRING, "94107", '"94107"'),
        ({"type": ["string", "null"]}, "3.10", '"3.10"'),
        (OPTIONAL_STRING, "null", "null"),
        (OPTIONAL_STRING, "None", "null"),
        (OPTIONAL_STRING, "None of it", '"None of it"'),
        (OPTIONAL_STRING, "true", '"true"'),
        (OPTIONAL_STRING, '{"a": 1}', r'"{\"a\": 1}"'),
        (OPTIONAL_STRING, "", '""'),
        (STRING, "null", '"null"'),
        ({"enum": ["3.10", "3.11"]}, "3.10", '"3.10"'),
        ({"enum": ["2", 1, 3]}, "2", '"2"'),
        ({"enum": ["2", 1, 3]}, "3", "3"),
        ({"enum": ["None", None]}, "None", '"None"'),
        ({"const": "1"}, "1", '"1"'),
        ({"$ref": "#/$defs/zip"}, "94107", '"94107"'),
        ({"$ref": "#/$defs/a~1b"}, "1", '"1"'),
        ({"$ref": "#/$defs/loop"}, "1", '"1"'),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "1", '"1"'),
        ({"oneOf": [STRING, INTEGER]}, "3.10", '"3.10"'),
        ({"oneOf": [STRING, INTEGER]}, "3", "3"),
        ({"anyOf": [STRING, AGE]}, "94107", '"94107"'),
        (NUMBER, "3.10", "3.10"),
        (FLAG, "True", "true"),
        ({"type": ["string", "array"]}, "[draft]", '"[draft]"'),
        ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({}, "3", "3"),
        ({"type": "array"}, '["</parameter></arg_value>"]', '["</parameter></arg_value>"]'),
        ({"type": "array"}, "['5\"']", r'''"['5\"']"'''),
    ],
)
def test_a_tags_value_gets_the_type_that_its_schema_allows(schema, raw, expected):
    behind_a_reference = {"$ref": "#/definitions/root", "definitions": {"root": record(x=schema)}}
    for parameters in (record(x=schema), {"additionalProperties": schema}, behind_a_reference):
        for syntax in map(syntax_named, TAG_SYNTAXES[:-1]):
            assert "".join(read_tag(syntax, parameters | DEFINITIONS, raw, "")) == f'{{"x": {expected}}}'


def test_a_type_mark_decides_only_between_types_that_the_schema_allows():
    syntax = syntax_named("deepseek_v32")
    schemas = (INTEGER, OPTIONAL_STRING, {"type": ["string", "integer"]})
    values = [
        json.loads("".join(read_tag(syntax, record(x=each), "5", mark)))["x"]
        for each in schemas
        for mark in syntax.type_marks
    ]
    assert values == [5, 5, "5", "5", "5", 5]


def test_an_optional_string_streams_once_it_cannot_be_null():
    pieces = read_tag(syntax_named("qwen3_coder"), record(x=OPTIONAL_STRING), "Nope", "")
    assert pieces[pieces.index('"Nop') + 1] == "e"


def test_finding_types_takes_linear_time():
    doubling = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in range(2)]} for n in range(5000)}
    started = time.process_time()
    types = Function(
        name="f", parameters=record(x={"$ref": "#/$defs/0"}, y=STRING) | {"$defs": doubling}
    ).parameter_types()
    assert time.process_time() - started < 1 and types.of("y").kinds == {"string"}


ARITHMETIC = """
?start: sum  // a comment
sum: term (("+" | "-") term)* -> add
term: NUMBER | "(" sum ")" | "a".."c" | "pi"i
%import common.NUMBER
%import common.WS
%ignore WS
"""
NESTED_QUOTES = 'start: "(" start ")" | /"[^"\\n]*"/ "\\n"'


@pytest.mark.parametrize("name", ["hermes", "gemma4", "openai", *TAG_SYNTAXES])
@pytest.mark.parametrize(
    ("syntax", "definition", "valid", "invalid", "is_held"),
    [
        ("lark", APPLY_PATCH, PATCH, PATCH.replace("+", "!"), True),
        ("regex", r'^\d+ "[^"]*"\n?$', '12 "a\\b"\n', "12 a", True),
        ("lark", ARITHMETIC, "(1.5 +\n PI)-b", "(1+", True),
        ("lark", NESTED_QUOTES, '("a<\\"\n)', '("a"', False),
        ("lark", 'start: "x" %json {"type": "integer"}', "x12", "xy", False),
    ],
    ids=["apply_patch", "regex", "recursive", "recursive with escapes", "extension"],
)
def test_a_custom_tools_input_follows_its_grammar(vocabulary, name, syntax, definition, valid, invalid, is_held):
    tool_syntax = syntax_named(name)
    input_grammar = {"syntax": syntax, "definition": definition}
    sampler = vocabulary.for_call(tool_syntax, parameters=record(input=STRING), input_grammar=input_grammar)
    assert sampler.allows(call(tool_syntax, {"input": valid})) and not sampler.miss(written({"input": valid}))
    if is_held:
        assert not sampler.allows(call(tool_syntax, {"input": invalid}))
        assert json.loads(sampler.sample(0)).keys() == {"input"}
    else:
        assert "$.input does not match" in sampler.miss(written({"input": invalid}))


def test_an_invalid_input_grammar_is_refused(vocabulary):
    with pytest.raises(ApiError, match=r"tools\.f cannot be enforced: its lark grammar is invalid.*missing"):
        vocabulary.for_call(syntax_named("hermes"), input_grammar={"syntax": "lark", "definition": "start: missing"})

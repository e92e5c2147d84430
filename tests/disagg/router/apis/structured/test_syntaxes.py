"""Each syntax of tool calls and reasoning: what is written is read back, and what its grammar allows always parses."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import AddedToken, Tokenizer

from disagg.grammar import load_grammar_tokenizer
from disagg.router.apis.structured.grammars import Constraint, GrammarBuilder
from disagg.router.apis.structured.options import Function, StructuredOutputs
from disagg.router.apis.structured.output_parser import OutputFormat
from disagg.router.apis.structured.syntax import HERMES, REASONING_SYNTAXES, THINK, TOOL_SYNTAXES, find_syntax
from disagg.router.apis.text.tool_prompt import write_calls
from tests.parsing import cut, parse

EVERY_SYNTAX = pytest.mark.parametrize("syntax", TOOL_SYNTAXES, ids=lambda syntax: syntax.names[0])
TYPES = Function(name="get", parameters={"properties": {"text": {"type": "string"}}}).parameter_types()
TOOLS = {"get": TYPES, "get.all": TYPES}


TEXT = st.text('a é"\\{}[]<>/\n`,', max_size=8)
VALUES = st.recursive(st.none() | st.booleans() | st.integers(), lambda each: st.lists(each | TEXT, max_size=2))
ARGUMENTS = st.fixed_dictionaries({}, optional={"text": TEXT, "other": VALUES | st.dictionaries(TEXT, VALUES)})


@EVERY_SYNTAX
@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(list(TOOLS)), ARGUMENTS), min_size=1, max_size=2), st.integers())
def test_calls_are_read_back_however_the_text_is_cut(syntax, calls, seed):
    calls = calls if syntax.parallel else calls[:1]
    written = [{"id": "abcdefghi", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    preface = "One moment." if syntax.triggers[0] else ""
    text = f"<think>\nA <b\n</think>\n\n{preface}\n{write_calls(written, syntax)}"
    output_format = OutputFormat(THINK, False, syntax, TOOLS, constrained_calls=True)
    reasoning, content, parsed = parse(cut(text, seed), output_format)
    assert (reasoning, content) == ("A <b", preface)
    assert [(name, json.loads(arguments)) for name, arguments in parsed] == calls


@EVERY_SYNTAX
@settings(max_examples=50)
@given(st.data(), st.integers())
def test_a_damaged_call_is_either_valid_or_comes_back_whole_as_content(syntax, data, seed):
    text = write_calls([{"id": "abcdefghi", "function": {"name": "get", "arguments": {"text": "a", "n": [1]}}}], syntax)
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(TEXT) + text[start + data.draw(st.sampled_from([0, 1, 3, 999])) :]
    output_format = OutputFormat(tool_syntax=syntax, tools=TOOLS)
    _, content, calls = parse(cut(text, seed), output_format)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
    assert calls or content == text
    assert parse([text], output_format)[1:] == (content, calls)
    streamed = parse(cut(text, seed), replace(output_format, constrained_calls=True))
    assert streamed[1:] == (content, calls) or len(streamed[2]) > len(calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"get","arguments":{"text":"a"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "get", "arguments": {"text": "a"}}'),
        ("granite", '<tool_call>[{"arguments": {"text": "a"}, "name": "get"}]'),
        ("granite", '<tool_call>[{"arguments": {"text": "a"}, "name": "get"}}]'),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "get", "parameters": {"text": "a"}}'),
        ("mistral", '[TOOL_CALLS] [{"name": "get", "arguments": {"text": "a"}, "id": "abcdefghi"}]'),
        ("glm45", "<tool_call>get<arg_key>text</arg_key> <arg_value>a</arg_value></tool_call>"),
        ("glm47", "<tool_call>get<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>"),
        ("openai", ' to=functions.get<|channel|>commentary json<|message|>{"text": "a"}'),
        ("openai", '<|channel|>analysis to=functions.get<|message|>{"text": "a"}'),
        ("qwen3_coder", "<tool_call><function=get><parameter=text>a</parameter></function></tool_call>"),
    ],
)
def test_the_liberties_that_models_take(name, text):
    output_format = OutputFormat(tool_syntax=find_syntax(TOOL_SYNTAXES, name, ""), tools=TOOLS)
    _, content, [(called, arguments)] = parse(list(text), output_format)
    assert (content, called, json.loads(arguments)) == ("", "get", {"text": "a"})


def in_gemmas_notation(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemmas_notation(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemmas_notation, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


@given(
    st.dictionaries(st.sampled_from(["a", "é b"]), TEXT | VALUES | st.fixed_dictionaries({"c": VALUES})), st.integers()
)
def test_gemmas_arguments_become_json(arguments, seed):
    reasoning, syntax = (find_syntax(each, "gemma4", "") for each in (REASONING_SYNTAXES, TOOL_SYNTAXES))
    text = f"<|channel>thought\nHm.\n<channel|><|tool_call>call:get{in_gemmas_notation(arguments)}<tool_call|>"
    parsed = parse(cut(text, seed), OutputFormat(reasoning, False, syntax, TOOLS))
    assert parsed == ("Hm.", "", [["get", json.dumps(arguments, ensure_ascii=False)]])


CHANNELS = OutputFormat(
    find_syntax(REASONING_SYNTAXES, "openai_gptoss", ""), False, find_syntax(TOOL_SYNTAXES, "openai", ""), TOOLS, False
)
NEXT_MESSAGE = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT_MESSAGE}"
FINAL = "<|channel|>final<|message|>"
CHANNEL_CALL = '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"other": [9]}'


@given(st.integers())
def test_channels_become_reasoning_content_and_calls(seed):
    assert parse(cut(f"{ANALYSIS}{FINAL}Yes.", seed), CHANNELS) == ("Hm.", "Yes.", [])
    assert parse(cut(f"{FINAL}Yes.", seed), CHANNELS) == ("", "Yes.", [])
    text = f"{ANALYSIS}<|channel|>commentary<|message|>One moment.{NEXT_MESSAGE}{CHANNEL_CALL}"
    assert parse(cut(text, seed), CHANNELS) == ("Hm.", "One moment.", [["get", '{"other": [9]}']])


@pytest.mark.parametrize("text", [" \n<thin", "  plain <think>text</think>", '<tool_call>{"name": "unknown"} '])
def test_other_text_is_left_as_it_is(text):
    assert parse(list(text), OutputFormat(THINK, False, HERMES, TOOLS)) == ("", text, [])


SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "enum": ["é", "1"]},
        "other": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "maxItems": 2},
        "free": {"type": "string"},
    },
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["other"],
    "additionalProperties": False,
}
FUNCTIONS = [Function(name=name, parameters=SCHEMA, strict=True) for name in TOOLS]


@pytest.fixture(scope="module", params=["markers are tokens", "markers are text"])
def vocabulary(request, tiny, tmp_path_factory):
    tokenizer = Tokenizer.from_file(str(tiny("llama") / "tokenizer.json"))
    if request.param == "markers are tokens":
        literals = " ".join(text for syntax in TOOL_SYNTAXES for text in OutputFormat(THINK, False, syntax).literals)
        pattern = r"</?(?:think|arg_\w+|[\w:]*tool_call\|?)>|<(?!｜DSML)[|｜].*?>|\[[A-Z_]+\]|｜DSML｜"
        markers = sorted(set(re.findall(pattern, literals + ANALYSIS)))
        tokenizer.add_tokens([AddedToken(marker, special=marker[0] in "[｜") for marker in markers])
    folder = tmp_path_factory.mktemp("vocabulary")
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer, load_grammar_tokenizer(folder, tokenizer.get_vocab_size())


def matcher_for(vocabulary, constraint, output_format):
    tokenizer, grammar_tokenizer = vocabulary
    added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
    return LLMatcher(
        grammar_tokenizer, GrammarBuilder(grammar_tokenizer, added).build(constraint, output_format), log_level=0
    )


def accepts(vocabulary, matcher, text):
    matcher = matcher.deep_copy()
    for token in vocabulary[0].encode(text).ids:
        if not matcher.compute_logit_bias()[token] or not matcher.consume_token(token):
            return False
    return matcher.is_accepting()


def random_answer(vocabulary, matcher, rng):
    """Free text would go on for ever, so every few tokens it tries to write an ending."""
    tokenizer, grammar_tokenizer = vocabulary
    ends = ("</think>", "\n</parameter>\n", "</arg_value>", "</｜DSML｜parameter>", '"')
    endings = [tokenizer.encode(text).ids for text in ends]
    tokens = []
    while True:
        ending = rng.choice(endings)
        if rng.random() < 0.3 and matcher.validate_tokens(ending) == len(ending):
            chosen = ending
        else:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            chosen = [int(rng.choice(mask.nonzero()[0]))]
        assert not matcher.is_error(), matcher.get_error()
        if chosen == [grammar_tokenizer.eos_token]:
            return tokenizer.decode(tokens, skip_special_tokens=False)
        assert matcher.consume_tokens(chosen)
        tokens += chosen


@EVERY_SYNTAX
def test_whatever_a_required_calls_grammar_allows_is_a_valid_call(vocabulary, syntax):
    tools = {function.name: function.parameter_types() for function in FUNCTIONS}
    for seed in range(12):
        output_format = OutputFormat(
            THINK, seed % 2 == 0, syntax, tools, parallel_calls=syntax.parallel and seed % 3 > 0
        )
        matcher = matcher_for(vocabulary, Constraint(functions=FUNCTIONS, must_call=True), output_format)
        text = random_answer(vocabulary, matcher, random.Random(seed))
        _, content, calls = parse(cut(text, seed), output_format)
        assert calls and not content, text
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMA)


@EVERY_SYNTAX
def test_with_strict_tools_a_model_may_answer_or_call_but_not_call_wrongly(vocabulary, syntax):
    def call(value):
        function = {"name": "get", "arguments": {"other": [value]}}
        return write_calls([{"id": "abcdefghi", "function": function}], syntax)

    output_format = OutputFormat(THINK, False, syntax, TOOLS)
    free = matcher_for(vocabulary, Constraint(functions=FUNCTIONS), output_format)
    answer = StructuredOutputs(choice=["yes", "no"])
    either = matcher_for(vocabulary, Constraint(answer, "structured_outputs", FUNCTIONS), output_format)
    texts = ["Hello.", "yes", call(9), call(10), "\n<think>Hm.</think>\n\nno"]
    texts += [f"<think>Hm.</think>\n{call(9).lstrip()}"]
    assert [accepts(vocabulary, free, text) for text in texts] == [True, True, True, False, True, True]
    assert [accepts(vocabulary, either, text) for text in texts] == [False, True, True, False, True, True]
    if syntax.triggers[0]:
        assert [accepts(vocabulary, free, f"A <b.{call(value)}") for value in (9, 10)] == [True, False]


def test_a_regexs_digits_are_ascii(vocabulary):
    constraint = Constraint(StructuredOutputs(regex=r"[\d.]/\d\w"), "structured_outputs")
    matcher = matcher_for(vocabulary, constraint, OutputFormat())
    assert [accepts(vocabulary, matcher, text) for text in ("1/2é", "./2a", "٣/2a", "1/٣a")] == [True] * 2 + [False] * 2


def test_with_channels_a_schema_applies_to_the_final_one(vocabulary):
    free = matcher_for(vocabulary, Constraint(functions=FUNCTIONS), CHANNELS)
    either = matcher_for(vocabulary, Constraint(StructuredOutputs(choice=["yes"]), "choice", FUNCTIONS), CHANNELS)
    texts = ["yes", f"{FINAL}yes", f"{ANALYSIS}{FINAL}no", ANALYSIS + CHANNEL_CALL, CHANNEL_CALL.replace("9", "10")]
    assert [accepts(vocabulary, free, text) for text in texts] == [False, True, True, True, False]
    assert [accepts(vocabulary, either, text) for text in texts] == [False, True, False, True, False]

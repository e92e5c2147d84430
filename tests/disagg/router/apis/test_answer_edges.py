"""Where reasoning, stop strings, calls and max_tokens meet. The result is the same streamed or not, in every API."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic_core import from_json

from disagg.router.apis.structured.options import Function
from disagg.router.apis.structured.output_parser import HELD_CHARACTERS, OutputFormat
from disagg.router.apis.structured.syntax import HERMES, REASONING_SYNTAXES, THINK, TOOL_SYNTAXES, find_syntax
from disagg.router.apis.text.tool_prompt import write_calls
from tests.parsing import cut, parse_blocks
from tests.scripted_model import CITY, QUESTION, WEATHER, call_text, scripted_model

TOOLS = {"weather": Function(name="weather", parameters=CITY).parameter_types()}
CHANNELS = find_syntax(REASONING_SYNTAXES, "openai_gptoss", "")
OSLO = ["weather", '{"city": "Oslo"}']
WORDS = st.lists(st.sampled_from(["the", "a", "é", " ", "\n", "<", '"', "}"]), max_size=4).map("".join)
STOPS = st.lists(st.sampled_from(["the", "\n\n", "é", "l", "}\n", "a<", "ink>"]), max_size=2)


def written_call(syntax, city="Oslo"):
    return write_calls([{"id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": city}}}], syntax)


@st.composite
def any_text(draw, syntax, reasoning, cities=WORDS):
    """Words, markers, calls and damaged calls, in any order."""
    calls = cities.map(lambda city: written_call(syntax, city))
    damaged = st.tuples(calls, st.integers(0, 80), WORDS).map(lambda each: each[0][: -each[1]] + each[2])
    parts = draw(st.lists(WORDS | calls | damaged | st.sampled_from(reasoning.literals), max_size=6))
    return draw(st.sampled_from(["", reasoning.start])) + "".join(parts)


@pytest.mark.parametrize("syntax", TOOL_SYNTAXES, ids=lambda syntax: syntax.names[0])
@settings(max_examples=40)
@given(st.data(), STOPS, st.lists(st.booleans(), min_size=4, max_size=4), st.integers())
def test_neither_chunking_nor_streaming_changes_what_is_parsed(syntax, data, stop, switches, seed):
    is_open, parallel, constrained, is_cut = switches
    reasoning = CHANNELS if "openai" in syntax.names else THINK
    text = data.draw(any_text(syntax, reasoning, WORDS | st.just("o" * HELD_CHARACTERS)))
    output_format = OutputFormat(reasoning, is_open, syntax, TOOLS, parallel, constrained)
    blocks, stopped, malformed = whole = parse_blocks([text], output_format, stop, is_cut, stream=False)
    assert parse_blocks(cut(text, seed), output_format, stop, is_cut) == whole
    assert parse_blocks(list(text), output_format, stop, is_cut) == whole

    calls = [arguments for kind, arguments in blocks if kind == "weather"]
    assert parallel or len(calls) <= 1
    if not malformed:  # only max_tokens may leave a call unfinished without an error
        for arguments in calls[:-1] if is_cut and not stopped else calls:
            assert isinstance(json.loads(arguments), dict)


@pytest.mark.parametrize("syntax", [each for each in TOOL_SYNTAXES if each.triggers[0]], ids=lambda each: each.names[0])
@settings(max_examples=5)
@given(seed=st.integers())
def test_calls_in_reasoning_are_calls_only_if_the_model_ends_there(syntax, seed):
    def parsed(text, **options):
        return parse_blocks(cut(text, seed), OutputFormat(THINK, True, syntax, TOOLS), **options)[0]

    call = written_call(syntax)
    assert parsed(f"Hm.\n{call}\n{call}\n") == [["reasoning", "Hm."], OSLO, OSLO]
    assert parsed(f"Or {call}? No.\n{call}") == [["reasoning", f"Or {call}? No."], OSLO]
    assert parsed(f"Hm.{call}\n</think>\n\nNo.") == [["reasoning", f"Hm.{call}".strip()], ["text", "No."]]
    assert parsed(f"Hm.{call} No.") == [["reasoning", f"Hm.{call} No."]]
    assert parsed(f"Hm.{call}", is_cut=True) == [["reasoning", f"Hm.{call}"]]


def test_stop_strings_see_neither_the_reasoning_nor_the_markers_around_it():
    stop = ["the", "\n\n", "final", ">"]
    expected = ([["reasoning", "the\n\nend"], ["text", "It is "]], "the", None)
    assert parse_blocks("\n<think>the\n\nend</think>\n\nIt is the end", OutputFormat(THINK), stop) == expected
    text = f"{CHANNELS.start}the\n\nend{CHANNELS.end}{CHANNELS.channel_markers[0]}It is the end"
    assert parse_blocks(text, OutputFormat(CHANNELS), stop) == expected


def test_a_call_that_has_begun_is_malformed_unless_max_tokens_cut_it_short():
    output_format = OutputFormat(tool_syntax=HERMES, tools=TOOLS, constrained_calls=True)
    half = call_text("Oslo").partition("lo")[0]
    assert parse_blocks(half, output_format)[2] == "weather"
    assert parse_blocks(half, output_format, is_cut=True) == ([["weather", '{"city": "Os']], None, None)
    assert parse_blocks(half + '" <', output_format, is_cut=True)[2] == "weather"
    assert parse_blocks(call_text("Oslo") + half, replace(output_format, parallel_calls=False)) == ([OSLO], None, None)


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    with scripted_model(tiny("llama"), tmp_path_factory.mktemp("scripted")) as stack:
        stack.openai = openai.OpenAI(base_url=f"{stack.url}/v1", api_key="any", max_retries=0)
        stack.anthropic = anthropic.Anthropic(base_url=stack.url, api_key="any", max_retries=0)
        yield stack


def partial_json(arguments):
    return from_json(arguments, allow_partial=True)


def ask_chat(stack, stream, stop, max_tokens, strict):
    tool = {"type": "function", "function": WEATHER["function"] | {"strict": strict}}
    options = dict(model="tiny", messages=QUESTION, tools=[tool], stop=stop, max_tokens=max_tokens)
    if stream:
        state = ChatCompletionStreamState()
        for chunk in stack.openai.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        [choice] = state.current_completion_snapshot.choices
    else:
        [choice] = stack.openai.chat.completions.create(**options).choices
    message = choice.message
    blocks = [("reasoning", getattr(message, "reasoning", "")), ("text", message.content)]
    calls = [("call", partial_json(call.function.arguments)) for call in message.tool_calls or ()]
    return [block for block in blocks if block[1]] + calls, choice.finish_reason == "length"


def ask_responses(stack, stream, stop, max_tokens, strict):
    tools = [{"type": "function", **WEATHER["function"], "strict": strict}]
    options = dict(model="tiny", input=QUESTION, tools=tools, max_output_tokens=max_tokens)
    if stream:
        *events, last = stack.openai.responses.create(**options, stream=True)
        response = last.response
        done = [event.item for event in events if event.type == "response.output_item.done"]
        for call in (item for item in done if item.type == "function_call" and item.status == "completed"):
            json.loads(call.arguments)  # an agent runs it at this event
        if response.error:
            raise openai.OpenAIError(response.error.message)
        assert done == response.output
    else:
        response = stack.openai.responses.create(**options)
    kinds = {"reasoning": "reasoning", "message": "text"}
    blocks = [
        (kinds[item.type], item.content[0].text) if item.type in kinds else ("call", partial_json(item.arguments))
        for item in response.output
    ]
    return blocks, response.status == "incomplete"


def ask_messages(stack, stream, stop, max_tokens, strict):
    tools = [{"name": "weather", "input_schema": CITY, "strict": strict}]
    options = dict(model="tiny", messages=QUESTION, tools=tools, stop_sequences=stop, max_tokens=max_tokens)
    if stream:
        with stack.anthropic.messages.stream(**options, thinking={"type": "adaptive"}) as streamed:
            message = streamed.get_final_message()
    else:
        message = stack.anthropic.messages.create(**options, thinking={"type": "adaptive"})
    kinds = {"thinking": ("reasoning", "thinking"), "text": ("text", "text"), "tool_use": ("call", "input")}
    blocks = [(kinds[block.type][0], getattr(block, kinds[block.type][1])) for block in message.content]
    return blocks, message.stop_reason == "max_tokens"


def ask_every_way(stack, stop=(), max_tokens=999, strict=False):
    """The blocks and whether max_tokens cut them, or else "malformed". Asserts that all the ways agree."""

    def ask(way):
        api, stream = way
        try:
            return api(stack, stream, list(stop), max_tokens, strict)
        except (openai.OpenAIError, anthropic.APIError) as error:
            assert "arguments for weather" in str(error)
            return "malformed"

    apis = [ask_chat, ask_messages] if stop else [ask_chat, ask_messages, ask_responses]  # that has no stop strings
    with ThreadPoolExecutor() as threads:
        chat, streamed_chat, result, *others = threads.map(ask, [(api, s) for api in apis for s in (False, True)])
    assert others == [result] * len(others) and chat == streamed_chat
    if result == "malformed":
        assert chat == result
    else:  # a chat has all the text in one field
        blocks, is_cut = result
        texts = [(kind, "".join(text for each, text in blocks if each == kind)) for kind in ("reasoning", "text")]
        assert chat == ([each for each in texts if each[1]] + [each for each in blocks if each[0] == "call"], is_cut)
    return result


@settings(max_examples=25)
@given(any_text(HERMES, THINK), st.just([]) | STOPS, st.just(999) | st.integers(1, 120), st.booleans())
def test_all_three_apis_give_the_same_answer_streamed_or_not(stack, text, stop, max_tokens, strict):
    stack.writes(text)
    ask_every_way(stack, stop, max_tokens, strict)


CALL = ("call", {"city": "Oslo"})
HALF_A_CALL = call_text("Oslo").partition("lo")[0]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (f"<think>Hm.\n{call_text('Oslo')}", {}, ([("reasoning", "Hm."), CALL], False)),
        ("<think>the</think>See the", {"stop": ["the"]}, ([("reasoning", "the"), ("text", "See ")], False)),
        (f"One.{call_text('Oslo')}Two.", {}, ([("text", "One."), CALL, ("text", "Two.")], False)),
        (call_text("Oslo"), {"strict": True, "max_tokens": 45}, ([("call", {})], True)),
        (call_text("Oslo"), {"strict": True, "stop": ["lo"]}, "malformed"),
        (f'{HALF_A_CALL}" <{call_text("Oslo")}', {"strict": True}, "malformed"),
        (HALF_A_CALL + "o" * HELD_CHARACTERS, {}, "malformed"),
    ],
    ids=["open reasoning", "stop", "text after a call", "cut", "stopped call", "damaged call", "long unfinished call"],
)
def test_what_every_api_makes_of_an_edge(stack, text, options, expected):
    stack.writes(text)
    assert ask_every_way(stack, **options) == expected

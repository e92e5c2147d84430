"""Tools, reasoning and schemas through each API and its official client. The model's words are scripted."""

import asyncio
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import metadata

import anthropic
import openai
import pytest
import requests
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from disagg.router.apis.structured.output_parser import HELD_CHARACTERS
from disagg.router.apis.structured.schema.parameter_types import find_parameter_types
from tests.deployments import eventually
from tests.local_stack import events
from tests.schemas import schema_format
from tests.scripted_model import CITY, QUESTION, WEATHER, call_text, scripted_model
from tests.vllm_stack import Doubles

CHAT = "/v1/chat/completions"
KEY = "sesame"
TWO_CALLS = f"<think>\nHm.\n</think>\n\nLet me look.\n{call_text('Oslo')}\n{call_text('Łódź')}"
CITIES = [{"city": "Oslo"}, {"city": "Łódź"}]
SECOND_TURN = (
    f"<turn>user: Rain?<end><turn>assistant: <think>Hm.</think>Let me look.{call_text('Oslo')}{call_text('Łódź')}<end>"
    "<turn>tool: wet<end><turn>tool: dry<end><turn>assistant: "
)
RESPONSES_TOOL = {"type": "function", **WEATHER["function"]}
MESSAGES_TOOL = {"name": "weather", "input_schema": CITY}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TRACEPARENT = f"00-{'a1' * 16}-{'b2' * 8}-01"
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    with scripted_model(tiny("llama"), tmp_path_factory.mktemp("scripted")) as stack:
        stack.openai = openai.OpenAI(base_url=f"{stack.url}/v1", api_key=KEY, max_retries=0)
        stack.anthropic = anthropic.Anthropic(base_url=stack.url, api_key=KEY, max_retries=0)
        yield stack
        eventually(lambda: stack.router._admission.memory.used == 0)


def chat(stack, stream=False, **options):
    options = dict(model="tiny", messages=QUESTION) | options
    if not stream:
        return stack.openai.chat.completions.create(**options)
    state = ChatCompletionStreamState()
    for chunk in stack.openai.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_chat_completions(stack, stream):
    stack.writes(TWO_CALLS)
    reply = chat(stack, stream, tools=[WEATHER])
    message = reply.choices[0].message
    assert (message.reasoning, message.content, reply.choices[0].finish_reason) == ("Hm.", "Let me look.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len({call.id for call in message.tool_calls}) == 2
    assert reply.usage.completion_tokens_details.reasoning_tokens == 7
    assert stack.params().grammar is None

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["wet", "dry"], strict=True)
    ]
    chat(stack, tools=[WEATHER], messages=[*QUESTION, message.model_dump(), *results])
    assert stack.prompt() == "<turn>tools: weather<end>" + SECOND_TURN


def streamed_arguments(stack, text, **options):
    stack.writes(text)
    chunks = events(stack.post(CHAT, messages=QUESTION, tools=[WEATHER], stream=True, **options))
    first, *rest = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert first["function"]["name"] == "weather" and all(call.keys() == {"index", "function"} for call in rest)
    return [call["function"]["arguments"] for call in (first, *rest)]


def test_arguments_are_streamed_as_they_are_written_if_they_are_constrained_or_long(stack):
    assert streamed_arguments(stack, call_text("Oslo"), tool_choice="required") == list('{"city": "Oslo"}')
    assert streamed_arguments(stack, call_text("Oslo")) == ['{"city": "Oslo"}']
    arguments = json.dumps({"city": "o" * HELD_CHARACTERS})
    held, rest = arguments[: HELD_CHARACTERS + 1], arguments[HELD_CHARACTERS + 1 :]
    assert streamed_arguments(stack, call_text("o" * HELD_CHARACTERS)) == [held, *rest]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        (call_text('O"slo'), {}, "stop"),
        (call_text("Oslo").replace("weather", "whether"), {}, "stop"),
        (call_text("Oslo")[:50], {"max_tokens": 40}, "length"),
    ],
)
def test_a_malformed_call_comes_back_as_content(stack, text, options, reason, stream):
    stack.writes(text)
    choice = chat(stack, stream, tools=[WEATHER], **options).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, reason)


def test_the_end_of_a_call_and_the_text_after_it_may_share_a_chunk(stack):
    stack.writes(call_text("Oslo") + "Done.")
    options = dict(model="tiny", messages=QUESTION, tools=[MESSAGES_TOOL], tool_choice={"type": "any"}, max_tokens=99)
    held_back = 'lo"}}\n</tool_call>Done!'  # as it may yet become this stop string
    with stack.anthropic.messages.stream(**options, stop_sequences=[held_back]) as streamed:
        call, text = streamed.get_final_message().content
    assert (call.input, text.text) == ({"city": "Oslo"}, "Done.")


def test_tool_choice_and_parallel_tool_calls(stack):
    stack.writes(TWO_CALLS)
    assert len(chat(stack, tools=[WEATHER], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert chat(stack, tools=[WEATHER], tool_choice="none").choices[0].message.tool_calls is None
    assert stack.params().bad_words == (tuple(stack.tokenizer.encode("<tool_call>")),) and "weather" in stack.prompt()

    other = {
        "type": "function",
        "function": {"name": "other", "parameters": {"properties": {"a": {"pattern": "(?=)"}}}},
    }
    named = {"type": "function", "function": {"name": "weather"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice, has_other in [("required", True), (named, False), (allowed, False)]:
        chat(stack, tools=[WEATHER, other], tool_choice=choice)
        assert "weather" in stack.params().grammar and ("other" in stack.params().grammar) == has_other


def test_tool_choice_none_hides_the_tools_from_a_model_whose_calls_begin_with_plain_text(tiny, tmp_path):
    with scripted_model(tiny("llama"), tmp_path, tool_call_parser="llama3_json") as llama:
        for choice, is_shown in [("auto", True), ("none", False)]:
            assert llama.post(CHAT, messages=QUESTION, tools=[WEATHER], tool_choice=choice, max_tokens=1).ok
            assert ("weather" in llama.prompt()) == is_shown


def test_reasoning_has_its_own_field_unless_the_parser_is_none(stack, tiny, tmp_path):
    def message(stack, **options):
        return stack.post(CHAT, messages=QUESTION, **options).json()["choices"][0]["message"]

    split = {"role": "assistant", "reasoning": "Hm.", "content": "Yes."}
    stack.writes("Hm.</think>Yes.")
    assert message(stack, chat_template_kwargs={"opens": True}) == split
    text = "<think>Hm.</think>Yes."
    stack.writes(text)
    assert message(stack) == split
    assert message(stack, reasoning_effort="high") == split and "effort: high" in stack.prompt()
    assert message(stack, include_reasoning=False) == {"role": "assistant", "content": "Yes."}
    message(stack, reasoning_effort="none")
    assert stack.prompt().endswith("<think></think>")

    with scripted_model(tiny("llama"), tmp_path, reasoning_parser="none") as unparsed:
        unparsed.writes(text)
        assert message(unparsed) == {"role": "assistant", "content": text}


def test_gpt_oss_channels_become_a_messages_fields(tiny, tmp_path):
    template = """{#- <|channel|>analysis <|channel|>commentary <|call|> -#}
    {{ tools }}{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}<|end|><|start|>assistant"""
    special_tokens = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
    analysis = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    with scripted_model(tiny("llama"), tmp_path, template, special_tokens) as channels:
        channels.writes(analysis + "final<|message|>Yes.")
        message = channels.post(CHAT, messages=QUESTION).json()["choices"][0]["message"]
        assert message == {"role": "assistant", "reasoning": "Hm.", "content": "Yes."}

        channels.writes(analysis + 'commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}')
        reply = channels.post(CHAT, messages=[*QUESTION, message], tools=[WEATHER])
        [call] = reply.json()["choices"][0]["message"]["tool_calls"]
        assert call["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        assert "Rain?Hm.Yes." in channels.prompt()


def test_documents_and_tools_reach_the_template_in_tokenize_too(stack):
    stack.writes("Yes.")
    body = dict(messages=QUESTION, tools=[WEATHER], documents=[{"text": "It rains."}])
    stack.post(CHAT, **body)
    assert stack.prompt().startswith("<turn>tools: weather<end><turn>document: It rains.<end>")
    assert stack.post("/tokenize", **body).json()["tokens"] == stack.tokenizer.encode(stack.prompt())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", dict(prompt="Hi")),
        (CHAT, dict(messages=QUESTION)),
        ("/v1/responses", dict(input="Hi")),
        ("/v1/messages", dict(messages=QUESTION, max_tokens=9)),
    ],
)
def test_priority_reaches_the_engine(stack, path, body):
    stack.writes("Yes.")
    assert stack.post(path, **body, priority=-3).ok and stack.params().priority == -3
    assert stack.post(path, **body).ok and stack.params().priority == 0
    assert stack.post(path, **body, priority="high").status_code == 400


def strict_tool(schema):
    return {"tools": [{"type": "function", "function": {"name": "f", "strict": True, "parameters": schema}}]}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {}}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (schema_format({"oneOf": [{}, {}]}), "no value satisfies the schema"),
        ({"response_format": {"type": "json_schema", "json_schema": CITY}}, "in a field named schema"),
        ({"structured_outputs": {"json": True}}, "structured_outputs.json: Input"),
        (schema_format({"type": "string", "minLength": "a"}), "minLength"),
        (schema_format({"$ref": "#/$defs/missing"}), "missing"),
        (schema_format({"description": "x" * 300_000}), "the limit is 262144"),
        (schema_format(CHAIN), "too deep or too complex"),
        (
            strict_tool({"properties": {"a": {"type": "str"}}}),
            "tools.f cannot be enforced: #/properties/a/type",
        ),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (strict_tool({"enum": [0] * 100_000}), "more than 100000 JSON values"),
        ({"documents": [json.loads('{"a":' * 65 + "1" + "}" * 65)]}, "more than 64 levels"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "--engine vllm"),
        ({"response_format": {"type": "structural_tag"}}, "--engine vllm"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "either"),
        ({"tools": [WEATHER, WEATHER]}, "two tools are named weather"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "names other"),
        ({"tool_choice": "required"}, "no tools"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "See."}, IMAGE]}]}, "--engine vllm"),
        ({"messages": [{"tool_calls": [0] * 16_385}]}, "the limit is 16384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_gets_a_400_that_names_it(stack, options, named):
    stack.writes("{}")
    reply = stack.post(CHAT, **dict(messages=QUESTION) | options)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]


def test_descriptions_do_not_count_towards_a_grammars_size(stack):
    stack.writes(call_text("Oslo"))
    tool = {"type": "function", "function": WEATHER["function"] | {"description": "x" * 300_000}}
    assert chat(stack, tools=[tool], tool_choice="required").choices[0].finish_reason == "tool_calls"


def test_parameter_types_are_found_only_for_tags_and_not_on_the_event_loop(stack, tiny, tmp_path, monkeypatch):
    def find(schema):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        found.append(schema)
        return find_parameter_types(schema)

    found = []
    monkeypatch.setattr("disagg.router.apis.structured.options.find_parameter_types", find)
    stack.writes(call_text("Oslo"))
    assert chat(stack, tools=[WEATHER]).choices[0].message.tool_calls and not found
    with scripted_model(tiny("llama"), tmp_path, tool_call_parser="glm47") as glm:
        glm.writes("<tool_call>weather<arg_key>city</arg_key><arg_value>94107</arg_value></tool_call>")
        [call] = glm.post(CHAT, messages=QUESTION, tools=[WEATHER]).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"city": "94107"}' and found == [CITY]


def test_the_final_check_leaves_out_a_stop_token_that_is_shown(stack):
    options = schema_format({"uniqueItems": True}) | dict(include_stop_str_in_output=True, skip_special_tokens=False)
    stack.writes("[1, 2]")
    assert stack.post(CHAT, messages=QUESTION, **options).json()["choices"][0]["message"]["content"] == "[1, 2]<end>"
    stack.writes("[1, 1]")
    assert "uniqueItems" in stack.post(prompt="Hi", **options).json()["error"]["message"]


def test_a_lenient_schema_may_have_what_cannot_be_enforced(stack):
    stack.writes("[]")
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path"}}
    assert stack.post(CHAT, messages=QUESTION, **schema_format(schema | {"x-guidance": {"lenient": True}})).ok


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (CHAT, dict(echo=False, verbosity="low", prompt_cache_retention="24h")),
        ("/v1/messages", dict(speed="fast", mcp_servers=[], output_format={"type": "json_schema", "schema": CITY})),
    ],
)
def test_hints_and_older_names_are_accepted(stack, path, options):
    stack.writes("{}")
    assert stack.post(path, messages=QUESTION, max_tokens=9, **options).ok
    assert bool(stack.params().grammar) == ("output_format" in options)


def test_a_grammar_that_takes_too_long_keeps_no_other_waiting(stack, monkeypatch):
    stack.writes("{}")
    [model] = stack.router._models.by_version.values()
    compiler, quick_is_answered = model.tokenizer.grammars._slow, threading.Event()

    def exchange(job, real=compiler._exchange):
        outcome = real(job)
        quick_is_answered.wait(60)  # the slow job must not end first, however fast the machine is
        return outcome

    monkeypatch.setattr(compiler, "_exchange", exchange)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(stack.post, CHAT, messages=QUESTION, structured_outputs={"regex": "a?" * 100_000})
        eventually(compiler._queue.locked)
        assert stack.post(CHAT, messages=QUESTION, **schema_format({"title": "quick"})).ok
        assert compiler._queue.locked() and not slow.done()
        quick_is_answered.set()
        assert "too deep or too complex" in slow.result().json()["error"]["message"]


def test_grammars_are_cached_and_their_process_is_replaced_if_it_dies(stack):
    stack.writes("{}")
    assert stack.post(CHAT, messages=QUESTION, **schema_format({"title": "first"})).ok
    [model] = stack.router._models.by_version.values()
    process = model.tokenizer.grammars._quick._process
    process.kill()
    process.wait()
    assert stack.post(CHAT, messages=QUESTION, **schema_format({"title": "first"})).ok
    assert model.tokenizer.grammars._quick._process is process
    assert stack.post(CHAT, messages=QUESTION, **schema_format({"title": "second"})).ok


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_responses(stack, stream):
    stack.writes(TWO_CALLS)
    options = dict(model="tiny", instructions="Be brief.", tools=[RESPONSES_TOOL], store=False)
    if stream:
        with stack.openai.responses.stream(**options, input="Rain?") as streamed:
            deltas = [event.delta for event in streamed if event.type.endswith(".delta")]
            response = streamed.get_final_response()
        assert "".join(deltas) == 'Hm.Let me look.{"city": "Oslo"}{"city": "Łódź"}'
    else:
        response = stack.openai.responses.create(**options, input="Rain?")
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == ("Hm.", "Let me look.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert response.usage.output_tokens_details.reasoning_tokens == 7

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["wet", "dry"], strict=True)
    ]
    history = [{"role": "developer", "content": "Be kind."}, *QUESTION, *response.output, *results]
    stack.openai.responses.create(**options, input=history)
    assert stack.prompt() == "<turn>tools: weather<end><turn>system: Be brief.\n\nBe kind.<end>" + SECOND_TURN


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_in_messages(stack, stream):
    stack.writes(TWO_CALLS)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    options = dict(model="tiny", system=system, tools=[MESSAGES_TOOL], thinking=THINKING)
    if stream:
        with stack.anthropic.messages.stream(**options, messages=QUESTION, max_tokens=2000) as streamed:
            message = streamed.get_final_message()
    else:
        message = stack.anthropic.messages.create(**options, messages=QUESTION, max_tokens=2000)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Let me look.", "tool_use")
    assert [call.input for call in calls] == CITIES

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ["wet", "dry"], strict=True)
    ]
    history = [*QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    usage = stack.anthropic.messages.create(**options, messages=history, max_tokens=2000).usage
    assert stack.prompt() == "<turn>tools: weather<end><turn>system: Be brief.<end>" + SECOND_TURN
    assert stack.anthropic.messages.count_tokens(**options, messages=history).input_tokens == usage.input_tokens


def test_anthropics_tool_runner_goes_on_without_a_thread(stack):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return f"wet in {city}"

    stack.writes(call_text("Oslo"))
    options = dict(model="tiny", messages=QUESTION, tools=[weather], max_tokens=99, max_iterations=2)
    assert len(list(stack.anthropic.beta.messages.tool_runner(**options))) == 2
    assert "<turn>tool: wet in Oslo<end>" in stack.prompt()


def test_a_billing_line_that_changes_with_each_request_stays_out_of_the_prompt(stack):
    stack.writes("No.")
    line = "x-anthropic-billing-header: cc_version=2.1; cch=fa690;"
    for system in ([{"type": "text", "text": text} for text in (line, "Be brief.")], f"{line}\n\nBe brief."):
        stack.anthropic.messages.create(model="tiny", system=system, messages=QUESTION, max_tokens=9)
        assert stack.prompt().startswith("<turn>system: Be brief.<end><turn>user")


def test_messages_stop_continue_and_think_only_when_asked(stack):
    def create(messages=QUESTION, max_tokens=99, **options):
        reply = stack.anthropic.messages.create(model="tiny", messages=messages, max_tokens=max_tokens, **options)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    stack.writes("one, two")
    assert create() == ("one, two", "end_turn", None) and stack.prompt().endswith("<think></think>")
    assert create(stop_sequences=["x", ", "]) == ("one", "stop_sequence", ", ")
    assert create(max_tokens=2) == ("on", "max_tokens", None)
    create([*QUESTION, {"role": "assistant", "content": "Zero,"}])
    assert stack.prompt().endswith("<turn>assistant: Zero,")


@pytest.mark.parametrize(
    ("path", "body", "whole_type", "event_type"),
    [
        ("/v1/responses", dict(input="Hi", tools=[RESPONSES_TOOL | {"strict": False}]), Response, ResponseStreamEvent),
        ("/v1/responses", dict(input="Hi", max_output_tokens=3), Response, ResponseStreamEvent),
        (
            "/v1/messages",
            dict(messages=QUESTION, tools=[MESSAGES_TOOL], thinking=THINKING, max_tokens=999),
            Message,
            RawMessageStreamEvent,
        ),
    ],
)
def test_every_reply_and_event_has_all_that_the_clients_types_require(stack, path, body, whole_type, event_type):
    stack.writes(TWO_CALLS)
    whole_type.model_validate(stack.post(path, **body).json())
    adapter = TypeAdapter(event_type)
    *frames, rest = stack.post(path, **body, stream=True).content.decode().split("\n\n")
    assert frames and not rest
    for frame in frames:
        name, data = frame.split("\n")
        assert name == f"event: {adapter.validate_json(data.removeprefix('data: ')).type}"


@pytest.mark.parametrize(
    ("path", "options", "named"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        ("/v1/responses", {"truncation": "auto"}, "truncation"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]},
            "--engine vllm",
        ),
        ("/v1/responses", {"input": QUESTION * 8193}, "the limit is 8192"),
        ("/v1/messages", {"messages": [{"content": [0] * 9000}] * 2}, "18000 entries in content"),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/responses", {"reasoning": {"effort": "some"}}, "reasoning.effort: "),
        ("/v1/messages", {"stop_sequences": [""]}, "stop_sequences.0: "),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305"}]}, "not 'web_search_20250305'"),
        ("/v1/messages", {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ("/v1/messages", {"container": "a"}, "container"),
        ("/v1/messages", {"temperature": -1}, "temperature"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": ""}}]}]},
            "--engine vllm",
        ),
    ],
)
def test_what_a_translation_cannot_do_gets_a_400_in_its_apis_format(stack, path, options, named):
    valid = {"input": "Hi"} if path == "/v1/responses" else {"messages": QUESTION, "max_tokens": 5}
    reply = stack.post(path, **valid | options)
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]
    assert reply.json().get("type") == ("error" if path == "/v1/messages" else None)


def test_a_grammar_that_no_token_fits_ends_each_apis_stream_in_its_error(stack):
    stack.writes("So far", last_reason="no_token_fits")
    with pytest.raises(openai.BadRequestError, match="No token can continue"):
        chat(stack)
    with pytest.raises(openai.APIError, match="No token can continue"):
        chat(stack, stream=True)
    *_, last = stack.openai.responses.create(model="tiny", input="Hi", stream=True)
    assert last.type == "response.failed" and "No token can continue" in last.response.error.message
    with pytest.raises(anthropic.APIError, match="No token can continue"):
        list(stack.anthropic.messages.create(model="tiny", messages=QUESTION, max_tokens=99, stream=True))
    stack.writes("", last_reason="no_token_fits")
    assert stack.post(CHAT, messages=QUESTION, stream=True).status_code == 400


def log_line(caplog, request_id):
    def lines():
        return [
            record.getMessage() for record in caplog.records if f"request {request_id}: POST" in record.getMessage()
        ]

    [line] = eventually(lines, 10)
    route, *fields = line.split()[3:]
    return {"route": route} | dict(field.split("=") for field in fields)


def test_each_request_has_one_log_line_with_its_figures_and_none_of_its_text(stack, caplog):
    caplog.set_level(logging.INFO)
    stack.writes(call_text("secret"))
    generated = ("disagg_generation_tokens_total", {"model_name": "tiny"})
    generated_before = stack.router.registry.get_sample_value(*generated)
    usage = stack.post("/v1/responses", {"X-Request-Id": "ok"}, input="secret", tools=[RESPONSES_TOOL]).json()["usage"]
    line = log_line(caplog, "ok")
    assert 0 <= float(line.pop("queue_ms")) <= float(line.pop("first_token_ms")) <= float(line.pop("total_ms"))
    assert float(line.pop("worst_gap_ms")) > 0 and (line.pop("instances"), line.pop("retries")) == ("colocated-0", "0")
    counts = dict(
        prompt_tokens=str(usage["input_tokens"]), cached_tokens="0", output_tokens=str(usage["output_tokens"])
    )
    assert line == dict(route="/v1/responses", status="200", finish="tool_calls", system_fingerprint="abc", **counts)
    assert stack.router.registry.get_sample_value(*generated) - generated_before == usage["output_tokens"]

    stack.post(CHAT, {"X-Request-Id": "refused"}, messages=QUESTION, secret=1)
    assert log_line(caplog, "refused")["error"] == "invalid_request_error"
    stack.post("/secret")
    stack.writes("secret", last_reason="no_token_fits")
    list(events(stack.post(headers={"X-Request-Id": "failed"}, prompt="Hi", stream=True)))
    assert log_line(caplog, "failed").items() >= {"status": "200", "finish": "error", "error": "no_token_fits"}.items()
    stack.writes("secret" * 5000)
    stack.post(CHAT, {"X-Request-Id": "left"}, messages=QUESTION, stream=True).close()
    assert log_line(caplog, "left").items() >= {"status": "499", "finish": "abort"}.items()
    assert "secret" not in caplog.text


def test_the_translations_and_the_log_work_with_vllm_and_either_header_carries_the_key(caplog):
    caplog.set_level(logging.INFO)
    with closing(Doubles("prefill-0", "decode-0", api_keys=(KEY,))) as doubles:
        client = anthropic.Anthropic(base_url=doubles.url, api_key=KEY)
        options = dict(model="m", messages=QUESTION, tools=[MESSAGES_TOOL])
        headers = {"X-Request-Id": "mine", "traceparent": TRACEPARENT}
        with client.messages.stream(**options, max_tokens=5, extra_headers=headers) as streamed:
            message = streamed.get_final_message()
        assert (len(message.content[0].text), message.stop_reason, message.usage.output_tokens) == (5, "max_tokens", 5)
        [seen] = doubles.ask("decode-0", "/seen")
        assert seen["body"]["tools"][0]["function"]["parameters"] == CITY
        assert seen["traceparent"] == TRACEPARENT
        assert log_line(caplog, "mine").items() >= {"finish": "length", "output_tokens": "5"}.items()
        assert client.messages.count_tokens(**options).input_tokens == 1
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="wrong").messages.count_tokens(**options)

        responses = openai.OpenAI(base_url=f"{doubles.url}/v1", api_key=KEY).responses
        response = responses.create(model="m", input="Rain?", max_output_tokens=5)
        assert (response.output_text, response.status) == (message.content[0].text, "incomplete")
        custom = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
        items = [*QUESTION, {"type": "additional_tools", "tools": [custom]}]
        responses.create(model="m", input=items, max_output_tokens=5)
        [tool] = doubles.ask("decode-0", "/seen")[-1]["body"]["tools"]
        assert [*tool, *tool["function"]] == ["type", "function", "name", "description", "parameters", "strict"]

        image = {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE["image_url"]["url"]}]}
        responses.create(model="m", input=[image, {"role": "user", "content": "a b"}], max_output_tokens=2)
        [part] = doubles.ask("decode-0", "/seen")[-1]["body"]["messages"][0]["content"]
        assert part.items() >= IMAGE.items()

        doubles.router.drain()
        statuses = [
            requests.get(doubles.url + path, timeout=30).status_code for path in ("/live", "/health", "/status")
        ]
        assert statuses == [200, 503, 401]


def test_a_bodys_request_id_and_a_traceparent_name_the_request(stack, caplog):
    caplog.set_level(logging.INFO)
    stack.writes("Yes.")
    reply = stack.post(CHAT, {"traceparent": TRACEPARENT}, messages=QUESTION, request_id="from-body")
    assert (reply.json()["id"], reply.headers["X-Request-Id"]) == ("chatcmpl-from-body", "from-body")
    assert log_line(caplog, "from-body")["trace_id"] == TRACEPARENT.split("-")[1]
    assert stack.post(headers={"X-Request-Id": "header"}, prompt="Hi", request_id="a").json()["id"] == "cmpl-header"
    reply = stack.post("/v1/responses", {"traceparent": "unsafe"}, input="Hi", request_id="unsafe\nid")
    assert reply.json()["id"] == "resp_unsafe\nid"
    assert "trace_id" not in log_line(caplog, reply.headers["X-Request-Id"]) and "unsafe" not in caplog.text
    assert "the limit is 512" in stack.post(prompt="Hi", request_id="a" * 513).json()["error"]["message"]


def test_each_choice_of_a_completion_has_its_prompts_token_ids_once(stack):
    stack.writes("Yes.")
    body = dict(prompt=[[5, 6], [7]], return_token_ids=True)
    assert [choice["prompt_token_ids"] for choice in stack.post(**body).json()["choices"]] == [[5, 6], [7]]
    choices = [chunk["choices"][0] for chunk in events(stack.post(**body, stream=True))]
    assert sorted(choice["prompt_token_ids"] for choice in choices if "prompt_token_ids" in choice) == [[5, 6], [7]]


def test_vllms_other_routes_work_or_say_what_to_do(stack):
    info = requests.get(f"{stack.url}/tokenizer_info", timeout=30).json()
    assert (info["eos_token"], info["chat_template"]) == (stack.tokenizer.eos_token, stack.tokenizer.chat_template)
    assert requests.get(f"{stack.url}/version", timeout=30).json() == {"version": metadata.version("disagg")}
    for path, remedy in [
        ("/v1/embeddings", "vLLM itself"),
        ("/scale_elastic_ep", "disagg scale"),
        ("/v1/responses/a", "stores no"),
    ]:
        reply = stack.post(path)
        assert reply.status_code == 404 and remedy in reply.json()["error"]["message"]

"""What coding agents send beyond the APIs' basics: tools in namespaces, and more `max_tokens` than a context has."""

import anthropic
import openai
import pytest

from tests.scripted_model import CITY, QUESTION, call_text, scripted_model

CONTEXT = 400
TEMPLATE = """
{%- for tool in tools or [] %}<turn>{{ tool.function.name }}: {{ tool.function.description }}<end>{% endfor %}
{%- for m in messages %}<turn>{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<end>
{%- endfor %}"""
CALL_IN_NAMESPACE = call_text("Oslo").replace("weather", "sky__weather")


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": CITY, **fields}


def namespace(name, *functions, **fields):
    return {"type": "namespace", "name": name, "tools": list(functions), **fields}


SKY = namespace("sky", function("weather", description="Now."), function("stars"), description="Looks up.")


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    with scripted_model(tiny("llama"), tmp_path_factory.mktemp("scripted"), TEMPLATE, max_model_len=CONTEXT) as stack:
        stack.openai = openai.OpenAI(base_url=f"{stack.url}/v1", api_key="any", max_retries=0)
        stack.anthropic = anthropic.Anthropic(base_url=stack.url, api_key="any", max_retries=0, timeout=60)
        yield stack


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_comes_back_in_its_namespace_and_returns_to_the_prompt_as_it_was_written(stack, stream):
    stack.writes(f"{CALL_IN_NAMESPACE}\n{call_text('Bergen')}")
    options = dict(model="tiny", tools=[SKY, function("weather", description="Plain.")])
    if stream:
        events = list(stack.openai.responses.create(**options, input="Rain?", stream=True))
        calls = events[-1].response.output
        assert [event.item for event in events if event.type == "response.output_item.done"] == calls
    else:
        calls = stack.openai.responses.create(**options, input="Rain?").output
    assert [(call.namespace, call.name) for call in calls] == [("sky", "weather"), (None, "weather")]
    tools = "<turn>sky__weather: Looks up.\n\nNow.<end><turn>sky__stars: <end><turn>weather: Plain.<end>"
    assert stack.prompt().startswith(tools)

    stack.writes("Yes.")
    stack.openai.responses.create(**options, input=[*QUESTION, *calls])
    assert CALL_IN_NAMESPACE + call_text("Bergen") in stack.prompt()


def test_tool_choice_names_a_function_in_a_namespace(stack):
    stack.writes(CALL_IN_NAMESPACE)
    choice = {"type": "function", "namespace": "sky", "name": "weather"}
    assert stack.post("/v1/responses", input="Rain?", tools=[SKY], tool_choice=choice).ok
    assert "sky__weather" in stack.params().grammar and "sky__stars" not in stack.params().grammar


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([SKY, function("sky__stars")], "two functions as sky__stars"),
        ([SKY, {"type": "web_search"}], "tools.1.type is web_search"),
        ([namespace("empty")], "tools.0.namespace.tools"),
        ([namespace(name, *[function("f")] * 257) for name in "ab"], "the limit is 512 functions"),
        ([namespace("n" * 100, function("f" * 100))], "128 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tools_that_cannot_be_served_get_a_400(stack, tools, words):
    reply = stack.post("/v1/responses", input="Rain?", tools=tools)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_only_a_message_may_ask_for_more_tokens_than_the_context_has_room_for(stack):
    def create(max_tokens):
        return stack.anthropic.messages.create(model="tiny", messages=QUESTION, max_tokens=max_tokens)

    stack.writes("Yes.")
    assert create(32_000).stop_reason == "end_turn"
    assert stack.post("/v1/chat/completions", messages=QUESTION, max_tokens=32_000).status_code == 400
    assert stack.post("/v1/responses", input="Rain?", max_output_tokens=32_000).status_code == 400

    stack.writes("On. " * CONTEXT)
    message = create(32_000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.output_tokens == CONTEXT
    assert create(message.usage.output_tokens).stop_reason == "max_tokens"


def test_a_history_that_fills_the_context_gets_the_words_that_make_an_agent_compact_it(stack):
    history = [{"role": "user", "content": "Rain? " * CONTEXT}]
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{CONTEXT} tokens"):
        stack.anthropic.messages.create(model="tiny", messages=history, max_tokens=32_000)

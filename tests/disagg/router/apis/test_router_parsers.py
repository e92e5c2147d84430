"""Any body gets an answer or a clean refusal, on every route of both back ends."""

import json
from contextlib import closing

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from disagg.router.apis.native.chat import ChatCompletionRequest
from disagg.router.apis.native.completions import CompletionRequest
from disagg.router.apis.request_body import NO_OP_VALUES, UNUSED_FIELDS
from disagg.router.apis.vllm_proxy import NO_HANDOFF_OPTIONS
from disagg.router.body import measure_json
from disagg.router.errors import ApiError
from tests.engine_double import double_stack
from tests.scripted_model import CITY
from tests.vllm_stack import Doubles

HELLO = [{"role": "user", "content": "Hi"}]
VALID_BODIES = [
    ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2}),
    ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
    ("/tokenize", {"prompt": "Hi"}),
    ("/tokenize", {"messages": HELLO}),
    ("/detokenize", {"tokens": [5]}),
]
FUNCTION = {"name": "f", "description": "d", "parameters": CITY, "strict": True}
RESPONSES_FUNCTION = {"type": "function", **FUNCTION}
SCHEMA_FORMAT = {"type": "json_schema", "name": "n", "schema": CITY}
ANTHROPIC_PROMPT = {
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
    ],
    "system": [{"type": "text", "text": "a"}],
    "tools": [{"name": "f", "input_schema": CITY}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "low", "format": SCHEMA_FORMAT},
}
AGENTS_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {
                "role": "assistant",
                "reasoning": "a",
                "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]},
        },
        "structured_outputs": {"json": CITY},
        "documents": [],
        "max_tokens": 2,
    },
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "b"},
            *HELLO,
        ],
        "tools": [RESPONSES_FUNCTION, {"type": "namespace", "name": "n", "tools": [RESPONSES_FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": SCHEMA_FORMAT},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 2,
    },
    "/v1/messages": ANTHROPIC_PROMPT | {"max_tokens": 2, "stop_sequences": ["a"]},
    "/v1/messages/count_tokens": ANTHROPIC_PROMPT,
}
FIELDS = {*CompletionRequest.model_fields, *ChatCompletionRequest.model_fields, *NO_OP_VALUES, *UNUSED_FIELDS}
FIELDS |= {*NO_HANDOFF_OPTIONS, "tokens", "vllm_xargs", "kv_transfer_params"}
WORDS = st.sampled_from(["role", "content", "type", "text", "developer", "include_usage", "messages", "self", "5"])
EXTREMES = st.sampled_from([-1, 1 << 31, 1 << 63, 1 << 64, -(1 << 70), 10**400, 1e308, 1e-320, "\ud800", "\x00"])
SCALARS = st.none() | st.booleans() | st.integers(0, 3) | st.floats(-2, 2) | EXTREMES | WORDS | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS | st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(st.fixed_dictionaries({"role": WORDS, "content": VALUES}, optional={"tool_calls": VALUES}))
CHANGES = st.dictionaries(st.sampled_from(sorted(FIELDS)), SCALARS | VALUES, min_size=1, max_size=2)


@pytest.fixture(scope="module", params=["native", "vllm"])
def stack(request, tiny):
    if request.param == "native":
        with double_stack(tiny("llama"), max_model_len=1024) as stack:
            yield stack
    else:
        with closing(Doubles("prefill-0", "decode-0")) as stack:
            yield stack


@pytest.mark.parametrize(("path", "valid"), VALID_BODIES)
@settings(max_examples=100)
@given(data=st.data())
def test_any_json_gets_an_answer_or_a_clean_refusal(stack, path, valid, data):
    near_valid = st.builds(dict.__or__, st.just(valid), CHANGES)
    streamed = st.builds(dict.__or__, near_valid, st.just({"stream": True, "n": 2}))
    odd_prompts = st.fixed_dictionaries({next(iter(valid)): VALUES | MESSAGES})
    body = data.draw(st.one_of(near_valid, streamed, odd_prompts, VALUES))

    reply = requests.post(stack.url + path, data=json.dumps(body), timeout=30)
    assert reply.status_code in (200, 400, 404), reply.text
    if not reply.ok:
        assert reply.json()["error"]["message"]
    elif reply.headers["Content-Type"] == "text/event-stream":
        assert reply.content.endswith(b"data: [DONE]\n\n") and b'data: {"error"' not in reply.content
    else:
        assert "error" not in reply.json()


def places_in(value):
    """Each container inside a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@pytest.mark.parametrize("path", AGENTS_BODIES)
@settings(max_examples=60)
@given(data=st.data())
def test_an_agents_request_with_any_part_changed_gets_an_answer_or_a_clean_refusal(stack, path, data):
    body = json.loads(json.dumps(AGENTS_BODIES[path] | {"stream": data.draw(st.booleans())}))
    container, key = data.draw(st.sampled_from(places_in(body)))
    valid = container[key]
    container[key] = data.draw(st.just(valid) | VALUES)
    is_valid = container[key] is valid

    reply = requests.post(stack.url + path, data=json.dumps(body), timeout=30)
    assert reply.status_code in ((200,) if is_valid else (200, 400)), reply.text
    assert (b'"error":{' in reply.content.replace(b" ", b"")) == (not reply.ok), reply.text


def count_nodes(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_nodes, value.values()))
    return 1 + sum(map(count_nodes, value)) if isinstance(value, list) else int(isinstance(value, str))


@given(st.recursive(st.text('\\"[{,a') | st.integers(), lambda each: st.lists(each) | st.dictionaries(WORDS, each)))
def test_nodes_are_counted_exactly_without_parsing(value):
    data = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("disagg.router.limits.MAX_JSON_NODES", count_nodes(value))
        measure_json(data)
        patch.setattr("disagg.router.limits.MAX_JSON_NODES", count_nodes(value) - 1)
        with pytest.raises(ApiError):
            measure_json(data)

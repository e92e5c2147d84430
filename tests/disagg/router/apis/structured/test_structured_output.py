"""Schemas, required calls and vLLM's other options, through a real router, engines and NIXL, with random weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.deployments import eventually
from tests.local_stack import local_stack, random_prompt
from tests.schemas import SCHEMAS, record, sampling_answers, schema_format
from tests.scripted_model import QUESTION
from tests.tiny_models import reference_logprobs
from tests.token_gate import TokenGate

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": SCHEMAS[n]}} for n in range(3)]


@pytest.fixture(scope="module")
def stack(tiny):
    with local_stack(tiny("llama"), {"prefill-0": {}, "decode-0": dict(max_num_seqs=32)}) as stack:
        yield stack


@pytest.mark.slow
def test_200_answers_to_20_schemas_all_validate_though_decode_dies(stack):
    with sampling_answers(stack, 200) as answers:
        eventually(lambda: sum(answer.done() for answer in answers) > 60 and stack.total("running", "decode") > 4)
        stack.stop("decode-0")
        stack.set("decode-0", state="restarting")
        stack.start("decode-0", max_num_seqs=32)
    assert stack.router.registry.get_sample_value("disagg_retries_total", {"cause": "crash"})
    assert len({answer.result() for answer in answers}) > 150


def test_answers_are_the_same_on_tp_ranks_and_after_preemption(stack, tiny, monkeypatch):
    gate = TokenGate(monkeypatch, limit=1)  # blocks run out only if the choices decode together
    cramped = dict(tp=2, kv_cache_bytes=160 << 10)
    with local_stack(tiny("llama"), {"prefill-0": dict(tp=2), "decode-0": cramped}) as other:
        pattern = "(é|[a-f]{2}){40}"
        body = dict(prompt="Hi", n=8, seed=0, max_tokens=100, structured_outputs={"regex": pattern})
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(other.post, **body)
            eventually(lambda: other.total("running", "decode") == 8 and not other.total("running", "prefill"))
            gate.open()
        texts = [choice["text"] for choice in reply.result().json()["choices"]]
        assert all(re.fullmatch(pattern, text) for text in texts)
        assert texts == [choice["text"] for choice in stack.post(**body).json()["choices"]]
        eventually(lambda: other.total("tokens_recomputed"), 10)


@pytest.mark.parametrize(
    ("structured_outputs", "pattern"),
    [
        ({"choice": ["oui", "n’importe"]}, "oui|n’importe"),
        ({"grammar": 'root ::= "(" [0-9] ("+" [0-9])? ")"'}, r"\(\d(\+\d)?\)"),
        ({"grammar": 'start: "x=" DIGIT\nDIGIT: /[0-9]/'}, r"x=\d"),
        ({"json": json.dumps(SCHEMAS[18]), "disable_any_whitespace": True}, r'\{"count":1\d\d\}'),
    ],
)
def test_vllms_structured_outputs(stack, structured_outputs, pattern):
    choices = stack.post(CHAT, messages=QUESTION, n=4, structured_outputs=structured_outputs).json()["choices"]
    assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in choices)


def test_required_calls_always_parse_and_an_agents_next_turn_is_cached_on_both_sides(stack):
    options = dict(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=0)
    for choice in stack.post(CHAT, messages=QUESTION, n=8, **options).json()["choices"]:
        [call] = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMAS[int(call["function"]["name"][-1])])

    options["cache_salt"] = "agent"
    first = stack.post(CHAT, messages=QUESTION, **options).json()
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Done."}
    stack.wait_until_idle()
    received_before = stack.total("kv_tokens_received")
    usage = stack.post(CHAT, messages=[*QUESTION, message, result], **options).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] // 16 * 16
    # Decode also has the call that it wrote, up to its last full block.
    missing = usage["prompt_tokens"] - (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert eventually(lambda: stack.total("kv_tokens_received") - received_before) <= missing


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    born: date | None = None


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    email: pydantic.EmailStr
    days: set[Literal["Mon", "Tue", "Wed"]]
    place: tuple[float, float]


def test_pydantic_accepts_answers_and_calls_for_its_own_schema(stack):
    schema = Owner.model_json_schema()
    options = dict(messages=QUESTION, n=2, seed=0)
    texts = [
        each["message"]["content"] for each in stack.post(CHAT, **options, **schema_format(schema)).json()["choices"]
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    reply = stack.post(CHAT, **options, tools=tools, tool_choice="required", parallel_tool_calls=False).json()
    texts += [each["message"]["tool_calls"][0]["function"]["arguments"] for each in reply["choices"]]
    assert len([Owner.model_validate_json(text) for text in texts]) == 4


def test_a_number_ends_and_a_repeated_item_is_an_error(stack):
    [zero] = stack.post("/tokenize", prompt="0").json()["tokens"]
    options = dict(messages=QUESTION, temperature=0, max_tokens=400, logit_bias={zero: 100})
    age = record(age={"type": "integer", "minimum": 1})
    [choice] = stack.post(CHAT, **options, **schema_format(age)).json()["choices"]
    assert choice["finish_reason"] == "stop" and len(str(json.loads(choice["message"]["content"])["age"])) <= 21

    pair = {"type": "array", "items": {"type": "string", "pattern": "^[0-9]$"}, "minItems": 2, "maxItems": 2}
    error = stack.post(CHAT, **options, **schema_format(record(a=pair | {"uniqueItems": True}))).json()["error"]
    assert error["code"] == "schema_mismatch" and "$.a does not satisfy the schema's uniqueItems" in error["message"]


def test_allowed_token_ids_and_bad_words(stack):
    a, b = stack.post("/tokenize", prompt="ab").json()["tokens"]
    options = dict(temperature=100, seed=0, max_tokens=60, allowed_token_ids=[a, b])
    assert set(re.findall("(?=(..))", stack.complete("Hi", **options)["text"])) == {"aa", "ab", "ba", "bb"}
    assert set(re.findall("(?=(..))", stack.complete("Hi", bad_words=["aa"], **options)["text"])) == {"ab", "ba", "bb"}
    assert stack.post(prompt="Hi", bad_words=["a", "b"], **options).json()["error"]["code"] == "no_token_fits"


def test_truncate_prompt_tokens(stack):
    prompt = random_prompt(3000)
    for options, kept in [
        (dict(truncate_prompt_tokens=20), prompt[-20:]),
        (dict(truncate_prompt_tokens=20, truncation_side="right"), prompt[:20]),
        (dict(truncate_prompt_tokens=-1, max_tokens=2), prompt[-2046:]),
    ]:
        choice = stack.complete(prompt, **dict(max_tokens=2) | options)
        assert choice["usage"]["prompt_tokens"] == len(kept)
        assert choice["token_ids"] == stack.complete(kept, max_tokens=2)["token_ids"]


def test_prompt_logprobs_are_transformers(stack):
    prompt = stack.post("/tokenize", messages=QUESTION).json()["tokens"]
    first, *entries = stack.complete(prompt, prompt_logprobs=1)["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(
        prompt[1:], entries, reference_logprobs(stack.folder, prompt[:1], prompt[1:]), strict=True
    ):
        assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
        assert entry[str(row.argmax().item())]["rank"] == 1
    in_chat = stack.post(CHAT, messages=QUESTION, max_tokens=1, prompt_logprobs=1).json()["prompt_logprobs"]
    assert [set(entry) for entry in in_chat[1:]] == [set(entry) for entry in entries]

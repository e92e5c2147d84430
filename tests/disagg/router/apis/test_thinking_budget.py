"""A budget closes the reasoning of a real engine, which then goes on as if it had written the marker itself."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from tests.local_stack import events, local_stack
from tests.scripted_model import QUESTION, TEMPLATE

CHAT = "/v1/chat/completions"
OPTIONS = dict(messages=QUESTION, chat_template_kwargs={"opens": True}, temperature=0)


@pytest.fixture(scope="module")
def stack(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("thinker") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with local_stack(folder) as stack:
        stack.closing = tokenizer.encode("</think>")  # several tokens
        stack.letters = {str(token): 30 for token in tokenizer.encode("abcdefghijklmnopqrstuvwxyz")}
        yield stack
        stack.wait_until_idle()


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_the_answer_goes_on_from_the_closing_marker(stack, budget):
    sampling = dict(logit_bias=stack.letters, return_token_ids=True)
    options = dict(**OPTIONS, **sampling, thinking_token_budget=budget, max_tokens=24, logprobs=True)
    reply = stack.post(CHAT, **options).json()
    [choice] = reply["choices"]
    tokens, start = choice["token_ids"], budget + len(stack.closing)
    assert len(tokens) == len(choice["logprobs"]["content"]) == reply["usage"]["completion_tokens"] == 24
    assert len(choice["message"].get("reasoning", "")) == budget and tokens[budget:start] == stack.closing
    continued = stack.complete(reply["prompt_token_ids"] + tokens[:start], max_tokens=24 - start, **sampling)
    assert (continued["token_ids"], continued["text"]) == (tokens[start:], choice["message"]["content"])

    first, *rest = chunks = list(events(stack.post(CHAT, **options, stream=True)))
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == tokens
    assert first["prompt_token_ids"] == reply["prompt_token_ids"] and not any("prompt_token_ids" in c for c in rest)


def test_max_tokens_may_end_the_answer_inside_the_marker(stack):
    reply = stack.post(CHAT, **OPTIONS, logit_bias=stack.letters, thinking_token_budget=3, max_tokens=5).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 5)


def test_a_schema_applies_after_anthropics_budget(stack):
    schema = {"type": "json_schema", "schema": {"enum": ["yes", "no"]}}
    thinking = {"type": "enabled", "budget_tokens": 6}
    body = dict(**OPTIONS, logit_bias=stack.letters, thinking=thinking, output_format=schema, max_tokens=99)
    thought, answer = stack.post("/v1/messages", **body).json()["content"]
    assert len(thought["thinking"]) == 6 and json.loads(answer["text"]) in ("yes", "no")

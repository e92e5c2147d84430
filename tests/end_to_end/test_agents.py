"""Agents' clients against real deployments of real models, on the CPU."""

import os
import signal
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

from tests.deployments import deploy, eventually, survivors
from tests.local_stack import Client
from tests.prose import SMOL
from tests.schemas import sampling_answers

KEY = "sesame"
OPTIONS = ("--device", "cpu", "--max-model-len", 2048, "--kv-cache-memory", "512MiB")


class Place(BaseModel):
    city: str = Field(max_length=12)
    continent: Literal["Europe", "Asia"]


def test_the_openai_and_anthropic_clients():
    question = [{"role": "user", "content": "Where is the Eiffel Tower? Answer in JSON."}]
    with deploy("--model", SMOL, *OPTIONS, "--api-key", KEY) as deployment:
        client = openai.OpenAI(base_url=f"{deployment.url}/v1", api_key=KEY, max_retries=0)
        options = dict(model=SMOL, temperature=0)
        chat = client.chat.completions.parse(**options, messages=question, response_format=Place)
        place = chat.choices[0].message.parsed
        with client.responses.stream(**options, input=question, text_format=Place) as stream:
            assert stream.get_final_response().output_parsed == place

        claude = anthropic.Anthropic(base_url=deployment.url, api_key=KEY, max_retries=0)
        options = dict(model=SMOL, tools=[{"name": "locate", "input_schema": Place.model_json_schema()}])
        named = {"type": "tool", "name": "locate"}
        greedy = dict(max_tokens=200, extra_body={"temperature": 0})  # a sample could spend its tokens on white space
        with claude.messages.stream(**options, **greedy, messages=question, tool_choice=named) as stream:
            first = stream.get_final_message()
        [call] = first.content
        assert first.stop_reason == "tool_use" and Place.model_validate(call.input)

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "In Paris."}
        history = [*question, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        usage = claude.messages.create(**options, messages=history, max_tokens=4).usage
        assert usage.cache_read_input_tokens >= first.usage.input_tokens // 16 * 16
        total = claude.messages.count_tokens(**options, messages=history).input_tokens
        assert total == usage.input_tokens + usage.cache_read_input_tokens
        processes = deployment.processes()
    eventually(lambda: not survivors(processes), 10)  # among them, the one that compiles grammars


@pytest.mark.slow
def test_200_answers_of_a_real_model_all_validate_though_a_decode_rank_is_killed():
    with deploy("--model", SMOL, *OPTIONS) as deployment:
        client = Client(deployment.url)
        with sampling_answers(client, 200) as answers:
            eventually(lambda: sum(each.done() for each in answers) > 60 and client.total("running", "decode"), 400)
            os.kill(deployment.instance("decode-0")["pids"][0], signal.SIGKILL)
        assert client.total("restarts") == 1

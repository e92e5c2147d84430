"""Real Ray, real NIXL and real models on the CPU, in float32, against transformers."""

from contextlib import contextmanager

import openai
import pytest

from disagg.checkpoint.hub import download
from tests.answers import assert_greedy_like_transformers
from tests.deployments import deploy
from tests.local_stack import Client, random_prompt
from tests.prose import GRANITE, SMOL, prose


@contextmanager
def serving(model, *options):
    with deploy("--model", model, "--device", "cpu", *options) as deployment:
        client = Client(deployment.url)
        yield client
        client.wait_until_idle()
        assert client.total("restarts") == 0


def test_a_real_model_answers_as_transformers_does_and_decode_computes_no_prompt():
    with serving(SMOL, "--max-num-batched-tokens", 256) as client:
        folder = download(SMOL, weights=True)
        batches = [[prose(folder, 1)], [prose(folder, 1100)], [prose(folder, n) for n in (15, 16, 17, 255, 256, 257)]]
        for salt, prompts in enumerate(batches):
            assert_greedy_like_transformers(client, folder, prompts, max_tokens=8, cache_salt=str(salt))
        assert client.total("prompt_tokens_computed", "decode") == 0
        assert client.total("kv_tokens_received") == sum(len(prompt) for prompts in batches for prompt in prompts)

        chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused").chat.completions
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(chat.create(model=SMOL, messages=question, temperature=0, max_tokens=40, stream=True))
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)


def test_tp_4_into_4_expert_parallel_ranks_with_fp8_blocks_of_256_matches_colocated(tiny):
    shape = ["--prefill-tp", 4, "--decode-dp", 4, "--expert-parallel", "--block-size", 256, "--kv-cache-dtype", "fp8"]
    with serving(tiny("deepseek-v3"), *shape, "--kv-cache-memory", "8MiB", "--no-prefix-caching") as client:
        assert len({pid for instance in client.status()["instances"] for pid in instance["pids"]}) == 8
        prompts = [random_prompt(length) for length in (1, 100, 256, 300, 600)]
        body = dict(prompt=prompts, max_tokens=10, temperature=0, ignore_eos=True, return_token_ids=True)
        split = client.post(**body).json()["choices"]
        assert client.total("prompt_tokens_computed", "decode") == 0
        assert split == client.post(headers={"X-Disagg-Route": "decode-0"}, **body).json()["choices"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMOL, "--prefill-tp 3"),
        (SMOL, "--decode-tp 3"),
        (SMOL, "--prefill-instances 2 --decode-instances 2 --prefill-block-size 16 --decode-block-size 48"),
        (SMOL, "--prefill-pp 4 --max-num-batched-tokens 32"),  # 30 layers
        (GRANITE, "--prefill-tp 2"),
        (GRANITE, "--prefill-dp 2 --expert-parallel --dual-batch-overlap"),
        (GRANITE, "--decode-dp 2 --expert-parallel"),
    ],
)
def test_real_models_on_other_topologies(model, options):
    with serving(model, *options.split(), "--max-model-len", 1024, "--kv-cache-memory", "256MiB") as client:
        folder = download(model, weights=True)
        assert_greedy_like_transformers(client, folder, [prose(folder, 30)], max_tokens=8)
        assert_greedy_like_transformers(client, folder, [prose(folder, n) for n in (1, 16, 47, 48, 100)], max_tokens=8)
        assert client.total("prompt_tokens_computed", "decode") == 0

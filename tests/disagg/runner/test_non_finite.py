"""Logits that turn NaN while a model serves. One token's embedding is damaged after the weights have been checked."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import torch

from disagg.worker.worker import Worker
from tests.local_stack import events, local_stack, overlapping, random_prompt

BAD_TOKEN = 1
GPU = dict(device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16")


@pytest.fixture
def damaged_rows(monkeypatch):
    """Each holds the row and its sound values."""
    rows, load = [], Worker._load

    def load_and_damage(worker, *arguments):
        model = load(worker, *arguments)
        if model.context.tp.rank == 0:
            row = model.embedding._weight.data[BAD_TOKEN]
            rows.append((row, row.clone()))
            row.fill_(math.nan)
        return model

    monkeypatch.setattr(Worker, "_load", load_and_damage)
    return rows


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(tp=2, host_cache_bytes=1 << 20)),
        ("qwen3-next", {}),
        *(pytest.param(family, GPU, marks=pytest.mark.gpu) for family in ("llama", "qwen3-moe", "qwen3-next")),
        pytest.param("llama", GPU | dict(kv_cache_dtype="fp8"), marks=pytest.mark.gpu),
    ],
)
def test_they_end_only_their_own_request_in_an_error_and_leave_nothing_cached(tiny, damaged_rows, family, settings):
    bad, sound = [*random_prompt(20), BAD_TOKEN, *random_prompt(30)], random_prompt(40)
    with local_stack(tiny(family), **settings) as stack, ThreadPoolExecutor() as pool:
        expected = stack.complete(sound, cache_salt="alone")["token_ids"]
        variants = [dict(temperature=0), dict(top_p=0.5, logprobs=2), dict(echo=True, logprobs=1, max_tokens=0)]
        with overlapping(4):
            bystander = pool.submit(stack.complete, sound)
            replies = list(pool.map(lambda options: stack.post(prompt=bad, **options), variants))
        assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {(500, "non_finite_logits")}
        assert len(bystander.result()["token_ids"]) == 12
        assert stack.complete(sound, cache_salt="in the blocks that held NaN")["token_ids"] == expected

        writes_it = dict(prompt=sound, logit_bias={BAD_TOKEN: 100}, ignore_eos=True, presence_penalty=1, stream=True)
        assert list(events(stack.post(**writes_it)))[-1]["error"]["code"] == "non_finite_logits"
        assert stack.total("non_finite_logits") == 4
        assert "disagg_non_finite_logits_total" in requests.get(f"{stack.url}/metrics", timeout=30).text

        stack.wait_until_idle()
        with torch.inference_mode():
            for row, values in damaged_rows:
                row.copy_(values)
        assert stack.post(prompt=bad).ok

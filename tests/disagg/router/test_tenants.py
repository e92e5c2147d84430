"""Several API keys on one router."""

import logging
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import requests

from disagg.router.pool import VersionInfo
from disagg.scheduler.fair_queue import FairQueue
from tests.deployments import eventually
from tests.engine_double import double_stack
from tests.local_stack import local_stack, random_prompt
from tests.tiny_models import VOCAB
from tests.token_gate import TokenGate

KEYS = dict(api_keys=("first-secret", "second-secret"))
FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in KEYS["api_keys"])


def get(stack, path, headers):
    return requests.get(stack.url + path, headers=headers, timeout=30)


def test_one_tenants_prompts_change_nothing_for_another_in_any_tier(tiny):
    with local_stack(tiny("llama"), router=KEYS, kv_cache_bytes=768 * 16 * 30, host_cache_bytes=8 << 20) as stack:

        def cost(headers, prompt, **options):
            """The tokens that were cached, computed, loaded from host memory, and transferred."""
            fields = ("prompt_tokens_computed", "prompt_tokens_from_host", "kv_tokens_received")
            before = [stack.total(field) for field in fields]
            usage = stack.post(headers=headers, prompt=prompt, max_tokens=3, ignore_eos=True, **options).json()["usage"]
            stack.wait_until_idle()
            changes = [stack.total(field) - earlier for field, earlier in zip(fields, before, strict=True)]
            return usage["prompt_tokens_details"]["cached_tokens"], *changes

        old, recent = random_prompt(200, 0), random_prompt(200, 1)
        for prompt in (old, random_prompt(400), recent):  # the first is left only in host memory
            cost(FIRST, prompt)
        assert cost(FIRST, recent) == (192, 8, 0, 8)
        assert cost(SECOND, recent) == cost(SECOND, old) == (0, 200, 0, 200)
        assert cost(SECOND, old, cache_salt="first-secret") == (0, 200, 0, 200)
        assert cost(FIRST, old)[:3] == (192, 8, 192)


def test_a_tenant_that_fills_the_queue_neither_shuts_out_nor_holds_up_another(tiny, monkeypatch):
    gate = TokenGate(monkeypatch, limit=3)
    router = KEYS | dict(max_queued_requests=12)
    with local_stack(tiny("llama"), router=router, max_num_seqs=2) as stack, ThreadPoolExecutor(13) as pool:
        finished = []

        def ask(headers):
            stack.post(headers=headers, prompt="Hi", max_tokens=40, ignore_eos=True).raise_for_status()
            finished.append(headers)

        asked = [pool.submit(ask, FIRST) for _ in range(12)]
        eventually(lambda: stack.total("waiting", "decode") + stack.total("active_requests", "prefill") >= 10)
        eventually(lambda: stack.status()["active_requests"] == 12)
        assert stack.post(headers=FIRST, prompt="Hi").status_code == 429
        assert stack.post(headers=SECOND, prompt="Hi", n=7).status_code == 429  # more than its share
        asked.append(pool.submit(ask, SECOND))
        eventually(lambda: stack.status()["active_requests"] == 13)
        gate.open()
        [each.result() for each in asked]
        assert finished.index(SECOND) <= 7


def test_tenants_take_turns_and_each_keeps_its_own_order():
    rng = random.Random(0)
    queue, waiting = FairQueue(), []
    for request in range(3000):
        tenant = rng.choices("abc", (20, 2, 1))[0]
        position = queue.join(tenant, request)
        own = [other for other, name, _ in waiting if name == tenant]
        assert all(other < position for other in own)
        for name in set("abc") - {tenant}:
            ahead = sum(other < position for other, each, _ in waiting if each == name)
            assert ahead <= len(own) + 1
        waiting = sorted([*waiting, (position, tenant, request)])[-200:] if len(waiting) < 200 else waiting
        if (position, tenant, request) not in waiting:
            queue.leave(tenant, request)
        if rng.random() < 0.8:
            queue.leave(*waiting.pop(0)[1:])


@pytest.fixture(scope="module")
def stack(tiny):
    with double_stack(tiny("llama"), **KEYS) as stack:
        yield stack


def test_only_the_first_key_may_raise_its_priority_or_choose_a_route(stack):
    def statuses(key):
        route = key | {"X-Disagg-Route": "decode-0"}
        replies = [stack.post(headers=key, prompt="Hi", priority=priority) for priority in (-1, 1)]
        return [reply.status_code for reply in (*replies, stack.post(headers=route, prompt="Hi"))]

    assert (statuses(FIRST), statuses(SECOND)) == ([200, 200, 200], [403, 200, 403])


def test_logs_and_metrics_tell_keys_apart_without_revealing_them(stack, caplog):
    names = get(stack, "/status", FIRST).json()["tenants"]
    with caplog.at_level(logging.INFO):
        for number, key in enumerate((FIRST, SECOND)):
            assert stack.post(headers=key | {"X-Request-Id": f"r{number}"}, prompt="Hi").ok
        lines = [eventually(lambda n=n: [line for line in caplog.messages if f"request r{n}:" in line]) for n in (0, 1)]
    assert len(set(names)) == 2 and all(f"tenant={name} " in line for name, [line] in zip(names, lines, strict=True))
    operators, others = (get(stack, "/metrics", key).text for key in (FIRST, SECOND))
    assert [f'tenant="{name}"' in operators for name in names] == [True, True]
    assert [f'tenant="{name}"' in others for name in names] == [False, True]
    assert get(stack, "/status", SECOND).json()["tenants"] == names[1:]
    assert "secret" not in caplog.text + operators + str(names)


def test_keys_rotate_while_the_router_serves_and_a_key_keeps_its_name(tiny):
    with double_stack(tiny("llama"), **KEYS) as stack:
        name = stack.router.status()["tenants"][1]
        settings = replace(stack.router._settings, api_keys=("second-secret", "third"))
        abandoned = VersionInfo(stack.router._settings, stack.folder, VOCAB)  # a rollout that could not go back
        stack.router.configure({2: abandoned, 1: VersionInfo(settings, stack.folder, VOCAB)})
        keys = (FIRST, SECOND, {"X-Api-Key": "third"}, {"X-Api-Key": ""}, {})
        assert [stack.post(headers=key, prompt="Hi").status_code for key in keys] == [401, 200, 200, 401, 401]
        assert stack.router.status()["tenants"][0] == name

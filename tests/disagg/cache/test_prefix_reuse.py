"""Prefix caching on both sides, and routing by it."""

import threading
from concurrent.futures import ThreadPoolExecutor

from disagg.protocol import StepTiming
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.cost_model import CostModel
from tests.answers import assert_greedy_like_transformers
from tests.deployments import eventually
from tests.local_stack import events, local_stack, random_prompt

FOUR = {"prefill-0": {}, "prefill-1": {}, "decode-0": {}, "decode-1": {}}


def cached(choice):
    return choice["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_chats_next_turn_finds_its_instances_and_moves_only_its_new_tokens(tiny):
    with local_stack(tiny("llama"), FOUR) as stack:
        chats = [random_prompt(320, seed) for seed in range(3)]
        firsts = [stack.complete(chat, max_tokens=33) for chat in chats]
        assert [cached(choice) for choice in firsts] == [0, 0, 0]  # transferred is not cached
        for chat, first in zip(chats, firsts, strict=True):
            received = stack.total("kv_tokens_received")
            assert cached(stack.complete(chat + first["token_ids"] + [7] * 9)) == 320
            assert stack.total("kv_tokens_received") - received == 10  # decode kept the answer's KV too


def test_requests_that_arrive_together_move_their_common_prefix_once(tiny):
    with local_stack(tiny("llama")) as stack:
        prompts = [random_prompt(320) + random_prompt(10, seed) for seed in range(6)]
        assert_greedy_like_transformers(stack, tiny("llama"), prompts)
        assert stack.total("kv_tokens_received") == stack.total("prompt_tokens_computed") == 320 + 6 * 10


def test_a_salt_keeps_tenants_apart_and_caching_can_be_turned_off(tiny):
    prompt = random_prompt(100)
    with local_stack(tiny("llama")) as stack:
        assert [cached(stack.complete(prompt, cache_salt=salt)) for salt in "aba"] == [0, 0, 96]
        assert stack.total("kv_tokens_received") == 204
    with local_stack(tiny("llama"), prefix_caching=False) as stack:
        assert [cached(stack.complete(prompt)) for _ in range(2)] == [0, 0]
        assert stack.total("kv_tokens_received") == 200


def test_answers_survive_eviction_and_preemption_at_unequal_tp_and_block_sizes(tiny):
    instances = {
        "prefill-0": dict(tp=2, block_size=8, kv_cache_bytes=200 * 384),
        "decode-0": dict(block_size=24, kv_cache_bytes=240 * 768),
    }
    with local_stack(tiny("llama"), instances) as stack:
        for turn in range(3):
            prompts = [random_prompt(60, n // 3) + random_prompt(5 + n, turn) for n in range(9)]
            assert_greedy_like_transformers(stack, tiny("llama"), prompts, max_tokens=60)
        assert stack.total("tokens_recomputed") and stack.total("prompt_tokens_cached")
        stack.wait_until_idle()


def test_a_hot_prefix_spills_over_to_other_instances(tiny, monkeypatch):
    timing = StepTiming(step=0.001, prompt_token=0.001, most_pairs=1)  # a tiny model's timings are mostly noise
    monkeypatch.setattr(CostModel, "timing", lambda *_: timing)
    with local_stack(tiny("llama"), FOUR) as stack:
        prefix = random_prompt(400)
        stack.complete(prefix)
        stack.post(prompt=[prefix + random_prompt(100, seed) for seed in range(16)], max_tokens=4)
        assert all(
            each["prompt_tokens_computed"] + each["kv_tokens_received"] > 800 for each in stack.status()["instances"]
        )


def test_prompts_with_few_uncached_tokens_stay_on_decode_unless_the_handoff_is_forced(tiny):
    with local_stack(tiny("llama"), router=dict(local_prefill_tokens=20)) as stack:
        assert stack.status()["local_prefill_tokens"] == 20

        def computed_by_decode(prompt, route=None):
            before = stack.total("prompt_tokens_computed", "decode")
            list(events(stack.post(headers={"X-Disagg-Route": route}, prompt=prompt, ignore_eos=True, stream=True)))
            return stack.total("prompt_tokens_computed", "decode") - before

        assert computed_by_decode(random_prompt(20)) == 20
        assert computed_by_decode(random_prompt(19), "handoff") == 0
        assert computed_by_decode(random_prompt(160)) == 0
        assert computed_by_decode(random_prompt(160) + [3] * 10) == 10


def test_decode_takes_a_prompt_while_prefill_is_backlogged(tiny, monkeypatch):
    with local_stack(tiny("llama"), router=dict(local_prefill_backlog=500)) as stack, ThreadPoolExecutor() as pool:
        stack.complete(random_prompt(100))
        assert stack.total("prompt_tokens_computed", "decode") == 0

        prepare, may_go_on = ModelRunner.prepare, threading.Event()

        def held_up(runner, plan):
            if any(new.num_prompt_tokens == 600 for new in plan.new_sequences):
                may_go_on.wait(60)
            return prepare(runner, plan)

        monkeypatch.setattr(ModelRunner, "prepare", held_up)
        (prefill,) = stack.router._pool.available("prefill", stack.members["prefill-0"].version)
        queued = [pool.submit(stack.complete, random_prompt(600))]
        eventually(lambda: prefill.view.own_queued_tokens)
        answer = stack.complete(random_prompt(90))
        queued += [
            pool.submit(stack.complete, random_prompt(700)),
            pool.submit(stack.complete, random_prompt(80), "handoff"),
        ]
        eventually(lambda: len(prefill.view.prompts) == 3)
        may_go_on.set()
        assert all(each.result()["token_ids"] for each in queued)
        assert stack.total("prompt_tokens_computed", "decode") == 90
        assert answer["token_ids"] == stack.complete(random_prompt(90), "handoff")["token_ids"]

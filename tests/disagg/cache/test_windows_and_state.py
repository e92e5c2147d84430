"""The families that keep no plain KV, against transformers, where a hand-off or a cache could go wrong."""

from itertools import islice

import pytest

from tests.answers import assert_greedy_like_transformers
from tests.local_stack import events, local_stack, overlapping, random_prompt
from tests.tiny_models import reference_logprobs

UNEQUAL = {"prefill-0": dict(tp=2, block_size=8, max_num_batched_tokens=50), "decode-0": dict(block_size=24)}
REVERSED = {"prefill-0": dict(block_size=20), "decode-0": dict(tp=2, block_size=7)}
# A window's blocks are then 16 and 20 tokens.
DIVIDED = {"prefill-0": dict(block_size=80, host_cache_bytes=1 << 20), "decode-0": dict(block_size=100)}
EXPERTS = {"prefill-0": dict(tp=2, block_size=8), "decode-0": dict(dp=2, expert_parallel=True)}


@pytest.mark.parametrize(
    ("family", "instances"),
    [
        ("mistral-window", UNEQUAL),
        ("gemma3", REVERSED),
        ("gemma4-small", UNEQUAL),
        ("gemma4-moe", EXPERTS),
        ("gpt-oss", EXPERTS),
        ("olmo3", DIVIDED),
        ("qwen3-next", REVERSED),
        ("qwen3.5", UNEQUAL),
        ("qwen3.5-moe", EXPERTS),
    ],
)
def test_a_conversation_at_unequal_sizes_computes_only_what_is_new(tiny, family, instances):
    with local_stack(tiny(family), instances) as stack:
        first = random_prompt(250)
        assert_greedy_like_transformers(stack, tiny(family), [first], max_tokens=50)
        assert_greedy_like_transformers(stack, tiny(family), [first[:-3] + random_prompt(90), first], max_tokens=30)
        assert stack.total("prompt_tokens_computed") <= 250 + (337 - 240) + (250 - 240)
        assert stack.total("prompt_tokens_computed", "decode") == 0
        stack.wait_until_idle()


@pytest.mark.parametrize(("family", "tp"), [("olmo2", 4), ("minimax-m2", 2), ("glm4-moe", 2)])
def test_norms_across_heads_and_partial_rope_under_tp(tiny, family, tp):
    with local_stack(tiny(family), {"prefill-0": dict(tp=tp), "decode-0": dict(block_size=24)}) as stack:
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(150)])


@pytest.mark.parametrize(("family", "full_layer_bytes"), [("mistral-window", 0), ("gpt-oss", 256), ("qwen3.5", 512)])
def test_only_full_attention_sends_more_for_a_longer_prompt(tiny, family, full_layer_bytes):
    with local_stack(tiny(family)) as stack:
        sent = []
        for length in (128, 1152):
            stack.complete(random_prompt(length))
            stack.wait_until_idle()
            sent.append(stack.total("kv_bytes_sent") - sum(sent))
    assert sent[1] - sent[0] == pytest.approx(1024 * full_layer_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("family", "num_tokens", "num_before_loss"),
    [
        ("gemma3", 250, 20),
        ("qwen3.5", 250, 20),
        pytest.param("glm5", 120, 10, marks=pytest.mark.slow),
        pytest.param("deepseek-v4", 120, 10, marks=pytest.mark.slow),
    ],
)
def test_an_answer_survives_the_loss_of_decode(tiny, family, num_tokens, num_before_loss):
    prompt = random_prompt(200)
    with local_stack(tiny(family), {"prefill-0": {}, "decode-0": {}, "decode-1": dict(block_size=8)}) as stack:
        options = dict(max_tokens=num_tokens, temperature=0, ignore_eos=True, return_token_ids=True, stream=True)
        chunks = events(stack.post(prompt=prompt, **options))
        received = list(islice(chunks, num_before_loss))
        (busy,) = [each["name"] for each in stack.status()["instances"] if each["kv_tokens_received"]]
        stack.stop(busy)
        answer = [token for chunk in [*received, *chunks] for token in chunk["choices"][0]["token_ids"]]
        assert stack.total("prompt_tokens_cached", "prefill") == 192
    assert reference_logprobs(tiny(family), prompt, answer).argmax(1).tolist() == answer and len(answer) == num_tokens


@pytest.mark.parametrize(("family", "kibibytes"), [("gpt-oss", 200), ("qwen3.5", 640)])
def test_preempted_sequences_are_rebuilt(tiny, family, kibibytes):
    instances = {"colocated-0": dict(kv_cache_bytes=kibibytes << 10, max_model_len=200)}
    with local_stack(tiny(family), instances) as stack, overlapping(8):
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(20, n) for n in range(8)], max_tokens=150)
        assert stack.total("tokens_recomputed") > 0
        stack.wait_until_idle()

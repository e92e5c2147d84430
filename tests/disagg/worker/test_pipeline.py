"""Pipeline stages give the answers of one rank, work on several chunks at once, and each send their own KV."""

import threading
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.models import parse_config
from disagg.runner.model_runner import ModelRunner
from disagg.worker import worker
from kv_transfer.codec import TorchCodec
from tests.answers import assert_greedy_like_transformers, together
from tests.deployments import eventually
from tests.local_stack import local_stack, overlapping, random_prompt
from tests.tiny_models import COMMON

PROMPTS = [random_prompt(length) for length in (1, 49, 129, 300)]
EP = dict(expert_parallel=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("llama-linear", dict(pp=2, tp=2), dict(tp=3, block_size=48)),  # three layers; the head is the embedding
        ("deepseek-v4", dict(pp=3), {}),  # no stage has every cache group
        slow("deepseek-v4", dict(pp=2, dp=2, **EP), dict(dp=2, **EP)),  # routes by token id
        slow("glm5", dict(pp=2), dict(tp=2)),
        slow("qwen3-next", dict(pp=3), dict(tp=2)),
        slow("gpt-oss", dict(pp=2, tp=2), {}),
        slow("gemma4-moe", dict(pp=4), {}),
        slow("granite-moe", dict(pp=2, dp=2), {}),
    ],
)
def test_stages_hand_off(tiny, family, prefill, decode):
    with local_stack(tiny(family), {"prefill-0": prefill, "decode-0": decode}) as stack:
        assert_greedy_like_transformers(stack, tiny(family), PROMPTS, max_tokens=5)
        assert_greedy_like_transformers(stack, tiny(family), [PROMPTS[-1] + [7]], max_tokens=5)
        assert stack.total("prompt_tokens_computed", "decode") == 0
        assert stack.total("kv_bytes_sent", "prefill") == stack.total("kv_bytes_received", "decode")
        stack.wait_until_idle()


def test_a_pipeline_also_decodes_with_every_kind_of_sampling(tiny):
    requests = [
        dict(temperature=1, seed=1, frequency_penalty=0.3, allowed_token_ids=[5, 6, 7, 8]),
        dict(structured_outputs={"regex": "([a-c]{3}, ){20}"}, ignore_eos=False),
        dict(echo=True, logprobs=1),
        dict(allowed_token_ids=[5, 6], presence_penalty=0.1),
    ]
    instances = {"colocated-0": {}, "colocated-1": dict(pp=3, speculate="ngram", kv_cache_bytes=21 * 16 * 256)}
    # The prompts share no blocks, so any two of them outgrow the pipeline's 21, in whichever order they arrive.
    cases = [dict(options, prompt=random_prompt(129, seed)) for seed, options in enumerate(requests)]
    with local_stack(tiny("llama"), instances) as stack:
        expected = [stack.complete(route="colocated-0", max_tokens=60, **case) for case in cases]
        with overlapping(len(cases)):
            answers = together(lambda case: stack.complete(route="colocated-1", max_tokens=60, **case), cases)
        assert [each["token_ids"] for each in answers] == [each["token_ids"] for each in expected]
        scores, expected_scores = (each[2]["logprobs"]["token_logprobs"][1:] for each in (answers, expected))
        assert scores == pytest.approx(expected_scores, abs=1e-4)
        assert stack.total("preemptions") > 0
        stack.wait_until_idle()


def test_the_first_stage_goes_on_and_sends_its_kv_while_the_last_is_held_up(tiny, monkeypatch):
    proceed, sample, pack, frames = threading.Event(), ModelRunner.sample, TorchCodec.pack, []

    def held_up(runner, step, masks=None):
        if runner.first_layer:
            assert proceed.wait(120)
        return sample(runner, step, masks)

    with local_stack(tiny("llama"), {"prefill-0": dict(pp=2), "decode-0": {}}) as stack:
        monkeypatch.setattr(ModelRunner, "sample", held_up)
        monkeypatch.setattr(TorchCodec, "pack", lambda *given: frames.append(given[1].frame) or pack(*given))
        asking = threading.Thread(target=stack.complete, args=[random_prompt(3 * 128)])
        asking.start()
        try:
            eventually(lambda: any(frame.layers[1] == 2 and frame.tokens[1] == 3 * 128 for frame in frames))
            assert all(frame.tokens[1] <= 128 for frame in frames if frame.layers[0] == 2)
        finally:
            proceed.set()
            asking.join()
        assert sum(frame.rows for frame in frames) == 3 * 2 * 3 * 128  # layers, heads, tokens


def test_every_stage_takes_the_fewest_blocks_that_any_has_room_for(tiny, monkeypatch):
    sizes = []
    allocate = ModelRunner.__init__
    monkeypatch.setattr(worker, "count_blocks", lambda model, *_: (40, 50, 30, 60)[model.context.stage])
    monkeypatch.setattr(
        ModelRunner, "__init__", lambda *given, **more: sizes.append(given[3]) or allocate(*given, **more)
    )
    with local_stack(tiny("llama", num_hidden_layers=4), {"colocated-0": dict(pp=4)}):
        assert sizes == [30] * 4


@given(st.data())
def test_stages_are_as_even_as_the_model_allows(data):
    num_layers = data.draw(st.integers(1, 70))
    config = parse_config(COMMON | dict(architectures=["LlamaForCausalLM"], num_hidden_layers=num_layers))
    starts = config.stage_starts(data.draw(st.integers(1, num_layers)))
    sizes = [end - start for start, end in pairwise((*starts, num_layers))]
    assert min(sizes) >= max(1, max(sizes) - 1)

    cuts = data.draw(st.sets(st.integers(1, num_layers))) - {num_layers}
    config.can_start_stage = cuts.__contains__
    num_stages = data.draw(st.integers(1, 1 + len(cuts)))
    starts = config.stage_starts(num_stages)
    assert len(set(starts)) == num_stages and sorted(starts) == list(starts) and set(starts) - cuts == {0}

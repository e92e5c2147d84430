"""The engine on a GPU: Triton kernels, CUDA graphs, overlapped steps and NIXL between GPU buffers."""

import pytest
import torch
import torch.distributed as dist

from disagg.models.groups import Group
from tests.answers import assert_greedy_like_transformers, logprob_errors
from tests.local_stack import local_stack, random_prompt
from tests.tiny_models import FAMILIES

pytestmark = pytest.mark.gpu
PROMPTS = [random_prompt(length) for length in (1, 16, 17, 90, 600, 1300)]
GPU = dict(device="cuda", max_num_batched_tokens=1024, max_num_seqs=8)
BF16 = dict(GPU, dtype="bfloat16", kv_cache_dtype="bfloat16")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_float32(tiny, family):
    with local_stack(tiny(family), **GPU) as stack:
        assert_greedy_like_transformers(stack, tiny(family), PROMPTS, max_tokens=20)
        stack.wait_until_idle()


@pytest.mark.parametrize(
    ("family", "kv", "tolerance"),
    [("llama", "bfloat16", 0.03), ("qwen3-moe", "bfloat16", 0.05), ("qwen2", "fp8", 0.1), ("deepseek-v3", "fp8", 0.2)],
)
def test_narrow_dtypes_stay_close_to_transformers(tiny, family, kv, tolerance):
    with local_stack(tiny(family), **BF16 | dict(kv_cache_dtype=kv)) as stack:
        errors, regrets = logprob_errors(stack, tiny(family), PROMPTS, max_tokens=20)
        assert errors.mean() < tolerance and regrets.mean() < tolerance


@pytest.mark.parametrize(
    ("family", "decode"),
    [("llama", dict(block_size=48)), ("mixtral", dict(dp=2, expert_parallel=True, shared_gpu=True))],
)
def test_ranks_that_share_the_gpu(tiny, family, decode):
    with local_stack(tiny(family), {"prefill-0": dict(tp=2, shared_gpu=True), "decode-0": decode}, **GPU) as stack:
        assert_greedy_like_transformers(stack, tiny(family), PROMPTS)


def test_sampling_options_and_preemption_with_overlapped_steps(tiny):
    options = dict(temperature=0.9, seed=1, top_p=0.9, top_k=40, frequency_penalty=0.5, repetition_penalty=1.2)
    options |= dict(logit_bias={"7": 2}, echo=True, logprobs=2, max_tokens=40)
    with local_stack(tiny("llama")) as cpu:
        expected = cpu.complete(PROMPTS[3], **options)
    with local_stack(tiny("llama"), **GPU, kv_cache_bytes=12 * 16 * 768) as stack:
        got = stack.complete(PROMPTS[3], **options)
        assert got["token_ids"] == expected["token_ids"]
        assert got["logprobs"]["token_logprobs"][1:] == pytest.approx(
            expected["logprobs"]["token_logprobs"][1:], abs=1e-3
        )
        assert_greedy_like_transformers(stack, tiny("llama"), [random_prompt(20, n) for n in range(8)], max_tokens=150)
        assert stack.total("tokens_recomputed") > 0


def test_nccl_collectives_replay_inside_a_cuda_graph():
    group = Group.join(dist.HashStore(), 0, 1, "127.0.0.1", nccl=True)
    x, graph = torch.zeros(4, 8, device="cuda"), torch.cuda.CUDAGraph()

    def collectives():
        return group.sum_and_split(group.gather(group.sum(x * 2)))

    collectives()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = collectives()
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert out.tolist() == [[2 * value] * 8] * 4

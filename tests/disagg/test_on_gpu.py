"""The engine on a GPU: Triton kernels, CUDA graphs, overlapped steps and NIXL between GPU buffers."""

from array import array

import pytest
import torch
import torch.distributed as dist

from disagg.checkpoint.families import read_spec
from disagg.checkpoint.hub import read_config
from disagg.engine.runner import ModelRunner
from disagg.engine.step import Chunk, Draw, StepPlan
from disagg.kernels import kernels_for
from disagg.models.groups import Group
from disagg.models.shard import Shard
from disagg.models.transformer import Transformer
from disagg.models.weights import CheckpointWeights
from disagg.protocol import Sampling
from kv_transfer.cache import KVTensor
from kv_transfer.layout import KVLayout
from tests.answers import assert_greedy_like_transformers, logprob_errors
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace
from tests.tiny_models import FAMILIES, reference_logprobs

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


@torch.inference_mode()
def test_nccl_runs_inside_the_graphs_and_padding_holds_beyond_the_largest(tiny):
    """Groups of one rank, which are told that other ranks have more tokens."""
    folder, device = tiny("deepseek-v3"), torch.device("cuda")
    spec = read_spec(read_config(str(folder)))
    tp, ep = (Group.join(dist.HashStore(), 0, 1, "127.0.0.1", nccl=True) for _ in range(2))
    weights = CheckpointWeights(folder, torch.float32, device, lambda _: None)
    model = Transformer(Shard(spec, kernels_for(device), tp, ep), weights, 2048)
    model.in_lockstep = True
    cache = KVTensor.allocate(KVLayout("", spec.layers, 1, 1, spec.kv_row[1], "float32", 1), 64, device)
    runner = ModelRunner(model, cache, replace(SETTINGS, device="cuda", max_num_seqs=8, max_num_batched_tokens=37))
    runner.warm_up()
    tokens, start, blocks = random_prompt(20), 0, array("i", [3, 1]).tobytes()
    for widest in (37, 1, 3, 8, 9, 37, 2):
        runner.launch(StepPlan((), widest, all_replay=True))  # as an idle rank would
        result = runner.launch(
            StepPlan((Chunk(0, tokens[start:], start, blocks, Draw(Sampling(9), 0)),), widest, start > 0)
        )
        torch.cuda.synchronize()
        start, tokens = len(tokens), tokens + result.read().tokens
    assert tokens[20:] == reference_logprobs(folder, tokens[:20], tokens[20:]).argmax(1).tolist()

"""The engine on a GPU: Triton kernels, CUDA graphs, overlapped steps and NIXL between GPU buffers."""

import itertools
from array import array

import msgspec
import pytest
import torch
import torch.distributed as dist

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.protocol import SamplingParams
from disagg.runner import dual_batch
from disagg.runner.drafters.network import NetworkDrafter
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from disagg.scheduler.speculation import DraftPolicy
from disagg.worker.distributed import NcclCommunicator
from kv_transfer import host_memory
from tests.answers import assert_greedy_like_transformers, logprob_errors, together
from tests.disagg.runner.test_drafters import make_drafter
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace
from tests.tiny_drafters import drafting_config, reference_drafts
from tests.tiny_models import FAMILIES, reference_logprobs

pytestmark = pytest.mark.gpu
PROMPTS = [random_prompt(length) for length in (1, 16, 17, 90, 600, 1300)]
GPU = dict(device="cuda", max_num_batched_tokens=1024, max_num_seqs=8)
BF16 = dict(GPU, dtype="bfloat16", kv_cache_dtype="bfloat16")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_float32(tiny, family):
    with local_stack(tiny(family), **GPU) as stack:
        # With seed 0, two of V3.2's index scores are a rounding apart, and either pick is right.
        seed = 1 if family == "deepseek-v3.2" else 0
        prompts = [random_prompt(len(prompt), seed) for prompt in PROMPTS]
        assert_greedy_like_transformers(stack, tiny(family), prompts, max_tokens=20)
        stack.wait_until_idle()


@pytest.mark.parametrize(
    ("family", "kv", "tolerance"),
    [("llama", "bfloat16", 0.03), ("qwen3-moe", "bfloat16", 0.05), ("qwen2", "fp8", 0.1), ("deepseek-v3", "fp8", 0.2)],
)
def test_narrow_dtypes_stay_close_to_transformers(tiny, family, kv, tolerance):
    with local_stack(tiny(family), **BF16 | dict(kv_cache_dtype=kv)) as stack:
        errors, regrets = logprob_errors(stack, tiny(family), PROMPTS, max_tokens=20)
        assert errors.mean() < tolerance and regrets.mean() < tolerance


@pytest.mark.parametrize(("weights", "kv_heads"), [(None, 8), (None, 4), ("fp8", 8)])
def test_fp8_kv_at_a_real_models_widths(tiny, weights, kv_heads):
    """Tiny models never take the largest tiles, nor the kernels for heads of 128. Fp8 must round, and do no more."""
    sizes = dict(hidden_size=4096, intermediate_size=2048, num_attention_heads=32, num_key_value_heads=kv_heads)
    folder = tiny("llama", num_hidden_layers=2, **sizes)
    options = dict(kv_cache_dtype="fp8", quantization=weights, kv_cache_bytes=256 << 20, max_num_batched_tokens=2048)
    with local_stack(folder, **BF16 | options) as stack:
        errors, _ = logprob_errors(stack, folder, PROMPTS[3:5], max_tokens=8)
    assert errors.mean() < 0.25


@pytest.mark.parametrize("family", ["glm5", "deepseek-v4"])
def test_fp8_latents_in_sparse_attention_at_unequal_block_sizes(tiny, family):
    """Every entry is picked, as a tiny model's answer hangs on each pick, and rounding changes some."""
    folder = tiny(family, index_topk=2048)
    instances = {"prefill-0": dict(block_size=256), "decode-0": dict(kv_cache_dtype="float32", block_size=64)}
    with local_stack(folder, instances, **GPU, kv_cache_dtype="fp8") as stack:
        errors, regrets = logprob_errors(stack, folder, PROMPTS, max_tokens=20)
    assert 1e-3 < errors.mean() < 0.2 and regrets.mean() < 0.2


@pytest.mark.parametrize(
    ("family", "decode"),
    [("llama", dict(block_size=48)), ("mixtral", dict(dp=2, expert_parallel=True))],
)
def test_ranks_that_share_the_gpu(tiny, family, decode):
    with local_stack(tiny(family), {"prefill-0": dict(tp=2), "decode-0": decode}, **GPU) as stack:
        assert_greedy_like_transformers(stack, tiny(family), PROMPTS)


@pytest.mark.parametrize("kv", ["bfloat16", "fp8"])
def test_the_host_cache_is_pinned_in_pieces_and_written_back_while_steps_run(tiny, monkeypatch, caplog, kv):
    """The device holds two prompts and the host under four, so four need both. Batches span several pieces."""
    monkeypatch.setattr(host_memory, "PIECE_BYTES", 1 << 20)
    folder = tiny("llama", hidden_size=1024, num_attention_heads=8, num_key_value_heads=8)
    prompts = [random_prompt(1300, seed) for seed in range(4)]
    settings = replace(SETTINGS, **BF16 | dict(kv_cache_dtype=kv))
    model = parse_config(read_config(str(folder))).build(settings, Communicator(), Communicator())
    prompt_bytes = CacheGroups(model.cache_specs, settings).sequence_bytes(1400)
    sizes = dict(kv_cache_bytes=2 * prompt_bytes, host_cache_bytes=7 * prompt_bytes // 2)
    with local_stack(folder, {"colocated-0": sizes}, **BF16 | dict(kv_cache_dtype=kv)) as stack:
        on_device = [[stack.complete(prompt)["token_ids"] for _ in range(2)][1] for prompt in prompts]
        computed = stack.total("prompt_tokens_computed")
        assert [stack.complete(prompt)["token_ids"] for prompt in prompts] == on_device
        together(stack.complete, prompts)
        assert stack.total("prompt_tokens_computed") - computed == 8 * (1300 % 16)
        assert stack.total("prompt_tokens_from_host") > 4 * 1300
    assert "not pinned" not in caplog.text and "damaged" not in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_prefill_extends_a_prefix_that_it_fetches_from_decode(tiny, family):
    with local_stack(tiny(family), {"prefill-0": dict(block_size=48), "decode-0": {}}, **GPU) as stack:
        stack.complete(PROMPTS[4], "decode-0", max_tokens=1)
        assert_greedy_like_transformers(
            stack, tiny(family), [PROMPTS[4] + PROMPTS[3]], route="prefill-0,decode-0<decode-0"
        )
        assert stack.total("prompt_tokens_from_peer") == 592


FEW_GRAPHS = dict(GPU, max_num_batched_tokens=64, max_num_seqs=4)


@pytest.mark.parametrize(("family", "kind"), [("llama", "draft"), ("qwen3.5", "ngram")])
def test_drafts_leave_the_text_unchanged(tiny, monkeypatch, family, kind):
    """Most of these drafts are accepted, so steps are planned behind their sequences, and recurrent state goes back."""
    counts = itertools.cycle([3, 8, 0, 1])
    monkeypatch.setattr(DraftPolicy, "choose", lambda self, load: next(counts))
    folder = tiny(family)
    config = drafting_config(folder, kind, folder) if kind == "draft" else None
    requests = [
        dict(allowed_token_ids=[5, 6], logprobs=1),
        dict(allowed_token_ids=[5, 6], temperature=0.3, seed=1, frequency_penalty=0.05, min_tokens=9),
        {},
    ]

    def answers(stack):
        return together(lambda options: stack.complete(PROMPTS[3], max_tokens=60, **options)["token_ids"], requests)

    with local_stack(folder, {"colocated-0": {}}) as cpu:
        expected = answers(cpu)
    with local_stack(folder, {"colocated-0": dict(speculate=kind)}, config=config, **FEW_GRAPHS) as stack:
        assert answers(stack) == expected
        assert stack.total("draft_tokens_accepted") > 20


@pytest.mark.parametrize("name", ["eagle3-speculators", "deepseek-v3", "qwen3.5", "deepseek-v3.2", "deepseek-v4"])
def test_drafts_from_graphs_match_a_reference_after_a_handoff(tiny, tmp_path, monkeypatch, name):
    drafter, kind = make_drafter(tiny, tmp_path / "drafter", name)
    propose, proposals = NetworkDrafter.propose, []

    def recording(self, plan):
        propose(self, plan)
        index = self._states[plan.chunks[0].id].index
        proposals.append((plan.chunks[0].end + self._states.leads[index], self._states.drafts[index, :3].clone()))

    monkeypatch.setattr(DraftPolicy, "choose", lambda self, load: 3)
    instances = {"prefill-0": {}, "decode-0": dict(speculate=kind)}
    with local_stack(drafter.folder, instances, config=drafter.config, **FEW_GRAPHS) as stack:
        monkeypatch.setattr(NetworkDrafter, "propose", recording)
        prompt = random_prompt(27)
        answer = stack.complete(prompt, max_tokens=8)["token_ids"]
    assert answer == reference_logprobs(drafter.folder, prompt, answer).argmax(1).tolist()
    for end, drafts in (proposals[0], proposals[-1]):
        assert drafts.tolist() == [token for token, _ in reference_drafts(drafter, (prompt + answer)[: int(end)], 3)]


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


@pytest.mark.parametrize("overlap", [False, True])
@torch.inference_mode()
def test_nccl_runs_inside_the_graphs_and_padding_holds_beyond_the_largest(tiny, monkeypatch, overlap):
    """Groups of one rank, which are told that other ranks have more tokens."""
    monkeypatch.setattr(dual_batch, "MIN_SPLIT_TOKENS", 4)
    folder, device = tiny("deepseek-v3"), torch.device("cuda")
    settings = replace(SETTINGS, device="cuda", max_num_seqs=8, max_num_batched_tokens=37, dual_batch_overlap=overlap)
    tp, ep = (NcclCommunicator(dist.HashStore(), 0, 1) for _ in range(2))
    model = parse_config(read_config(str(folder))).build(settings, tp, ep)
    model.load(SafetensorsLoader(folder, device), kernels_for(device))
    runner = ModelRunner(model, CacheGroups(model.cache_specs, settings), 3, settings, device)
    runner.in_lockstep = True
    runner.warm_up()
    tokens = random_prompt(20)
    new = NewSequence(0, array("i", tokens).tobytes(), 20, SamplingParams(9))
    plan = StepPlan((Chunk(0, 0, 20, True, (array("i", [3, 1]).tobytes(),)),), (new,))
    for most in (37, 1, 3, 8, 9, 37, 2):
        runner.run(StepPlan(dp_max_tokens=most, dp_all_decode=True))  # as an idle rank would
        pending = runner.run(msgspec.structs.replace(plan, dp_max_tokens=most, dp_all_decode=plan.only_decodes))
        torch.cuda.synchronize()
        plan = StepPlan((Chunk(0, len(tokens), 1, True),))
        tokens += pending.result().token_ids[0]
    runner._graphs.clear()  # NCCL would wait for ever to close a group that a graph still uses
    assert tokens[20:] == reference_logprobs(folder, tokens[:20], tokens[20:]).argmax(1).tolist()

"""Real Ray and NIXL, with several ranks in an instance: every layout and family gives the right tokens."""

# ruff: noqa: F811  (the fixtures are imported)

import pytest

from disagg.checkpoint.hub import find_folder, weight_files
from tests.answers import assert_greedy_like_transformers, logprob_errors
from tests.deployments import deploy
from tests.local_stack import Client, random_prompt
from tests.parallel_ranks import assert_graphs_are_on, device, launch_options, serve_with_tp  # noqa: F401
from tests.prose import GRANITE, SMOL, prose
from tests.tiny_models import FAMILIES

PROMPTS = [random_prompt(length) for length in (1, 17, 90, 200)]
LAYOUTS = {
    "one-rank-each": ("llama", ""),
    "tp4-to-tp2": ("llama", "--prefill-tp 4 --decode-tp 2 --prefill-block-size 48"),
    "tp1-to-tp2": ("qwen3.5", "--decode-tp 2"),
    "pp2-to-tp1": ("llama", "--prefill-pp 2"),
    "pp2-tp2-to-tp1": ("deepseek-v4", "--prefill-pp 2 --prefill-tp 2"),
    "tp1-to-ep2-tp2": ("qwen2-moe", "--decode-dp 2 --decode-tp 2 --expert-parallel"),
    "tp4-to-ep4": ("deepseek-v3", "--prefill-tp 4 --decode-dp 4 --expert-parallel --block-size 256"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_hands_off_and_fetches(tiny, device, layout):
    family, options = LAYOUTS[layout]
    folder = tiny(family)
    with deploy("--model", folder, *launch_options(device, options)) as deployment:
        client = Client(deployment.url)
        assert_graphs_are_on(deployment)
        assert_greedy_like_transformers(client, folder, [random_prompt(40)], route="handoff")  # other DP ranks idle
        assert_greedy_like_transformers(client, folder, PROMPTS, route="handoff")
        assert client.total("prompt_tokens_computed", "decode") == 0

        engines = {"prefill": "prefill-0", "decode": "decode-0/0"}
        for seed, (source, target) in enumerate([("prefill", "decode"), ("decode", "prefill")]):
            prefix, route = random_prompt(290, seed), f"{engines[target]}<{engines[source]}"
            client.complete(prefix, engines[source], max_tokens=1)
            assert_greedy_like_transformers(client, folder, [prefix + PROMPTS[1]], route=route, max_tokens=4)
            assert client.total("prompt_tokens_from_peer", target) >= 256
        client.wait_until_idle()


@pytest.mark.parametrize("overlap", ["no-dual-batch-overlap", "dual-batch-overlap"])
def test_sharded_experts(tiny, device, overlap):
    """NCCL dispatches over 1,536 tokens at once. With overlap, decode steps of over 24 replay a graph of two halves."""
    layout = f"--prefill-dp 2 --decode-dp 2 --expert-parallel --{overlap} --max-num-seqs 40"
    options = [*launch_options(device, layout), "--max-num-batched-tokens", 4095, "--max-model-len", 4096]
    folder = tiny("deepseek-v3", max_position_embeddings=4096)
    with deploy("--model", folder, *options) as deployment:
        client = Client(deployment.url)
        assert_graphs_are_on(deployment)
        assert_greedy_like_transformers(client, folder, [random_prompt(3300)], route="handoff")
        assert_greedy_like_transformers(client, folder, [random_prompt(1400), *PROMPTS], route="decode-0")
        prompts = [random_prompt(length) for length in range(1, 80)]
        assert_greedy_like_transformers(client, folder, prompts, route="handoff", max_tokens=60)
        decode = deployment.instance("decode-0")
        assert 1 < decode["expert_rank_imbalance"] < decode["expert_imbalance"] < 8 / 3  # top 3 of 8 experts
        client.wait_until_idle()


@pytest.mark.parametrize(
    ("name", "layout"),
    [(SMOL, "--prefill-tp 3"), (GRANITE, "--prefill-tp 2 --decode-dp 2 --expert-parallel")],
    ids=["smollm2", "granite"],
)
def test_real_weights(device, name, layout):
    folder = find_folder(name, None)
    if not folder or not any(path.exists() for path in weight_files(folder)):
        pytest.skip(f"run `hf download {name}` first")
    with deploy("--model", folder, *launch_options(device, layout), "--kv-cache-memory", "256MiB") as deployment:
        prompts = [prose(folder, length) for length in (17, 100)]
        errors, regrets = logprob_errors(Client(deployment.url), folder, prompts, route="handoff", max_tokens=8)
    assert errors.max() < 0.01 and regrets.max() < 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_with_tp(tiny, serve_with_tp, family):
    client = serve_with_tp(tiny(family), "--dtype", "float32")
    assert_greedy_like_transformers(client, tiny(family), PROMPTS, max_tokens=6)
    # Without logprobs, the ranks exchange only their best tokens.
    assert client.complete(PROMPTS[1])["token_ids"] == client.complete(PROMPTS[1], logprobs=0)["token_ids"]

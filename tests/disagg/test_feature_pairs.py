"""Every two features work together, or the plan refuses the pair by name.

A few deployments cover all pairs of choices. Each is put under a load that reuses prefixes, fetches one from
another engine and resumes a stream, and must answer as one plain engine does. Two of its three requests use a LoRA
adapter, except on DeepSeek-V4, which takes none.
"""

import itertools
from itertools import islice
from unittest.mock import patch

import pytest

from disagg.checkpoint.adapter import read_adapter
from disagg.core import lockstep
from disagg.scheduler.cost_model import CostModel
from disagg.scheduler.scheduler import Scheduler
from tests.answers import together
from tests.disagg.layers.test_sparse_attention import published_v4
from tests.local_stack import Client, events, local_stack, random_prompt
from tests.quantized_models import Awq, Fp8Blocks, quantize_checkpoint
from tests.tiny_adapters import make_adapter
from tests.tiny_drafters import Eagle3, Mtp, drafting_config
from tests.tiny_vision import chat, picture, user

FAMILIES = {
    "latent": ("deepseek-v3", dict(intermediate_size=96, moe_intermediate_size=48)),
    "window": ("mixtral", dict(intermediate_size=48, sliding_window=37)),
    "sparse": ("deepseek-v4", {}),
    "state": (
        "qwen3.5-moe",
        dict(moe_intermediate_size=48, shared_expert_intermediate_size=48, linear_value_head_dim=16),
    ),
}
UNQUANTIZED = dict(modules_to_not_convert=["in_proj_a", "in_proj_b"])
EXPERTS = dict(dp=2, expert_parallel=True)
OVERLAP = dict(EXPERTS, dual_batch_overlap=True)
CHOICES = {
    "cache": FAMILIES,
    "weights": {"16-bit": None, "fp8": Fp8Blocks(**UNQUANTIZED), "int4": Awq(**UNQUANTIZED)},
    "prefill": {"TP": dict(tp=2), "stages": dict(pp=2), "experts": EXPERTS, "overlap": OVERLAP},
    "decode": {"one rank": {}, "TP": dict(tp=2), "experts": EXPERTS, "overlap": OVERLAP},
    "kv": {"float32": {}, "fp8": dict(kv_cache_dtype="fp8")},
    "speculate": {"off": {}, "ngram": dict(speculate="ngram")},
    "host cache": {"off": {}, "on": dict(host_cache_bytes=16 << 20)},
    "disk cache": {"off": {}, "on": dict(disk_cache_bytes=64 << 20)},
    "gap target": {"off": {}, "on": dict(target_gap_ms=1)},
}
REFUSED = {
    (("cache", "sparse"), ("weights", "int4")),  # see test_sparse_attention.py for the plan's refusal
}
# The plan refuses these with recurrent state and --speculate (see test_speculation.py).
NO_ROLLBACK = {("prefill", "stages"), ("prefill", "overlap"), ("decode", "overlap")}
TOKENS = 24  # enough to cross a block on either side
REQUESTS = [
    dict(allowed_token_ids=[5, 6]),  # it repeats itself, so it has drafts
    dict(allowed_token_ids=[5, 6, 7], temperature=0.3, seed=1, top_p=0.9, frequency_penalty=0.05),
    dict(structured_outputs={"regex": "([a-c]{3}, ){20}"}, ignore_eos=False),
]


def paused_after(num_tokens):
    """An engine plans no step for a sequence that has this many tokens, so its stream is still open when it dies."""
    schedule = Scheduler.schedule

    def held_up(scheduler):
        is_held = any(sequence.num_output_tokens >= num_tokens for sequence in scheduler.running)
        return None if is_held else schedule(scheduler)

    return patch.object(Scheduler, "schedule", held_up)


def needs_missing_rollback(row):
    return {("cache", "state"), ("speculate", "ngram")} <= set(row) and bool(NO_ROLLBACK & set(row))


def covering_rows():
    """Greedily: each row covers as many of the remaining pairs as any."""
    rows = [tuple(zip(CHOICES, names, strict=True)) for names in itertools.product(*CHOICES.values())]
    pairs_of = {row: set(itertools.combinations(row, 2)) for row in rows}
    allowed = [row for row in rows if not pairs_of[row] & REFUSED and not needs_missing_rollback(row)]
    remaining = set().union(*pairs_of.values()) - REFUSED
    while remaining:
        best = max(allowed, key=lambda row: len(pairs_of[row] & remaining))
        remaining -= pairs_of[best]
        yield dict(best)


@pytest.mark.parametrize("row", list(covering_rows()), ids=lambda row: ",".join(row.values()))
def test_features_together(tiny, tmp_path, monkeypatch, row):
    run_row(tiny, tmp_path, monkeypatch, row)


# Each draft network with every other choice. The plan refuses pipeline stages (see test_plan_drafts.py).
NETWORK_ROWS = [
    ("latent", "16-bit", "TP", "overlap", "fp8", "on", "off", "on"),
    ("window", "fp8", "overlap", "TP", "float32", "off", "on", "off"),
    ("sparse", "16-bit", "experts", "one rank", "fp8", "off", "off", "off"),
    ("state", "int4", "TP", "experts", "float32", "on", "on", "on"),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mtp", "eagle3", "draft"])
@pytest.mark.parametrize("names", NETWORK_ROWS, ids=",".join)
def test_features_with_a_draft_network(tiny, tmp_path, monkeypatch, names, kind):
    row = dict(zip((feature for feature in CHOICES if feature != "speculate"), names, strict=True))
    if (kind, row["cache"]) in {("mtp", "window"), ("eagle3", "sparse")}:  # the plan refuses these
        row["cache"] = "latent"
    run_row(tiny, tmp_path, monkeypatch, row | {"speculate": "ngram"}, kind)


# Images with every other choice. No family with latent or sparse attention takes them.
IMAGE_FAMILIES = {
    "window": ("gemma4-moe", {}),
    "state": FAMILIES["state"],
}
IMAGE_ROWS = [
    ("window", "16-bit", "stages", "overlap", "fp8", "ngram", "on", "off", "on"),
    ("state", "fp8", "TP", "experts", "float32", "ngram", "off", "on", "off"),
    ("state", "int4", "experts", "TP", "float32", "off", "off", "off", "on"),
    ("window", "16-bit", "overlap", "one rank", "fp8", "off", "on", "on", "on"),
]


@pytest.mark.parametrize(
    "names", [*IMAGE_ROWS[:2], *(pytest.param(row, marks=pytest.mark.slow) for row in IMAGE_ROWS[2:])], ids=",".join
)
def test_features_with_images(tiny_vision, tmp_path, monkeypatch, names):
    run_row(tiny_vision, tmp_path, monkeypatch, dict(zip(CHOICES, names, strict=True)), has_images=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "draft"])
@pytest.mark.parametrize("names", IMAGE_ROWS[1::2], ids=",".join)
def test_features_with_images_and_a_draft_network(tiny, tiny_vision, tmp_path, monkeypatch, names, kind):
    def any_tiny(family, **sizes):
        return tiny(family) if family == "gpt-oss" else tiny_vision(family, **sizes)

    row = dict(zip(CHOICES, names, strict=True)) | {"speculate": "ngram"}
    run_row(any_tiny, tmp_path, monkeypatch, row, kind, has_images=True)


def with_network(tiny, folder, scratch, kind):
    """The model's config with a draft network whose weights are random."""
    if kind == "eagle3":
        return Eagle3(folder, scratch, is_nested=True, taps=(0, 1, 2)).config
    return drafting_config(folder, kind, tiny("gpt-oss") if kind == "draft" else None)


def run_row(tiny, tmp_path, monkeypatch, row, network=None, has_images=False):
    monkeypatch.setattr(CostModel, "predict", lambda self, load: 0.003 + 1e-5 * load.tokens)  # so that drafts pay
    monkeypatch.setattr(lockstep, "MIN_SPLIT_TOKENS", 1)
    chosen = {feature: CHOICES[feature][name] for feature, name in row.items()}
    family, sizes = chosen.pop("cache")
    if has_images:
        family, sizes = IMAGE_FAMILIES[row["cache"]]
    folder, weight_format = tiny(family, **sizes), chosen.pop("weights")
    lora, requests = {}, REQUESTS
    if row["cache"] != "sparse":
        make_adapter(folder, tmp_path / "adapter", targets=("q_b_proj", "k_proj", "o_proj", "out_proj"))
        lora = dict(adapters={"tuned": read_adapter(tmp_path / "adapter")}, max_loras=1)
        requests = [*(each | dict(model="tuned") for each in REQUESTS[:2]), REQUESTS[2]]
    if network == "mtp":
        folder = Mtp(tiny, family, tmp_path / "mtp", **sizes).folder
    is_sparse = row["cache"] == "sparse"
    if weight_format and is_sparse:
        folder, _ = published_v4(tiny, tmp_path, "fp4")
    elif weight_format:
        folder, _ = quantize_checkpoint(folder, tmp_path, weight_format, skip="eh_proj")  # as published
    config = network and with_network(tiny, folder, tmp_path / "network", network)
    chosen["speculate"] = dict(speculate=network) if network else chosen["speculate"]
    prefill = chosen.pop("prefill") | dict(block_size=8)
    decode = chosen.pop("decode") | dict(block_size=16 if is_sparse else 12)  # it pools 4 and 128 tokens
    common = {name: value for options in chosen.values() for name, value in options.items()}
    if row["disk cache"] == "on":
        common["disk_cache"] = str(tmp_path / "kv")
    instances = {
        "prefill-0": common | prefill,
        "decode-0": common | decode,
        "colocated-0": chosen["kv"],
    }
    prompts = [random_prompt(48) + random_prompt(20, seed) for seed in range(len(requests))]
    if has_images:
        prompts = [
            [user("Shared:", picture(50, 40), "own:", picture(30, 60, seed), "?")] for seed in range(len(requests))
        ]
    path, field = ("/v1/chat/completions", "messages") if has_images else ("/v1/completions", "prompt")
    complete = chat if has_images else Client.complete
    cases = list(zip(prompts, requests, strict=True))
    with local_stack(folder, {"colocated-0": instances.pop("colocated-0")}, **lora) as plain:
        expected = together(lambda case: complete(plain, case[0], max_tokens=TOKENS, **case[1])["token_ids"], cases)

    with local_stack(folder, instances, config=config, **lora) as stack:
        answers = together(lambda case: complete(stack, case[0], max_tokens=TOKENS, **case[1])["token_ids"], cases)
        options = (
            dict(max_tokens=TOKENS, temperature=0, ignore_eos=True, return_token_ids=True, stream=True) | requests[1]
        )
        salted = dict(max_tokens=TOKENS, cache_salt="fetched", **requests[0])
        if has_tier := "on" in (row["host cache"], row["disk cache"]):  # then the prefix must outlive decode
            complete(stack, prompts[0], "decode-0", **salted | dict(max_tokens=1))
            stack.flush_caches()
        with paused_after(3):
            chunks = events(stack.post(path, **{field: prompts[1]}, **options))
            received = list(islice(chunks, 2))
            stack.stop("decode-0")
        stack.start("decode-0", **instances["decode-0"], max_loras=lora.get("max_loras", 0))
        resumed = [token for chunk in [*received, *chunks] for token in chunk["choices"][0]["token_ids"]]
        if not has_tier:
            complete(stack, prompts[0], "decode-0", **salted | dict(max_tokens=1))
        fetched = complete(stack, prompts[0], "prefill-0,decode-0<decode-0", **salted)
        assert fetched["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert stack.total("prompt_tokens_from_peer") > 0
        assert stack.router.observe()[1].counters["retries", "crash"] == 1
        assert stack.total("prompt_tokens_cached", "prefill") > 0
        assert bool(stack.total("draft_tokens" if network else "draft_tokens_accepted")) == (row["speculate"] != "off")
        stack.wait_until_idle()
    assert [*answers, resumed, fetched["token_ids"]] == [*expected, expected[1], expected[0]]

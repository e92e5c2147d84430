import copy
from dataclasses import replace
from unittest.mock import Mock

import pytest
from transformers import AutoConfig

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.kernels import reference
from disagg.kernels.interface import DenseRule
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.models.base import UnsupportedModel
from launcher.config.deployment import load_config
from launcher.planning.engines import choose_engine
from launcher.planning.model import inspect_model
from tests.answers import assert_greedy_like_transformers
from tests.local_stack import SETTINGS, local_stack, random_prompt
from tests.tiny_models import FAMILIES, YARN
from topology.errors import Refused

LONG = dict(YARN, factor=32.0)  # 8,192 positions, where the tiny models have 2,048


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_through_the_handoff(tiny, family):
    with local_stack(tiny(family)) as stack:
        prompts = [random_prompt(length) for length in (1, 16, 17, 300)]
        assert_greedy_like_transformers(stack, tiny(family), prompts)
        assert stack.total("prompt_tokens_computed", "decode") == 0
        assert stack.total("kv_tokens_received") == sum(map(len, prompts))
        stack.wait_until_idle()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"sliding_window": 128}, "sliding-window"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        ({"rope_parameters": {"full_attention": YARN}}, "type of layer"),
        ({"is_causal": False}, "is_causal"),
        ({"architectures": ["Qwen2ForCausalLM"], "use_sliding_window": True, "rope_parameters": LONG}, "window"),
        ({"architectures": ["Qwen3_5ForCausalLM"], "output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"architectures": ["DeepseekV3ForCausalLM"], "scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_the_engine_would_run_wrongly_is_refused_by_name(tiny, change, named):
    with pytest.raises(UnsupportedModel, match=named):
        parse_config(read_config(str(tiny("llama"))) | change)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("minimax-m2", {"use_routing_bias": False}),
        ("minimax-m2", {"qk_norm_type": "per_head"}),
        ("minimax-m2", {"shared_intermediate_size": 32}),
        ("minimax-m2", {"attn_type_list": [0, 1, 1]}),
        ("qwen3", {"use_qk_norm": False}),
        ("qwen3-moe", {"shared_expert_intermediate_size": 32}),
        ("qwen3.5-moe", {"attn_output_gate": False}),
        ("qwen3-next", {"layer_scale": True}),
        ("gemma4-moe", {"attn_logit_softcapping": 50.0}),
        ("glm4-moe", {"topk_method": "greedy"}),
        ("deepseek-v3", {"llama_4_scaling": {"beta": 0.1}}),
        ("deepseek-v3", {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
        ("deepseek-v4", {"topk_method": "greedy"}),
    ],
)
def test_a_key_that_only_the_publisher_or_vllm_reads_is_not_ignored(tiny, family, change):
    with pytest.raises(UnsupportedModel, match=next(iter(change))):
        parse_config(read_config(str(tiny(family))) | change)


def test_keys_that_vllm_reads_and_transformers_does_not(tiny):
    def parsed(family, **change):
        return parse_config(read_config(str(tiny(family))) | change)

    assert parsed("deepseek-v3.2", index_topk_pattern="FSF").has_indexer == [True, False, True]
    scaling = parsed("mistral", llama_4_scaling=dict(beta=0.1, original_max_position_embeddings=64)).query_scaling
    assert scaling == parsed("ministral3").query_scaling is not None
    assert parsed("qwen2", dual_chunk_attention_config=dict(chunk_size=1024, local_size=24)).max_positions == 1000


def test_a_rope_scaling_beside_rope_parameters_keeps_their_base(tiny):
    added = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    added["rope_scaling"] = {"type": "yarn", "factor": 4}
    rope = parse_config(read_config(str(tiny("llama"))) | added).rope
    assert (rope.rope_type, rope.rope_theta, rope.factor) == ("yarn", 1e6, 4)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt-oss", {"rope_parameters": None}),
        ("llama", {"original_max_position_embeddings": 512}),
    ],
)
def test_rope_is_completed_as_transformers_completes_it(tiny, family, change):
    config = read_config(str(tiny(family)))
    completed = AutoConfig.for_model(**copy.deepcopy(config | change))
    completed.standardize_rope_params()  # as its models do
    expected = parse_config(config | {"rope_parameters": completed.rope_parameters})
    assert parse_config(config | change).rope == expected.rope


@pytest.mark.parametrize(
    "change", [{"sliding_window": 2048, "rope_parameters": LONG}, {"sliding_window": 64, "use_sliding_window": False}]
)
def test_mistral_keeps_its_window(tiny, change):
    assert parse_config(read_config(str(tiny("mistral"))) | change).layer_window(0) == change["sliding_window"]


def test_weights_that_contradict_the_config_are_refused(tiny):
    with local_stack(tiny("llama")) as stack, pytest.raises(Refused, match=r"shape .* config\.json calls for"):
        stack.start("decode-1", folder=tiny("qwen3"))


def test_latent_attention_sends_the_latent_and_not_the_heads(tiny):
    with local_stack(tiny("deepseek-v3")) as stack:
        stack.complete(random_prompt(128))
        stack.wait_until_idle()
        assert stack.total("kv_bytes_sent") == pytest.approx(128 * 3 * (32 + 8) * 4, rel=0.02)


def test_latent_attention_expands_long_chunks_beside_absorbed_ones(tiny, monkeypatch):
    monkeypatch.setattr(reference, "prepare_dense", lambda *_: DenseRule(range(30, 129)))
    monkeypatch.setattr(reference, "expanded_attention", expanded := Mock(wraps=reference.expanded_attention))
    with local_stack(tiny("deepseek-v3"), {"colocated-0": {}}) as stack:
        expanded.reset_mock()
        prompts = [random_prompt(length) for length in (5, 40, 9, 35, 200)]
        assert_greedy_like_transformers(stack, tiny("deepseek-v3"), prompts, max_tokens=3)
    assert expanded.called


@pytest.mark.parametrize("family", ["deepseek-v4", "deepseek-v3.2", "deepseek-v3"])
def test_deepseek_stays_on_the_built_in_engine_though_vllm_is_installed(tiny, family):
    config = load_config(None, {"model": str(tiny(family)), "vllm_command": "vllm"})
    assert choose_engine(config, inspect_model(config, optional=False)[0], "cpu")[0] == "native"


@pytest.mark.parametrize(("family", "latent_dim"), [("deepseek-v3.2", 40), ("deepseek-v4", 32)])
def test_an_fp8_cache_keeps_a_latents_rotated_part_in_bfloat16(tiny, family, latent_dim):
    """An indexer's keys, which have 16 numbers here, are all fp8."""
    settings = replace(SETTINGS, kv_cache_dtype="fp8")
    model = parse_config(read_config(str(tiny(family)))).build(settings, Communicator(), Communicator())
    layouts = [group.layout for group in CacheGroups(model.cache_specs, settings) if group.layout.dtype == "fp8"]
    row_bytes = {layout.dim: layout.row_bytes("fp8") for layout in layouts}
    assert row_bytes == {16: 16 + 4, latent_dim: (latent_dim - 8) + 4 + 8 * 2}

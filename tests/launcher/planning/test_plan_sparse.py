"""Plans for the published sizes of the families with sparse attention."""

# ruff: noqa: F811  (the fixtures are imported)

import pytest

from launcher.planning import plan_json
from tests.launcher.planning.test_plan import host, resolved, shape  # noqa: F401
from tests.launcher.planning.test_plan_memory import DEEPSEEK_V3, ranks
from topology.errors import Refused

DEEPSEEK_V32 = DEEPSEEK_V3 | dict(
    architectures=["DeepseekV32ForCausalLM"], index_n_heads=64, index_head_dim=128, index_topk=2048
)
GLM5 = DEEPSEEK_V32 | shape(
    "GlmMoeDsa", 6144, 12288, 78, 64, 64, 154880, 202752, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256,
    n_group=1, topk_group=1, index_n_heads=32,
)  # fmt: skip
V4_FLASH = dict(
    architectures=["DeepseekV4ForCausalLM"], model_type="deepseek_v4", hidden_size=4096, num_hidden_layers=43,
    num_attention_heads=64, num_key_value_heads=1, head_dim=512, qk_rope_head_dim=64, q_lora_rank=1024, o_groups=8,
    o_lora_rank=1024, sliding_window=128, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0], index_n_heads=64,
    index_head_dim=128, index_topk=512, hc_mult=4, hc_sinkhorn_iters=20, moe_intermediate_size=2048,
    n_routed_experts=256, num_experts_per_tok=6, num_hash_layers=3, routed_scaling_factor=1.5, swiglu_limit=10.0,
    vocab_size=129280, max_position_embeddings=1048576, expert_dtype="fp4",
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=65536),
    quantization_config=dict(quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[128, 128]),
)  # fmt: skip
WIDE = dict(gpu_memory="80GiB", prefill={"tp": 4}, decode={"dp": 4}, expert_parallel=True)


@pytest.mark.parametrize(("model", "parameters"), [(DEEPSEEK_V32, 672e9), (GLM5, 744e9)])
def test_the_indexers_keys_are_counted_beside_the_latent(resolved, model, parameters):
    prefill, _ = ranks(resolved(model, engine="native", gpu_memory="140GiB", tensor_parallel_size=8))
    assert prefill["weights_bytes"] == pytest.approx(parameters / 8, rel=0.035)
    token_bytes = model["num_hidden_layers"] * (576 + 128) * 2
    assert prefill["kv_cache_bytes"] / prefill["kv_tokens"] == pytest.approx(token_bytes, rel=0.001)


def test_v4_flash_on_eight_gpus(resolved):
    chosen = resolved(V4_FLASH, **WIDE, block_size=256, kv_cache_dtype="fp8")
    assert plan_json(chosen)["engine"] == "native"
    prefill, decode = ranks(chosen)
    experts = 43 * 256 * 3 * 4096 * 2048 * (1 / 2 + 1 / 32)
    assert experts / 4 < prefill["weights_bytes"] < experts / 4 + 4e9
    assert decode["weights_bytes"] == pytest.approx(experts / 4 + 10.4e9, rel=0.01)
    assert min(prefill["kv_tokens"], decode["kv_tokens"]) > 1 << 20


@pytest.mark.parametrize(
    ("options", "named"),
    [(dict(block_size=48), "block size of 48 .* pools 128"), (dict(prefill={"tp": 16}), "TP 16 .*o_groups")],
)
def test_sizes_that_v4_cannot_have_are_refused(resolved, options, named):
    with pytest.raises(Refused, match=named):
        resolved(V4_FLASH, **WIDE | options, engine="native")


def test_the_buffers_of_sharded_experts_are_counted(resolved):
    def working_bytes(dp):
        options = dict(decode={"dp": dp}, max_num_batched_tokens=4096, max_num_seqs=256, engine="native")
        _, rank = ranks(resolved(V4_FLASH, **WIDE | options))
        return -rank["weights_bytes"] - rank["kv_cache_bytes"]

    token_bytes = 2 * (4096 + 6 * 2048 + 6 * 4096 + 4096)  # its input, activations, results and their sum
    assert working_bytes(8) - working_bytes(4) == 4 * 4096 * token_bytes

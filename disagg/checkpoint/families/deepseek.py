"""DeepSeek-V2 and V3: latent attention, and grouped experts beside shared ones."""

from dataclasses import replace

from disagg.checkpoint.families.llama import llama
from disagg.checkpoint.rope import yarn_gain
from disagg.checkpoint.spec import Config, ExpertSpec, LatentSpec, ModelSpec, UnsupportedModel


def deepseek_v2(config: Config) -> ModelSpec:
    method = config.get("topk_method", "greedy")
    if method not in ("greedy", "group_limited_greedy"):
        raise UnsupportedModel(f"it chooses experts by {method!r}")
    if config.get("norm_topk_prob"):
        raise UnsupportedModel("it sets norm_topk_prob, on which DeepSeek-V2's implementations disagree")
    return _latent(config, _experts(config, grouped=method != "greedy"))


def deepseek_v3(config: Config) -> ModelSpec:
    experts = _experts(config, grouped=True)
    return _latent(config, replace(experts, scoring="sigmoid", normalize=config.get("norm_topk_prob", True)))


def _experts(config: Config, grouped: bool) -> ExpertSpec:
    if config.get("moe_layer_freq", 1) != 1:
        raise UnsupportedModel("its moe_layer_freq is not 1")
    return ExpertSpec(
        count=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=frozenset(range(config["first_k_dense_replace"], config["num_hidden_layers"])),
        normalize=False,
        scale=config["routed_scaling_factor"],
        groups=config["n_group"] if grouped else 1,
        top_groups=config["topk_group"] if grouped else 1,
        shared_width=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
    )


def _latent(config: Config, experts: ExpertSpec) -> ModelSpec:
    spec = llama(config)
    if spec.qkv_bias:
        raise UnsupportedModel("its latent attention has biases (attention_bias)")
    latent = LatentSpec(
        query_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        plain_dim=config["qk_nope_head_dim"],
        rope_dim=config["qk_rope_head_dim"],
        value_dim=config["v_head_dim"],
        interleaved=config.get("rope_interleave", True),
    )
    head_dim = latent.plain_dim + latent.rope_dim
    gain = yarn_gain(spec.rope.get("factor", 1), spec.rope.get("mscale_all_dim", 0))
    scale = head_dim**-0.5 * gain**2
    return replace(spec, kv_heads=1, head_dim=head_dim, attention_scale=scale, latent=latent, experts=experts)

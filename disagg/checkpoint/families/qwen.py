"""Qwen2 adds biases to Q, K and V; Qwen3 normalizes Q and K instead. Each has a mixture-of-experts form."""

from dataclasses import replace

from disagg.checkpoint.families.llama import llama
from disagg.checkpoint.spec import Config, ExpertSpec, ModelSpec

DEFAULTS = {"use_sliding_window": False}


def qwen2(config: Config) -> ModelSpec:
    return replace(llama(DEFAULTS | config), qkv_bias=config.get("qkv_bias", True), output_bias=False)


def qwen3(config: Config) -> ModelSpec:
    return replace(llama(DEFAULTS | {"head_dim": 128} | config), qk_norm=True)


def qwen2_moe(config: Config) -> ModelSpec:
    shared = config["shared_expert_intermediate_size"]
    experts = replace(_experts(config), shared_width=shared, shared_name="shared_expert", shared_gate=True)
    return replace(qwen2(config), experts=experts)


def qwen3_moe(config: Config) -> ModelSpec:
    return replace(llama(DEFAULTS | config), qk_norm=True, experts=_experts(config))


def _experts(config: Config) -> ExpertSpec:
    step = config.get("decoder_sparse_step", 1)
    sparse = frozenset(range(step - 1, config["num_hidden_layers"], step))
    return ExpertSpec(
        count=config.get("num_local_experts") or config["num_experts"],
        top_k=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=sparse.difference(config.get("mlp_only_layers") or ()),
        normalize=config.get("norm_topk_prob", False),
    )

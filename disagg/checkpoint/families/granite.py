"""Granite MoE: Mixtral with four constant multipliers, and its experts stored stacked."""

from dataclasses import replace

from disagg.checkpoint.families.llama import llama
from disagg.checkpoint.families.mixtral import experts_everywhere
from disagg.checkpoint.spec import Config, ModelSpec


def granite_moe(config: Config) -> ModelSpec:
    return replace(
        llama(config),
        attention_scale=config.get("attention_multiplier", 1.0),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
        experts=replace(experts_everywhere(config), router_name="router.layer", stacked=True),
    )

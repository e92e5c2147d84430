"""Mixtral: Llama with a mixture of experts in every layer."""

from dataclasses import replace

from disagg.checkpoint.families.llama import llama
from disagg.checkpoint.spec import Config, ExpertSpec, ModelSpec


def mixtral(config: Config) -> ModelSpec:
    return replace(llama(config, theta=1e6, eps=1e-5), experts=experts_everywhere(config))


def experts_everywhere(config: Config) -> ExpertSpec:
    return ExpertSpec(
        count=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
        block_name="block_sparse_moe",
        projection_names=("w1", "w3", "w2"),
    )

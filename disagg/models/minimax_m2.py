"""MiniMax-M2: Mixtral with sigmoid routing, partly rotated heads, and queries and keys normalized across heads."""

from dataclasses import replace
from typing import ClassVar

from disagg.layers.attention import Attention, ProjectionNormAttention
from disagg.layers.context import BuildContext
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, UnsupportedModel
from disagg.models.mixtral import MixtralConfig


class MiniMaxM2Config(MixtralConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"rope_theta": 5e6, "head_dim": 128}
    FIXED: ClassVar[ConfigJson] = {
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "use_qk_norm": True,
        "use_routing_bias": True,
    }
    has_partial_rope = True
    has_windows = False

    def __init__(self, config: ConfigJson) -> None:
        if config.get("rotary_dim"):
            config = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]} | config
        super().__init__(config)
        if set(config.get("attn_type_list") or ()) - {1}:
            raise UnsupportedModel("some of its layers have lightning attention (attn_type_list)")
        self.moe = replace(self.moe, scoring="sigmoid")

    def build_attention(
        self, context: BuildContext, layer_name: str, index: int, rope: RotaryEmbedding | None
    ) -> Attention:
        return ProjectionNormAttention(context, f"{layer_name}.self_attn", self.attention, rope, self.norm_eps)

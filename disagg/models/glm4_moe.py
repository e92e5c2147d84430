"""GLM-4.5 to 4.7: Llama's block, with half of each head rotated, and DeepSeek-V3's experts.

GLM-4.7-Flash has DeepSeek-V3's latent attention too.
"""

from dataclasses import replace
from typing import ClassVar

from disagg.layers.context import BuildContext
from disagg.layers.feed_forward import FeedForward
from disagg.models.base import ConfigJson
from disagg.models.deepseek import DeepseekFeedForward, DeepseekV3Config
from disagg.models.llama import LlamaConfig


class Glm4MoeConfig(LlamaConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
    has_partial_rope = True

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        qk_norm_eps = self.norm_eps if config.get("use_qk_norm") else None
        self.attention = replace(self.attention, output_bias=False, qk_norm_eps=qk_norm_eps)
        self.feed_forward = DeepseekFeedForward.parse(config, "sigmoid")
        self.num_experts = self.feed_forward.moe.num_experts

    def build_mlp(self, context: BuildContext, layer_name: str, index: int) -> FeedForward:
        return self.feed_forward.build(context, f"{layer_name}.mlp", index)


class Glm4vMoeConfig(Glm4MoeConfig):
    """The language model of GLM-4.5V and 4.6V, which never normalizes queries and keys."""

    DEFAULTS: ClassVar[ConfigJson] = Glm4MoeConfig.DEFAULTS | {"attention_bias": True}
    FIXED: ClassVar[ConfigJson] = {"use_qk_norm": False}


class Glm4MoeLiteConfig(DeepseekV3Config):
    DEFAULTS: ClassVar[ConfigJson] = {"first_k_dense_replace": 1, "n_group": 1, "rms_norm_eps": 1e-5, "topk_group": 1}

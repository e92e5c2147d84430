"""OLMo 2: the norms come after attention and the MLP, and queries and keys are normalized across their heads.

OLMo 3 gives most layers a window.
"""

from dataclasses import replace
from typing import ClassVar

from disagg.layers.attention import ProjectionNormAttention
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.feed_forward import MLP
from disagg.layers.module import Tensor
from disagg.layers.rope import RopeConfig, RotaryEmbedding
from disagg.models.base import ConfigJson, DecoderLayer, ModelConfig, parse_rope, repeating_layer_types


class Olmo2Config(ModelConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"rms_norm_eps": 1e-5}

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.attention = self.grouped_query_config(config)

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        return Olmo2Layer(context, self, index, rope)


class Olmo3Config(Olmo2Config):
    """OLMo 3, whose RoPE scaling applies only to the full-attention layers."""

    DEFAULTS: ClassVar[ConfigJson] = Olmo2Config.DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}
    has_windows = True

    def __init__(self, config: ConfigJson) -> None:
        given = config.get("rope_parameters") or {}
        unscaled = {"rope_theta": given.get("rope_theta")}
        super().__init__(config | {"rope_parameters": given.get("full_attention", given)})
        window_rope = {"rope_parameters": given.get("sliding_attention", unscaled), "rope_scaling": None}
        self.window_rope = parse_rope(config | window_rope, self.head_dim)

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return repeating_layer_types(self.num_layers, "sliding_attention", period=4)

    def layer_rope(self, index: int) -> RopeConfig:
        return self.window_rope if self.layer_types[index] == "sliding_attention" else self.rope


class Olmo2Layer(DecoderLayer):
    def __init__(self, context: BuildContext, config: Olmo2Config, index: int, rope: RotaryEmbedding | None) -> None:
        name = f"model.layers.{index}"
        attention = replace(config.attention, window=config.layer_window(index))
        self.attention = ProjectionNormAttention(context, f"{name}.self_attn", attention, rope, config.norm_eps)
        self.attention_norm = config.build_norm(context, f"{name}.post_attention_layernorm")
        self.mlp = MLP(context, f"{name}.mlp", config.hidden_size, config.intermediate_size)
        self.mlp_norm = config.build_norm(context, f"{name}.post_feedforward_layernorm")

    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        hidden = batch.outputs_of(hidden) + self.attention_norm(self.attention(hidden, batch))
        return hidden + self.mlp_norm(self.mlp(hidden, batch))

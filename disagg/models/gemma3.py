"""Gemma 3: most layers have a window and a RoPE of their own, and norms come both before and after each block."""

from dataclasses import replace
from typing import ClassVar

from disagg.kernels.specs import GELU
from disagg.layers.attention import GroupedQueryAttention
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.feed_forward import MLP
from disagg.layers.module import Tensor
from disagg.layers.rope import RopeConfig, RotaryEmbedding
from disagg.models.base import (
    ConfigJson,
    Decoder,
    DecoderLayer,
    ModelConfig,
    UnsupportedModel,
    parse_rope,
    repeating_layer_types,
)


class GemmaDecoder(Decoder):
    config: "GemmaConfig"

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embedding.embed_scaled(token_ids)

    def local_logits(self, hidden: Tensor) -> Tensor:
        logits = super().local_logits(hidden)
        cap = self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class GemmaConfig(ModelConfig):
    """The base of Gemma 3 and 4. Their multimodal checkpoints omit all default values, so DEFAULTS includes sizes."""

    DEFAULTS: ClassVar[ConfigJson] = {
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }
    decoder_class = GemmaDecoder
    has_windows = True
    window_rope: RopeConfig

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        if config.get("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise UnsupportedModel(f"its activation is {config['hidden_activation']!r}, not gelu_pytorch_tanh")
        if config.get("use_bidirectional_attention") in (True, "all"):
            raise UnsupportedModel("its attention is bidirectional (use_bidirectional_attention)")
        if config.get("attn_logit_softcapping"):
            raise UnsupportedModel("it caps its attention scores (attn_logit_softcapping)")
        self.logit_cap = float(config.get("final_logit_softcapping") or 0)

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return repeating_layer_types(self.num_layers, "sliding_attention", int(config.get("sliding_window_pattern", 6)))

    @property
    def bidirectional_tokens(self) -> int:
        """The tokens of the largest image, if they attend to each other both ways. Otherwise 0."""
        return self.vision.shape.max_tokens if self.vision and self.vision.shape.is_bidirectional else 0

    def layer_rope(self, index: int) -> RopeConfig | None:
        return self.window_rope if self.layer_types[index] == "sliding_attention" else self.rope


class Gemma3Config(GemmaConfig):
    DEFAULTS: ClassVar[ConfigJson] = GemmaConfig.DEFAULTS | {
        "num_hidden_layers": 26,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "vocab_size": 262208,
    }
    zero_centered_norms = True
    overflows_float16 = True

    def __init__(self, config: ConfigJson) -> None:
        by_type = config.get("rope_parameters") or {}
        super().__init__(config | {"rope_parameters": by_type.get("full_attention")})
        window_rope = {
            "rope_parameters": by_type.get("sliding_attention"),
            "rope_scaling": None,
            "rope_theta": config.get("rope_local_base_freq", 1e4),
        }
        self.window_rope = parse_rope(config | window_rope, self.head_dim)
        self.attention = replace(
            self.grouped_query_config(config),
            softmax_scale=float(config["query_pre_attn_scalar"]) ** -0.5,
            qk_norm_eps=self.norm_eps,
            zero_centered_norms=True,
        )

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        return Gemma3Layer(context, self, index, rope)


class Gemma3Layer(DecoderLayer):
    def __init__(self, context: BuildContext, config: Gemma3Config, index: int, rope: RotaryEmbedding | None) -> None:
        name = f"model.layers.{index}"
        attention = replace(
            config.attention, window=config.layer_window(index), image_tokens=config.bidirectional_tokens
        )
        self.attention = GroupedQueryAttention(context, f"{name}.self_attn", attention, rope)
        self.mlp = MLP(context, f"{name}.mlp", config.hidden_size, config.intermediate_size, GELU)
        self.before_attention = config.build_norm(context, f"{name}.input_layernorm")
        self.after_attention = config.build_norm(context, f"{name}.post_attention_layernorm")
        self.before_mlp = config.build_norm(context, f"{name}.pre_feedforward_layernorm")
        self.after_mlp = config.build_norm(context, f"{name}.post_feedforward_layernorm")

    def forward(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        hidden = batch.outputs_of(hidden) + self.after_attention(self.attention(self.before_attention(hidden), batch))
        return hidden + self.after_mlp(self.mlp(self.before_mlp(hidden), batch))

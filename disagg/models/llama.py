"""Llama, whose block most other families use."""

from dataclasses import replace

from disagg.layers.attention import Attention, GroupedQueryAttention
from disagg.layers.context import BuildContext, LayerBatch, Pausing
from disagg.layers.feed_forward import MLP, FeedForward
from disagg.layers.module import Tensor
from disagg.layers.norm import RMSNorm
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, DecoderLayer, ModelConfig, PausingLayer


class LlamaConfig(ModelConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.attention = self.grouped_query_config(config)

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        name = f"model.layers.{index}"
        attention = self.build_attention(context, name, index, rope)
        return LlamaLayer(context, name, self, attention, self.build_mlp(context, name, index))

    def build_attention(
        self, context: BuildContext, layer_name: str, index: int, rope: RotaryEmbedding | None
    ) -> Attention:
        config = replace(self.attention, window=self.layer_window(index))
        return GroupedQueryAttention(context, f"{layer_name}.self_attn", config, rope)

    def build_mlp(self, context: BuildContext, layer_name: str, index: int) -> FeedForward:
        return MLP(context, f"{layer_name}.mlp", self.hidden_size, self.intermediate_size)


class LlamaLayer(PausingLayer):
    """The pre-norm block. Families with the same equations use it, with their own attention and MLP."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        config: ModelConfig,
        attention: Attention,
        mlp: FeedForward,
        scale: float = 1.0,
    ) -> None:
        """`scale` multiplies the outputs of the attention and the MLP."""
        self.attention_norm = config.build_norm(context, f"{name}.input_layernorm")
        self.attention = attention
        self.mlp_norm = config.build_norm(context, f"{name}.post_attention_layernorm")
        self.mlp = mlp
        self._scale = scale
        self.attention_norm.next_weight = attention.input_weight
        self.mlp_norm.next_weight = mlp.input_weight

    @property
    def input_norm(self) -> RMSNorm:
        return self.attention_norm

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        x = self.attention_norm(hidden) if batch.normed is None else batch.normed
        batch.normed = None
        hidden, x = self.attention.add_and_norm(x, batch, hidden, self._scale, self.mlp_norm)
        if not batch.next_norm:
            return (yield from self.mlp.pausing(x, batch, hidden, self._scale))
        hidden, batch.normed = yield from self.mlp.add_and_norm(x, batch, hidden, self._scale, batch.next_norm)
        return hidden

"""Granite MoE: like Mixtral, with constant multipliers on the embedding, attention, the residuals and the logits."""

from dataclasses import replace
from functools import partial

from disagg.layers.attention import GroupedQueryAttention
from disagg.layers.context import BuildContext, LayerBatch, Pausing
from disagg.layers.feed_forward import Experts, MoE, MoEConfig, TopKRouter
from disagg.layers.linear import ALL
from disagg.layers.module import Tensor, as_slice
from disagg.layers.quant.interface import ExpertMatrices, Matrix
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, Decoder, DecoderLayer, ModelConfig, PausingLayer


class GraniteDecoder(Decoder):
    config: "GraniteMoeConfig"

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(token_ids) * self.config.embedding_multiplier

    def local_logits(self, hidden: Tensor) -> Tensor:
        return super().local_logits(hidden) * self.config.logits_multiplier


class GraniteMoeConfig(ModelConfig):
    decoder_class = GraniteDecoder

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        softmax_scale = float(config.get("attention_multiplier", 1))
        self.attention = replace(self.grouped_query_config(config), softmax_scale=softmax_scale)
        self.num_experts = int(config["num_local_experts"])
        self.moe = MoEConfig(
            self.hidden_size, self.intermediate_size, self.num_experts, int(config["num_experts_per_tok"])
        )
        self.embedding_multiplier = float(config.get("embedding_multiplier", 1))
        self.residual_multiplier = float(config.get("residual_multiplier", 1))
        self.logits_multiplier = 1 / float(config.get("logits_scaling", 1))

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        return GraniteMoeLayer(context, f"model.layers.{index}", self, rope)


class GraniteMoeLayer(PausingLayer):
    def __init__(
        self, context: BuildContext, name: str, config: GraniteMoeConfig, rope: RotaryEmbedding | None
    ) -> None:
        router = TopKRouter(f"{name}.block_sparse_moe.router.layer", config.moe)
        experts = Experts(context, config.moe, partial(_stacked_expert, f"{name}.block_sparse_moe", config.moe))
        self.attention_norm = config.build_norm(context, f"{name}.input_layernorm")
        self.attention = GroupedQueryAttention(context, f"{name}.self_attn", config.attention, rope)
        self.mlp_norm = config.build_norm(context, f"{name}.post_attention_layernorm")
        self.mlp = MoE(context, router, experts)
        self._multiplier = config.residual_multiplier

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        hidden = self.attention(self.attention_norm(hidden), batch, residual=hidden, scale=self._multiplier)
        return (yield from self.mlp.pausing(self.mlp_norm(hidden), batch, residual=hidden, scale=self._multiplier))


def _stacked_expert(name: str, moe: MoEConfig, expert: int, local: range) -> ExpertMatrices:
    """The checkpoint keeps all experts in two tensors. The first has each expert's gate rows, then its up rows."""
    gate_up_shape = (moe.num_experts, 2 * moe.width, moe.hidden_size)
    down_shape = (moe.num_experts, moe.hidden_size, moe.width)
    return ExpertMatrices(
        gate=Matrix(f"{name}.input_linear", gate_up_shape, (expert, as_slice(local))),
        up=Matrix(f"{name}.input_linear", gate_up_shape, (expert, as_slice(local, offset=moe.width))),
        down=Matrix(f"{name}.output_linear", down_shape, (expert, ALL, as_slice(local))),
    )

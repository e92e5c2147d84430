"""Granite: Llama or Mixtral, with constant multipliers on the embedding, attention, the residuals and the logits."""

from dataclasses import replace
from functools import partial

from disagg.layers.attention import GroupedQueryAttention
from disagg.layers.context import BuildContext
from disagg.layers.feed_forward import MLP, Experts, FeedForward, MoE, MoEConfig, TopKRouter
from disagg.layers.linear import ALL
from disagg.layers.module import Tensor, as_slice
from disagg.layers.quant.interface import ExpertMatrices, Matrix
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, Decoder, DecoderLayer, ModelConfig
from disagg.models.llama import LlamaLayer


class GraniteDecoder(Decoder):
    config: "GraniteConfig"

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(token_ids) * self.config.embedding_multiplier

    def local_logits(self, hidden: Tensor) -> Tensor:
        return super().local_logits(hidden) * self.config.logits_multiplier


class GraniteConfig(ModelConfig):
    decoder_class = GraniteDecoder

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        softmax_scale = float(config.get("attention_multiplier", 1))
        self.attention = replace(self.grouped_query_config(config), softmax_scale=softmax_scale)
        self.embedding_multiplier = float(config.get("embedding_multiplier", 1))
        self.residual_multiplier = float(config.get("residual_multiplier", 1))
        self.logits_multiplier = 1 / float(config.get("logits_scaling", 1))

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        name = f"model.layers.{index}"
        attention = GroupedQueryAttention(context, f"{name}.self_attn", self.attention, rope)
        return LlamaLayer(context, name, self, attention, self.build_mlp(context, name), self.residual_multiplier)

    def build_mlp(self, context: BuildContext, layer_name: str) -> FeedForward:
        return MLP(context, f"{layer_name}.mlp", self.hidden_size, self.intermediate_size)


class GraniteMoeConfig(GraniteConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.num_experts = int(config["num_local_experts"])
        self.moe = MoEConfig(
            self.hidden_size, self.intermediate_size, self.num_experts, int(config["num_experts_per_tok"])
        )

    def build_mlp(self, context: BuildContext, layer_name: str) -> FeedForward:
        name = f"{layer_name}.block_sparse_moe"
        experts = Experts(context, self.moe, partial(_stacked_expert, name, self.moe))
        return MoE(context, TopKRouter(f"{name}.router.layer", self.moe), experts)


def _stacked_expert(name: str, moe: MoEConfig, expert: int, local: range) -> ExpertMatrices:
    """The checkpoint keeps all experts in two tensors. The first has each expert's gate rows, then its up rows."""
    gate_up_shape = (moe.num_experts, 2 * moe.width, moe.hidden_size)
    down_shape = (moe.num_experts, moe.hidden_size, moe.width)
    return ExpertMatrices(
        gate=Matrix(f"{name}.input_linear", gate_up_shape, (expert, as_slice(local))),
        up=Matrix(f"{name}.input_linear", gate_up_shape, (expert, as_slice(local, offset=moe.width))),
        down=Matrix(f"{name}.output_linear", down_shape, (expert, ALL, as_slice(local))),
    )

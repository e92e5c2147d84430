"""DeepSeek-V2 and V3: Llama's block, with latent attention, and grouped experts beside shared ones."""

from dataclasses import dataclass, replace
from typing import ClassVar

from disagg.kernels.specs import Scoring
from disagg.layers.context import BuildContext
from disagg.layers.feed_forward import (
    MLP,
    Experts,
    FeedForward,
    MoE,
    MoEConfig,
    SharedExperts,
    TopKRouter,
    separate_experts,
)
from disagg.layers.latent_attention import LatentAttention, LatentAttentionConfig
from disagg.layers.rope import RotaryEmbedding, yarn_mscale
from disagg.models.base import ConfigJson, DecoderLayer, ModelConfig, UnsupportedModel
from disagg.models.llama import LlamaLayer


@dataclass(frozen=True)
class DeepseekFeedForward:
    """An MLP in the first layers, and experts in the rest."""

    moe: MoEConfig
    shared_width: int
    dense_width: int
    num_dense_layers: int

    @staticmethod
    def parse(config: ConfigJson, scoring: Scoring) -> "DeepseekFeedForward":
        """DeepSeek-V2 scores its experts by softmax, and V3 by sigmoid."""
        if config.get("scoring_func", scoring) != scoring:
            raise UnsupportedModel(f"its scoring_func is {config['scoring_func']!r}, not {scoring}")
        if scoring == "sigmoid" and config.get("topk_method", "noaux_tc") != "noaux_tc":
            raise UnsupportedModel(f"its topk_method is {config['topk_method']!r}, not noaux_tc")
        moe = MoEConfig(
            hidden_size=int(config["hidden_size"]),
            width=int(config["moe_intermediate_size"]),
            num_experts=int(config["n_routed_experts"]),
            top_k=int(config["num_experts_per_tok"]),
            scoring=scoring,
            normalize=bool(config.get("norm_topk_prob", scoring == "sigmoid")),
            routed_scale=float(config["routed_scaling_factor"]),
            num_groups=int(config["n_group"]),
            top_groups=int(config["topk_group"]),
        )
        shared_width = moe.width * int(config["n_shared_experts"] or 0)
        return DeepseekFeedForward(moe, shared_width, int(config["intermediate_size"]), _num_dense_layers(config))

    def build(self, context: BuildContext, name: str, index: int) -> FeedForward:
        hidden_size = self.moe.hidden_size
        if index < self.num_dense_layers:
            return MLP(context, name, hidden_size, self.dense_width)
        experts = Experts(context, self.moe, separate_experts(f"{name}.experts", self.moe))
        shared = None
        if self.shared_width:
            shared = SharedExperts(context, f"{name}.shared_experts", hidden_size, self.shared_width)
        return MoE(context, TopKRouter(f"{name}.gate", self.moe), experts, shared)


def _num_dense_layers(config: ConfigJson) -> int:
    mlp_types: list[str] | None = config.get("mlp_layer_types")
    if not mlp_types:
        return int(config["first_k_dense_replace"])
    num_dense = mlp_types.count("dense")
    if set(mlp_types[num_dense:]) - {"sparse"}:
        raise UnsupportedModel("its mlp_layer_types are not some dense layers followed by sparse ones")
    return num_dense


class DeepseekConfig(ModelConfig):
    FIXED: ClassVar[ConfigJson] = {"attention_bias": False, "llama_4_scaling": None, "moe_layer_freq": 1}

    def __init__(self, config: ConfigJson, feed_forward: DeepseekFeedForward) -> None:
        super().__init__(config)
        self.num_kv_heads = 1  # MLA caches a single latent for all heads
        self.rope = replace(self.rope, dim=int(config["qk_rope_head_dim"]))
        self.head_dim = int(config["qk_nope_head_dim"]) + self.rope.dim
        self.attention = LatentAttentionConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            q_lora_rank=int(config["q_lora_rank"] or 0),
            kv_lora_rank=int(config["kv_lora_rank"]),
            qk_nope_head_dim=int(config["qk_nope_head_dim"]),
            qk_rope_head_dim=self.rope.dim,
            v_head_dim=int(config["v_head_dim"]),
            softmax_scale=self.head_dim**-0.5 * yarn_mscale(self.rope.factor, self.rope.mscale_all_dim) ** 2,
            rope_interleave=bool(config.get("rope_interleave", True)),
            norm_eps=self.norm_eps,  # as in vLLM; transformers takes 1e-6, which is wrong for GLM
        )
        self.feed_forward = feed_forward
        self.num_experts = feed_forward.moe.num_experts

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        name = f"model.layers.{index}"
        attention = LatentAttention(context, f"{name}.self_attn", self.attention, rope)
        return LlamaLayer(context, name, self, attention, self.feed_forward.build(context, f"{name}.mlp", index))


class DeepseekV2Config(DeepseekConfig):
    def __init__(self, config: ConfigJson) -> None:
        method = config.get("topk_method", "greedy")
        if method not in ("greedy", "group_limited_greedy"):
            raise UnsupportedModel(f"it chooses experts by {method!r}")
        if config.get("norm_topk_prob"):
            raise UnsupportedModel("it sets norm_topk_prob, on which DeepSeek-V2's implementations disagree")
        ungrouped = {"n_group": 1, "topk_group": 1} if method == "greedy" else {}
        super().__init__(config, DeepseekFeedForward.parse(config | ungrouped, "softmax"))


class DeepseekV3Config(DeepseekConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config, DeepseekFeedForward.parse(config, "sigmoid"))

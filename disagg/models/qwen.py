"""Qwen2 and Qwen3: dense, with experts, and as the language models of Qwen-VL. All use Llama's block.

Qwen2 adds biases to Q, K and V. Qwen3 normalizes each head of Q and K instead.
"""

from dataclasses import replace
from typing import ClassVar

from disagg.layers.context import BuildContext
from disagg.layers.feed_forward import Experts, FeedForward, MoE, MoEConfig, SharedExperts, TopKRouter, separate_experts
from disagg.models.base import ConfigJson
from disagg.models.llama import LlamaConfig


class QwenConfig(LlamaConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"use_sliding_window": False, "sliding_window": 4096}


class Qwen2Config(QwenConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.attention = replace(self.attention, qkv_bias=bool(config.get("qkv_bias", True)), output_bias=False)


class Qwen3Config(QwenConfig):
    DEFAULTS: ClassVar[ConfigJson] = QwenConfig.DEFAULTS | {"head_dim": 128}
    FIXED: ClassVar[ConfigJson] = {"use_qk_norm": True, "qkv_bias": False}

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.attention = replace(self.attention, qk_norm_eps=self.norm_eps)


class Qwen2VLConfig(Qwen2Config):
    DEFAULTS: ClassVar[ConfigJson] = Qwen2Config.DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}


class Qwen3VLConfig(Qwen3Config):
    DEFAULTS: ClassVar[ConfigJson] = Qwen3Config.DEFAULTS | {"rope_theta": 5e5}


class QwenMoeConfig(QwenConfig):
    shared_width = 0

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.num_experts = int(config.get("num_local_experts") or config["num_experts"])
        self.moe = MoEConfig(
            hidden_size=self.hidden_size,
            width=int(config["moe_intermediate_size"]),
            num_experts=self.num_experts,
            top_k=int(config["num_experts_per_tok"]),
            normalize=bool(config.get("norm_topk_prob")),
        )
        step = int(config.get("decoder_sparse_step", 1))
        dense_layers = config.get("mlp_only_layers") or ()
        self.moe_layers = [index for index in range(step - 1, self.num_layers, step) if index not in dense_layers]

    def build_mlp(self, context: BuildContext, layer_name: str, index: int) -> FeedForward:
        if index not in self.moe_layers:
            return super().build_mlp(context, layer_name, index)
        name = f"{layer_name}.mlp"
        experts = Experts(context, self.moe, separate_experts(f"{name}.experts", self.moe))
        shared = None
        if self.shared_width:
            shared_name = f"{name}.shared_expert"
            shared = SharedExperts(context, shared_name, self.hidden_size, self.shared_width, f"{shared_name}_gate")
        return MoE(context, TopKRouter(f"{name}.gate", self.moe), experts, shared)


class Qwen2MoeConfig(Qwen2Config, QwenMoeConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.shared_width = int(config["shared_expert_intermediate_size"])


class Qwen3MoeConfig(Qwen3Config, QwenMoeConfig):
    DEFAULTS: ClassVar[ConfigJson] = QwenConfig.DEFAULTS  # unlike the dense model, it has no default head_dim
    FIXED: ClassVar[ConfigJson] = Qwen3Config.FIXED | {"shared_expert_intermediate_size": 0}

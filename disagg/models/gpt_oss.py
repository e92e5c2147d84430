"""gpt-oss: Llama's block, with attention sinks, a window on every other layer, and experts that have biases."""

from dataclasses import replace
from typing import ClassVar

from disagg.kernels.specs import SWIGLU_OAI_ALPHA, Activation
from disagg.layers.context import BuildContext
from disagg.layers.feed_forward import Experts, FeedForward, MoE, MoEConfig, TopKRouter
from disagg.layers.linear import ALL
from disagg.layers.module import Tensor, TensorSlice, Weight, WeightLoader, as_slice
from disagg.layers.quant.interface import ExpertMatrices, Matrix
from disagg.models.base import ConfigJson, UnsupportedModel, repeating_layer_types
from disagg.models.llama import LlamaConfig

DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(LlamaConfig):
    DEFAULTS: ClassVar[ConfigJson] = {
        "attention_bias": True,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "sliding_window": 128,
    }
    has_windows = True

    def __init__(self, config: ConfigJson) -> None:
        has_rope = config.get("rope_parameters") or config.get("rope_scaling")
        super().__init__(config if has_rope else config | {"rope_parameters": DEFAULT_ROPE})
        if config.get("swiglu_alpha", SWIGLU_OAI_ALPHA) != SWIGLU_OAI_ALPHA:
            raise UnsupportedModel(f"its swiglu_alpha is not {SWIGLU_OAI_ALPHA}")
        self.attention = replace(self.attention, sinks=True)
        self.num_experts = int(config["num_local_experts"])
        self.moe = MoEConfig(
            hidden_size=self.hidden_size,
            width=self.intermediate_size,
            num_experts=self.num_experts,
            top_k=int(config["num_experts_per_tok"]),
            activation=Activation("swiglu_oai", float(config.get("swiglu_limit", 7))),
        )

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return repeating_layer_types(self.num_layers, "sliding_attention", period=2)

    def build_mlp(self, context: BuildContext, layer_name: str, index: int) -> FeedForward:
        router = BiasedRouter(f"{layer_name}.mlp.router", self.moe)
        return MoE(context, router, BiasedExperts(context, f"{layer_name}.mlp.experts", self.moe))


class BiasedRouter(TopKRouter):
    def __init__(self, name: str, config: MoEConfig) -> None:
        super().__init__(name, config)
        self._logits_bias = Weight([TensorSlice(f"{name}.bias", (config.num_experts,))], "float32")

    def _logits(self, x: Tensor) -> Tensor:
        return self.kernels.float32_linear(x, self._weight.data, self._logits_bias.data)


class BiasedExperts(Experts):
    """The checkpoint stacks all experts in two transposed tensors. gate_up_proj interleaves gate and up."""

    def __init__(self, context: BuildContext, name: str, config: MoEConfig) -> None:
        gate_up_shape = (config.num_experts, 2 * config.width, config.hidden_size)
        down_shape = (config.num_experts, config.hidden_size, config.width)
        local = context.shard_width(config.width)
        gate, up = (slice(2 * local.start + first, 2 * local.stop, 2) for first in (0, 1))

        def locate(expert: int, local: range) -> ExpertMatrices:
            return ExpertMatrices(
                gate=Matrix(f"{name}.gate_up_proj", gate_up_shape, (expert, gate), transposed=True),
                up=Matrix(f"{name}.gate_up_proj", gate_up_shape, (expert, up), transposed=True),
                down=Matrix(f"{name}.down_proj", down_shape, (expert, ALL, as_slice(local)), transposed=True),
            )

        super().__init__(context, config, locate)
        experts = context.ep.shard(config.num_experts)
        gate_up_biases = [
            TensorSlice(f"{name}.gate_up_proj_bias", gate_up_shape[:2], (expert, rows))
            for expert in experts
            for rows in (gate, up)
        ]
        self._gate_up_bias = Weight(gate_up_biases, context.dtype)
        down_bias = TensorSlice(f"{name}.down_proj_bias", down_shape[:2], (as_slice(experts),))
        self._down_bias = Weight([down_bias], context.dtype)
        self._is_first_rank = context.tp.rank == 0

    def load_own_weights(self, loader: WeightLoader) -> None:
        down_bias = self._down_bias.data
        if not self._is_first_rank:
            down_bias.zero_()  # only TP rank 0 keeps the bias, so that the all-reduce adds it once
        self.biases = (self._gate_up_bias.data.view(len(down_bias), -1), down_bias)

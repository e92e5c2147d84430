"""Gemma 4: Gemma 3's block, with a larger head size in the full-attention layers.

Optional features vary by model size: experts in parallel with the MLP, per-layer embeddings, values computed from the
key projection (K = V), and final layers that reuse an earlier layer's KV cache.
"""

from dataclasses import replace
from typing import ClassVar

from disagg.cache.groups import SharedKVSpec
from disagg.kernels.specs import GELU, QKV
from disagg.layers.attention import GroupedQueryAttention, GroupedQueryConfig
from disagg.layers.context import BuildContext, LayerBatch, Pausing
from disagg.layers.feed_forward import MLP, Experts, MoE, MoEConfig, TopKRouter, separate_experts
from disagg.layers.linear import ColumnParallelLinear, Projection, VocabParallelEmbedding
from disagg.layers.module import Module, Tensor, TensorSlice, Weight, as_slice
from disagg.layers.norm import RMSNorm, UnscaledRMSNorm
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, DecoderLayer, PausingLayer, UnsupportedModel, parse_rope
from disagg.models.gemma3 import GemmaConfig

DEFAULT_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4Config(GemmaConfig):
    DEFAULTS: ClassVar[ConfigJson] = GemmaConfig.DEFAULTS | {
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
    }

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config | {"rope_parameters": None})
        self.layer_types[-1] = "full_attention"  # transformers forces this, whatever the config says
        self.keys_are_values = bool(config.get("attention_k_eq_v"))
        self.window_attention = replace(self.grouped_query_config(config), softmax_scale=1.0, qk_norm_eps=self.norm_eps)
        self.full_attention = self._parse_full_attention(config)
        by_type = config.get("rope_parameters") or DEFAULT_ROPE
        self.window_rope = parse_rope(config | {"rope_parameters": by_type["sliding_attention"]}, self.head_dim)
        self.rope = parse_rope(config | {"rope_parameters": by_type["full_attention"]}, self.full_attention.head_dim)

        self.num_caching_layers = self.num_layers - int(config.get("num_kv_shared_layers") or 0)
        if set(self.layer_types[: self.num_caching_layers]) != set(self.layer_types):
            raise UnsupportedModel("some of its layers share the KV of no earlier layer (num_kv_shared_layers)")
        self.sharing_doubles_mlp = bool(config.get("use_double_wide_mlp"))
        self.layer_embedding_size = int(config["hidden_size_per_layer_input"] or 0)
        if self.layer_embedding_size and config["vocab_size_per_layer_input"] != self.vocab_size:
            raise UnsupportedModel("its vocab_size_per_layer_input is not its vocab_size")
        self.moe = None
        if config.get("enable_moe_block"):
            self.num_experts = int(config["num_experts"])
            width = int(config.get("expert_intermediate_size") or config["moe_intermediate_size"])
            top_k = int(config["top_k_experts"])
            self.moe = MoEConfig(self.hidden_size, width, self.num_experts, top_k, activation=GELU)

    def _parse_full_attention(self, config: ConfigJson) -> GroupedQueryConfig:
        sizes = {"head_dim": config.get("global_head_dim", 512)}
        if self.keys_are_values and config.get("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config["num_global_key_value_heads"]
        if "per_layer_config" in config:  # transformers saves the same sizes in this form
            by_layer = {int(index): each for index, each in (config["per_layer_config"] or {}).items()}
            sizes = by_layer.get(self.num_layers - 1, {})
            if any(
                by_layer.get(i, {}) != (sizes if kind == "full_attention" else {})
                for i, kind in enumerate(self.layer_types)
            ):
                raise UnsupportedModel("its layers of one type differ (per_layer_config)")
        return replace(
            self.window_attention,
            head_dim=int(sizes.get("head_dim", self.head_dim)),
            num_kv_heads=int(sizes.get("num_key_value_heads", self.num_kv_heads)),
        )

    def can_start_stage(self, index: int) -> bool:
        return not self.layer_embedding_size and self.num_caching_layers == self.num_layers

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        return Gemma4Layer(context, self, index, rope)

    def build_attention(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> GroupedQueryAttention:
        name = f"model.layers.{index}.self_attn"
        kind = self.layer_types[index]
        is_full = kind == "full_attention"
        config = replace(self.full_attention if is_full else self.window_attention, window=self.layer_window(index))
        if not is_full:  # unlike Gemma 3's, its full attention is causal within an image too
            config = replace(config, image_tokens=self.bidirectional_tokens)
        if index < self.num_caching_layers:
            return Gemma4Attention(context, name, config, rope, keys_are_values=is_full and self.keys_are_values)
        source = max(layer for layer in range(self.num_caching_layers) if self.layer_types[layer] == kind)
        return SharedKVAttention(context, name, config, rope, source)


class Gemma4UnifiedConfig(Gemma4Config):
    """Gemma 4 12B, which has no vision or audio encoder. Its language model differs only in its defaults."""

    DEFAULTS: ClassVar[ConfigJson] = Gemma4Config.DEFAULTS | {
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    }


class Gemma4Layer(PausingLayer):
    def __init__(self, context: BuildContext, config: Gemma4Config, index: int, rope: RotaryEmbedding | None) -> None:
        name = f"model.layers.{index}"
        is_wide = config.sharing_doubles_mlp and index >= config.num_caching_layers
        self.attention = config.build_attention(context, index, rope)
        self.mlp = MLP(context, f"{name}.mlp", config.hidden_size, config.intermediate_size * (1 + is_wide), GELU)
        self.experts = ExpertsBesideMLP(context, name, config, config.moe) if config.moe else None
        self.layer_embedding = LayerEmbedding(context, config, index) if config.layer_embedding_size else None
        self.before_attention = config.build_norm(context, f"{name}.input_layernorm")
        self.after_attention = config.build_norm(context, f"{name}.post_attention_layernorm")
        self.before_mlp = config.build_norm(context, f"{name}.pre_feedforward_layernorm")
        self.after_mlp = config.build_norm(context, f"{name}.post_feedforward_layernorm")
        self.scale = Weight([TensorSlice(f"{name}.layer_scalar", (1,))], context.dtype)

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        hidden = batch.outputs_of(hidden) + self.after_attention(self.attention(self.before_attention(hidden), batch))
        update = self.mlp(self.before_mlp(hidden), batch)
        if self.experts:
            update = yield from self.experts(hidden, update, batch)
        hidden = hidden + self.after_mlp(update)
        if self.layer_embedding:
            hidden += self.layer_embedding(hidden, batch)
        return hidden.mul_(self.scale.data)


class Gemma4Attention(GroupedQueryAttention):
    """GQA that also applies RMSNorm to the values."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        config: GroupedQueryConfig,
        rope: RotaryEmbedding | None,
        keys_are_values: bool,
    ) -> None:
        self._keys_are_values = keys_are_values
        super().__init__(context, name, config, rope)
        self._v_norm = UnscaledRMSNorm(context, config.head_dim, config.qk_norm_eps or 0)

    def _projections(self, name: str) -> list[Projection]:
        q, k, v = super()._projections(name)
        return [q, k, k if self._keys_are_values else v]

    def _project(self, x: Tensor, batch: LayerBatch) -> QKV:
        q, k, v = super()._project(x, batch)
        assert v is not None
        return q, k, v.copy_(self._v_norm(v.flatten(0, 1).contiguous()).view_as(v))


class SharedKVAttention(GroupedQueryAttention):
    """Attention that computes only queries, and reads the KV cache of layer `source`."""

    def __init__(
        self, context: BuildContext, name: str, config: GroupedQueryConfig, rope: RotaryEmbedding | None, source: int
    ) -> None:
        super().__init__(context, name, config, rope)
        self.cache_spec = SharedKVSpec(source)
        self.can_be_dense = False
        self._k_norm = None

    def _projections(self, name: str) -> list[Projection]:
        return super()._projections(name)[:1]

    def _project(self, x: Tensor, batch: LayerBatch) -> QKV:
        return self._qkv_proj(x, batch.adapter_slots).view(len(x), -1, self.query_dim), None, None


class ExpertsBesideMLP(Module):
    def __init__(self, context: BuildContext, name: str, config: Gemma4Config, moe: MoEConfig) -> None:
        self._moe = Gemma4MoE(context, name, config, moe)
        self._after_mlp = config.build_norm(context, f"{name}.post_feedforward_layernorm_1")
        self._after_experts = config.build_norm(context, f"{name}.post_feedforward_layernorm_2")

    def __call__(self, hidden: Tensor, mlp_output: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        routed = yield from self._moe.pausing(hidden, batch)
        return self._after_mlp(mlp_output) + self._after_experts(routed)


class Gemma4MoE(MoE):
    """The router and the experts each normalize the input in their own way, and each expert has a learned scale."""

    def __init__(self, context: BuildContext, name: str, config: Gemma4Config, moe: MoEConfig) -> None:
        experts = Experts(context, moe, separate_experts(f"{name}.experts", moe))
        super().__init__(context, TopKRouter(f"{name}.router.proj", moe), experts)
        self._router_norm = UnscaledRMSNorm(context, config.hidden_size, config.norm_eps)
        self._router_scale = Weight([TensorSlice(f"{name}.router.scale", (config.hidden_size,))], context.dtype)
        self._expert_scales = Weight([TensorSlice(f"{name}.router.per_expert_scale", (moe.num_experts,))], "float32")
        self._experts_norm = config.build_norm(context, f"{name}.pre_feedforward_layernorm_2")

    def _route(self, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        expert_ids, weights = self._router(self._router_norm(x) * self._router_scale.data * x.shape[1] ** -0.5)
        return self._experts_norm(x), expert_ids, weights * self._expert_scales.data[expert_ids]


class LayerEmbedding(Module):
    """A per-layer embedding (PLE): a small token embedding for one layer, gated by the hidden state."""

    def __init__(self, context: BuildContext, config: Gemma4Config, index: int) -> None:
        name = f"model.layers.{index}"
        size = config.layer_embedding_size
        all_layers = config.num_layers * size
        own = as_slice(range(index, index + 1), size)
        self._table = VocabParallelEmbedding(
            context, "model.embed_tokens_per_layer", config.vocab_size, all_layers, own
        )
        projection = Projection("model.per_layer_model_projection", all_layers, own)
        self._from_embedding = ColumnParallelLinear(context, config.hidden_size, [projection])
        self._projection_norm = RMSNorm(context, "model.per_layer_projection_norm", size, config.norm_eps)
        self._gate = ColumnParallelLinear(
            context, config.hidden_size, [Projection(f"{name}.per_layer_input_gate", size)]
        )
        self._out = ColumnParallelLinear(
            context, size, [Projection(f"{name}.per_layer_projection", config.hidden_size)]
        )
        self._out_norm = config.build_norm(context, f"{name}.post_per_layer_input_norm")

    def __call__(self, hidden: Tensor, batch: LayerBatch) -> Tensor:
        projected = self._from_embedding(batch.outputs_of(batch.embeddings)) * hidden.shape[1] ** -0.5
        looked_up = self._table.embed_scaled(batch.outputs_of(batch.token_ids))
        gate_and_input = hidden.new_empty(len(hidden), 2, looked_up.shape[1])
        gate_and_input[:, 0] = self._gate(hidden)
        gate_and_input[:, 1] = (self._projection_norm(projected) + looked_up) * 2**-0.5
        return self._out_norm(self._out(self.kernels.activate(gate_and_input.flatten(1), GELU)))

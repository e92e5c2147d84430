"""Qwen3-Next and Qwen3.5: Llama's block, where three layers of four are Gated DeltaNet and the rest gated attention.

The two differ only in how their checkpoints store Gated DeltaNet's projections.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from disagg.kernels.specs import DeltaNetShape
from disagg.layers.attention import Attention, GatedAttention
from disagg.layers.context import BuildContext
from disagg.layers.delta_net import DeltaNetConfig, GatedDeltaNet, HeadProjections
from disagg.layers.linear import Projection
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, UnsupportedModel, repeating_layer_types
from disagg.models.qwen import QwenConfig, QwenMoeConfig


class Qwen35Config(QwenConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"head_dim": 256, "partial_rotary_factor": 0.25}
    FIXED: ClassVar[ConfigJson] = {"attn_output_gate": True, "layer_scale": False, "qkv_bias": False}
    LAYER_TYPES = ("full_attention", "linear_attention")
    has_partial_rope = True
    zero_centered_norms = True

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        if config.get("output_gate_type") not in (None, "silu", "swish"):
            raise UnsupportedModel(f"its output_gate_type is {config['output_gate_type']!r}, not silu")
        self.attention = replace(self.attention, qk_norm_eps=self.norm_eps, zero_centered_norms=True)
        rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
        time, height, width = map(int, rope.get("mrope_section") or (11, 11, 10))
        self.rope = replace(self.rope, mrope_section=(time, height, width))
        num_key_heads = int(config["linear_num_key_heads"])
        shape = DeltaNetShape(
            key_dim=int(config["linear_key_head_dim"]),
            value_dim=int(config["linear_value_head_dim"]),
            group_size=int(config["linear_num_value_heads"]) // num_key_heads,
            kernel_size=int(config["linear_conv_kernel_dim"]),
        )
        self.delta_net = DeltaNetConfig(self.hidden_size, num_key_heads, shape, self.norm_eps)

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return repeating_layer_types(self.num_layers, "linear_attention", int(config.get("full_attention_interval", 4)))

    def build_attention(
        self, context: BuildContext, layer_name: str, index: int, rope: RotaryEmbedding | None
    ) -> Attention:
        if self.layer_types[index] == "full_attention":
            return GatedAttention(context, f"{layer_name}.self_attn", self.attention, rope)
        name = f"{layer_name}.linear_attn"
        return GatedDeltaNet(context, name, self.delta_net, partial(self.locate_head, name))

    def locate_head(self, name: str, head: int) -> HeadProjections:
        """Qwen3.5's layout: one matrix for q, k and v, and separate ones for z, b and a."""
        config = self.delta_net

        def own_rows(part: str, rows: int) -> Projection:
            return Projection(
                f"{name}.in_proj_{part}", config.num_key_heads * rows, slice(head * rows, (head + 1) * rows)
            )

        group_size = config.shape.group_size
        return HeadProjections(
            qkv=[Projection(f"{name}.in_proj_qkv", config.num_channels, rows) for rows in config.channels_of(head)],
            output_gate=own_rows("z", group_size * config.shape.value_dim),
            beta=own_rows("b", group_size),
            step=own_rows("a", group_size),
        )


class Qwen35MoeConfig(Qwen35Config, QwenMoeConfig):
    def __init__(self, config: ConfigJson) -> None:
        super().__init__({"norm_topk_prob": True, "intermediate_size": 0} | config)
        self.shared_width = int(config["shared_expert_intermediate_size"])


class Qwen3NextConfig(Qwen35MoeConfig):
    def locate_head(self, name: str, head: int) -> HeadProjections:
        """Qwen3-Next's layout: two fused matrices, qkvz and ba, whose rows are grouped by key head."""
        num_heads, shape = self.delta_net.num_key_heads, self.delta_net.shape

        def own_rows(part: str, first_rows: int, last_rows: int) -> list[Projection]:
            rows = first_rows + last_rows
            middle = head * rows + first_rows
            both = (slice(head * rows, middle), slice(middle, middle + last_rows))
            return [Projection(f"{name}.in_proj_{part}", num_heads * rows, each) for each in both]

        qkv, output_gate = own_rows("qkvz", shape.channels, shape.group_size * shape.value_dim)
        return HeadProjections([qkv], output_gate, *own_rows("ba", shape.group_size, shape.group_size))

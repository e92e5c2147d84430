"""Mistral: Llama with an optional window. Ministral 3 also scales up the queries of far positions."""

from dataclasses import dataclass, replace
from typing import ClassVar

from disagg.kernels.specs import QKV
from disagg.layers.attention import Attention, GroupedQueryAttention, GroupedQueryConfig
from disagg.layers.context import BuildContext, LayerBatch
from disagg.layers.module import Tensor
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson
from disagg.models.llama import LlamaConfig


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * log(1 + position // trained_length)."""

    beta: float
    trained_length: int

    @staticmethod
    def parse(config: ConfigJson) -> "QueryScaling | None":
        """transformers stores these settings among the RoPE parameters; Mistral and vLLM use `llama_4_scaling`."""
        rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
        given = config.get("llama_4_scaling") or rope | {"beta": rope.get("llama_4_scaling_beta")}
        if not given["beta"]:
            return None
        scaling = QueryScaling(float(given["beta"]), int(given["original_max_position_embeddings"]))
        if scaling.trained_length < 1:
            raise ValueError("original_max_position_embeddings must be positive")
        return scaling


class MistralConfig(LlamaConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"sliding_window": 4096}
    has_windows = True

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.query_scaling = QueryScaling.parse(config)

    def build_attention(
        self, context: BuildContext, layer_name: str, index: int, rope: RotaryEmbedding | None
    ) -> Attention:
        if not self.query_scaling:
            return super().build_attention(context, layer_name, index, rope)
        config = replace(self.attention, window=self.layer_window(index))
        return QueryScaledAttention(context, f"{layer_name}.self_attn", config, rope, self.query_scaling)


class Ministral3Config(MistralConfig):
    DEFAULTS: ClassVar[ConfigJson] = {"head_dim": 128, "rms_norm_eps": 1e-5}

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            raise KeyError("rope_parameters")  # transformers' default fits only one model, so do not guess


class QueryScaledAttention(GroupedQueryAttention):
    def __init__(
        self,
        context: BuildContext,
        name: str,
        config: GroupedQueryConfig,
        rope: RotaryEmbedding | None,
        scaling: QueryScaling,
    ) -> None:
        super().__init__(context, name, config, rope)
        self._scaling = scaling

    def _project(self, x: Tensor, batch: LayerBatch) -> QKV:
        """The scale commutes with RoPE, so it is applied first."""
        q, k, v = super()._project(x, batch)
        logs = (batch.positions // self._scaling.trained_length).log1p()  # float32 [tokens]
        return q.addcmul_(q, logs[:, None, None], value=self._scaling.beta), k, v

"""A model's architecture as plain data: all that the engine needs to build it and the planner to size it."""

from dataclasses import dataclass
from typing import Any, Literal

from topology.errors import Refused

Config = dict[str, Any]  # a parsed config.json


class UnsupportedModel(Refused):
    """The built-in engine cannot run this checkpoint exactly."""


@dataclass(frozen=True)
class LatentSpec:
    """DeepSeek's multi-head latent attention."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int  # the part of a query or key head that is not rotated
    rope_dim: int
    value_dim: int
    interleaved: bool = True


@dataclass(frozen=True)
class ExpertSpec:
    """A mixture of experts, and the names of its weights."""

    count: int
    top_k: int
    width: int
    layers: frozenset[int]
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid comes with a bias for choosing
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    shared_width: int = 0
    shared_name: str = "shared_experts"
    shared_gate: bool = False
    block_name: str = "mlp"
    router_name: str = "gate"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: bool = False  # all experts in two tensors, input_linear and output_linear


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    vocab: int
    max_positions: int
    norm_eps: float
    rope: Config  # rope_type, rope_theta and the scaling's own parameters
    attention_scale: float
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    latent: LatentSpec | None = None
    experts: ExpertSpec | None = None

    @property
    def rope_dim(self) -> int:
        return self.latent.rope_dim if self.latent else self.head_dim

    @property
    def kv_row(self) -> tuple[int, int]:
        """What one token caches for one KV head of one layer: (vectors, numbers in each)."""
        return (1, self.latent.kv_rank + self.latent.rope_dim) if self.latent else (2, self.head_dim)

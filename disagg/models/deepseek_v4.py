"""DeepSeek-V4: compressed attention and experts, each inside a hyper-connection. Early layers route by token id."""

from dataclasses import replace
from typing import ClassVar

from disagg.kernels.specs import Activation, StreamMixing
from disagg.layers.compressed_attention import CompressedAttention, CompressedAttentionConfig
from disagg.layers.context import BuildContext, LayerBatch, Pausing
from disagg.layers.feed_forward import (
    Experts,
    HashRouter,
    MoE,
    MoEConfig,
    SharedExperts,
    TopKRouter,
    separate_experts,
)
from disagg.layers.hyper_connection import HyperConnection, HyperConnectionConfig, HyperHead
from disagg.layers.module import Tensor
from disagg.layers.quant.config import Quantization
from disagg.layers.quant.fp8 import Fp8Scheme
from disagg.layers.quant.mxfp4 import RowMxfp4Scheme
from disagg.layers.rope import RopeConfig, RotaryEmbedding
from disagg.models.base import (
    ConfigJson,
    Decoder,
    DecoderLayer,
    ModelConfig,
    PausingLayer,
    UnsupportedModel,
    parse_rope,
)
from disagg.models.deepseek_v32 import parse_indexer
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES

WINDOW_ONLY = "sliding_attention"
INDEXED = "compressed_sparse_attention"
HEAVILY_COMPRESSED = "heavily_compressed_attention"
USUAL_RATIOS = {WINDOW_ONLY: 0, INDEXED: 4, HEAVILY_COMPRESSED: 128}
MLP_NAMES = ("w1", "w3", "w2")  # the gate, up and down


class DeepseekV4Layer(PausingLayer):
    def __init__(
        self, context: BuildContext, config: "DeepseekV4Config", index: int, rope: RotaryEmbedding, name: str = ""
    ) -> None:
        name = name or f"model.layers.{index}"
        self.attention_streams = HyperConnection(f"{name}.hc_attn", config.streams)
        self.attention_norm = config.build_norm(context, f"{name}.attn_norm")
        self.attention = CompressedAttention(context, f"{name}.attn", config.layer_attention(index), rope)
        self.mlp_streams = HyperConnection(f"{name}.hc_ffn", config.streams)
        self.mlp_norm = config.build_norm(context, f"{name}.ffn_norm")
        self.mlp = config.build_moe(context, f"{name}.ffn", index)

    def forward_pausing(self, hidden: Tensor, batch: LayerBatch) -> Pausing[Tensor]:
        """`hidden` is [tokens, streams, hidden]."""
        x, *gates = self.attention_streams.collapse(hidden, self.attention_norm)
        x = self.attention(x, batch)
        hidden = self.attention_streams.expand(x, *map(batch.outputs_of, (hidden, *gates)))
        x, *gates = self.mlp_streams.collapse(hidden, self.mlp_norm)
        x = yield from self.mlp.pausing(x, batch)
        return self.mlp_streams.expand(x, hidden, *gates)


class DeepseekV4Decoder(Decoder):
    def __init__(self, context: BuildContext, config: "DeepseekV4Config", layers: list[DecoderLayer]) -> None:
        super().__init__(context, config, layers)
        self._num_streams = config.streams.num_streams
        self.hidden_shape = (self._num_streams, config.hidden_size)
        if self.is_last_stage:
            self._join_streams = HyperHead("model.hc_head.hc", config.streams)

    def embed(self, token_ids: Tensor) -> Tensor:
        return super().embed(token_ids)[:, None].repeat(1, self._num_streams, 1)

    def local_logits(self, hidden: Tensor) -> Tensor:
        return super().local_logits(self._join_streams(hidden))


class DeepseekV4Config(ModelConfig):
    """Accepts both DeepSeek's published config.json and the form that transformers saves."""

    DEFAULTS: ClassVar[ConfigJson] = {
        "num_hash_layers": 3,
        "qk_rope_head_dim": 64,
        "compress_rope_theta": 160000,
        "expert_dtype": "fp4",
        "hc_eps": 1e-6,
    }
    FIXED: ClassVar[ConfigJson] = {
        "attention_bias": False,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_key_value_heads": 1,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
    }
    LAYER_TYPES = tuple(USUAL_RATIOS)
    decoder_class = DeepseekV4Decoder
    has_windows = True
    has_partial_rope = True

    def __init__(self, config: ConfigJson) -> None:
        window_rope, pooled_rope = _rope_configs(config)
        super().__init__(pooled_rope | {"intermediate_size": config["moe_intermediate_size"]})
        self.rope = replace(self.rope, attention_factor=self.rope.attention_factor or 1.0)
        self.window_rope = parse_rope(window_rope, self.head_dim)
        self.quantization = self.quantization and _published_quantization(self.quantization, config)
        self.num_kv_heads = 1

        self.attention = CompressedAttentionConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            head_dim=self.head_dim,
            q_lora_rank=int(config["q_lora_rank"]),
            o_groups=int(config["o_groups"]),
            o_lora_rank=int(config["o_lora_rank"]),
            window=int(config["sliding_window"]),
            norm_eps=self.norm_eps,
        )
        self.indexer = parse_indexer(config, self.rope.dim, rope_interleave=True)
        older_rates = {INDEXED: config.get("compress_rate_csa"), HEAVILY_COMPRESSED: config.get("compress_rate_hca")}
        rates = (config.get("compress_rates") or {}) | {kind: rate for kind, rate in older_rates.items() if rate}
        self.ratios = {kind: int(rates.get(kind, usual)) for kind, usual in USUAL_RATIOS.items()}
        if min(self.attention.window, self.ratios[INDEXED], self.ratios[HEAVILY_COMPRESSED]) < 1:
            raise UnsupportedModel("its sliding_window and compress_rates must be positive")
        if not 0 < self.rope.dim == self.window_rope.dim < self.head_dim:
            raise UnsupportedModel("its layers must all rotate the same part of a head, and not the whole of it")
        if self.num_heads % self.attention.o_groups:
            raise UnsupportedModel("its o_groups does not divide its heads")

        mixing = StreamMixing(self.norm_eps, float(config["hc_eps"]), max(1, int(config["hc_sinkhorn_iters"])))
        self.streams = HyperConnectionConfig(self.hidden_size, int(config["hc_mult"]), mixing)
        self.num_experts = int(config["n_routed_experts"])
        self.moe = MoEConfig(
            hidden_size=self.hidden_size,
            width=self.intermediate_size,
            num_experts=self.num_experts,
            top_k=int(config["num_experts_per_tok"]),
            scoring="sqrtsoftplus",
            routed_scale=float(config["routed_scaling_factor"]),
            activation=Activation("silu", float(config["swiglu_limit"])),
        )
        mlp_types = config.get("mlp_layer_types") or ["hash_moe"] * min(int(config["num_hash_layers"]), self.num_layers)
        self.hash_layers = [index for index, kind in enumerate(mlp_types) if kind == "hash_moe"]

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        kinds = {ratio: kind for kind, ratio in USUAL_RATIOS.items()}
        if not set(config["compress_ratios"]) <= set(kinds):
            raise UnsupportedModel("its compress_ratios are not all 0, 4 or 128")
        return [kinds[ratio] for ratio in config["compress_ratios"]]

    def layer_rope(self, index: int) -> RopeConfig:
        return self.window_rope if self.layer_types[index] == WINDOW_ONLY else self.rope

    def layer_attention(self, index: int) -> CompressedAttentionConfig:
        kind = self.layer_types[index]
        return replace(self.attention, ratio=self.ratios[kind], indexer=self.indexer if kind == INDEXED else None)

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        assert rope
        return DeepseekV4Layer(context, self, index, rope)

    def build_moe(self, context: BuildContext, name: str, index: int) -> MoE:
        moe = self.moe
        router = (
            HashRouter(f"{name}.gate", moe, self.vocab_size)
            if index in self.hash_layers
            else TopKRouter(f"{name}.gate", moe, choice_bias_name=f"{name}.gate.bias")
        )
        experts = Experts(context, moe, separate_experts(f"{name}.experts", moe, *MLP_NAMES))
        shared = SharedExperts(
            context, f"{name}.shared_experts", self.hidden_size, moe.width, activation=moe.activation, names=MLP_NAMES
        )
        return MoE(context, router, experts, shared)

    def extra_working_bytes(self, settings: EngineSettings) -> int:
        """Counts three copies of the residual streams plus one in float32, three of the heads, and the indexer."""
        item_bytes = ITEM_BYTES[settings.dtype]
        stream_bytes = self.streams.num_streams * self.hidden_size * (3 * item_bytes + 4)
        head_bytes = 3 * self.num_heads // settings.tp * self.head_dim * item_bytes
        return settings.max_num_batched_tokens * (stream_bytes + head_bytes) + self.indexer.working_bytes(settings)


def _rope_configs(config: ConfigJson) -> tuple[ConfigJson, ConfigJson]:
    """Splits the config into two with one RoPE each: for sliding-window-only layers, and for compressed layers."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "compress" in given:
        window, pooled = given["main"], given["compress"]
    else:
        window, pooled = {"rope_type": "default"}, given | {"rope_theta": config["compress_rope_theta"]}
    rotated = config.get("partial_rotary_factor") or config["qk_rope_head_dim"] / config["head_dim"]
    config = config | {"partial_rotary_factor": rotated, "rope_parameters": None}
    return config | {"rope_scaling": window}, config | {"rope_scaling": pooled}


def _published_quantization(parsed: Quantization, config: ConfigJson) -> Quantization:
    """DeepSeek's own format: block-wise fp8 with scales named `.scale`. The routed experts may be MXFP4."""
    stated = config["quantization_config"]
    if stated["quant_method"] != "fp8" or not stated.get("weight_block_size"):
        raise UnsupportedModel(f"its weights are quantized by {stated['quant_method']}, and not in fp8 blocks")
    ((pattern, blocks),) = parsed.targets
    assert isinstance(blocks, Fp8Scheme)
    blocks = replace(blocks, scale_suffix=".scale")
    expert_dtype = stated.get("expert_dtype") or config["expert_dtype"]
    if expert_dtype not in ("fp4", "fp8"):
        raise UnsupportedModel(f"its expert_dtype is {expert_dtype!r}, not fp4 or fp8")
    experts = RowMxfp4Scheme() if expert_dtype == "fp4" else blocks
    return replace(parsed, targets=((r".*\.experts\.", experts), (pattern, blocks)))

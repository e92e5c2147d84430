"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, whose latent attention reads only the tokens that an indexer picks."""

from typing import ClassVar

from disagg.layers.context import BuildContext
from disagg.layers.indexer import IndexerConfig, TokenIndexer
from disagg.layers.latent_attention import SparseLatentAttention
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import ConfigJson, DecoderLayer, UnsupportedModel
from disagg.models.deepseek import DeepseekV3Config
from disagg.models.llama import LlamaLayer
from disagg.settings import EngineSettings
from kv_transfer.layout import ITEM_BYTES


def parse_indexer(config: ConfigJson, rope_dim: int, rope_interleave: bool) -> IndexerConfig:
    indexer = IndexerConfig(
        hidden_size=int(config["hidden_size"]),
        q_lora_rank=int(config["q_lora_rank"] or 0),
        num_heads=int(config["index_n_heads"]),
        head_dim=int(config["index_head_dim"]),
        top_k=int(config["index_topk"]),
        rope_interleave=rope_interleave,
    )
    if min(indexer.q_lora_rank, indexer.num_heads, indexer.top_k) < 1 or indexer.head_dim < rope_dim:
        raise ValueError(
            "q_lora_rank, index_n_heads and index_topk must be positive, and index_head_dim must hold RoPE's part"
        )
    return indexer


def _layers_with_indexer(config: ConfigJson, num_layers: int) -> list[bool]:
    """Which layers have their own indexer. The others reuse the top-k picks of the previous indexer."""
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        if len(kinds) < num_layers or not set(kinds) <= {"full", "F", "shared", "S"}:
            raise UnsupportedModel("its indexer_types must give each layer one of: full, shared")
        has_indexer = [kind in ("full", "F") for kind in kinds[:num_layers]]
    else:
        period = max(int(config.get("index_topk_freq", 1)), 1)
        first = int(config.get("index_skip_topk_offset", 2)) - 1
        has_indexer = [max(index - first, 0) % period == 0 for index in range(num_layers)]
    if has_indexer and not has_indexer[0]:
        raise UnsupportedModel("its first layer has no indexer (indexer_types)")
    return has_indexer


class DeepseekV32Config(DeepseekV3Config):
    DEFAULTS: ClassVar[ConfigJson] = {"indexer_rope_interleave": False, "first_k_dense_replace": 3}
    LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")  # synonyms

    def __init__(self, config: ConfigJson) -> None:
        super().__init__(config)
        self.indexer = parse_indexer(config, self.rope.dim, bool(config["indexer_rope_interleave"]))
        self.has_indexer = _layers_with_indexer(config, self.num_layers)

    def default_layer_types(self, config: ConfigJson) -> list[str]:
        return ["indexed_attention"] * self.num_layers

    def can_start_stage(self, index: int) -> bool:
        return self.has_indexer[index]

    def build_layer(self, context: BuildContext, index: int, rope: RotaryEmbedding | None) -> DecoderLayer:
        assert rope
        name = f"model.layers.{index}"
        indexer = None
        if self.has_indexer[index]:
            indexer = TokenIndexer(context, f"{name}.self_attn.indexer", self.indexer, rope)
        top_k = self.indexer.top_k
        attention = SparseLatentAttention(context, f"{name}.self_attn", self.attention, rope, indexer, top_k)
        return LlamaLayer(context, name, self, attention, self.feed_forward.build(context, f"{name}.mlp", index))

    def extra_working_bytes(self, settings: EngineSettings) -> int:
        """Counts four [tokens, heads, kv_lora_rank] buffers for absorbed MLA's queries and outputs, and the indexer."""
        head_bytes = 4 * self.attention.kv_lora_rank * ITEM_BYTES[settings.dtype]
        attention_bytes = settings.max_num_batched_tokens * self.num_heads // settings.tp * head_bytes
        return attention_bytes + self.indexer.working_bytes(settings)


class GlmMoeDsaConfig(DeepseekV32Config):
    DEFAULTS: ClassVar[ConfigJson] = DeepseekV32Config.DEFAULTS | {
        "indexer_rope_interleave": True,
        "rms_norm_eps": 1e-5,
        "n_group": 1,
        "topk_group": 1,
    }

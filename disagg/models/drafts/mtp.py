"""`--speculate mtp`: the multi-token prediction layer in the model's own checkpoint, which shares its LM head.

Only the first MTP layer is used, once for each draft. Each data-parallel rank has all of its experts, so ranks need not
agree on their numbers of drafts.
"""

from copy import copy
from dataclasses import dataclass, replace

from disagg.layers.attention import GatedAttention
from disagg.layers.context import BuildContext, Communicator, LayerBatch
from disagg.layers.hyper_connection import HyperHead
from disagg.layers.linear import ColumnParallelLinear, Projection
from disagg.layers.module import Tensor, concatenate
from disagg.layers.rope import RotaryEmbedding
from disagg.models.base import Decoder, DraftConfig, ModelConfig
from disagg.models.deepseek import DeepseekV3Config
from disagg.models.deepseek_v4 import WINDOW_ONLY, DeepseekV4Config, DeepseekV4Layer
from disagg.models.deepseek_v32 import DeepseekV32Config
from disagg.models.drafts.layer import DraftLayer
from disagg.models.glm4_moe import Glm4MoeConfig
from disagg.models.llama import LlamaLayer
from disagg.models.qwen3_next import Qwen35Config
from disagg.settings import EngineSettings
from topology.errors import Refused

# The names of the embedding's norm, the hidden state's norm, the projection of both, and the output's norm.
DEEPSEEK_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


def mtp_marker(config: ModelConfig) -> str | None:
    """A tensor that a checkpoint has exactly if it includes the MTP layer. None if the family has no such layer."""
    if isinstance(config, DeepseekV4Config):
        return "mtp.0.enorm.weight"
    if isinstance(config, Qwen35Config):
        return "mtp.fc.weight"
    is_like_v3 = isinstance(config, DeepseekV3Config | Glm4MoeConfig)
    return f"model.layers.{config.num_layers}.enorm.weight" if is_like_v3 else None


@dataclass(frozen=True)
class MtpConfig(DraftConfig):
    def build(self, model: Decoder, settings: EngineSettings) -> DraftLayer:
        config, context = copy(model.config), replace(model.context, ep=Communicator())
        index = config.num_layers
        if isinstance(config, DeepseekV4Config):
            config.layer_types = [*config.layer_types, WINDOW_ONLY]
            return DeepseekV4Mtp(context, config, RotaryEmbedding(config.window_rope, settings.max_model_len))
        rope = RotaryEmbedding(config.rope, settings.max_model_len)
        if isinstance(config, Qwen35Config):
            attention = GatedAttention(context, "mtp.layers.0.self_attn", config.attention, rope)
            block = LlamaLayer(context, "mtp.layers.0", config, attention, config.build_mlp(context, "mtp.layers.0", 0))
            return Mtp(context, config, block, [f"mtp.{name}" for name in QWEN_NAMES])
        if not mtp_marker(config):
            raise Refused("--speculate mtp is for DeepSeek-V3 to V4, GLM, Qwen3-Next and Qwen3.5. Try eagle3 or ngram.")
        config.layer_types = [*config.layer_types, config.layer_types[-1]]
        if isinstance(config, DeepseekV32Config):
            config.has_indexer = [*config.has_indexer, True]
        layer = config.build_layer(context, index, rope)
        assert isinstance(layer, LlamaLayer)
        return Mtp(context, config, layer, [f"model.layers.{index}.{name}" for name in DEEPSEEK_NAMES])


class Mtp(DraftLayer):
    """It continues from hidden states after the final norm: first the model's, and then its own."""

    def __init__(self, context: BuildContext, config: ModelConfig, block: LlamaLayer, names: list[str]) -> None:
        embedding_norm, hidden_norm, projection, norm = names
        size = config.hidden_size
        self._embedding_norm = config.build_norm(context, embedding_norm)
        self._hidden_norm = config.build_norm(context, hidden_norm)
        self._projection = ColumnParallelLinear(context.unquantized(), 2 * size, [Projection(projection, size)])
        self._block = block
        self._norm = config.build_norm(context, norm)
        self.attention = block.attention

    def first_hidden(self, model: Decoder, tapped: list[Tensor]) -> Tensor:
        return model.norm(tapped[0])

    def attention_input(self, model: Decoder, token_ids: Tensor, hidden: Tensor) -> Tensor:
        return self._block.attention_norm(self._join(model, token_ids, hidden))

    def forward(self, model: Decoder, hidden: Tensor, batch: LayerBatch) -> tuple[Tensor, Tensor]:
        hidden = self._norm(self._block.forward(self._join(model, batch.token_ids, hidden), batch))
        return hidden, model.head.local_logits(hidden)

    def _join(self, model: Decoder, token_ids: Tensor, hidden: Tensor) -> Tensor:
        return self._projection(concatenate([self._embedding_norm(model.embed(token_ids)), self._hidden_norm(hidden)]))


class DeepseekV4Mtp(DraftLayer):
    """It continues from all the residual streams, and adds the token's embedding to each."""

    def __init__(self, context: BuildContext, config: DeepseekV4Config, rope: RotaryEmbedding) -> None:
        size = config.hidden_size
        self._embedding_norm = config.build_norm(context, "mtp.0.enorm")
        self._hidden_norm = config.build_norm(context, "mtp.0.hnorm")
        self._embedding_proj = ColumnParallelLinear(context, size, [Projection("mtp.0.e_proj", size)])
        self._hidden_proj = ColumnParallelLinear(context, size, [Projection("mtp.0.h_proj", size)])
        self._block = DeepseekV4Layer(context, config, config.num_layers, rope, name="mtp.0")
        self._join_streams = HyperHead("mtp.0.hc_head", config.streams)
        self._norm = config.build_norm(context, "mtp.0.norm")
        self.attention = self._block.attention

    def first_hidden(self, model: Decoder, tapped: list[Tensor]) -> Tensor:
        return tapped[0]

    def attention_input(self, model: Decoder, token_ids: Tensor, hidden: Tensor) -> Tensor:
        x, *_ = self._block.attention_streams.collapse(self._join(model, token_ids, hidden), self._block.attention_norm)
        return x

    def forward(self, model: Decoder, hidden: Tensor, batch: LayerBatch) -> tuple[Tensor, Tensor]:
        hidden = self._block.forward(self._join(model, batch.token_ids, hidden), batch)
        return hidden, model.head.local_logits(self._norm(self._join_streams(hidden)))

    def _join(self, model: Decoder, token_ids: Tensor, hidden: Tensor) -> Tensor:
        embeddings = self._embedding_proj(self._embedding_norm(model.embedding.embed(token_ids)))
        return self._hidden_proj(self._hidden_norm(hidden.flatten(0, 1))).view(hidden.shape) + embeddings[:, None]

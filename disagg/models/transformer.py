"""The decoder that every supported family is an instance of."""

from collections.abc import Callable

from torch import Tensor

from disagg.kernels.interface import QueryShape, Rotary
from disagg.models.attention import Attention
from disagg.models.batch import Batch
from disagg.models.latent_attention import LatentAttention
from disagg.models.mixture import Mixture
from disagg.models.mlp import Mlp
from disagg.models.rope import rotary_table
from disagg.models.shard import Shard
from disagg.models.vocabulary import Vocabulary
from disagg.models.weights import Weights
from kv_transfer.cache import KVTensor


class Layer:
    def __init__(self, shard: Shard, weights: Weights, index: int) -> None:
        spec, name = shard.spec, f"model.layers.{index}"
        self.attention_norm = weights.take(f"{name}.input_layernorm.weight", (spec.hidden,))
        self.mlp_norm = weights.take(f"{name}.post_attention_layernorm.weight", (spec.hidden,))
        self.attention = (
            LatentAttention(shard, spec.latent, weights, f"{name}.self_attn")
            if spec.latent
            else Attention(shard, weights, f"{name}.self_attn")
        )
        self.mlp = (
            Mixture(shard, spec.experts, weights, f"{name}.{spec.experts.block_name}")
            if spec.experts and index in spec.experts.layers
            else Mlp(shard, weights, f"{name}.mlp", spec.mlp_width)
        )


class Transformer:
    def __init__(self, shard: Shard, weights: Weights, max_positions: int) -> None:
        self.spec, self.kernels, self._tp = shard.spec, shard.kernels, shard.tp
        self.in_lockstep = shard.ep.size > 1
        self.capturable = shard.tp.capturable and shard.ep.capturable
        self._vocabulary = Vocabulary(shard, weights)
        self._layers = [Layer(shard, weights, index) for index in range(self.spec.layers)]
        self._norm = weights.take("model.norm.weight", (self.spec.hidden,))
        self._cos_sin = rotary_table(self.spec.rope, self.spec.rope_dim, max_positions, self._norm.device)
        self.query_shape = QueryShape(self.spec.heads // shard.tp.size, self.spec.kv_row[1], self._norm.dtype)

    def __call__(self, batch: Batch, cache: KVTensor, after_layers: Callable[[int], None]) -> Tensor:
        norm, eps = self.kernels.rms_norm, self.spec.norm_eps
        rotary, queries = Rotary(batch.positions, self._cos_sin), batch.queries
        hidden = self._vocabulary.embed(batch.tokens)
        for index, layer in enumerate(self._layers):
            kv = cache[index]
            q, k, v = layer.attention.project(norm(hidden, layer.attention_norm, eps), batch, rotary, kv)
            after_layers(index + 1)
            if batch.tail and layer is self._layers[-1]:  # no later layer needs the other tokens
                q, hidden, queries = q[batch.drawing_rows], hidden[batch.drawing_rows], batch.tail
                if not len(hidden):
                    break
            layer.attention.add_to(hidden, (q, k, v), queries, kv)
            del q, k, v  # the MLP needs their memory
            self._tp.sum(hidden)
            layer.mlp.add_to(hidden, norm(hidden, layer.mlp_norm, eps), batch)
            self._tp.sum(hidden)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(self.kernels.rms_norm(hidden, self._norm, self.spec.norm_eps))

"""Tokens to vectors and vectors to logits, with the vocabulary divided among TP ranks."""

from math import ceil

import torch.nn.functional as F
from torch import Tensor

from disagg.models.shard import Shard
from disagg.models.weights import Weights


class Vocabulary:
    def __init__(self, shard: Shard, weights: Weights) -> None:
        spec, self._shard = shard.spec, shard
        rows = ceil(spec.vocab / shard.tp.size)
        self._first = rows * shard.tp.rank

        def load(name: str) -> Tensor:
            part = weights.take(f"{name}.weight", (spec.vocab, spec.hidden), slice(self._first, self._first + rows))
            return part if len(part) == rows else F.pad(part, (0, 0, 0, rows - len(part)))

        self.embedding = load("model.embed_tokens")
        self._head = self.embedding if spec.tied_embeddings else load("lm_head")

    def embed(self, tokens: Tensor) -> Tensor:
        shard = self._shard
        if shard.tp.size == 1:
            hidden = F.embedding(tokens, self.embedding)
        else:
            rows = (tokens - self._first).clamp(0, len(self.embedding) - 1)
            hidden = shard.tp.sum(F.embedding(rows, self.embedding) * (rows + self._first == tokens)[:, None])
        return hidden if shard.spec.embedding_scale == 1 else hidden * shard.spec.embedding_scale

    def logits(self, hidden: Tensor) -> Tensor:
        shard = self._shard
        logits = shard.kernels.linear(hidden, self._head)
        if shard.tp.size > 1:
            logits = shard.tp.gather(logits).transpose(0, 1).flatten(1)[:, : shard.spec.vocab]
        return logits if shard.spec.logit_scale == 1 else logits * shard.spec.logit_scale

"""A mixture of experts, with optional shared experts, sharded by width (TP) and by expert (EP)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.checkpoint.spec import ExpertSpec
from disagg.models.batch import Batch
from disagg.models.mlp import Mlp
from disagg.models.shard import ALL, Shard, widened
from disagg.models.weights import Weights


class Mixture:
    def __init__(self, shard: Shard, spec: ExpertSpec, weights: Weights, name: str) -> None:
        hidden = shard.spec.hidden
        self._shard, self._spec, self._mine = shard, spec, shard.ep.share(spec.count)
        router = f"{name}.{spec.router_name}"
        self._router = weights.take(f"{router}.weight", (spec.count, hidden), dtype=torch.float32)
        self._bias = None
        if spec.scoring == "sigmoid":
            self._bias = weights.take(f"{router}.e_score_correction_bias", (spec.count,), dtype=torch.float32)
        self._gate_up, self._down = (self._load_stacked if spec.stacked else self._load_apart)(weights, name)
        shared = f"{name}.{spec.shared_name}"
        self._shared = Mlp(shard, weights, shared, spec.shared_width) if spec.shared_width else None
        self._shared_gate = weights.take(f"{shared}_gate.weight", (1, hidden)) if spec.shared_gate else None

    def add_to(self, residual: Tensor, x: Tensor, batch: Batch) -> None:
        shard, kernels = self._shard, self._shard.kernels
        if batch.widest:  # every rank's tokens visit this rank's experts
            everyone = shard.ep.gather(F.pad(x, (0, 0, 0, batch.widest - len(x))))
            out = shard.ep.sum_and_split(self._routed(everyone.flatten(0, 1)).view_as(everyone))[: len(x)]
        else:
            out = self._routed(x)
        if self._shared:
            inner = kernels.gated_linear(x, self._shared.gate_up)
            if self._shared_gate is not None:
                inner *= F.linear(x, self._shared_gate).sigmoid()
            kernels.add_linear(out, inner, self._shared.down, 1.0, keep=True)
        if shard.tp.rank:
            residual.zero_()
        residual.add_(out, alpha=shard.spec.residual_scale)

    def _routed(self, x: Tensor) -> Tensor:
        spec, logits = self._spec, F.linear(x.float(), self._router)
        scores = logits.softmax(-1) if self._bias is None else logits.sigmoid()
        merit = scores if self._bias is None else scores + self._bias
        if spec.top_groups < spec.groups:
            grouped = merit.view(len(x), spec.groups, -1)
            group_merit = grouped.topk(1 if self._bias is None else 2).values.sum(-1)
            barred = torch.full_like(group_merit, -math.inf).scatter_(1, group_merit.topk(spec.top_groups).indices, 0)
            merit = (grouped + barred[..., None]).flatten(1)
        chosen = merit.topk(spec.top_k, sorted=False).indices
        weights = scores.gather(1, chosen)
        if spec.normalize:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return self._shard.kernels.experts(
            x, self._gate_up, self._down, chosen - self._mine.start, weights * spec.scale
        )

    def _load_apart(self, weights: Weights, name: str) -> tuple[Tensor, Tensor]:
        spec = self._spec
        each = [
            Mlp(self._shard, weights, f"{name}.experts.{expert}", spec.width, spec.projection_names)
            for expert in range(spec.count)[self._mine]
        ]
        return torch.stack([mlp.gate_up for mlp in each]), torch.stack([mlp.down for mlp in each])

    def _load_stacked(self, weights: Weights, name: str) -> tuple[Tensor, Tensor]:
        count, width, hidden = self._spec.count, self._spec.width, self._shard.spec.hidden
        part = self._shard.tp.share(width)
        halves = [
            weights.take(
                f"{name}.input_linear.weight", (count, 2 * width, hidden), self._mine, widened(part, 1, offset)
            )
            for offset in (0, width)
        ]
        down = weights.take(f"{name}.output_linear.weight", (count, hidden, width), self._mine, ALL, part)
        return torch.cat(halves, 1), down

"""Gated DeltaNet in plain torch, using the chunkwise parallel form of the delta rule."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import AttentionMetadata, DeltaNetWeights, QuerySpan
from disagg.kernels.specs import DeltaNetShape

RUN_TOKENS = 64


def gated_delta_rule(
    qkv: Tensor, gates: Tensor, weights: DeltaNetWeights, shape: DeltaNetShape, state: Tensor, batch: AttentionMetadata
) -> Tensor:
    num_tokens, num_heads, channels = qkv.shape
    out = qkv.new_zeros(num_tokens, num_heads * shape.group_size, shape.value_dim)
    beta, step = gates.float().chunk(2, 1)
    beta = beta.sigmoid()
    taps, log_rate, step_bias = weights
    log_decay = -log_rate.exp() * F.softplus(step + step_bias)
    taps = taps.view(num_heads, channels, shape.kernel_size)
    blocks = state.unflatten(1, (-1, shape.state_rows))  # [heads, blocks, rows, value_dim]

    def views(block: int) -> tuple[Tensor, Tensor]:
        """A block's matrices [heads, group_size * key_dim, value_dim] and conv inputs [kernel - 1, heads, channels]."""
        history = blocks[:, block, shape.matrix_rows :].flatten(1)[:, : (shape.kernel_size - 1) * channels]
        return blocks[:, block, : shape.matrix_rows], history.unflatten(1, (-1, channels)).transpose(0, 1)

    for span in map(QuerySpan._make, batch.sequences.tolist()):
        if not span.length:
            continue
        end = span.position + span.length
        first_entry = max(span.position - 1, 0) // batch.block_size
        table = batch.block_tables[span.table_offset :][first_entry : (end - 1) // batch.block_size + 1].tolist()
        matrices, history = (each.clone() if span.position else torch.zeros_like(each) for each in views(table[0]))
        # Also cut where the block table changes block, since the previous block may have to keep a state snapshot.
        moves = [entry for entry, pair in enumerate(pairwise(table), first_entry + 1) if pair[0] != pair[1]]
        cuts = {*range(span.position, end, RUN_TOKENS), *(entry * batch.block_size for entry in moves), end}
        for start, stop in pairwise(sorted(cuts)):
            rows = slice(span.row + start - span.position, span.row + stop - span.position)
            inputs = torch.cat([history.flip(0), qkv[rows].float()])
            history = inputs[stop - start :].flip(0)  # the latest first
            convolved = F.silu((inputs.unfold(0, shape.kernel_size, 1) * taps).sum(-1))
            out[rows], matrices = _delta_rule(convolved, beta[rows].T, log_decay[rows].T, matrices, shape)
            stored_matrices, stored_history = views(table[(stop - 1) // batch.block_size - first_entry])
            stored_matrices[:], stored_history[:] = matrices, history
    return out


def _delta_rule(
    qkv: Tensor, beta: Tensor, log_decay: Tensor, matrices: Tensor, shape: DeltaNetShape
) -> tuple[Tensor, Tensor]:
    """qkv is [tokens, heads, channels]; beta and log_decay are [value heads, tokens]. Returns outputs and matrices.

    One token does: S *= exp(log_decay); S += outer(k, beta * (v - k @ S)); output = q @ S.
    """
    q, k, v = qkv.split([shape.key_dim, shape.key_dim, shape.group_size * shape.value_dim], 2)
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.transpose(0, 1).repeat_interleave(shape.group_size, 0) for x in (q * shape.key_dim**-0.5, k))
    v = v.reshape(len(qkv), -1, shape.value_dim).transpose(0, 1)  # all three are now [value heads, tokens, dim]
    state = matrices.reshape(-1, shape.key_dim, shape.value_dim)

    total = log_decay.cumsum(1)[..., None]
    between = (total - total.mT).tril().exp().tril()  # the decay from an earlier token to a later one
    from_start = total.exp()
    # Each token's update depends on the earlier ones' in this run, which makes a triangular system.
    overlaps = beta[..., None] * (k @ k.mT) * between
    targets = beta[..., None] * (v - from_start * (k @ state))
    updates = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    out = from_start * (q @ state) + ((q @ k.mT) * between) @ updates
    state = from_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ updates
    return out.transpose(0, 1), state.view(matrices.shape)

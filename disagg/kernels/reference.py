"""The kernels in plain torch. They serve on the CPU, and the Triton ones are tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.interface import HeadNorms, Queries, QueryShape, Rotary
from kv_transfer.cache import KVTensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, spare_rows: int = 0) -> Tensor:
    return F.linear(x, weight, bias)


def add_linear(residual: Tensor, x: Tensor, weight: Tensor, scale: float, keep: bool) -> None:
    residual.addmm_(x, weight.T, beta=int(keep), alpha=scale)


def gated_linear(x: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = linear(x, gate_up).chunk(2, -1)
    return F.silu(gate).mul_(up)


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotary: Rotary, norms: HeadNorms | None, cache: KVTensor, slots: Tensor
) -> None:
    cos, sin = rotary.cos_sin[rotary.positions, None].chunk(2, -1)
    if norms:
        q[:], k[:] = rms_norm(q, norms.query, norms.eps), rms_norm(k, norms.key, norms.eps)
    for heads in (q, k):
        first, second = heads[..., -2 * cos.shape[-1] :].chunk(2, -1)
        first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    cache.write(slots, KVTensor(torch.stack([k] if v is None else [k, v]).transpose(1, 2), None))


def attend(
    q: Tensor, k: Tensor, v: Tensor | None, cache: KVTensor, queries: Queries, scale: float, value_dim: int
) -> Tensor:
    out = q.new_zeros(*q.shape[:2], value_dim)
    kv_heads, dim = cache.values.shape[1], q.shape[2]
    for (row, length, start, _), blocks in zip(queries.spans, queries.blocks, strict=True):
        # One sequence at a time: its KV then stays in the processor's cache, and no neighbour changes its result.
        kv = cache.read_blocks(blocks, queries.block_size).numbers(q.dtype)[:, :, : start + length]
        keys, values, rows = kv[:1], kv[-1:], q[row : row + length]
        if length == 1:
            grouped = rows.view(1, kv_heads, -1, dim)
            mixed = F.scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(1, -1, dim)
        else:
            mask = q.new_ones(length, start + length, dtype=torch.bool).tril(start) if start else None
            mixed = F.scaled_dot_product_attention(
                rows.transpose(0, 1)[None], keys, values, mask, is_causal=not start, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        out[row : row + length] = mixed[..., :value_dim]
    return out


def tile_tokens(shape: QueryShape, cache: KVTensor) -> int:
    return 1 << 30  # this attention reads whole spans


def prepare_dense(shape: QueryShape, cache: KVTensor, scale: float, most_tokens: int) -> range:
    return range(0)


def spare_rows(queries: Queries) -> int:
    return 0


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        if 0 <= expert < len(down):
            rows, choice = torch.where(chosen == expert)
            result = linear(gated_linear(x[rows], gate_up[expert]), down[expert])
            out.index_add_(0, rows, result.mul_(weights[rows, choice, None]))
    return out


def pick(logits: Tensor, settings: Tensor) -> Tensor:
    scores = logits.float()
    if len(rows := settings[:, 0].nonzero()[:, 0]):
        temperature, first, second = settings[rows].T[..., None]
        bits = _scramble(_scramble(torch.arange(logits.shape[1], device=logits.device) ^ first.long()) ^ second.long())
        uniform = ((bits >> 9) + 0.5) / (1 << 23)
        scores = scores.index_put((rows,), scores[rows] - temperature * (-uniform.log()).log())
    return scores.argmax(1).int()


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash, the same as the Triton kernel's."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        x = ((x ^ (x >> 15)) * multiplier) & 0xFFFFFFFF
    return x ^ (x >> 15)

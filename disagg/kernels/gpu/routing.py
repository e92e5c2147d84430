"""MoE routing: the router's GEMM in float32, and top-k expert selection without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels import reference
from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel
from disagg.kernels.specs import Routing

FEW_TOKENS = 512  # up to here the GEMM has too few tiles, and splits K into many short parts
FEW_OUTPUTS = 128 * 256  # up to here a program loads its whole part at once
_TAKEN = tl.constexpr(-(2**31))  # below the `ordered_bits` of every score


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype == torch.float32:
        return reference.float32_linear(x, weight, bias)
    (m, k), n = x.shape, len(weight)
    part_columns = 256 if m <= FEW_TOKENS else 2048
    block_m, block_n, block_k = 16 if m <= 16 else 32, 32, part_columns
    if m > FEW_TOKENS or m * n > FEW_OUTPUTS:
        block_m, block_n, block_k = 64, min(64, max(16, next_power_of_2(n))), 64
    num_parts = cdiv(k, part_columns)
    out = weight.new_empty(num_parts, m, n)
    _float32_linear_kernel[(cdiv(n, block_n), cdiv(m, block_m), num_parts)](
        x.contiguous(), weight, bias, out, m, n, k, min(k, part_columns), block_m, block_n,
        block_k, num_stages=4, **PDL,
    )  # fmt: skip
    return out


def route(logits: Tensor, choice_bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    num_parts, num_tokens, num_experts = logits.shape
    expert_ids = logits.new_empty(num_tokens, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(num_tokens, routing.top_k)
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = num_experts // num_groups
    _route_kernel[(num_tokens,)](
        logits, choice_bias, expert_ids, weights, float(routing.scale), num_parts, routing.scoring, routing.normalize,
        num_groups, next_power_of_2(num_groups), group_size, next_power_of_2(group_size), routing.top_groups,
        routing.top_k, num_warps=1, **PDL,
    )  # fmt: skip
    return expert_ids, weights


@triton.jit(do_not_specialize=["m"])
def _float32_linear_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, m: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    PART: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Splits each float32 weight into a high and a low 16-bit part, so that the tensor cores can be used."""
    column = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    inner = tl.program_id(2) * PART + tl.arange(0, BLOCK_K)
    x_ptrs = x + token * K + inner[:, None]
    if PART <= BLOCK_K:
        # One step, whose weights load while the previous kernel runs. High and low parts alternate in 8s of rows.
        index = tl.arange(0, 2 * BLOCK_N)[:, None]
        row = tl.program_id(0) * BLOCK_N + index // 16 * 8 + index % 8
        tile = tl.load(weight + row * K + inner[None, :], (row < N) & (inner < K)[None, :], 0.0)
        high = tile.to(x.dtype.element_ty)
        halves = tl.where(index // 8 % 2 == 0, high, (tile - high.to(tl.float32)).to(high.dtype))
        wait_for_previous_kernel()
        acc = tl.dot(halves, tl.load(x_ptrs, (token < m) & (inner < K)[:, None], 0.0))
        acc = tl.reshape(tl.sum(tl.reshape(acc, (BLOCK_N // 8, 2, 8, BLOCK_M)), 1), (BLOCK_N, BLOCK_M))
    else:
        wait_for_previous_kernel()
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for step in range(0, PART, BLOCK_K):
            inputs = tl.load(x_ptrs + step, (token < m) & (inner + step < K)[:, None], 0.0)
            tile = tl.load(weight + column * K + step + inner[None, :], (column < N) & (inner + step < K)[None, :], 0.0)
            high = tile.to(inputs.dtype)
            acc = tl.dot((tile - high.to(tl.float32)).to(inputs.dtype), inputs, tl.dot(high, inputs, acc))
    if bias is not None:
        acc += tl.load(bias + column, (column < N) & (tl.program_id(2) == 0), 0.0)
    tl.store(out + (tl.program_id(2) * m + token) * N + column, acc, (token < m) & (column < N))


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Maps float32 to int32 in the same order. A warp finds the largest integer with one instruction."""
    bits = scores.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _route_kernel(
    logits: tl.tensor, choice_bias: tl.tensor, expert_ids: tl.tensor, weights: tl.tensor, scale: tl.tensor,
    PARTS: tl.constexpr, SCORING: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED_GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program per token. It views the scores as [groups, experts per group], and takes the argmax TOP_K times."""
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, PADDED_GROUPS)
    in_group = tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    is_real = (group[:, None] < GROUPS) & (in_group < GROUP_SIZE)
    expert = tl.where(is_real, group[:, None] * GROUP_SIZE + in_group, GROUPS * GROUP_SIZE)
    if choice_bias is not None:
        bias = tl.load(choice_bias + expert, is_real, 0.0)
    wait_for_previous_kernel()
    pointers = logits + token * GROUPS * GROUP_SIZE + group[:, None] * GROUP_SIZE + in_group
    scores = tl.load(pointers, is_real, float("-inf"))
    for part in tl.static_range(1, PARTS):
        scores += tl.load(pointers + part * tl.num_programs(0) * GROUPS * GROUP_SIZE, is_real, 0.0)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    elif SCORING == "sqrtsoftplus":
        small = tl.exp(-tl.abs(scores))  # log(1 + x) loses a tiny x to rounding, so use its Taylor series there
        scores = tl.sqrt(tl.maximum(scores, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small)))
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    choice = scores if choice_bias is None else scores + bias
    choice = tl.where(is_real, choice, float("-inf"))

    if GROUPS > 1:  # a group's score is its best expert's in DeepSeek-V2, and the sum of its best two in V3
        group_scores = tl.max(choice, 1)
        if SCORING == "sigmoid":
            group_scores += tl.max(tl.where(in_group == tl.argmax(choice, 1)[:, None], float("-inf"), choice), 1)
        other = group_scores[None, :]
        is_ahead = (other > group_scores[:, None]) | (
            (other == group_scores[:, None]) & (group[None, :] < group[:, None])
        )
        choice = tl.where(tl.sum(is_ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, choice, float("-inf"))

    # A padding row's scores may be NaN. As integers they still have an order, so the row gets valid experts.
    keys = tl.where(is_real, tl.maximum(ordered_bits(choice), _TAKEN + 1), _TAKEN)
    rank = tl.full(keys.shape, TOP_K, tl.int32)
    for index in tl.static_range(TOP_K):
        is_best = expert == tl.min(tl.where(keys == tl.max(keys), expert, GROUPS * GROUP_SIZE))
        rank = tl.where(is_best, index, rank)
        keys = tl.where(is_best, _TAKEN, keys)
    if NORMALIZE:
        scores /= tl.sum(tl.where(rank < TOP_K, scores, 0.0)) + 1e-20
    tl.store(expert_ids + token * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, scores * scale, rank < TOP_K)

"""Sampling without a sort.

Top-k, top-p and min-p each keep the logits above a threshold. One program per row finds that threshold by bisection,
reading the row once per iteration. Gumbel-max then takes two kernels: an argmax within each block of the vocabulary,
and an argmax over the blocks. No reduction uses atomics, so every TP rank samples the same token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.interface import Penalties, SamplingOptions

BLOCK = 4096
SEARCH_BLOCK = 8192
NUM_OPTIONS = tl.constexpr(len(SamplingOptions._fields))
NUM_PENALTIES = tl.constexpr(len(Penalties._fields))
LARGEST_LOGIT = tl.constexpr(1e30)


def penalize(logits: Tensor, penalties: Tensor, in_prompt: Tensor, output_counts: Tensor) -> None:
    vocab_size = logits.shape[1]
    grid = (len(penalties), triton.cdiv(vocab_size, BLOCK))
    _penalize_kernel[grid](logits, penalties, in_prompt, output_counts, vocab_size, BLOCK, num_warps=8)


def mask_logits(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab_size = logits.shape[1]
    _mask_kernel[(len(rows), triton.cdiv(vocab_size, BLOCK))](logits, rows, masks, vocab_size, BLOCK, num_warps=8)


def sample(logits: Tensor, options: Tensor, truncates: bool) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, BLOCK)
    best_scores = logits.new_empty(num_rows, num_blocks, dtype=torch.float32)
    best_tokens = logits.new_empty(num_rows, num_blocks, dtype=torch.int32)
    sampled = logits.new_empty(num_rows, dtype=torch.int32)
    lowest_kept = None
    if truncates:
        lowest_kept = logits.new_empty(num_rows, dtype=torch.float32)
        _lowest_kept_kernel[(num_rows,)](
            logits, options, lowest_kept, logits.stride(0), vocab_size, SEARCH_BLOCK, num_warps=16
        )
    _best_of_block_kernel[(num_rows, num_blocks)](
        logits, options, lowest_kept, best_scores, best_tokens, logits.stride(0), vocab_size, BLOCK, num_warps=8
    )
    _best_of_row_kernel[(num_rows,)](
        best_scores, best_tokens, sampled, num_blocks, triton.next_power_of_2(num_blocks), num_warps=1
    )
    return sampled


@triton.jit
def _penalize_kernel(
    logits: tl.tensor, penalties: tl.tensor, in_prompt: tl.tensor, output_counts: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own = penalties + tl.program_id(0) * NUM_PENALTIES
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_tables = tl.load(own + 1).to(tl.int64) * VOCAB + token
    count = tl.load(output_counts + in_tables, token < VOCAB, 0)
    is_seen = (count > 0) | (tl.load(in_prompt + in_tables, token < VOCAB, 0) != 0)

    pointers = logits + tl.load(own).to(tl.int64) * VOCAB + token
    logit = tl.load(pointers, is_seen, 0.0)
    repetition = tl.load(own + 2)
    logit = tl.where(logit > 0, logit / repetition, logit * repetition)
    tl.store(pointers, logit - tl.load(own + 3) * count - tl.where(count > 0, tl.load(own + 4), 0.0), is_seen)


@triton.jit
def _mask_kernel(
    logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:  # fmt: skip
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(masks + tl.program_id(0) * ((VOCAB + 7) // 8) + token // 8, token < VOCAB, 0).to(tl.int32)
    pointers = logits + tl.load(rows + tl.program_id(0)) * VOCAB + token
    logit = tl.load(pointers, token < VOCAB)  # a full vectorized load and store beats a masked store
    tl.store(pointers, tl.where((byte >> token % 8) & 1 == 1, logit, float("-inf")), token < VOCAB)


@triton.jit
def _lowest_kept_kernel(
    logits: tl.tensor, table: tl.tensor, lowest_kept: tl.tensor, stride: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = logits + tl.program_id(0).to(tl.int64) * stride
    own = table + tl.program_id(0) * NUM_OPTIONS
    temperature = tl.load(own)
    top_k = tl.load(own + 3)
    top_p = tl.load(own + 4)
    min_p = tl.load(own + 5)
    low = tl.full([], float("-inf"), tl.float32)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        _, low, best = _scan(row, low, low, temperature, False, True, VOCAB, BLOCK)
        if min_p > 0:
            low = tl.maximum(low, best + temperature * tl.log(min_p))
        if top_k > 0:
            low = _bisect(row, low, best, top_k, temperature, False, VOCAB, BLOCK)
        if top_p < 1:
            mass = _kept_mass(row, low, best, top_k, temperature, VOCAB, BLOCK)
            low = _bisect(row, low, best, top_p * mass, temperature, True, VOCAB, BLOCK)
    tl.store(lowest_kept + tl.program_id(0), low)


@triton.jit
def _bisect(
    row: tl.tensor, low: tl.tensor, best: tl.tensor, limit: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The smallest logit >= `low` such that the count (or probability mass) of larger logits is below `limit`.

    Both bounds snap to actual logits, so the search is exact and ends after a few iterations.
    """
    high = best
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        amount, next_above, next_below = _scan(row, pivot, best, temperature, BY_MASS, False, VOCAB, BLOCK)
        high = tl.where(amount < limit, next_below, high)
        low = tl.where(amount < limit, low, next_above)
    return low


@triton.jit
def _scan(
    row: tl.tensor, pivot: tl.tensor, best: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, FIND_BEST: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the count or mass of logits above `pivot`, their minimum, and the maximum of the rest (or of all)."""
    amount = tl.zeros([BLOCK], tl.float32)
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logit = _load_logits(row, start, VOCAB, BLOCK)
        is_above = logit > pivot
        amount += tl.where(is_above, _weight(logit, best, temperature) if BY_MASS else 1.0, 0.0)
        lowest = tl.minimum(lowest, tl.where(is_above, logit, float("inf")))
        highest = tl.maximum(highest, logit if FIND_BEST else tl.where(is_above, float("-inf"), logit))
    return tl.sum(amount), tl.min(lowest), tl.max(highest)


@triton.jit
def _kept_mass(
    row: tl.tensor, low: tl.tensor, best: tl.tensor, top_k: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The probability mass of the logits >= `low`. If ties at `low` exceed `top_k`, the excess is not counted."""
    mass = tl.zeros([BLOCK], tl.float32)
    count = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logit = _load_logits(row, start, VOCAB, BLOCK)
        mass += tl.where(logit >= low, _weight(logit, best, temperature), 0.0)
        count += tl.where(logit >= low, 1.0, 0.0)
    excess = tl.where(top_k > 0, tl.maximum(tl.sum(count) - top_k, 0.0), 0.0)
    return tl.sum(mass) - excess * _weight(low, best, temperature)


@triton.jit
def _load_logits(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Loads a block of logits, with NaN and +inf replaced by -inf so that the bisection terminates."""
    token = start + tl.arange(0, BLOCK)
    logit = tl.load(row + token, token < VOCAB, float("-inf")).to(tl.float32)
    return tl.where(logit < LARGEST_LOGIT, logit, float("-inf"))


@triton.jit
def _weight(logit: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A token's probability relative to the most likely token's."""
    return tl.exp((logit - best) * (1 / temperature))


@triton.jit
def _best_of_block_kernel(
    logits: tl.tensor, table: tl.tensor, lowest_kept: tl.tensor, best_scores: tl.tensor, best_tokens: tl.tensor,
    stride: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    block = tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + row.to(tl.int64) * stride + token, token < VOCAB, float("-inf")).to(tl.float32)
    score = tl.where(score == score, score, float("inf"))  # map NaN to inf, since max would ignore it
    if lowest_kept is not None:
        score = tl.where(score < tl.load(lowest_kept + row), float("-inf"), score)
    temperature = tl.load(table + row * NUM_OPTIONS)
    if temperature > 0:
        first_key = tl.load(table + row * NUM_OPTIONS + 1).to(tl.uint32)
        second_key = tl.load(table + row * NUM_OPTIONS + 2).to(tl.uint32)
        bits = _hash(_hash(token.to(tl.uint32) ^ first_key) ^ second_key)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) / (1 << 23)
        score -= temperature * tl.log(-tl.log(uniform))
    tl.store(best_scores + row * tl.num_programs(1) + block, tl.max(score))
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + tl.argmax(score, 0))


@triton.jit
def _best_of_row_kernel(
    best_scores: tl.tensor, best_tokens: tl.tensor, sampled: tl.tensor,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    block = tl.arange(0, PADDED_BLOCKS)
    scores = tl.load(best_scores + row * BLOCKS + block, block < BLOCKS, float("-inf"))
    best = tl.argmax(scores, 0)
    token = tl.load(best_tokens + row * BLOCKS + best, best < BLOCKS, 0)
    tl.store(sampled + row, tl.where(tl.abs(tl.max(scores)) < float("inf"), token, -1))


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    return x ^ (x >> 15)

"""Gumbel-max sampling: the best token of each piece of the vocabulary, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

PIECE = 4096


def pick(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab = logits.shape
    pieces = triton.cdiv(vocab, PIECE)
    scores = logits.new_empty(rows, pieces, dtype=torch.float32)
    tokens, picked = torch.empty_like(scores, dtype=torch.int32), logits.new_empty(rows, dtype=torch.int32)
    _best_of_piece[(rows, pieces)](logits, settings, scores, tokens, logits.stride(0), vocab, PIECE, num_warps=8)
    _best_of_row[(rows,)](scores, tokens, picked, pieces, triton.next_power_of_2(pieces), vocab, num_warps=1)
    return picked


@triton.jit
def _best_of_piece(
    logits: tl.tensor, settings: tl.tensor, scores: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    VOCAB: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    row, piece = tl.program_id(0), tl.program_id(1)
    token = piece * PIECE + tl.arange(0, PIECE)
    score = tl.load(logits + row.to(tl.int64) * stride + token, token < VOCAB, float("-inf")).to(tl.float32)
    temperature = tl.load(settings + row * 3)
    if temperature > 0:
        first, second = tl.load(settings + row * 3 + 1).to(tl.uint32), tl.load(settings + row * 3 + 2).to(tl.uint32)
        bits = _scramble(_scramble(token.to(tl.uint32) ^ first) ^ second)
        score -= temperature * tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / (1 << 23)))
    tl.store(scores + row * tl.num_programs(1) + piece, tl.max(score))
    tl.store(tokens + row * tl.num_programs(1) + piece, piece * PIECE + tl.argmax(score, 0))


@triton.jit
def _best_of_row(
    scores: tl.tensor, tokens: tl.tensor, picked: tl.tensor,
    PIECES: tl.constexpr, PADDED_PIECES: tl.constexpr, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    row, piece = tl.program_id(0), tl.arange(0, PADDED_PIECES)
    best = tl.argmax(tl.load(scores + row * PIECES + piece, piece < PIECES, float("-inf")), 0)
    # Logits that are not numbers must still give a token inside the vocabulary.
    tl.store(picked + row, tl.minimum(tl.load(tokens + row * PIECES + best, best < PIECES, 0), VOCAB - 1))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    return x ^ (x >> 15)

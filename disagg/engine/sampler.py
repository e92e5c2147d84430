"""Logits to tokens, with no wait for the device.

A draw's noise is a hash of its seed, its position and the token, so it is the same on every rank and in every batch.
"""

import math

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from disagg.engine.batch import to_device
from disagg.engine.step import Draw
from disagg.kernels.interface import Kernels


def sample(kernels: Kernels, logits: Tensor, draws: list[Draw], previous: Tensor) -> Tensor:
    """`previous` holds the last step's tokens, which histories may refer to."""
    biases = [(row, token, amount) for row, draw in enumerate(draws) for token, amount in _biases(draw)]
    penalized = any(draw.history for draw in draws)
    narrowed = [row for row, draw in enumerate(draws) if _narrows(draw)]
    if biases or penalized or narrowed:
        logits = logits.to(torch.float32, copy=True).contiguous()
    if biases:
        rows, tokens, amounts = (to_device(torch.tensor(column), logits.device) for column in zip(*biases, strict=True))
        logits.view(-1).index_add_(0, rows * logits.shape[1] + tokens, amounts.float())
    if penalized:
        _penalize(logits, draws, previous)
    if narrowed:
        rows = to_device(torch.tensor(narrowed), logits.device)
        logits[rows] = _narrow(logits[rows], [draws[row] for row in narrowed])
    # A key below 2^24 is exact as a float, so both columns travel in one tensor. Two keys make 48 bits.
    settings = [(draw.sampling.temperature, *_keys(draw)) for draw in draws]
    return kernels.pick(logits, to_device(torch.tensor(settings, dtype=torch.float32), logits.device))


def resolve(tokens: Tensor, previous: Tensor) -> Tensor:
    """Fills in the tokens that were planned before the previous step had drawn them."""
    return torch.where(tokens < 0, previous[(-1 - tokens).clamp(min=0)], tokens)


def _keys(draw: Draw) -> tuple[int, int]:
    if not draw.sampling.temperature:
        return 0, 0
    name = f"{draw.sampling.seed}/{draw.generated}".encode()
    return xxh32_intdigest(name, 0) >> 8, xxh32_intdigest(name, 1) >> 8


def _narrows(draw: Draw) -> bool:
    wish = draw.sampling
    return wish.temperature > 0 and (wish.top_k > 0 or wish.top_p < 1 or wish.min_p > 0)


def _biases(draw: Draw) -> list[tuple[int, float]]:
    wish = draw.sampling
    return [*wish.logit_bias, *((token, -math.inf) for token in wish.stop_tokens if draw.generated < wish.min_tokens)]


def _penalize(logits: Tensor, draws: list[Draw], previous: Tensor) -> None:
    """All rows at once, as some models ask for a repetition penalty by default."""
    wishes = [(d.sampling.repetition_penalty, d.sampling.frequency_penalty, d.sampling.presence_penalty) for d in draws]
    lengths = [(len(draw.history) // 4, draw.generated) for draw in draws]
    history = torch.frombuffer(bytearray().join(draw.history for draw in draws), dtype=torch.int32)
    history, sizes, penalties = (
        to_device(each, logits.device) for each in (history, torch.tensor(lengths), torch.tensor(wishes).float())
    )
    rows = torch.repeat_interleave(sizes[:, 0].contiguous(), output_size=len(history))
    places, flat = rows * logits.shape[1] + resolve(history, previous), logits.view(-1)
    from_the_end = sizes[:, 0].cumsum(0)[rows] - torch.arange(len(history), device=logits.device)
    counts = torch.zeros_like(flat).index_add_(0, places, (from_the_end <= sizes[rows, 1]).float())[places]
    (repetition, frequency, presence), seen = penalties[rows].T, flat[places]
    repeated = torch.where(seen > 0, seen / repetition, seen * repetition)
    flat[places] = repeated - frequency * counts - presence * counts.clamp(max=1)


def _narrow(logits: Tensor, draws: list[Draw]) -> Tensor:
    """min-p, then top-k, then top-p of what is left, as in vLLM. Each keeps the best token."""
    vocab = logits.shape[1]
    wishes = [(d.sampling.temperature, d.sampling.top_k or vocab, d.sampling.top_p, d.sampling.min_p) for d in draws]
    temperature, top_k, top_p, min_p = to_device(torch.tensor(wishes, dtype=torch.float32), logits.device).T[..., None]
    ranked = logits.topk(min(vocab, max(wish[1] for wish in wishes))).values
    weights = ((ranked - ranked[:, :1]) / temperature).exp()
    kept = (weights >= min_p) & (torch.arange(ranked.shape[1], device=logits.device) < top_k)
    mass = (weights * kept).cumsum(1)
    kept[:, 1:] &= (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p >= 1)
    worst = ranked.gather(1, kept.sum(1, keepdim=True).clamp(min=1) - 1)
    return logits.masked_fill(logits < worst, -math.inf)

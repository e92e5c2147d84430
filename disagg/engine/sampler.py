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
    adjusted = [(row, draw) for row, draw in enumerate(draws) if _adjusts(draw)]
    narrowed = [row for row, draw in enumerate(draws) if _narrows(draw)]
    if adjusted or narrowed:
        logits = logits.to(torch.float32, copy=True)
    for row, draw in adjusted:
        _adjust(logits[row], draw, previous)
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


def _adjusts(draw: Draw) -> bool:
    return bool(draw.history or draw.sampling.logit_bias or draw.generated < draw.sampling.min_tokens)


def _narrows(draw: Draw) -> bool:
    wish = draw.sampling
    return wish.temperature > 0 and (wish.top_k > 0 or wish.top_p < 1 or wish.min_p > 0)


def _adjust(logits: Tensor, draw: Draw, previous: Tensor) -> None:
    wish, device = draw.sampling, logits.device
    biases = list(wish.logit_bias)
    if draw.generated < wish.min_tokens:
        biases += [(token, -math.inf) for token in wish.stop_tokens]
    if biases:
        tokens, amounts = (to_device(torch.tensor(column), device) for column in zip(*biases, strict=True))
        logits.index_add_(0, tokens, amounts.float())
    if draw.history:
        history = resolve(to_device(torch.tensor(draw.history), device), previous)
        seen = logits[history]
        logits[history] = torch.where(seen > 0, seen / wish.repetition_penalty, seen * wish.repetition_penalty)
        generated = history[len(history) - draw.generated :]
        counts = torch.zeros_like(logits).index_add_(0, generated, logits.new_ones(len(generated)))
        logits -= wish.frequency_penalty * counts + wish.presence_penalty * counts.clamp(max=1)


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

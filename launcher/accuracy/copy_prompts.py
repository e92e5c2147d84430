"""Prompts whose continuation depends on all their blocks: random tokens, then the start of a repetition of them.

A trained model goes on copying, sure of each token, for as long as the KV of the original is right.
"""

import random
from math import ceil

NEW_TOKENS = 32
CUE = 12  # after fewer repeated tokens, a model is not yet sure that it is copying
LONG = 1100  # more than one chunk or frame


def copy_prompts(opening: list[int], vocabulary: range, block_size: int, max_model_len: int) -> list[list[int]]:
    """Last blocks that are full, nearly full, half full and nearly empty."""
    block, rng = max(block_size, 16), random.Random(0)
    lengths = [3 * block - 1, 3 * block, 3 * block + 1, 3 * block + block // 2, 4 * block - 3, 4 * block, LONG]
    prompts = []
    for length in lengths:
        length = min(length, max_model_len - NEW_TOKENS)
        pool = [*vocabulary] * ceil(length / len(vocabulary))  # few repeats, as each makes the copy ambiguous
        passage = opening + rng.sample(pool, length - len(opening) - CUE)
        # The first block always draws attention and the last holds the cue. The copy runs across the two before it.
        boundary = max(1, (length - 1) // block - 1) * block
        start = max(len(opening), min(boundary - NEW_TOKENS // 2, len(passage) - NEW_TOKENS) - CUE)
        prompts.append(passage + passage[start : start + CUE])
    return prompts

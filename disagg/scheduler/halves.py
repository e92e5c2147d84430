"""Splits a step into two microbatches for dual-batch overlap. `runner/dual_batch.py` runs them."""

from math import ceil

from disagg.scheduler.plan import Chunk, StepPlan

MIN_SPLIT_TOKENS = 32  # on the busiest rank; each half reads all the weights, so smaller steps lose by splitting


def split_chunks(chunks: tuple[Chunk, ...]) -> tuple[tuple[Chunk, ...], tuple[Chunk, ...]]:
    """Splits the chunks in order. The first half is never the shorter, and the second may be empty."""
    room = ceil(sum(chunk.num_tokens for chunk in chunks) / 2)
    for index, chunk in enumerate(chunks):
        if room <= 0:
            return chunks[:index], chunks[index:]
        length = max(room, 2)  # a one-token part would be treated as a decode
        if chunk.num_tokens - length >= 2:
            first = Chunk(chunk.id, chunk.start, length, sample=False)
            rest = Chunk(chunk.id, first.end, chunk.num_tokens - length, chunk.sample)
            return (*chunks[:index], first), (rest, *chunks[index + 1 :])
        room -= chunk.num_tokens
    return chunks, ()


def half_tokens(plan: StepPlan) -> int | None:
    """The tokens in the longer half, or None if the step must not be split.

    A new sequence may reuse blocks that another prompt fills in this same step. If it has only one token to compute, it
    is ordered before that prompt, and the first half would read KV that the second has yet to write.
    """
    if plan.images and plan.images.uses:  # only a whole batch is given the images' inputs
        return None
    new_ids = {new.id for new in plan.new_sequences}
    if not plan.only_decodes and any(chunk.num_tokens == 1 and chunk.id in new_ids for chunk in plan.chunks):
        return None
    first, _ = split_chunks(plan.chunks_with_drafts)
    return sum(chunk.num_tokens for chunk in first)

"""Speculative decoding: choosing how many draft tokens a step verifies.

Each draft token is one more decode in the batch. Sampling noise depends only on the seed, the position and the token,
so a draft token is accepted exactly when it equals the token sampled there, and the text is unchanged.

A draft needs the sequence's last token, so its step cannot be planned while the previous step runs. Drafts are made
only when their expected gain exceeds that loss and the cost of the larger batch.
"""

from disagg.cache.manager import CacheManager
from disagg.scheduler.cost_model import CostModel, StepLoad
from disagg.scheduler.plan import Chunk
from disagg.scheduler.sequence import Sequence

MAX_SPECULATIVE_ROWS = 64  # the largest batch with drafts; beyond this, extra tokens are no longer nearly free
UNOVERLAPPED_SECONDS = 1e-3  # the CPU time to prepare a step, which normally overlaps the previous step


def choose_drafts(decoding: list[Sequence], max_tokens: int, cost_model: CostModel) -> dict[Sequence, list[int]]:
    """The drafts for a step of at most `max_tokens`. Sequences that get no draft are left out."""
    max_rows = min(MAX_SPECULATIVE_ROWS, max_tokens)
    if len(decoding) >= max_rows:
        return {}
    proposals = [sequence.propose_draft() for sequence in decoding]
    if not any(proposals):
        return {}
    counts = best_draft_lengths(proposals, [len(sequence.token_ids) for sequence in decoding], max_rows, cost_model)
    chosen = zip(decoding, proposals, counts, strict=True)
    return {sequence: [token for token, _ in proposal[:count]] for sequence, proposal, count in chosen if count}


def start_draft(sequence: Sequence, draft: list[int], cache: CacheManager, num_running: int) -> list[Chunk]:
    """A chunk for each draft token. The draft is cut short if there are no blocks to spare."""
    start = len(sequence.token_ids)
    while sequence.blocks.capacity < start + len(draft) and cache.can_append([sequence.blocks], num_running):
        cache.append_block(sequence.blocks)
    sequence.draft = draft[: sequence.blocks.capacity - start]
    sequence.num_valid_draft_tokens = len(sequence.draft)
    return [Chunk(sequence.id, at, 1, True, draft_token=token) for at, token in enumerate(sequence.draft, start)]


def best_draft_lengths(
    proposals: list[list[tuple[int, float]]], lengths: list[int], max_rows: int, cost_model: CostModel
) -> list[int]:
    """The draft length for each decoding sequence that maximizes expected throughput. It is often 0."""
    load = StepLoad(tokens=len(lengths), decode_keys=sum(lengths))
    expected_tokens = float(len(lengths))
    best_rate = expected_tokens / max(cost_model.predict(load), 1e-6)
    counts = [0] * len(lengths)
    best_counts = counts.copy()
    chances = [(chance, index) for index, proposal in enumerate(proposals) for _, chance in proposal]
    for chance, index in sorted(chances, reverse=True)[: max(0, max_rows - len(lengths))]:
        counts[index] += 1
        expected_tokens += chance
        load = StepLoad(load.tokens + 1, load.decode_keys + lengths[index])
        rate = expected_tokens / (cost_model.predict(load) + UNOVERLAPPED_SECONDS)
        if rate > best_rate:
            best_rate, best_counts = rate, counts.copy()
    return best_counts

"""Exact bin packing for items of two sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Bin:
    capacity: int
    limits: Pair  # the most items of each size that it may take


def pack(bins: Sequence[Bin], sizes: Pair, counts: Pair) -> list[Pair] | None:
    """How many items of each size go into each bin, or None if no packing exists. Early bins fill first."""
    if counts[0] * sizes[0] + counts[1] * sizes[1] > sum(each.capacity for each in bins):
        return None
    # Choice n of a bin: how many second items fit beside n first ones.
    choices = [
        [
            min(each.limits[1], (each.capacity - n * sizes[0]) // sizes[1])
            for n in range(min(each.limits[0], each.capacity // sizes[0], counts[0]) + 1)
        ]
        for each in bins
    ]
    # room[k][n]: the most second items that bins k onwards hold beside n first ones. It ends where n cannot fit.
    room = [[0]]
    for beside in reversed(choices):
        after = room[-1]
        best = [-1] * min(len(after) + len(beside) - 1, counts[0] + 1)
        for n, seconds in enumerate(beside):
            span = slice(n, n + len(after))
            pairs = zip(best[span], after, strict=False)
            best[span] = [old if old > rest + seconds else rest + seconds for old, rest in pairs]  # quicker than max()
        room.append(best)
    room.reverse()

    firsts, seconds = counts
    if firsts >= len(room[0]) or room[0][firsts] < seconds:
        return None
    packing = []
    for beside, after in zip(choices, room[1:], strict=True):
        n = max(
            n for n, fit in enumerate(beside) if 0 <= firsts - n < len(after) and fit + after[firsts - n] >= seconds
        )
        packing.append((n, min(beside[n], seconds)))
        firsts, seconds = firsts - n, seconds - packing[-1][1]
    return packing

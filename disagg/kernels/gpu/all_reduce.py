"""An all-reduce for small batches among the GPUs of one host, fused with the RMSNorm that follows it.

Every rank has an inbox that its peers write through CUDA IPC. A program is one warp, and owns one chunk of one token.
It writes the chunk into the peers' inboxes, and polls its own until theirs have arrived. Data travels in 32-bit words
that are never 0, so each word signals its own arrival, and no flags or fences are needed. The reader sets them back
to 0. A rank waits for as long as a peer is dead or frozen, so it never computes with missing data.

A chunk alternates between two halves of the inbox. A peer can write to a half again only two calls later, and to get
there it needs this rank's data for the call in between, which is sent after the half was cleared.

A token's programs wait for each other, and the grid may be larger than the GPU holds at once. So this relies on blocks
starting in the order of their index, with a token's chunks adjacent. GPUs do that, though CUDA does not promise it.

All state is on the device, so the kernel works in CUDA graphs. Calls must not overlap, so use one stream at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from disagg.kernels.gpu.device import PDL, wait_for_previous_kernel

Norm = tuple[Tensor, float]  # the weight [hidden], and epsilon
FOREVER = -1
MIN_CHUNK_WORDS = 256
_WARP = tl.constexpr(32)  # also the most chunks in a token
_ALIGNED_WORDS = tl.constexpr(4)
_SIGN_BIT = tl.constexpr(-(1 << 31))


class InboxLayout(NamedTuple):
    """An inbox is int32 [2, ranks, max_tokens * num_chunks, chunk_words]."""

    num_ranks: int
    max_tokens: int
    token_words: int

    @property
    def chunk_words(self) -> int:
        return max(MIN_CHUNK_WORDS, next_power_of_2(cdiv(self.token_words, _WARP.value)))

    @property
    def num_chunks(self) -> int:
        return cdiv(self.token_words, self.chunk_words)

    @property
    def num_words(self) -> int:
        return 2 * self.num_ranks * self.max_tokens * self.num_chunks * self.chunk_words


class Inboxes:
    """One rank's view of all the ranks' inboxes."""

    def __init__(self, layout: InboxLayout, rank: int, own: Tensor, addresses: list[int]) -> None:
        """`own` is this rank's inbox, filled with zeros. `addresses` says where this process has mapped each rank's."""
        self._layout = layout
        self._rank = rank
        self._own = own
        # Distances in units of 16 bytes tell the compiler that it can use vector stores.
        distances = [(address - own.data_ptr()) // (4 * _ALIGNED_WORDS.value) for address in addresses]
        self._distances = torch.tensor(distances, dtype=torch.int64, device=own.device)
        self._halves = own.new_zeros(layout.max_tokens * layout.num_chunks)  # which half each chunk uses next
        self._squares = own.new_zeros(len(self._halves), _WARP.value)  # each chunk's inbox for the norm's sums

    def all_reduce(self, x: Tensor, norm: Norm | None, two_shot: bool, max_polls: int = FOREVER) -> Tensor:
        """Sums x [tokens, hidden] over the ranks in place. Returns the sum's RMSNorm, or x if there is no `norm`.

        With `two_shot`, one rank sums each chunk and sends the result back, which moves fewer bytes in two hops. Either
        way all ranks get the same numbers. A rank that runs out of `max_polls` gets wrong ones, and spoils the inboxes.
        """
        layout = self._layout
        out = torch.empty_like(x) if norm else x
        _all_reduce_kernel[(layout.num_chunks, len(x))](
            x, out, *(norm or (None, 0.0)), self._own, self._distances, self._halves, self._squares, self._rank,
            int(two_shot), max_polls, layout.num_ranks, next_power_of_2(layout.num_ranks), len(self._halves),
            layout.num_chunks, layout.chunk_words, x.shape[1], 4 // x.itemsize, num_warps=1, **PDL,
        )  # fmt: skip
        return out

    def is_empty(self) -> bool:
        """Whether this rank has read all that was sent to it. Ask only while no rank is in a call."""
        return not (self._own.any() or self._squares.any())


@triton.jit(do_not_specialize=["rank", "two_shot", "max_polls"])
def _all_reduce_kernel(
    x: tl.tensor, out: tl.tensor, gain: tl.tensor, eps: tl.tensor, inbox: tl.tensor, distances: tl.tensor,
    halves: tl.tensor, squares: tl.tensor, rank: tl.tensor, two_shot: tl.tensor, max_polls: tl.tensor,
    RANKS: tl.constexpr, PADDED_RANKS: tl.constexpr, MAX_CHUNKS: tl.constexpr, CHUNKS: tl.constexpr,
    WORDS: tl.constexpr, SIZE: tl.constexpr, PER_WORD: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    part, token = tl.program_id(0), tl.program_id(1)
    chunk = token * CHUNKS + part
    peer = tl.arange(0, PADDED_RANKS)[:, None]
    word = tl.arange(0, WORDS)[None, :]
    column = part * WORDS * PER_WORD + tl.arange(0, WORDS * PER_WORD)
    is_word = (peer < RANKS) & (part * WORDS + word < SIZE // PER_WORD)
    peer_inboxes = inbox + tl.load(distances + peer, peer < RANKS, 0) * _ALIGNED_WORDS
    if gain is not None:
        gains = tl.load(gain + column, column < SIZE, 0.0).to(tl.float32)
    wait_for_previous_kernel()

    half = tl.load(halves + chunk)
    outgoing = peer_inboxes + ((half * RANKS + rank) * MAX_CHUNKS + chunk) * WORDS + word
    incoming = inbox + ((half * RANKS + peer) * MAX_CHUNKS + chunk) * WORDS + word
    owner = tl.where(two_shot != 0, chunk % RANKS, rank)  # the rank that sums the chunk for this one
    values = tl.load(x + token * SIZE + column, column < SIZE, 0.0)
    _send(outgoing, _to_words(values)[None, :], is_word & ((two_shot == 0) | (peer == owner)))
    words = _receive(incoming, is_word & ((owner == rank) | (peer == owner)), max_polls)
    total = _sum_over_ranks(words, DTYPE).to(DTYPE)
    if (two_shot != 0) & (owner == rank):
        _send(outgoing, _to_words(total)[None, :], is_word & (peer != rank))
    tl.store(halves + chunk, 1 - half)
    tl.store(x + token * SIZE + column, total, column < SIZE)

    if gain is not None:
        numbers = total.to(tl.float32)
        square_sum = tl.sum(numbers * numbers)
        if CHUNKS > 1:  # a token's programs exchange their sums in the same way, within this GPU
            other = tl.arange(0, _WARP)
            own_sum = square_sum.to(tl.int32, bitcast=True)
            _send(squares + (token * CHUNKS + other) * _WARP + part, own_sum, other < CHUNKS)
            sums = _receive(squares + chunk * _WARP + other, other < CHUNKS, max_polls)
            square_sum = tl.sum(sums.to(tl.float32, bitcast=True))
        tl.store(out + token * SIZE + column, numbers * tl.rsqrt(square_sum / SIZE + eps) * gains, column < SIZE)


@triton.jit
def _send(pointers: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    """Flips the sign bit, so that only a negative zero would become 0. That is sent as a positive zero."""
    tl.store(pointers, tl.where(words == _SIGN_BIT, 0, words) ^ _SIGN_BIT, mask, cache_modifier=".wt")


@triton.jit
def _receive(pointers: tl.tensor, mask: tl.tensor, max_polls: tl.tensor) -> tl.tensor:
    """Waits for every word, and clears it. Those outside the mask are returned as 0."""
    words = tl.load(pointers, mask, _SIGN_BIT, volatile=True)
    polls_left = max_polls
    while (tl.max((words == 0).to(tl.int32)) != 0) & (polls_left != 0):
        words = tl.load(pointers, mask, _SIGN_BIT, volatile=True)
        polls_left -= (polls_left > 0).to(tl.int32)  # FOREVER never counts down
    tl.store(pointers, 0, mask)
    return words ^ _SIGN_BIT


@triton.jit
def _to_words(values: tl.tensor) -> tl.tensor:
    if values.dtype.is_fp32():
        words = values.to(tl.int32, bitcast=True)
    else:
        low, high = tl.split(tl.reshape(values.to(tl.uint16, bitcast=True), (values.shape[0] // 2, 2)))
        words = low.to(tl.int32) | high.to(tl.int32) << 16
    return words


@triton.jit
def _sum_over_ranks(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """int32 [ranks, words] -> float32 [numbers]"""
    if DTYPE.is_fp32():
        total = tl.sum(words.to(tl.float32, bitcast=True), 0)
    else:
        low = words.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (words >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        total = tl.interleave(tl.sum(low, 0), tl.sum(high, 0))
    return total

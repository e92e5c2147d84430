"""KV cache groups. Layers with the same kind of cache form a group, with its own tensor, block pool and block tables.

A group knows what differs between kinds of cache: sizes, which blocks a sequence needs, and what a hand-off moves. So
the scheduler need not know the kinds, and the planner and the engine compute sizes with the same code.

In every group, entry i of a block table covers the tokens from i * block_size on. A sliding window or a recurrent state
needs only recent tokens, so there several entries may share one block, and early entries are freed.

A group's block size is the engine's, or for a window a divisor of it. Prefix hits are whole blocks of the engine's.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

from disagg.settings import EngineSettings
from kv_transfer.layout import KVLayout
from topology.errors import Refused

TYPICAL_LENGTH = 4096  # memory is divided so that all groups fill up together with sequences of this length
# When memory is tight, windows and state shrink so that max_model_len fits in full attention. For each block that full
# attention has beyond that length, they regain their share of this many blocks.
CATCH_UP = 16
MAX_WINDOW_CHUNK = 4096  # a window layer must hold a whole prefill chunk, and longer chunks are no faster
# A sequence holds a few blocks however short the window is, so large blocks would be mostly empty.
MIN_WINDOW_BLOCK = 16
# A chat's next turn repeats this prompt, but its template may rewrite the last few tokens.
REWRITTEN_TOKENS = 8


@dataclass(frozen=True)
class AttentionSpec:
    """What an attention layer caches for each token."""

    parts: int  # vectors for each head: 2 for K and V, 1 for a latent
    num_heads: int  # over all ranks
    dim: int
    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    ratio: int = 1  # this many tokens are pooled into each entry
    is_exact: bool = False  # it keeps the model's dtype, whatever the KV cache's is
    rotated_dim: int = 0  # the RoPE part at the end of an MLA latent, which an fp8 cache keeps in bfloat16
    is_hidden_state: bool = False  # not KV, but a drafter's input, of which a sequence keeps the last
    whole_tokens: int = 0  # an image of up to this many tokens attends both ways, so one chunk must hold it

    @property
    def shares_prefixes(self) -> bool:
        """Whether a GPU reads a prefix once for all the decodes that share it.

        A window soon leaves the prefix behind, and one MLA decode already has enough heads to fill a tile.
        """
        return self.parts == 2 and self.ratio == 1 and not self.window


@dataclass(frozen=True)
class CompositeSpec:
    """The layer has several caches, each in the group of its kind."""

    caches: tuple[AttentionSpec, ...]


@dataclass(frozen=True)
class StateSpec:
    """What a recurrent layer keeps for each sequence: a float32 matrix for each head."""

    num_heads: int  # over all ranks
    rows: int
    dim: int


@dataclass(frozen=True)
class SharedKVSpec:
    """The layer caches nothing, and attends to an earlier layer's KV."""

    layer: int


CacheSpec = AttentionSpec | CompositeSpec | StateSpec | SharedKVSpec


def caches_of(spec: CacheSpec) -> Sequence[AttentionSpec | StateSpec]:
    """The caches that a layer writes to."""
    if isinstance(spec, CompositeSpec):
        return spec.caches
    return () if isinstance(spec, SharedKVSpec) else (spec,)


class CacheGroup:
    """Full attention, which needs the KV of every earlier token. The other kinds of group are its subclasses."""

    lookback = 0  # how many earlier tokens a position needs from the cache; 0 means all
    is_recurrent = False  # if true, a sequence updates one block in place, so a token cannot be recomputed
    extra_blocks = 0  # in its pool, beyond its share

    def __init__(self, layers: list[int], layout: KVLayout, block_size: int, block_slots: int) -> None:
        self.layers = layers  # the model's layers that belong to this group
        self.layout = layout
        self.block_size = block_size  # in tokens
        self.block_slots = block_slots  # the slots that a block takes in the cache tensor
        self.block_bytes = layout.token_bytes * block_slots  # on one rank

    def first_needed(self, num_computed: int) -> int:
        """The first entry of its block table that a sequence still needs."""
        return max(0, num_computed - self.lookback) // self.block_size if self.lookback else 0

    def snapshot_entries(self, snapshots: Sequence[int]) -> set[int]:
        """The block table entries that a window or a state needs to resume at these token positions."""
        return {entry for each in snapshots for entry in range(self.first_needed(each), each // self.block_size)}

    def assign_blocks(self, entries: range, snapshots: Sequence[int]) -> Sequence[int]:
        """Maps a prompt's new block table entries to new blocks, which are numbered from 0.

        `snapshots` are token positions at which a later prompt may resume. The ring never overwrites their blocks.
        """
        return range(len(entries))

    def peak_blocks(self, num_tokens: int) -> int:
        """The most blocks that a sequence of this length ever holds."""
        return ceil(num_tokens / self.block_size)

    def typical_blocks(self, num_tokens: int) -> int:
        """The blocks that a sequence of this length takes while it decodes, including its share of the prefix cache."""
        return ceil(num_tokens / self.block_size)

    def transfer_start(self, num_cached: int, num_tokens: int) -> int:
        """The first slot that a hand-off moves, if the receiver's prefix cache has `num_cached` tokens."""
        return num_cached

    def transfer_end(self, num_computed: int, is_whole_prompt: bool) -> int:
        """The end of the slots that are final, and so may be sent."""
        return num_computed

    def transfer_blocks(self, block_table: bytes) -> bytes:
        """The block table that `transfer_start` and `transfer_end` refer to."""
        return block_table

    def _assign_ring(self, entries: range, snapshots: Sequence[int], ring_size: int) -> list[int]:
        """Entries that a snapshot needs get blocks of their own. The others cycle through a ring buffer of blocks."""
        kept = self.snapshot_entries(snapshots)
        in_ring = [entry for entry in entries if entry not in kept]
        blocks = {entry: index % ring_size for index, entry in enumerate(in_ring)}
        own_blocks = iter(range(min(ring_size, len(in_ring)), len(entries)))
        return [blocks[entry] if entry in blocks else next(own_blocks) for entry in entries]


class WindowGroup(CacheGroup):
    def __init__(self, layers: list[int], layout: KVLayout, block_size: int, window: int, max_chunk: int) -> None:
        super().__init__(layers, layout, block_size, block_size)
        self.lookback = window  # one token more than attention needs, so that the last token can be recomputed
        self._window_blocks = ceil(window / block_size) + 1
        self._ring_size = ceil((window + max_chunk) / block_size) + 1

    def assign_blocks(self, entries: range, snapshots: Sequence[int]) -> Sequence[int]:
        return self._assign_ring(entries, snapshots, self._ring_size)

    def peak_blocks(self, num_tokens: int) -> int:
        """The ring buffer, plus one window each for a prefix hit and two snapshots."""
        return min(super().peak_blocks(num_tokens), self._ring_size + 3 * self._window_blocks)

    def typical_blocks(self, num_tokens: int) -> int:
        return min(super().typical_blocks(num_tokens), self._window_blocks + 1)

    def transfer_start(self, num_cached: int, num_tokens: int) -> int:
        return max(0, num_tokens - self.lookback)


class PooledGroup(CacheGroup):
    """Full attention with one slot for every `ratio` tokens. The slot is in the block of the last of those tokens."""

    def __init__(self, layers: list[int], layout: KVLayout, block_size: int, ratio: int) -> None:
        if block_size % ratio and ratio % block_size:
            raise Refused(
                f"A block size of {block_size} does not fit this model, which pools {ratio} tokens into one entry. "
                f"Use a divisor or a multiple of {ratio}."
            )
        super().__init__(layers, layout, block_size, block_slots=ceil(block_size / ratio))
        self._ratio = ratio

    def transfer_start(self, num_cached: int, num_tokens: int) -> int:
        return num_cached // self._ratio

    def transfer_end(self, num_computed: int, is_whole_prompt: bool) -> int:
        return num_computed // self._ratio

    def transfer_blocks(self, block_table: bytes) -> bytes:
        """Only the blocks that hold a pooled slot, followed by the last block so that the table is never empty."""
        step = ceil(self._ratio / self.block_size)
        return array("i", block_table)[step - 1 :: step].tobytes() + block_table[-4:]


class StateGroup(CacheGroup):
    """Recurrent state. A block holds the state after the last token that was computed for its entry."""

    lookback = 1
    is_recurrent = True

    def assign_blocks(self, entries: range, snapshots: Sequence[int]) -> Sequence[int]:
        return self._assign_ring(entries, snapshots, ring_size=1)

    def peak_blocks(self, num_tokens: int) -> int:
        """The running state, plus the states of a prefix hit and two snapshots."""
        return min(super().peak_blocks(num_tokens), 4)

    def typical_blocks(self, num_tokens: int) -> int:
        return 2

    def transfer_start(self, num_cached: int, num_tokens: int) -> int:
        return 0

    def transfer_end(self, num_computed: int, is_whole_prompt: bool) -> int:
        return self.block_slots if is_whole_prompt else 0

    def transfer_blocks(self, block_table: bytes) -> bytes:
        return block_table[-4:]


class CacheGroups:
    """All of a model's groups, in the order of their first layers.

    `num_blocks` always counts the blocks of a full-attention group. The other groups' sizes follow from it.
    """

    def __init__(
        self, specs: Sequence[CacheSpec], settings: EngineSettings, stage_starts: Sequence[int] = (0,)
    ) -> None:
        """`specs` has an entry for each of the model's layers, and `stage_starts` each pipeline stage's first layer."""
        self._stage_starts = stage_starts
        self.block_size = settings.block_size
        self.max_chunk_tokens = settings.max_num_batched_tokens
        if any(isinstance(cache, AttentionSpec) and cache.window for spec in specs for cache in caches_of(spec)):
            self.max_chunk_tokens = min(self.max_chunk_tokens, MAX_WINDOW_CHUNK)
        self._whole_tokens = max((spec.whole_tokens for spec in specs if isinstance(spec, AttentionSpec)), default=0)
        self._typical_length = min(TYPICAL_LENGTH, settings.max_model_len)
        self._context_blocks = ceil(settings.max_model_len / self.block_size)

        layers_by_spec: dict[AttentionSpec | StateSpec, list[int]] = {}
        # For each cache of each layer: its group, and its index among that group's layers.
        self.cache_locations: list[list[tuple[int, int]]] = []
        for layer, spec in enumerate(specs):
            self.cache_locations.append(self.cache_locations[spec.layer] if isinstance(spec, SharedKVSpec) else [])
            for cache in caches_of(spec):
                layers = layers_by_spec.setdefault(cache, [])
                self.cache_locations[layer].append((list(layers_by_spec).index(cache), len(layers)))
                layers.append(layer)
        # Routers track full attention's blocks. If the model has none a window's, which then keep the engine's size.
        has_full_attention = any(isinstance(spec, AttentionSpec) and not spec.window for spec in layers_by_spec)
        self._window_block_size = _window_block_size(self.block_size) if has_full_attention else self.block_size
        self._groups = [self._new_group(spec, layers, settings) for spec, layers in layers_by_spec.items()]
        self.block_sizes = tuple(group.block_size for group in self)
        self.sharing_groups = [  # see scheduler/shared_prefixes.py
            index
            for index, spec in enumerate(layers_by_spec)
            if settings.device == "cuda" and settings.prefix_caching
            if isinstance(spec, AttentionSpec) and spec.shares_prefixes
        ]
        self.has_state = any(group.is_recurrent for group in self)
        # Beside full attention, routers track the group whose snapshots are rarest: a state, or the longest window.
        rarest = max(self, key=lambda group: (group.is_recurrent, group.lookback))
        self.snapshot_group = self._groups.index(rarest) if has_full_attention and rarest.lookback else None

    def __iter__(self) -> Iterator[CacheGroup]:
        return iter(self._groups)

    def __getitem__(self, index: int) -> CacheGroup:
        return self._groups[index]

    def pool_sizes(self, num_blocks: int) -> list[int]:
        """The number of blocks in each group's pool. One sequence of `num_blocks` blocks always fits."""
        typical_full_blocks = ceil(self._typical_length / self.block_size)
        num_spare = num_blocks - self._context_blocks
        share = num_blocks if num_spare < 0 else min(num_blocks, CATCH_UP * num_spare)
        return [
            max(
                share * group.typical_blocks(self._typical_length) // typical_full_blocks,
                group.peak_blocks(num_blocks * self.block_size),
            )
            + group.extra_blocks
            for group in self
        ]

    def host_pool_sizes(self, num_bytes: int, slot_bytes: Sequence[int]) -> list[int]:
        """The slots of each group in a host cache, or [] if it is too small. No scheduler option changes them."""
        # Besides its last window or state, a conversation leaves the snapshot near the end of its prompt.
        shares = [group.typical_blocks(self._typical_length) * (2 if group.lookback else 1) for group in self]
        sequence_bytes = sum(share * size for share, size in zip(shares, slot_bytes, strict=True))
        sizes = [num_bytes * share // sequence_bytes for share in shares]
        return sizes if all(sizes) else []

    def sequence_bytes(self, num_tokens: int) -> int:
        """The size, on one rank, of the smallest cache that holds a sequence of this length."""
        num_blocks = ceil(num_tokens / self.block_size)
        return min(self._cache_bytes(num_blocks), self._cache_bytes(max(num_blocks, self._context_blocks)))

    def blocks_within(self, num_bytes: int) -> int:
        # The cache's size drops where max_model_len first fits, and increases on either side of that point.
        fewest = self._context_blocks if self._cache_bytes(self._context_blocks) <= num_bytes else 0
        candidates = range(fewest + 1, fewest + num_bytes + 1)  # no block takes less than a byte
        return fewest + bisect_right(candidates, num_bytes, key=self._cache_bytes)

    def tokens_within(self, num_bytes: int) -> int:
        return self.blocks_within(num_bytes) * self.block_size

    def resume_point(self, num_tokens: int) -> int:
        """Where the prefix hit of this conversation's next turn is expected to end."""
        return max(0, num_tokens - REWRITTEN_TOKENS) // self.block_size * self.block_size

    def transfer_starts(self, num_cached: int, num_tokens: int) -> tuple[int, ...]:
        return tuple(group.transfer_start(num_cached, num_tokens) for group in self)

    def transfer_ends(self, num_computed: int, is_whole_prompt: bool = True) -> tuple[int, ...]:
        return tuple(group.transfer_end(num_computed, is_whole_prompt) for group in self)

    def transfer_blocks(self, block_tables: Sequence[bytes]) -> tuple[bytes, ...]:
        return tuple(group.transfer_blocks(table) for group, table in zip(self, block_tables, strict=True))

    def _cache_bytes(self, num_blocks: int) -> int:
        return sum(size * group.block_bytes for group, size in zip(self, self.pool_sizes(num_blocks), strict=True))

    def _new_group(self, spec: AttentionSpec | StateSpec, layers: list[int], settings: EngineSettings) -> CacheGroup:
        stage_starts = tuple(bisect_left(layers, start) for start in self._stage_starts)
        if isinstance(spec, StateSpec):
            layout = KVLayout(len(layers), 1, spec.num_heads, spec.dim, "float32", settings.tp, stage_starts)
            return StateGroup(layers, layout, self.block_size, block_slots=spec.rows)
        dtype = settings.dtype if spec.is_exact else settings.kv_cache_dtype
        shape = (len(layers), spec.parts, spec.num_heads, spec.dim)
        layout = KVLayout(*shape, dtype, settings.tp, stage_starts, spec.rotated_dim)
        if spec.ratio > 1:
            return PooledGroup(layers, layout, self.block_size, spec.ratio)
        if spec.window:
            max_chunk = max(self.max_chunk_tokens, self._whole_tokens)
            group = WindowGroup(layers, layout, self._window_block_size, spec.window, max_chunk)
            if spec.is_hidden_state:  # it is small, and must not be what limits a batch of short sequences
                group.extra_blocks = settings.max_num_seqs * group.typical_blocks(settings.max_model_len)
            return group
        return CacheGroup(layers, layout, self.block_size, self.block_size)


def _window_block_size(block_size: int) -> int:
    """The smallest divisor of the engine's block size that is not too small."""
    return next((size for size in range(MIN_WINDOW_BLOCK, block_size) if block_size % size == 0), block_size)

"""A prompt, and the block hashes under which the prefix cache keeps its KV. Routers and engines both use these."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import chain

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from disagg.images import Image
from disagg.lru import LruCache

TOKEN_BYTES = 4  # token ids are int32
HASHES_AT_ONCE = 128  # a lookup stops at its first miss, so it hashes only this many blocks ahead
HASH_BYTES = 32
SHORT_HASH_BYTES = 7

# A conversation's next turn repeats its blocks, so each process memoizes runs of HASHES_AT_ONCE hashes. A key includes
# the run's parent hash, so other tenants and other weights never hit it.
_recent_runs = LruCache(48 << 20)


class Prompt(Struct, frozen=True, array_like=True, dict=True):
    """Everything that a sequence's KV depends on.

    Every field besides `data` and `images` is an extra hash key: prompts share cached blocks only if all such fields
    are equal. An image is a key of the block in which it starts, so the blocks before it can still be shared.
    """

    data: bytes  # the token ids
    cache_salt: str = ""  # differs between tenants
    weights: str = ""  # the fingerprint of the weights that compute it
    images: tuple[Image, ...] = ()  # in order
    adapter: str = ""  # the digest of its LoRA adapter

    def __len__(self) -> int:
        return len(self.data) // TOKEN_BYTES

    @property
    def token_ids(self) -> memoryview:
        return memoryview(self.data).cast("i")

    @property
    def num_bytes(self) -> int:
        """The memory that it takes in a router, where its short hashes are about as large as its tokens."""
        return 2 * len(self.data)

    @property
    def root_hash(self) -> bytes:
        """The parent of the first block's hash."""
        return sha256(msgspec.msgpack.encode(replace(self, data=b"", images=()))).digest()

    def short_hashes(self, block_size: int, generated: "array[int]", weights: str) -> list[int]:
        """The short hash of each full block of the prompt and `generated`, on an engine that has these weights.

        The prompt's own hashes are computed once, and shared by all of a request's choices and attempts.
        """
        if (block_size, weights) not in self._known_hashes:
            root = replace(self, weights=weights).root_hash
            hashes = _hash_blocks(root, self.data, block_size, 0, _image_keys(self.images, block_size))
            self._known_hashes[block_size, weights] = _shorten(hashes), hashes[-HASH_BYTES:] or root
        known, parent = self._known_hashes[block_size, weights]
        if not generated:
            return known
        rest = self.data[len(known) * block_size * TOKEN_BYTES :] + generated.tobytes()
        return known + _shorten(
            _hash_blocks(parent, rest, block_size, len(known), _image_keys(self.images, block_size))
        )

    @cached_property
    def _known_hashes(self) -> dict[tuple[int, str], tuple[list[int], bytes]]:
        """By block size and weights: the short hashes, and the last hash in full."""
        return {}


class BlockHashes:
    """The hash of each full block of a growing sequence, computed on demand.

    Two hashes are equal exactly when the root hashes, and all tokens and images up to the end of the block, are equal.
    """

    def __init__(
        self, root_hash: bytes, token_ids: "array[int]", block_size: int, images: Sequence[Image] = ()
    ) -> None:
        self.root_hash = root_hash
        self._images = images
        self._image_keys = _image_keys(images, block_size)
        self._token_ids = token_ids
        self._block_size = block_size
        self._hashes: list[bytes] = []
        self._other_sizes: dict[int, BlockHashes] = {}

    def in_blocks_of(self, block_size: int) -> "BlockHashes":
        """The hashes of the same tokens for a cache group, whose blocks may be smaller than the engine's."""
        if block_size == self._block_size:
            return self
        if block_size not in self._other_sizes:
            self._other_sizes[block_size] = BlockHashes(self.root_hash, self._token_ids, block_size, self._images)
        return self._other_sizes[block_size]

    def __getitem__(self, block: int) -> bytes:
        return self.between(block, block + 1)[0]

    def between(self, start: int, end: int) -> list[bytes]:
        hashes, size = self._hashes, self._block_size
        if end > len(hashes):
            new = self._token_ids[len(hashes) * size : end * size]
            parent = hashes[-1] if hashes else self.root_hash
            joined = _hash_blocks(parent, new.tobytes(), size, len(hashes), self._image_keys)
            hashes += np.frombuffer(joined, f"V{HASH_BYTES}").tolist()  # as bytes objects
        return hashes[start:end]

    def num_full_blocks(self, num_tokens: int) -> int:
        return min(num_tokens, len(self._token_ids)) // self._block_size

    def up_to(self, num_tokens: int) -> Iterator[bytes]:
        """The hashes of the full blocks within the first `num_tokens`."""
        end = self.num_full_blocks(num_tokens)
        starts = range(0, end, HASHES_AT_ONCE)
        return chain.from_iterable(self.between(start, min(start + HASHES_AT_ONCE, end)) for start in starts)


def short_hash(block_hash: bytes) -> int:
    """56 bits of a block hash, for uses such as routing, where a collision cannot cause a wrong answer."""
    return int.from_bytes(block_hash[:SHORT_HASH_BYTES], "little")


def _shorten(hashes: bytes) -> list[int]:
    """`short_hash` of each of the concatenated hashes."""
    first_words = np.frombuffer(hashes, "<u8")[:: HASH_BYTES // 8]
    short: list[int] = (first_words & ((1 << 8 * SHORT_HASH_BYTES) - 1)).tolist()
    return short


def _image_keys(images: Sequence[Image], block_size: int) -> dict[int, bytes]:
    """The extra hash key of each block in which an image starts, by the block's index."""
    keys: dict[int, bytes] = {}
    for image in images:
        block = image.start // block_size
        keys[block] = keys.get(block, b"") + image.start.to_bytes(TOKEN_BYTES) + image.digest
    return keys


def _hash_blocks(parent: bytes, token_ids: bytes, block_size: int, first_block: int, keys: dict[int, bytes]) -> bytes:
    """A hash for each full block, concatenated. `first_block` is the index of the first one in its sequence."""
    block_bytes = block_size * TOKEN_BYTES
    parts, start = [], first_block
    for block, key in keys.items():
        if first_block <= block < first_block + len(token_ids) // block_bytes:
            before = token_ids[(start - first_block) * block_bytes : (block - first_block) * block_bytes]
            parts.append(_hash_text_blocks(parent, before, block_size, start))
            parent, start = sha256(b"image" + (parts[-1][-HASH_BYTES:] or parent) + key).digest(), block
    return b"".join(
        [*parts, _hash_text_blocks(parent, token_ids[(start - first_block) * block_bytes :], block_size, start)]
    )


def _hash_text_blocks(parent: bytes, token_ids: bytes, block_size: int, first_block: int) -> bytes:
    """`_hash_blocks` for blocks that have no extra keys."""
    block_bytes = block_size * TOKEN_BYTES
    run_bytes = HASHES_AT_ONCE * block_bytes
    runs = []
    for start in range(-(first_block % HASHES_AT_ONCE) * block_bytes, len(token_ids), run_bytes):
        run = token_ids[max(start, 0) : start + run_bytes]
        is_whole = len(run) == run_bytes
        hashes = _recent_runs.get((parent, run)) if is_whole else None
        if hashes is None:
            hashes = _hash_chain(parent, run, block_bytes)
            if is_whole:
                _recent_runs.put((parent, run), hashes)
        runs.append(hashes)
        parent = hashes[-HASH_BYTES:]
    return b"".join(runs)


def _hash_chain(parent: bytes, token_ids: bytes, block_bytes: int) -> bytes:
    """Each block's hash covers its tokens and the hash before it."""
    ends = range(block_bytes, len(token_ids) + 1, block_bytes)
    return b"".join([parent := sha256(parent + token_ids[end - block_bytes : end]).digest() for end in ends])

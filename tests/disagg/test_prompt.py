"""Block hashes, as a router and an engine compute them."""

from array import array
from hashlib import sha256

import pytest
from msgspec.structs import replace

from disagg.images import Image
from disagg.prompt import HASHES_AT_ONCE, BlockHashes, Prompt, short_hash

TOKENS = array("i", range(16 * (2 * HASHES_AT_ONCE + 3) + 5))
PROMPT = Prompt(TOKENS.tobytes(), "salt", "weights")


def on_engine(prompt):
    return list(map(short_hash, BlockHashes(prompt.root_hash, TOKENS, 16).up_to(len(TOKENS))))


@pytest.mark.parametrize("length", [3, 100, len(TOKENS)])
def test_a_router_and_an_engine_hash_a_resumed_sequence_alike(length):
    in_router = Prompt(TOKENS[:length].tobytes(), "salt")
    for weights in ("weights", "other weights"):
        hashes = in_router.short_hashes(16, TOKENS[length:], weights)
        assert hashes == on_engine(replace(PROMPT, weights=weights)) and len(set(hashes)) == len(TOKENS) // 16


@pytest.mark.parametrize(
    "change", [dict(cache_salt="other"), dict(weights="other"), dict(cache_salt="saltw", weights="eights")]
)
def test_other_tenants_and_other_weights_share_no_block(change):
    assert set(on_engine(PROMPT)).isdisjoint(on_engine(replace(PROMPT, **change)))


@pytest.mark.parametrize("block_size", [4, 16])
def test_memoized_hashes_are_the_plain_chain_however_they_are_asked_for(block_size):
    """Caches on disk are keyed by these values."""
    parent, expected = PROMPT.root_hash, []
    for start in range(0, len(TOKENS) - block_size + 1, block_size):
        expected.append(parent := sha256(parent + TOKENS[start : start + block_size].tobytes()).digest())
    for first_end in (0, 5, HASHES_AT_ONCE, HASHES_AT_ONCE + 1):
        hashes = BlockHashes(PROMPT.root_hash, TOKENS, block_size)
        assert hashes.between(0, first_end) + hashes.between(first_end, len(expected)) == expected


def test_only_the_same_salt_skips_the_blocks_that_it_has_hashed(monkeypatch):
    calls = []
    monkeypatch.setattr("disagg.prompt.sha256", lambda data: calls.append(data) or sha256(data))

    def cost(length, salt):
        calls.clear()
        Prompt(TOKENS[:length].tobytes(), salt).short_hashes(16, array("i"), "weights")
        return len(calls)

    assert cost(len(TOKENS) - 32, "first") > 2 * HASHES_AT_ONCE
    assert cost(len(TOKENS), "first") < 10
    assert cost(len(TOKENS), "second") > 2 * HASHES_AT_ONCE


@pytest.mark.parametrize("start", [0, 15, 16, 16 * HASHES_AT_ONCE + 3, len(TOKENS) - 7])
def test_an_image_changes_the_hashes_from_its_first_block_on(start):
    def hashes(digest):
        images = (Image(start, 1, digest, 1, 1), Image(start + 1, 1, b"next", 1, 1))
        block_hashes = BlockHashes(PROMPT.root_hash, TOKENS, 32, images).in_blocks_of(16)
        one_by_one = [short_hash(block_hashes[block]) for block in range(len(TOKENS) // 16)]
        in_router = Prompt(TOKENS[: start + 3].tobytes(), "salt", images=images)
        assert in_router.short_hashes(16, TOKENS[start + 3 :], "weights") == one_by_one
        return one_by_one

    for other in (hashes(b"other"), on_engine(PROMPT)):
        assert [block for block, each in enumerate(hashes(b"one")) if each in other] == list(range(start // 16))

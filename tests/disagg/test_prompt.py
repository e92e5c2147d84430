"""Block hashes, as a router and an engine compute them."""

from array import array

import pytest
from msgspec.structs import replace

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

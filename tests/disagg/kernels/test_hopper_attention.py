"""Hopper's prefill kernels. Gluon has no interpreter, so only their division of the work is tested without a GPU."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disagg.kernels import gpu, reference
from disagg.kernels.gpu import dense_attention, hopper
from disagg.kernels.gpu.device import IS_HOPPER
from disagg.kernels.gpu.hopper.launch import MAX_PARTS, count_parts
from disagg.kernels.interface import DenseRule, QueryShape
from disagg.kernels.specs import AttentionOptions
from kv_transfer.tensor import KVTensor
from tests.disagg.kernels.test_kernels import DEVICE, DTYPE, FP8, assert_close, noise, paged

needs_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs an H100 or H200")


@given(st.integers(1, 2000), st.integers(60_000, 1_000_000))
def test_a_long_contexts_programs_nearly_fill_their_waves(num_tiles, num_keys):
    num_programs = (8 + num_tiles) * count_parts(8 + num_tiles, num_keys, 132, MAX_PARTS)
    assert num_programs / (132 * math.ceil(num_programs / 132)) > 0.85


def test_keys_are_not_split_if_that_gains_nothing():
    for num_tiles, num_keys in ((128, 80_000), (512, 80_000), (160, 300)):
        assert count_parts(num_tiles, num_keys, 132, MAX_PARTS) == 1


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (64, 8, 128), (16, 2, 256)])
@pytest.mark.parametrize("num_keys", [128_000, 1_000_000])
def test_partial_results_do_not_grow_with_the_context(heads, kv_heads, dim, num_keys):
    for num_tokens in (100, 1000, 2900, 4096):
        q = torch.empty(num_tokens, heads, dim, dtype=torch.bfloat16, device="meta")
        assert hopper.SpanAttention([q], q, kv_heads, num_keys, 0.1)._partial.nbytes <= 256 << 20


def test_a_short_chunk_is_dense_only_after_a_long_context():
    latents = KVTensor(noise(1, 1, 16, 576), None)
    rule = gpu.prepare_dense(QueryShape(16, 576, DTYPE), latents, 0.1, 2048)
    assert rule.holds(0, 600) and not rule.beats_graph(0, 600, decode_keys=0)
    assert (
        rule.beats_graph(32_000, 128, decode_keys=10**6) and not rule.holds(1000, 128) and not rule.holds(1_000_000, 8)
    )
    assert not DenseRule.of_all([rule, DenseRule()]).holds(32_000, 600)


def test_a_short_chunk_stays_beside_decodes_that_take_as_long():
    rule = DenseRule(range(513, 4097), 64, min_long_pairs=8 << 20, pairs_per_decode_key=100)
    assert rule.beats_graph(80_000, 250, decode_keys=80_000) and not rule.beats_graph(80_000, 250, decode_keys=400_000)
    assert rule.beats_graph(80_000, 600, decode_keys=10**6)


@needs_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dense", [range(0), range(20, 700)], ids=["tiles", "spans"])
@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "block_size"), [(8, 2, 128, 16), (7, 1, 64, 48), (6, 2, 256, 32)])
def test_prefill_is_right_whatever_the_unused_slots_hold(
    monkeypatch, heads, kv_heads, dim, block_size, cache_dtype, dense
):
    monkeypatch.setattr(hopper.launch, "MAX_PARTS", 3)  # so that a part has several steps
    for spans in ([(1701, 37)], [(0, 5), (3, 300), (1003, 77), (127, 2)], [(900, 600)]):
        shape = QueryShape(heads, dim, DTYPE)
        tile = gpu.tile_tokens(shape, KVTensor(noise(2, kv_heads, 1, dim), None))
        batch, slots = paged(spans, block_size, tile, dense, target_splits=16)
        metadata, cache = batch.attention[0], KVTensor.quantize(noise(2, kv_heads, slots, dim), cache_dtype)
        q, options = noise(sum(length for _, length in spans), heads, dim), AttentionOptions(dim**-0.5, dim)
        k, v = cache.read(batch.slot_mappings[0]).dequantize(DTYPE).transpose(1, 2)
        expected = reference.attention((q.float(), None, None), cache, metadata, options)

        is_unused = torch.ones(slots, dtype=torch.bool, device=DEVICE)
        for span, blocks in zip(metadata.spans, metadata.blocks, strict=True):
            positions = torch.arange(span.position + span.length, device=DEVICE)
            is_unused[blocks[positions // block_size] * block_size + positions % block_size] = False
        (cache.values if cache.scales is None else cache.scales)[:, :, is_unused] = math.nan
        assert hopper.can_read(q, cache, block_size)
        assert_close(gpu.attention((q, k, v), cache, metadata, options), expected, 0.02)


@needs_hopper
@pytest.mark.gpu
def test_the_portable_kernels_take_over_if_the_check_fails(monkeypatch, caplog):
    monkeypatch.setattr(hopper.SpanAttention, "read_cache", lambda self, *_: self._out.zero_())
    monkeypatch.setattr(hopper, "_is_right", hopper._is_right.__wrapped__)
    batch, slots = paged([(215, 140)], 16, 16, dense=range(20, 200))
    cache, q = KVTensor(noise(2, 2, slots, 128), None), noise(140, 8, 128)
    k, v = cache.read(batch.slot_mappings[0]).values.transpose(1, 2)
    got = dense_attention.dense_attention((q, k, v), cache, batch.attention[0], batch.attention[0].spans[0], 0.1)
    assert_close(
        got, reference.attention((q.float(), None, None), cache, batch.attention[0], AttentionOptions(0.1, 128))
    )
    assert "its result is wrong" in caplog.text

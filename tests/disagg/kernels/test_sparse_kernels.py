"""The Triton kernels of sparse attention and hyper-connections against the torch ones."""

# ruff: noqa: F401  (the fixture is imported)

import math

import pytest
import torch

from disagg.kernels import gpu, reference
from disagg.kernels.gpu import indexer, sparse
from disagg.kernels.specs import AttentionOptions, PagedCache, RowPositions, StreamMixing
from kv_transfer.tensor import KVTensor
from tests.disagg.kernels.test_kernels import DEVICE, DTYPE, FP8, READ_FP8, assert_close, noise, paged, seeded

SPANS = [(0, 1), (255, 1), (1, 3), (126, 3)]


def step(block_size):
    """The rows of SPANS, and a function that makes a cache of noise for them."""
    batch, num_slots = paged(SPANS, block_size, tile_tokens=16)

    def cache(dim, dtype=DTYPE, parts=1, ratio=1, window=0, rotated_dim=0):
        kv = KVTensor.quantize(noise(parts, 1, num_slots // min(ratio, block_size), dim), dtype, rotated_dim)
        return PagedCache(kv, batch.slot_mappings[0], batch.attention[0].block_tables, block_size, ratio, window)

    return RowPositions(batch.inputs.positions, batch.inputs.table_offsets), cache


def real_picks(picks, rows, ratio):
    counts = ((rows.positions + 1) // ratio).tolist()
    return [sorted(row[:count]) for row, count in zip(picks.tolist(), counts, strict=True)]


@pytest.mark.parametrize(("interleaved", "inverse"), [(False, False), (True, False), (True, True)])
def test_rotating_a_part_of_each_head(interleaved, inverse):
    heads, rope = noise(5, 19, 20), (torch.arange(2, 7, device=DEVICE).int(), noise(7, 12).float())
    got, expected = heads.clone(), heads.float()
    gpu.rotate(got[..., -12:], rope, interleaved, inverse)
    reference.rotate(expected[..., -12:], rope, interleaved, inverse)
    assert_close(got, expected)


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8, None])
def test_norm_and_rope_in_place_or_into_a_cache(cache_dtype):
    results = []
    for kernels in (gpu, reference):
        torch.manual_seed(0)
        rows, cache = step(16)
        window = cache(24, cache_dtype, window=8, rotated_dim=8) if cache_dtype else None
        whole = noise(8, 7, 24)
        heads, weight = (whole[:, 2:3], noise(24)) if window else (whole[:, :5], None)
        kernels.norm_and_rotate(heads, weight, 1e-6, (rows.positions, noise(256, 8).float()), window)
        results.append(window.kv.dequantize(torch.float32)[:, :, window.slot_mapping] if window else whole)
    assert_close(*results, 0.03 if cache_dtype == torch.float8_e4m3fn else 0.01)


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(("ratio", "groups", "block_size"), [(4, 2, 16), (4, 2, 2), (128, 1, 16), (128, 1, 256)])
def test_storing_a_tail_and_pooling_it(ratio, groups, block_size, cache_dtype):
    results = []
    for kernels in (gpu, reference):
        torch.manual_seed(0)
        rows, cache = step(block_size)
        tail = cache(24, parts=2 * groups, window=groups * ratio)
        entries = cache(24, cache_dtype, ratio=ratio, rotated_dim=8 * (block_size == 16))
        for tensor in entries.kv.tensors:
            tensor.zero_()
        kernels.store(noise(8, 2 * groups * 24), tail)
        bias, norm, cos_sin = noise(ratio, groups * 24).float(), (noise(24), 1e-6), noise(256, 8).float()
        kernels.compress(tail, entries, rows, bias, norm, cos_sin)
        results.append((tail.kv.values, entries.kv.dequantize(torch.float32)))
    (tail, entries), (expected_tail, expected_entries) = results
    assert tail.equal(expected_tail)
    assert entries.any(-1).sum() == (3 if ratio == 4 else 2)
    assert_close(entries, expected_entries, 0.01 if cache_dtype == DTYPE else 0.03)


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(("ratio", "top_k"), [(1, 100), (4, 7)])
def test_picking_entries(monkeypatch, ratio, top_k, cache_dtype):
    for name, value in dict(TARGET_PROGRAMS=6, SCORES_AT_ONCE=128, MAX_INDEX_SCORES=1, ROW_MULTIPLE=4).items():
        monkeypatch.setattr(indexer, name, value)
    rows, cache = step(16)
    arguments = (noise(8, 20, 24), noise(8, 25)[:, 5:], cache(24, cache_dtype, ratio=ratio), rows, top_k, 256 // ratio)
    got, expected = (real_picks(each.pick_entries(*arguments), rows, ratio) for each in (gpu, reference))
    assert got == expected


@pytest.mark.parametrize("weight", [-1.0, 0.0, math.nan])
def test_of_equal_scores_the_earliest_are_picked(weight):
    """With one negative head, half of the scores are 0, and those are the best. Padding has no numbers."""
    rows, cache = step(16)
    rows, keys, q = RowPositions(*(each[1:2].clone() for each in rows)), cache(16), noise(1, 1, 16)
    (picks,) = gpu.pick_entries(q, q.new_full((1, 1), weight), keys, rows, 9, 256).tolist()
    blocks = keys.block_tables[int(rows.table_offsets) :][:16]
    products = keys.kv.read_blocks(blocks, 16).values[0, 0].float() @ q[0, 0].float()
    assert picks == (torch.where(products <= 0)[0][:9].tolist() if weight < 0 else list(range(9)))


def test_ties_are_picked_across_tiles_beside_better_scores(monkeypatch):
    monkeypatch.setattr(indexer, "SCORES_AT_ONCE", 32)
    rows, cache = step(16)
    rows, keys = RowPositions(*(each[1:2].clone() for each in rows)), cache(16)
    keys.kv.values.round_()  # few distinct scores
    q = torch.eye(16, device=DEVICE, dtype=DTYPE)[None, :1]
    (picks,) = gpu.pick_entries(q, q.new_ones(1, 1), keys, rows, 50, 256).tolist()
    blocks = keys.block_tables[int(rows.table_offsets) :][:16]
    scores = keys.kv.read_blocks(blocks, 16).values[0, 0, :, 0].float().relu()
    assert picks == sorted(scores.argsort(descending=True, stable=True)[:50].tolist())


@pytest.mark.parametrize("cache_dtype", [DTYPE, READ_FP8])
@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "window", "ratio", "top_k", "target_programs"),
    [
        (3, 40, 32, 0, 1, 70, 16),
        (20, 24, 24, 37, 4, 7, 1),
        (3, 24, 24, 37, 128, 0, 16),
        (3, 24, 24, 37, 0, 0, 1),
        (3, 144, 144, 37, 4, 40, 16),
        pytest.param(128, 576, 512, 0, 1, 200, 256, marks=pytest.mark.gpu),
        pytest.param(64, 512, 512, 128, 4, 50, 8, marks=pytest.mark.gpu),
        pytest.param(16, 512, 512, 128, 4, 50, 256, marks=pytest.mark.gpu),
    ],
)
def test_attending_to_a_window_and_picks(
    monkeypatch, heads, dim, value_dim, window, ratio, top_k, target_programs, cache_dtype
):
    monkeypatch.setattr(sparse, "TARGET_PROGRAMS", target_programs)
    rows, cache = step(16)
    picks = None
    if top_k:
        picks = reference.pick_entries(noise(8, 9, 8), noise(8, 9), cache(8, ratio=ratio), rows, top_k, 256)
    rotated_dim = 64 if dim > 64 else 8
    recent = cache(dim, cache_dtype, window=window, rotated_dim=rotated_dim) if window else None
    entries = cache(dim, cache_dtype, ratio=ratio, rotated_dim=rotated_dim) if ratio else None
    sinks = 2 + noise(heads).float() if window else None
    arguments = (noise(8, heads, dim), rows, recent, entries, picks, AttentionOptions(dim**-0.5, value_dim), sinks)
    expected = reference.sparse_attention(*arguments)
    if top_k and cache_dtype == DTYPE:  # reading any other entry would now spoil the result
        is_picked = torch.zeros(entries.kv.values.shape[2], dtype=torch.bool)
        for offset, own in zip(rows.table_offsets.tolist(), real_picks(picks, rows, ratio), strict=True):
            for entry in own:
                block, slot = divmod(entry, 16 // ratio)
                is_picked[int(entries.block_tables[offset + block]) * 16 // ratio + slot] = True
        entries.kv.values[:, :, ~is_picked] = math.nan
    for got, wanted in zip(gpu.sparse_attention(*arguments), expected, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize(("n", "size"), [(4, 1100), (3, 24)])
def test_hyper_connections(n, size):
    streams, output = noise(3, n, size, scale=3), noise(3, size)
    weights = (noise(3, 3, (2 + n) * n, scale=2).float(), noise(3).float(), noise((2 + n) * n).float())
    rest = (StreamMixing(1e-6, 1e-3, 3), (noise(size), 1e-6))
    got, expected = (each.collapse_streams(streams, *weights, *rest) for each in (gpu, reference))
    for part, wanted, tolerance in zip(got, expected, (0.01, 1e-5, 1e-5), strict=True):
        assert_close(part, wanted, tolerance)
    assert_close(*(each.expand_streams(streams, output, *expected[1:]) for each in (gpu, reference)))


@pytest.mark.parametrize("has_picks", [False, True])
def test_a_draft_layer_skips_the_first_entry(has_picks):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    kv = KVTensor(noise(1, 1, 32, 32), None)
    kv.values[:, :, 16] = float("nan")
    cache = PagedCache(kv, ints([0]), ints([1]), 16, window=0 if has_picks else 8, first_entry=1)
    caches = (None, cache, ints([[2, 0, 1, 3]])) if has_picks else (cache, None, None)
    q, rows = noise(1, 2, 32), RowPositions(ints([3]), ints([0]))
    keys = kv.values[0, 0, 17:20].float()
    expected = (0.2 * q.float() @ keys.T).softmax(2) @ keys
    assert_close(gpu.sparse_attention(q, rows, *caches, AttentionOptions(0.2, 32)), expected)

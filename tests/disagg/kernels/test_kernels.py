"""The Triton kernels against the torch ones: on the GPU if there is one, else in Triton's interpreter."""

import itertools
import json
import math
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disagg.kernels import gpu, reference
from disagg.kernels.gpu import dense_attention
from disagg.kernels.gpu.device import HAS_FP8
from disagg.kernels.interface import DenseRule, KeySplit, Penalties, QueryShape, SamplingOptions
from disagg.kernels.specs import (
    GELU,
    SILU,
    Activation,
    AttentionOptions,
    DeltaNetShape,
    PagedCache,
    RowPositions,
)
from disagg.protocol import SamplingParams
from disagg.runner import key_splits
from disagg.runner.batch import BatchBuilder, BatchLayout
from disagg.runner.request_state import RequestStates
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from kv_transfer.tensor import KVTensor
from tests.deployments import ROOT
from tests.local_stack import SETTINGS, replace

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
DTYPE = torch.bfloat16 if CUDA else torch.float16  # the interpreter has no bfloat16
FP8 = pytest.param(torch.float8_e4m3fn, marks=pytest.mark.gpu)  # nor does it round to fp8 as hardware does
# It does read fp8, so a kernel that only reads the cache can be tested there too.
READ_FP8 = pytest.param(torch.float8_e4m3fn, marks=pytest.mark.gpu if CUDA else pytest.mark.slow, id="fp8")
ACTIVATIONS = [SILU, GELU, Activation("swiglu_oai", 1.0), Activation("silu", 1.0)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, DTYPE)


def assert_close(got, expected, tolerance=0.01):
    assert (got.float() - expected.float()).norm() / expected.float().norm() < tolerance


def test_norm():
    x, weight = noise(5, 200)[:, :72], noise(72)
    assert_close(gpu.rms_norm(x, weight, 1e-5), reference.rms_norm(x.float(), weight.float(), 1e-5))


@pytest.mark.parametrize("rows", [1, 5, 40, 300])
@pytest.mark.parametrize(("width", "depth"), [(100, 72), (192, 512)])
def test_linear_layers(rows, width, depth):
    x, weight, residual = noise(rows, depth), noise(2 * width, depth, scale=0.1), noise(rows, 2 * width)
    exact = x.float() @ weight.float().T
    assert_close(gpu.linear(x, weight), exact)
    for each in ACTIVATIONS[: 1 if rows == 300 else None]:
        assert_close(gpu.gated_linear(x, weight, each), reference.gated_linear(x.float(), weight.float(), each), 0.006)
    for keep in (True, False):
        gpu.add_linear(summed := residual.clone(), x, weight, 0.5, keep)
        assert_close(summed, keep * residual.float() + 0.5 * exact)


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(
    ("parts", "dim", "rotated", "normed"),
    [(2, 24, 24, True), (2, 64, 64, False), (1, 40, 8, False), (2, 40, 12, True), (2, 24, 0, False), (0, 24, 24, True)],
)
def test_rotating_and_storing(parts, dim, rotated, normed, cache_dtype):
    qkv, slots = noise(7, 9 + 3 + 3, dim), torch.randperm(32, device=DEVICE)[:7].int()
    positions, cos_sin = torch.arange(3, 10, device=DEVICE).int(), noise(10, rotated).float()
    norms = (noise(dim), noise(dim), 1e-6) if normed else None
    results = []
    for kernels in (gpu, reference):
        cache = KVTensor.quantize(
            torch.ones(parts or 2, 3, 32, dim, device=DEVICE), cache_dtype, rotated * (parts == 1)
        )
        q, k, v = qkv.clone().split([9, 3, 3], 1)
        rope = (positions, cos_sin) if rotated else None
        kernels.rope_and_cache((q, k if parts else None, v if parts == 2 else None), norms, rope, cache, slots)
        results.append((q, cache.dequantize(torch.float32)))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, 0.01 if cache_dtype == DTYPE else 0.03)


@pytest.mark.parametrize("kv_heads", [1, 2, 4, 8])
def test_dense_attention_gets_the_keys_and_values_that_an_fp8_cache_holds(kv_heads):
    """At real head sizes a thread converts several numbers at once, which a compiler has got wrong."""
    qkv = noise(5, 4 + 2 * kv_heads, 128) * torch.logspace(-5, 0, 128, device=DEVICE).to(DTYPE)
    q, k, v = qkv.split([4, kv_heads, kv_heads], 1)
    expected = KVTensor.quantize(torch.stack([k, v]).transpose(1, 2), torch.float8_e4m3fn).dequantize(torch.float32)
    cache = KVTensor.quantize(torch.ones(2, kv_heads, 5, 128, device=DEVICE), torch.float8_e4m3fn)
    gpu.rope_and_cache((q, k, v), None, None, cache, torch.arange(5, device=DEVICE).int())
    assert_close(cache.dequantize(torch.float32), expected)
    assert_close(torch.stack([k, v]).transpose(1, 2), cache.dequantize(torch.float32), 0.004)
    assert (cache.dequantize(torch.float32).isclose(expected, rtol=1e-4, atol=0)).float().mean() > 0.99


def paged(spans, block_size, tile_tokens, dense=range(0), target_splits=8, tables=None):
    """A batch for (start, length) spans whose blocks are scattered, and the number of slots."""
    counts = [-(-(start + length) // block_size) for start, length in spans]
    tables = tables or (torch.randperm(sum(counts)) + 1).int().split(counts)
    chunks = tuple(Chunk(n, *span, False, (tables[n].numpy().tobytes(),)) for n, span in enumerate(spans))
    new = tuple(NewSequence(chunk.id, bytes(4 * chunk.end), chunk.end, SamplingParams(1)) for chunk in chunks)
    states = RequestStates(SETTINGS, (block_size,), torch.device(DEVICE))
    states.update_device(torch.tensor(states.update(StepPlan(chunks, new)), dtype=torch.int32, device=DEVICE))
    decodes = key_splits.Splitter.for_decodes(target_splits, max(1, target_splits // 3))
    builder = BatchBuilder(BatchLayout(states, tile_tokens, decodes, target_splits, dense=DenseRule(dense)), chunks)
    packed = torch.from_numpy(builder.pack(builder.shape, [])).to(DEVICE)
    return builder.view(packed, builder.shape, False, 0), (sum(counts) + 1) * block_size


@pytest.mark.parametrize(("window", "first_key"), [(0, 0), (0, 1), (290, 1)])
def test_a_decodes_drafts_share_tiles_whose_keys_are_split(window, first_key):
    settings, cache = replace(SETTINGS, speculate="ngram"), KVTensor(noise(2, 1, 20 * 16, 32), None)
    chunk = Chunk(0, 285, 1, True, (torch.arange(1, 20).int().numpy().tobytes(),))
    plan = StepPlan((chunk,), (NewSequence(0, bytes(4 * 286), 286, SamplingParams(9)),), num_drafts=5)
    states = RequestStates(settings, (16,), torch.device(DEVICE))
    states.update_device(torch.tensor(states.update(plan), dtype=torch.int32, device=DEVICE))
    decode_tokens = gpu.tile_tokens(QueryShape(4, 32, DTYPE), cache, decode=True)
    decodes = key_splits.Splitter.for_decodes(12, 4)
    builder = BatchBuilder(BatchLayout(states, 16, decodes, 8, decode_tokens), plan.chunks_with_drafts)
    packed = torch.from_numpy(builder.pack(builder.shape, [])).to(DEVICE)
    metadata = replace(builder.view(packed, builder.shape, False, 0).attention[0], first_key=first_key)
    splits = [split for split in map(KeySplit._make, metadata.decode_splits.tolist()) if split.length]
    assert {(split.length, split.num_parts) for split in splits} == {(4, 3), (2, 3)}
    cache.values[1, :, 16] = 100  # so that it shows whether the first key is read
    q, rest = noise(6, 4, 32), (cache, metadata, AttentionOptions(0.2, 32, window))
    assert_close(gpu.attention((q, None, None), *rest), reference.attention((q.float(), None, None), *rest))


@pytest.mark.parametrize("cache_dtype", [DTYPE, READ_FP8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim", "block_size"),
    [
        (9, 3, 64, 64, 16),
        (2, 2, 24, 24, 48),
        (4, 1, 40, 32, 5),
        pytest.param(40, 1, 576, 512, 256, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("window", "has_sinks"), [(0, False), (29, True)])
def test_paged_attention(heads, kv_heads, dim, value_dim, block_size, cache_dtype, window, has_sinks):
    parts, spans = (2 if dim == value_dim else 1), [(0, 1), (200, 1), (0, 70), (137, 45)]
    tile = gpu.tile_tokens(QueryShape(heads, dim, DTYPE), KVTensor(noise(parts, kv_heads, 1, dim), None))
    batch, slots = paged(spans, block_size, tile)
    cache = KVTensor.quantize(noise(parts, kv_heads, slots, dim), cache_dtype, dim - value_dim)
    q = noise(117, heads, dim)
    rest = (cache, batch.attention[0], AttentionOptions(dim**-0.5, value_dim, window))
    sinks = 3 + noise(heads).float() if has_sinks else None
    got, expected = (
        gpu.attention((q, None, None), *rest, sinks),
        reference.attention((q.float(), None, None), *rest, sinks),
    )
    for rows in (slice(0, 1), slice(1, 2), slice(2, None)):
        assert_close(got[rows], expected[rows])


@pytest.mark.skipif(CUDA and not HAS_FP8, reason="needs fp8")
@pytest.mark.parametrize("kernel", ["paged", "sparse"])
def test_faint_weights_on_small_fp8_values_survive_float16(kernel):
    """As in trained models, the first token takes most of the attention, and has almost no value."""
    batch, slots = paged([(299, 1)], 16, 16, target_splits=1)
    metadata, latents = batch.attention[0], 0.02 + noise(1, 1, slots, 32, scale=0.005).float()
    first_slot = int(metadata.block_tables[metadata.spans[0].table_offset]) * 16
    latents[..., first_slot, :16], latents[..., first_slot, 16:] = 0, 0.6
    cache, q = KVTensor.quantize(latents, torch.float8_e4m3fn, 16), torch.ones(1, 1, 32, device=DEVICE)
    options = AttentionOptions(1.0, 16)
    if kernel == "paged":
        got = gpu.attention((q.half(), None, None), cache, metadata, options)
    else:
        entries = PagedCache(cache, batch.slot_mappings[0], metadata.block_tables, 16)
        rows = RowPositions(batch.inputs.positions, batch.inputs.table_offsets)
        got = gpu.sparse_attention(q.half(), rows, None, entries, None, options)
    assert_close(got, reference.attention((q, None, None), cache, metadata, options))


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(("kv_heads", "dim", "window"), [(2, 32, 0), (2, 32, 90), (1, 48, 0)])
def test_a_short_chunk_splits_a_long_context(kv_heads, dim, window, cache_dtype):
    """One of its splits begins inside the chunk, so the first tokens see none of that one's keys."""
    parts, spans = (2 if dim == 32 else 1), [(70, 1), (380, 7), (0, 3)]
    tile = gpu.tile_tokens(QueryShape(4, dim, DTYPE), KVTensor(noise(parts, kv_heads, 1, dim), None))
    with patch.object(key_splits, "MIN_TILE_KEYS", 16):
        batch, slots = paged(spans, 16, tile)
    assert batch.attention[0].prefill_merges[0].tolist() == [1, 7, 0, 8]
    cache, q = KVTensor.quantize(noise(parts, kv_heads, slots, dim), cache_dtype, dim - 32), noise(11, 4, dim)
    rest = (cache, batch.attention[0], AttentionOptions(dim**-0.5, 32, window), 3 + noise(4).float())
    assert_close(gpu.attention((q, None, None), *rest), reference.attention((q.float(), None, None), *rest))


def test_beside_decodes_a_program_takes_several_tiles_of_a_prompt(monkeypatch):
    monkeypatch.setattr(sys.modules["disagg.kernels.gpu.attention"], "num_processors", lambda _: 3)
    batch, slots = paged([(50, 1), (20, 100)], 16, 32, target_splits=1)
    cache, q = KVTensor(noise(2, 2, slots, 16), None), noise(101, 8, 16)
    rest = (cache, batch.attention[0], AttentionOptions(0.25, 16))
    assert_close(gpu.attention((q, None, None), *rest), reference.attention((q.float(), None, None), *rest))


def test_a_sequence_with_more_splits_than_are_merged_at_once():
    with patch.object(key_splits, "MIN_DECODE_KEYS", 16):
        batch, slots = paged([(5, 1), (1999, 1), (300, 1)], 16, 16, target_splits=120)
    assert batch.attention[0].decode_merges[:2, 3].tolist() == [40, 15]
    q, rest = noise(3, 2, 16).float(), (KVTensor(noise(2, 1, slots, 16).float(), None), batch.attention[0])
    options = AttentionOptions(1.0, 16)
    assert_close(
        gpu.attention((q, None, None), *rest, options), reference.attention((q, None, None), *rest, options), 1e-5
    )


@given(st.lists(st.integers(1, 2047), min_size=1, max_size=16), st.integers(1, 512))
def test_decodes_are_split_by_their_lengths(lengths, target_splits):
    batch, _ = paged([(length - 1, 1) for length in lengths], 16, 16, target_splits=target_splits)
    splits = [split for split in map(KeySplit._make, batch.attention[0].decode_splits.tolist()) if split.length]
    parts_of = {split.row: split.num_parts for split in splits}
    assert sorted((each.row, each.part) for each in splits) == [
        (row, part) for row in range(len(lengths)) for part in range(parts_of[row])
    ]
    merges = {row: (first, parts) for row, _, first, parts in batch.attention[0].decode_merges.tolist() if parts}
    assert merges == {
        each.row: (at, each.num_parts) for at, each in enumerate(splits) if each.num_parts > 1 and not each.part
    }
    longest = max(length / parts_of[row] for row, length in enumerate(lengths))
    assert longest <= max(key_splits.MIN_DECODE_KEYS, 5 * sum(lengths) / target_splits)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (DeltaNetShape(12, 40, 2, 4), DTYPE),
        pytest.param(DeltaNetShape(12, 40, 2, 4), torch.float32, marks=pytest.mark.slow),
        pytest.param(DeltaNetShape(128, 128, 2, 4), DTYPE, marks=pytest.mark.gpu),
    ],
)
def test_gated_delta_rule_with_snapshots(shape, dtype):
    heads, spans = 2, [(0, 1), (8, 1), (0, 21), (6, 3), (15, 2), (7, 140)]
    blocks = ([1], [2, 3], [4, 5, 4], [6, 7], [8, 9, 8], [10, *[11] * 9, 12, *[11] * 8])
    batch, _ = paged(spans, 8, 16, tables=[torch.tensor(each, dtype=torch.int32) for each in blocks])
    qkv, gates = noise(168, heads + 1, shape.channels).to(dtype)[:, :heads], noise(168, 8).to(dtype)
    weights = (noise(heads * shape.channels, 1, 4).float(), noise(4).float() - 3, noise(4).float())
    original = noise(heads, 13 * shape.state_rows, shape.value_dim).float()
    states = original.clone(), original.clone()
    got, expected = (
        kernels.gated_delta_rule(qkv, gates, weights, shape, state, batch.attention[0])
        for kernels, state in zip((gpu, reference), states, strict=True)
    )
    assert_close(got, expected, 1e-5 if dtype == torch.float32 else 0.01)
    for block, pair in enumerate(zip(*(state.split(shape.state_rows, 1) for state in states), strict=True)):
        assert_close(*pair)
        assert torch.equal(pair[0], original.split(shape.state_rows, 1)[block]) == (block in (0, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [[(0, 700)], [(9, 1), (0, 513), (0, 100), (0, 1001)]])
def test_dense_attention_at_lengths_between_buckets(spans):
    shape, rows = QueryShape(8, 128, DTYPE), sum(length for _, length in spans)
    cache = KVTensor(noise(2, 2, 4096, 128), None)
    batch, _ = paged(spans, 16, gpu.tile_tokens(shape, cache), gpu.prepare_dense(shape, cache, 0.1, 1024).lengths)
    assert batch.attention[0].dense_prefills
    qkv = gpu.linear(noise(rows, 64), noise(12 * 128, 64, scale=0.1), None, gpu.spare_rows(batch.attention[0]))
    q, k, v = qkv.view(rows, 12, 128).split([8, 2, 2], 1)
    cache.write(batch.slot_mappings[0], KVTensor(torch.stack([k, v]).transpose(1, 2), None))
    rest = (cache, batch.attention[0], AttentionOptions(0.1, 128))
    assert_close(gpu.attention((q, k, v), *rest), reference.attention((q.float(), k, v), *rest))


@pytest.mark.parametrize("cache_dtype", [DTYPE, FP8])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(4, 2, 24), pytest.param(8, 2, 128, marks=pytest.mark.gpu)])
def test_dense_attention_of_later_chunks_in_pieces(monkeypatch, heads, kv_heads, dim, cache_dtype):
    monkeypatch.setattr(dense_attention, "PIECE_BYTES", 100 * 2 * kv_heads * dim * 2)
    batch, slots = paged([(9, 1), (215, 140), (3, 20)], 16, 16, dense=range(20, 200))
    assert len(batch.attention[0].dense_prefills) == 2
    cache = KVTensor.quantize(noise(2, kv_heads, slots, dim), cache_dtype)
    k, v = cache.read(batch.slot_mappings[0]).dequantize(DTYPE).transpose(1, 2)
    q, rest = noise(161, heads, dim), (cache, batch.attention[0], AttentionOptions(dim**-0.5, dim))
    got, expected = gpu.attention((q, k, v), *rest), reference.attention((q.float(), None, None), *rest)
    for span in batch.attention[0].spans:
        assert_close(got[span.rows], expected[span.rows])


@pytest.mark.parametrize("cache_dtype", [DTYPE, READ_FP8])
@pytest.mark.parametrize(
    ("rank", "nope", "rope", "value_dim"),
    [(32, 24, 8, 16), *(pytest.param(512, *dims, marks=pytest.mark.gpu) for dims in ((128, 64, 128), (192, 64, 256)))],
)
def test_expanded_attention_equals_the_absorbed_form(monkeypatch, rank, nope, rope, value_dim, cache_dtype):
    heads, scale = 2, (nope + rope) ** -0.5
    monkeypatch.setattr(dense_attention, "PIECE_BYTES", 100 * heads * (nope + value_dim) * 2)
    batch, slots = paged([(0, 130), (150, 70)], 16, 16, dense=range(20, 200))
    cache, metadata = KVTensor.quantize(noise(1, 1, slots, rank + rope), cache_dtype, rope), batch.attention[0]
    latents = cache.read(batch.slot_mappings[0]).dequantize(DTYPE)[0].transpose(0, 1)
    q, kv_up = noise(200, heads, nope + rope).split([nope, rope], 2), noise(heads * (nope + value_dim), rank, scale=0.1)

    key_up, value_up = kv_up.float().view(heads, -1, rank).split([nope, value_dim], 1)
    absorbed = torch.cat([torch.einsum("thd,hdr->thr", q[0].float(), key_up), q[1]], 2)
    results = reference.attention((absorbed, None, None), cache, metadata, AttentionOptions(scale, rank))
    expected = torch.einsum("thr,hdr->thd", results, value_up)
    for kernels, span in itertools.product((gpu, reference), metadata.dense_prefills):
        got = kernels.expanded_attention(q, latents, kv_up, cache, metadata, span, scale)
        assert_close(got, expected[span.rows], 0.02)


def test_leads_move_positions_and_their_slots():
    spans = torch.stack([torch.randint(40, (300,)), 8 * torch.randint(5, (300,))], 1).int().to(DEVICE)
    leads, table = (torch.randint(9, (size,), dtype=torch.int32, device=DEVICE) for size in (5, 40))
    for is_real in (None, torch.rand(300, device=DEVICE) < 0.7):
        results = []
        for kernels in (gpu, reference):
            positions, offsets = spans.clone().T
            kernels.add_leads(positions, offsets, leads, 8, is_real)
            slots = positions - 1
            kernels.find_slots(slots, slots, offsets.contiguous(), table, 7, is_real)
            results.append(torch.stack([positions, slots]))
        assert torch.equal(*results) and not torch.equal(results[0][0], spans[:, 0])


def test_a_seed_picks_the_same_token_on_every_device():
    logits = noise(12, 5000).float()
    settings = torch.tensor([SamplingOptions(row % 3, row * 99991, row * 777) for row in range(12)], device=DEVICE)
    picked = gpu.sample(logits, settings, truncates=False)
    assert picked.tolist() == reference.sample(logits.cpu(), settings.cpu(), truncates=False).tolist()
    assert (picked == logits.argmax(1)).tolist() == [row % 3 == 0 for row in range(12)]


@pytest.mark.parametrize("kind", ["flat", "peaked", "ties", "masked"])
def test_bisection_keeps_the_tokens_that_a_sort_keeps(kind):
    choices = itertools.product([0, 1, 40, 10**6], [0.0, 0.6, 1.0], [0.0, 0.05])
    options = [SamplingOptions(0.8, row * 99991, row * 777, *choice) for row, choice in enumerate(choices)]
    logits = noise(len(options), 9000, scale=4 if kind == "peaked" else 1)
    if kind == "ties":
        logits = (logits * 2).round() / 2
    elif kind == "masked":
        logits[:, 30:] = -math.inf
    table, lowest_kept = torch.tensor(options, device=DEVICE), torch.empty(len(options), device=DEVICE)
    gpu.sampling._lowest_kept_kernel[(len(options),)](logits, table, lowest_kept, 9000, 9000, 8192, num_warps=16)
    for row, each, lowest in zip(logits.float(), options, lowest_kept, strict=True):
        expected = row >= reference._lowest_kept(row, each)
        assert torch.equal((row >= lowest) & row.isfinite(), expected & row.isfinite()), each
    some = slice(None, None, 5)
    assert (
        gpu.sample(logits[some], table[some].clone(), True).tolist()
        == reference.sample(logits, table, True)[some].tolist()
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [SamplingOptions(), SamplingOptions(1.0, 1, 2, 5, 0.9, 0.1)])
def test_logits_that_are_not_finite_give_no_token(value, options):
    logits = noise(3, 5003).float()
    logits[0], logits[1, 4500] = value, value
    table = torch.tensor([options] * 3, device=DEVICE)
    tokens = gpu.sample(logits, table, options.truncates).tolist()
    assert tokens == reference.sample(logits, table, options.truncates).tolist()
    assert [token == -1 for token in tokens] == [True, value != -math.inf, False]


def test_penalties_and_masks_change_only_their_rows():
    vocab = 5003
    in_prompt = torch.rand(4, vocab, device=DEVICE) < 0.3
    counts = torch.randint(-4, 3, (4, vocab), device=DEVICE).clamp(min=0).short()
    penalties = torch.tensor([Penalties(2, 3, 1.5, 0.25, -0.5), Penalties(0, 1, 0.8, 0, 2)], device=DEVICE)
    masks, rows = torch.randint(256, (2, 626), device=DEVICE).byte(), torch.tensor([3, 2], device=DEVICE)
    original = noise(5, vocab).float()
    got, expected = original.clone(), original.clone()
    for kernels, logits in ((gpu, got), (reference, expected)):
        kernels.penalize(logits, penalties, in_prompt, counts)
        kernels.mask_logits(logits, rows, masks)
    torch.testing.assert_close(got, expected)
    assert (got == original).all(1).tolist() == [False, True, False, False, True]
    assert got[3, :8].isfinite().tolist() == [bool(masks[0, 0] >> bit & 1) for bit in range(8)]


# The most shared memory that a block may have, from the CUDA programming guide. sm_89 has the least.
@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227)])
def test_the_kernels_compile_for_other_gpus_and_fit_their_shared_memory(capability, kibibytes):
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability)]
    needs = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert {use: sizes for use, sizes in needs.items() if max(sizes) > kibibytes << 10} == {}

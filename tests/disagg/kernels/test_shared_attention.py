"""Decodes that read their shared prefixes once, against the torch kernel, which reads every sequence by itself."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disagg.kernels import gpu, reference
from disagg.kernels.interface import KeySplit, QueryShape
from disagg.kernels.specs import AttentionOptions
from disagg.protocol import SamplingParams
from disagg.runner import key_splits, shared_splits
from disagg.runner.batch import BatchBuilder, BatchLayout
from disagg.runner.request_state import RequestStates
from disagg.scheduler.plan import MAX_SHARED_PREFIXES, Chunk, NewSequence, SharedPrefix, StepPlan
from kv_transfer.tensor import KVTensor
from tests.disagg.kernels.test_kernels import DEVICE, DTYPE, READ_FP8, assert_close, noise
from tests.local_stack import SETTINGS, replace

# Four sequences share 240 tokens, and two of them 96 more. Two others share 48, and sequence 2 shares nothing.
PREFIXES = (SharedPrefix((5, 0, 3, 1), 0, 240), SharedPrefix((4, 6), 0, 48), SharedPrefix((3, 0), 240, 336))
DECODES = [(position, 1) for position in (336, 250, 70, 500, 48, 240, 99)]


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(shared_splits, "MIN_PREFIX_KEYS", 64)
    monkeypatch.setattr(key_splits, "MIN_DECODE_KEYS", 64)


def shared_batch(spans, prefixes, block_size=16, tile_tokens=3, num_drafts=0, decode_tokens=1, target=12, padding=0):
    """A batch for (start, length) spans whose blocks are scattered, and the number of slots."""
    counts = [-(-(start + length + num_drafts) // block_size) for start, length in spans]
    tables = (torch.randperm(sum(counts)) + 1).int().split(counts)
    for ids, start, end in ((each.ids, each.start // block_size, each.end // block_size) for each in prefixes):
        for other in ids[1:]:
            tables[other][start:end] = tables[ids[0]][start:end]
    chunks = tuple(Chunk(n, *span, True, (tables[n].numpy().tobytes(),)) for n, span in enumerate(spans))
    new = tuple(NewSequence(chunk.id, bytes(4 * chunk.end), chunk.end, SamplingParams(1)) for chunk in chunks)
    plan = StepPlan(chunks, new, num_drafts=num_drafts)
    states = RequestStates(replace(SETTINGS, speculate="ngram"), (block_size,), torch.device(DEVICE))
    states.update_device(torch.tensor(states.update(plan), dtype=torch.int32, device=DEVICE))
    layout = BatchLayout(states, tile_tokens, key_splits.Splitter.for_decodes(target, 8), target, decode_tokens)
    builder = BatchBuilder(layout, plan.chunks_with_drafts, shared_prefixes=prefixes)
    sizes = ("num_tokens", "num_decodes", "num_samples", "num_sequences")
    shape = replace(builder.shape, **{size: getattr(builder.shape, size) + padding for size in sizes})
    packed = torch.from_numpy(builder.pack(shape, [])).to(DEVICE)
    return builder.view(packed, shape, shape.has_prompts, 0), (sum(counts) + 1) * block_size


def check(metadata, cache, heads, options, sinks=None):
    num_rows = sum(span.length for span in metadata.spans)
    q = noise(num_rows, heads, cache.dim)
    got = gpu.attention((q, None, None), cache, metadata, options, sinks)
    expected = reference.attention((q.float(), None, None), cache, metadata, options, sinks)
    for row in range(num_rows):
        assert_close(got[row], expected[row])


@pytest.mark.parametrize("cache_dtype", [DTYPE, READ_FP8])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "has_sinks"),
    [
        (6, 2, 32, 16, False),
        (2, 1, 24, 48, True),
        pytest.param(32, 8, 128, 16, False, marks=pytest.mark.gpu),
        pytest.param(16, 2, 256, 16, True, marks=pytest.mark.gpu),
    ],
)
def test_nested_prefixes_beside_a_prompt_and_in_the_last_layer(
    heads, kv_heads, dim, block_size, has_sinks, cache_dtype
):
    batch, slots = shared_batch([*DECODES, (30, 5)], PREFIXES, block_size, padding=2)
    cache = KVTensor.quantize(noise(2, kv_heads, slots, dim), cache_dtype)
    sinks = 3 + noise(heads).float() if has_sinks else None
    for metadata in (batch.attention[0], batch.last_layer_attention[0]):
        metadata.decode_splits.zero_()  # so that only the shared splits can give the answer
        check(metadata, cache, heads, AttentionOptions(dim**-0.5, dim), sinks)


def test_drafts_join_their_sequences_prefixes():
    decode_tokens = gpu.tile_tokens(QueryShape(8, 32, DTYPE), KVTensor(noise(2, 1, 1, 32), None), decode=True)
    batch, slots = shared_batch(DECODES, PREFIXES, tile_tokens=7, num_drafts=2, decode_tokens=decode_tokens)
    batch.attention[0].decode_splits.zero_()
    check(batch.attention[0], KVTensor(noise(2, 1, slots, 32), None), 8, AttentionOptions(0.2, 32))


@pytest.mark.parametrize(("parts", "window", "first_key"), [(2, 100, 0), (2, 0, 1), (1, 0, 0)])
def test_windows_skipped_keys_and_latents_read_each_sequence_by_itself(parts, window, first_key):
    batch, slots = shared_batch(DECODES, PREFIXES)
    batch.attention[0].shared.merges.zero_()
    metadata, cache = replace(batch.attention[0], first_key=first_key), KVTensor(noise(parts, 1, slots, 32), None)
    check(metadata, cache, 2, AttentionOptions(0.2, 16 * parts, window))


@st.composite
def nested_prefixes(draw):
    """Decodes, and prefixes of up to the greatest depth."""
    ends, prefixes = [0] * draw(st.integers(2, 16)), []

    def divide(ids, start, depth):
        while len(ids) > 1 and depth < MAX_SHARED_PREFIXES:
            size, end = draw(st.integers(2, len(ids))), start + 16 * draw(st.integers(1, 30))
            prefixes.append(SharedPrefix(tuple(ids[:size]), start, end))
            for each in ids[:size]:
                ends[each] = end
            divide(ids[: draw(st.integers(0, size))], end, depth + 1)
            ids = ids[size:]

    divide(draw(st.permutations(range(len(ends)))), 0, 0)
    return [(end + draw(st.integers(0, 500)), 1) for end in ends], tuple(prefixes)


@given(nested_prefixes(), st.integers(1, 20), st.integers(0, 3), st.integers(1, 3), st.integers(1, 200))
def test_each_row_reads_each_of_its_blocks_once_into_its_own_partials(case, tile_tokens, drafts, decode_tokens, target):
    batch, _ = shared_batch(*case, 16, tile_tokens, drafts, decode_tokens, target)
    metadata, shared = batch.attention[0], batch.attention[0].shared
    members, tables = shared.members.tolist(), metadata.block_tables.tolist()
    prefix_splits = shared.prefix_splits[: int(shared.num_prefix_splits)].tolist()
    keys, partials = Counter(), []
    for splits, is_prefix in ((prefix_splits, True), (shared.own_splits.tolist(), False)):
        for split in map(KeySplit._make, splits):
            assert split.length <= (tile_tokens if is_prefix else decode_tokens)
            for token, (row, first_partial) in enumerate(members[split.row :][: split.length]):
                partials.append((first_partial + split.part, row))
                if not split.part:
                    num_keys = split.position if is_prefix else split.position + token + 1
                    for first in range(0, num_keys, 16):
                        keys[row, tables[split.table_offset + first // 16]] += min(16, num_keys - first)

    rows = zip(batch.inputs.positions.tolist(), batch.inputs.table_offsets.tolist(), strict=True)
    assert keys == {
        (row, tables[offset + first // 16]): min(16, position + 1 - first)
        for row, (position, offset) in enumerate(rows)
        for first in range(0, position + 1, 16)
    }
    merged = [(first + part, row) for row, _, first, count in shared.merges.tolist() for part in range(count)]
    assert sorted(partials) == merged
    assert [index for index, _ in merged] == list(range(len(merged))) and len(merged) <= shared.num_partials

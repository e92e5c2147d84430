"""Which prefixes a step reads once. test_scheduler.py checks them under preemption, hand-offs and aborts."""

import itertools
from array import array
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.cache.groups import AttentionSpec
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams
from disagg.scheduler.cost_model import StepLoad
from disagg.scheduler.plan import MAX_SHARED_PREFIXES, StepResult
from tests.disagg.scheduler.test_scheduler import STATE, always_sharing, make_scheduler

LLAMA = AttentionSpec(2, 8, 128)
GPU = dict(device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16", max_model_len=40_000, max_num_seqs=64)


def new_scheduler(specs=(LLAMA,), **options):
    return make_scheduler(50_000, specs, **GPU | dict(max_num_batched_tokens=16384) | options)


def add(scheduler, name, prompt):
    request = AddRequest(name, "", Prompt(array("i", prompt).tobytes()), len(prompt), SamplingParams(1000))
    scheduler.add_request(request)


def step(scheduler):
    plan = scheduler.schedule()
    scheduler.update(plan, StepResult({chunk.id: [1] for chunk in plan.chunks if chunk.sample}))
    return plan


def decode_step(scheduler, prompts=()):
    """Adds the prompts, and returns the first step in which every sequence decodes."""
    for name, prompt in enumerate(prompts):
        add(scheduler, name, prompt)
    while not all(each.num_output_tokens for each in scheduler.sequences.values()):
        step(scheduler)
    return step(scheduler)


def found(plan):
    return {(frozenset(prefix.ids), prefix.start, prefix.end) for prefix in plan.shared_prefixes}


def test_two_system_prompts_and_samples_of_one_prompt():
    samples = [[1] * 8000 + [2] * 4001] * 8
    prompts = samples + [[1 + n % 2 * 2] * 8000 + [100 + n] * 50 for n in range(12)] + [[4] * 9000]
    plan = decode_step(new_scheduler(), prompts)
    assert found(plan) == {
        (frozenset([*range(8), *range(8, 20, 2)]), 0, 8000),
        (frozenset(range(8)), 8000, 12_000),
        (frozenset(range(9, 20, 2)), 0, 8000),
    }
    load = StepLoad.of_plan(plan)
    assert load.shared_pairs == 20 * 8000 + 8 * 4000
    assert load.decode_keys == sum(chunk.end for chunk in plan.chunks) - load.shared_pairs + 2 * 8000 + 4000


def test_sequences_that_leave_early_do_not_use_up_the_levels():
    early = [[1] * length + [2] * 20 for length in range(1000, 9000, 1000)]
    plan = decode_step(new_scheduler(), [[1] * 12_000 + [100 + n] * 20 for n in range(30)] + early)
    assert StepLoad.of_plan(plan).decode_keys < 12_000 + sum(map(len, early)) + 30 * 100


@pytest.mark.parametrize(
    ("count", "length", "specs", "options"),
    [
        (2, 12_000, [LLAMA], {}),
        (48, 512, [LLAMA], {}),
        (4, 1000, [LLAMA], {}),
        (16, 4000, [LLAMA], dict(prefix_caching=False)),
        (16, 4000, [LLAMA], dict(device="cpu")),
        (16, 4000, [AttentionSpec(1, 1, 4096)], {}),
        (16, 4000, [AttentionSpec(2, 8, 128, window=8192), STATE], {}),
    ],
)
def test_nothing_is_shared_where_it_would_save_no_time(count, length, specs, options):
    prompts = [[1] * length + [100 + n] * 20 for n in range(count)]
    assert not decode_step(new_scheduler(specs, **options), prompts).shared_prefixes


def test_a_prefix_gives_the_prompts_beside_it_longer_chunks():
    def chunk_beside(prompts):
        scheduler = new_scheduler(target_gap_ms=30)
        for name, prompt in enumerate([*prompts, [7] * 30_000]):
            add(scheduler, name, prompt)
        while scheduler.sequences[len(prompts)].num_computed_tokens < 5000:
            load = StepLoad.of_plan(plan := step(scheduler))
            scheduler.chunking.record(plan, 0.005 + 2e-5 * load.tokens + 4.5e-8 * load.decode_keys)
        return plan.chunks[-1].num_tokens

    own = chunk_beside([[100 + n] * 12_020 for n in range(32)])
    assert chunk_beside([[1] * 12_000 + [100 + n] * 20 for n in range(32)]) > 2 * own


def common_prefix(first, second):
    return tuple(
        token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )


PATHS = st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=8), min_size=2, max_size=14)


@given(PATHS, st.sets(st.integers(0, 13)), st.booleans())
@always_sharing()
def test_the_prefixes_are_the_branches_of_the_block_tables_tree(paths, aborted, has_two_groups):
    scheduler = new_scheduler([LLAMA, AttentionSpec(2, 1, 64)][: 1 + has_two_groups], block_size=2)
    decode_step(scheduler, [[token for token in path for _ in range(2)] + [9] for path in paths])
    for name in aborted - {0}:
        scheduler.abort(name)
    plan = step(scheduler)

    left = {name: paths[name] for name in scheduler.sequences}
    common = {common_prefix(*pair) for pair in itertools.combinations(left.values(), 2)} - {()}
    branches = {
        (
            frozenset(name for name, path in left.items() if tuple(path[: len(prefix)]) == prefix),
            2 * max((len(other) for other in common - {prefix} if prefix[: len(other)] == other), default=0),
            2 * len(prefix),
        )
        for prefix in common
    }

    def depth(prefixes):
        return max(Counter(name for names, _, _ in prefixes for name in names).values(), default=0)

    if depth(branches) <= MAX_SHARED_PREFIXES:
        assert found(plan) == branches
    else:
        assert 0 < depth(found(plan)) <= MAX_SHARED_PREFIXES
        assert {(names, end) for names, _, end in found(plan)} < {(names, end) for names, _, end in branches}

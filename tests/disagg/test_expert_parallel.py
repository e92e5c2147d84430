"""Dispatch and combine give the all-gather's answers, and move fewer tokens."""

import pytest
import torch

from disagg.layers.expert_parallel import TokenDispatch
from disagg.runner.forward import MAX_DECODE_SIZE
from disagg.worker import distributed
from disagg.worker.distributed import GlooCommunicator, join_communicators, serve_store
from tests.answers import assert_greedy_like_transformers, together
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace

NUM_EXPERTS = 7  # so the ranks have unequal numbers


def on_each_rank(size, device, function):
    store = serve_store("127.0.0.1")
    settings = replace(SETTINGS, dp=size, expert_parallel=True)

    def run(rank):
        own = torch.device(device, rank) if device == "cuda" else torch.device(device)
        _, ep, _ = join_communicators(settings, rank, "127.0.0.1", ("127.0.0.1", store.port), own)
        return function(ep, own)

    return together(run, range(size))


@pytest.mark.parametrize(("device", "size"), [("cpu", 3), pytest.param("cuda", 2, marks=pytest.mark.multi_gpu)])
def test_a_token_goes_once_to_each_rank_that_has_an_expert_of_its(monkeypatch, device, size):
    monkeypatch.setenv(distributed.ALL_TO_ALL_VARIABLE, "1")
    choices = [[[0, 1], [1, 6], [6, 0], [5, 4]], [[4, 6]], [[6, 5], [0, 5]]][:size]  # of 3 ranks, the second gets none

    def exchange(ep, own):
        expert_ids = torch.tensor(choices[ep.rank], device=own)
        dispatch = TokenDispatch(ep, expert_ids, NUM_EXPERTS)
        received = dispatch.dispatch(expert_ids)
        local = ep.shard(NUM_EXPERTS)
        assert received.tolist() == [ids for each in choices for ids in each if set(ids) & set(local)]
        results = (received * ((received >= local.start) & (received < local.stop))).bfloat16()
        assert dispatch.combine(results).tolist() == choices[ep.rank]
        return dispatch.beats_all_gather(4, token_bytes=128), dispatch.beats_all_gather(4, token_bytes=1)

    assert on_each_rank(size, device, exchange) == [(True, False)] * size


def test_no_step_that_a_graph_could_hold_is_dispatched_under_nccl():
    assert distributed.MIN_NCCL_DISPATCH_TOKENS > MAX_DECODE_SIZE


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek-v4", dict(dp=3)),
        pytest.param("gemma4-moe", dict(dp=2, tp=2), marks=pytest.mark.slow),
        pytest.param("gpt-oss", dict(dp=4), marks=pytest.mark.slow),
    ],
)
def test_prompts_of_unequal_lengths_beside_an_idle_rank(tiny, monkeypatch, family, sizes):
    moved, all_to_all = [], GlooCommunicator.all_to_all

    def counting(communicator, x, sent, received):
        moved.append(sum(sent))
        return all_to_all(communicator, x, sent, received)

    with local_stack(tiny(family), {"colocated-0": dict(sizes, expert_parallel=True)}) as stack:
        monkeypatch.setattr(GlooCommunicator, "all_to_all", counting)
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(9)], max_tokens=2)
        assert not moved
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(200), random_prompt(70)], max_tokens=3)
        assert moved
        stack.wait_until_idle()

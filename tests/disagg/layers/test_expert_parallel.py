"""Dispatch and combine give the all-gather's answers, and move fewer tokens."""

from concurrent.futures import Future, as_completed
from threading import Thread

import pytest
import requests
import torch

from disagg.layers.context import run_through
from disagg.layers.expert_parallel import PaddedExchange, TokenDispatch
from disagg.worker import distributed, expert_load
from disagg.worker.distributed import join_communicators, serve_store
from tests.answers import assert_greedy_like_transformers
from tests.local_stack import SETTINGS, local_stack, random_prompt, replace
from tests.tiny_models import reference_model

NUM_EXPERTS = 7  # so the ranks have unequal numbers


def on_each_rank(size, device, function):
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs, as threads cannot each have an NCCL_HOSTID")
    store = serve_store("127.0.0.1")
    settings = replace(SETTINGS, dp=size, expert_parallel=True, collectives="nccl" if device == "cuda" else "gloo")

    def run(rank):
        own = torch.device(device, rank) if device == "cuda" else torch.device(device)
        try:
            _, ep, _ = join_communicators(settings, rank, "127.0.0.1", ("127.0.0.1", store.port), own)
            results[rank].set_result(function(ep, own))
        except Exception as error:
            results[rank].set_exception(error)

    results = [Future() for _ in range(size)]
    for rank in range(size):
        Thread(target=run, args=[rank], daemon=True).start()
    for result in as_completed(results, timeout=120):
        result.result()  # if one has failed, the others would wait for it for good
    return [result.result() for result in results]


@pytest.mark.parametrize(("device", "size"), [("cpu", 3), pytest.param("cuda", 2, marks=pytest.mark.multi_gpu)])
def test_a_token_goes_once_to_each_rank_that_has_an_expert_of_its(device, size):
    choices = [[[0, 1], [1, 6], [6, 0], [5, 4]], [[4, 6]], [[6, 5], [0, 5]]][:size]  # of 3 ranks, the second gets none

    def exchange(ep, own):
        expert_ids = torch.tensor(choices[ep.rank], device=own)
        dispatch = TokenDispatch(ep, expert_ids, NUM_EXPERTS)
        (received,) = run_through(dispatch.dispatch(expert_ids))
        local = ep.shard(NUM_EXPERTS)
        assert received.tolist() == [ids for each in choices for ids in each if set(ids) & set(local)]
        results = (received * ((received >= local.start) & (received < local.stop))).bfloat16()
        assert run_through(dispatch.combine(results)).tolist() == choices[ep.rank]
        return dispatch.beats_all_gather(4, token_bytes=128), dispatch.beats_all_gather(4, token_bytes=1)

    assert on_each_rank(size, device, exchange) == [(True, False)] * size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.multi_gpu)])
def test_the_padded_exchange_has_fixed_shapes(device):
    def exchange(ep, own):
        x = torch.tensor([[[1.0], [2.0], [3.0]], [[4.0]]][ep.rank], device=own)
        padded = PaddedExchange(ep, len(x), 3)
        (everyones,) = run_through(padded.dispatch(x))
        return everyones[:, 0].tolist(), run_through(padded.combine(everyones * 10**ep.rank))[:, 0].tolist()

    assert on_each_rank(2, device, exchange) == [([1, 2, 3, 4, 0, 0], own) for own in ([11, 22, 33], [44])]


def test_no_rank_dispatches_if_an_all_to_all_is_wrong_on_one(monkeypatch):
    def threshold(ep, _):
        return ep.min_dispatch_tokens

    assert on_each_rank(2, "cpu", threshold) == [64, 64]
    start = distributed.GlooCommunicator.start_all_to_all
    monkeypatch.setattr(
        distributed.GlooCommunicator,
        "start_all_to_all",
        lambda ep, *arguments: start(ep, *arguments).then(lambda rows: rows.flip(0) if ep.rank else rows),
    )
    assert on_each_rank(2, "cpu", threshold) == [None, None]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek-v4", dict(dp=3)),
        pytest.param("gemma4-moe", dict(dp=2, tp=2), marks=pytest.mark.slow),
        pytest.param("gpt-oss", dict(dp=4), marks=pytest.mark.slow),
    ],
)
def test_prompts_of_unequal_lengths_beside_an_idle_rank(tiny, monkeypatch, family, sizes):
    moved, dispatch = [], TokenDispatch.dispatch

    def counting(exchange, *tensors):
        moved.append(len(tensors[0]))
        return dispatch(exchange, *tensors)

    with local_stack(tiny(family), {"colocated-0": dict(sizes, expert_parallel=True)}) as stack:
        monkeypatch.setattr(TokenDispatch, "dispatch", counting)
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(9)], max_tokens=2)
        assert not moved
        assert_greedy_like_transformers(stack, tiny(family), [random_prompt(200), random_prompt(70)], max_tokens=3)
        assert moved
        stack.wait_until_idle()


def test_the_reported_imbalance_is_that_of_transformers_routers(tiny, monkeypatch):
    """The long prompt is dispatched, and the other steps are padded. Each rank is idle while the other works."""
    monkeypatch.setattr(expert_load, "REPORT_STEPS", 1)
    monkeypatch.setattr(expert_load, "RECENT_CHOICES_PER_EXPERT", 1e9)
    folder, counts = tiny("mixtral"), torch.zeros(3, 4)  # [layers, experts]
    with local_stack(folder, {"colocated-0": dict(dp=2, expert_parallel=True), "colocated-1": {}}) as stack:
        for rank, prompt in enumerate([random_prompt(100), random_prompt(9)]):
            tokens = prompt + stack.complete(prompt, f"colocated-0/{rank}", max_tokens=4)["token_ids"][:-1]
            routers = reference_model(folder)(torch.tensor([tokens]), output_router_logits=True).router_logits
            counts += torch.stack([each[1:].topk(2).indices.flatten().bincount(minlength=4) for each in routers])
        stack.complete([5], "colocated-0/0", max_tokens=1)  # a report covers the steps before this one
        sharded, whole = stack.status()["instances"]
        metrics = requests.get(stack.url + "/metrics", timeout=30).text
    for name, load in (("expert_imbalance", counts), ("expert_rank_imbalance", counts.view(3, 2, 2).sum(2))):
        assert sharded[name] == pytest.approx(float(load.amax(1).mean() / load.mean()), abs=1e-3)
        assert whole[name] is None
        series = [line for line in metrics.splitlines() if line.startswith(f"disagg_{name}")]
        assert series == [f'disagg_{name}{{name="colocated-0",role="colocated"}} {sharded[name]}']

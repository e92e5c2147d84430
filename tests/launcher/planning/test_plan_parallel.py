"""Plans for data-parallel prefill, pipeline stages and dual-batch overlap."""

# ruff: noqa: F811  (the fixtures are imported)

import pytest

from disagg.checkpoint.hub import read_config
from launcher.planning import plan_json
from launcher.planning.collectives import shared_gpu_variables
from launcher.planning.output import plan_table
from launcher.supervisor.backends import backend_of
from launcher.supervisor.replanning import can_change_role
from tests.launcher.planning.test_plan import LLAMA_8B, MIXTRAL, host, plan, resolved  # noqa: F401
from topology.errors import Refused


def prefill_ranks(chosen):
    return plan_json(chosen)["instances"][0]["ranks"]


def test_prefill_shards_its_experts_and_fills_its_steps(resolved):
    options = dict(gpu_memory="140GiB", prefill={"dp": 4})
    whole, sharded = resolved(MIXTRAL, **options), resolved(MIXTRAL, expert_parallel=True, **options)
    assert [rank["weights_bytes"] for rank in prefill_ranks(sharded)] == pytest.approx([25.8e9] * 4, rel=0.01)
    before, after = (backend_of(each).instance_options("prefill") for each in (whole, sharded))
    assert before != after  # so `apply` restarts it
    assert sharded.engine_settings(sharded.plan.instances[0], 0).target_gap_ms is None
    colocated = resolved(MIXTRAL, expert_parallel=True, colocated=True, **options)
    assert colocated.engine_settings(colocated.plan.instances[0], 0).target_gap_ms == 25
    with pytest.raises(Refused, match="--prefill-dp 9 exceeds the 8 experts"):
        resolved(MIXTRAL, expert_parallel=True, prefill={"dp": 9})


@pytest.mark.parametrize(
    ("options", "expected"),
    [(dict(colocated=True), 40), (dict(colocated=True, target_gap_ms=25), None), (dict(), None)],
)
def test_only_a_colocated_engines_default_itl_target_rises_to_catch_up(resolved, options, expected):
    chosen = resolved(LLAMA_8B, gpu_memory="80GiB", **options)
    assert {chosen.engine_settings(each, 0).catch_up_gap_ms for each in chosen.plan.instances} == {expected}


def test_a_stage_holds_its_own_layers(resolved):
    whole, staged = (resolved(LLAMA_8B, gpu_memory="80GiB", kv_cache_memory="20GiB", prefill={"pp": n}) for n in (1, 3))
    assert staged.engine == "native"
    layer_bytes, embedding_bytes = 2 * 218_112_000, 2 * 128256 * 4096
    assert [rank["weights_bytes"] for rank in prefill_ranks(staged)] == [11 * layer_bytes + embedding_bytes] * 3
    tokens = [prefill_ranks(each)[0]["kv_tokens"] for each in (whole, staged)]
    assert tokens[1] == pytest.approx(tokens[0] * 32 / 11, abs=16)
    assert staged.engine_settings(staged.plan.instances[0], 0).max_num_batched_tokens == 4096
    assert not can_change_role(staged) and can_change_role(whole)


def test_what_a_pipeline_cannot_do_is_refused_by_name(resolved, tiny):
    for family, stages, most in (("gemma4-small", 2, 1), ("glm5", 3, 2)):
        with pytest.raises(Refused, match=f"at most --prefill-pp {most}"):
            resolved(read_config(str(tiny(family))), engine="native", device="cpu", prefill={"pp": stages})
    with pytest.raises(Refused, match=r"--target-gap-ms .* --prefill-pp"):
        resolved(LLAMA_8B, colocated=True, target_gap_ms=20, prefill={"pp": 2})


def test_overlap_is_for_the_roles_that_shard_their_experts(resolved):
    options = dict(gpu_memory="140GiB", expert_parallel=True, decode={"dp": 2})
    chosen = resolved(MIXTRAL, dual_batch_overlap=True, **options)
    assert [chosen.engine_settings(each, 0).dual_batch_overlap for each in chosen.plan.instances] == [False, True]
    for changes, reason in (
        (dict(prefill={"dual_batch_overlap": True}), "and --prefill-dp above 1"),
        (dict(dual_batch_overlap=True, expert_parallel=False), "needs --expert-parallel"),
        (dict(dual_batch_overlap=True, engine="vllm"), "needs the built-in engine.*--enable-dbo"),
    ):
        with pytest.raises(Refused, match=f"--dual-batch-overlap .*{reason}"):
            resolved(MIXTRAL, **options | changes)


@pytest.mark.parametrize(
    ("gpus", "options", "libraries", "with_host_ids"),
    [
        (0, {}, ["gloo", "gloo"], []),
        (4, {}, ["nccl", "nccl"], []),
        (1, {}, ["gloo", "gloo"], []),
        (4, dict(collectives="gloo"), ["gloo", "gloo"], []),
        (4, dict(collectives="nccl"), ["nccl", "nccl"], []),
        (1, dict(decode={"tp": 2, "collectives": "nccl"}), ["gloo", "nccl"], ["decode-0"]),
        (1, dict(collectives="nccl", decode={}), ["nccl", None], ["prefill-0"]),
    ],
)
def test_collectives_follow_the_placement_unless_given(resolved, host, tiny, gpus, options, libraries, with_host_ids):
    host(gpus)
    layout = dict(share_gpus=True, prefill={"tp": 2}, decode={"tp": 2})
    chosen = resolved(read_config(str(tiny("llama"))), **layout | options)
    assert [each["collectives"] for each in plan_json(chosen)["instances"]] == libraries
    assert f": {libraries[0]}" in plan_table(chosen).partition("Collectives of prefill-0")[2].splitlines()[0]
    assert can_change_role(chosen) == (libraries[0] == libraries[1])
    for instance in chosen.plan.instances:
        variables = [shared_gpu_variables(chosen.role_config(instance), instance, rank) for rank in (0, 1)]
        if instance.name in with_host_ids:
            assert variables[0]["NCCL_HOSTID"] != variables[1]["NCCL_HOSTID"] and variables[0]["NCCL_NET"] == "Socket"
        else:
            assert variables == [{}, {}]


def test_collectives_that_cannot_work_are_refused_by_name(resolved, host):
    host(1)
    for options, reason in (
        (dict(device="cpu"), "needs GPUs"),
        (dict(engine="vllm"), "needs the built-in engine"),
        (dict(prefill={"tp": 2, "env": {"NCCL_HOSTID": "mine"}}), "NCCL_HOSTID, but that variable is already set"),
    ):
        with pytest.raises(Refused, match=f"--collectives nccl .*{reason}"):
            resolved(LLAMA_8B, collectives="nccl", share_gpus=True, **options)

"""Plans for data-parallel prefill, pipeline stages and dual-batch overlap."""

# ruff: noqa: F811  (the fixtures are imported)

import pytest

from launcher.planning import plan_json
from launcher.supervisor.target import instance_options
from tests.launcher.test_plan import LLAMA_8B, MIXTRAL, host, plan, resolved  # noqa: F401
from topology.errors import Refused


def prefill_ranks(chosen):
    return plan_json(chosen)["instances"][0]["ranks"]


def test_prefill_shards_its_experts_and_fills_its_steps(resolved):
    options = dict(gpu_memory="140GiB", prefill={"dp": 4})
    whole, sharded = resolved(MIXTRAL, **options), resolved(MIXTRAL, expert_parallel=True, **options)
    assert [rank["weights_bytes"] for rank in prefill_ranks(sharded)] == pytest.approx([25.8e9] * 4, rel=0.01)
    assert instance_options(whole, "prefill") != instance_options(sharded, "prefill")  # so `apply` restarts it
    assert sharded.engine_settings(sharded.plan.instances[0], 0).target_gap_ms is None
    colocated = resolved(MIXTRAL, expert_parallel=True, colocated=True, **options)
    assert colocated.engine_settings(colocated.plan.instances[0], 0).target_gap_ms == 25
    with pytest.raises(Refused, match="--prefill-dp 9 exceeds the 8 experts"):
        resolved(MIXTRAL, expert_parallel=True, prefill={"dp": 9})

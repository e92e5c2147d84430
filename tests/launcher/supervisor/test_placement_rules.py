"""The launcher's decisions that need no Ray: resizing, GPU masks, addresses, and what a link should give."""

from itertools import count

import pytest

from launcher.config.deployment import load_config
from launcher.network import choose_network, link_warning
from launcher.planning import resolve
from launcher.supervisor.backends import visible_devices
from launcher.supervisor.replanning import plan_scale
from topology.errors import Refused
from topology.inventory import Gpu, Inventory, Node
from topology.plan import RankPlan

EIGHT = Inventory((Node("a", tuple(Gpu(index) for index in range(8))),))


def resize(prefill, decode, /, **options):
    resolved = resolve(load_config(None, options), trust_hardware=True, inventory=EIGHT)
    before = dict(enumerate(resolved.plan.instances))
    after = plan_scale(resolved, before, {"prefill": prefill, "decode": decode}, EIGHT, count(len(before)))
    removed = [plan.name for uid, plan in before.items() if uid not in after]
    changed = [(plan, after[uid]) for uid, plan in before.items() if after.get(uid, plan) != plan]
    converted = {old.name: (new.name, new.role, new.gpus) for old, new in changed}
    added = {plan.name: plan.gpus for uid, plan in after.items() if uid not in before}
    return removed, converted, added


def test_an_instance_of_the_same_shape_changes_role_in_place():
    assert resize(1, 3, prefill={"instances": 2}) == (
        [],
        {"prefill-1": ("decode-1", "decode", (1,))},
        {"decode-2": (3,)},
    )


def test_another_shape_takes_over_the_freed_gpus():
    change = resize(1, 3, prefill={"instances": 2, "tp": 3}, decode={"instances": 2})
    assert change == (["prefill-1"], {}, {"decode-2": (3,)})


def test_other_variables_need_new_processes_but_another_cache_does_not():
    assert resize(1, 2, prefill={"instances": 2, "env": {"A": "1"}}) == (["prefill-1"], {}, {"decode-1": (1,)})
    converted = {"prefill-1": ("decode-1", "decode", (1,))}
    assert resize(1, 2, prefill={"instances": 2, "block_size": 32}) == ([], converted, {})


@pytest.mark.parametrize(("prefill", "decode", "message"), [(0, 1, "at least 1"), (5, 4, "GPU")])
def test_an_impossible_size_is_refused(prefill, decode, message):
    with pytest.raises(Refused, match=message):
        resize(prefill, decode)


def test_a_rank_sees_its_own_gpu_first_by_uuid_and_nothing_outside_the_mask():
    gpus = (*(Gpu(index, f"GPU-{index}") for index in (4, 5, 6)), Gpu("MIG-1", "MIG-1"))
    masked = Inventory((Node("a", gpus),))
    assert visible_devices(RankPlan("a", gpus[1]), masked) == "GPU-5,GPU-4,GPU-6"
    assert visible_devices(RankPlan("a", gpus[3]), masked) == "MIG-1"
    assert visible_devices(RankPlan("a", None), masked) == ""


def test_one_host_stays_on_loopback_unless_the_user_has_chosen():
    host, env = choose_network(None, {"NCCL_SOCKET_IFNAME": "ib0"})
    assert (host, env) == ("127.0.0.1", {"UCX_NET_DEVICES": "lo", "UCX_TLS": "^sysv", "GLOO_SOCKET_IFNAME": "lo"})


def test_a_nodes_address_must_be_its_own_and_can_be_overridden():
    with pytest.raises(Refused, match="DISAGG_HOST_IP"):
        choose_network("192.0.2.1", {})
    host, env = choose_network("192.0.2.1", {"DISAGG_HOST_IP": "127.0.0.1"})
    assert (host, env["NCCL_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")


@pytest.mark.parametrize(
    ("ends", "slow", "healthy", "cause"),
    [
        ([("a", Gpu(0)), ("a", Gpu(1))], 0.5e9, 20e9, "cuda_ipc"),
        ([("a", Gpu("MIG-1")), ("a", Gpu(1))], 0.5e9, 20e9, "MIG"),
        ([("a", Gpu(0)), ("b", Gpu(0))], 1e9, 10e9, "RDMA"),
        ([("a", None), ("a", None)], 1e7, 1e9, "cores"),
    ],
)
def test_a_slow_link_gets_a_warning_with_its_likely_cause(ends, slow, healthy, cause):
    ranks = [RankPlan(*end) for end in ends]
    assert cause in link_warning(ranks, slow)
    assert link_warning(ranks, healthy) is None

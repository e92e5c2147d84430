from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from topology.errors import Refused
from topology.inventory import GIB, Gpu, Inventory, Node
from topology.plan import RankMemory, Requirements, RoleRequirements
from topology.planner import plan_deployment

seeded = settings(derandomize=True, max_examples=200, deadline=None)


def cluster(*nodes, memory=80 * GIB):
    """Each node is a list of island sizes."""

    def gpus(islands):
        numbers = [island for island, size in enumerate(islands) for _ in range(size)]
        return tuple(Gpu(index, None, memory, memory, island) for index, island in enumerate(numbers))

    return Inventory(tuple(Node(f"n{index}", gpus(islands)) for index, islands in enumerate(nodes)))


def requirements(prefill=(1, 1), decode=(1, 1), need=None, **policy):
    return Requirements(
        RoleRequirements("prefill", *prefill, memory=need), RoleRequirements("decode", *decode, memory=need), **policy
    )


def gpus_of(plan):
    return {instance.name: list(instance.gpus) for instance in plan.instances}


def ranks_of(*plans):
    return [rank for plan in plans for instance in plan.instances for rank in instance.ranks]


@cache
def brute_force(capacities, sizes):
    if not sizes:
        return True
    return any(
        brute_force(tuple(sorted((*capacities[:at], room - sizes[0], *capacities[at + 1 :]))), sizes[1:])
        for at, room in enumerate(capacities)
        if room >= sizes[0]
    )


clusters = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=3), min_size=1, max_size=4)
shapes = st.tuples(st.integers(1, 4), st.integers(1, 5))


def test_four_and_four_on_eight():
    plan = plan_deployment(cluster([8]), requirements((1, 4), (1, 4)))
    assert gpus_of(plan) == {"prefill-0": [0, 1, 2, 3], "decode-0": [4, 5, 6, 7]}


@seeded
@given(clusters, shapes, shapes)
def test_plans_are_disjoint_complete_and_as_good_as_brute_force(nodes, prefill, decode):
    inventory, capacities = cluster(*nodes), tuple(map(sum, nodes))
    prefill, decode = ((count, min(size, max(capacities))) for count, size in (prefill, decode))
    sizes = (prefill[1],) * prefill[0] + (decode[1],) * decode[0]
    if not brute_force(capacities, sizes):
        with pytest.raises(Refused, match=f"= {sum(sizes)} needed, {sum(capacities)} available"):
            plan_deployment(inventory, requirements(prefill, decode))
        return
    plan = plan_deployment(inventory, requirements(prefill, decode))
    assert plan == plan_deployment(inventory, requirements(prefill, decode))
    assert tuple(len(instance.ranks) for instance in plan.instances) == sizes
    used = {(rank.node, rank.gpu) for rank in ranks_of(plan)}
    assert len(used) == sum(sizes)
    assert used <= {(node.name, gpu) for node in inventory.nodes for gpu in node.gpus}
    assert all(len(instance.nodes) == 1 for instance in plan.instances)
    on_islands = all(len({rank.gpu.island for rank in instance.ranks}) == 1 for instance in plan.instances)
    assert on_islands == brute_force(tuple(size for node in nodes for size in node), sizes)
    assert on_islands == (not plan.notes)


def test_packs_what_first_fit_cannot():
    plan = plan_deployment(cluster([7], [7]), requirements((2, 3), (4, 2)))
    assert Counter((instance.node, instance.role) for instance in plan.instances) == {
        ("n0", "prefill"): 1,
        ("n0", "decode"): 2,
        ("n1", "prefill"): 1,
        ("n1", "decode"): 2,
    }


def test_one_role_keeps_its_islands_when_the_other_cannot():
    plan = plan_deployment(cluster([2, 2, 2]), requirements((1, 3), (1, 2)))
    assert gpus_of(plan) == {"prefill-0": [2, 3, 4], "decode-0": [0, 1]}


def test_plans_1024_gpus():
    plan = plan_deployment(cluster(*[[4, 4]] * 128), requirements((512, 1), (128, 4)))
    assert len({(rank.node, rank.gpu.id) for rank in ranks_of(plan)}) == 1024


@pytest.mark.parametrize(
    ("nodes", "size", "expected"),
    [([8, 8, 8], 16, [("n0", "n1"), ("n2",)]), ([8, 4, 4, 4], 12, [("n1", "n2", "n3"), ("n0",)])],
)
def test_an_instance_larger_than_any_node_spans_whole_nodes(nodes, size, expected):
    plan = plan_deployment(cluster(*([count] for count in nodes)), requirements((1, size), (1, 8)))
    assert [instance.nodes for instance in plan.instances] == expected


@seeded
@given(clusters, st.tuples(st.integers(1, 2), st.integers(1, 20)), st.tuples(st.integers(1, 2), st.integers(1, 20)))
def test_spanning_is_disjoint_and_only_for_instances_that_no_node_holds(nodes, prefill, decode):
    largest, needed = max(map(sum, nodes)), prefill[0] * prefill[1] + decode[0] * decode[1]
    try:
        plan = plan_deployment(cluster(*nodes), requirements(prefill, decode))
    except Refused:
        assert needed > sum(map(sum, nodes)) or min(prefill[1], decode[1]) <= largest
        return
    assert len({(rank.node, rank.gpu.id) for rank in ranks_of(plan)}) == needed
    assert all((len(instance.nodes) > 1) == (len(instance.ranks) > largest) for instance in plan.instances)


def test_too_few_gpus_shows_the_sums():
    with pytest.raises(Refused) as refusal:
        plan_deployment(cluster([8]), requirements((2, 4), (1, 1, 4)))
    assert "2 prefill x TP 4 + 1 decode x TP 1 x DP 4 = 12 needed, 8 available" in str(refusal.value)


def test_busy_gpus_are_passed_over_and_named():
    gpus = tuple(Gpu(index, None, 80 * GIB, free * GIB) for index, free in enumerate([79, 30, 79]))
    inventory = Inventory((Node("n", gpus),))
    plan = plan_deployment(inventory, requirements())
    assert gpus_of(plan) == {"prefill-0": [0], "decode-0": [2]}
    assert "GPU 1" in plan.notes[0]
    with pytest.raises(Refused, match="Passed over GPU 1"):
        plan_deployment(inventory, requirements((2, 1)))
    assert gpus_of(plan_deployment(inventory, requirements(utilization=0.2)))["decode-0"] == [1]


def test_a_role_takes_the_gpus_named_for_it_and_the_other_the_rest():
    prefill, decode = RoleRequirements("prefill", tp=2), RoleRequirements("decode", tp=2, gpus=(2, 0))
    assert gpus_of(plan_deployment(cluster([4]), Requirements(prefill, decode))) == {
        "prefill-0": [1, 3],
        "decode-0": [0, 2],
    }
    overlapping = Requirements(replace(prefill, gpus=(0, 1)), decode)
    with pytest.raises(Refused, match="both name GPU 0"):
        plan_deployment(cluster([4]), overlapping)
    shared = plan_deployment(cluster([4]), replace(overlapping, share_gpus=True))
    assert [rank.memory_fraction for rank in ranks_of(shared)] == [0.45, 0.9, 0.45, 0.9]


def test_colocated_keeps_the_gpus():
    plan = plan_deployment(cluster([4]), requirements((1, 2), (2, 1), colocated=True))
    assert gpus_of(plan) == {"colocated-0": [0, 1], "colocated-1": [2], "colocated-2": [3]}
    assert [instance.section for instance in plan.instances] == ["prefill", "decode", "decode"]


@seeded
@given(st.integers(1, 8), shapes, shapes)
def test_shared_gpus_are_loaded_evenly_and_never_overbooked(count, prefill, decode):
    need = RankMemory(GIB, 1 << 20, kv_grows=True)
    ranks = ranks_of(plan_deployment(cluster([count]), requirements(prefill, decode, need, share_gpus=True)))
    load = [sum(rank.gpu.id == index for rank in ranks) for index in range(count)]
    assert max(load) - min(load) <= 1
    for index in {rank.gpu.id for rank in ranks}:
        assert sum(rank.memory_fraction for rank in ranks if rank.gpu.id == index) == pytest.approx(0.9)


def test_fixed_caches_divide_a_gpu_by_need():
    prefill, decode = (
        RoleRequirements("prefill", memory=RankMemory(GIB, 9 * GIB)),
        RoleRequirements("decode", memory=RankMemory(GIB, 19 * GIB)),
    )
    plan = plan_deployment(cluster([1]), Requirements(prefill, decode, share_gpus=True))
    assert [rank.memory_fraction for rank in ranks_of(plan)] == pytest.approx([0.3, 0.6])


def test_more_instances_take_free_gpus_and_unused_names():
    running = plan_deployment(cluster([6]), requirements((1, 1), (3, 1))).instances
    running = [instance for instance in running if instance.name != "decode-1"]
    more = plan_deployment(cluster([6]), requirements((1, 1), (2, 1)), running, names=["prefill-7"])
    assert gpus_of(more) == {"prefill-7": [2], "decode-1": [4], "decode-3": [5]}
    with pytest.raises(Refused, match=r"4 needed, 3 available.*running instances hold 3"):
        plan_deployment(cluster([6]), requirements((0, 1), (4, 1)), running)


def test_more_instances_on_a_shared_gpu_need_memory_that_is_left():
    fixed = requirements(need=RankMemory(10 * GIB, 10 * GIB), share_gpus=True)
    running = plan_deployment(cluster([1]), fixed).instances
    one_more = replace(fixed, prefill=replace(fixed.prefill, instances=0))
    assert gpus_of(plan_deployment(cluster([1]), one_more, running)) == {"decode-1": [0]}
    with pytest.raises(Refused, match=r"needs 40.0 GiB.*allows 32.0 GiB"):
        plan_deployment(cluster([1]), fixed, running)
    growing = requirements(need=RankMemory(GIB, GIB, kv_grows=True), share_gpus=True)
    with pytest.raises(Refused, match="running instances hold 90%"):
        plan_deployment(cluster([1]), growing, plan_deployment(cluster([1]), growing).instances)


@seeded
@given(st.integers(1, 20), shapes, shapes)
def test_cpu_ranks_use_every_core_and_share_only_when_they_must(count, prefill, decode):
    cores = tuple(range(4, 4 + count))
    plan = plan_deployment(Inventory((Node("n", cores=cores),)), requirements(prefill, decode, device="cpu"))
    ranks = ranks_of(plan)
    load = Counter(core for rank in ranks for core in rank.cores)
    assert set(load) == set(cores)
    assert max(load.values()) == -(-len(ranks) // count)
    assert all(rank.cores and rank.gpu is None for rank in ranks)
    assert all(instance.gpus == () for instance in plan.instances)


def test_cpu_instances_spread_over_nodes_and_must_fit_their_memory():
    inventory = Inventory(tuple(Node(name, cores=(0, 1), memory=5 * GIB) for name in "ab"))
    pair = requirements(need=RankMemory(2 * GIB, GIB), device="cpu")
    running = plan_deployment(inventory, pair).instances
    assert [instance.node for instance in running] == ["a", "b"]
    with pytest.raises(Refused, match=r"5.0 GiB of memory available, and needs 6.0 GiB"):
        plan_deployment(inventory, pair, running)


@pytest.mark.parametrize(("islands", "order"), [((0, 0, 0, 0), (0, 1, 2, 3)), ((0, 1, 0, 1), (0, 2, 1, 3))])
def test_an_instances_ranks_are_in_device_order(islands, order):
    gpus = tuple(Gpu(index, island=islands[index]) for index in (3, 1, 2, 0))
    wanted = Requirements(RoleRequirements("prefill", tp=4), RoleRequirements("decode", instances=0))
    (instance,) = plan_deployment(Inventory((Node("a", gpus),)), wanted).instances
    assert instance.gpus == order == tuple(rank.gpu.id for rank in instance.ranks)

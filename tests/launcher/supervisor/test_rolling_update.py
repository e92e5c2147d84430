"""What a change of options means, and the steps that carry it out. Nothing is started."""

import json
import shutil
from itertools import count, pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from launcher.config.deployment import DeploymentConfig, given_options, load_config, read_config
from launcher.planning import resolve
from launcher.planning.engines import PLANNERS
from launcher.supervisor import target as targets
from launcher.supervisor.reconciler import InstanceSpec
from launcher.supervisor.rolling_update import (
    StepSummary,
    has_every_role,
    is_up_to_date,
    mapping_notes,
    plan_rolling_update,
)
from launcher.supervisor.target import Target
from tests.launcher.planning.test_plan import LLAMA_8B
from topology.errors import Refused
from topology.inventory import GIB, Gpu, Inventory, Node


def gpus(number, per_node=8, island=8):
    all_gpus = [Gpu(index % per_node, None, 80 * GIB, 80 * GIB, index // island) for index in range(number)]
    return Inventory(tuple(Node(f"n{at}", tuple(all_gpus[at : at + per_node])) for at in range(0, number, per_node)))


@pytest.fixture(scope="module", autouse=True)
def model(tiny):
    with pytest.MonkeyPatch.context() as patch:
        for planner in PLANNERS.values():
            patch.setattr(planner, "check_installed", lambda *_: None)  # the GPUs are simulated
        Running.model = str(tiny("llama"))
        yield tiny("llama")


class Running:
    def __init__(self, inventory, **options):
        config = load_config(None, {"model": self.model} | options)
        self.inventory = inventory
        self.target = Target.at_launch(resolve(config, trust_hardware=False, inventory=inventory))
        self.uids = count(1)
        self.specs = {next(self.uids): InstanceSpec(plan, self.target) for plan in self.target.resolved.plan.instances}

    def plan(self, restart=(), unset=(), **options):
        target = self.target.with_options(options, self.inventory, 2, unset)
        return target, plan_rolling_update(target, self.specs, self.inventory, self.uids, restart)

    def steps(self, restart=(), **options):
        _, steps = self.plan(restart, **options)
        texts = [str(StepSummary.between(*pair)) for pair in pairwise([self.specs, *steps])]
        return [text.replace(" of n0", "") for text in texts if text]


def test_with_a_spare_gpu_the_successor_starts_first_and_takes_over_the_name():
    assert Running(gpus(3)).steps(enforce_eager=True) == [
        "start prefill-0-new on GPU 2",
        "drain and stop prefill-0, prefill-0-new becomes prefill-0",
        "start decode-0-new on GPU 0",
        "drain and stop decode-0, decode-0-new becomes decode-0",
    ]


def test_without_one_requests_wait_and_the_other_role_is_left_alone():
    assert Running(gpus(2)).steps(decode={"enforce_eager": True}) == [
        "drain and stop decode-0, start decode-0 on GPU 1 (new requests wait meanwhile)"
    ]


def test_a_new_version_begins_and_ends_in_pairs():
    assert Running(gpus(4), prefill={"instances": 2}, decode={"instances": 2}).steps(dtype="float16") == [
        "drain and stop prefill-0 and decode-0, start prefill-0 on GPU 0, start decode-0 on GPU 2",
        "drain and stop prefill-1 and decode-1, start prefill-1 on GPU 1",
        "start decode-1 on GPU 3",
    ]


def test_the_role_that_shrinks_goes_first():
    steps = Running(gpus(3), decode={"tp": 2}).steps(prefill={"tp": 2}, decode={"tp": 1})
    assert [step.split(",")[0] for step in steps] == ["drain and stop decode-0", "drain and stop prefill-0"]


def test_a_successor_does_not_start_early_across_two_islands():
    running = Running(gpus(6, island=2), prefill={"tp": 2}, decode={"tp": 2}, gpus="0-3")
    running.inventory = gpus(6, island=2)
    assert running.steps(restart=[2])[0] == "start decode-0-new on GPU 4,5"
    running.inventory = Inventory((Node("n0", (*gpus(5, island=2).nodes[0].gpus, Gpu(5, island=9))),))
    assert running.steps(restart=[2])[0].startswith("drain and stop decode-0")


def test_on_a_shared_gpu_a_successor_starts_first_only_beside_fixed_caches():
    assert Running(gpus(1), share_gpus=True, kv_cache_memory="1GiB").steps(restart=[1])[0].startswith("start")
    assert Running(gpus(1), share_gpus=True).steps(restart=[1])[0].startswith("drain and stop prefill-0")


def test_on_the_cpu_a_successor_gets_as_many_cores_as_its_predecessor():
    running = Running(Inventory((Node("n0", (), tuple(range(16))),)))
    _, steps = running.plan(enforce_eager=True)
    assert len(steps) == 4 and [spec.plan.ranks for spec in steps[-1].values()] == [
        spec.plan.ranks for spec in running.specs.values()
    ]


def layouts():
    role = st.fixed_dictionaries({"instances": st.integers(1, 3), "tp": st.sampled_from([1, 1, 2, 4])})
    return st.fixed_dictionaries({"prefill": role, "decode": role})


def check_steps(before, steps, target):
    for step in steps:
        plans = [spec.plan for spec in step.values()]
        places = [place for plan in plans for place in plan.node_gpus]
        assert len({plan.name for plan in plans}) == len(plans) and len(set(places)) == len(places)
        for version in {spec.version for spec in step.values()}:
            assert has_every_role(spec.plan for spec in step.values() if spec.version == version)
        for uid in before.keys() & step.keys():  # its processes stay as they are
            assert (before[uid].version, before[uid].plan.ranks) == (step[uid].version, step[uid].plan.ranks)
        assert all(is_up_to_date(spec, target) for uid, spec in step.items() if uid not in before)
        before = step
    assert all(is_up_to_date(spec, target) and "new" not in spec.plan.name for spec in before.values())
    for section, number in target.counts.items():
        sizes = [spec.plan.tp for spec in before.values() if spec.plan.section == section]
        assert sizes == [target.config.role(section).tp] * number


def num_ranks(layout):
    return sum(role["instances"] * role["tp"] for role in layout.values())


@settings(max_examples=120)
@given(
    layouts(),
    layouts(),
    st.sampled_from([{}, {"block_size": 32}, {"enforce_eager": True}, {"dtype": "float16"}]),
    st.integers(0, 4),
    st.booleans(),
    st.integers(0, 20),
)
def test_whatever_a_launch_could_run_is_reached_and_can_be_left_at_any_step(old, new, more, spare, colocated, stop_at):
    running = Running(gpus(max(num_ranks(old), num_ranks(new)) + spare, 32, 32), colocated=colocated, **old)
    target, steps = running.plan(**new, **more)
    check_steps(running.specs, steps, target)

    midway = steps[stop_at % len(steps)]
    check_steps(midway, plan_rolling_update(running.target, midway, running.inventory, running.uids), running.target)


@settings(max_examples=40)
@given(layouts(), st.sampled_from([{"block_size": 32}, {"dtype": "float16"}]))
def test_no_request_waits_if_there_is_room_for_one_instance_of_each_role(layout, change):
    assume(num_ranks(layout) < 20)
    running = Running(gpus(num_ranks(layout) + layout["prefill"]["tp"] + layout["decode"]["tp"], 32, 32), **layout)
    assert not any("wait" in step for step in running.steps(**change))


def test_after_scaling_down_a_live_option_keeps_the_shortened_step(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    crowded = Running(gpus(1), model=str(tmp_path), share_gpus=True, decode={"instances": 3}).target
    assert crowded.resolved.batch_limits["decode"].max_num_batched_tokens < 16384
    changed = crowded.with_counts({"decode": 1}).with_options({"drain_timeout": 5}, gpus(1), 2)
    assert (changed.version, changed.resolved.batch_limits) == (crowded.version, crowded.resolved.batch_limits)


def test_a_size_that_does_not_fit_is_refused():
    with pytest.raises(Refused, match="Not enough GPUs"):
        Running(gpus(2)).plan(decode={"tp": 2})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "0.0.0.0"}, "--host cannot change"),
        ({"ssl_certfile": "cert.pem"}, "TLS cannot be turned on or off"),
        ({"served_model_name": "other"}, "--served-model-name cannot change"),
        ({"num_gpus": 2}, "--num-gpus cannot change"),
        ({"colocated": True}, "--colocated cannot change"),
        ({"engine": "vllm"}, "keeps its engine"),
        ({"device": "cpu"}, "keeps its engine and its device"),
        ({"revision": "v2"}, "is a folder"),
        ({"decode": {"tp": 3}}, "--decode-tp 3 does not fit"),
        ({"unset": ["decode.dtype"]}, "not 'decode.dtype'"),
        ({"unset": ["model"]}, "--model"),
        ({"autoscale": True}, "needs --prefill-max-instances"),
    ],
)
def test_what_cannot_change_is_refused_by_name(options, words):
    with pytest.raises(Refused, match=words):
        Running(gpus(4)).plan(**options)


def test_keys_rotate_with_no_new_instance_and_are_only_counted():
    running = Running(gpus(2), api_key="hunter1")
    target, _ = running.plan(api_key=["hunter2", "hunter1"])
    assert (target.version, target.config.api_key) == (1, ["hunter2", "hunter1"])
    assert running.steps(api_key="hunter2") == []
    assert list(map(str, target.changes_from(running.target))) == ['api_key: "1 key" -> "2 keys (1 new)"']
    assert target.settings["api_key"] == "2 keys" and "hunter" not in str(target.settings)


def test_some_options_need_no_new_instance():
    live = {"max_queued_requests": 5, "drain_timeout": 1, "local_prefill_tokens": 9, "engine": "native"}
    assert Running(gpus(4)).steps(**live) == []
    assert {*targets.FIXED_OPTIONS, *targets.LIVE_OPTIONS} <= DeploymentConfig.model_fields.keys()


@pytest.mark.parametrize(("key", "sizes"), [("block-size", [None, None]), ("decode.block_size", [32, 32])])
def test_an_option_can_go_back_to_its_default(key, sizes):
    target, _ = Running(gpus(4), block_size=32, decode={"block_size": 64}).plan(unset=[key])
    assert [target.config.role(section).block_size for section in ("prefill", "decode")] == sizes


@pytest.mark.parametrize("option", [{"speculate": "ngram"}, {"host_cache_memory": "64MiB"}])
def test_an_engine_option_of_one_role_updates_only_that_role_and_allows_a_change_in_place(option):
    assert Running(gpus(3)).steps(decode=option) == ["drain and update decode-0 in place"]
    running = Running(gpus(3), prefill={"instances": 2}, decode=option)
    assert running.steps(prefill={"instances": 1}, decode={"instances": 2}) == ["prefill-1 becomes decode-1"]


def test_new_bounds_move_the_counts():
    bounds = {"prefill": {"max_instances": 1}, "decode": {"min_instances": 2, "max_instances": 3}}
    assert Running(gpus(4), prefill={"instances": 2}).steps(autoscale=True, **bounds) == ["prefill-1 becomes decode-1"]


def test_an_instance_that_changes_role_gets_the_memory_of_its_new_one():
    running = Running(gpus(3), prefill={"instances": 2, "kv_cache_memory": "1GiB"}, decode={"kv_cache_memory": "9GiB"})
    _, [step] = running.plan(prefill={"instances": 1}, decode={"instances": 2})
    converted, launched = step[2].plan, running.specs[3].plan
    assert (converted.name, converted.gpus) == ("decode-1", running.specs[2].plan.gpus)
    assert converted.ranks[0].memory_bytes == launched.ranks[0].memory_bytes


@pytest.mark.parametrize("decode", [{"tp": 2}, {"env": {"A": "1"}}, {"block_size": 32, "gpus": "2,3"}])
def test_an_instance_that_cannot_take_the_other_role_is_replaced(decode):
    running = Running(gpus(6), prefill={"instances": 2}, decode=decode)
    [step] = running.steps(prefill={"instances": 1}, decode={"instances": 2})
    assert step.startswith("drain and stop prefill-1, start decode-1")


def test_other_weights_keep_the_name_that_clients_use(model, tmp_path):
    target, _ = Running(gpus(2)).plan(model=str(shutil.copytree(model, tmp_path / "v2")))
    assert (target.version, target.resolved.served_model_name) == (2, str(model))


def test_new_values_are_loaded_in_place_and_a_decode_instance_goes_last(model, tmp_path):
    new = str(shutil.copytree(model, tmp_path / "v2"))
    running = Running(gpus(3), prefill={"instances": 2})
    in_place = [f"drain and update {name} in place" for name in ("prefill-0", "prefill-1", "decode-0")]
    assert running.steps(model=new) == running.steps(model=new, max_num_seqs=8) == in_place
    _, steps = running.plan(model=new)
    back = plan_rolling_update(running.target, steps[1], running.inventory, running.uids)
    assert back[-1] == running.specs
    assert Running(gpus(1), colocated=True, prefill={"instances": 0}).steps(model=new) == [
        "drain and update colocated-0 in place (new requests wait meanwhile)"
    ]


@pytest.mark.parametrize(
    "change", [{"max_model_len": 64}, {"decode": {"env": {"A": "1"}}}, {"quantization": "fp8"}, {}]
)
def test_more_than_new_values_needs_new_processes(model, tmp_path, change):
    new = shutil.copytree(model, tmp_path / "v2")
    if not change:
        (new / "tokenizer.json").write_text((new / "tokenizer.json").read_text() + " ")
    steps = Running(gpus(4)).steps(model=str(new), **change)
    assert steps and not any("in place" in step for step in steps)


def test_files_that_were_overwritten_are_a_new_version(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    running = Running(gpus(2), model=str(folder))
    assert running.steps() == []
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert running.plan()[0].version == 2
    with pytest.raises(Refused, match="disagg apply"):
        running.target.check_files()


def test_vllm_replaces_both_roles_for_an_option_that_its_connector_compares():
    running = Running(gpus(4), engine="vllm")
    assert running.plan(decode={"block_size": 32})[0].version == 2
    assert running.plan(decode={"max_num_seqs": 32})[0].version == 1


def test_the_file_of_the_launch_changes_nothing(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_bytes(b"\xef\xbb\xbfapi_key: from-the-file\r\nblock_size: '32'\r\n")
    running = Running(gpus(4), block_size=32, api_key="from-the-file")
    assert running.steps(**given_options(read_config(path), {})) == []


@pytest.mark.parametrize(("num_gpus", "uid", "warns"), [(2, 1, True), (2, 2, False), (3, 1, False)])
def test_the_plan_says_when_vllms_decode_must_restart_to_free_a_gpu(num_gpus, uid, warns):
    running = Running(gpus(num_gpus), engine="vllm")
    target, steps = running.plan(restart=[uid])
    assert bool(mapping_notes(target, [running.specs, *steps])) == warns


def test_a_file_can_be_applied_twice_and_its_secrets_are_not_shown(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("vllm_args: [--hf-token, hunter2]\nenv: {TOKEN: hunter2}")
    running = Running(gpus(4), engine="vllm", env={"OLD": "1"})
    target, _ = running.plan(**given_options(read_config(path), {}))
    shown = "\n".join(map(str, target.changes_from(running.target)))
    assert 'decode.env: ["OLD"] -> ["TOKEN"]' in shown and "--hf-token" in shown and "hunter2" not in shown
    assert target.with_options(given_options(read_config(path), {}), running.inventory, 3).changes_from(target) == []


@pytest.mark.parametrize("option", [{"tool_call_parser": "hermes"}, {"reasoning_parser": "qwen3"}])
def test_a_parser_needs_new_instances_only_where_vllm_runs_it(option):
    assert Running(gpus(2)).steps(**option) == []
    steps = Running(gpus(2), engine="vllm").steps(**option)
    assert [step.split(",")[0] for step in steps] == ["drain and stop prefill-0", "drain and stop decode-0"]


def test_a_context_of_auto_replaces_one_that_was_set():
    target, _ = Running(gpus(2), max_model_len=64).plan(**given_options(DeploymentConfig(), {"max_model_len": "auto"}))
    assert (target.version, target.config.max_model_len) == (2, None)

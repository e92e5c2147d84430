"""Instances of several ranks lose no token when a rank fails inside a collective, or when an operator changes them."""

import json
import random
import signal
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

from disagg.worker.distributed import CUSTOM_ALL_REDUCE_VARIABLE
from tests.answers import together
from tests.chaos.faults import trigger_env, wait_for
from tests.chaos.load import Load, make_bodies, stream
from tests.chaos.run import LAYOUTS, run_chaos
from tests.deployments import deploy, survivors
from tests.gpu_memory import MemoryMeter, needs_the_gpu_alone
from tests.local_stack import Client, random_prompt
from tests.parallel_ranks import DEVICES, assert_graphs_are_on, device_options, launch_options
from tests.tiny_models import reference_logprobs

# The layout, and its instance that has two ranks.
PARALLELISMS = {
    "tp": ("--decode-tp 2", "decode-0"),
    "pp": ("--prefill-pp 2", "prefill-0"),
    "ep": ("--decode-dp 2 --expert-parallel", "decode-0"),
}


@contextmanager
def deploy_with_triggers(folder, triggers, device, layout, custom_all_reduce=False):
    config = triggers / "config.json"
    env = trigger_env(triggers) | {CUSTOM_ALL_REDUCE_VARIABLE: str(int(custom_all_reduce))}
    config.write_text(json.dumps({"model": str(folder), "env": env}))
    with deploy(config, *launch_options(device, layout)) as deployment:
        yield deployment


def assert_streams_are_right(deployment, folder, seed):
    """The first prompt takes several steps of prefill."""
    body = dict(max_tokens=12, temperature=0, ignore_eos=True, return_token_ids=True, stream=True)
    prompts = [random_prompt(length, seed) for length in (400, 20)]
    answers = together(lambda prompt: list(stream(deployment.url, body | {"prompt": prompt}, "handoff")), prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 12 and answer == reference_logprobs(folder, prompt, answer).argmax(1).tolist()


def fail_in_a_collective(deployment, folder, triggers, name, rank, fault):
    """Returns once the streams have ended and the instance is back."""
    before = deployment.instance(name)
    ranks = [psutil.Process(pid) for pid in before["pids"]]
    trigger = triggers / f"{ranks[rank].pid}.signal"
    trigger.write_text(str(fault.value))
    assert_streams_are_right(deployment, folder, seed=f"{name} {before['restarts']}")
    assert not trigger.exists(), "the streams ended before the fault"
    wait_for(lambda: (now := deployment.instance(name))["restarts"] > before["restarts"] and now["state"] == "ready")
    assert not survivors(ranks)
    assert_streams_are_right(deployment, folder, seed=f"{name} {before['restarts']}, after")
    assert deployment.instance(name)["restarts"] == before["restarts"] + 1
    Client(deployment.url).wait_until_idle()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parallelism", PARALLELISMS)
def test_a_rank_is_killed_and_another_frozen_inside_a_collective(tiny, tmp_path, device, parallelism):
    folder, (layout, name) = tiny("mixtral"), PARALLELISMS[parallelism]
    with deploy_with_triggers(folder, tmp_path, device, layout) as deployment:
        assert_graphs_are_on(deployment)
        fail_in_a_collective(deployment, folder, tmp_path, name, 0, signal.SIGKILL)
        fail_in_a_collective(deployment, folder, tmp_path, name, 1, signal.SIGSTOP)
        assert Client(deployment.url).total("restarts") == 2  # the other role has kept running


@pytest.mark.multi_gpu
def test_a_rank_is_killed_and_another_frozen_inside_the_custom_all_reduce(tiny, tmp_path):
    folder, (layout, name) = tiny("mixtral"), PARALLELISMS["tp"]
    with deploy_with_triggers(folder, tmp_path, "cuda", layout, custom_all_reduce=True) as deployment:
        assert "All-reduce and RMSNorm" in deployment.disagg("logs", name).stdout
        fail_in_a_collective(deployment, folder, tmp_path, name, 0, signal.SIGKILL)
        fail_in_a_collective(deployment, folder, tmp_path, name, 1, signal.SIGSTOP)


@pytest.mark.multi_gpu
@needs_the_gpu_alone
def test_gpu_memory_comes_back_after_faults_inside_collectives(tiny, tmp_path):
    folder, layout = tiny("mixtral"), "--num-gpus 1 --prefill-pp 2 --decode-dp 2 --decode-tp 2 --expert-parallel"
    with deploy_with_triggers(folder, tmp_path, "cuda", layout, custom_all_reduce=True) as deployment:
        assert_streams_are_right(deployment, folder, seed=0)
        meter = MemoryMeter(deployment)
        before = meter.mebibytes()
        for name, rank, fault in [("decode-0", 1, signal.SIGKILL), ("prefill-0", 0, signal.SIGSTOP)]:
            fail_in_a_collective(deployment, folder, tmp_path, name, rank, fault)
            after = meter.mebibytes()
            print(f"MiB in use: {before} at first, and {after} after {fault.name} in {name}")
            assert after - before < 384  # a rank's CUDA context is about 500, and its staging ring 770


@pytest.mark.parametrize("device", DEVICES)
def test_restart_scale_and_apply_under_load(tiny, device):
    folder = tiny("llama")
    layout = "--prefill-instances 2 --prefill-tp 2 --decode-tp 2 --decode-block-size 32"
    with deploy("--model", folder, *launch_options(device, layout)) as deployment:
        load = Load(deployment.url, make_bodies(random.Random(0), str(folder), count=8), rate=2)

        def change(*command):
            """Returns the ranks' pids, for each role."""
            done = deployment.disagg(*command)
            assert done.returncode == 0, done.stderr
            finished = load.finished
            wait_for(lambda: load.problems or load.finished > finished + 4)
            assert not load.problems, (command, load.problems)
            return pids()

        def pids():
            instances = deployment.status()["instances"]
            roles = ("prefill", "decode")
            return [{pid for each in instances if each["role"] == role for pid in each["pids"]} for role in roles]

        prefill, decode = pids()
        with load.running(seed=0):
            # An instance changes role in place: it keeps its communicators, and captures its graphs again.
            fewer, more = change("scale", "--prefill-instances", 1, "--decode-instances", 2)
            assert len(more) == 4 and fewer | more == prefill | decode
            prefill, decode = change("scale", "--decode-instances", 1)
            restarted, same = change("restart", "prefill-0")
            assert same == decode and not restarted & prefill
            same, reshaped = change("apply", "--decode-tp", 1)
            assert same == restarted and len(reshaped) == 1
        assert not load.problems, load.problems
        Client(deployment.url).wait_until_idle()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layout", "flags", "kinds"),
    [
        ("experts", [], ["disconnect", "corrupt", "kill", "fetch"]),
        ("dense", ["--prefill-tp", 2, "--decode-tp", 2], ["freeze", "scale", "dead_link", "poison"]),
    ],
    ids=["sharded-experts", "tp"],
)
def test_a_short_chaos_run(tmp_path, device, layout, flags, kinds):
    options = [*device_options(device), "--max-num-seqs", 16, "--target-gap-ms", 0, *flags]
    report = run_chaos(replace(LAYOUTS[layout], rate=10), tmp_path, seed=0, kinds=kinds, requests=100, more=options)
    assert report.faults == Counter(kinds)

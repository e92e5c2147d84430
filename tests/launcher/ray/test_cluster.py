"""A Ray that believes in 8 GPUs, which is enough to test who gets which."""

import asyncio
import json
import os
import shlex
import sys

import psutil
import pytest
import ray

from disagg.tasks import run_all
from launcher.config.deployment import load_config
from launcher.planning import resolve
from launcher.ray.cluster import GpuReservation, cluster_nodes, reserve_inventory
from launcher.ray.connection import PrivateRay, connected
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext
from launcher.supervisor.backends import NativeBackend
from launcher.supervisor.reconciler import DesiredState
from launcher.supervisor.record import LaunchRecord
from launcher.supervisor.target import Target
from tests import vllm_double
from tests.deployments import deploy, disagg, eventually, survivors
from topology.inventory import Gpu

MASK = [8, 9, 10, 11, 4, 5, 6, 7]  # so that Ray's slots are not the GPUs' numbers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    private = PrivateRay([Gpu(index) for index in MASK], False, tmp_path_factory.mktemp("ray") / "ray.log")
    try:
        with connected(address := private.wait(), private.token):
            yield address  # with the token in the environment
    finally:
        private.process.close()


def free_gpus():
    return ray.available_resources().get("GPU", 0)


def test_each_actor_is_on_its_planned_gpu(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    eventually(lambda: free_gpus() == 8)
    nodes = cluster_nodes()
    reservation = GpuReservation(nodes)
    config = load_config(None, {"prefill": {"tp": 4, "gpus": "11,9,6,4"}, "decode": {"tp": 3}})
    resolved = resolve(config, trust_hardware=True, inventory=reserve_inventory(nodes, reservation))
    reservation.keep_only(resolved.plan.instances)
    context = DeploymentContext(DesiredState.at_launch(Target(resolved)), nodes, reservation, LaunchRecord.create(0, 0))

    def look(_):
        assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
        return [int(each) for each in ray.get_gpu_ids()], os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    async def check(instance):
        group = ActorGroup(context, instance.name)
        actors = await run_all(NativeBackend(resolved).spawn_rank(group, instance, rank) for rank in range(instance.tp))
        for gpu, actor in zip(instance.gpus, actors, strict=True):
            granted, visible = await actor.__ray_call__.remote(look)
            assert granted == [gpu] and visible[0] == str(gpu) and sorted(map(int, visible)) == sorted(MASK)
        await group.stop()

    assert sorted(resolved.plan.instances[0].gpus) == [4, 6, 9, 11]
    for instance in resolved.plan.instances:
        asyncio.run(check(instance))
    assert eventually(lambda: free_gpus() == 1)
    reservation.keep_only(())


def test_a_plan_leaves_out_gpus_that_other_jobs_hold(cluster):
    @ray.remote(num_cpus=0, num_gpus=0.6)
    class OtherJob:
        def gpu(self):
            return int(ray.get_gpu_ids()[0])

    eventually(lambda: free_gpus() == 8)
    others = [OtherJob.remote() for _ in range(2)]
    taken = ray.get([other.gpu.remote() for other in others])
    done = disagg("plan", "--address", cluster, "--prefill-tp", 4, "--decode-tp", 2, "--json")
    assert done.returncode == 0, done.stderr
    assert sorted(taken + [gpu for each in json.loads(done.stdout)["instances"] for gpu in each["gpus"]]) == sorted(
        MASK
    )
    assert eventually(lambda: free_gpus() > 6)


def test_a_wrong_token_is_refused(cluster):
    done = disagg("plan", "--address", cluster, env={"RAY_AUTH_TOKEN": "wrong"})
    assert done.returncode == 2 and "RAY_AUTH_TOKEN" in done.stderr and "Traceback" not in done.stderr


def test_a_killed_launcher_takes_its_actors_along_and_leaves_the_cluster(cluster, tiny):
    with deploy("--model", tiny("llama"), "--device", "cpu", "--address", cluster) as deployment:
        assert deployment.complete("Hello", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        ranks = [psutil.Process(pid) for each in deployment.status()["instances"] for pid in each["pids"]]
        ranks[0].suspend()
        deployment.launcher.kill()
        eventually(lambda: not survivors(ranks))
    assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"


def test_vllms_prefill_gets_its_memory_back_from_the_decode_that_mapped_it(cluster, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["OnlyInVllm"]}')
    double = shlex.join([sys.executable, vllm_double.__file__, f"--kv-memory-file={tmp_path / 'memory'}"])
    eventually(lambda: free_gpus() > 6)
    options = ["--address", cluster, "--num-gpus", 1, "--share-gpus", "--max-restarts", 1, "--vllm-command", double]
    with deploy("--model", tmp_path, *options) as deployment:
        text = deployment.complete("a b c")["choices"][0]["text"]
        psutil.Process(deployment.instance("prefill-0")["pids"][0]).kill()
        assert deployment.complete("a b c")["choices"][0]["text"] == text
        eventually(lambda: deployment.view()["ready"])  # the launcher hears that from the router a moment later
        instances = deployment.view()["instances"]
        assert [(each["state"], each["restarts"]) for each in instances] == [("ready", 1), ("ready", 1)]
        assert "KV cache mapped" in instances[1]["last_error"]

        # That restart was not decode's fault, so it still has its one. Prefill maps nothing, and keeps running.
        psutil.Process(instances[1]["pids"][0]).kill()
        assert deployment.complete("a b c")["choices"][0]["text"] == text
        assert deployment.instance("prefill-0")["pids"] == instances[0]["pids"]

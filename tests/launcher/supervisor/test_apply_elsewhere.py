"""Rolling updates of a hub model, and of a stand-in for vLLM on simulated GPUs."""

import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from launcher.ray.connection import PrivateRay
from tests import vllm_double
from tests.deployments import deploy, eventually
from tests.fake_hub import fake_hub
from tests.tiny_models import make_checkpoint
from topology.inventory import Gpu

pytestmark = pytest.mark.slow


def test_a_restart_keeps_the_commit_and_apply_moves_to_another(tmp_path):
    def push(seed):
        folder = make_checkpoint("llama", tmp_path / str(seed), seed=seed)
        return hub.push({path.name: path.read_bytes() for path in folder.iterdir()}, branch="stable")

    def answer():
        return deployment.complete("Hello", max_tokens=16, ignore_eos=True)["choices"]

    with fake_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
        first = push(seed=0)
        options = ["--revision", "stable", "--device", "cpu", "--kv-cache-memory", "16MiB"]
        with deploy("--model", "org/tiny", *options, env=env) as deployment:
            old_answer = answer()
            second = push(seed=1)
            psutil.Process(deployment.instance("decode-0")["pids"][0]).kill()
            assert deployment.disagg("restart", "prefill-0").returncode == 0
            assert answer() == old_answer and deployment.view()["revision"] == first

            refused = deployment.disagg("apply", "--revision", "unstable")
            assert refused.returncode == 2 and "Check --revision" in refused.stderr
            done = deployment.disagg("apply", "--revision", "stable")
            assert done.returncode == 0 and f'revision: "{first}" -> "{second}"' in done.stdout
            assert answer() != old_answer and f"org/tiny at {second}" in deployment.disagg("status").stdout


@contextmanager
def steady_requests(deployment):
    """None may fail."""
    stop = threading.Event()

    def client():
        answers = set()
        while not stop.wait(0.05):
            answers.add(deployment.complete("a b c")["choices"][0]["text"])
        return answers

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client) for _ in range(3)]
        try:
            yield
        finally:
            stop.set()
    assert [len(each.result()) for each in clients] == [1, 1, 1]


@pytest.mark.parametrize("num_gpus", [2, 4])
def test_vllm_is_replaced_and_taken_back_with_or_without_spare_gpus(num_gpus, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["OnlyInVllm"]}')
    # Without a spare GPU, a new prefill needs the memory that decode has mapped of the old one's.
    pinning = [f"--kv-memory-file={tmp_path / 'memory'}"] if num_gpus == 2 else []
    double = shlex.join([sys.executable, vllm_double.__file__, *pinning])
    cluster = PrivateRay([Gpu(index) for index in range(num_gpus)], False, tmp_path / "ray.log")

    def command_lines():
        return [" ".join(psutil.Process(each["pids"][0]).cmdline()) for each in deployment.view()["instances"]]

    with closing(cluster.process):
        options = ["--address", cluster.wait(), "--vllm-command", double]
        with deploy("--model", tmp_path, *options, env={"RAY_AUTH_TOKEN": cluster.token}) as deployment:
            with steady_requests(deployment):
                done = deployment.disagg("apply", "--block-size", 32)
                assert done.returncode == 0, done.stderr
                assert ("new requests wait" in done.stdout) == (num_gpus == 2)
                assert deployment.disagg("restart", "prefill-0").returncode == 0
                broken = deployment.disagg("apply", "--vllm-arg=--crash")
                assert broken.returncode == 1 and "No memory for the cache" in broken.stderr
                assert "back at its earlier settings" in broken.stderr
            eventually(lambda: deployment.view()["ready"])
            assert [("--block-size 32" in each, "--crash" in each) for each in command_lines()] == [(True, False)] * 2

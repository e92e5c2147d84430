"""Two Ray nodes in two network namespaces, joined by a slow link. Needs root, ip and tc."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from launcher.processes import ProcessTree
from tests import vllm_double
from tests.deployments import command, deploy, environment, eventually
from tests.tiny_models import reference_logprobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("tc"), reason="needs root and iproute2"),
]
HEAD, WORKER = "10.77.0.1", "10.77.0.2"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


@pytest.fixture
def cluster():
    """The command prefix that enters the head's namespace, the environment for joining, and the worker's processes."""
    head, worker = (f"disagg-{os.getpid()}-{number}" for number in range(2))
    env = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    with ExitStack() as stack:
        for space in (head, worker):
            ip(f"netns add {space}")
            stack.callback(ip, f"netns delete {space}")
        ip(f"link add wire netns {head} type veth peer name wire netns {worker}")
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would call cloud metadata addresses
        roles = (
            (head, HEAD, ["--head", "--include-dashboard=false", f"--temp-dir={home}"]),
            (worker, WORKER, [f"--address={HEAD}:6379"]),
        )
        for space, address, role in roles:
            ip(f"-n {space} address add {address}/24 dev wire")
            ip(f"-n {space} link set lo up")
            ip(f"-n {space} link set wire up")
            ip(f"netns exec {space} tc qdisc add dev wire root tbf rate 100mbit burst 64kb latency 100ms")
            start = ["ip", "netns", "exec", space, sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
            start += [*role, f"--node-ip-address={address}", "--num-cpus=1", "--object-store-memory=100000000"]
            start += ["--num-gpus=2"]  # which do not exist
            # TCP only: the namespaces share this host's memory, which would be a way around the wire.
            node_env = environment(env | {"HOME": str(home), "UCX_TLS": "tcp", "PYTHONUNBUFFERED": "1"})
            node_env = {name: value for name, value in node_env.items() if value != "lo"}
            log = home / f"{address}.log"
            node = ProcessTree(start, node_env, stack.enter_context(log.open("wb")))
            stack.callback(node.close)
            eventually(lambda log=log, node=node: node.exit_status is not None or "--block" in log.read_text())
            assert node.exit_status is None, log.read_text()
        yield ["ip", "netns", "exec", head], env, node


def test_prefill_and_decode_on_two_nodes_give_the_same_tokens_even_once_a_node_is_lost(cluster, tiny, capfd):
    inside, env, worker = cluster
    model, prompt = tiny("llama"), list(range(2, 202))
    with deploy("--model", model, "--device", "cpu", "--address", f"{HEAD}:6379", env=env, prefix=inside) as deployment:

        def run(*arguments):
            return subprocess.check_output([*inside, *arguments], env=environment(env), text=True, timeout=120)

        def status():
            return json.loads(run(*command("status", "--json", "--port", deployment.port)))

        body = {"model": str(model), "prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        post = "import requests, sys, json; print(requests.post(sys.argv[1], json=json.loads(sys.argv[2])).text)"
        reply = run(sys.executable, "-c", post, f"{deployment.url}/v1/completions", json.dumps(body))
        tokens = json.loads(reply)["choices"][0]["token_ids"]
        assert reference_logprobs(model, prompt, tokens).argmax(-1).tolist() == tokens

        eventually(lambda: status()["instances"][1]["kv_tokens_received"] == len(prompt))
        view = status()
        assert [each["node"] for each in view["instances"]] == [HEAD, WORKER]
        assert view["instances"][1]["prompt_tokens_computed"] == 0
        (link,) = view["links"]
        assert link["bytes_per_second"] < 15e6 and "DISAGG_HOST_IP" in link["warning"]
        assert link["warning"] in capfd.readouterr().err
        assert eventually(lambda: "decode, 200 tokens" in run(*command("logs", "decode-0", "--port", deployment.port)))

        worker.close()
        lost_at = time.monotonic()
        reply = run(sys.executable, "-c", post, f"{deployment.url}/v1/completions", json.dumps(body))
        print(f"served again after {time.monotonic() - lost_at:.0f} s")
        assert json.loads(reply)["choices"][0]["token_ids"] == tokens
        moved = status()["instances"][1]
        assert (moved["name"], moved["node"], moved["last_error"]) == ("decode-0", HEAD, f"its node {WORKER} is lost")
        assert json.loads(run(*command("scale", "--decode-instances", 1, "--json", "--port", deployment.port)))["ready"]


def test_a_lost_nodes_instances_move_to_free_gpus_or_else_fail(cluster, tmp_path):
    def operate(*arguments):
        words = [*inside, *command(*arguments, "--json", "--port", deployment.port)]
        return json.loads(subprocess.check_output(words, env=environment(env), timeout=120))["instances"]

    inside, env, worker = cluster
    (tmp_path / "config.json").write_text('{"architectures": ["OnlyInVllm"]}')
    options = ["--address", f"{HEAD}:6379", "--vllm-command", shlex.join([sys.executable, vllm_double.__file__])]
    options += ["--prefill-instances", 2, "--decode-instances", 2]
    with deploy("--model", tmp_path, *options, env=env, prefix=inside) as deployment:
        assert [each["node"] for each in operate("scale", "--prefill-instances", 1)] == [HEAD, WORKER, WORKER]
        worker.close()
        eventually(lambda: sorted(each["state"] for each in operate("status")) == ["failed", "ready", "ready"])
        prefill, *decodes = operate("status")
        failed, moved = sorted(decodes, key=lambda each: each["state"])
        assert moved["node"] == HEAD and moved["gpus"] != prefill["gpus"]
        assert f"its node {WORKER} is lost, and it fits nowhere else" in failed["last_error"]
        assert [each["state"] for each in operate("scale", "--decode-instances", 1)] == ["ready", "ready"]

"""`disagg` under the image's init process, in namespaces that the tests make."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.deployments import ROOT, command, deploy, environment, eventually, survivors

UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
# As in a container with these limits and Docker's 64 MiB of shared memory. Nothing enforces them.
LIMITED = """
mount -t tmpfs -o size=64m tmpfs /dev/shm && mount -t tmpfs tmpfs /sys/fs/cgroup && cd /sys/fs/cgroup &&
echo 100000 100000 > cpu.max && echo $1 > memory.max && echo 0 > memory.current && touch memory.stat &&
cd / && shift && exec "$@"
"""
*INIT, _ = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])
ORPHAN = """
import subprocess, sys
subprocess.run("sleep 0.2 &", shell=True)
print("started", flush=True)
sys.exit(int(input()))
"""
needs_init = pytest.mark.skipif(not shutil.which(INIT[0]), reason=f"needs {INIT[0]}")


@pytest.fixture(autouse=True)
def namespaces():
    with suppress(FileNotFoundError):
        if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0:
            return
    pytest.skip("needs user and PID namespaces")


def limited(memory):
    return [*UNSHARE, "sh", "-c", LIMITED, "sh", str(memory)]


@needs_init
@pytest.mark.parametrize("status", [7, 128 + signal.SIGTERM])
def test_pid_1_reaps_orphans_passes_signals_on_and_ends_as_the_command_did(status):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([*UNSHARE, *INIT, sys.executable, "-c", ORPHAN], env=environment(), **pipes) as container:
        container.stdout.readline()
        [init] = container.children()
        eventually(lambda: len(init.children()) == 1, 30)
        if status == 7:
            container.communicate(b"7\n", timeout=30)
        else:
            init.terminate()
        assert container.wait(30) == status


def test_a_launch_beyond_the_memory_limit_is_refused(tiny):
    launch = command("launch", "--model", tiny("llama"), "--device", "cpu", "--port", 0)
    done = subprocess.run([*limited(1 << 30), *launch], env=environment(), capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "has 1.0 GiB of memory available" in done.stderr


@needs_init
@pytest.mark.slow
def test_a_deployment_keeps_to_its_cpu_limit_leaves_no_zombie_and_stops_on_sigterm(tiny):
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--colocated", "--prefill-instances", 0]
    with deploy("--model", tiny("llama"), *options, prefix=[*limited(8 << 30), *INIT]) as deployment:
        _, init, *_ = deployment.processes()
        try:
            answer = deployment.complete("Hello")["choices"]
            [raylet] = [each for each in init.children(recursive=True) if each.name() == "raylet"]
            assert "CPU,1," in " ".join(raylet.cmdline())

            enter = ["nsenter", f"--target={init.pid}", "--user", "--pid", "--mount", "--preserve-credentials"]
            restart = command("restart", "--json", "--port", deployment.port)
            assert json.loads(subprocess.check_output([*enter, *restart], env=environment()))["state"] == "done"
            assert deployment.complete("Hello")["choices"] == answer
            eventually(lambda: survivors(below := init.children(recursive=True)) == below)
        finally:
            init.terminate()
        assert deployment.launcher.wait(90) == 0

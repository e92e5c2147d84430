"""Launches real deployments through the command line, for end-to-end tests.

with deploy("--model", folder, "--prefill-tp", 2) as deployment:
    deployment.complete("Hello", max_tokens=4)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from tests.forked_commands import run_forked

ROOT = Path(__file__).parent.parent
OPERATOR_COMMANDS = ("status", "logs", "scale", "apply", "restart", "sleep", "wake", "down")  # these talk to a launcher
_STATE = tempfile.TemporaryDirectory(prefix="disagg-tests-")
ALWAYS_HAND_OFF = ("--local-prefill-tokens", 0)  # by default, a prompt that decode has cached stays there


def environment(env=None):
    """The tests' launches are kept apart from the user's."""
    env = os.environ | {"XDG_STATE_HOME": _STATE.name} | (env or {})
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))}


def command(*arguments):
    return [sys.executable, "-m", "launcher", *map(str, arguments)]


def disagg(*arguments, env=None, timeout=500):
    if arguments[0] in OPERATOR_COMMANDS:
        return run_forked(list(map(str, arguments)), environment(env), timeout)
    return subprocess.run(command(*arguments), env=environment(env), capture_output=True, text=True, timeout=timeout)


def eventually(condition, seconds=120):
    """The condition's first true value. The limit only turns a hang into a failure."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.005 + waited / 10, 0.25))  # a long wait is for processes that need the cores
    return value


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class RunningDeployment:
    def __init__(self, launcher, addresses, env):
        self.launcher = launcher
        self.env = env
        self.url = addresses["url"]
        self.port = addresses["port"]
        self.dashboard = addresses["dashboard"]

    def disagg(self, *arguments):
        """An operator's command, aimed at this deployment."""
        return disagg(*arguments, "--port", self.port, env=self.env)

    def status(self):
        return requests.get(f"{self.url}/status", timeout=30).json()

    def instance(self, name):
        return next(each for each in self.status()["instances"] if each["name"] == name)

    def complete(self, prompt, **options):
        """The body of a greedy completion."""
        body = {"model": self.status()["model"], "prompt": prompt, "temperature": 0} | options
        reply = requests.post(f"{self.url}/v1/completions", json=body, timeout=300)
        assert reply.ok, reply.text
        return reply.json()

    def view(self):
        """What `disagg status --json` prints."""
        done = self.disagg("status", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def processes(self):
        """The launcher and all below it."""
        launcher = psutil.Process(self.launcher.pid)
        return [launcher, *launcher.children(recursive=True)]


@contextmanager
def deploy(*arguments, env=None, dashboard=False, prefix=(), stderr=None):
    """`disagg launch ARGUMENTS` on a free port. `prefix` is a command to run it under. Progress goes to stderr."""
    flags = ["--port", 0, "--json", "--dashboard" if dashboard else "--no-dashboard"]
    launch = [*prefix, *command("launch", *flags, *arguments)]
    with subprocess.Popen(launch, env=environment(env), stdout=subprocess.PIPE, stderr=stderr, text=True) as launcher:
        deployment = None
        try:
            ready_line = launcher.stdout.readline()
            assert ready_line, f"the launch failed with status {launcher.wait()}"
            deployment = RunningDeployment(launcher, json.loads(ready_line), env)
            yield deployment
        except BaseException:
            lines = disagg("logs", "--port", deployment.port if deployment else 0, env=env).stdout.splitlines()
            print(*[line for line in lines if " INFO request " not in line][-200:], sep="\n")
            raise
        finally:
            launcher.terminate()
            try:
                launcher.wait(90)
            finally:
                launcher.kill()

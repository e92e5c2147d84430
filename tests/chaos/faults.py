"""Each fault is done to a healthy deployment of four instances, and returns once it is healthy again."""

import os
import re
import signal
import time

import requests

from tests.answers import together
from tests.deployments import eventually


class Faults:
    KINDS = ("kill", "corrupt", "scale", "disconnect", "freeze")

    def __init__(self, deployment, load, triggers, rng):
        self._deployment, self._load, self._triggers, self._rng = deployment, load, triggers, rng
        self.noticed = []  # seconds from each freeze to its discovery

    def kill(self):
        self._signal(signal.SIGKILL)

    def freeze(self):
        self.noticed.append(self._signal(signal.SIGSTOP))

    def corrupt(self):
        before, victim = self._retries("transfer"), self._victim("prefill")
        trigger = self._triggers / str(self._rng.choice(victim["pids"]))
        trigger.touch()
        eventually(lambda: not trigger.exists() and self._retries("transfer") > before)

    def disconnect(self):
        cuts = [(self._rng.choice(self._load.bodies), self._rng.randint(1, 10)) for _ in range(4)]
        together(lambda cut: self._load.hang_up(*cut), cuts)

    def scale(self):
        for prefill, decode in (self._rng.choice([(1, 3), (3, 1), (1, 2), (2, 1)]), (2, 2)):
            done = self._deployment.disagg("scale", "--prefill-instances", prefill, "--decode-instances", decode)
            assert done.returncode == 0, done.stderr
            roles = [each["role"] for each in self._deployment.status()["instances"]]
            assert roles == ["prefill"] * prefill + ["decode"] * decode

    def _signal(self, number):
        victim, start = self._victim(self._rng.choice(["prefill", "decode"])), time.monotonic()
        os.kill(self._rng.choice(victim["pids"]), number)

        def now():
            return self._deployment.instance(victim["name"])

        eventually(lambda: now()["state"] != "ready" or now()["restarts"] > victim["restarts"])
        noticed = time.monotonic() - start
        eventually(lambda: now()["restarts"] > victim["restarts"] and now()["state"] == "ready")
        eventually(lambda: all(link["bytes_per_second"] for link in self._deployment.status()["links"]))
        return noticed

    def _victim(self, role):
        return self._rng.choice([each for each in self._deployment.status()["instances"] if each["role"] == role])

    def _retries(self, cause):
        metrics = requests.get(f"{self._deployment.url}/metrics", timeout=30).text
        return sum(map(float, re.findall(rf'disagg_retries_total{{cause="{cause}"}} (\S+)', metrics)))

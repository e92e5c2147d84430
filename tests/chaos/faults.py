"""Each fault is done to a healthy deployment of four instances, and returns once it is healthy again."""

import os
import re
import signal
import time
from collections import defaultdict
from itertools import cycle

import requests

from kv_transfer.connector import TIMEOUT as FRAME_TIMEOUT
from kv_transfer.staging import NUM_SLOTS
from tests.answers import together
from tests.chaos.clients import CLIENTS, HUNG_UP, Target, misbehave
from tests.deployments import eventually

CONTEXT = 512
MOST_CORRUPT_FRAMES = 3  # for one fault


def wait_for(condition, seconds=120):
    """As `eventually`, but it polls slowly, as the cores are needed for restarts."""
    return eventually(lambda: condition() or time.sleep(0.1), seconds)


class Faults:
    KINDS = ("kill", "freeze", "scale", "dead_link", "corrupt", "disconnect", "misbehave")

    def __init__(self, deployment, load, triggers, sizes, rng):
        self._deployment, self._load, self._triggers, self._rng = deployment, load, triggers, rng
        self._clients = cycle(rng.sample(list(CLIENTS), len(CLIENTS)))
        self._roles = cycle(["decode", "prefill"])
        self._sizes = cycle(sizes)
        self.seconds = defaultdict(list)  # how long it took to notice or heal a fault

    def inject(self, kind):
        getattr(self, kind)()
        wait_for(self._is_healthy)
        # A hand-off whose frame was lost waits for its deadline even if the link has healed, and then fails the link.
        self._load.wait_for_open_requests()
        wait_for(self._is_healthy)

    def kill(self):
        self._signal(signal.SIGKILL)

    def freeze(self):
        self.seconds["a freeze was noticed"].append(self._signal(signal.SIGSTOP))

    def scale(self):
        for prefill, decode in (next(self._sizes), (2, 2)):
            done = self._deployment.disagg("scale", "--prefill-instances", prefill, "--decode-instances", decode)
            assert done.returncode == 0, done.stderr
            roles = [each["role"] for each in self._deployment.status()["instances"]]
            assert roles == ["prefill"] * prefill + ["decode"] * decode

    def dead_link(self):
        """One prefill instance loses every frame. Its links must be shown as broken, avoided, and used again later."""
        victim, start = self._victim("prefill"), time.monotonic()
        triggers = [self._triggers / f"{pid}.lose" for pid in victim["pids"]]
        for trigger in triggers:
            trigger.touch()
        wait_for(lambda: all(link["error"] for link in self._links_from(victim)))
        self.seconds["a dead link was shown"].append(time.monotonic() - start)

        wait_for(lambda: self._has_moved_away_from(victim))

        # A request that took a dead link would wait for the deadline of its first frame.
        start = time.monotonic()
        together(self._load.check_one, self._rng.sample(range(len(self._load.bodies)), 16))
        assert time.monotonic() - start < FRAME_TIMEOUT, "requests still take the dead links"
        assert all(link["error"] for link in self._links_from(victim)), "a dead link is shown as healed"

        start, sent = time.monotonic(), self._deployment.instance(victim["name"])["kv_bytes_sent"]
        for trigger in triggers:
            trigger.unlink()
        wait_for(self._is_healthy)
        wait_for(lambda: self._deployment.instance(victim["name"])["kv_bytes_sent"] > sent)
        self.seconds["a link was healed"].append(time.monotonic() - start)

    def corrupt(self):
        before, victim = self._retries("transfer"), self._victim("prefill")
        trigger = self._triggers / f"{self._rng.choice(victim['pids'])}.corrupt"
        # No request is retried for a frame of a link's test, or of a hand-off that has been preempted.
        for _ in range(MOST_CORRUPT_FRAMES):
            trigger.touch()
            eventually(lambda: not trigger.exists())
            self._load.wait_for_open_requests()
            if self._retries("transfer") > before:
                return
        raise AssertionError(f"{MOST_CORRUPT_FRAMES} corrupt frames made no request start again")

    def disconnect(self):
        cuts = [(self._rng.choice(self._load.bodies), self._rng.randint(1, 10)) for _ in range(4)]
        together(lambda cut: self._load.hang_up(*cut), cuts)
        self._wait_for_aborts()

    def misbehave(self):
        name = next(self._clients)
        endings = misbehave(name, Target(self._deployment.port, CONTEXT, patience=2, crowd=0.04))
        assert endings.keys() <= CLIENTS[name].allowed | {"429", HUNG_UP}, f"{name} got {endings}"
        self._wait_for_aborts()

    def _wait_for_aborts(self):
        """Until then, a frame that the next fault corrupts may be one that nobody checks."""
        self._load.check_one(self._rng.randrange(len(self._load.bodies)))

    def _signal(self, number):
        victim, start = self._victim(next(self._roles)), time.monotonic()
        os.kill(self._rng.choice(victim["pids"]), number)

        def is_noticed():
            now = self._deployment.instance(victim["name"])
            return now["state"] != "ready" or now["restarts"] > victim["restarts"]

        wait_for(is_noticed)
        noticed = time.monotonic() - start
        wait_for(lambda: self._deployment.instance(victim["name"])["restarts"] > victim["restarts"])
        return noticed

    def _is_healthy(self):
        status = self._deployment.status()
        ready = all(each["state"] == "ready" for each in status["instances"])
        return ready and all(link["bytes_per_second"] and not link["error"] for link in status["links"])

    def _has_moved_away_from(self, victim):
        """Whether its dead links carry only the router's tests, and hold up no other link.

        A lost frame keeps its staging slot on decode until its deadline. With none free, working links wait too.
        """
        status = self._deployment.status()
        rows = {each["name"]: each for each in status["instances"]}
        other_links = [link for link in status["links"] if link["source"] != victim["name"]]
        num_dead_links = len(status["links"]) - len(other_links)
        decodes = [each for each in rows.values() if each["role"] == "decode"]
        return (
            rows[victim["name"]]["active_requests"] <= num_dead_links
            and all(each["staging_in_use"] < 0.75 * NUM_SLOTS["cpu"] for each in decodes)
            and not any(link["error"] for link in other_links)
        )

    def _victim(self, role):
        return self._rng.choice([each for each in self._deployment.status()["instances"] if each["role"] == role])

    def _links_from(self, instance):
        links = [link for link in self._deployment.status()["links"] if link["source"] == instance["name"]]
        assert links, f"{instance['name']} has no links"
        return links

    def _retries(self, cause):
        metrics = requests.get(f"{self._deployment.url}/metrics", timeout=30).text
        return sum(map(float, re.findall(rf'disagg_retries_total{{cause="{cause}"}} (\S+)', metrics)))

"""Measures how each misbehaving client affects other clients. Exits with 1 if a target is missed.

python -m benchmarks.misbehaving_clients [CLIENT ...]

It launches a tiny model on the CPU. While each client runs, a bystander streams and /health is polled. /health never
waits for an engine, so the router caused a gap between tokens if /health was slow too. Otherwise an engine step did.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from tests.chaos.clients import CLIENTS, Target, misbehave
from tests.chaos.load import stream
from tests.deployments import deploy, eventually, survivors
from tests.tiny_models import make_checkpoint

CONTEXT = 32_768
MAX_GAP_SECONDS = 1  # inter-token latency beside a single request; many requests rightly slow the engines
MAX_HEALTH_SECONDS = 2
MAX_ROUTER_MIB = 1024
ROW = "{:<26} {:>6} {:>10} {:>11} {:>9}  {:<28} {}"


@dataclass
class Observed:
    gap: float = 0.0
    health: float = 0.0
    router_mib: int = 0
    restarted: bool = False
    bystander_failed: bool = False
    health_failed: bool = False


class Observer:
    """Watches a deployment from threads of this process, which does nothing else meanwhile."""

    def __init__(self, url, routers):
        self._url = url
        self._routers = routers
        self._streaming = threading.Event()
        self._stop = threading.Event()
        self._observed = Observed()

    def watch(self, action):
        """Returns the action's result, and what was observed during it."""
        with ThreadPoolExecutor() as pool:
            watchers = [pool.submit(watcher) for watcher in (self._stream, self._poll_health, self._sample_memory)]
            try:
                assert self._streaming.wait(60), "the bystander got no token"
                result = action()
            finally:
                self._stop.set()
        for watcher in watchers:
            watcher.result()
        self._observed.restarted = survivors(self._routers) != self._routers
        return result, self._observed

    def _stream(self):
        """Measures inter-token latency only. The TTFT of each new stream includes queueing, so it is ignored."""
        body = {"prompt": "Hello", "max_tokens": CONTEXT - 8, "ignore_eos": True, "return_token_ids": True}
        last = None
        try:
            while True:
                last = None
                with closing(stream(self._url, body | {"stream": True})) as tokens:
                    for _ in tokens:
                        last = self._record_gap(last)
                        self._streaming.set()
                        if self._stop.is_set():
                            return
        except (AssertionError, requests.RequestException):
            self._record_gap(last)
            self._observed.bystander_failed = True

    def _record_gap(self, last):
        now = time.monotonic()
        self._observed.gap = max(self._observed.gap, now - (last or now))
        return now

    def _poll_health(self):
        """On a new connection each time, as a load balancer would."""
        while not self._stop.wait(0.05):
            start = time.monotonic()
            self._observed.health_failed |= not is_healthy(self._url)
            self._observed.health = max(self._observed.health, time.monotonic() - start)

    def _sample_memory(self):
        while not self._stop.wait(0.02):
            with suppress(psutil.NoSuchProcess):
                size = sum(process.memory_info().rss for process in self._routers) >> 20
                self._observed.router_mib = max(self._observed.router_mib, size)


def is_healthy(url):
    try:
        return requests.get(f"{url}/health", timeout=30).ok
    except requests.RequestException:
        return False


def has_at_most(deployment, sequences):
    """Whether the deployment is ready, and neither the router nor any engine has more than that many sequences."""
    try:
        status = deployment.status()
    except requests.RequestException:
        return False
    counts = [status["active_requests"], *(each["running"] + each["waiting"] for each in status["instances"])]
    return status["ready"] and max(counts) <= sequences


def find_routers(deployment):
    pids = json.loads(deployment.disagg("status", "--json").stdout)["router"]["pids"]
    routers = [psutil.Process(pid) for pid in pids]
    return routers + [child for router in routers for child in router.children(recursive=True)]


def measure(deployment, routers, name, patience):
    def run_client():
        endings = misbehave(name, Target(deployment.port, CONTEXT, patience))
        eventually(lambda: has_at_most(deployment, 1))  # cleaning up after a client can stall the others too
        return endings

    eventually(lambda: has_at_most(deployment, 0))
    return Observer(deployment.url, routers).watch(run_client)


def missed_targets(client, endings, observed):
    missed = {
        "answers": not endings.keys() <= client.allowed,
        "bystander failed": observed.bystander_failed,
        "gap": client.one_request and observed.gap >= MAX_GAP_SECONDS,
        "/health": observed.health_failed or observed.health >= MAX_HEALTH_SECONDS,
        "memory": observed.router_mib >= MAX_ROUTER_MIB,
        "restart": observed.restarted,
    }
    return [target for target, is_missed in missed.items() if is_missed]


def run_clients(deployment, names, patience):
    """Prints a row for each. Returns the names of those that missed a target."""
    print(ROW.format("client", "gap, s", "/health, s", "router, MiB", "restarted", "the client got", "missed"))
    routers = find_routers(deployment)
    failed = []
    for name in names:
        endings, observed = measure(deployment, routers, name, patience)
        missed = missed_targets(CLIENTS[name], endings, observed)
        got = ", ".join(ending if count == 1 else f"{count} × {ending}" for ending, count in sorted(endings.items()))
        figures = f"{observed.gap:.2f}", f"{observed.health:.2f}", observed.router_mib
        print(ROW.format(name, *figures, "yes" if observed.restarted else "no", got, ", ".join(missed)), flush=True)
        if missed:
            failed.append(name)
        if observed.restarted:
            eventually(lambda: is_healthy(deployment.url))
            routers = find_routers(deployment)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"by default, all of: {', '.join(CLIENTS)}")
    parser.add_argument("--patience", type=float, default=15, help="seconds after which a client hangs up (15)")
    parser.add_argument("--layers", type=int, default=1, help="with more than 1, long prompts take minutes")
    options = parser.parse_args()
    if unknown := set(options.clients) - CLIENTS.keys():
        parser.error(f"there is no client {', '.join(sorted(unknown))}")
    names = options.clients or list(CLIENTS)

    with tempfile.TemporaryDirectory() as scratch:
        shape = {"num_hidden_layers": options.layers, "max_position_embeddings": CONTEXT}
        model = make_checkpoint("llama", Path(scratch, "model"), **shape)
        flags = ["--device", "cpu", "--max-model-len", CONTEXT, "--kv-cache-memory", f"{128 * options.layers}MiB"]
        flags += ["--max-queued-requests", 1025]  # the bystander, and the largest legal request
        flags += ["--max-restarts", len(names)]
        with deploy("--model", model, *flags, stderr=subprocess.DEVNULL) as deployment:  # it logs every request
            failed = run_clients(deployment, names, options.patience)
    if failed:
        sys.exit(f"{len(failed)} of {len(names)} clients missed a target: {', '.join(failed)}")
    print(f"All {len(names)} clients met every target.")


if __name__ == "__main__":
    main()

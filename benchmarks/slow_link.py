"""Measures how much of a slow KV transfer layer-wise streaming hides, on the CPU. It throttles loopback, so run it as

unshare --map-root-user --net python -m benchmarks.slow_link MODEL [TOKENS]
"""

import os
import statistics
import subprocess
import sys

import psutil
import requests

from benchmarks.handoff_cost import time_tokens
from launcher.config.deployment import load_config
from launcher.supervisor.deployment import launched

ROUNDS = 5


def measure(url, tokens):
    runs = [time_tokens(requests.Session(), url, tokens, "handoff") for _ in range(ROUNDS)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def main(model, tokens=1024):
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        sys.exit(f"This host's own network would be slowed.\n{__doc__}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["UCX_TLS"] = "tcp,self"  # shared memory would bypass the throttled link
    options = {"model": model, "device": "cpu", "dashboard": False, "max_num_batched_tokens": tokens}
    with launched(load_config(None, options)) as deployment:
        free = measure(deployment.url, int(tokens))
        size = requests.get(f"{deployment.url}/status", timeout=30).json()["instances"][0]["kv_bytes_sent"] / ROUNDS
        transfer_ms = free["prefill_ms"]
        limit = ["tbf", "rate", f"{8e3 * size / transfer_ms:.0f}bit", "burst", "128kb", "latency", "2s"]
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
        slow = measure(deployment.url, int(tokens))
    print(f"{size / 2**20:.0f} MiB a prompt; the limited link needs {transfer_ms:.0f} ms for it, as long as prefill")
    print(f"second token: {free['second_ms']:.0f} ms unlimited, {slow['second_ms']:.0f} ms limited")
    print(f"hidden: {1 - (slow['second_ms'] - free['second_ms']) / transfer_ms:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])

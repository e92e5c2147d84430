"""Runs 2 prefill and 2 decode instances under load through seeded faults."""

import argparse
import json
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil

from tests.chaos.faults import Faults
from tests.chaos.load import Load, make_bodies
from tests.deployments import ROOT, deploy, eventually, survivors
from tests.tiny_models import make_checkpoint, reference_logprobs

MOST_GROWTH_MIB = 32


def run_chaos(model, scratch, seed, faults, requests, more=()):
    """Raises AssertionError for whatever went wrong; otherwise returns the figures."""
    rng, config = random.Random(seed), scratch / "chaos.json"
    env = {"PYTHONPATH": f"{ROOT}/tests/chaos/inject:{ROOT}", "CHAOS_TRIGGERS": str(scratch)}
    roles = {"prefill": {"instances": 2}, "decode": {"instances": 2}}
    small = {"dtype": "float32", "max_model_len": 512, "kv_cache_memory": "1MiB", "max_num_batched_tokens": 96}
    config.write_text(json.dumps({"model": str(model), "env": env, "max_restarts": faults} | roles | small))
    with deploy(config, *more) as deployment:
        load = Load(deployment.url, make_bodies(rng, str(model)))
        for body, tokens in list(zip(load.bodies, load.expected, strict=True))[::2]:
            assert reference_logprobs(model, body["prompt"], tokens).argmax(-1).tolist() == tokens
        injector, longest_waits = Faults(deployment, load, scratch, rng), defaultdict(list)
        kinds = [Faults.KINDS[number % len(Faults.KINDS)] for number in range(faults)]
        rng.shuffle(kinds)
        with load.running(seed):
            for number, kind in enumerate(kinds):
                if number == faults // 4:  # by now, caches and allocators are warm
                    early = _memory(deployment)
                load.waits.clear()
                getattr(injector, kind)()
                longest_waits[kind].append(round(max(load.waits, default=0), 2))
                print(f"fault {number + 1} of {faults}: {kind}; {len(load.finished)} requests", file=sys.stderr)
                assert not load.problems, load.problems
            eventually(lambda: len(load.finished) >= requests, requests + 120)
        assert not load.problems, load.problems
        eventually(lambda: all(map(_is_empty, deployment.status()["instances"])))
        growth = {name: size - early[name] for name, size in _memory(deployment).items() if name in early}
        assert max(growth.values()) < MOST_GROWTH_MIB, growth
        processes = deployment.processes()
    assert not survivors(processes)
    return {
        "faults": faults,
        "requests": len(load.finished),
        "longest wait for a token, s": dict(longest_waits),
        "freeze noticed after, s": [round(seconds, 1) for seconds in injector.noticed],
        "memory growth, MiB": growth,
    }


def _is_empty(instance):
    return instance["free_blocks"] == instance["total_blocks"] and not instance["staging_in_use"]


def _memory(deployment):
    """Of each kind of process, the largest."""
    view = json.loads(deployment.disagg("status", "--json").stdout)
    kinds = {
        "launcher": [view["launcher_pid"]],
        "router": view["router"]["pids"],
        "rank": [pid for each in view["instances"] for pid in each["pids"]],
    }
    return {name: max(psutil.Process(pid).memory_info().rss for pid in pids) >> 20 for name, pids in kinds.items()}


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__, epilog="Other options go to disagg launch.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--requests", type=int, default=2000, help="at least this many")
    options, more = parser.parse_known_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        model = make_checkpoint("llama", Path(scratch, "model"))
        figures = run_chaos(model, Path(scratch), options.seed, options.faults, options.requests, more)
    print("No wrong, lost or repeated token, no hang, and every block is back.")
    for name, value in figures.items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()

"""Profiles single engine steps on one GPU, without a server: python -m benchmarks.step_profile FOLDER"""

import statistics
import sys
import time
from collections import Counter

import torch

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.protocol import SamplingParams
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.plan import SharedPrefix
from disagg.settings import EngineSettings
from launcher.simulate.calibrate import repeatable_step

SETTINGS = EngineSettings("cuda", "bfloat16", "bfloat16", 100_100, 16, 128, 16384, None)
NUM_BLOCKS = 20_000
GREEDY = SamplingParams(1)


def decodes(contexts):
    return [(context, 1) for context in contexts]


def log_normal(count, mean):
    lengths = torch.empty(count).log_normal_(0, 1, generator=torch.Generator().manual_seed(0))
    return (lengths / lengths.mean() * mean).int().tolist()


def sharing(ids, end, start=0):
    return SharedPrefix(tuple(ids), start, end)


# name -> ([(context length, new tokens) per sequence], sampling params, *shared prefixes).
# "16 of 8320" is 16 decodes at context 8320.
STEPS = {
    **{f"a prompt of {length}": ([(0, length)], GREEDY) for length in (1024, 4096, 16384)},
    "a chunk of 2048 after 30000": ([(30_000, 2048)], GREEDY),
    "1 of 1024": (decodes([1024]), GREEDY),
    "1 of 16384": (decodes([16384]), GREEDY),
    "16 of 8320": (decodes([8320] * 16), GREEDY),
    "128 of 1280": (decodes([1280] * 128), GREEDY),
    "128 of 1280, top-p": (decodes([1280] * 128), SamplingParams(1, temperature=0.8, top_p=0.9)),
    "48 of 1800": (decodes([1800] * 48), GREEDY),
    "48 of 1800, log-normal": (decodes(log_normal(48, 1800)), GREEDY),
    "48 of 1800 and a chunk of 464": ([*decodes([1800] * 48), (0, 464)], GREEDY),
    "48 of 2563": (decodes([2563] * 48), GREEDY),
    "47 of 490 and 1 of 100000": (decodes([490] * 47 + [100_000]), GREEDY),
    "16 of 17000": (decodes([17_000] * 16), GREEDY),
    "16 of 17000 that share 12000": (decodes([17_000] * 16), GREEDY, sharing(range(16), 12_000)),
    "16 of 17000 that share 12000, and a chunk of 368 after 17000": (
        [*decodes([17_000] * 16), (17_000, 368)],
        GREEDY,
        sharing(range(16), 12_000),
    ),
    "64 of 4400 that share 2000, and in eights 4000": (
        decodes([4400] * 64),
        GREEDY,
        sharing(range(64), 2000),
        *(sharing(range(n, n + 8), 4000, 2000) for n in range(0, 64, 8)),
    ),
}


def measure(runner, step):
    """Milliseconds to launch a step (median), to finish it (median), and per step when run back to back."""
    torch.cuda.synchronize()
    times = []
    for _ in range(5):
        began = time.perf_counter()
        runner.run(step)
        launched = time.perf_counter()
        torch.cuda.synchronize()
        times.append((launched - began, time.perf_counter() - began))
    repeats, began = max(1, int(0.3 / times[-1][1])), time.perf_counter()
    for _ in range(repeats):
        runner.run(step)
    torch.cuda.synchronize()
    steady = (time.perf_counter() - began) / repeats
    return [round(1e3 * seconds, 2) for seconds in (*map(statistics.median, zip(*times, strict=True)), steady)]


def kernels(runner, step):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner.run(step)
        torch.cuda.synchronize()
    spent = Counter()
    for event in profile.key_averages():
        spent["cuBLAS" if event.key.startswith("nvjet") else event.key[:24]] += event.device_time_total / 1e3
    return ", ".join(f"{name} {ms:.2f}" for name, ms in spent.most_common(8))


@torch.inference_mode()
def main(folder):
    device = torch.device("cuda")
    model = parse_config(read_config(folder)).build(SETTINGS, Communicator(), Communicator())
    model.load(DummyLoader(device), kernels_for(device))
    runner = ModelRunner(model, CacheGroups(model.cache_specs, SETTINGS), NUM_BLOCKS, SETTINGS, device)
    for cache in runner.caches:
        cache.values.normal_()  # all-zero KV draws less power, which would make the timings too good
    runner.warm_up()
    print("ms to launch, to finish, back to back")
    for report in (measure, kernels):  # the profiler comes last, as it slows later launches
        for name, (spans, params, *prefixes) in STEPS.items():
            with repeatable_step(runner, spans, params, prefixes=tuple(prefixes)) as step:
                print(f"{name}:", report(runner, step))


if __name__ == "__main__":
    main(sys.argv[1])

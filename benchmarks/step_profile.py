"""Where a step's time goes on one GPU, with no server around it: python -m benchmarks.step_profile FOLDER"""

import statistics
import sys
import time
from array import array
from collections import Counter

import torch

from disagg.checkpoint.families import read_spec
from disagg.checkpoint.hub import read_config
from disagg.engine.runner import ModelRunner
from disagg.engine.step import Chunk, Draw, StepPlan
from disagg.kernels import kernels_for
from disagg.models.groups import Group
from disagg.models.shard import Shard
from disagg.models.transformer import Transformer
from disagg.models.weights import DummyWeights
from disagg.protocol import Sampling
from disagg.settings import EngineSettings
from kv_transfer.cache import KVTensor
from kv_transfer.layout import KVLayout

SETTINGS = EngineSettings("cuda", "bfloat16", "bfloat16", 20000, 16, 128, 16384, None)
STEPS = [(1, 1024, 0), (1, 4096, 0), (1, 16384, 0), (1, 1, 1024), (1, 1, 16384), (16, 1, 8320), (128, 1, 1280)]
SLOTS = 170_000


def plan(sequences, tokens, context):
    blocks = -(-(context + tokens) // SETTINGS.block_size)
    tables = (array("i", range(1 + n * blocks, 1 + (n + 1) * blocks)).tobytes() for n in range(sequences))
    ids = torch.randint(1000, (sequences, tokens)).tolist()
    return StepPlan(tuple(Chunk(n, ids[n], context, table, Draw(Sampling(1), 0)) for n, table in enumerate(tables)))


def measure(runner, step):
    """Median milliseconds until the step is launched, until it is done, and between steps sent back to back."""
    times = []
    for _ in range(5):
        began = time.perf_counter()
        runner.launch(step)
        launched = time.perf_counter()
        torch.cuda.synchronize()
        times.append((launched - began, time.perf_counter() - began))
    repeats, began = max(1, int(0.3 / times[-1][1])), time.perf_counter()
    for _ in range(repeats):
        runner.launch(step)
    torch.cuda.synchronize()
    steady = (time.perf_counter() - began) / repeats
    return [round(1e3 * seconds, 2) for seconds in (*map(statistics.median, zip(*times, strict=True)), steady)]


def kernels(runner, step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner.launch(step)
        torch.cuda.synchronize()
    spent = Counter()
    for event in profile.key_averages():
        spent["cuBLAS" if event.key.startswith("nvjet") else event.key[:24]] += event.device_time_total / 1e3
    return ", ".join(f"{name} {ms:.2f}" for name, ms in spent.most_common(8))


@torch.inference_mode()
def main(folder):
    device, spec = torch.device("cuda"), read_spec(read_config(folder))
    weights = DummyWeights(torch.bfloat16, device, lambda _: None)
    model = Transformer(Shard(spec, kernels_for(device), Group(), Group()), weights, SETTINGS.max_model_len)
    layout = KVLayout("", spec.layers, spec.kv_row[0], spec.kv_heads, spec.kv_row[1], "bfloat16", 1)
    cache = KVTensor.allocate(layout, SLOTS, device)
    cache.values.normal_()  # zeros draw less power, and flatter the timings
    runner = ModelRunner(model, cache, SETTINGS)
    runner.warm_up()
    steps = {shape: plan(*shape) for shape in STEPS}
    print("(sequences, tokens, context): ms to launch, to finish, back to back")
    for shape, step in steps.items():
        print(shape, measure(runner, step))
    for shape, step in steps.items():  # last, as the profiler slows later launches
        print(shape, kernels(runner, step))


if __name__ == "__main__":
    main(sys.argv[1])

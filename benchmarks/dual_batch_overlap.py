"""Measures how much expert-parallel communication dual-batch overlap hides, on the CPU.

Two ranks, each with its own core and network namespace, share the experts of a synthetic model. `tc` throttles their
link until a step's communication takes as long as its compute. It creates its own network, so run it as
unshare --map-root-user --net python -m benchmarks.dual_batch_overlap
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from array import array
from random import Random

import psutil
import torch
from msgspec.structs import replace

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.models import parse_config
from disagg.protocol import SamplingParams
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.halves import half_tokens
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan
from disagg.settings import EngineSettings
from disagg.worker.distributed import join_communicators, serve_store

CLONE_NEWNET = 0x40000000
HOSTS = ("10.0.0.1", "10.0.0.2")
ROUNDS = 5
MODEL = dict(
    architectures=["Qwen3MoeForCausalLM"], num_hidden_layers=8, hidden_size=512, num_attention_heads=8,
    num_key_value_heads=2, head_dim=64, intermediate_size=1536, num_experts=16, num_experts_per_tok=4,
    moe_intermediate_size=192, vocab_size=4096, max_position_embeddings=1024,
)  # fmt: skip
SETTINGS = EngineSettings("cpu", "float32", "float32", 1024, 16, 64, 1024, None, dp=2, expert_parallel=True)
STEPS = {"four prompts of 128": (4, 128), "one prompt of 1,024": (1, 1024)}  # on each rank


def shell(command):
    subprocess.run(command.split(), check=True)


def prompts_plan(num_prompts, length, seed):
    tokens = Random(seed).choices(range(MODEL["vocab_size"]), k=num_prompts * length)
    new, chunks = [], []
    for index in range(num_prompts):
        own = array("i", tokens[index * length :][:length])
        blocks = array("i", range(1 + index * length // 16, 1 + (index + 1) * length // 16))
        new.append(NewSequence(index, own.tobytes(), length, SamplingParams(1)))
        chunks.append(Chunk(index, 0, length, True, (blocks.tobytes(),)))
    return StepPlan(tuple(chunks), tuple(new), dp_max_tokens=len(tokens))


class Rank:
    def __init__(self, rank, store_port):
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        torch.set_num_threads(1)
        device = torch.device("cpu")
        self.rank = rank
        tp, self.ep, _ = join_communicators(SETTINGS, rank, HOSTS[rank], (HOSTS[0], store_port), device)
        model = parse_config(MODEL).build(SETTINGS, tp, self.ep)
        model.load(DummyLoader(device), kernels_for(device))
        self.runner = ModelRunner(model, CacheGroups(model.cache_specs, SETTINGS), 64, SETTINGS, device)

    def mean_of_ranks(self, number):
        return self.ep.all_reduce(torch.tensor([float(number)])).item() / 2

    def step(self, plan):
        """Runs one step. Returns its seconds and the bytes sent, each averaged over the ranks."""
        self.mean_of_ranks(0)  # a barrier
        sent, start = self.bytes_sent(), time.perf_counter()
        self.runner.run(plan)
        seconds = time.perf_counter() - start
        self.runner.prepare(StepPlan(removed_ids=tuple(new.id for new in plan.new_sequences)))
        return self.mean_of_ranks(seconds), self.mean_of_ranks(self.bytes_sent() - sent)

    def bytes_sent(self):
        return psutil.net_io_counters(pernic=True)[f"veth{self.rank}"].bytes_sent

    def limit(self, bytes_per_second):
        shell(
            f"tc qdisc replace dev veth{self.rank} root tbf rate {8 * bytes_per_second:.0f}bit burst 256kb latency 2s"
        )

    def best_times(self, plans):
        """Each plan's minimum time over several rounds, since noise from the host only adds time."""
        rounds = [[self.step(plan)[0] for plan in plans] for _ in range(ROUNDS)]
        return map(min, zip(*rounds, strict=True))

    def measure(self, name, whole):
        plans = (whole, replace(whole, dp_half_tokens=half_tokens(whole)))
        _, num_bytes = self.step(whole)
        free, free_split = self.best_times(plans)
        rate = num_bytes / free
        for _ in range(2):  # calibrate: TCP ACKs queue behind the peer's data, so the link is slower than `rate`
            self.limit(rate)
            rate *= max(0.5, min(self.step(whole)[0] for _ in range(2)) / free - 1)
        self.limit(rate)
        slow, slow_split = self.best_times(plans)
        shell(f"tc qdisc del dev veth{self.rank} root")
        if self.rank == 0:
            print(f"{name}: {num_bytes / 2**20:.0f} MiB each way, limited to {rate / 1e6:.0f} MB/s")
            print(f"  unlimited: {1e3 * free:.0f} ms whole, {1e3 * free_split:.0f} ms in halves")
            print(f"  limited: {1e3 * slow:.0f} ms whole, {1e3 * slow_split:.0f} ms in halves")
            print(f"  hidden: {(slow - slow_split) / (slow - free):.0%}")


@torch.inference_mode()
def run_rank(rank, store_port):
    own = Rank(rank, store_port)
    for name, (num_prompts, length) in STEPS.items():
        own.measure(name, prompts_plan(num_prompts, length, seed=rank))


def bring_up(rank):
    shell("ip link set lo up")
    shell(f"ip address add {HOSTS[rank]}/24 dev veth{rank}")
    shell(f"ip link set veth{rank} up")


def second_rank(first):
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        sys.exit("Cannot make a second network namespace.")
    first.send("unshared")
    store_port = first.recv()
    bring_up(1)
    run_rank(1, store_port)


def main():
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        sys.exit(f"This host's own network would be changed.\n{__doc__}")
    second, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=second_rank, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    second.recv()
    shell(f"ip link add veth0 type veth peer name veth1 netns {process.pid}")
    bring_up(0)
    store = serve_store(HOSTS[0])
    second.send(store.port)
    run_rank(0, store.port)
    process.join()


if __name__ == "__main__":
    main()

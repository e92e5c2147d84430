"""Measures the load time that hashing and NaN checks add: python -m benchmarks.load_time FOLDER [DEVICE] [--cold]

Each load runs in a new process, as a rank does. --cold evicts the files from the page cache before each load.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from disagg.checkpoint.digests import FileHasher, hash_files
from disagg.checkpoint.finite import FiniteCheck
from disagg.checkpoint.hub import download, read_config, weight_files_by_name
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.settings import EngineSettings
from disagg.worker.loading import InstanceRanks, load_weights

HASHING = [(FileHasher, "start")]
CHECKING = [(FiniteCheck, "add_floats"), (FiniteCheck, "add_bytes")]
SWITCHED_OFF = {"neither": HASHING + CHECKING, "the hash": CHECKING, "the NaN check": HASHING, "both": []}


@torch.inference_mode()
def time_load(folder: Path, device_name: str, variant: str) -> float:
    device = torch.device(device_name)
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    settings = EngineSettings(device.type, dtype, dtype, 2048, 16, 16, 2048, None)
    model = parse_config(read_config(str(folder))).build(settings, Communicator(), Communicator())
    ranks = InstanceRanks(0, 1, "127.0.0.1", None, lambda: None)
    kernels_for(device)  # imports Triton
    torch.zeros(1, device=device).item()  # creates the CUDA context
    with ExitStack() as patches:
        for owner, method in SWITCHED_OFF[variant]:
            patches.enter_context(patch.object(owner, method, lambda *_, **__: None))
        began = time.perf_counter()
        load_weights(model, settings, folder, device, ranks, lambda _: None)
        torch.zeros(1, device=device).item()
        return time.perf_counter() - began


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("device", nargs="?", default="cuda")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    folder = download(options.model, weights=True)
    paths = weight_files_by_name(folder)

    hash_files(paths)  # fills the page cache
    began = time.perf_counter()
    hash_files(paths)
    size = sum(path.stat().st_size for path in paths.values())
    print(f"{size / 1e9:.2f} GB, which `apply` hashes in {time.perf_counter() - began:.2f} s from the page cache")

    seconds: dict[str, list[float]] = {variant: [] for variant in SWITCHED_OFF}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for variant in [*SWITCHED_OFF] * options.repeats:
            for path in paths.values() if options.cold else ():
                drop_from_page_cache(path)
            seconds[variant].append(processes.submit(time_load, folder, options.device, variant).result())
    baseline = min(seconds["neither"])  # other work on the host only ever adds time
    for variant, times in seconds.items():
        best, median = min(times), statistics.median(times)
        print(f"load with {variant:<14} best {best:6.2f} s ({best / baseline - 1:+.1%}), median {median:6.2f} s")


if __name__ == "__main__":
    main()

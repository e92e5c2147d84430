"""The checks of `disagg doctor`. The last ones move real KV and all-reduce between new processes."""

import os
import resource
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import combinations
from textwrap import indent
from typing import Literal

import pynvml

from launcher.doctor.ranks import ProbeFailed, Ranks
from launcher.network import link_warning, rdma_ports
from launcher.text import format_link
from topology.discovery import apply_visible_devices, local_node
from topology.errors import Refused
from topology.inventory import GIB, Gpu, format_gpu_ids, format_size
from topology.plan import RankPlan

TP_SIZES = (2, 4, 8)
HIDDEN_SIZE = 4096


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str  # ends with the remedy, unless the verdict is "ok"
    table: str = ""

    def __str__(self) -> str:
        line = f"{self.verdict:<5} {self.name:<14} {self.detail}"
        return f"{line}\n{indent(self.table, ' ' * 17)}" if self.table else line


@dataclass(frozen=True)
class TransferTiming:
    size: int
    bytes_per_second: float
    path: str | None


def run_checks(device: str) -> Iterator[Finding]:
    """Runs the checks, cheapest first."""
    gpus: tuple[Gpu, ...] = ()
    try:
        gpus = apply_visible_devices(local_node(with_gpus=device != "cpu"), os.environ).gpus
        yield check_driver(gpus, device)
    except Refused as error:
        yield Finding("driver", "fail", str(error))
    for package in ("torch", "ray", "nixl"):
        yield check_package(package)
    if gpus:
        yield check_package("triton")
    yield check_ucx(on_gpu=bool(gpus))
    yield check_shared_memory()
    yield check_locked_memory()
    yield from check_between(gpus)


def check_driver(gpus: Sequence[Gpu], device: str) -> Finding:
    if not gpus and device == "cuda":
        return Finding("driver", "fail", "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if not gpus:
        return Finding("driver", "ok", f"no GPU in use; deployments run on {len(os.sched_getaffinity(0))} CPU cores")
    pynvml.nvmlInit()
    driver = pynvml.nvmlSystemGetDriverVersion()
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()  # 12080 means 12.8
    pynvml.nvmlShutdown()
    cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}"
    ids = format_gpu_ids([gpu.id for gpu in gpus])
    products = " and ".join(dict.fromkeys(str(gpu.product) for gpu in gpus))
    return Finding("driver", "ok", f"{driver}, for CUDA up to {cuda_version}; GPUs {ids}: {products}")


def check_package(name: str) -> Finding:
    try:
        return Finding(name, "ok", version(name))
    except PackageNotFoundError:
        return Finding(name, "fail", f"not installed. Run: pip install {name}")


def check_ucx(on_gpu: bool) -> Finding:
    settings = " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("UCX_"))
    ports = ", ".join(rdma_ports()) or "none, so TCP between nodes"
    detail = f"{settings or 'default settings'}; RDMA ports: {ports}"
    if on_gpu and not _allows_cuda_ipc(os.environ.get("UCX_TLS", "all")):
        return Finding("UCX", "warn", f"{detail}. UCX_TLS rules out cuda_ipc, the fast path between GPUs: unset it.")
    return Finding("UCX", "ok", detail)


def _allows_cuda_ipc(transports: str) -> bool:
    """UCX_TLS lists the transports to use or, after a `^`, those to avoid."""
    listed = any(name in ("all", "cuda", "cuda_ipc") for name in transports.lstrip("^").split(","))
    return not listed if transports.startswith("^") else listed


def check_shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    detail = f"{format_size(free)} free in /dev/shm"
    if free < GIB:
        return Finding("shared memory", "warn", f"{detail}; Ray, NCCL and UCX use it. In Docker, add --shm-size=8g.")
    return Finding("shared memory", "ok", detail)


def check_locked_memory() -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", "ok", "unlimited")
    if not rdma_ports():
        return Finding("locked memory", "ok", f"{format_size(limit)}, which is enough without RDMA")
    remedy = "Run `ulimit -l unlimited`; in Docker, add --ulimit memlock=-1."
    return Finding("locked memory", "warn", f"{format_size(limit)}, but RDMA locks what it registers. {remedy}")


def check_between(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Measures between all GPUs, or within the only GPU, or else in host memory. Two MIG slices stand for all."""
    has_mig = any(gpu.is_mig for gpu in gpus)
    num_ranks = 2 if has_mig else max(2, len(gpus))
    ends = [RankPlan("here", gpus[index % len(gpus)] if gpus else None) for index in range(num_ranks)]
    with closing(Ranks([(end.gpu.uuid or str(end.gpu.id)) if end.gpu else "" for end in ends])) as ranks:
        finding = check_transfers(ranks, ends)
        yield finding
        for size in TP_SIZES:
            if size <= len(gpus) and not has_mig and finding.verdict != "fail":  # a failure may leave a rank stuck
                finding = check_all_reduce(ranks, gpus[:size])
                yield finding


def check_transfers(ranks: Ranks, ends: Sequence[RankPlan]) -> Finding:
    """Transfers KV between each pair of ranks in turn, and judges the slowest."""
    names = [f"GPU {end.gpu.id}" if end.gpu else "host memory" for end in ends]
    timings: dict[tuple[int, int], TransferTiming] = {}
    for source, target in combinations(range(len(ends)), 2):
        try:
            timings[source, target] = time_transfer(ranks, source, target, transfer_id=len(timings) + 1)
        except ProbeFailed as error:
            remedy = "Run again with UCX_LOG_LEVEL=info, or without UCX_TLS."
            return Finding("transfer", "fail", f"{names[source]} to {names[target]}: {error}. {remedy}")
    (source, target), timing = min(timings.items(), key=lambda item: item[1].bytes_per_second)
    rate, path = timing.bytes_per_second, f"{names[source]} to {names[target]}"
    arrived, link = f"{format_size(timing.size)} of KV arrived intact", format_link(rate, timing.path)
    detail, table = f"{arrived}, {path}; the link moves {link}", ""
    if len(timings) > 1:
        detail = f"{arrived} between each pair of GPUs; the slowest link, {path}, moves {link}"
        table = _rate_table(names, timings)
    if warning := link_warning([ends[source], ends[target]], rate):
        return Finding("transfer", "warn", f"{detail}, {warning}", table)
    return Finding("transfer", "ok", detail, table)


def time_transfer(ranks: Ranks, source: int, target: int, transfer_id: int = 1) -> TransferTiming:
    sent, _ = ranks.call("transfer", {source: (transfer_id, target, True), target: (transfer_id, source, False)})
    return TransferTiming(*sent)


def _rate_table(names: list[str], timings: dict[tuple[int, int], TransferTiming]) -> str:
    rates = {pair: f"{timing.bytes_per_second / 1e9:.1f}" for pair, timing in timings.items()}
    rows = [["GB/s", *names[1:]]]
    for source, name in enumerate(names[:-1]):
        rows.append([name, *(rates.get((source, target), "") for target in range(1, len(names)))])
    return "\n".join("".join(f"{cell:>10}" for cell in row) for row in rows)


def check_all_reduce(ranks: Ranks, gpus: Sequence[Gpu]) -> Finding:
    """Checks and times the all-reduces as a TP group does at start. The first ranks must have `gpus`."""
    name, where = f"all-reduce {len(gpus)}", f"GPUs {format_gpu_ids([gpu.id for gpu in gpus])}"
    try:
        (port,) = ranks.call("open_store", {0: ()})
        results = ranks.call(
            "time_all_reduce", {rank: (port, rank, len(gpus), HIDDEN_SIZE) for rank in range(len(gpus))}
        )
    except ProbeFailed as error:
        return Finding(name, "fail", f"{where}: {error}. Run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1.")
    works, text = max(results, key=lambda result: len(result[1]))  # the rank that failed also knows why
    if not works:
        return Finding(name, "warn", f"{where} will use only NCCL: {text}. Check `nvidia-smi topo -p2p w`.")
    return Finding(name, "ok", f"{where}: microseconds with RMSNorm, at a hidden size of {HIDDEN_SIZE}", text)

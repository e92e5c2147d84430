"""The checks of `disagg doctor`. The last one moves real KV between two new processes."""

import multiprocessing
import os
import resource
import shutil
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import Connection, wait
from typing import Any, Literal

import pynvml

from launcher.network import choose_network, link_warning, rdma_ports
from launcher.text import format_link
from topology.discovery import apply_visible_devices, local_node
from topology.errors import Refused
from topology.inventory import GIB, Gpu, format_gpu_ids, format_size
from topology.plan import RankPlan

TRANSFER_SECONDS = 180.0
BLOCK_SIZE = 16
BLOCKS = 64
TOKENS = BLOCK_SIZE * BLOCKS


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str  # ends with the remedy, unless the verdict is "ok"

    def __str__(self) -> str:
        return f"{self.verdict:<5} {self.name:<14} {self.detail}"


@dataclass(frozen=True)
class TransferTiming:
    size: int
    bytes_per_second: float  # 0 for the receiver: only the sender times the link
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
    yield check_transfer(gpus)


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


def check_transfer(gpus: Sequence[Gpu]) -> Finding:
    """Transfers KV between the first two GPUs, or within the only GPU, or else in host memory."""
    ends = [RankPlan("here", gpus[index % len(gpus)] if gpus else None) for index in range(2)]
    path = " to ".join(f"GPU {end.gpu.id}" if end.gpu else "host memory" for end in ends)
    try:
        timing = _time_transfer([end.gpu.uuid or "" for end in ends if end.gpu])
    except RuntimeError as error:
        return Finding("transfer", "fail", f"{path}: {error}. Run again with UCX_LOG_LEVEL=info, or without UCX_TLS.")
    rate = timing.bytes_per_second
    detail = f"{format_size(timing.size)} of KV arrived intact, {path}; the link moves {format_link(rate, timing.path)}"
    if warning := link_warning(ends, rate):
        return Finding("transfer", "warn", f"{detail}, {warning}")
    return Finding("transfer", "ok", detail)


def _time_transfer(uuids: list[str]) -> TransferTiming:
    context = multiprocessing.get_context("spawn")
    processes = []
    pipes = []
    try:
        for sending, peer in zip((True, False), context.Pipe(), strict=True):
            ours, theirs = context.Pipe()
            own_gpu_first = uuids if sending else uuids[::-1]
            visible = ",".join(dict.fromkeys(own_gpu_first))
            process = context.Process(target=_transfer_process, args=(sending, visible, peer, theirs), daemon=True)
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)

        timings: list[TransferTiming] = []
        deadline = time.monotonic() + TRANSFER_SECONDS
        while len(timings) < len(pipes):
            readable = wait(pipes, deadline - time.monotonic())
            if not readable:
                raise RuntimeError(f"no result after {TRANSFER_SECONDS:g} s")
            timings += [_receive_timing(pipe) for pipe in pipes if pipe in readable]
        return max(timings, key=lambda timing: timing.bytes_per_second)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _receive_timing(pipe: Connection) -> TransferTiming:
    try:
        result: TransferTiming | str = pipe.recv()
    except EOFError:
        raise RuntimeError("a process crashed") from None
    if isinstance(result, str):
        raise RuntimeError(result)
    return result


def _transfer_process(sending: bool, visible_gpus: str, peer: Connection, parent: Connection) -> None:
    """One end of the transfer. Sends the parent its timing, or an error message."""
    os.dup2(2, 1)  # UCX logs to stdout, which must hold only the JSON
    _, network = choose_network(None, os.environ)
    os.environ.update(network, CUDA_VISIBLE_DEVICES=visible_gpus)
    try:
        parent.send(_transfer(sending, "cuda" if visible_gpus else "cpu", peer))
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}".rstrip("."))
    with suppress(EOFError):
        parent.recv()  # wait to be killed: if we exited now, the peer would see a broken link


def _transfer(sending: bool, device: str, peer: Connection) -> TransferTiming:
    """Uses the connector just as a rank does."""
    import torch

    from kv_transfer.connector import Connector
    from kv_transfer.layout import KVLayout
    from kv_transfer.messages import Link, Receive, Send, SendFrom
    from kv_transfer.nixl_transport import NixlTransport
    from kv_transfer.tensor import KVTensor

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} cannot use the GPUs: install a CUDA build that suits the driver")
    torch.set_num_threads(1)
    layout = KVLayout(layers=8, parts=2, heads=8, dim=128, dtype="bfloat16", tp=1)
    cache = KVTensor.allocate(layout, TOKENS + BLOCK_SIZE, torch.device(device))  # the connector reserves block 0
    kv = cache.values.zero_()[..., BLOCK_SIZE:, :]
    expected = torch.randn(kv.shape, generator=torch.Generator().manual_seed(0)).to(kv)
    connector = Connector("doctor", [layout], [cache], 0, [BLOCK_SIZE], NixlTransport)
    blocks = array("i", range(1, BLOCKS + 1)).tobytes()

    def next_event() -> Any:
        while not (events := connector.poll()):
            time.sleep(1e-5)
        problem = getattr(events[0], "error", None) or getattr(events[0], "reason", None)
        if problem:
            raise ConnectionError(problem)
        return events[0]

    # The receiver must link first, so it answers with its metadata only once it has.
    if sending:
        kv.copy_(expected)
        peer.send(connector.metadata)
        connector.apply(Link("peer", (peer.recv(),), sending))
        link = next_event()
        connector.apply(Send(1, "peer", (blocks,), (TOKENS,)))
        connector.apply(SendFrom(1, (0,)))
        connector.sender.on_layers_launched(1, [TOKENS], [layout.layers])
        size = next_event().num_bytes
        while not peer.poll(1e-3):  # our last notification may leave only while we poll
            connector.poll()
    else:
        connector.apply(Link("peer", (peer.recv(),), sending))
        peer.send(connector.metadata)
        link = next_event()
        connector.apply(Receive(1, "peer", (blocks,), (0,), (TOKENS,)))
        size = next_event().num_bytes
        peer.send("received")
    if not torch.equal(kv, expected):
        raise ValueError("the KV that arrived differs from what was sent")
    return TransferTiming(size, link.bytes_per_second or 0.0, link.path)

"""Creates the communicators between an instance's ranks, and checks that their collectives work.

The plan chooses between NCCL and gloo (launcher/planning/collectives.py).

This uses torch's backends directly. `init_process_group` keeps process-wide state and so allows one rank in a process,
whereas the tests run a whole deployment in one.
"""

import logging
import os
import socket
from concurrent.futures import Future
from datetime import timedelta
from threading import Thread
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed
from torch import Tensor

from disagg.layers.context import Communicator, InFlight
from disagg.layers.norm import RMSNorm
from disagg.scheduler.graph_limits import min_dispatch_tokens
from disagg.settings import Address, EngineSettings
from disagg.worker.pipeline import Pipeline
from kv_transfer.tensor import TORCH_DTYPES
from topology.errors import Refused

if TYPE_CHECKING:
    from disagg.worker.custom_all_reduce import CustomAllReduce

log = logging.getLogger(__name__)
dist: Any = torch.distributed  # its back ends have no type annotations

JOIN_SECONDS = 120.0
# NCCL switches algorithm for large messages, and NVLS has been seen to gather in device order, not in rank order.
CHECKED_GATHER_NUMBERS = {"cuda": 4 << 20, "cpu": 1024}
COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # the supervisor finds a dead or frozen rank long before this
CUSTOM_ALL_REDUCE_VARIABLE = "DISAGG_CUSTOM_ALL_REDUCE"  # 0 turns it off, and 1 uses it even where it is slower

Communicators = tuple[Communicator, Communicator, Pipeline | None]  # for TP, for experts, and for pipeline stages


class CommunicatorError(Exception):
    """An instance's ranks cannot work together."""


class _TorchCommunicator(Communicator):
    _backend: Any

    def all_reduce(self, x: Tensor) -> Tensor:
        self._backend.allreduce([x]).wait()
        return x

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> InFlight:
        out = x.new_empty(sum(received), *x.shape[1:])
        return _in_flight(self._backend.alltoall_base(out, x.contiguous(), received, sent, dist.AllToAllOptions()), out)

    def start_broadcast(self, x: Tensor) -> InFlight:
        return _in_flight(self._backend.broadcast([x]), x)


class NcclCommunicator(_TorchCommunicator):
    _custom: "CustomAllReduce | None" = None

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        self._backend = dist.ProcessGroupNCCL(store, rank, size, options)
        self.min_dispatch_tokens = min_dispatch_tokens(size)

    def tune_all_reduce(self, hidden_size: int, dtype: str) -> None:
        from disagg.worker.custom_all_reduce import CustomAllReduce, Unusable, format_timings  # it needs Triton

        device, choice = torch.device("cuda"), os.environ.get(CUSTOM_ALL_REDUCE_VARIABLE, "")
        if choice not in ("", "0", "1"):
            raise Refused(f"{CUSTOM_ALL_REDUCE_VARIABLE} is {choice!r}. Set it to 0 or 1, or unset it.")
        if not _all_agree(self, choice != "0", device):
            return
        is_forced = _all_agree(self, choice == "1", device)
        try:
            custom = CustomAllReduce(self, hidden_size, TORCH_DTYPES[dtype], device, is_forced)
        except Unusable as cause:
            log.warning("Using only NCCL, as the custom all-reduce is unusable: %s", cause)
            return
        log.info("All-reduce and RMSNorm, in microseconds:\n%s", format_timings(custom.timings))
        if custom.is_ever_used:
            self._custom = custom
        else:
            custom.close()

    def all_reduce(self, x: Tensor) -> Tensor:
        total = self._custom(x) if self._custom else None
        return super().all_reduce(x) if total is None else total

    def all_reduce_and_norm(self, x: Tensor, norm: RMSNorm) -> Tensor:
        normed = self._custom(x, (norm.weight.data, norm.eps)) if self._custom else None
        return super().all_reduce_and_norm(x, norm) if normed is None else normed

    def all_gather(self, x: Tensor) -> Tensor:
        return self.start_all_gather(x).wait()

    def start_reduce_scatter(self, x: Tensor) -> InFlight:
        own = torch.empty_like(x[0])
        return _in_flight(self._backend._reduce_scatter_base(own, x), own)

    def start_all_gather(self, x: Tensor) -> InFlight:
        gathered = x.new_empty(self.size, *x.shape)
        return _in_flight(self._backend._allgather_base(gathered, x.contiguous()), gathered)


class GlooCommunicator(_TorchCommunicator):
    """With CUDA tensors, gloo can do little but all-reduce and broadcast.

    Its asynchronous all-gather and reduce-scatter are all-to-alls, which move as many bytes as a ring, in one hop.
    """

    supports_cuda_graphs = False
    min_dispatch_tokens = 64  # dispatch takes five collectives, and the padded exchange two

    def __init__(self, store: Any, rank: int, size: int, host: str) -> None:
        super().__init__(rank, size)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = COLLECTIVE_TIMEOUT
        self._backend = dist.ProcessGroupGloo(store, rank, size, options)

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_zeros(self.size, *x.shape)
        gathered[self.rank] = x
        return self.all_reduce(gathered)

    def start_all_gather(self, x: Tensor) -> InFlight:
        return self.start_all_to_all(x.expand(self.size, *x.shape), [1] * self.size, [1] * self.size)

    def start_reduce_scatter(self, x: Tensor) -> InFlight:
        return self.start_all_to_all(x, [1] * self.size, [1] * self.size).then(lambda parts: parts.sum(0))

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> InFlight:
        return super().start_all_to_all(x.cpu(), sent, received).then(lambda out: out.to(x.device))


def _in_flight(work: Any, out: Tensor) -> InFlight:
    def wait() -> Tensor:
        work.wait()
        return out

    return InFlight(work.is_completed, wait)


def serve_store(host: str) -> Any:
    """The ranks' rendezvous store. It gets our socket, as torch's own would listen on every interface."""
    server = socket.create_server((host, 0))
    port = server.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())


def join_communicators(
    settings: EngineSettings,
    rank: int,
    host: str,
    store_address: Address | None,
    device: torch.device,
    timeout: float = JOIN_SECONDS,
) -> Communicators:
    use_nccl = settings.collectives == "nccl"
    dp_rank, engine_rank = divmod(rank, settings.engine_ranks)
    stage, tp_rank = divmod(engine_rank, settings.tp)

    def join(name: str, member: int, size: int) -> Communicator:
        if size == 1 or store_address is None:
            return Communicator()
        store = dist.PrefixStore(name, dist.TCPStore(*store_address, timeout=COLLECTIVE_TIMEOUT))
        joined = NcclCommunicator(store, member, size) if use_nccl else GlooCommunicator(store, member, size, host)
        _check(joined, device)
        return joined

    # A collective cannot be interrupted, so it runs on a thread that can be abandoned.
    result: Future[Communicators] = Future()

    def join_all() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            tp = join(f"tp{dp_rank}.{stage}", tp_rank, settings.tp)
            ep = join(f"ep{engine_rank}", dp_rank, settings.dp if settings.expert_parallel else 1)
            _check_dispatch(ep, device)
            # Each pair of neighbouring stages has a communicator, named for the earlier stage's rank.
            previous = join(f"pp{rank - settings.tp}", 1, 2) if stage else None
            following = join(f"pp{rank}", 0, 2) if stage < settings.pp - 1 else None
            result.set_result((tp, ep, Pipeline(previous, following) if settings.pp > 1 else None))
        except Exception as error:
            result.set_exception(error)

    Thread(target=join_all, daemon=True).start()
    try:
        return result.result(timeout)
    except TimeoutError:
        hint = "Run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1" if use_nccl else "Check the network between them"
        raise CommunicatorError(f"an all-reduce among the instance's ranks took over {timeout:g} s. {hint}.") from None


def _all_agree(communicator: Communicator, vote: bool, device: torch.device) -> bool:
    return bool(communicator.all_gather(torch.tensor([float(vote)], device=device)).all())


def _check(communicator: Communicator, device: torch.device) -> None:
    size = communicator.size
    total = communicator.all_reduce(torch.tensor([communicator.rank + 1.0], device=device)).item()
    if total != size * (size + 1) / 2:
        raise CommunicatorError(f"an all-reduce over {size} ranks gave the wrong sum, {total}")
    own = torch.full((CHECKED_GATHER_NUMBERS[device.type],), float(communicator.rank), device=device)
    gathered = communicator.all_gather(own)
    if (gathered != torch.arange(size, device=device)[:, None]).any():
        order = gathered[:, 0].int().tolist()
        raise CommunicatorError(f"an all-gather returned the ranks in the order {order}. Try NCCL_NVLS_ENABLE=0.")


def _check_dispatch(ep: Communicator, device: torch.device) -> None:
    """Keeps to the padded exchange if an uneven all-to-all is wrong. This also makes NCCL allocate its buffers now."""
    if ep.size == 1:
        return
    ranks = range(ep.size)
    counts = [1 + ep.rank + other for other in ranks]  # the rows sent to each rank, and those received from it
    repeats = torch.tensor(counts)
    sent = torch.tensor([ep.rank * ep.size + other for other in ranks]).repeat_interleave(repeats)
    expected = torch.tensor([other * ep.size + ep.rank for other in ranks]).repeat_interleave(repeats)
    received = ep.start_all_to_all(sent.to(device), counts, counts).wait()
    if not _all_agree(ep, received.cpu().equal(expected), device):
        log.warning("An all-to-all gave wrong results, so the experts will get their tokens only by all-gather")
        ep.min_dispatch_tokens = None

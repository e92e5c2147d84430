"""Joins an instance's ranks into groups, and proves that they can reach each other."""

import socket
from concurrent.futures import Future
from threading import Thread

import torch
from torch._C._distributed_c10d import PrefixStore, TCPStore

from disagg.models.groups import PATIENCE, Group
from disagg.settings import EngineSettings
from disagg.wire import Address

DEADLINE = 120.0


class BrokenFabric(Exception):
    pass


def host_rendezvous(host: str) -> TCPStore:
    """On a socket of our own, as torch's would listen on every interface."""
    server = socket.create_server((host, 0))
    port = server.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())


def join_groups(
    settings: EngineSettings,
    rank: int,
    host: str,
    rendezvous: Address,
    device: torch.device,
    deadline: float = DEADLINE,
) -> tuple[Group, Group]:
    """The TP group and the expert group. A collective cannot be interrupted, so a thread takes the risk."""
    nccl = device.type == "cuda" and not settings.shared_gpu
    replica, shard = divmod(rank, settings.tp)
    joined: Future[tuple[Group, Group]] = Future()

    def checked(name: str, member: int, size: int) -> Group:
        if size == 1:
            return Group()
        group = Group.join(PrefixStore(name, TCPStore(*rendezvous, timeout=PATIENCE)), member, size, host, nccl)
        if (total := group.sum(torch.tensor([member + 1.0], device=device)).item()) != size * (size + 1) / 2:
            raise BrokenFabric(f"an all-reduce over {size} ranks gave the wrong sum, {total}")
        return group

    def join() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            sharing = (replica, settings.dp) if settings.expert_parallel else (0, 1)
            joined.set_result((checked(f"tp{replica}", shard, settings.tp), checked(f"ep{shard}", *sharing)))
        except Exception as error:
            joined.set_exception(error)

    Thread(target=join, daemon=True).start()
    try:
        return joined.result(deadline)
    except TimeoutError:
        hint = "Run with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1" if nccl else "Check the network between them"
        raise BrokenFabric(f"an all-reduce among the instance's ranks took over {deadline:g} s. {hint}.") from None

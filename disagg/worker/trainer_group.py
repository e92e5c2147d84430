"""The receiving end of a trainer's broadcasts. It joins the trainer as a vLLM worker would, and writes to a file."""

import ctypes
import mmap
import pickletools
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from disagg.checkpoint.sent_tensors import Broadcast
from disagg.settings import Address, Collectives
from disagg.worker.distributed import COLLECTIVE_TIMEOUT, dist
from topology.errors import Refused

JOIN_SECONDS = 300  # as in vLLM
UNIQUE_ID_BYTES = 128
UNIQUE_ID_KEY = "broadcast_from/0/0"  # where vLLM's StatelessProcessGroup puts the first object that rank 0 sends
COPY_BYTES = 32 << 20
COPY_THREADS = 8  # most of a copy's time goes to the file's page faults
NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = 1, 7, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class _Nccl:
    """vLLM's trainers make a bare NCCL communicator, which torch.distributed cannot join."""

    def __init__(self, unique_id: bytes, rank: int, size: int) -> None:
        token = torch.zeros(1, device="cuda")
        self._library = ctypes.CDLL("libnccl.so.2")  # the copy that torch has loaded
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._communicator = ctypes.c_void_p()
        own_id = _UniqueId.from_buffer_copy(unique_id)
        self._check(self._library.ncclCommInitRank(ctypes.byref(self._communicator), size, own_id, rank))
        self._run(self._library.ncclAllReduce, token, NCCL_FLOAT32, NCCL_SUM)  # vLLM warms a communicator up so

    def broadcast(self, buffer: Tensor, root: int) -> None:
        self._run(self._library.ncclBroadcast, buffer, NCCL_UINT8, root)

    def _run(self, collective: Any, buffer: Tensor, dtype: int, operand: int) -> None:
        stream = torch.cuda.current_stream()
        pointer, count = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(buffer.numel())
        handles = self._communicator, ctypes.c_void_p(stream.cuda_stream)
        self._check(collective(pointer, pointer, count, dtype, operand, *handles))
        stream.synchronize()

    def _check(self, status: int) -> None:
        if status:
            raise ConnectionError(f"NCCL failed: {self._library.ncclGetErrorString(status).decode()}")


class _Gloo:
    def __init__(self, store: Any, rank: int, size: int, host: str) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = COLLECTIVE_TIMEOUT
        self._backend = dist.ProcessGroupGloo(store, rank, size, options)

    def broadcast(self, buffer: Tensor, root: int) -> None:
        self._backend.broadcast(buffer, root).wait()


class TrainerGroup:
    """A collective with a dead trainer can hang for good, so this belongs in a process that may be killed."""

    def __init__(self, backend: Collectives, master: Address | bytes, rank: int, size: int) -> None:
        """`master` is the address of the trainer's TCPStore, or NCCL's unique id."""
        self._device = torch.device("cuda" if backend == "nccl" else "cpu")
        self._group: _Nccl | _Gloo
        if isinstance(master, bytes):
            self._group = _Nccl(master, rank, size)
            return
        self._store = dist.TCPStore(*master, size, timeout=timedelta(seconds=JOIN_SECONDS))
        if backend == "nccl":
            self._group = _Nccl(unique_id_in(self._store.get(UNIQUE_ID_KEY)), rank, size)
        else:
            self._group = _Gloo(self._store, rank, size, _own_address(master))

    def receive(self, path: Path, header: bytes, broadcasts: list[Broadcast], root: int) -> None:
        """The file must have its full size already."""
        with path.open("r+b") as file, ThreadPoolExecutor(COPY_THREADS) as threads:
            memory = mmap.mmap(file.fileno(), 0)
            memory.write(header)
            contents = torch.frombuffer(memory, dtype=torch.uint8)
            for pieces in broadcasts:
                buffer = self._broadcast(pieces[-1].buffer_offset + pieces[-1].num_bytes, root)
                targets = [part for _, at, size in pieces for part in contents[at : at + size].split(COPY_BYTES)]
                sources = [part for at, _, size in pieces for part in buffer[at : at + size].split(COPY_BYTES)]
                list(threads.map(Tensor.copy_, targets, sources))
                del buffer, sources
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _broadcast(self, num_bytes: int, root: int) -> Tensor:
        buffer = torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        self._group.broadcast(buffer, root)
        return buffer


def unique_id_in(pickled: bytes) -> bytes:
    """vLLM pickles the id. Loading a pickle could run any code, so this only reads its constants."""
    try:
        constants = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, bytes)]
        return next(each for each in constants if len(each) == UNIQUE_ID_BYTES)
    except (ValueError, StopIteration):
        raise Refused("The trainer's store holds no NCCL id. Does the trainer use vLLM's NCCL engine?") from None


def _own_address(peer: Address) -> str:
    """The address from which this host reaches the peer. No packet is sent."""
    family, _, _, _, address = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])

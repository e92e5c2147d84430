"""Collectives among ranks: NCCL between GPUs, gloo on the CPU or on a shared GPU."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A rank that dies or freezes is found by its supervisor long before this.
PATIENCE = timedelta(minutes=30)


class Group:
    """With no back end, a group of one whose collectives cost nothing."""

    def __init__(self, rank: int = 0, size: int = 1, backend: Any = None, nccl: bool = False) -> None:
        self.rank, self.size, self._backend, self._nccl = rank, size, backend, nccl
        self.capturable = backend is None or nccl

    @staticmethod
    def join(store: Any, rank: int, size: int, host: str, nccl: bool) -> "Group":
        c10d: Any = dist
        if nccl:
            options = c10d.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            return Group(rank, size, c10d.ProcessGroupNCCL(store, rank, size, options), nccl)
        options = c10d.ProcessGroupGloo._Options()
        options._devices, options._timeout = [c10d.ProcessGroupGloo.create_device(hostname=host)], PATIENCE
        return Group(rank, size, c10d.ProcessGroupGloo(store, rank, size, options))

    def share(self, total: int) -> slice:
        """This rank's part of `total` things."""
        return slice(total * self.rank // self.size, total * (self.rank + 1) // self.size)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self._backend:
            self._backend.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[size, *x.shape]"""
        if self._nccl:
            stacked = x.new_empty(self.size, *x.shape)
            self._backend._allgather_base(stacked, x.contiguous()).wait()
            return stacked
        stacked = x.new_zeros(self.size, *x.shape)  # gloo can do little but sum with CUDA tensors
        stacked[self.rank] = x
        return self.sum(stacked)

    def sum_and_split(self, x: Tensor) -> Tensor:
        """This rank's row of the sum of [size, ...] tensors."""
        if not self._nccl:
            return self.sum(x)[self.rank]
        mine = torch.empty_like(x[0])
        self._backend._reduce_scatter_base(mine, x).wait()
        return mine

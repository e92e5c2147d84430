"""Blocks of KV in host memory. Each is a frame, packed and checked by the same codec as a hand-off's frames.

Blocks are packed into a buffer on the device, and the copy engine moves them from there. A kernel that wrote straight
to host memory would stall the model's kernels for as long as the bytes take to cross PCIe.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from kv_transfer.codec import Codec, DeviceEvent
from kv_transfer.cuda_driver import pin
from kv_transfer.layout import KVLayout
from kv_transfer.messages import BlockCopy, CopyBlocks, Frame, TransferDone
from kv_transfer.staging import StagedFrame, align, frame_offsets

BUFFER_BYTES = 40 << 20  # about 1 ms over PCIe; a load may wait for two such batches of stores
MAX_BLOCKS_AT_ONCE = 32  # each block is a copy to launch, on the thread that also launches steps
MAX_BATCHES_IN_FLIGHT = 2
INT32_MAX = (1 << 31) - 1


@dataclass
class _Job:
    command: CopyBlocks
    ready: DeviceEvent  # earlier work that may still write to its blocks
    unlaunched: list[BlockCopy]  # sorted by cache group
    damaged: frozenset[BlockCopy] = frozenset()


class _Batch(NamedTuple):
    job: _Job
    copies: Sequence[BlockCopy]
    is_last: bool
    corrupt: Tensor | None  # [copies], for a load
    done: DeviceEvent


def stored_block_bytes(layout: KVLayout, block_size: int) -> int:
    """The size of one rank's shard of a block in host memory, checksums included."""
    *_, num_bytes = frame_offsets(_frame(0, layout, 0, block_size), layout)
    return align(num_bytes)


class HostStore:
    def __init__(
        self,
        layouts: Sequence[KVLayout],
        block_sizes: Sequence[int],
        pool_sizes: Sequence[int],
        rank: int,
        codec: Codec,
        device: torch.device,
        emit: Callable[[TransferDone], None],
    ) -> None:
        """Each cache group has a layout, a block size and a pool size. Host blocks are numbered from 1."""
        self._codec = codec
        self._on_gpu = device.type == "cuda"
        self._emit = emit
        sizes = list(map(stored_block_bytes, layouts, block_sizes))
        self._memory = [torch.empty(shape, dtype=torch.uint8) for shape in zip(pool_sizes, sizes, strict=True)]
        # Copies run in order, so all batches and groups can share one buffer.
        buffer = torch.empty(max(BUFFER_BYTES, *sizes), dtype=torch.uint8, device=device)
        self._slots: list[Sequence[Tensor]] = []
        self._staged: list[StagedFrame] = []
        for group, (layout, size) in enumerate(zip(layouts, sizes, strict=True)):
            slots = buffer[: min(len(buffer) // size, MAX_BLOCKS_AT_ONCE) * size].view(-1, size)
            self._slots.append(slots.unbind())
            self._staged.append(StagedFrame(_frame(group, layout, rank, block_sizes[group]), layout, slots))
        if self._on_gpu:
            for memory in self._memory:
                pin(memory, owner=self)
            self._warm_up()
        self._loads: deque[_Job] = deque()
        self._stores: deque[_Job] = deque()
        self._in_flight: deque[_Batch] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._stores or self._in_flight)

    def start(self, command: CopyBlocks, ready: DeviceEvent) -> None:
        job = _Job(command, ready, sorted(command.copies, key=attrgetter("group")))
        (self._stores if command.to_host else self._loads).append(job)

    def advance(self) -> None:
        """Loads go first, as a request waits for them."""
        queue = next((jobs for jobs in (self._loads, self._stores) if jobs and jobs[0].ready.query()), None)
        if queue and len(self._in_flight) < MAX_BATCHES_IN_FLIGHT:
            self._in_flight.append(self._launch(queue[0]))
            if self._in_flight[-1].is_last:
                queue.popleft()
        while self._in_flight and self._in_flight[0].done.query():
            job, copies, is_last, corrupt, _ = self._in_flight.popleft()
            if corrupt is not None:
                job.damaged |= {copy for copy, flag in zip(copies, corrupt.tolist(), strict=True) if flag}
            if is_last:
                self._emit(TransferDone(job.command.id, damaged=job.damaged))

    def _launch(self, job: _Job) -> _Batch:
        group = job.unlaunched[0].group
        copies = list(takewhile(lambda copy: copy.group == group, job.unlaunched[: len(self._slots[group])]))
        del job.unlaunched[: len(copies)]
        blocks = self._upload(copies)
        slots = self._slots[group][: len(copies)]
        on_host = [self._memory[group][copy.host_block - 1] for copy in copies]
        corrupt = None
        if job.command.to_host:
            self._codec.copy_blocks(self._staged[group], blocks, None)
            self._codec.copy_bytes(on_host, slots)
        else:
            corrupt = torch.zeros(len(copies), dtype=torch.int32, pin_memory=self._on_gpu)
            self._codec.copy_bytes(slots, on_host)
            self._codec.copy_blocks(self._staged[group], blocks, corrupt)
        return _Batch(job, copies, not job.unlaunched, corrupt, self._codec.record_copies())

    def _upload(self, copies: Sequence[BlockCopy]) -> Tensor:
        """Returns [copies, 2]: device block and key. The key seeds the checksum, so a block of other tokens fails."""
        pairs = array("i", [number for copy in copies for number in (copy.device_block, copy.key & INT32_MAX)])
        return self._codec.upload_table(pairs.tobytes()).view(-1, 2)

    def _warm_up(self) -> None:
        """Compiles the kernels with block 0, which is for padding."""
        corrupt = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        for group, staged in enumerate(self._staged):
            for flags in (None, corrupt):
                self._codec.copy_blocks(staged, self._upload([BlockCopy(group, 0, 0, 0)]), flags)
        torch.cuda.synchronize()


def _frame(group: int, layout: KVLayout, rank: int, block_size: int) -> Frame:
    heads = layout.heads_of(rank)
    return Frame(0, group, (0, layout.rank_layers), (heads.start, heads.stop), (0, block_size), layout.dtype)

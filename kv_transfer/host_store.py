"""Blocks of KV in host memory. Each is a frame, packed and checked by the same codec as those of a hand-off."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kv_transfer.codec import Codec, DeviceEvent
from kv_transfer.cuda_driver import pin
from kv_transfer.layout import KVLayout
from kv_transfer.messages import BlockCopy, BlocksCopied, CopyBlocks, Frame
from kv_transfer.staging import StagedFrame, align, frame_offsets

BLOCKS_AT_ONCE = 32  # each is a launch, and the engine's thread has steps to launch too
MAX_BATCHES_IN_FLIGHT = 2
ALIGNED_INTS = 4  # Triton compiles a kernel again for a tensor that does not start at a multiple of 16 bytes


@dataclass
class _Job:
    command: CopyBlocks
    ready: DeviceEvent  # earlier work that may still write to its blocks
    num_launched: int = 0
    damaged: tuple[BlockCopy, ...] = ()


class _Batch(NamedTuple):
    job: _Job
    copies: Sequence[BlockCopy]
    is_last: bool
    corrupt: Tensor  # [copies, ALIGNED_INTS]
    done: DeviceEvent


def stored_block_bytes(layout: KVLayout, block_size: int) -> int:
    """One rank's part of a block, with its checksums."""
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
        on_gpu: bool,
        emit: Callable[[BlocksCopied], None],
    ) -> None:
        """Each cache group has a layout, a block size and a pool size. Host blocks are numbered from 1."""
        self._codec = codec
        self._on_gpu = on_gpu
        self._emit = emit
        self._memory = [
            torch.empty(pool_size, stored_block_bytes(layout, block_size), dtype=torch.uint8)
            for layout, block_size, pool_size in zip(layouts, block_sizes, pool_sizes, strict=True)
        ]
        self._frames = [
            StagedFrame(_frame(group, layout, rank, block_sizes[group]), layout, self._memory[group])
            for group, layout in enumerate(layouts)
        ]
        if on_gpu:
            for memory in self._memory:
                pin(memory, owner=self)
        self._loads: deque[_Job] = deque()
        self._stores: deque[_Job] = deque()
        self._in_flight: deque[_Batch] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._stores or self._in_flight)

    def start(self, command: CopyBlocks, ready: DeviceEvent) -> None:
        (self._stores if command.to_host else self._loads).append(_Job(command, ready))

    def advance(self) -> None:
        """Loads go first, as a request waits for them."""
        queue = next((jobs for jobs in (self._loads, self._stores) if jobs and jobs[0].ready.query()), None)
        if queue and len(self._in_flight) < MAX_BATCHES_IN_FLIGHT:
            self._in_flight.append(self._launch(queue[0]))
            if self._in_flight[-1].is_last:
                queue.popleft()
        while self._in_flight and self._in_flight[0].done.query():
            job, copies, is_last, corrupt, _ = self._in_flight.popleft()
            job.damaged += tuple(copy for copy, flag in zip(copies, corrupt[:, 0].tolist(), strict=True) if flag)
            if is_last:
                self._emit(BlocksCopied(job.command.job, job.damaged))

    def _launch(self, job: _Job) -> _Batch:
        copies = job.command.copies[job.num_launched : job.num_launched + BLOCKS_AT_ONCE]
        job.num_launched += len(copies)
        blocks = array("i", [copy.device_block for copy in copies for _ in range(ALIGNED_INTS)])
        block_tables = self._codec.upload_table(blocks.tobytes()).view(len(copies), -1)
        corrupt = torch.zeros(len(copies), ALIGNED_INTS, dtype=torch.int32, pin_memory=self._on_gpu)
        # The checksum depends on the key, so a block that holds other tokens fails it.
        frames = [self._frames[copy.group].in_slot(copy.host_block - 1, copy.key) for copy in copies]
        done = self._codec.copy_frames(frames, block_tables, None if job.command.to_host else corrupt)
        return _Batch(job, copies, job.num_launched == len(job.command.copies), corrupt, done)


def _frame(group: int, layout: KVLayout, rank: int, block_size: int) -> Frame:
    heads = layout.heads_of(rank)
    return Frame(0, group, (0, layout.rank_layers), (heads.start, heads.stop), (0, block_size), layout.dtype)

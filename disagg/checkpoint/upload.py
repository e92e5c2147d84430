"""Copies a checkpoint's tensors from the page cache to the GPU.

From pageable memory, CUDA stages a copy on the calling thread, which also takes every page fault of the mapped file.
That is far slower than PCIe. So several threads each copy a piece to pinned memory, and from there to the GPU.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

PIECE_BYTES = 8 << 20
NUM_THREADS = 8

_threads = ThreadPoolExecutor(NUM_THREADS, "upload")


def upload(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)` on the default stream, for two tensors [rows, ...] of the same shape."""
    rows = max(PIECE_BYTES // target[0].nbytes, 1)
    list(_threads.map(_upload_piece, target.split(rows), source.split(rows)))


def _upload_piece(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode():  # each thread has its own mode
        pinned = torch.empty(target.shape, dtype=target.dtype, device="cpu", pin_memory=target.is_cuda)
        target.copy_(pinned.copy_(source))  # it blocks, so torch can reuse the pinned memory at once

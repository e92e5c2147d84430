"""Runs kernels on a side CUDA stream, concurrently with those that follow on the current stream."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_thread = threading.local()


def start_on_side_stream(compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    """This needs no `record_stream`, although torch's allocator reuses freed memory without regard for other streams.

    x stays alive until the current stream has waited for `compute`. The result's memory can be reused only by a later
    `compute`, which first waits for the current stream. For that to hold, each thread needs its own side stream.
    """
    if not x.is_cuda:  # in Triton's interpreter
        return lambda: compute(x)
    side_streams = vars(_thread)
    if str(x.device) not in side_streams:
        side_streams[str(x.device)] = torch.cuda.Stream(x.device)
    side = side_streams[str(x.device)]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = compute(x)
    finished = side.record_event()

    def wait() -> Tensor:
        torch.cuda.current_stream(x.device).wait_event(finished)
        return result

    return wait

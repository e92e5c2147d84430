"""Runs kernels on a second stream, beside those that follow on the current one."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_thread = threading.local()


def start_on_side_stream(compute: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Tensor]:
    """torch reuses freed memory on the stream that allocated it, with no regard for the other. Both ways are safe here.

    x lives until the current stream has waited for `compute`. The result's memory is reused only by a later `compute`,
    which first waits for the current stream. That needs a side stream for each thread.
    """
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

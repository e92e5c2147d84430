"""Sets up our own all-reduce (kernels/gpu/all_reduce.py) for a TP group, and chooses the batch sizes that use it.

At start, each method is checked against NCCL and timed, inside a CUDA graph and with the norm that follows it. All
ranks see all timings, so they choose alike. If any rank fails to set it up or gets a wrong result, all keep NCCL.

torch's symmetric memory does not serve here. It refuses ranks whose GPUs have the same index, and each of our ranks
sees its own as cuda:0. Its all-reduces also cannot fuse the norm.
"""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import ceil
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from disagg.kernels.gpu import rms_norm
from disagg.kernels.gpu.all_reduce import FOREVER, Inboxes, InboxLayout, Norm
from disagg.layers.context import Communicator
from kv_transfer.cuda_driver import DriverMemory, IpcHandle, close_ipc_mapping

T = TypeVar("T")

NCCL, ONE_SHOT, TWO_SHOT = "NCCL", "one-shot", "two-shot"
TIMED_TOKENS = (1, 8, 32, 64, 128, 256)  # a batch uses the method of the next size up, and a larger one uses NCCL
TRIAL_POLLS = 1 << 22  # a few seconds: where writes between GPUs are silently lost, the check must end
TRIAL_CALLS, TIME_SLICED_TRIAL_CALLS = 20, 2
TIME_SLICED_SECONDS = 1e-3  # an all-reduce of one token takes this long only if the ranks share a GPU
REPLAYS = 3
LARGEST_INPUT = 15  # sums of such integers are exact in bfloat16, in any order
HANDLE_BYTES = 64
ALLOCATION_BYTES = 2 << 20  # the driver would pack a smaller allocation with others, and IPC would expose those too


class Unusable(Exception):
    """Every rank of the group raises this together."""


class Timing(NamedTuple):
    num_tokens: int
    seconds: dict[str, float]  # by method, on the slowest rank
    used: str


class CustomAllReduce:
    def __init__(
        self, group: Communicator, hidden_size: int, dtype: torch.dtype, device: torch.device, is_forced: bool = False
    ) -> None:
        """A collective, which raises `Unusable`. `group` must not use a custom all-reduce yet.

        If `is_forced`, it is used even at the sizes where NCCL is faster.
        """
        self._is_forced = is_forced
        self._group = group
        self._hidden_size = hidden_size
        self._dtype = dtype
        self._device = device
        if hidden_size * dtype.itemsize % 4:
            raise Unusable(f"the hidden size {hidden_size} is odd")
        self._norm = (torch.linspace(0.5, 2, hidden_size, dtype=dtype, device=device), 1e-6)
        self._mappings = ExitStack()
        try:
            self._inboxes = self._open_inboxes()
            self._together("compile the kernel", self._compile)
            self.timings = self._run_trials()
            self._together("finish its trials", self._check_inbox_is_empty)
        except Unusable:
            self.close()
            raise
        self._methods = [timing.used for timing in self.timings]

    def __call__(self, x: Tensor, norm: Norm | None = None) -> Tensor | None:
        """As `Inboxes.all_reduce`, or None if NCCL should sum x. That depends only on what all ranks have in common."""
        size_index = bisect_left(TIMED_TOKENS, len(x))
        is_covered = x.shape[1:] == (self._hidden_size,) and x.dtype == self._dtype and size_index < len(TIMED_TOKENS)
        if not is_covered or self._methods[size_index] == NCCL:
            return None
        assert x.is_contiguous()
        return self._inboxes.all_reduce(x, norm, self._methods[size_index] == TWO_SHOT, FOREVER)

    @property
    def is_ever_used(self) -> bool:
        return set(self._methods) != {NCCL}

    def close(self) -> None:
        """A collective. Each rank's inbox must outlive its peers' mappings of it."""
        self._mappings.close()
        self._gather([0.0])

    def _open_inboxes(self) -> Inboxes:
        group = self._group
        layout = InboxLayout(group.size, TIMED_TOKENS[-1], self._hidden_size * self._dtype.itemsize // 4)
        own, handle = self._together("allocate its inbox", partial(_allocate, layout.num_words))
        self._own_inbox = own  # see `close`
        packed = torch.tensor(list(handle.raw + handle.host.encode()), dtype=torch.uint8, device=self._device)
        handles = [bytes(each) for each in group.all_gather(packed).tolist()]

        def map_inbox(rank: int) -> int:
            if rank == group.rank:
                return own.data_ptr()
            address = IpcHandle(handles[rank][HANDLE_BYTES:].decode(), handles[rank][:HANDLE_BYTES]).open()
            if address is None:
                raise OSError(f"rank {rank} is on another host, or its GPU has no peer-to-peer access")
            self._mappings.callback(close_ipc_mapping, address)
            return address

        return self._together(
            "map its peers' memory", lambda: Inboxes(layout, group.rank, own, list(map(map_inbox, range(group.size))))
        )

    def _compile(self) -> None:
        """With no tokens, nothing is launched. So no rank waits in a kernel while another compiles."""
        no_tokens = self._norm[0].new_empty(0, self._hidden_size)
        for norm in (None, self._norm):
            self._inboxes.all_reduce(no_tokens, norm, two_shot=False)
        rms_norm(self._norm[0][None], *self._norm)

    def _run_trials(self) -> list[Timing]:
        first = self._trial(1, TIME_SLICED_TRIAL_CALLS)
        num_calls = TIME_SLICED_TRIAL_CALLS if first.seconds[NCCL] > TIME_SLICED_SECONDS else TRIAL_CALLS
        return [self._trial(num_tokens, num_calls) for num_tokens in TIMED_TOKENS]

    def _trial(self, num_tokens: int, num_calls: int) -> Timing:
        group = self._group
        generator = torch.Generator(self._device).manual_seed(num_tokens * group.size + group.rank)
        inputs = self._norm[0].new_empty(num_calls, num_tokens, self._hidden_size)
        inputs.random_(-LARGEST_INPUT, LARGEST_INPUT + 1, generator=generator)
        group.all_reduce(inputs[0].clone())  # NCCL connects at the first use of an algorithm, which a capture forbids
        sums, normed, nccl_seconds = _time(lambda x: rms_norm(group.all_reduce(x), *self._norm), inputs)

        def check(two_shot: bool) -> None:
            if not self._inboxes.all_reduce(inputs[0].clone(), None, two_shot, TRIAL_POLLS).equal(sums[0]):
                raise ArithmeticError("its sum differs from NCCL's")

        def check_and_time(two_shot: bool) -> float:
            reduce = partial(self._inboxes.all_reduce, norm=self._norm, two_shot=two_shot, max_polls=TRIAL_POLLS)
            own_sums, own_normed, seconds = _time(reduce, inputs)
            if not own_sums.equal(sums) or not own_normed.allclose(normed, rtol=0.01, atol=1e-4):
                raise ArithmeticError("its result in a CUDA graph differs from NCCL's")
            return seconds

        seconds = {NCCL: nccl_seconds}
        for method in (ONE_SHOT, TWO_SHOT) if group.size > 2 else (ONE_SHOT,):  # two ranks would save no bytes
            what = f"run {method} at a batch size of {num_tokens}"
            self._together(what, partial(check, method == TWO_SHOT))
            seconds[method] = self._together(what, partial(check_and_time, method == TWO_SHOT))
        slowest = map(max, zip(*self._gather(list(seconds.values())), strict=True))
        seconds = dict(zip(seconds, slowest, strict=True))
        choices = [method for method in seconds if method != NCCL or not self._is_forced]
        return Timing(num_tokens, seconds, min(choices, key=seconds.__getitem__))

    def _check_inbox_is_empty(self) -> None:
        """Only a graph's last replay is compared. A timeout in an earlier one can leave data for a real step to sum."""
        if not self._inboxes.is_empty():
            raise TimeoutError("a peer's data arrived late")

    def _together(self, what: str, step: Callable[[], T]) -> T:
        """Runs a step that has no NCCL collective. If it fails on any rank, all raise `Unusable`."""
        problem = None
        try:
            result = step()
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        failed = [rank for rank, (has_failed,) in enumerate(self._gather([problem is not None])) if has_failed]
        if problem:
            raise Unusable(f"rank {self._group.rank} could not {what} ({problem})")
        if failed:
            raise Unusable(f"rank {failed[0]} could not {what}")
        return result

    def _gather(self, numbers: list[float]) -> list[list[float]]:
        own = torch.tensor(numbers, dtype=torch.float32, device=self._device)
        return self._group.all_gather(own).tolist()


def format_timings(timings: list[Timing]) -> str:
    """A table of microseconds, with a row for each batch size."""
    rows = [["tokens", *timings[0].seconds, "used"]]
    for timing in timings:
        microseconds = [f"{seconds * 1e6:.1f}" for seconds in timing.seconds.values()]
        rows.append([str(timing.num_tokens), *microseconds, timing.used])
    return "\n".join("".join(f"{cell:>10}" for cell in row) for row in rows)


def _allocate(num_words: int) -> tuple[Tensor, IpcHandle]:
    memory = torch.as_tensor(DriverMemory(ceil(4 * num_words / ALLOCATION_BYTES) * ALLOCATION_BYTES))
    handle = IpcHandle.of(memory.data_ptr())
    if handle is None:
        raise OSError("this GPU has no CUDA IPC")
    return memory.view(torch.int32).zero_(), handle


def _time(reduce: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, Tensor, float]:
    """Runs `reduce` on a copy of each of `inputs` [calls, tokens, hidden], in one CUDA graph.

    Returns those copies, its results, and the seconds that a call takes.
    """
    copies, graph = torch.empty_like(inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = [reduce(x) for x in copies]
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for start, end in events:
        copies.copy_(inputs)
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    # The first replay is left out, as it waits for the ranks that start late.
    milliseconds: float = min(start.elapsed_time(end) for start, end in events[1:])
    return copies, torch.stack(results), milliseconds / 1e3 / len(inputs)

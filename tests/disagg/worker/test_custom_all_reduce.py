"""The custom all-reduce between processes: on GPUs over CUDA IPC, and on the CPU interpreted, over shared memory."""

import mmap
import multiprocessing
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from disagg.kernels import reference
from disagg.kernels.gpu.all_reduce import Inboxes, InboxLayout
from disagg.worker import custom_all_reduce
from disagg.worker.custom_all_reduce import NCCL, ONE_SHOT, TWO_SHOT, CustomAllReduce, Unusable
from disagg.worker.distributed import GlooCommunicator, NcclCommunicator, dist, serve_store
from tests.spawned_ranks import LOOPBACK, in_processes, kept, take_gpu

EPS = 1e-6
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="it needs Triton's interpreter")


def noise(rank, call, shape, dtype):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(100 * call + rank)).to(dtype)
    x[:, :4] = torch.tensor([0.0, -0.0, 0.0, 0.0])  # words that are 0 or only a sign bit must arrive too
    return x


def expected(num_ranks, call, shape, dtype):
    return sum(noise(rank, call, shape, dtype).double() for rank in range(num_ranks))


def shared_zeros(*shape, dtype=torch.int32):
    return torch.frombuffer(mmap.mmap(-1, torch.Size(shape).numel() * dtype.itemsize), dtype=dtype).view(shape)


def shared_inboxes(num_ranks, width, dtype):
    layout = InboxLayout(num_ranks, 3, width * dtype.itemsize // 4)
    memory = shared_zeros(num_ranks, layout.num_words)
    ranks = [Inboxes(layout, rank, own, [each.data_ptr() for each in memory]) for rank, own in enumerate(memory)]
    for each in ranks:
        each._squares = shared_zeros(*each._squares.shape)
    return layout, ranks


def run_only_programs_of(part):
    """A token's programs wait for each other, but the interpreter runs them in turn. So each gets its own process."""
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.InterpretedFunction.run
    interpreter.InterpretedFunction.run = lambda *args, grid, **options: launch(*args, grid=(1, grid[1]), **options)
    builder.set_grid_idx = lambda _, *rest: setattr(builder, "grid_idx", (part, *rest))


@interpreted
@pytest.mark.parametrize(
    ("num_ranks", "width", "dtype"),
    [(2, 520, torch.float16), pytest.param(3, 300, torch.float32, marks=pytest.mark.slow)],
)
def test_ranks_that_drift_apart_get_the_same_right_sums(num_ranks, width, dtype):
    layout, ranks = shared_inboxes(num_ranks, width, dtype)
    calls = [(3, False), (1, True), (3, True), (2, False), (3, False)]  # tokens, and whether it is two-shot
    gain = torch.rand(width).to(dtype)

    def run(rank, part):
        run_only_programs_of(part)
        results = []
        for call, (num_tokens, two_shot) in enumerate(calls):
            time.sleep(0.05 * (call % num_ranks == rank))
            x = noise(rank, call, (num_tokens, width), dtype)
            both = torch.stack([x, ranks[rank].all_reduce(x, (gain, EPS), two_shot)])
            results.append(both.split(layout.chunk_words * 4 // dtype.itemsize, 2)[part].numpy())
        return results

    assert layout.num_chunks == 2
    parts = in_processes("fork", [partial(run, rank, part) for rank in range(num_ranks) for part in range(2)])
    for call, (num_tokens, _) in enumerate(calls):
        own = [torch.from_numpy(each[call]) for each in parts]
        first, *others = (torch.cat(own[at : at + 2], 2) for at in range(0, len(own), 2))
        assert all(other.equal(first) for other in others)
        torch.testing.assert_close(first[0], expected(num_ranks, call, (num_tokens, width), dtype).to(dtype))
        torch.testing.assert_close(first[1], reference.rms_norm(first[0], gain, EPS), rtol=2e-3, atol=1e-4)
    assert all(each.is_empty() for each in ranks)


@interpreted
def test_a_rank_waits_for_an_absent_peer_unless_it_is_a_trial():
    _, ranks = shared_inboxes(2, 8, torch.float32)
    x = shared_zeros(1, 8, dtype=torch.float32).fill_(1)
    waiting = multiprocessing.get_context("fork").Process(target=ranks[0].all_reduce, args=(x, None, False))
    waiting.start()
    try:
        waiting.join(0.5)
        assert waiting.is_alive() and x.unique().tolist() == [1]
        ranks[1].all_reduce(torch.full((1, 8), 2.0), None, False)
        waiting.join()
    finally:
        waiting.kill()
    assert x.unique().tolist() == [3]
    assert ranks[1].all_reduce(torch.full((1, 8), 2.0), None, False, max_polls=3).unique().tolist() == [2]


def choose_on_the_cpu(fault, is_forced, port, memory, rank):
    """The start-up trials over gloo, with shared memory for CUDA IPC, and made-up timings that differ by rank."""
    seconds = iter([[2, 1, 3], [2, 1, 3], [2, 1 + 2 * rank, 1.5], [2, 1 + rank, 3 - rank]])
    clock = (each / 1e6 for row in seconds for each in row)

    def time_calls(reduce, inputs):
        copies = inputs.clone()
        results = torch.stack([reduce(x) for x in copies])
        is_last_trial = inputs.shape[1] == 4 and getattr(reduce, "keywords", {}).get("two_shot")
        if fault == "late write" and rank == 1 and is_last_trial:
            memory[rank, 0] = 1
        return copies, results, next(clock)

    def handle(host, raw):
        is_cut_off = fault == "no peer access" and rank == 1
        owner = 3 if fault == "lost writes" and rank == 1 else raw[0]
        return SimpleNamespace(host=host, raw=raw, open=lambda: None if is_cut_off else memory[owner].data_ptr())

    max_polls = 20 if fault == "lost writes" else 1 << 20
    vars(custom_all_reduce).update(
        TIMED_TOKENS=(1, 2, 4), TRIAL_CALLS=2, TRIAL_POLLS=max_polls, _time=time_calls, IpcHandle=handle,
        _allocate=lambda _: (memory[rank], handle("here", bytes([rank] * 64))), close_ipc_mapping=lambda _: None,
    )  # fmt: skip
    group = GlooCommunicator(dist.TCPStore(LOOPBACK, port), rank, 3, LOOPBACK)
    try:
        custom = CustomAllReduce(group, 8, torch.float32, torch.device("cpu"), is_forced)
    except Unusable as cause:
        return str(cause), group.all_reduce(torch.ones(1)).item()
    sums = [custom(torch.ones(shape)) for shape in [(1, 8), (2, 8), (3, 8), (5, 8), (1, 4)]]
    return [each.used for each in custom.timings], [each if each is None else each.mean().item() for each in sums]


def choose_on_three_ranks(fault, is_forced=False):
    store, memory = serve_store(LOOPBACK), shared_zeros(4, InboxLayout(3, 4, 8).num_words)
    choose = partial(choose_on_the_cpu, fault, is_forced, store.port, memory)
    return in_processes("fork", [partial(choose, rank) for rank in range(3)])


@interpreted
def test_all_ranks_choose_by_the_slowest_ranks_timings():
    assert choose_on_three_ranks(None) == [([ONE_SHOT, TWO_SHOT, NCCL], [3, 3, None, None, None])] * 3
    assert choose_on_three_ranks(None, True) == [([ONE_SHOT, TWO_SHOT, ONE_SHOT], [3, 3, 3, None, None])] * 3


@interpreted
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no peer access", "peer-to-peer"),
        ("lost writes", "differs from NCCL"),
        pytest.param("late write", "arrived late", marks=pytest.mark.slow),
    ],
)
def test_one_ranks_fault_makes_all_keep_nccl(fault, cause):
    results = choose_on_three_ranks(fault)
    assert all("could not" in message and total == 3 for message, total in results)
    assert any(cause in message for message, _ in results)


def run_on_a_gpu(port, num_ranks, width, dtype, rank):
    take_gpu(rank, num_ranks)
    group = NcclCommunicator(dist.TCPStore(LOOPBACK, port), rank, num_ranks)
    custom = CustomAllReduce(group, width, dtype, torch.device("cuda"))  # checks every method against NCCL
    kept.append((group, custom))
    gain, shapes = torch.rand(width, generator=torch.Generator().manual_seed(0)), [(3, width), (200, width), (1, width)]
    inputs = [torch.zeros(shape, dtype=dtype, device="cuda") for shape in shapes]
    norm = (gain.to(inputs[0]), EPS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [custom._inboxes.all_reduce(x, norm, two_shot=len(x) > 3) for x in inputs]
    digests = []
    for call in range(6):
        for x in inputs:
            x.copy_(noise(rank, call, x.shape, dtype))
        time.sleep(0.05 * (call % num_ranks == rank))
        graph.replay()
        for x, normed in zip(inputs, outputs, strict=True):
            torch.testing.assert_close(x.cpu(), expected(num_ranks, call, x.shape, dtype).to(dtype))
            torch.testing.assert_close(normed, reference.rms_norm(x, *norm), rtol=0.02, atol=1e-3)
            digests.append((x.double().sum().item(), normed.double().sum().item()))
    group.all_reduce(torch.ones(1, device="cuda")).item()  # no rank leaves while another needs its inbox
    return digests, custom_all_reduce.format_timings(custom.timings)


@pytest.mark.multi_gpu
@pytest.mark.parametrize(("num_ranks", "width", "dtype"), [(3, 2880, torch.bfloat16), (2, 8192, torch.float16)])
def test_on_gpus_in_a_graph(num_ranks, width, dtype):
    store = serve_store(LOOPBACK)
    ranks = [partial(run_on_a_gpu, store.port, num_ranks, width, dtype, rank) for rank in range(num_ranks)]
    first, *others = in_processes("spawn", ranks)
    print(first[1])
    assert others == [first] * len(others)

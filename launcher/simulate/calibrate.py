"""`disagg calibrate`: times the engine's own steps on this host's device, and fits the rates that explain them."""

import copy
import math
import statistics
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy
import torch

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.loader import DummyLoader
from disagg.kernels import kernels_for
from disagg.layers.context import Communicator
from disagg.models.base import ModelConfig
from disagg.protocol import SamplingParams
from disagg.runner.model_runner import ModelRunner
from disagg.scheduler.plan import Chunk, NewSequence, SharedPrefix, StepPlan
from disagg.settings import EngineSettings
from kv_transfer.tensor import TORCH_DTYPES
from launcher.harness import progress_bar
from launcher.planning.memory import weight_bytes
from launcher.simulate.rates import CPU_GUESS, GPU_TYPES, H100, DeviceRates
from launcher.simulate.step_time import Batch, StepTimer, model_work
from topology.errors import Refused
from topology.inventory import GIB, MIB, format_size

FITTED = (
    "repack_bytes_per_second",
    "flops",
    "fp8_flops",
    "kv_bytes_per_second",
    "attention_flops",
    "step_seconds",
    "kernel_seconds",
    "sequence_seconds",
    "launch_seconds",
    "eager_kernel_seconds",
)
PULL_TO_GUESS = 0.01  # so that a rate which no step depends on keeps its guess
TIMING_SECONDS = 100  # steps that would start after this are left out
SECONDS_PER_BATCH = 0.4
MAX_CONTEXT = {"cuda": 32_768, "cpu": 2048}


class Sizes(NamedTuple):
    """Of the steps that are timed."""

    decodes: list[tuple[int, int]]  # sequences, and the length of each
    chunks: list[tuple[int, int]]  # first position, and tokens
    mixed_tokens: list[int]  # of a chunk that joins the middle one of the decode batches


SIZES = {
    "cuda": Sizes(
        decodes=[(1, 256), (1, 30_000), (8, 3000), (24, 6000), (40, 700), (96, 1500), (160, 300), (256, 500)],
        chunks=[(0, 96), (0, 384), (0, 1536), (0, 6000), (6000, 768), (24_000, 384), (24_000, 3000)],
        mixed_tokens=[88, 216, 472, 984],
    ),
    "cpu": Sizes(
        decodes=[(1, 64), (1, 1800), (2, 300), (4, 900), (6, 200), (12, 600), (24, 100)],
        chunks=[(0, 24), (0, 96), (0, 448), (600, 64), (1500, 192)],
        mixed_tokens=[40, 160],
    ),
}


class Calibration(NamedTuple):
    rates: DeviceRates
    errors: list[float]  # of each timed step, as predicted / measured - 1


@torch.inference_mode()
def calibrate(model: ModelConfig, settings: EngineSettings, num_threads: int) -> Calibration:
    """`settings` are those of one rank, with no parallelism."""
    device = torch.device("cuda", 0) if settings.device == "cuda" else torch.device("cpu")
    settings = replace(settings, max_model_len=min(model.max_positions, MAX_CONTEXT[device.type]))
    torch.set_num_threads(num_threads)
    guess = _first_guess(device, num_threads)
    memory = torch.cuda.mem_get_info()[0] if device.type == "cuda" else 4 * GIB
    guess = guess.model_copy(update=_measure_bandwidths(device, TORCH_DTYPES[settings.dtype], memory))

    model = _first_layers(model, settings, memory)
    batches = _batches(SIZES[device.type], settings)
    runner = _start_runner(model, settings, device, batches, memory)
    deadline = time.monotonic() + TIMING_SECONDS
    timed = []
    with progress_bar("Timing steps", len(batches), unit="step") as advance:
        for batch in batches:
            if time.monotonic() < deadline:
                timed.append((batch, _time_step(runner, batch, device)))
            advance()

    work = model_work(model, settings)

    def log_errors(rates: DeviceRates) -> list[float]:
        timer = StepTimer(work, settings, rates, spans_islands=False)
        return [math.log(timer.stage_seconds([batch])[0] / seconds) for batch, seconds in timed]

    rates = fit_rates(guess, log_errors)
    return Calibration(rates, [math.expm1(error) for error in log_errors(rates)])


def fit_rates(guess: DeviceRates, log_errors: Callable[[DeviceRates], Sequence[float]]) -> DeviceRates:
    """Gauss-Newton on the logarithms of the rates, which keeps them positive."""
    fields = [field for field in FITTED if getattr(guess, field)]

    def rates_at(point: numpy.ndarray) -> DeviceRates:
        values = (getattr(guess, field) * math.exp(shift) for field, shift in zip(fields, point, strict=True))
        return guess.model_copy(update=dict(zip(fields, values, strict=True)))

    def residuals(point: numpy.ndarray) -> numpy.ndarray:
        return numpy.concatenate([log_errors(rates_at(point)), PULL_TO_GUESS * point])

    point = numpy.zeros(len(fields))
    for _ in range(100):
        here = residuals(point)
        jacobian = numpy.stack([(residuals(point + 1e-4 * axis) - here) / 1e-4 for axis in numpy.eye(len(point))], 1)
        point -= 0.3 * numpy.linalg.lstsq(jacobian, here)[0].clip(-1, 1)
    return rates_at(point)


def _first_guess(device: torch.device, num_threads: int) -> DeviceRates:
    """The links cannot be timed with one device, so they keep these values."""
    if device.type == "cpu":
        return CPU_GUESS.model_copy(update={"name": f"CPU ranks of {num_threads} core(s)"})
    properties = torch.cuda.get_device_properties(device)
    known = next((rates for name, rates in GPU_TYPES.items() if name in properties.name.lower()), None)
    guess = known or H100.model_copy(update={"link_bytes_per_second": 25e9})  # PCIe
    return guess.model_copy(update={"name": properties.name, "memory": properties.total_memory})


def _measure_bandwidths(device: torch.device, dtype: torch.dtype, memory: int) -> dict[str, float]:
    """The fit could not tell weights from kernel launches, nor activations from GEMMs: each pair grows alike."""
    weights = torch.empty(min(memory // 8, 2 * GIB) // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    row = weights.uniform_(-1, 1)[:1].clone()
    on_device = weights.view(torch.uint8).flatten()[: 64 * MIB]
    on_host = torch.empty(len(on_device), dtype=torch.uint8, pin_memory=device.type == "cuda")
    return {
        "weight_bytes_per_second": weights.nbytes / seconds_per_call(lambda: row @ weights.T, device),
        "activation_bytes_per_second": 2 * weights.nbytes / seconds_per_call(weights.neg_, device),
        "host_bytes_per_second": on_host.nbytes
        / seconds_per_call(lambda: on_host.copy_(on_device, non_blocking=True), device),
    }


def _first_layers(model: ModelConfig, settings: EngineSettings, memory: int) -> ModelConfig:
    """As many layers as a quarter of the memory holds. The others would take the same time each."""
    while (size := weight_bytes(model, settings)) > memory // 4 and model.num_layers > 1:
        model = copy.copy(model)
        model.num_layers = max(min(model.num_layers * (memory // 4) // size, model.num_layers - 1), 1)
    if size > memory // 2:
        raise Refused(
            f"One layer of this model and its embeddings take {format_size(size)}, and calibration may use "
            f"{format_size(memory // 2)}. Calibrate with a smaller model: a cost file serves for any."
        )
    return model


def _batches(sizes: Sizes, settings: EngineSettings) -> list[Batch]:
    """The quickest first, in case the time runs out."""
    longest = settings.max_model_len - 1
    decodes = [[min(length, longest)] * min(count, settings.max_num_seqs) for count, length in sizes.decodes]
    chunks = [(start, min(count, settings.max_num_batched_tokens, longest)) for start, count in sizes.chunks]
    batches = [Batch(lengths) for lengths in decodes]
    batches += [Batch((), [(min(start, longest - count), count)]) for start, count in chunks]
    batches += [Batch(decodes[len(decodes) // 2], [(0, min(count, longest))]) for count in sizes.mixed_tokens]
    return sorted(batches, key=lambda batch: batch.num_tokens)


def _start_runner(
    config: ModelConfig, settings: EngineSettings, device: torch.device, batches: list[Batch], memory: int
) -> ModelRunner:
    model = config.build(settings, Communicator(), Communicator())
    model.load(DummyLoader(device), kernels_for(device))
    groups = CacheGroups(model.cache_specs, settings)
    most_tokens = max(settings.max_model_len, *(2 * sum(batch.decode_lengths) for batch in batches))
    num_blocks = groups.blocks_within(min(groups.sequence_bytes(most_tokens), memory // 3))
    runner = ModelRunner(model, groups, num_blocks, settings, device)
    for cache in runner.caches:
        if cache.values.dtype.itemsize > 1:
            cache.values.normal_()  # a GPU draws less power on zeros, and so runs faster
    runner.warm_up()
    return runner


def _time_step(runner: ModelRunner, batch: Batch, device: torch.device) -> float:
    spans = [(length - 1, 1) for length in batch.decode_lengths]
    spans += [(start, min(count, runner.groups.max_chunk_tokens)) for start, count in batch.prompt_chunks]
    with repeatable_step(runner, spans, SamplingParams(max_tokens=1), runner.vocab_size) as step:
        return seconds_per_call(lambda: runner.run(step), device)


@contextmanager
def repeatable_step(
    runner: ModelRunner,
    spans: Sequence[tuple[int, int]],
    params: SamplingParams,
    num_token_ids: int = 1000,
    prefixes: tuple[SharedPrefix, ...] = (),
) -> Iterator[StepPlan]:
    """Adds a random sequence for each (first position, tokens), and yields a plan that can be run again and again.

    The sequences' ids are their indices in `spans`. Each of `prefixes` gives its sequences the same blocks.
    """
    groups = runner.groups
    pool_sizes = groups.pool_sizes(runner.num_blocks)
    block_size = min(groups.block_sizes)
    sequences, chunks, first_block = [], [], 0
    shared_blocks: dict[SharedPrefix, list[int]] = {}
    for index, (start, count) in enumerate(spans):
        token_ids = torch.randint(num_token_ids, (start + count,), dtype=torch.int32).numpy().tobytes()
        blocks = list(range(first_block, first_block + math.ceil((start + count) / block_size)))
        first_block += len(blocks)
        for prefix in prefixes:
            if index in prefix.ids:
                entries = slice(prefix.start // block_size, prefix.end // block_size)
                blocks[entries] = shared_blocks.setdefault(prefix, blocks[entries])
        tables = tuple(
            array("i", [1 + (index if group.is_recurrent else block) % size for block in blocks]).tobytes()
            for group, size in zip(groups, pool_sizes, strict=True)
        )
        sequences.append(NewSequence(index, token_ids, start + count, params))
        chunks.append(Chunk(index, start, count, True, tables))
    runner.run(StepPlan(tuple(chunks), tuple(sequences)))
    yield StepPlan(tuple(Chunk(index, *span, True) for index, span in enumerate(spans)), shared_prefixes=prefixes)
    runner.run(StepPlan(removed_ids=tuple(range(len(spans)))))


def seconds_per_call(function: Callable[[], object], device: torch.device) -> float:
    """The seconds of a call among others that run back to back, as an engine's steps do."""

    def mean_of(repeats: int) -> float:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            function()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) / repeats

    repeats = math.ceil(SECONDS_PER_BATCH / 3 / mean_of(1))
    return statistics.median(mean_of(repeats) for _ in range(3))

"""Ranks as plain processes, with no Ray, router or scheduler. It imports little, so that they start quickly."""

import multiprocessing
import os

import torch

from disagg.cache.groups import CacheGroups
from disagg.checkpoint.hub import read_config
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.kernels import kernels_for
from disagg.models import parse_config
from disagg.runner.forward import GraphForward
from disagg.runner.model_runner import ModelRunner
from disagg.worker.distributed import CUSTOM_ALL_REDUCE_VARIABLE, join_communicators
from launcher.network import NCCL_DEFAULTS
from launcher.planning.collectives import HOST_ID_VARIABLE, SOCKETS_ONLY

LOOPBACK = "127.0.0.1"
kept = []  # a communicator would wait for its peers if it were destroyed
_functions = []


def in_processes(method, functions):
    """Runs each function in a process of its own, and returns their results. The first error ends them all."""
    with multiprocessing.get_context(method).Pool(len(functions), _keep, [functions]) as pool:
        return [result for _, result in sorted(pool.imap_unordered(_call, range(len(functions))))]


def _keep(functions):
    _functions[:] = functions


def _call(index):
    return index, _functions[index]()


def take_gpu(rank, num_ranks):
    """Ranks share GPUs only if there are too few."""
    os.environ.update(NCCL_DEFAULTS)
    if torch.cuda.device_count() < num_ranks:
        os.environ.update({HOST_ID_VARIABLE: f"rank-{rank}"} | SOCKETS_ONLY)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@torch.inference_mode()
def run_plans(folder, settings, port, rank, plans):
    """Starts as a worker does, and runs the plans. Returns each step's new tokens, and whether it replayed a graph.

    TP always uses the custom all-reduce, however slow it is here. Sharded experts without graphs always dispatch.
    """
    torch.set_num_threads(1)
    device = take_gpu(rank, settings.world_size) if settings.device == "cuda" else torch.device("cpu")
    config = parse_config(read_config(str(folder)))
    tp, ep, pipeline = join_communicators(settings, rank, LOOPBACK, (LOOPBACK, port), device)
    if device.type == "cuda" and tp.size > 1:
        os.environ[CUSTOM_ALL_REDUCE_VARIABLE] = "1"
        tp.tune_all_reduce(config.hidden_size, settings.dtype)
        assert tp._custom
    if settings.enforce_eager and ep.size > 1:
        assert ep.min_dispatch_tokens
        ep.min_dispatch_tokens = 1
    model = config.build(settings, tp, ep, stage=rank % settings.engine_ranks // settings.tp)
    model.load(SafetensorsLoader(folder, device), kernels_for(device))
    runner = ModelRunner(model, CacheGroups(model.cache_specs, settings, model.stage_starts), 8, settings, device)
    kept.append((runner, pipeline))
    runner.warm_up()

    launched = []
    for plan in plans:
        step, num_rows = runner.prepare(plan), max(1, plan.num_tokens)
        if not model.is_first_stage:
            pipeline.start_receiving(step.forward.hidden[:num_rows]).wait()
        while not step.forward.finished:
            step.forward.advance()
        if pipeline:
            pipeline.send(step.forward.hidden[:num_rows])
        launched.append((runner.sample(step), isinstance(step.forward, GraphForward)))
    if device.type == "cuda":
        torch.cuda.synchronize()
    return [(pending.result().token_ids, is_graph) for pending, is_graph in launched]

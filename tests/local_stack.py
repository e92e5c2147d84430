"""A real router, real engines and real NIXL in one process: a deployment without Ray, quick to start."""

import gc
import json
import random
import threading
import uuid
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import psutil
import requests
import torch

from disagg.models import parse_config
from disagg.router.pool import InstanceInfo
from disagg.router.server import RouterServer
from disagg.scheduler.scheduler import Scheduler
from disagg.settings import EngineSettings, RouterSettings
from disagg.worker.distributed import GlooCommunicator
from disagg.worker.worker import Worker
from kv_transfer.staging import FRAME_BYTES
from launcher.ray.host_pools import HostPools
from tests.deployments import eventually

SECRET = "test"
COLLECT_ABOVE_BYTES = 2 << 30  # a full collection takes half a second, so most stacks go without one
CPU_FRAME_BYTES = 256 << 10  # to clear and probe rings of the usual size would be most of a tiny rank's start
SETTINGS = EngineSettings(
    device="cpu", dtype="float32", kv_cache_dtype="float32", max_model_len=2048, block_size=16, max_num_seqs=16,
    max_num_batched_tokens=128, kv_cache_bytes=8 << 20,
)  # fmt: skip


def random_prompt(length, seed=0, vocab=256):
    return random.Random(f"{length}/{seed}").choices(range(2, vocab), k=length)


class Client:
    def __init__(self, url):
        self.url = url

    def post(self, path="/v1/completions", headers=None, **body):
        return requests.post(self.url + path, json=body, headers=headers, stream=bool(body.get("stream")), timeout=300)

    def complete(self, prompt, route=None, **options):
        """The first choice: greedy, with its token ids, unless the options say otherwise."""
        options = dict(max_tokens=12, temperature=0, ignore_eos=True, return_token_ids=True) | options
        reply = self.post(headers={"X-Disagg-Route": route}, prompt=prompt, **options)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0] | {"usage": reply.json()["usage"]}

    def status(self):
        return requests.get(self.url + "/status", timeout=30).json()

    def total(self, field, role=None):
        return sum(each[field] for each in self.status()["instances"] if role in (None, each["role"]))

    def wait_until_idle(self):
        """Every block and every staging slot is back."""
        eventually(lambda: self.total("free_blocks") == self.total("total_blocks") and not self.total("staging_in_use"))


def events(reply):
    for line in reply.iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


@contextmanager
def overlapping(num_requests):
    """No engine takes a step until that many requests have arrived, so they overlap however slowly they are sent."""
    arrived, schedule = set(), Scheduler.schedule

    def held_up(scheduler):
        arrived.update(sequence.request_id for sequence in scheduler.sequences.values())
        return schedule(scheduler) if len(arrived) >= num_requests else None

    with patch.object(Scheduler, "schedule", held_up):
        yield


class ThreadWorker(Worker):
    """A worker that closes its gloo groups when it ends, as the end of its process would.

    That frees ranks that wait for it in a collective. Left to the garbage collector, two ranks' groups would close on
    one thread, and the first could wait for the second for good.
    """

    _groups = ()

    def _load(self, *arguments):
        model = super()._load(*arguments)
        neighbours = (self._pipeline._previous, self._pipeline._following) if self._pipeline else ()
        self._groups = (model.context.tp, model.context.ep, *neighbours)
        return model

    def close_groups(self):
        for group in self._groups:
            if isinstance(group, GlooCommunicator):
                del group._backend


class Stack(Client):
    def __init__(self, folder, router, config=None, adapters=None):
        self.folder, self.config = folder, config or parse_config(json.loads((folder / "config.json").read_text()))
        settings = RouterSettings("tiny", 2048, SECRET, port=0, local_prefill_tokens=0)  # always a hand-off
        self.adapters = adapters or {}
        settings = replace(settings, adapters=tuple((name, each.digest) for name, each in self.adapters.items()))
        self.router = RouterServer(replace(settings, **router), folder, self.config.vocab_size)
        super().__init__(f"http://127.0.0.1:{self.router.start()}")
        self.host_pools = HostPools()
        self.members, self.ranks, self.errors = {}, {}, []

    def start(self, name, folder=None, run=None, **changes):
        settings = replace(SETTINGS, **changes)
        workers = [
            ThreadWorker(self._with_pool(settings, rank), rank, "127.0.0.1", SECRET)
            for rank in range(settings.world_size)
        ]
        device = torch.device(settings.device, 0) if settings.device == "cuda" else torch.device("cpu")

        def serve(worker):
            try:
                worker.run(self.config, folder or self.folder, device, [w.addresses for w in workers], **run or {})
            except Exception as error:
                self.errors.append(error)
            worker.close_groups()

        self.errors.clear()
        self.ranks[name] = {worker: threading.Thread(target=serve, args=(worker,), daemon=True) for worker in workers}
        with patch.dict(FRAME_BYTES, cpu=min(FRAME_BYTES["cpu"], CPU_FRAME_BYTES)):
            for thread in self.ranks[name].values():
                thread.start()
            eventually(lambda: self.errors or all(worker.stage == "ready" for worker in workers), 300)
        if self.errors:
            raise self.errors[0]
        for worker, adapter in product(workers, self.adapters.values()):
            worker.adapters.add(adapter)
        addresses = tuple(worker.addresses.control for worker in workers[:: settings.engine_ranks])
        plan = {"tp": settings.tp, "dp": settings.dp, "pp": settings.pp}
        info = InstanceInfo(name, name.split("-")[0], "ready", uuid.uuid4().hex, addresses, plan=plan)
        self.members[name] = replace(info, fingerprint=workers[0].fingerprint)
        self.router.update(list(self.members.values()))

    def _with_pool(self, settings, rank):
        """Engines that store KV alike share a host cache, which has the size of the largest share."""
        if not settings.host_cache_bytes:
            return settings
        alike = settings.dtype, settings.kv_cache_dtype, settings.block_size, settings.tp, settings.pp
        name = "-".join(map(str, (*alike, settings.max_model_len, rank % settings.engine_ranks)))
        self.host_pools.grow({name: settings.host_cache_bytes})
        return replace(settings, host_pool=self.host_pools.pools[name])

    def set(self, name, **changes):
        self.members[name] = replace(self.members[name], **changes)
        self.router.update(list(self.members.values()))

    def stop(self, name):
        """As a crash would: the router is not told."""
        for worker in self.ranks[name]:
            worker.stop()
        for thread in self.ranks.pop(name).values():
            thread.join(10)

    def flush_caches(self):
        """As before a planned stop."""
        workers = [worker for each in self.ranks.values() for worker in each]
        for worker in workers:
            worker.flush_cache(60)
        eventually(lambda: all(worker.is_idle for worker in workers))

    def status(self):
        return self.router.status()

    def wait_until_linked(self):
        eventually(lambda: (s := self.status())["ready"] and all(link["bytes_per_second"] for link in s["links"]))


@contextmanager
def local_stack(folder, instances=None, router=None, config=None, adapters=None, **common):
    """`instances` maps names such as decode-0 to their EngineSettings; `common` applies to all."""
    stack = Stack(folder, router or {}, config, adapters)
    # A tiny model's timings are mostly noise, so an engine fetches a prefix only if a test's route says so.
    no_fetches = patch("disagg.router.backends.native_costs.TRANSFER_SECONDS", 60)
    no_fetches.start()
    try:
        for name, settings in (instances or {"prefill-0": {}, "decode-0": {}}).items():
            stack.start(name, **common | settings)
        eventually(lambda: all(instance["state"] == "ready" for instance in stack.status()["instances"]))
        stack.wait_until_linked()
        yield stack
    finally:
        no_fetches.stop()
        stack.router.close()
        for name in list(stack.ranks):
            stack.stop(name)
        stack.host_pools.keep_only(())
        # Workers and the router freeze the collector, which would keep some 40 MiB a rank for good.
        if torch.cuda.is_available() or psutil.Process().memory_info().rss > COLLECT_ABOVE_BYTES:
            gc.unfreeze()
            gc.collect()

"""One rank from start to end: it joins the other ranks, loads its shard, and runs a leader's or a follower's loop.

An instance has `dp` engines, each of `pp` stages, each of `tp` consecutive ranks. An engine's first rank is its leader.
"""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disagg.cache.groups import CacheGroups
from disagg.cache.manager import CacheManager
from disagg.checkpoint.digests import LoadedFiles
from disagg.core.engine_core import EngineCore, describe_engine
from disagg.core.lockstep import Lockstep, StepAnnouncement
from disagg.models.base import Decoder, ModelConfig
from disagg.runner.adapters import Adapters
from disagg.runner.memory import count_blocks
from disagg.runner.model_runner import ModelRunner, release_cached_memory
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from disagg.settings import AWAKE, EngineSettings, ReceivedFile, Residency, WorkerAddresses
from disagg.wire import Channel, Listener, Streams, connect
from disagg.worker.distributed import join_communicators, serve_store
from disagg.worker.executor import Executor
from disagg.worker.expert_load import ExpertLoad
from disagg.worker.follower import Follower, FollowerMessage, LeaderMessage
from disagg.worker.leader import Leader
from disagg.worker.loading import InstanceRanks, check_tokenizer
from disagg.worker.pipeline import Pipeline
from disagg.worker.rank_weights import RankWeights
from disagg.worker.sleep import SleepPool
from disagg.worker.tiers import RankTiers
from kv_transfer.connector import TIMEOUT, Connector
from kv_transfer.messages import RankMetadata
from kv_transfer.nixl_transport import NixlTransport
from kv_transfer.transport import Transport

log = logging.getLogger(__name__)


class _StopRequested(Exception):
    pass


class _PauseRequested(Exception):
    pass


class _Serving(NamedTuple):
    loop: Leader | Follower
    executor: Executor
    events: asyncio.AbstractEventLoop


class Worker:
    """It may be created on any thread. `run` then owns its thread and the device, until the rank stops or fails."""

    def __init__(self, settings: EngineSettings, rank: int, host: str, secret: str) -> None:
        self._settings = settings
        self._rank = rank
        self._engine_rank = rank % settings.engine_ranks
        self._host = host
        self._secret = secret
        self._listener = Listener(host, secret)
        self._store = serve_store(host) if rank == 0 and settings.world_size > 1 else None
        self._open_channels = ExitStack()
        self._bytes_loaded = 0
        self._stop_requested = False
        self._pause_requested = False
        self._flush_deadline: float | None = None
        self._tiers: RankTiers | None = None
        self._leader: Leader | None = None
        self._serving: _Serving | None = None
        self._job: Callable[[_Serving], None] | None = None  # runs once this rank is quiescent
        self._pipeline: Pipeline | None = None
        self._expert_load: ExpertLoad | None = None
        self.addresses = WorkerAddresses(self._listener.address, (host, self._store.port) if self._store else None)
        # Read by the supervisor, from another thread:
        self.stage = "starting"
        self.last_heartbeat = time.monotonic()  # when it last made progress, during startup too
        self.weights: RankWeights | None = None
        self.adapters: Adapters | None = None
        self.refusal: str | None = None  # why the last `maintain` could not be done; the rank is still suspended

    def run(
        self,
        config: ModelConfig,
        folder: Path,
        device: torch.device,
        all_addresses: list[WorkerAddresses],
        open_transport: Callable[[Tensor], Transport] = NixlTransport,
        transfer_timeout: float = TIMEOUT,
        received: tuple[ReceivedFile, ...] = (),
    ) -> None:
        """`all_addresses` has an entry for each of the instance's ranks. `received` has a trainer's weights."""
        self._folder = folder
        self._received = received
        self._all_addresses = all_addresses
        with closing(self._listener), torch.inference_mode(), suppress(_StopRequested):
            model = self._load(config, device)
            asyncio.run(self._serve(partial(self._new_executor, model, device, open_transport, transfer_timeout)))
        # An error skips this, and the supervisor kills the process. Unpinning the host cache waits for the GPU, which
        # may be stuck in a collective that a peer will never join, so the error would not be reported.
        self._close_tiers()

    def flush_cache(self, seconds: float) -> None:
        """Makes an engine that is about to stop store its prefix cache in its tiers. It is idle once that is done."""
        self._flush_deadline = time.monotonic() + seconds

    def stop(self) -> None:
        self._stop_requested = True

    @property
    def loaded(self) -> LoadedFiles | None:
        return self.weights.loaded if self.weights else None

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the weights, once they are loaded."""
        assert self.loaded
        return self.loaded.fingerprint

    @property
    def is_idle(self) -> bool:
        """A follower has no work of its own, so it always counts as idle."""
        leader = self._leader
        return leader is None or (self._flush_deadline is None and leader.core.is_idle)

    def pause(self) -> None:
        """Makes this rank leave its loop, and set `stage` to "paused". All of the instance's ranks must be idle."""
        self._pause_requested = True

    def reconfigure(self, settings: EngineSettings) -> None:
        """Restarts this rank with the weights that it holds. All of the instance's ranks must be paused.

        Only the cache's and the scheduler's settings may change.
        """
        self._settings = settings
        self.stage = "freeing the KV cache"
        self._pause_requested = False

    # New weights and sleep. All of the instance's ranks must finish each call before any gets the next.

    def suspend(self) -> None:
        """Hands the engine's requests back to the routers. It has finished once `is_quiescent`."""
        if leader := self._leader:
            self._call_soon(lambda: leader.core.suspend(time.monotonic()))

    @property
    def is_quiescent(self) -> bool:
        return self._serving is not None and self._serving.loop.is_quiescent

    def maintain(self, residency: Residency, loads_staged: bool) -> None:
        """Gives memory back or takes it again, and loads the staged weights. It has finished once `stage` is ready."""
        self.stage = "loading weights" if loads_staged else "moving memory"
        self._job = partial(self._maintain, residency, loads_staged)
        self._call_soon(lambda: None)

    def resume(self) -> None:
        if leader := self._leader:
            self._call_soon(leader.resume)

    def _call_soon(self, function: Callable[[], None]) -> None:
        assert self._serving
        for each in (function, self._serving.executor.wake):
            self._serving.events.call_soon_threadsafe(each)

    def _maintain(self, residency: Residency, loads_staged: bool, serving: _Serving) -> None:
        assert self.weights
        self.refusal = None
        try:
            if not residency.has_kv_cache:
                if self._leader:
                    self._leader.core.scheduler.clear_caches()
                serving.executor.runner.clear_images()
                self._kv_pool.release(keep_contents=False)
            self.weights.move(residency.weights)
            if residency.has_kv_cache:
                self._kv_pool.restore()
        except MemoryError as error:
            self.refusal = str(error)
        if loads_staged and not self.refusal:
            self._bytes_loaded = 0
            self.weights.load_staged(self._on_loaded)
            self._folder = self.weights.folder
            serving.executor.connector.set_model(self.fingerprint)
            if self._leader:
                self._leader.core.set_weights(self.fingerprint)
        if self._settings.device == "cuda" and residency != AWAKE:
            release_cached_memory()
        self._set_stage("ready")

    def _load(self, config: ModelConfig, device: torch.device) -> Decoder:
        settings = self._settings
        store = self._all_addresses[0].store
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._set_stage("joining its ranks")
        tp, ep, self._pipeline = join_communicators(settings, self._rank, self._host, store, device)
        if not settings.enforce_eager:  # it is timed in CUDA graphs
            tp.tune_all_reduce(config.hidden_size, settings.dtype)

        self._set_stage("loading weights")
        model = config.build(settings, tp, ep, stage=self._engine_rank // settings.tp)
        self._open_tiers(model, device)
        ranks = InstanceRanks(self._rank, settings.world_size, self._host, store, self._check_requests)
        self.weights = RankWeights(model, settings, self._folder, self._received, device, ranks, self._on_loaded)
        self.adapters = Adapters(model, settings.max_loras, device) if settings.max_loras else None
        return model

    def _open_tiers(self, model: Decoder, device: torch.device) -> RankTiers:
        if not self._tiers:
            groups = CacheGroups(model.cache_specs, self._settings, model.stage_starts)
            self._tiers = RankTiers(groups, self._settings, self._engine_rank, device)
        return self._tiers

    def _close_tiers(self) -> None:
        if self._tiers:
            self._tiers.close()
            self._tiers = None

    def _new_executor(
        self, model: Decoder, device: torch.device, open_transport: Callable[[Tensor], Transport], timeout: float
    ) -> Executor:
        """Allocates the KV cache, warms up the runner, and creates the connector."""
        settings = self._settings
        self._set_stage("sizing the KV cache")
        self._expert_load = ExpertLoad.attach(model, device) if self._engine_rank == 0 else None
        tiers = self._open_tiers(model, device)
        groups = CacheGroups(model.cache_specs, settings, model.stage_starts)
        assert self.weights
        num_fitting = count_blocks(model, groups, settings, device, self.weights.pool.num_bytes)
        own_blocks = torch.tensor(num_fitting, device=device)
        stage_blocks = model.context.tp.all_gather(own_blocks).min()
        num_blocks = int(self._pipeline.minimum(stage_blocks) if self._pipeline else stage_blocks)
        log.info("KV cache: %d blocks of %d tokens", num_blocks, settings.block_size)
        self._kv_pool = SleepPool(device, settings.can_sleep)
        runner = ModelRunner(model, groups, num_blocks, settings, device, self._kv_pool.empty, adapters=self.adapters)

        self._set_stage("warming up")
        runner.warm_up(on_progress=self._heartbeat)
        if runner.num_graphs:
            log.info("Captured %d CUDA graphs", runner.num_graphs)
        layouts = [group.layout for group in groups]
        block_sizes = [group.block_slots for group in groups]
        connector = Connector(
            self.fingerprint,
            layouts,
            runner.caches,
            self._engine_rank,
            block_sizes,
            open_transport,
            timeout,
            tiers.open_storage(),
        )
        return Executor(runner, connector, self._pipeline)

    async def _serve(self, new_executor: Callable[[], Executor]) -> None:
        with closing(await self._listener.start()):
            while True:
                # Whatever ends the loop, the sockets close, so the router and the other ranks learn of it at once.
                with self._open_channels:
                    await self._run_until_paused(new_executor())
                    self.stage = "paused"  # the sockets stay open, as other ranks may still be in their loops
                    while self._pause_requested and not self._stop_requested:
                        await asyncio.sleep(0.02)
                self._close_tiers()
                gc.unfreeze()
                gc.collect()
                if self._settings.device == "cuda":
                    release_cached_memory()

    async def _run_until_paused(self, executor: Executor) -> None:
        loop: Leader | Follower
        if self._engine_rank == 0:
            loop = self._leader = await self._lead(executor)
        else:
            loop = await self._follow(executor)
        gc.freeze()  # otherwise each full garbage collection would stall a step to scan torch's objects
        self._serving = _Serving(loop, executor, asyncio.get_running_loop())
        self._set_stage("ready")
        try:
            await loop.run()
        except ExceptionGroup as errors:
            if not isinstance(cause := _first_cause(errors), _PauseRequested):
                raise cause from None
            executor.connector.close()
        finally:
            self._leader = self._serving = None  # they hold the KV cache

    async def _follow(self, executor: Executor) -> Follower:
        settings = self._settings
        leader = await self._call(self._rank - self._engine_rank, LeaderMessage)
        leader.send([executor.connector.metadata])
        return Follower(
            executor, leader, self._heartbeat, reports_results=self._engine_rank == settings.engine_ranks - settings.tp
        )

    async def _lead(self, executor: Executor) -> Leader:
        """Followers connect to their leader. Under expert parallelism, each leader connects to those of lower rank."""
        settings = self._settings
        follower_ranks = range(self._rank + 1, self._rank + settings.engine_ranks)
        leader_ranks = range(0, settings.world_size, settings.engine_ranks) if settings.expert_parallel else range(0)
        lower_leaders = [rank for rank in leader_ranks if rank < self._rank]
        higher_leaders = [rank for rank in leader_ranks if rank > self._rank]

        constraints = ConstraintManager(self._folder, executor.runner.vocab_size)
        assert self.loaded
        check_tokenizer(self.loaded, self._folder)
        peers = [await self._call(rank, StepAnnouncement) for rank in lower_leaders]
        callers = await self._accept({str(rank) for rank in (*higher_leaders, *follower_ranks)})
        peers += [self._channel(callers[str(rank)], rank, StepAnnouncement) for rank in higher_leaders]
        followers = [self._channel(callers[str(rank)], rank, FollowerMessage | RankMetadata) for rank in follower_ranks]

        ranks = [executor.connector.metadata]
        for follower in followers:
            ranks += await follower.receive()
        runner = executor.runner
        assert self._tiers
        cache = CacheManager(runner.groups, runner.num_blocks, settings.prefix_caching, self._tiers.setup())
        scheduler = Scheduler(settings, cache, constraints, runner.tower_shape)
        info = describe_engine(secrets.token_hex(6), ranks, scheduler, self.fingerprint)
        lockstep = Lockstep(len(peers), settings.dual_batch_overlap) if peers else None
        core = EngineCore(scheduler, info, lockstep)
        core.adapters = self.adapters.on_host if self.adapters else ()
        return Leader(executor, core, self._listener, followers, peers, self._heartbeat, self._expert_load)

    async def _accept(self, names: set[str]) -> dict[str, Streams]:
        callers: dict[str, Streams] = {}
        while len(callers) < len(names):
            name, streams = await self._listener.accept()
            if name in names:
                callers[name] = streams
            else:  # a router or an engine connected while this rank was paused; it will reconnect
                streams[1].close()
        return callers

    async def _call(self, rank: int, kind: Any) -> Channel[Any]:
        streams = await connect(self._all_addresses[rank].control, self._secret, name=str(self._rank))
        return self._channel(streams, rank, kind)

    def _channel(self, streams: Streams, rank: int, kind: Any) -> Channel[Any]:
        channel: Channel[Any] = Channel(streams, kind, f"rank {rank}")
        self._open_channels.callback(channel.close)
        return channel

    def _set_stage(self, stage: str) -> None:
        self._heartbeat()
        log.info(stage)
        self.stage = stage

    def _on_loaded(self, num_bytes: int) -> None:
        self._heartbeat()
        self._bytes_loaded += num_bytes
        self.stage = f"loading weights ({self._bytes_loaded / 2**30:.1f} GiB)"

    def _heartbeat(self) -> None:
        self._check_requests()
        self.last_heartbeat = time.monotonic()
        if self._job and self._serving and self.is_quiescent:
            job, self._job = self._job, None
            job(self._serving)
        if self._flush_deadline is not None:
            core = self._leader and self._leader.core
            if core:
                core.scheduler.cache.tiers.flush(is_late=self.last_heartbeat > self._flush_deadline)
            if not core or core.is_idle:
                self._flush_deadline = None

    def _check_requests(self) -> None:
        if self._stop_requested:
            raise _StopRequested
        if self._pause_requested:
            raise _PauseRequested


def _first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error

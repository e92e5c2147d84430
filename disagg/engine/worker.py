"""One rank from start to end: it joins its peers, loads its shard, and runs a leader's or a follower's loop."""

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from disagg.checkpoint.spec import ModelSpec
from disagg.engine.fabric import host_rendezvous, join_groups
from disagg.engine.follower import Follower
from disagg.engine.leader import Leader
from disagg.engine.lockstep import Lockstep, Vote
from disagg.engine.memory import count_blocks
from disagg.engine.rank import Rank
from disagg.engine.runner import ModelRunner
from disagg.engine.scheduler import Scheduler
from disagg.engine.step import StepPlan, TransferCommand
from disagg.kernels import kernels_for
from disagg.models.shard import Shard
from disagg.models.transformer import Transformer
from disagg.models.weights import CheckpointWeights, DummyWeights, Weights
from disagg.protocol import Hello
from disagg.settings import EngineSettings
from disagg.wire import Address, Channel, Listener, dial, wait
from kv_transfer.cache import TORCH_DTYPES, KVTensor
from kv_transfer.connector import TIMEOUT, Connector
from kv_transfer.layout import KVLayout
from kv_transfer.messages import Event, RankCard
from kv_transfer.nixl_transport import NixlTransport
from kv_transfer.transport import Transport

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Doors:
    """Where a rank listens."""

    control: Address
    rendezvous: Address | None


class Worker:
    """Made on any thread; `run` then owns its thread, and the device, until the rank fails or is stopped."""

    def __init__(self, settings: EngineSettings, rank: int, host: str, secret: str) -> None:
        self._settings, self._index, self._host, self._secret = settings, rank, host, secret
        self._listener = Listener(host, secret)
        self._store = host_rendezvous(host) if rank == 0 and settings.tp * settings.dp > 1 else None
        self.doors = Doors(self._listener.address, (host, self._store.port) if self._store else None)
        self._channels: list[Channel[Any]] = []
        self._loaded = 0
        self._stopped = False
        self.stage = "starting"
        self.last_beat = time.monotonic()

    def run(
        self,
        spec: ModelSpec,
        folder: Path,
        device: torch.device,
        everyone: list[Doors],
        open_transport: Callable[[Tensor], Transport] = NixlTransport,
        transfer_timeout: float = TIMEOUT,
    ) -> None:
        try:
            with torch.inference_mode():
                rank = self._build(spec, folder, device, everyone, open_transport, transfer_timeout)
                loop = self._follow(rank, everyone) if self._index % self._settings.tp else self._lead(rank, everyone)
                gc.freeze()  # or every full collection would pause a step to walk all of torch
                self._beat()
                self._enter("ready")
                loop.run()
        finally:  # the router and the other ranks learn of the end at once
            self._listener.close()
            for channel in self._channels:
                channel.socket.close()

    def stop(self) -> None:
        self._stopped = True

    def _build(
        self,
        spec: ModelSpec,
        folder: Path,
        device: torch.device,
        everyone: list[Doors],
        open_transport: Callable[[Tensor], Transport],
        transfer_timeout: float,
    ) -> Rank:
        settings, dtype = self._settings, TORCH_DTYPES[self._settings.dtype]
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._enter("joining its ranks")
        tp, ep = join_groups(settings, self._index, self._host, everyone[0].rendezvous or ("", 0), device)
        self._enter("loading weights")
        weights: Weights = (
            DummyWeights(dtype, device, self._count)
            if settings.dummy_weights
            else CheckpointWeights(folder, dtype, device, self._count)
        )
        model = Transformer(Shard(spec, kernels_for(device), tp, ep), weights, settings.max_model_len)
        identity = xxh3_64_hexdigest(f"{spec}{weights.fingerprint()}".encode())
        del weights  # unmaps the files
        parts, dim = spec.kv_row
        layout = KVLayout(identity, spec.layers, parts, spec.kv_heads, dim, settings.kv_cache_dtype, settings.tp)
        self._enter("sizing the KV cache")
        blocks = int(tp.gather(torch.tensor(count_blocks(model, layout, settings, device), device=device)).min())
        log.info("KV cache: %d blocks of %d tokens", blocks, settings.block_size)
        cache = KVTensor.allocate(layout, (blocks + 1) * settings.block_size, device)
        self._enter("warming up")
        runner = ModelRunner(model, cache, settings)
        runner.warm_up()
        connector = Connector(layout, tp.rank, cache, settings.block_size, open_transport, transfer_timeout)
        return Rank(runner, connector, blocks)

    def _follow(self, rank: Rank, everyone: list[Doors]) -> Follower:
        first = self._index - self._index % self._settings.tp
        leader = self._call(everyone, first, StepPlan | TransferCommand)
        leader.send([rank.connector.card])
        return Follower(rank, leader, self._beat)

    def _lead(self, rank: Rank, everyone: list[Doors]) -> Leader:
        settings, me = self._settings, self._index
        leaders = range(0, len(everyone), settings.tp) if settings.expert_parallel else range(0)
        peers = [self._call(everyone, other, Vote) for other in leaders if other < me]
        later, members = [other for other in leaders if other > me], range(me + 1, me + settings.tp)
        callers = dict(self._listener.callers.get() for _ in range(len(later) + len(members)))
        peers += [self._keep(Channel(callers[str(other)], Vote, f"rank {other}")) for other in later]
        followers = [self._keep(Channel(callers[str(other)], Event | RankCard, f"rank {other}")) for other in members]
        cards = [rank.connector.card]
        for follower in followers:
            while not (greeting := follower.receive()):
                wait([follower], 1)
            cards += greeting
        hello = Hello(tuple(cards), settings.block_size, rank.total_blocks, settings.dtype, settings.prefix_caching)
        scheduler, lockstep = Scheduler(settings, rank.total_blocks), Lockstep(peers) if peers else None
        return Leader(rank, scheduler, hello, self._listener, followers, lockstep, self._beat)

    def _call(self, everyone: list[Doors], other: int, kind: Any) -> Channel[Any]:
        return self._keep(Channel(dial(everyone[other].control, self._secret, str(self._index)), kind, f"rank {other}"))

    def _keep(self, channel: Channel[Any]) -> Channel[Any]:
        self._channels.append(channel)
        return channel

    def _enter(self, stage: str) -> None:
        log.info(stage)
        self.stage = stage

    def _count(self, size: int) -> None:
        self._loaded += size
        self.stage = f"loading weights ({self._loaded / 2**30:.1f} GiB)"

    def _beat(self) -> None:
        if self._stopped:
            raise SystemExit
        self.last_beat = time.monotonic()

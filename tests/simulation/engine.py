"""A real engine core, with what `worker/leader.py` would do around it."""

import itertools
import time
from functools import partial
from pathlib import Path

from disagg.cache.groups import AttentionSpec, CacheGroups
from disagg.cache.manager import CacheManager
from disagg.core.engine_core import EngineCore
from disagg.protocol import EngineInfo, EngineRequest, PeerMessage
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from tests.simulation.clock import later
from tests.simulation.device import VOCAB, Device

POLL_SECONDS = 0.25  # for the core's deadlines


class Engine:
    def __init__(self, network, settings, num_tokens, weights, rng):
        self.settings = settings
        self.is_dead = False
        self.address = ("engine", rng.getrandbits(48))
        groups = CacheGroups([AttentionSpec(2, 2, 8)], settings)
        num_blocks = num_tokens // settings.block_size
        host_sizes = groups.pool_sizes(2 * num_blocks) if settings.host_cache_bytes else ()
        cache = CacheManager(groups, num_blocks, settings.prefix_caching, host_sizes)
        key = f"{self.address[1]:012x}"
        info = EngineInfo(
            key, (), settings.block_size, num_blocks, "float32", "float32", settings.prefix_caching, str(weights)
        )
        self.core = EngineCore(Scheduler(settings, cache, ConstraintManager(Path("absent"), VOCAB)), info)
        self.device = Device(self, weights, rng)
        self._network = network
        self._sockets = {}  # by the name of the connection
        self._addresses = {}  # likewise, of those that it has called
        self._serials = itertools.count()
        self._is_scheduled = False
        network.engines[self.address] = self
        self._poll()

    def kill(self):
        self.is_dead = True
        del self._network.engines[self.address]
        for socket in list(self._sockets.values()):
            socket.close()

    def accept(self, socket, is_router):
        name = f"from-{next(self._serials)}"
        self._listen(name, socket, is_router)
        if is_router:
            self.core.on_router_connected(name)
            self._wake()

    def device_at(self, link):
        engine = self._network.engines.get(self._addresses[link])
        return engine and engine.device

    def on_event(self, handler, *event):
        if not self.is_dead:
            handler(*event, time.monotonic())
            self._wake()

    def _listen(self, name, socket, is_router):
        self._sockets[name] = socket
        handler = self.core.on_router_message if is_router else self.core.on_peer_message
        socket.listen(EngineRequest if is_router else PeerMessage, partial(self._on_messages, name, handler))

    def _on_messages(self, name, handler, messages):
        if messages is None:
            del self._sockets[name]
            self.on_event(self.core.on_connection_lost, name)
        for message in messages or ():
            self.on_event(handler, name, message)

    def _poll(self):
        if not self.is_dead:
            self._wake()
            later(POLL_SECONDS, self._poll)

    def _wake(self):
        if not self._is_scheduled:
            self._is_scheduled = True
            later(0, self._run)

    def _run(self):
        self._is_scheduled = False
        if self.is_dead:
            return
        core, now = self.core, time.monotonic()
        core.advance(now)
        while True:
            plan = core.next_plan(now)
            for command in core.outbox.take_commands():
                self.device.apply(command)
            if not plan:
                break
            self.device.launch(plan)
            core.on_launched(plan, now)

        outbox = core.outbox
        while outbox.to_call:
            name, address = outbox.to_call.pop()
            self._addresses[name] = address
            try:
                self._listen(name, self._network.call(address, is_router=False), is_router=False)
            except ConnectionError:
                later(0.001, self.on_event, core.on_connection_lost, name)
        for name, messages in core.take_messages(0, now).items():
            if name in self._sockets:
                self._sockets[name].send(messages)
        while outbox.to_close:
            if socket := self._sockets.get(outbox.to_close.pop()):
                socket.close()

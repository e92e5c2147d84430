"""An engine of the simulator, on a device that checks its KV and can fail."""

from pathlib import Path

from disagg.cache.groups import AttentionSpec, CacheGroups
from disagg.cache.manager import CacheManager
from disagg.core.engine_core import EngineCore, describe_engine
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.scheduler import Scheduler
from launcher.simulate.engine import Engine
from tests.simulation.device import VOCAB, Device
from tests.simulation.network import later

POLL_SECONDS = 0.25  # for the core's deadlines


class CheckedEngine(Engine):
    def __init__(self, network, settings, num_tokens, weights, rng, node):
        self.settings = settings
        address = ("engine", rng.getrandbits(48))
        groups = CacheGroups([AttentionSpec(2, 2, 8)], settings)
        num_blocks = num_tokens // settings.block_size
        tiers, storage = node.open(settings)
        cache = CacheManager(groups, num_blocks, settings.prefix_caching, tiers)
        scheduler = Scheduler(settings, cache, ConstraintManager(Path("absent"), VOCAB))
        core = EngineCore(scheduler, describe_engine(f"{address[1]:012x}", (), scheduler, str(weights)))
        super().__init__(core, network, address)
        self.device = self.ranks = Device(self, weights, rng, storage)
        self._poll()

    def device_at(self, link):
        engine = self._network.listeners.get(self.called[link])
        return engine and engine.device

    def load(self, weights):
        if not self.is_dead:
            self.device.weights = weights
            self.core.set_weights(str(weights))

    def resume(self):
        self.device.is_untouchable = False
        self.on_event(self.core.resume)

    def _poll(self):
        if not self.is_dead:
            self.wake()
            later(POLL_SECONDS, self._poll)

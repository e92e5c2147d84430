"""Which LoRA adapters the ranks hold, through changes that fail. The ranks are fakes, and the clock is virtual."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from disagg.checkpoint.adapter import Adapter
from launcher.ray.head import OBJECT_STORE_BYTES
from launcher.supervisor.adapters import KEPT_SECONDS
from launcher.supervisor.changes import ChangeQueue
from launcher.supervisor.instances import InstanceService
from launcher.supervisor.target import Target
from tests.launcher.supervisor.test_time_limits import launch, run, supervisor  # noqa: F401
from topology.errors import Refused

LONG = 3 * KEPT_SECONDS


class Deployment:
    """Its adapters are named by their digests. Decode has no memory for the one named "huge"."""

    def __init__(self, supervisor):  # noqa: F811
        self.supervisor = supervisor
        self.queue = ChangeQueue(supervisor)
        self.held = defaultdict(set)
        self.piece_sizes = []

    async def call_ranks(self, instance, method, argument):
        await asyncio.sleep(0.001)
        if method == "receive_adapter":
            self.piece_sizes.append(len(argument))
        elif method == "keep_adapters":
            self.held[instance] &= set(argument)
        elif (instance, argument.digest) == ("decode-0", "huge"):
            raise Refused("no memory")
        else:
            self.held[instance].add(argument.digest)

    def all_hold(self, *names):
        return list(self.held.values()) == [set(names)] * 2


def with_adapter(target, name, path, data=b"x"):
    adapters = {name: Adapter(name, data, {}, "")} if path else {}
    return replace(target, resolved=replace(target.resolved, adapters=adapters))


@pytest.fixture
def deployment(supervisor, monkeypatch):  # noqa: F811
    deployment = Deployment(supervisor)
    supervisor.link = replace(supervisor.link, bytes_per_second=1e9)
    monkeypatch.setattr(InstanceService, "_call_ranks", lambda self, *call: deployment.call_ranks(self.name, *call))
    monkeypatch.setattr(Target, "with_adapter", with_adapter)
    monkeypatch.setattr(asyncio, "to_thread", AsyncMock(side_effect=lambda function, *arguments: function(*arguments)))
    supervisor.routers.configure = AsyncMock()
    supervisor.routers.adapters_in_use = AsyncMock(return_value=set())
    return deployment


def test_a_long_change_keeps_the_adapters_that_its_rollback_needs_and_then_frees_its_own(deployment):
    async def roll_back():
        await launch(deployment.supervisor)
        await deployment.queue.set_adapter("old", "path", False)
        await deployment.supervisor.spread_adapters(with_adapter(deployment.queue.target, "new", "path"))
        await asyncio.sleep(LONG)
        assert deployment.all_hold("old", "new")
        deployment.supervisor.end_change(deployment.queue.target)
        await asyncio.sleep(LONG)
        assert deployment.all_hold("old")

    run(roll_back())


@pytest.mark.slow
def test_an_unloaded_adapter_stays_until_the_engines_have_seen_its_last_abort(deployment):
    async def unload():
        await launch(deployment.supervisor)
        await deployment.queue.set_adapter("a", "path", False)
        await asyncio.sleep(LONG)
        await deployment.queue.set_adapter("a", None, False)
        await asyncio.sleep(KEPT_SECONDS / 2)
        assert deployment.all_hold("a")
        await asyncio.sleep(LONG)
        assert deployment.all_hold()

    run(unload())


def test_a_load_that_a_rank_has_no_memory_for_fails_and_restarts_nothing(deployment):
    async def load():
        await launch(deployment.supervisor)
        with pytest.raises(Refused, match=r"'huge' .*no memory"):
            await deployment.queue.set_adapter("huge", "path", False)
        assert not deployment.queue.target.resolved.adapters
        await deployment.queue.set_adapter("a", "path", False)
        assert deployment.all_hold("a") and not any(each.restarts for each in deployment.supervisor.instances)

    run(load())


def test_an_adapter_travels_in_pieces_that_fit_the_object_store(deployment):
    async def spread():
        await launch(deployment.supervisor)
        await deployment.supervisor.spread_adapters(with_adapter(deployment.queue.target, "a", "path", bytes(size)))

    size = OBJECT_STORE_BYTES // 16 + 1
    run(spread())
    assert sum(deployment.piece_sizes) == 2 * size and max(deployment.piece_sizes) <= OBJECT_STORE_BYTES // 64

"""Waits that must end: for a start, a download and a link. The actors are fakes."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from launcher.config.deployment import load_config
from launcher.errors import Failed
from launcher.planning import resolve
from launcher.ray.actors import ActorHealth, RouterReport
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext, SpawnedActor
from launcher.supervisor.reconciler import ServicePhase
from launcher.supervisor.services import SupervisedService
from launcher.supervisor.supervisor import Supervisor


def fake_actor(**methods):
    """Like a Ray handle: `actor.method.remote()` is awaitable. It answers at once, so it never looks frozen."""

    def remote(method):
        def call(*_):
            answer = asyncio.Future()
            answer.set_result(method())
            return answer

        return SimpleNamespace(remote=call)

    return SimpleNamespace(**{name: remote(method) for name, method in methods.items()})


def context(agent=None, **options):
    resolved = resolve(load_config(None, {"device": "cpu"} | options), trust_hardware=True)
    return DeploymentContext(resolved, {"node": SimpleNamespace(agent=agent)}, Mock(), Mock())


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_a_slow_start_goes_on_and_a_hung_one_is_ended():
    group = ActorGroup(context(start_timeout=1), "decode-0")
    hangs_at = time.monotonic() + 1.5
    waiting = fake_actor(health=lambda: ActorHealth("loading weights", progress=0))
    loading = fake_actor(health=lambda: ActorHealth("loading weights", progress=min(time.monotonic(), hangs_at)))
    group._actors = [SpawnedActor(actor, None, "") for actor in (waiting, loading)]
    with pytest.raises(Failed, match="no progress for 1 s while loading weights"):
        run(group.wait_until_ready(0.05))
    assert time.monotonic() > hangs_at


def test_a_stalled_download_is_cancelled(monkeypatch):
    monkeypatch.setattr("ray.cancel", lambda call: call.cancel())
    agent = fake_actor(download_progress=lambda: (1, 2))
    agent.download = SimpleNamespace(remote=lambda *_: asyncio.Future())
    with pytest.raises(Failed, match="no progress for 1 s while fetching the model"):
        run(ActorGroup(context(agent, start_timeout=1), "decode-0").download_model("node", weights=True))


@pytest.mark.parametrize(("busy", "words"), [(True, "it is hung"), (False, "it is frozen")])
def test_a_router_that_never_answers_has_failed_even_if_it_computes(monkeypatch, busy, words):
    async def ask():
        await group.get(asyncio.Future(), 1, patient=True)

    monkeypatch.setattr("launcher.supervisor.actor_group.HUNG_SECONDS", 2)
    group = ActorGroup(context(), "router")
    group._actors = [SpawnedActor(None, None, "", busy=busy)]
    with pytest.raises(Failed, match=words):
        run(ask())


@pytest.fixture
def supervisor(monkeypatch):
    """Its services have no processes. Its routers report `supervisor.link`, to the second rank of decode-0.

    The routers in `supervisor.busy` have a request on each instance.
    """

    def sync(router):
        state = "ready" if supervisor.link["bytes_per_second"] else "starting"
        infos = supervisor._instance_infos()
        rows = [{"name": info.name, "state": state if info.state == "ready" else info.state} for info in infos]
        both_ready = [info.state for info in infos] == ["ready", "ready"]
        is_busy = router in supervisor.busy
        status = {
            "instances": [row | {"active_requests": int(is_busy)} for row in rows],
            "links": [supervisor.link] if both_ready else [],
            "requests_by_version": {"1": 1} if is_busy else {},
        }
        return RouterReport(status, {"a crash"} if is_busy else set())

    async def start_nothing(service):
        service.actor = fake_actor(sync=lambda: sync(service), configure=Mock(), start=Mock())

    for service_class in SupervisedService.__subclasses__():
        monkeypatch.setattr(service_class, "_start_actors", start_nothing)
    supervisor = Supervisor(context(decode={"dp": 2}, max_restarts=1, port=0, routers=2))
    supervisor.busy = []
    supervisor.link = {"source": "prefill-0", "target": "decode-0/1", "bytes_per_second": None, "error": None}
    yield supervisor
    supervisor.routers.port.close()


async def launch(supervisor):
    await supervisor.start()
    await supervisor.wait_until_launched()


@pytest.mark.parametrize(("error", "words"), [("no route", "no route"), (None, "its test transfer does not end")])
def test_a_link_to_one_data_parallel_rank_fails_the_launch(supervisor, monkeypatch, error, words):
    monkeypatch.setattr("launcher.supervisor.supervisor.LINK_TIMEOUT_SECONDS", 2)
    supervisor.link["error"] = error
    with pytest.raises(Failed, match=f"prefill-0 cannot send KV to decode-0/1: {words}"):
        run(launch(supervisor))


@pytest.mark.parametrize("rate", [None, 1e9], ids=["it cannot connect", "it connects, but loses frames"])
def test_a_link_that_never_works_again_ends_in_a_failed_instance_with_the_cause(supervisor, monkeypatch, rate):
    async def break_the_link():
        await launch(supervisor)
        supervisor.link |= {"error": "no route", "bytes_per_second": rate}
        while not any(each.phase is ServicePhase.FAILED for each in supervisor.instances):
            await asyncio.sleep(0.05)

    monkeypatch.setattr("launcher.supervisor.reconciler.UNLINKED_SECONDS", 0.3)
    supervisor.link["bytes_per_second"] = 1e9
    run(break_the_link())
    (failed,) = (each for each in supervisor.instances if each.phase is ServicePhase.FAILED)
    assert "prefill-0 cannot send KV to decode-0/1: no route" in str(failed.last_error)
    assert [each.restarts for each in supervisor.instances] == [1, 1]


@pytest.mark.parametrize("index", [0, 1])
def test_one_busy_router_keeps_a_version_and_its_instances_in_use(supervisor, index):
    routers = supervisor.routers

    async def finish_the_request():
        await launch(supervisor)
        assert routers.has_requests_of(1) and not routers.has_drained("decode-0")
        assert routers.blamed_on_requests == {"a crash"}
        supervisor.busy = []
        while routers.has_requests_of(1):
            await asyncio.sleep(0.05)
        assert routers.has_drained("decode-0")

    supervisor.link["bytes_per_second"] = 1e9
    supervisor.busy = [routers.services[index]]
    run(finish_the_request())

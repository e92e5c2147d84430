"""Waits that must end: for a start, a download and a link. The actors are fakes, and the clock is virtual."""

import asyncio
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from disagg.router.status import InstanceState, InstanceStatus, LinkReport, RouterStatus
from launcher.config.deployment import load_config
from launcher.errors import Failed
from launcher.planning import resolve
from launcher.processes import ProcessId
from launcher.ray.actors import ActorHealth
from launcher.ray.cluster import NodeAgent
from launcher.ray.router_actor import RouterReport
from launcher.simulate.clock import run_virtually
from launcher.supervisor.actor_group import ActorGroup, DeploymentContext, SpawnedActor
from launcher.supervisor.reconciler import DesiredState
from launcher.supervisor.services import SupervisedService
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.target import Target
from tests.deployments import eventually


def fake_actor(**methods):
    """Like a Ray handle: `actor.method.remote()` is awaitable. It answers at once, so it never looks frozen."""

    def remote(method):
        def call(*arguments):
            answer = asyncio.Future()
            answer.set_result(method(*arguments))
            return answer

        return SimpleNamespace(remote=call)

    return SimpleNamespace(**{name: remote(method) for name, method in methods.items()})


def context(agent=None, **options):
    resolved = resolve(load_config(None, {"device": "cpu"} | options), trust_hardware=True)
    return DeploymentContext(
        DesiredState.at_launch(Target(resolved)), {"node": SimpleNamespace(agent=agent)}, Mock(), Mock()
    )


def run(coroutine):
    return run_virtually(asyncio.wait_for(coroutine, 1000))


def test_a_slow_start_goes_on_and_a_hung_one_is_ended():
    def loading_health():
        checked_at.append(time.monotonic())
        return ActorHealth("loading weights", progress=min(time.monotonic(), 500))

    checked_at = []
    group = ActorGroup(context(), "decode-0")
    waiting = fake_actor(health=lambda: ActorHealth("loading weights", progress=0))
    group._actors = [SpawnedActor(actor, None, "") for actor in (waiting, fake_actor(health=loading_health))]
    with pytest.raises(Failed, match="no progress for 300 s while loading weights"):
        run(group.wait_until_ready(1))
    assert checked_at[-1] == 800


def test_a_stalled_download_is_cancelled(monkeypatch):
    monkeypatch.setattr("ray.cancel", lambda call: call.cancel())
    agent = fake_actor(download_progress=lambda: (1, 2))
    agent.download = SimpleNamespace(remote=lambda *_: asyncio.Future())
    group = ActorGroup(context(agent), "decode-0")
    with pytest.raises(Failed, match="no progress for 300 s while fetching the model"):
        run(group.download_model("node", group.context.config, weights=True))


@pytest.mark.parametrize(("busy", "words"), [(True, "it is hung"), (False, "it is frozen")])
def test_a_router_that_never_answers_has_failed_even_if_it_computes(busy, words):
    async def ask():
        await group.get(asyncio.Future(), 1, patient=True)

    group = ActorGroup(context(), "router")
    group._actors = [SpawnedActor(None, None, "", busy=busy)]
    with pytest.raises(Failed, match=words):
        run(ask())


def watched_group(worker_pids=()):
    """Its one actor is this process, which is always busy. The node's agent looks at the real processes."""
    node = SimpleNamespace(agent=fake_actor(activity=lambda *arguments: NodeAgent.activity(None, *arguments)))
    group = ActorGroup(context(), "router")
    health = ActorHealth("ready", pids=worker_pids)
    group._actors = [SpawnedActor(None, node, "", ProcessId.of(os.getpid()), health=health)]
    return group


def test_a_busy_router_may_answer_late():
    async def ask():
        watching = asyncio.create_task(group.watch_processes())
        answer = await group.get(asyncio.sleep(60, "late"), 10, patient=True)
        assert watching.cancel()
        return answer

    group = watched_group()
    assert run(ask()) == "late"


def test_an_actor_is_frozen_if_one_of_its_workers_stays_stopped():
    with psutil.Popen(["sleep", "1000"]) as worker:
        try:
            group = watched_group((worker.pid,))
            with pytest.raises(TimeoutError):
                run(asyncio.wait_for(group.watch_processes(), 30))
            worker.suspend()
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
            with pytest.raises(Failed, match="it is frozen"):
                run(group.watch_processes())
        finally:
            worker.kill()


@pytest.fixture
def supervisor(monkeypatch):
    """Its services have no processes. Its routers report `supervisor.link`, to the second rank of decode-0.

    The routers in `supervisor.busy` have a request on each instance.
    """

    def sync(router):
        infos = supervisor._instance_infos()
        is_busy = router in supervisor.busy
        rows = [InstanceStatus(each.name, each.role, each.state, 1, active_requests=int(is_busy)) for each in infos]
        if not supervisor.link.bytes_per_second:
            rows = [replace(row, state=InstanceState.STARTING) if row.state == "ready" else row for row in rows]
        links = [supervisor.link] if [info.state for info in infos] == ["ready", "ready"] else []
        status = RouterStatus(instances=rows, links=links, requests_by_version={1: 1} if is_busy else {})
        return RouterReport(status, {"a crash"} if is_busy else set())

    async def start_nothing(service):
        service.actor = fake_actor(sync=lambda _: sync(service), configure=Mock(), start=Mock())

    for service_class in SupervisedService.__subclasses__():
        monkeypatch.setattr(service_class, "_start_actors", start_nothing)
    supervisor = Supervisor(context(decode={"dp": 2}, max_restarts=1, port=0, routers=2))
    supervisor.busy = []
    supervisor.link = LinkReport("prefill-0", "decode-0/1")
    yield supervisor
    supervisor.routers.port.close()


async def launch(supervisor):
    await supervisor.start()
    await supervisor.wait_until_launched()


@pytest.mark.parametrize(("error", "words"), [("no route", "no route"), (None, "its test transfer does not end")])
def test_a_link_to_one_data_parallel_rank_fails_the_launch(supervisor, error, words):
    supervisor.link = replace(supervisor.link, error=error)
    with pytest.raises(Failed, match=f"prefill-0 cannot send KV to decode-0/1: {words}"):
        run(launch(supervisor))


@pytest.mark.parametrize("rate", [None, 1e9], ids=["it cannot connect", "it connects, but loses frames"])
def test_a_link_that_never_works_again_ends_in_a_failed_instance_with_the_cause(supervisor, rate):
    async def break_the_link():
        await launch(supervisor)
        supervisor.link = replace(supervisor.link, error="no route", bytes_per_second=rate)
        while not any(each.state is InstanceState.FAILED for each in supervisor.instances):
            await asyncio.sleep(0.05)

    supervisor.link = replace(supervisor.link, bytes_per_second=1e9)
    run(break_the_link())
    (failed,) = (each for each in supervisor.instances if each.state is InstanceState.FAILED)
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

    supervisor.link = replace(supervisor.link, bytes_per_second=1e9)
    supervisor.busy = [routers.services[index]]
    run(finish_the_request())

"""A whole deployment on a virtual clock: faults at random, and then links and routers case by case."""

import asyncio
import time
from functools import wraps

import pytest

from disagg.cache.disk_cache import RECEIVED_DELAY
from disagg.core.links import GRACE_SECONDS, OPEN_SECONDS
from disagg.router.backends.link_table import LINKS_IN_ADVANCE
from disagg.router.backends.native_costs import NativeCosts
from disagg.router.backends.prefill_time import PrefillSpeed
from disagg.router.errors import ApiError
from kv_transfer.messages import Link, LinkReady
from launcher.simulate.clock import run_virtually
from tests.simulation import updates
from tests.simulation.deployment import Deployment
from tests.simulation.run import simulate

PROMPT = [3] * 20


def virtually(test):
    return wraps(test)(lambda *args, **kwargs: run_virtually(test(*args, **kwargs)))


async def ready(num_prefills=1, num_decodes=1, num_routers=1):
    deployment = Deployment(0, num_prefills, num_decodes, num_routers)
    await deployment.wait_until(lambda: deployment.is_ready)
    return deployment, deployment.routers[0]


def num_attempts(request):
    return len(request.times.attempts)


def link_errors(router):
    return {link["source"]: link["error"] for link in router.status()["links"] if link["error"]}


@pytest.mark.parametrize(("requests", "faults"), [(1500, 60), pytest.param(100_000, 1000, marks=pytest.mark.slow)])
@pytest.mark.timeout(3600)
def test_no_fault_loses_a_token_leaks_a_block_or_hangs_a_request(requests, faults):
    happened = simulate(0, requests, faults)
    assert happened.get("refused", 0) <= requests // 500
    assert all(
        happened[name]
        for name in (
            "resumed",
            "preemptions",
            "change_the_version",
            "update_in_place",
            "train",
            "prompt_tokens_from_host",
            "prompt_tokens_from_disk",
            "prompt_tokens_from_peer",
        )
    )


async def under_load(deployment, change):
    """Returns the requests that ran while the change did, or their errors."""
    changing = asyncio.create_task(change(deployment))
    requests = []
    while not changing.done():
        requests.append(asyncio.create_task(deployment.routers[0].ask([len(requests) % 30 + 1] * 20, max_tokens=24)))
        await asyncio.sleep(0.04)
    changing.result()
    return await asyncio.gather(*requests, return_exceptions=True)


@pytest.mark.parametrize("seed", range(3))
@virtually
async def test_a_pair_is_updated_in_place_over_its_link_while_no_request_waits(seed):
    deployment = Deployment(seed, 1, 1)
    await deployment.wait_until(lambda: deployment.is_ready)
    await asyncio.sleep(1)
    links = {name: set(engine.device.links) for name, engine in deployment.engines.items()}
    outcomes = await under_load(deployment, updates.update_in_place)
    answered = [each for each in outcomes if not (isinstance(each, ApiError) and each.code == "version_retired")]
    assert {span.fingerprint for each in answered for span in each.times.weights} == {"1", "2"}
    assert max(each.times.attempts[0].started - each.times.arrived for each in answered) < 0.1
    await deployment.routers[0].ask(PROMPT, route="prefill-0,decode-0")
    assert {name: engine.device.links for name, engine in deployment.engines.items()} == links


@virtually
async def test_a_trainer_keeps_some_requests_across_its_updates_and_aborts_others():
    deployment, _ = await ready()
    outcomes = []
    for abort_chance in (0, 1) * 4:
        running = [asyncio.create_task(deployment.routers[0].ask([token] * 20, 60)) for token in range(1, 9)]
        await updates.train(deployment, abort_chance)
        outcomes += await asyncio.gather(*running, return_exceptions=True)
    assert {each.code for each in outcomes if isinstance(each, Exception)} == {"aborted"}
    assert any(len(each.times.weights) == 2 for each in outcomes if not isinstance(each, Exception))


@virtually
async def test_a_suspended_engine_starts_no_write_to_its_tiers(monkeypatch):
    """Another rank may have released its KV already, and would store garbage under a valid hash."""
    for name in ("PREFIX_CACHING", "TIERS"):
        monkeypatch.setattr(Deployment, name, [True])
    deployment, router = await ready()
    deployment.engines["prefill-0"].core.scheduler.cache.tiers.all.clear()  # it would store the prompt first
    await router.ask(PROMPT, max_tokens=2, route="prefill-0,decode-0")
    await deployment.wait_until(lambda: deployment.engines["decode-0"].core.is_idle)
    engine = await updates.suspend(deployment, "decode-0")
    disk = engine.core.scheduler.cache.tiers.disk
    stored = set(disk.hashes(0))
    await asyncio.sleep(2 * RECEIVED_DELAY)
    assert set(disk.hashes(0)) == stored
    engine.resume()
    await deployment.wait_until(lambda: set(disk.hashes(0)) > stored, 10)


@virtually
async def test_a_request_that_waits_for_a_pause_outlives_the_abort_of_those_before_it():
    deployment, router = await ready()

    async def change_all(**changes):
        for name in deployment.instances:
            deployment.change(name, changes)
        await asyncio.sleep(updates.HEARD_SECONDS)

    running = asyncio.create_task(router.ask([6] * 20, 60))  # a long answer
    await change_all(pause="paused")
    waiting = asyncio.create_task(router.ask(PROMPT))
    await asyncio.sleep(0.001)
    await change_all(num_aborts=1)
    engines = await asyncio.gather(*(updates.suspend(deployment, name) for name in deployment.instances))
    for engine in engines:
        engine.resume()
    await change_all(pause=None)
    assert (await waiting).num_generated
    with pytest.raises(ApiError, match="aborted"):
        await running


def test_a_run_replays_from_its_seed():
    assert simulate(1, 100, 10) == simulate(1, 100, 10) != simulate(2, 100, 10)


@virtually
async def test_a_large_deployment_opens_a_few_links_in_advance_and_the_others_on_demand():
    deployment, router = await ready(100, 100)
    await asyncio.sleep(0.2)
    pairs = {(link["source"], link["target"]) for link in router.status()["links"]}
    assert len(pairs) <= 200 * LINKS_IN_ADVANCE["prefill", "decode"] and {
        name for pair in pairs for name in pair
    } == set(deployment.engines)
    unlinked = next(f"decode-{n}" for n in range(100) if ("prefill-0", f"decode-{n}") not in pairs)
    assert num_attempts(await router.ask(PROMPT, route=f"prefill-0,{unlinked}")) == 1
    assert len(router.status()["links"]) == len(pairs) + 1


@virtually
async def test_a_link_that_loses_every_frame_is_avoided_tested_and_shown(monkeypatch):
    monkeypatch.setattr(NativeCosts, "prefill", lambda self, engine: engine.name != "prefill-0")
    deployment, router = await ready(num_prefills=2)
    lossy = deployment.engines["prefill-0"].device
    lossy.frames_to_lose = 1000
    attempts = [num_attempts(await router.ask([token] * 20)) for token in range(1, 11)]
    assert sorted(attempts) == [1] * 9 + [2] and link_errors(router) == {"prefill-0": "no frame came"}
    await asyncio.sleep(100)
    with pytest.raises(ApiError, match="prefill-0 cannot send KV to decode-0: no frame came"):
        await router.ask(PROMPT, route="prefill-0,decode-0")

    lossy.frames_to_lose = 0
    await deployment.wait_until(lambda: not link_errors(router), 60)
    assert num_attempts(await router.ask(PROMPT, route="prefill-0,decode-0")) == 1


@virtually
async def test_when_every_link_fails_requests_get_a_503_until_one_works():
    deployment, router = await ready()
    device = deployment.engines["prefill-0"].device
    device.frames_to_corrupt = 1000
    await router.ask(PROMPT, max_tokens=2)  # prefill samples a token in each attempt
    await asyncio.sleep(2 * GRACE_SECONDS)
    with pytest.raises(ApiError, match=r"No link works.*failed its checksum"):
        await router.ask(PROMPT)
    assert not router.pool.ready and await router.ask(PROMPT, route="decode-0")

    device.frames_to_corrupt = 0
    await deployment.wait_until(lambda: router.pool.ready, 60)
    await router.ask(PROMPT)


@pytest.mark.parametrize(
    ("error", "cause", "seconds"), [("different models", "different models", 1), (None, "did not answer", OPEN_SECONDS)]
)
@virtually
async def test_a_request_does_not_wait_for_a_link_that_cannot_open(error, cause, seconds):
    deployment = Deployment(0, 1, 1)
    [router], device = deployment.routers, deployment.engines["decode-0"].device

    def apply(command, real=device.apply):
        if not isinstance(command, Link):
            real(command)
        elif error:
            device._report(LinkReady(command.peer), of_one_rank=LinkReady(command.peer, error=error))

    device.apply = apply
    await asyncio.sleep(0.1)
    with pytest.raises(ApiError, match=cause):
        await router.ask(PROMPT)
    assert time.monotonic() < seconds + GRACE_SECONDS + 1 and cause in link_errors(router)["prefill-0"]


@virtually
async def test_an_instance_that_changes_its_role_gets_new_links():
    deployment, router = await ready(num_prefills=2, num_decodes=2)
    await deployment.convert("decode-0")
    await asyncio.sleep(5)
    links = router.status()["links"]
    assert deployment.is_ready and [link["target"] for link in links] == ["decode-1"] * 3
    assert num_attempts(await router.ask(PROMPT, route="decode-0,decode-1")) == 1


@virtually
async def test_an_engine_drops_a_dead_peer_without_any_router():
    deployment, _ = await ready()
    deployment.routers.pop().kill()
    await asyncio.sleep(5)
    assert deployment.engines["prefill-0"].device.links
    deployment.kill("decode-0")
    await asyncio.sleep(5)
    assert not deployment.engines["prefill-0"].device.links


@virtually
async def test_routers_share_the_engines_caches_and_see_each_others_load():
    deployment, first = await ready(num_prefills=2, num_decodes=2, num_routers=2)
    second = deployment.routers[1]
    name = next(name for name, engine in deployment.engines.items() if engine.settings.prefix_caching)
    await first.ask(PROMPT, route=name)
    await asyncio.sleep(0.1)
    assert (await second.ask([*PROMPT, 5], route=name)).cached_tokens >= 16

    deployment.engines[name].device.launch = lambda plan: None  # its step never ends
    stuck = asyncio.create_task(first.ask([7] * 20, route=name))
    await asyncio.sleep(1)
    loads = [
        [engine.view.other_load.sequences for engine in router.pool.endpoints.values() if engine.name == name]
        for router in (first, second)
    ]
    assert loads == [[0], [1]]
    first.kill()
    await asyncio.sleep(1)
    assert stuck.cancelled() and not deployment.engines[name].core.scheduler.running


@pytest.fixture
def slow_prefill(monkeypatch):
    """So that it is always quicker to fetch a prefix than to compute it."""
    monkeypatch.setattr(PrefillSpeed, "of_role", lambda *_: PrefillSpeed(step=0.005, token=1.0, pair=0.0))
    monkeypatch.setattr(Deployment, "PREFIX_CACHING", [True])
    monkeypatch.setattr(Deployment, "TIERS", [False])


@virtually
async def test_a_conversation_leaves_a_draining_engine_with_its_kv(slow_prefill):
    deployment, router = await ready(num_decodes=2)
    await router.ask(PROMPT, route="decode-0")
    deployment.change("decode-0", dict(state="draining"))
    await asyncio.sleep(1)
    request = await router.ask([*PROMPT, 5, 6])
    assert request.times.attempts[0].instances.endswith("<decode-0") and num_attempts(request) == 1
    assert request.cached_tokens == deployment.total("prompt_tokens_from_peer") >= 16


@pytest.mark.parametrize(("fault", "attempts"), [("silent", 1), ("frames_to_corrupt", 2), ("frames_to_lose", 2)])
@virtually
async def test_a_prefix_that_cannot_be_fetched_is_computed(slow_prefill, fault, attempts):
    deployment, router = await ready()
    await router.ask(PROMPT, route="decode-0")
    await asyncio.sleep(1)
    source = deployment.engines["decode-0"]
    if fault == "silent":
        source.core.scheduler.exports.on_request = lambda *_, **__: None
    else:
        setattr(source.device, fault, 1)
    request = await router.ask([*PROMPT, 5, 6], route="prefill-0<decode-0")
    assert num_attempts(request) == attempts and not request.cached_tokens
    await asyncio.sleep(60)
    deployment.check_nothing_is_left()
    assert (await router.ask([*PROMPT[:19], 7, 8], route="decode-0<prefill-0")).cached_tokens

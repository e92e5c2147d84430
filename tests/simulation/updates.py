"""What the supervisor does for new weights in place and for a trainer, while any other fault may strike."""

import asyncio
from contextlib import suppress

from tests.simulation.deployment import UPDATE

HEARD_SECONDS = 0.06  # by then, every router has been told of a change


async def suspend(deployment, name):
    """Returns the idle engine, or None if it has died."""
    if engine := deployment.engines.get(name):
        engine.on_event(engine.core.suspend)
        await asyncio.sleep(0.001)  # it delivers its commands
        await deployment.wait_until(lambda: engine.is_dead or engine.core.is_idle)
    return None if not engine or engine.is_dead else engine


async def wait_at_most(deployment, condition, seconds):
    with suppress(TimeoutError):
        await deployment.wait_until(condition, seconds)


async def update_in_place(deployment):
    """One instance at a time takes the next version. A role that is left without the other serves alone."""
    old, rng = deployment.version, deployment.rng
    deployment.version += 1
    deployment.serves_alone = True
    names = list(deployment.instances)
    rng.shuffle(names)
    for name in names:
        if name == names[-1]:
            deployment.change(name, dict(admits=False))
            await asyncio.sleep(HEARD_SECONDS)
            await wait_at_most(deployment, lambda: not deployment.has_requests_of(old), rng.choice([0, 900]))
            deployment.change(name, dict(is_retired=True))
            await deployment.wait_until(lambda: not deployment.has_requests_of(old))
        if name in deployment.engines:
            deployment.change(name, dict(state="draining"))
        await asyncio.sleep(rng.choice([0, 0.3]))  # the drain timeout
        deployment.change(name, dict(version=deployment.version, admits=True, is_retired=False))
        if name in deployment.engines:
            deployment.change(name, dict(state="draining"))
        if engine := await suspend(deployment, name):
            engine.device.is_untouchable = True
            await asyncio.sleep(rng.uniform(0, 1))
            engine.load(deployment.weights_of(deployment.version))
            engine.resume()
            if not engine.is_dead:
                deployment.change(name, dict(state="ready", fingerprint=str(engine.device.weights)))
    await deployment.wait_until(lambda: deployment.is_ready)
    deployment.serves_alone = False
    deployment.change(names[0], {})


async def train(deployment, abort_chance=0.3):
    """A pause that keeps or aborts the requests, and then perhaps a sleep, and perhaps new weights."""
    rng = deployment.rng

    def change_all(**changes):
        for name in deployment.instances:
            deployment.change(name, changes)

    change_all(pause="paused")
    await asyncio.sleep(HEARD_SECONDS)
    if rng.random() < abort_chance:
        deployment.num_aborts += 1
        change_all(num_aborts=deployment.num_aborts)
        await asyncio.sleep(HEARD_SECONDS)
    if rng.random() < 0.7:  # an engine that restarts from here on loads these
        deployment.updates[deployment.version] += UPDATE
    weights, sleeps = deployment.weights_of(deployment.version), rng.random() < 0.5
    suspended = await asyncio.gather(*(suspend(deployment, name) for name in deployment.instances))
    engines = {name: engine for name, engine in zip(deployment.instances, suspended, strict=True) if engine}
    for engine in engines.values():
        engine.device.is_untouchable = True
        if sleeps:
            engine.core.scheduler.cache.clear()
            engine.device.lose_kv()
    await asyncio.sleep(rng.uniform(0, 2))
    for name, engine in engines.items():
        if not engine.is_dead:
            engine.load(weights)
            engine.resume()
            deployment.change(name, dict(fingerprint=str(weights)))
    change_all(pause=None)

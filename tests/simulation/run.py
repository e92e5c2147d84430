"""Seeded load and faults on a virtual clock. The same seed gives the same run, event for event.

python -m tests.simulation.run --seed 0 --requests 100000 --faults 1000
"""

import argparse
import asyncio
import logging
import time
from collections import Counter

from disagg.router.errors import ApiError
from launcher.simulate.clock import run_virtually
from tests.simulation import updates
from tests.simulation.deployment import MAX_MODEL_LEN, Deployment
from tests.simulation.device import VOCAB

REQUESTS_PER_SECOND = 60
HANG_SECONDS = 900


class Run:
    def __init__(self, seed):
        self.deployment = Deployment(seed, num_prefills=2, num_decodes=3, num_routers=2)
        self.rng = self.deployment.rng
        self.outcomes = Counter()
        self._histories = [[1] * 9]  # later prompts continue these, so that prefixes are shared
        self._rollout = None

    def new_prompt(self):
        """Most continue a recent prompt. Some continue an old one, which may have left the device for the host."""
        rng = self.rng
        earlier = rng.choice(self._histories if rng.random() < 0.3 else self._histories[-8:])
        prompt = earlier[: rng.randrange(60)] + rng.choices(range(1, VOCAB), k=rng.randint(1, 12))
        if rng.random() < 0.1:
            prompt = rng.choices(range(1, VOCAB), k=rng.randint(8, 60))
        self._histories = [*self._histories[-40:], prompt]
        return prompt

    async def client(self):
        """Some send a prompt twice, so that a decode engine computes blocks that a hand-off to it also needs."""
        rng = self.rng
        prompt, routes = self.new_prompt(), [None]
        if rng.random() < 0.15:
            current = [each for each in self.deployment.instances.values() if each.version == self.deployment.version]
            if len({each.role for each in current}) < 2:  # an update in place has just begun
                current = list(self.deployment.instances.values())
            pair = [rng.choice([each.name for each in current if each.role == role]) for role in ("prefill", "decode")]
            routes = [",".join(pair), pair[1]]
            if rng.random() < 0.5:  # steps are so quick here that a fetch is seldom the cheapest way
                routes = [f"{route}<{rng.choice(current).name}" for route in routes]
        await asyncio.gather(*(self.request(prompt, route) for route in routes))

    async def request(self, prompt, route):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, 0.01))
        max_tokens = rng.randint(1, MAX_MODEL_LEN - 72)
        leave_after = rng.randrange(max_tokens) if rng.random() < 0.05 else None
        patience = rng.uniform(0, 0.05) if rng.random() < 0.05 else None
        try:
            async with asyncio.timeout(patience or HANG_SECONDS):
                request = await rng.choice(self.deployment.routers).ask(prompt, max_tokens, route, leave_after)
            self.outcomes["resumed" if len(request.times.attempts) > 1 else "answered"] += 1
            self.outcomes["kept across an update"] += len(request.times.weights) > 1
        except TimeoutError:
            assert patience, "a request hangs"
            self.outcomes["abandoned"] += 1
        except ApiError as error:
            refusal = "refused its route" if route else "refused"
            self.outcomes[error.code if error.code in ("aborted", "version_retired") else refusal] += 1
        except asyncio.CancelledError:
            self.outcomes["lost its router"] += 1

    def kill_an_engine(self):
        self.deployment.kill(self.rng.choice(list(self.deployment.instances)))

    def kill_a_router(self):
        self.deployment.restart_router(self.rng.randrange(len(self.deployment.routers)))

    def cut_a_connection(self):
        if sockets := list(self.deployment.network.sockets):
            self.rng.choice(sockets).close()

    def stall_a_connection(self):
        if sockets := list(self.deployment.network.sockets):
            self.rng.choice(sockets).stalled_until = time.monotonic() + self.rng.uniform(0.01, 2)

    def lose_a_frame(self):
        for engine in self._an_engine():
            engine.device.frames_to_lose += 1

    def corrupt_frames(self):
        for engine in self._an_engine():
            engine.device.frames_to_corrupt += self.rng.randint(1, 3)

    def damage_the_tiers(self):
        self.deployment.node.damage(self.rng)

    def change_the_version(self):
        self._change(Deployment.change_version)

    def update_in_place(self):
        self._change(updates.update_in_place)

    def train(self):
        self._change(updates.train)

    def _change(self, change):
        """The supervisor makes one change at a time."""
        if not self._rollout or self._rollout.done():
            self._rollout = self._tasks.create_task(change(self.deployment))

    def _an_engine(self):
        engines = list(self.deployment.engines.values())
        return self.rng.sample(engines, min(len(engines), 1))

    async def drive(self, num_requests, num_faults):
        faults = [self.kill_an_engine, self.cut_a_connection, self.stall_a_connection] * 3
        faults += [
            self.kill_a_router,
            self.lose_a_frame,
            self.corrupt_frames,
            self.damage_the_tiers,
            self.change_the_version,
            self.update_in_place,
            self.train,
        ]
        fault_times = Counter(self.rng.choices(range(num_requests), k=num_faults))
        deployment = self.deployment
        await deployment.wait_until(lambda: deployment.is_ready)
        clients = asyncio.Semaphore(64)  # clients wait, as they would at a full queue
        async with asyncio.TaskGroup() as self._tasks:
            for number in range(num_requests):
                await asyncio.sleep(self.rng.expovariate(REQUESTS_PER_SECOND))
                await clients.acquire()
                self._tasks.create_task(self.client()).add_done_callback(lambda _: clients.release())
                for _ in range(fault_times[number]):
                    fault = self.rng.choice(faults)
                    self.outcomes[fault.__name__] += 1
                    fault()
        await deployment.wait_until(
            lambda: deployment.is_ready and len(deployment.engines) == len(deployment.instances)
        )
        await asyncio.sleep(120)  # for every deadline to pass
        deployment.check_nothing_is_left()
        totals = {
            name: deployment.total(name)
            for name in (
                "preemptions",
                "kv_tokens_received",
                "prompt_tokens_from_host",
                "prompt_tokens_from_disk",
                "prompt_tokens_from_peer",
            )
        }
        return dict(self.outcomes, **totals, seconds=time.monotonic())


def simulate(seed, num_requests, num_faults):
    """Returns how often each thing happened."""

    async def main():
        return await Run(seed).drive(num_requests, num_faults)

    return run_virtually(main())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("seed", 0), ("requests", 100_000), ("faults", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(simulate(options.seed, options.requests, options.faults))

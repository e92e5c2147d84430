"""Chooses a job's engines. Load and cache are both counted in tokens, so one weighs against the other."""

from collections.abc import Callable
from typing import NamedTuple

from disagg.router.native.engine_client import EngineClient
from disagg.router.native.fleet import Fleet
from disagg.router.native.job import Job

SEAT_TOKENS = 256  # what a running sequence costs its neighbours, so that a hot prefix spills over
SUSPECT_CRASHES = 2


class Placement(NamedTuple):
    prefill: EngineClient
    decode: EngineClient | None  # None if the first does both jobs


def place(fleet: Fleet, job: Job, local_prefill_tokens: int) -> Placement | None:
    """None if no engine can take it now."""
    pins = job.pins

    def engines(role: str | None, pin: str | None) -> list[EngineClient]:
        found = [each for each in fleet.serving() if role in (None, each.member.role) and each.answers_to(pin)]
        # A job that keeps being there when instances die may be the cause: it is kept away from the others.
        scenes = [m.name for m in fleet.members if m.name in job.crashed and m.role == role and m.state != "failed"]
        suspect = scenes and len(job.crashed) >= SUSPECT_CRASHES
        return [each for each in found if each.member.name in scenes] if suspect else found

    def uncached(engine: EngineClient) -> int:
        return len(job.tokens) - engine.cached(job.keys(engine.hello.block_size), len(job.tokens))

    def wait_to_compute(engine: EngineClient) -> int:
        return sum(engine.backlog.values()) + uncached(engine)

    def lack_of_room(engine: EngineClient) -> int:
        free = engine.stats.free_blocks * engine.hello.block_size
        return wait_to_compute(engine) + SEAT_TOKENS * len(engine.listeners) - free

    def cheapest(among: list[EngineClient], cost: Callable[[EngineClient], int]) -> EngineClient | None:
        return min(among, key=lambda each: (job.failed_on.count(each.key), cost(each), each.chosen_at), default=None)

    if pins.alone or any(member.role == "colocated" for member in fleet.members):
        alone = cheapest(engines(None if pins.alone else "colocated", pins.alone), lack_of_room)
        return Placement(alone, None) if alone else None
    sources, targets = engines("prefill", pins.prefill), engines("decode", pins.decode)
    if job.tokens_left == 1:  # nothing would be left for decode
        alone = cheapest(sources, wait_to_compute)
        return Placement(alone, None) if alone else None
    if local_prefill_tokens and not pins.handoff and job.sampling.prompt_logprobs is None:
        alone = cheapest(targets, lack_of_room)
        if alone and uncached(alone) <= local_prefill_tokens:
            return Placement(alone, None)
    decode = cheapest([each for each in targets if any(fleet.linked(s, each) for s in sources)], lack_of_room)
    prefill = cheapest([each for each in sources if decode and fleet.linked(each, decode)], wait_to_compute)
    return Placement(prefill, decode) if prefill else None

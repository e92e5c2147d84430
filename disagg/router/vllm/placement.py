"""Chooses a job's servers: of each role, the one with the fewest requests."""

from typing import NamedTuple

from disagg.router.vllm.fleet import Fleet
from disagg.router.vllm.job import Job
from disagg.router.vllm.server import Server


class Seat(NamedTuple):
    server: Server
    rank: str  # the data-parallel one; empty leaves the choice to vLLM


class Placement(NamedTuple):
    prefill: Seat | None  # None if one server does both jobs
    answering: Seat


def place(fleet: Fleet, job: Job) -> Placement | None:
    """None if no server can take it now."""

    def seat(role: str, pin: str | None) -> Seat | None:
        name, _, rank = (pin or "").partition("/")
        found = [
            each for each in fleet.serving() if role in ("any", each.member.role) and name in ("", each.member.name)
        ]
        server = min(found, key=lambda each: (len(each.working), each.chosen_at), default=None)
        return Seat(server, rank) if server else None

    pins = {"any": job.pins.alone, "prefill": job.pins.prefill, "decode": job.pins.decode}
    if job.need != "both":
        alone = seat(job.need, pins[job.need])
        return Placement(None, alone) if alone else None
    prefill, decode = seat("prefill", job.pins.prefill), seat("decode", job.pins.decode)
    return Placement(prefill, decode) if prefill and decode else None

"""One try at a job. Prefill computes the prompt and keeps its KV; its reply tells decode where to read that."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from disagg.router.gate import ID_HEADER
from disagg.router.vllm.job import Job
from disagg.router.vllm.placement import Placement, Seat
from disagg.router.vllm.server import Json, Server

log = logging.getLogger(__name__)
PREFILL_ONLY = {
    "stream": False,
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
}
NOT_FOR_PREFILL = ("stream_options", "min_tokens", "max_completion_tokens")


async def attempt(job: Job, placement: Placement) -> AsyncGenerator[bytes, None]:
    (prefill, answering), ticket = placement, object()
    servers = [seat.server for seat in placement if seat]
    for server in servers:
        server.working.add(ticket)
        server.chosen_at = time.monotonic_ns()
    try:
        body = job.body
        if prefill and body is not None:
            prefill.server.holding.add(ticket)
            body = body | await _compute_prompt(job, body, prefill, answering.server)
            prefill.server.working.discard(ticket)
        async with aclosing(_call(job, body, answering)) as payloads:
            async for payload in payloads:
                servers[0].holding.discard(ticket)  # whatever decode says, it says after it has read the KV
                yield payload
    finally:
        for server in servers:
            server.working.discard(ticket)
            server.holding.discard(ticket)


async def _compute_prompt(job: Job, body: Json, prefill: Seat, decode: Server) -> Json:
    """What to add to the body for decode."""
    first_leg = {name: value for name, value in body.items() if name not in NOT_FOR_PREFILL} | PREFILL_ONLY
    [reply] = [msgspec.json.decode(payload) async for payload in _call(job, first_leg, prefill)]
    name = prefill.server.member.name
    if not (directions := reply.get("kv_transfer_params")):
        log.warning("request %s: %s offered no KV, so decode may compute the prompt itself", job.label, name)
        return {}
    decode.senders[name] += reply["usage"]["prompt_tokens"]
    return {"kv_transfer_params": directions}


def _call(job: Job, body: Json | None, seat: Seat) -> AsyncGenerator[bytes, None]:
    headers = {ID_HEADER: job.label} | ({"X-data-parallel-rank": seat.rank} if seat.rank else {})
    return seat.server.call(job.path, body, headers)

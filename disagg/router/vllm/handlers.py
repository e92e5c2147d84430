"""The routes of the OpenAI API. vLLM judges the options; the router only keeps clients from directing transfers."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from disagg.router import pins
from disagg.router.errors import ApiError
from disagg.router.events import DONE, event, open_stream
from disagg.router.gate import ID, Gate, read_body
from disagg.router.metrics import Metrics
from disagg.router.vllm.dispatcher import dispatch
from disagg.router.vllm.fleet import Fleet
from disagg.router.vllm.job import Job, count_choices, divide
from disagg.router.vllm.joining import join
from disagg.router.vllm.server import Json

log = logging.getLogger(__name__)


class Handlers:
    def __init__(self, gate: Gate, fleet: Fleet, metrics: Metrics) -> None:
        self._gate, self._fleet, self._metrics = gate, fleet, metrics

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._generate),
            web.post("/v1/chat/completions", self._generate),
            web.post("/tokenize", self._forward),
            web.post("/detokenize", self._forward),
            web.get("/v1/models", self._forward),
        ]

    async def _forward(self, request: web.Request) -> web.Response:
        body = await read_body(request) if request.method == "POST" else None
        return await _whole(dispatch(Job(ID.get(), request.path, body, "any"), self._fleet, self._metrics))

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        arrived, body, members = time.monotonic(), await read_body(request), self._fleet.members
        _check_options(body)
        with self._gate.admit(count_choices(body)):
            pinned = pins.read_pins(request.headers.get(pins.HEADER), members)
            jobs = divide(ID.get(), request.path, body, pinned, all(each.role != "colocated" for each in members))
            replies, streamed = [dispatch(job, self._fleet, self._metrics) for job in jobs], bool(body.get("stream"))
            reply = replies[0] if len(jobs) == 1 else join(ID.get(), jobs, replies, streamed)
            async with aclosing(reply):
                response = await (self._stream(request, reply, arrived) if streamed else _whole(reply))
        self._metrics.request.observe(time.monotonic() - arrived)
        return response

    async def _stream(
        self, request: web.Request, reply: AsyncGenerator[bytes, None], last: float
    ) -> web.StreamResponse:
        payload = await anext(reply, None)
        response, histogram, ending = await open_stream(request), self._metrics.first_token, b""
        try:
            while payload:
                histogram.observe((now := time.monotonic()) - last)
                histogram, last = self._metrics.token_gap, now
                await response.write(b"data: " + payload + b"\n\n")
                payload = await anext(reply, None)
        except ApiError as error:
            log.warning("request %s: its stream ended in an error with status %d", ID.get(), error.status)
            ending = event(error.body())
        await response.write_eof(ending + DONE)
        return response


async def _whole(reply: AsyncGenerator[bytes, None]) -> web.Response:
    [payload] = [each async for each in reply]
    return web.Response(body=payload, content_type="application/json")


def _check_options(body: Json) -> None:
    if not isinstance(body.get("stream"), bool | None):  # vLLM would read "false" otherwise than we do
        raise ApiError(400, "stream must be true or false.", "stream")
    extras = body.get("vllm_xargs")  # vLLM merges these with the transfers' parameters
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if body.get(name) is not None or (isinstance(extras, dict) and name in extras):
            raise ApiError(400, f"{name} is refused: the router directs transfers.", name)

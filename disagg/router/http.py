"""The HTTP side of every request, whatever the engine: its id, the API key, its ticket, errors, streams, log."""

import asyncio
import re
import time
import traceback
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.http import StreamWriter
from aiohttp.typedefs import Handler

from disagg.router import limits
from disagg.router.admission import AdmissionControl, Ticket
from disagg.router.body import parse_body, parsed_size, receive_body
from disagg.router.connections import Connection
from disagg.router.errors import ApiError, Json
from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.request_log import CLIENT_LEFT, RequestRecord, private_logger
from disagg.router.tenants import Tenant
from disagg.router.tracing import Tracing

log = private_logger(__name__)

REQUEST_ID_HEADER = "X-Request-Id"
HEALTH_PATHS = ("/health", "/healthcheck")
LIVE_PATH = "/live"
OPEN_PATHS = (*HEALTH_PATHS, LIVE_PATH)  # these need no API key
POLLED_PATHS = (*OPEN_PATHS, "/status", "/metrics")  # these are not logged
ANTHROPIC_PATH = "/v1/messages"
SAFE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
WRITE_BYTES = 1 << 16  # the most that is given to a socket at once
ADMISSION = web.AppKey("admission", AdmissionControl)

_record: ContextVar[RequestRecord] = ContextVar("record")
_tenant: ContextVar[Tenant] = ContextVar("tenant")


@dataclass
class ApiRequest:
    """All that a handler in `apis` knows of an HTTP request."""

    request_id: str  # safe in a log and in a header
    response_id: str  # the same, unless the body has a `request_id` that is not
    trace_headers: dict[str, str]  # the client's W3C trace context
    path: str
    path_params: Mapping[str, str]
    headers: Mapping[str, str]
    arrival_time: float
    ticket: Ticket
    body: Json  # empty for a GET, and once a generation has begun
    body_bytes: int  # about how much memory the body takes
    stream: bool
    summary: RequestSummary  # a handler fills in what it knows
    may_lower_max_tokens: bool = False  # to what the context has room for; otherwise such a request is refused


# Returns the JSON of the response.
JsonHandler = Callable[[ApiRequest], Awaitable[bytes]]
# Each item has all that is ready: the JSON of some chunks of a stream, or else some pieces of the whole response.
# An empty item stands for a token with nothing to show yet. It starts the stream.
Payloads = AsyncGenerator[list[bytes], None]
# It keeps only what it needs of the body, and has the ticket hold that.
GenerationHandler = Callable[[ApiRequest], Awaitable[Payloads]]


def make_app(admission: AdmissionControl, metrics: RouterMetrics, tracing: Tracing) -> web.Application:
    """An application that gives each request an id, checks its API key, and turns exceptions into error responses."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        summary = RequestSummary(resource.canonical if resource else "other", CLIENT_LEFT)
        record = RequestRecord(
            _choose_request_id(request), time.monotonic(), summary, trace_headers=_trace_headers(request)
        )
        _record.set(record)
        try:
            response = await respond(request, handler, record)
            summary.status = response.status
            return response
        finally:  # a disconnect cancels the handler
            if summary.route not in POLLED_PATHS:
                record.close(request.method if resource else "-", metrics, tracing)

    async def respond(request: web.Request, handler: Handler, record: RequestRecord) -> web.StreamResponse:
        def refuse(error: ApiError) -> web.Response:
            record.set_error(error)
            return error.response(for_anthropic=request.path.startswith(ANTHROPIC_PATH))

        try:
            connection = Connection.of(request)
            connection.begin_request()
            if request.path not in OPEN_PATHS:
                tenant = admission.tenants.authenticate(request.headers)
                _tenant.set(tenant)
                record.summary.tenant = tenant.name
            response = await handler(request)
        except ApiError as error:
            response = refuse(error)
            traceback.clear_frames(error.__traceback__)  # they hold the body, which must not wait for the collector
        except web.HTTPException as error:
            response = refuse(ApiError(error.status, f"{error.reason}: {request.method} {request.path}"))
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT)
        except Exception:
            log.exception("request %s: internal error", record.request_id)
            response = refuse(ApiError(500, f"Internal error; see the router's log for request {record.request_id}."))

        connection.end_request(request, response)
        if not response.prepared:
            response.headers[REQUEST_ID_HEADER] = record.request_id
            if request.writer.output_size:  # another response was under way, and cannot be finished
                connection.abort()
        if request.method == "POST":
            metrics.totals.count("requests", str(response.status))
        return response

    app = web.Application(middlewares=[middleware])
    app[ADMISSION] = admission
    return app


def current_tenant() -> Tenant:
    """For the handler of a route that needs an API key."""
    return _tenant.get()


@contextmanager
def _ticket(request: web.Request) -> Iterator[Ticket]:
    with request.app[ADMISSION].ticket(current_tenant()) as ticket:
        try:
            yield ticket
        finally:
            _record.get().summary.fingerprint = ticket.fingerprint


def json_route(method: str, path: str, handler: JsonHandler) -> web.RouteDef:
    async def handle(http_request: web.Request) -> web.StreamResponse:
        with _ticket(http_request) as ticket:
            request = await _read_request(http_request, ticket, needs_place=False)
            payload = await handler(request)
            _drop_body(request)
            ticket.hold(len(payload))
            return await _send_json(http_request, request, deque([payload]))

    return web.route(method, path, handle)


def generation_route(path: str, handler: GenerationHandler, named_events: bool = False) -> web.RouteDef:
    """With `named_events`, each chunk begins with its `type`, and the handler itself writes how a stream ends."""

    async def handle(http_request: web.Request) -> web.StreamResponse:
        with _ticket(http_request) as ticket:
            request = await _read_request(http_request, ticket, needs_place=True)
            async with aclosing(await handler(request)) as payloads:
                _drop_body(request)
                if request.stream:
                    return await _send_events(http_request, request, payloads, named_events)
                return await _send_json(http_request, request, await gather_pieces(payloads, ticket))

    return web.post(path, handle)


async def gather_pieces(payloads: Payloads, ticket: Ticket) -> deque[bytes]:
    """The pieces of a response that is not streamed. The ticket holds their length afterwards."""
    pieces: deque[bytes] = deque()
    async with aclosing(payloads):
        async for ready in payloads:
            ticket.hold(sum(map(len, ready)))
            pieces += ready
    return pieces


async def whole_payload(payloads: Payloads, ticket: Ticket) -> bytes:
    payload = b"".join(await gather_pieces(payloads, ticket))
    ticket.release(len(payload))
    return payload


def response_pieces(fields: Json, choices: list[bytes]) -> list[bytes]:
    """The JSON of a response with these fields and these encoded choices, which are not copied."""
    start, _, end = msgspec.json.encode(fields | {"choices": []}).partition(b'"choices":[]')
    separated = [piece for choice in choices for piece in (b",", choice)][1:]
    return [start + b'"choices":[', *separated, b"]" + end]


def _choose_request_id(request: web.Request) -> str:
    given = request.headers.get(REQUEST_ID_HEADER, "")
    return given if SAFE_REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


def _adopt_body_id(request: web.Request, body: Json, record: RequestRecord) -> str:
    """Returns the id for the response. As in vLLM, the header wins over the body."""
    given = body.get("request_id")
    if REQUEST_ID_HEADER in request.headers or not given or not isinstance(given, str):
        return record.request_id
    if len(given) > limits.MAX_REQUEST_ID_LENGTH:  # every chunk repeats it
        message = f"request_id has {len(given)} characters; the limit is {limits.MAX_REQUEST_ID_LENGTH}."
        raise ApiError(400, message, "request_id")
    if SAFE_REQUEST_ID.fullmatch(given):
        record.request_id = given
    return given


def _trace_headers(request: web.Request) -> dict[str, str]:
    """As the W3C prescribes, a malformed `traceparent` is ignored."""
    parent = TRACEPARENT.fullmatch(request.headers.get("traceparent", ""))
    if not parent:
        return {}
    state = request.headers.get("tracestate", "")
    return {"traceparent": parent[0]} | ({"tracestate": state} if state and state.isascii() else {})


async def _read_request(request: web.Request, ticket: Ticket, needs_place: bool) -> ApiRequest:
    record = _record.get()
    admission = request.app[ADMISSION]
    body: Json = {}
    body_bytes = 0
    if request.method == "POST":
        if needs_place:
            admission.check_room(ticket.tenant)
        data = await receive_body(request, ticket)
        await ticket.take_turn()
        if needs_place:  # the queue may have filled meanwhile
            admission.check_room(ticket.tenant)
        body_bytes = parsed_size(data)
        await ticket.take_turn()
        ticket.hold(body_bytes)
        body = parse_body(data)
        ticket.release(len(data))
        await ticket.take_turn()
    response_id = _adopt_body_id(request, body, record)
    return ApiRequest(
        record.request_id,
        response_id,
        record.trace_headers,
        request.path,
        request.match_info,
        request.headers,
        record.arrival_time,
        ticket,
        body,
        body_bytes,
        stream=bool(body.get("stream")),
        summary=record.summary,
    )


def _drop_body(request: ApiRequest) -> None:
    request.body = {}
    request.ticket.release(request.body_bytes)


async def _send_json(http_request: web.Request, request: ApiRequest, pieces: deque[bytes]) -> web.StreamResponse:
    length = sum(map(len, pieces))
    if length <= WRITE_BYTES:
        return web.Response(body=b"".join(pieces), content_type="application/json")

    response = web.StreamResponse(headers={"Content-Type": "application/json", REQUEST_ID_HEADER: request.request_id})
    response.content_length = length
    await response.prepare(http_request)
    await _write_all(response, pieces, request.ticket)
    await response.write_eof()
    return response


async def _write_all(response: web.StreamResponse, pieces: deque[bytes], ticket: Ticket) -> None:
    """Writes at the client's pace, and releases each piece from the ticket."""
    while pieces:
        piece = memoryview(pieces.popleft())
        for start in range(0, len(piece), WRITE_BYTES):
            await ticket.take_turn()
            await response.write(piece[start : start + WRITE_BYTES])
        ticket.release(len(piece))


async def _send_events(
    http_request: web.Request, request: ApiRequest, payloads: Payloads, named_events: bool
) -> web.StreamResponse:
    # The headers wait for the first chunk, so that an error before it still gets its own HTTP status.
    first_chunks = await anext(payloads, None)
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", REQUEST_ID_HEADER: request.request_id}
    response = web.StreamResponse(headers=headers)
    await response.prepare(http_request)

    frame = _as_named_events if named_events else _as_events
    with closing(EventWriter(http_request, response, request.ticket)) as events:
        ending = [b"[DONE]"]
        try:
            with request.ticket.interruptible():
                if first_chunks:
                    await events.send(frame(first_chunks))
                async for chunks in payloads:
                    if chunks:
                        await events.send(frame(chunks))
        except ApiError as error:
            if request.ticket.interruption and events.is_behind:
                raise  # the client would have to read its backlog before it saw the error
            _record.get().set_error(error)
            ending.insert(0, msgspec.json.encode(error.body()))
        await events.finish(b"" if named_events else frame(ending))
    return response


class EventWriter:
    """Writes server-sent events without waiting for the client, so that choices finish however slowly it reads."""

    def __init__(self, request: web.Request, response: web.StreamResponse, ticket: Ticket) -> None:
        self._connection = Connection.of(request)
        self._writer = cast(StreamWriter, request.writer)
        self._response = response
        self._ticket = ticket
        self._backlog: deque[bytes] = deque()
        self._catching_up: asyncio.Task[None] | None = None

    @property
    def is_behind(self) -> bool:
        return self._catching_up is not None or self._connection.write_paused

    async def send(self, data: bytes) -> None:
        # An interrupted request can hold nothing more, but its last event must still get out.
        if not self.is_behind and (len(data) <= WRITE_BYTES or self._ticket.interruption):
            await self._writer.write(data, drain=False)
            return

        self._ticket.hold(len(data))
        if self._backlog and len(self._backlog[-1]) + len(data) <= WRITE_BYTES // 8:
            self._backlog[-1] += data
        else:
            self._backlog.append(data)
        if not self._catching_up:
            self._catching_up = asyncio.create_task(self._catch_up())

    async def finish(self, data: bytes) -> None:
        if self._catching_up:
            await self._catching_up
        await self._response.write_eof(data)

    def close(self) -> None:
        self._backlog.clear()
        if self._catching_up:
            self._catching_up.cancel()

    async def _catch_up(self) -> None:
        with suppress(ConnectionError):  # the request's own task is cancelled then
            await _write_all(self._response, self._backlog, self._ticket)
        self._catching_up = None


def _as_events(chunks: list[bytes]) -> bytes:
    return b"data: %b\n\n" % b"\n\ndata: ".join(chunks)


def _as_named_events(chunks: list[bytes]) -> bytes:
    """Each chunk begins `{"type":"NAME"`, which gives the event its name."""
    return b"".join(b"event: %b\ndata: %b\n\n" % (chunk.split(b'"', 4)[3], chunk) for chunk in chunks)

"""The HTTP side of every request, for either engine: its id, API key, admission, errors and log line."""

import asyncio
import re
import time
import traceback
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing
from contextvars import ContextVar
from dataclasses import dataclass

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from disagg.router import limits
from disagg.router.admission import AdmissionControl, Ticket
from disagg.router.body import SplitBody, count_choices, measure_json, parse_body, receive_body
from disagg.router.connections import Connection
from disagg.router.context import RequestContext
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.request_log import CLIENT_LEFT, RequestRecord, private_logger
from disagg.router.response import BufferedResponse, as_events, as_named_events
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
ADMISSION = web.AppKey("admission", AdmissionControl)

_record: ContextVar[RequestRecord] = ContextVar("record")
_tenant: ContextVar[Tenant] = ContextVar("tenant")


def _openai_error_events(error: ApiError) -> list[bytes]:
    return [msgspec.json.encode(error.body()), b"[DONE]"]


@dataclass(kw_only=True)
class ApiRequest(RequestContext):
    """An HTTP request as a handler in `apis` sees it."""

    response_id: str  # the request id, unless the body has a `request_id` that is not safe to log
    trace_headers: dict[str, str]  # the client's W3C trace context
    path: str
    path_params: Mapping[str, str]
    headers: Mapping[str, str]
    arrival_time: float
    body: Json  # empty for a GET, and once the handler has returned
    body_bytes: int  # its length as JSON
    may_lower_max_tokens: bool = False  # to fit the context length; otherwise such a request is refused
    error_events: Callable[[ApiError], list[bytes]] = _openai_error_events  # the last chunks of a stream that fails


JsonHandler = Callable[[ApiRequest], Awaitable[bytes]]  # returns the JSON of the response
# Each item is all the JSON that is ready: some chunks of a stream, or else the next pieces of the whole response.
# An empty item stands for a token that has no text yet. It still starts the stream.
Payloads = AsyncGenerator[list[bytes], None]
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
        Connection.of(request).set_idle(False)
        try:
            response = await respond(request, handler, record)
            summary.status = response.status
            return response
        finally:  # also runs when the client disconnects, which cancels the handler
            Connection.of(request).set_idle(True)
            if summary.route not in POLLED_PATHS:
                record.close(request.method if resource else "-", metrics, tracing)

    async def respond(request: web.Request, handler: Handler, record: RequestRecord) -> web.StreamResponse:
        def refuse(error: ApiError) -> web.Response:
            record.set_error(error)
            return error.response(for_anthropic=request.path.startswith(ANTHROPIC_PATH))

        try:
            if request.path not in OPEN_PATHS:  # health checks do not wait behind other requests
                await yield_if_busy(is_new_request=True)
                tenant = admission.tenants.authenticate(request.headers)
                _tenant.set(tenant)
                record.summary.tenant = tenant.name
            response = await handler(request)
        except ApiError as error:
            response = refuse(error)
            traceback.clear_frames(error.__traceback__)  # frees the body now, not at the next garbage collection
        except web.HTTPException as error:
            response = refuse(ApiError(error.status, f"{error.reason}: {request.method} {request.path}"))
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT)
        except Exception:
            log.exception("request %s: internal error", record.request_id)
            response = refuse(ApiError(500, f"Internal error; see the router's log for request {record.request_id}."))

        if not request.content.is_eof():
            response.force_close()
            # Drop the rest of the body unparsed. aiohttp would inflate it, and 1 GiB stalled every stream for 1.7 s.
            request.protocol.close()
        if not response.prepared:
            response.headers[REQUEST_ID_HEADER] = record.request_id
            if request.writer.output_size and request.transport:  # another response has begun, and cannot be finished
                request.transport.abort()
        if request.method == "POST":
            metrics.totals.count("requests", str(response.status))
        return response

    app = web.Application(middlewares=[middleware])
    app[ADMISSION] = admission
    return app


def current_tenant() -> Tenant:
    """For the handler of a route that needs an API key."""
    return _tenant.get()


def json_route(method: str, path: str, handler: JsonHandler) -> web.RouteDef:
    async def handle(http_request: web.Request) -> web.StreamResponse:
        with closing(Ticket(http_request.app[ADMISSION], current_tenant())) as ticket:
            async with ticket.interruptible():
                request = await _read_request(http_request, ticket, is_generation=False)
                with closing(_make_response(http_request, request)) as response:
                    response.append(await handler(request))
                    _drop_body(request)
                    ticket.raise_if_interrupted()
                    return await response.send_json()

    return web.route(method, path, handle)


def generation_route(path: str, handler: GenerationHandler, named_events: bool = False) -> web.RouteDef:
    """With `named_events`, each chunk begins with its `type`, and a stream does not end in [DONE]."""

    async def handle(http_request: web.Request) -> web.StreamResponse:
        with closing(Ticket(http_request.app[ADMISSION], current_tenant())) as ticket:
            async with ticket.interruptible():
                request = await _read_request(http_request, ticket, is_generation=True)
                payloads = await handler(request)
                _drop_body(request)
            with closing(_make_response(http_request, request)) as response:
                if request.stream:
                    return await _send_stream(request, response, payloads, named_events)
                async with ticket.interruptible(), aclosing(payloads):
                    async for pieces in payloads:
                        response.append(b"".join(pieces))
                        ticket.raise_if_interrupted()
                        await yield_if_busy()
                    return await response.send_json()

    return web.post(path, handle)


async def whole_payload(payloads: Payloads) -> bytes:
    """Joins the pieces of a response that is not streamed."""
    async with aclosing(payloads):
        return b"".join([piece async for pieces in payloads for piece in pieces])


async def _read_request(request: web.Request, ticket: Ticket, is_generation: bool) -> ApiRequest:
    record = _record.get()
    body: Json = {}
    data = b""
    memory = request.app[ADMISSION].memory
    if request.method == "POST":
        if is_generation:  # if the queue is full, the body is never read
            request.app[ADMISSION].check_room(current_tenant())
        Connection.of(request).set_idle(True)
        data = await receive_body(request, ticket.input, memory.max_body_bytes)
        Connection.of(request).set_idle(False)
        await yield_if_busy(is_new_request=True)
        split = (
            await asyncio.to_thread(SplitBody, data) if memory.takes_images and SplitBody.is_worth_it(data) else None
        )
        text, file_bytes = (split.rest, split.file_bytes) if split else (data, 0)
        ticket.input.set("body", 2 * (measure_json(text) + file_bytes))  # validation makes a second copy
        await yield_if_busy(is_new_request=True)
        ticket.raise_if_interrupted()
        body = parse_body(text)
        if split:
            await asyncio.to_thread(split.restore, body)
        if is_generation:
            ticket.take_slots(count_choices(body))
        await yield_if_busy(is_new_request=True)
    response_id = _adopt_body_id(request, body, record)
    return ApiRequest(
        request_id=record.request_id,
        tenant=current_tenant(),
        stream=is_generation and bool(body.get("stream")),
        summary=record.summary,
        ticket=ticket,
        response_id=response_id,
        trace_headers=record.trace_headers,
        path=request.path,
        path_params=request.match_info,
        headers=request.headers,
        arrival_time=record.arrival_time,
        body=body,
        body_bytes=len(data),
    )


def _drop_body(request: ApiRequest) -> None:
    """A handler may keep parts of the body as text or as JSON, so its length still counts."""
    request.body = {}
    request.ticket.input.set("body", request.body_bytes)


def _make_response(http_request: web.Request, request: ApiRequest) -> BufferedResponse:
    return BufferedResponse(http_request, {REQUEST_ID_HEADER: request.request_id}, request.ticket.unsent)


async def _send_stream(
    request: ApiRequest, response: BufferedResponse, payloads: Payloads, named_events: bool
) -> web.StreamResponse:
    ticket = request.ticket
    frame = as_named_events if named_events else as_events
    ending = b"" if named_events else frame([b"[DONE]"])
    try:
        async with ticket.interruptible(), aclosing(payloads):
            # The headers wait for the first chunk, so that an earlier error still gets its own HTTP status.
            first_chunks = await anext(payloads, None)
            ticket.raise_if_interrupted()
            await response.start_events()
            if first_chunks:
                await response.send_events(frame(first_chunks))
            async for chunks in payloads:
                if chunks:
                    await response.send_events(frame(chunks))
    except ApiError as error:
        if not response.response.prepared or (ticket.interruption and response.is_behind):
            raise  # in the second case the connection is closed, as the client would first have to read its backlog
        _record.get().set_error(error)
        ending = frame(request.error_events(error))
        if ticket.interruption:
            return await response.finish(ending)
    async with ticket.interruptible():
        return await response.finish(ending)


def _choose_request_id(request: web.Request) -> str:
    given = request.headers.get(REQUEST_ID_HEADER, "")
    return given if SAFE_REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


def _adopt_body_id(request: web.Request, body: Json, record: RequestRecord) -> str:
    """Returns the id for the response. As in vLLM, the header takes precedence over the body."""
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

"""What every request passes, whatever the engine: its id, the key, the limits on its body, and admission."""

import hmac
import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import from_json

from disagg.router.errors import ApiError
from disagg.router.metrics import Metrics
from disagg.settings import RouterSettings

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 8 << 20
MAX_CHOICES = 1024  # prompts times n
ID_HEADER = "X-Request-Id"
ID: ContextVar[str] = ContextVar("request id")
OPEN_PATHS = ("/health", "/healthcheck")


class Gate:
    def __init__(self, settings: RouterSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self.active = 0
        self.draining = False

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get(ID_HEADER, "")
        ID.set(given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else uuid.uuid4().hex)
        try:
            self._check_key(request)
            response = await handler(request)
        except ApiError as error:
            response = error.response()
        except web.HTTPRequestEntityTooLarge:
            response = ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.").response()
        except web.HTTPException as error:
            response = ApiError(error.status, f"{error.reason}: {request.method} {request.path}").response()
        except ConnectionError:  # the client left
            return web.Response(status=499)
        except Exception:
            log.exception("request %s: internal error", ID.get())
            response = ApiError(500, f"Internal error; see the router's log for request {ID.get()}.").response()
        if not response.prepared:
            response.headers[ID_HEADER] = ID.get()
        if request.method == "POST":
            log.info("request %s: answered with %d", ID.get(), response.status)
            self._metrics.requests.labels(response.status).inc()
        return response

    @contextmanager
    def admit(self, choices: int) -> Iterator[None]:
        """Each choice takes a place in the queue."""
        if choices > MAX_CHOICES:
            raise ApiError(400, f"Prompts times n is {choices}; the limit is {MAX_CHOICES}.", "n")
        if self.draining:
            raise ApiError(503, "The server is shutting down.")
        if self.active and self.active + choices > (limit := self._settings.max_queued_requests):
            raise ApiError(429, f"The queue is full: {self.active} of {limit} places are taken. Try again shortly.")
        self.active += choices
        try:
            yield
        finally:
            self.active -= choices

    def _check_key(self, request: web.Request) -> None:
        key = self._settings.api_key
        if key and request.path not in OPEN_PATHS:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(errors="replace"), key.encode()):
                raise ApiError(401, "Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def read_body(request: web.Request) -> dict[str, Any]:
    try:
        body = from_json(await request.read(), allow_inf_nan=False)  # refuses nesting beyond 200 levels
    except (ValueError, web.RequestPayloadError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if body.get("kv_transfer_params") is not None:
        raise ApiError(400, "kv_transfer_params is refused: the router directs transfers.", "kv_transfer_params")
    return body

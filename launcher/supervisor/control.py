"""The HTTP endpoint behind the operator's commands and the trainers' routes. It is on loopback, and needs a token."""

import hmac
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from disagg.settings import ADMIN_PREFIX, MAX_ADMIN_BODY_BYTES
from launcher.errors import Failed
from launcher.supervisor.admin import AdminRoutes
from launcher.supervisor.changes import Change, ChangeQueue
from topology.errors import Refused
from topology.plan import Section

Json = dict[str, Any]
Counts = dict[Section, Annotated[int, msgspec.Meta(ge=0)] | None]  # the body of /scale


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's errors about malformed requests. They quote the request, which may hold secrets."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


http_log = logging.getLogger(__name__)
http_log.addFilter(_is_our_fault)


class ApplyRequest(msgspec.Struct, forbid_unknown_fields=True):
    options: Json  # shaped like a config file
    unset: list[str] = []
    keys_in_file: list[str] = []  # the config file's API keys, even if they are not being applied
    dry_run: bool = False


class RestartRequest(msgspec.Struct, forbid_unknown_fields=True):
    instance: str | None = None
    dry_run: bool = False


class ControlServer:
    """`/scale` answers when its change has ended. `/apply` and `/restart` answer at once, with a change to poll."""

    def __init__(self, token: str, queue: ChangeQueue, admin: AdminRoutes, get_status: Callable[[], Json]) -> None:
        self._token = token
        self._queue = queue
        self._admin = admin
        self._get_status = get_status

    async def start(self) -> int:
        """Returns the port."""
        app = web.Application(client_max_size=MAX_ADMIN_BODY_BYTES)
        for method, path, handler in (
            ("GET", "/status", self._status),
            ("POST", "/scale", self._scale),
            ("POST", "/apply", self._apply),
            ("POST", "/restart", self._restart),
            ("GET", "/changes/{id:[0-9]{1,18}}", self._poll),
            ("POST", "/changes/{id:[0-9]{1,18}}/cancel", self._cancel),
            ("*", ADMIN_PREFIX + "/{name:.+}", self._admin.handle),
        ):
            app.router.add_route(method, path, partial(self._respond, handler))
        self._runner = web.AppRunner(app, access_log=None, logger=http_log, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return int(self._runner.addresses[0][1])

    async def close(self) -> None:
        await self._runner.cleanup()
        await self._admin.updates.shut_down()

    async def _respond(self, handler: Callable[[web.Request], Awaitable[Json]], request: web.Request) -> web.Response:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            return web.json_response({"error": "This needs the operator's token."}, status=401)
        try:
            return web.json_response(await handler(request))
        except (Refused, msgspec.DecodeError) as error:
            return web.json_response({"error": str(error)}, status=400)
        except Failed as error:
            return web.json_response({"error": str(error)}, status=500)

    async def _status(self, _request: web.Request) -> Json:
        return self._get_status()

    async def _scale(self, request: web.Request) -> Json:
        counts = msgspec.json.decode(await request.read(), type=Counts)
        change = self._queue.scale({section: count for section, count in counts.items() if count is not None})
        await change.ended.wait()
        if change.error:
            raise change.error
        return self._get_status()

    async def _apply(self, request: web.Request) -> Json:
        body = msgspec.json.decode(await request.read(), type=ApplyRequest)
        return self._queue.apply(body.options, body.unset, body.dry_run, body.keys_in_file).to_json()

    async def _restart(self, request: web.Request) -> Json:
        body = msgspec.json.decode(await request.read(), type=RestartRequest)
        return self._queue.restart(body.instance, body.dry_run).to_json()

    async def _poll(self, request: web.Request) -> Json:
        return self._find_change(request).to_json()

    async def _cancel(self, request: web.Request) -> Json:
        change = self._find_change(request)
        change.cancel()
        return change.to_json()

    def _find_change(self, request: web.Request) -> Change:
        change = self._queue.changes.get(int(request.match_info["id"]))
        if change is None:
            raise Failed(f"The launcher has no record of change {request.match_info['id']}. See `disagg status`.")
        return change

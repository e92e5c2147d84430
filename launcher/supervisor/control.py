"""The HTTP endpoint behind `status`, `apply`, `restart` and `scale`. It is on loopback, and needs a token."""

import hmac
import logging
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from launcher.config.deployment import SECTIONS
from launcher.errors import Failed
from launcher.supervisor.autoscaler import Autoscaler
from launcher.supervisor.changes import Change, ChangeQueue
from launcher.supervisor.services import SupervisedService
from launcher.supervisor.supervisor import Supervisor
from topology.errors import Refused

InstanceCount = Annotated[int, msgspec.Meta(ge=0)]
CHANGES_SHOWN = 10


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp's error about a malformed request quotes its bytes, which may hold the token or API keys."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


http_log = logging.getLogger(__name__)
http_log.addFilter(_is_our_fault)


class ScaleRequest(msgspec.Struct, forbid_unknown_fields=True):
    prefill: InstanceCount | None = None
    decode: InstanceCount | None = None


class ApplyRequest(msgspec.Struct, forbid_unknown_fields=True):
    options: dict[str, Any]  # shaped like a config file
    unset: list[str] = []
    keys_in_file: list[str] = []  # whether or not `options` has them
    dry_run: bool = False


class RestartRequest(msgspec.Struct, forbid_unknown_fields=True):
    instance: str | None = None
    dry_run: bool = False


class ControlServer:
    """`/scale` answers when its change is over. `/apply` and `/restart` answer at once, with a change to poll."""

    def __init__(
        self, supervisor: Supervisor, queue: ChangeQueue, autoscaler: Autoscaler, dashboard_url: str | None
    ) -> None:
        self._supervisor = supervisor
        self._queue = queue
        self._autoscaler = autoscaler
        self._dashboard_url = dashboard_url
        self._record = supervisor.context.record

    async def start(self) -> int:
        """Returns the port."""
        app = web.Application(middlewares=[self._middleware])
        app.add_routes(
            [
                web.get("/status", self._get_status),
                web.post("/scale", self._post_scale),
                web.post("/apply", self._post_apply),
                web.post("/restart", self._post_restart),
                web.get("/changes/{id:[0-9]{1,18}}", self._get_change),
                web.post("/changes/{id:[0-9]{1,18}}/cancel", self._post_cancel),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, logger=http_log, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return int(self._runner.addresses[0][1])

    async def close(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self._record.token}".encode()):
            return web.json_response({"error": "This needs the operator's token."}, status=401)
        try:
            return await handler(request)
        except (Refused, msgspec.DecodeError) as error:
            return web.json_response({"error": str(error)}, status=400)
        except Failed as error:
            return web.json_response({"error": str(error)}, status=500)

    async def _get_status(self, _request: web.Request) -> web.Response:
        return web.json_response(self._status())

    async def _post_scale(self, request: web.Request) -> web.Response:
        counts = msgspec.json.decode(await request.read(), type=ScaleRequest)
        given = {section: getattr(counts, section) for section in SECTIONS}
        change = self._queue.scale({section: number for section, number in given.items() if number is not None})
        await change.ended.wait()
        if change.error:
            raise change.error
        return web.json_response(self._status())

    async def _post_apply(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=ApplyRequest)
        change = self._queue.apply(body.options, body.unset, body.dry_run, body.keys_in_file)
        return web.json_response(change.to_json())

    async def _post_restart(self, request: web.Request) -> web.Response:
        body = msgspec.json.decode(await request.read(), type=RestartRequest)
        return web.json_response(self._queue.restart(body.instance, body.dry_run).to_json())

    async def _get_change(self, request: web.Request) -> web.Response:
        return web.json_response(self._find_change(request).to_json())

    async def _post_cancel(self, request: web.Request) -> web.Response:
        change = self._find_change(request)
        change.cancel()
        return web.json_response(change.to_json())

    def _find_change(self, request: web.Request) -> Change:
        change = self._queue.changes.get(int(request.match_info["id"]))
        if change is None:
            raise Failed(f"The launcher knows no change {request.match_info['id']}. See `disagg status`.")
        return change

    def _status(self) -> dict[str, Any]:
        """The routers' last status, plus what only the supervisor knows. So it works while they are down."""
        supervisor = self._supervisor
        report = supervisor.routers.report
        router = _routers_json(supervisor.routers.services)
        router_rows = {row["name"]: row for row in report.get("instances", ())}
        rows = []
        for instance in supervisor.instances:
            router_row = router_rows.get(instance.name, {})
            row = router_row | instance.plan.summary() | _service_json(instance) | {"version": instance.spec.version}
            if instance.state == "ready":  # its processes are, but the router may not have connected to them yet
                row["state"] = router_row.get("state", "starting")
            rows.append(row)

        resolved = supervisor.context.resolved
        changes = [each for each in self._queue.changes.values() if each.has_begun]
        return report | {
            "model": resolved.served_model_name,
            "weights": resolved.model_location,
            "revision": resolved.config.revision,
            "dummy_weights": any(each.spec.resolved.config.has_dummy_weights for each in supervisor.instances),
            "settings": self._queue.target.settings,
            "engine": resolved.engine,
            "ready": router["state"] == "ready" and report.get("ready", False),
            "url": supervisor.url,
            "dashboard": self._dashboard_url,
            "logs": self._record.folder,
            "launcher_pid": self._record.launcher.pid,
            "routers": resolved.config.routers,
            "router": router,
            "instances": rows,
            "links": supervisor.links(),
            "autoscale": self._autoscaler.status(),
            "changes": [change.to_json() for change in changes[-CHANGES_SHOWN:]],
        }


def _service_json(service: SupervisedService) -> dict[str, Any]:
    return {
        "state": service.state,
        "stage": service.actors.stage,
        "pids": list(service.actors.pids),
        "restarts": service.restarts,
        "last_error": str(service.last_error) if service.last_error else None,
    }


def _routers_json(routers: Sequence[SupervisedService]) -> dict[str, Any]:
    """The fields of one service for all routers together, and each router's own under `processes`."""
    processes = [{"name": router.name} | _service_json(router) for router in routers]
    best = min(routers, key=lambda router: (router.state != "ready", router.state == "failed"))
    return _service_json(best) | {
        "pids": [pid for router in routers for pid in router.actors.pids],
        "restarts": sum(router.restarts for router in routers),
        "last_error": next((each["last_error"] for each in processes if each["last_error"]), None),
        "processes": processes,
    }

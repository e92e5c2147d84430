"""The launcher's side of `disagg status` and `disagg scale`: on loopback, and only with the state file's token."""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.errors import Failed
from topology.errors import Refused

Count = Annotated[int, msgspec.Meta(ge=0)]


class Scale(msgspec.Struct, forbid_unknown_fields=True):
    prefill: Count | None = None
    decode: Count | None = None


@asynccontextmanager
async def serve_operator(
    describe: Callable[[], dict[str, Any]], resize: Callable[[int | None, int | None], Awaitable[None]], token: str
) -> AsyncIterator[int]:
    """Gives its port."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return web.json_response({"error": "This needs the operator's token."}, status=401)
        try:
            return await handler(request)
        except (Refused, msgspec.DecodeError) as error:
            return web.json_response({"error": str(error)}, status=400)
        except Failed as error:
            return web.json_response({"error": str(error)}, status=500)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(describe())

    async def scale(request: web.Request) -> web.Response:
        wish = msgspec.json.decode(await request.read(), type=Scale)
        await resize(wish.prefill, wish.decode)
        return await status(request)

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/status", status), web.post("/scale", scale)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()

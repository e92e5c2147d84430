"""vLLM's routes for trainers. They act on the whole deployment, so the router checks the key and asks the launcher."""

from collections.abc import Callable

import aiohttp
from aiohttp import web

from disagg.router.errors import ApiError
from disagg.router.http import ADMISSION
from disagg.settings import ADMIN_PREFIX, MAX_ADMIN_BODY_BYTES, RouterSettings

ADMIN_ROUTES = {
    "GET": ("/is_paused", "/is_sleeping", "/get_world_size", "/server_info"),
    "POST": (
        *("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/collective_rpc"),
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"),
        *("/start_weight_update", "/update_weights", "/finish_weight_update"),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    ),
}
NEEDS_ADMIN = (
    "This route changes what every client gets, so it needs the deployment's --admin-key, and not an API key. Send it "
    "as `Authorization: Bearer KEY`, or in the URL as http://admin:KEY@HOST:PORT."
)


def admin_routes(get_settings: Callable[[], RouterSettings]) -> list[web.RouteDef]:
    async def forward(request: web.Request) -> web.Response:
        if not request.app[ADMISSION].tenants.is_admin(request.headers):
            raise ApiError(403, NEEDS_ADMIN, code="admin_key_required")
        settings = get_settings()
        body = await request.clone(client_max_size=MAX_ADMIN_BODY_BYTES).read()
        url = f"http://127.0.0.1:{settings.control_port}{ADMIN_PREFIX}{request.path}"
        headers = {"Authorization": f"Bearer {settings.control_token}"}
        try:
            async with aiohttp.request(
                request.method, url, params=request.query, data=body, headers=headers, timeout=aiohttp.ClientTimeout()
            ) as reply:
                answer = await reply.json()
        except aiohttp.ClientError:
            raise ApiError(503, "The deployment's launcher does not answer.") from None
        if not reply.ok:
            raise ApiError(reply.status, answer["error"])
        return web.json_response(answer)

    return [web.route(method, path, forward) for method, paths in ADMIN_ROUTES.items() for path in paths]

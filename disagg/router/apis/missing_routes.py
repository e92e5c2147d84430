"""The routes that vLLM has and this server lacks. Each gets a 404 that says what to do instead."""

from aiohttp import web

from disagg.router.errors import ApiError

REMEDIES = {
    "This server only generates text. Serve that model with vLLM itself.": (
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/score", "/v1/score", "/generative_scoring"),
        *("/rerank", "/v1/rerank", "/v2/rerank", "/v1/audio/{task}", "/v1/realtime", "/v1/systemone"),
    ),
    "This server stores no responses. Keep each one in the client, and disconnect to cancel it.": (
        *("/v1/responses/{id}", "/v1/responses/{id}/cancel"),
    ),
    "Send each request to /v1/chat/completions, or its token ids to /v1/completions.": (
        *("/v1/chat/completions/batch", "/cohere/v2/chat", "/invocations", "/inference/v1/generate"),
    ),
    "Use /tokenize and /detokenize.": (
        *("/v1/chat/completions/render", "/v1/chat/completions/derender", "/v1/messages/render"),
        *("/v1/completions/render", "/v1/completions/derender"),
    ),
    "Use /health.": ("/ping", "/ready", "/readyz"),
    "Use /status or /metrics.": ("/load", "/kv_event_sources", "/fault_tolerance/{action}"),
    "Save the draft model as a checkpoint, and serve that with `disagg apply --draft-model`.": (
        "/start_draft_weight_update",
    ),
    "Each reply's system_fingerprint names its weights by their content.": (
        *("/update_weight_version", "/weight_info", "/weight_checker"),
    ),
    "Use /sleep.": ("/release_kv_cache_memory",),
    "Use /reset_prefix_cache.": ("/reset_mm_cache", "/reset_encoder_cache"),
    "Disconnect from a request to abort it, or end all with /pause.": ("/abort_requests",),
    "Use `disagg scale`.": ("/scale_elastic_ep", "/is_scaling_elastic_ep"),
    "Use `disagg bench`, and /metrics.": ("/start_profile", "/stop_profile"),
    "The routes are described in docs/api.md.": ("/docs", "/redoc", "/openapi.json"),
}


def missing_routes() -> list[web.RouteDef]:
    """Add these routes last, as a pattern may match a route that is served."""

    def route(path: str, remedy: str) -> web.RouteDef:
        async def refuse(request: web.Request) -> web.Response:
            raise ApiError(404, f"{request.path} is a route of vLLM's that disagg lacks. {remedy}")

        return web.route("*", path, refuse)

    return [route(path, remedy) for remedy, paths in REMEDIES.items() for path in paths]

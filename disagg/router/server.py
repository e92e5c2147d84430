"""The HTTP server, on a thread and event loop of its own. Its public methods may be called from any thread."""

import asyncio
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from disagg.router.backend import Backend
from disagg.router.errors import ApiError
from disagg.router.gate import MAX_BODY_BYTES, Gate
from disagg.router.member import Member
from disagg.router.metrics import Metrics
from disagg.router.native.backend import NativeBackend
from disagg.router.vllm.backend import VllmBackend
from disagg.settings import RouterSettings
from topology.errors import Refused

T = TypeVar("T")


class RouterServer:
    def __init__(self, settings: RouterSettings, tokenizer_folder: Path | None, vocab_size: int | None) -> None:
        """Only the built-in engine needs a tokenizer: vLLM gets bodies as they are."""
        self._settings, self._folder, self._vocab_size = settings, tokenizer_folder, vocab_size
        self._metrics = Metrics(self.status)
        self.registry = self._metrics.registry
        self._gate = Gate(settings, self._metrics)
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="router", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> int:
        """Returns the port."""
        self._backend = self._make_backend()
        gc.freeze()  # or every full collection would pause all streams to walk transformers
        self._thread.start()
        return asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()

    def update(self, members: list[Member]) -> None:
        self._on_loop(lambda: self._backend.update(members))

    def status(self) -> dict[str, Any]:
        return self._on_loop(self._status)

    def drain(self) -> None:
        self._gate.draining = True

    def close(self) -> None:
        self.update([])
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _make_backend(self) -> Backend:
        if not (self._folder and self._vocab_size):
            return VllmBackend(self._settings, self._gate, self._metrics)
        return NativeBackend(self._settings, self._gate, self._metrics, self._folder, self._vocab_size)

    async def _listen(self) -> int:
        app = web.Application(middlewares=[self._gate.middleware], client_max_size=MAX_BODY_BYTES)
        app.add_routes(self._backend.routes())
        app.router.add_get("/health", self._health)
        app.router.add_get("/healthcheck", self._health)
        app.router.add_get("/status", self._serve_status)
        app.router.add_get("/metrics", self._serve_metrics)
        # Cancelling a handler when its client leaves is what stops the client's work.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        host, port = self._settings.host, self._settings.port
        try:
            await web.TCPSite(self._runner, host, port, backlog=4096).start()
        except OSError as error:
            raise Refused(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
        return int(self._runner.addresses[0][1])

    def _status(self) -> dict[str, Any]:
        ready, model = self._backend.ready and not self._gate.draining, self._settings.served_model_name
        return {"model": model, "ready": ready, "active_requests": self._gate.active} | self._backend.status()

    async def _health(self, _: web.Request) -> web.Response:
        status = self._status()
        if not status["ready"]:
            raise ApiError(503, "No request can be served now; /status says why.")
        roles = [instance["role"] for instance in status["instances"] if instance["state"] == "ready"]
        counts = {f"{role}_instances": roles.count(role) for role in ("prefill", "decode")}
        return web.json_response({"status": "ok", **counts})

    async def _serve_status(self, _: web.Request) -> web.Response:
        return web.json_response(self._status())

    async def _serve_metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _on_loop(self, function: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread:
            return function()

        async def call() -> T:
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

"""The router's HTTP server and its routes."""

import asyncio
import gc
import ssl
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import uvloop
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from disagg.router.admin import admin_routes
from disagg.router.admission import AdmissionControl
from disagg.router.apis.events import ChatHandler
from disagg.router.apis.missing_routes import missing_routes
from disagg.router.apis.native import chat, completions, generate_tokens, tokenize
from disagg.router.apis.native.serving import ServedModel, list_models, retrieve_model
from disagg.router.apis.native.versions import ModelVersions
from disagg.router.apis.text.tokenizer import ModelTokenizer
from disagg.router.apis.text.vllm_chats import VllmChatGuard
from disagg.router.apis.translated import messages, responses
from disagg.router.apis.vllm_proxy import VllmProxy
from disagg.router.backends.native_pool import NativePool
from disagg.router.backends.vllm import VllmPool
from disagg.router.connections import Connections
from disagg.router.errors import ApiError
from disagg.router.http import (
    HEALTH_PATHS,
    LIVE_PATH,
    GenerationHandler,
    JsonHandler,
    current_tenant,
    generation_route,
    json_route,
    make_app,
)
from disagg.router.metrics import DeploymentCollector, RouterMetrics, TenantView, Totals
from disagg.router.peers import Peers
from disagg.router.pool import FIRST_VERSION, InstanceInfo, InstancePool, VersionInfo
from disagg.router.shared import SharedPort
from disagg.router.status import InstanceState, RouterStatus
from disagg.router.tenants import Tenants
from disagg.router.tracing import Tracing
from disagg.settings import RouterSettings
from topology.errors import Refused

T = TypeVar("T")

# Each engine step allocates a few objects per stream. At Python's default of 700, GC takes a fifth of a busy core.
GC_THRESHOLDS = (20_000, 5, 5)
CONNECT_SECONDS = 5  # a new router waits this long at most for the instances, before it accepts clients
SHUTDOWN_ERROR_SECONDS = 2  # how long a shutdown waits for its error responses to be written


def chat_routes(complete: GenerationHandler, updates: ChatHandler, to_tokens: JsonHandler) -> list[web.RouteDef]:
    """Routes for an engine's chat completion and /tokenize handlers, and for the APIs that are translated to them."""
    return [
        generation_route("/v1/chat/completions", complete),
        generation_route("/v1/responses", partial(responses.create_response, updates), named_events=True),
        generation_route("/v1/messages", partial(messages.create_message, updates), named_events=True),
        json_route("POST", "/v1/responses/input_tokens", partial(responses.count_input_tokens, to_tokens)),
        json_route("POST", "/v1/messages/count_tokens", partial(messages.count_tokens, to_tokens)),
        json_route("POST", "/tokenize", to_tokens),
    ]


def native_routes(models: ModelVersions) -> list[web.RouteDef]:
    return [
        generation_route("/v1/completions", models.for_generation(completions.create_completion)),
        generation_route("/inference/v1/generate", models.for_generation(generate_tokens.generate_tokens)),
        *chat_routes(
            models.for_generation(chat.create_chat_completion),
            models.for_generation(chat.chat_updates),
            models.for_lookup(tokenize.tokenize),
        ),
        json_route("POST", "/detokenize", models.for_lookup(tokenize.detokenize)),
        json_route("GET", "/tokenizer_info", models.for_lookup(tokenize.tokenizer_info)),
        json_route("GET", "/v1/models", models.for_lookup(list_models)),
        json_route("GET", "/v1/models/{name:.+}", models.for_lookup(retrieve_model)),
    ]


def vllm_routes(proxy: VllmProxy) -> list[web.RouteDef]:
    return [
        generation_route("/v1/completions", proxy.generate),
        *chat_routes(proxy.generate, proxy.chat_updates, proxy.forward_post),
        json_route("POST", "/detokenize", proxy.forward_post),
        json_route("GET", "/tokenizer_info", proxy.forward_get),
        json_route("GET", "/v1/models", proxy.forward_get),
    ]


class RouterServer:
    """Runs on a thread and an event loop of its own. Its public methods may be called from any thread."""

    def __init__(
        self,
        settings: RouterSettings,
        tokenizer_folder: Path | None,
        vocab_size: int | None,
        version: int = FIRST_VERSION,
        port: SharedPort | None = None,
    ) -> None:
        """With a `vocab_size`, it serves built-in engines. Without one, it serves vLLM, which tokenizes by itself.

        Without a `port`, it opens the port in the settings as the only router.
        """
        self._settings = settings
        self._port = port or SharedPort.open(settings.host, settings.port)
        self._metrics = RouterMetrics()
        tenants = Tenants.of(settings)
        self._admission = AdmissionControl(settings.max_queued_requests, tenants, self._port.table)
        self._tls: ssl.SSLContext | None = None
        self._tracing = Tracing()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="router", daemon=True)
        self._exchanging: asyncio.Task[None] | None = None
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(DeploymentCollector(self.observe))

        self._pool: InstancePool[Any]
        self._models: ModelVersions | None = None
        if tokenizer_folder and vocab_size:
            self._pool = NativePool(settings)
            self._models = ModelVersions(self._pool)
            self._api_routes = native_routes(self._models)
        else:
            self._pool = VllmPool(settings)
            self._proxy = VllmProxy(self._pool, self._metrics)
            self._api_routes = vllm_routes(self._proxy)
        self._peers = Peers(self._port.table, self._admission, self._pool, self._metrics.totals)
        self.configure({version: VersionInfo(settings, tokenizer_folder, vocab_size)})

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not (self._exchanging and self._exchanging.done())

    def start(self, instances: Sequence[InstanceInfo] = (), restarts: int = 0) -> int:
        """Connects to the instances that are ready, and only then accepts clients. Returns the port."""
        self._metrics.totals.counters["router_restarts",] = restarts
        gc.freeze()  # otherwise each full collection would pause every stream to walk transformers' objects
        gc.set_threshold(*GC_THRESHOLDS)
        self._thread.start()
        self._run_on_loop(self._connect(list(instances)))
        self._run_on_loop(self._listen())
        return self._port.number

    def configure(self, versions: Mapping[int, VersionInfo]) -> None:
        """Sets every model version that an instance may run. The router's own options come from the last one."""
        settings = list(versions.values())[-1].settings
        tls = _load_certificate(settings)
        if self._models:
            self._models.replace({version: self._load_model(version, info) for version, info in versions.items()})
            self._admission.memory.takes_images = any(
                each.tokenizer.images for each in self._models.by_version.values()
            )
        else:
            self._proxy.guards = {
                version: self._proxy.guards.get(version)
                or VllmChatGuard(info.tokenizer_folder, info.settings.chat_template)
                for version, info in versions.items()
                if info.tokenizer_folder
            }
        self._tls = tls
        self._tracing.configure(settings.otlp_traces_endpoint)
        self._pool.settings = settings
        tenants = Tenants.of(settings)
        self._call_on_loop(lambda: self._admission.configure(settings.max_queued_requests, tenants))

    def update(self, instances: list[InstanceInfo]) -> None:
        self._call_on_loop(lambda: self._pool.update(instances))

    def status(self) -> dict[str, Any]:
        return self.observe()[0].to_json()

    def observe(self) -> tuple[RouterStatus, Totals]:
        """The whole deployment's /status, and the totals behind its /metrics."""
        return self._call_on_loop(self._observe)

    def crashes_blamed_on_requests(self) -> set[str]:
        """The incarnations whose crash the supervisor should not count against --max-restarts."""
        return self._call_on_loop(self._pool.quarantine.blamed_on_requests)

    def adapters_in_use(self) -> set[str]:
        """The digests of the adapters that requests in progress may use."""
        return self._call_on_loop(lambda: self._models.adapters_in_use() if self._models else set())

    def drain(self) -> None:
        """Refuses new requests, and lets those in progress finish."""
        self._admission.draining = True

    def end_requests(self) -> int:
        """Fails the requests that are still running after a drain. Returns how many there were."""
        num_ended = self._run_on_loop(self._end_requests())
        self._tracing.flush()
        return num_ended

    def close(self) -> None:
        self.update([])
        self._run_on_loop(self._stop_listening())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._tracing.configure(None)
        if self._models:
            self._models.replace({})

    def _load_model(self, version: int, info: VersionInfo) -> ServedModel:
        """A version never reloads its tokenizer, as the next version's files may have overwritten its own."""
        assert self._models and isinstance(self._pool, NativePool) and info.tokenizer_folder and info.vocab_size
        loaded = self._models.by_version.get(version)
        if loaded and loaded.settings == info.settings:
            return loaded
        if loaded:
            tokenizer = loaded.tokenizer
        else:
            options = (info.settings.trust_remote_code, info.settings.chat_template, info.settings.hf_overrides)
            tokenizer = ModelTokenizer(info.tokenizer_folder, info.vocab_size, *options)
        return ServedModel(version, info.settings, tokenizer, self._pool, self._metrics)

    async def _connect(self, instances: list[InstanceInfo]) -> None:
        self._pool.update(instances)
        ready = [instance for instance in instances if instance.state == InstanceState.READY]
        deadline = self._loop.time() + CONNECT_SECONDS
        while not all(map(self._pool.is_usable, ready)) and self._loop.time() < deadline:
            await asyncio.sleep(0.02)

    async def _listen(self) -> None:
        app = make_app(self._admission, self._metrics, self._tracing)
        app.add_routes(self._api_routes)
        for path in HEALTH_PATHS:
            app.router.add_get(path, self._get_health)
        app.router.add_get(LIVE_PATH, self._get_live)
        app.router.add_get("/status", self._get_status)
        app.router.add_get("/metrics", self._get_metrics)
        app.router.add_get("/version", self._get_version)
        app.add_routes(admin_routes(lambda: self._pool.settings))
        app.add_routes(missing_routes())

        # When a client disconnects, aiohttp cancels its handler, which aborts the request on the engines.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        assert self._runner.server
        self._connections = Connections(self._runner.server, self._admission, lambda: self._tls)
        self._peers.exchange()
        self._exchanging = asyncio.create_task(self._peers.keep_exchanging())
        self._exchanging.add_done_callback(lambda task: task.cancelled() or task.result())  # the loop logs its error
        self._connections.listen(self._port.listeners)

    async def _end_requests(self) -> int:
        tickets = set(self._admission.tickets)
        for ticket in tickets:
            message = "The server shut down before the answer was complete. Send the request again."
            ticket.interrupt(ApiError(503, message, code="server_shutdown"))
        deadline = self._loop.time() + SHUTDOWN_ERROR_SECONDS
        while tickets & self._admission.tickets and self._loop.time() < deadline:
            await asyncio.sleep(0.01)
        return len(tickets)

    async def _stop_listening(self) -> None:
        assert self._exchanging
        self._exchanging.cancel()
        self._connections.stop_listening()
        self._port.close()
        await self._runner.cleanup()

    @property
    def _is_ready(self) -> bool:
        return self._pool.ready and not self._admission.draining

    def _observe(self) -> tuple[RouterStatus, Totals]:
        view = self._peers.view()
        status = replace(
            self._pool.status(view.load, view.engines),
            model=self._settings.served_model_name,
            ready=self._is_ready,
            routers=self._port.table.num_routers,
            active_requests=view.active_requests,
            tenants=self._admission.tenants.names,
        )
        return status, view.metrics

    async def _get_health(self, _: web.Request) -> web.Response:
        if not self._is_ready:
            raise ApiError(503, "No request can be served now; /status says why.")
        roles = [
            each.role
            for each in self._pool.instances
            if each.state == InstanceState.READY and self._pool.is_usable(each)
        ]
        counts = {"prefill_instances": roles.count("prefill"), "decode_instances": roles.count("decode")}
        return web.json_response({"status": self._pool.pause or "ok"} | counts)

    async def _get_live(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _get_version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": metadata.version("disagg")})

    async def _get_status(self, _: web.Request) -> web.Response:
        tenant = current_tenant()
        return web.json_response(self.status() | ({} if tenant.is_operator else {"tenants": [tenant.name]}))

    async def _get_metrics(self, _: web.Request) -> web.Response:
        tenant = current_tenant()
        visible = self.registry if tenant.is_operator else TenantView(self.registry, tenant.name)
        return web.Response(body=generate_latest(visible), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _call_on_loop(self, function: Callable[[], T]) -> T:
        if threading.current_thread() is self._thread or self._thread.ident is None:  # or it has not started yet
            return function()

        async def call() -> T:
            return function()

        return self._run_on_loop(call())

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _load_certificate(settings: RouterSettings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would prompt for one if the key is encrypted.
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise Refused(f"Cannot load the certificate {settings.ssl_certfile} and its key: {error.strerror}.") from None
    return context

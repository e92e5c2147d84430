"""The vLLM back end: an HTTP client for each `vllm serve`, and the two requests that make a hand-off."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any
from weakref import WeakSet

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from xxhash import xxh3_128

from disagg.protocol import retry_delay
from disagg.router.context import RequestContext
from disagg.router.dispatch import AttemptFailed, RoutedRequest
from disagg.router.errors import ApiError, Json
from disagg.router.event_loop import yield_if_busy
from disagg.router.http import REQUEST_ID_HEADER, Payloads, whole_payload
from disagg.router.placement import LinkState, Placement, RouteOverride, RoutingMode
from disagg.router.pool import Endpoint, InstanceInfo, InstancePool
from disagg.router.response import WRITE_BYTES
from disagg.router.status import InstanceStats, LinkReport
from disagg.settings import Address

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
RECENT_PROMPTS = 32
POLL_TIMEOUT = aiohttp.ClientTimeout(total=30)
KEEP_ALIVE_SECONDS = 2  # less than vLLM's 5, so that it never closes a connection just as we reuse it

# How the body that goes to prefill differs from the client's.
PREFILL_OVERRIDES = {
    "stream": False,
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
}
DECODE_ONLY_OPTIONS = ("stream_options", "min_tokens", "max_completion_tokens")

# vLLM's Prometheus metrics, and their names in /status. A counter is found by its name and its `source` label.
CACHE_CONFIG = "vllm:cache_config_info"
CACHE_USAGE = "vllm:kv_cache_usage_perc"
GAUGES = {"vllm:num_requests_running": "running", "vllm:num_requests_waiting": "waiting"}
COUNTERS = {
    ("vllm:prompt_tokens_by_source_total", "local_compute"): "prompt_tokens_computed",
    ("vllm:prompt_tokens_by_source_total", "local_cache_hit"): "prompt_tokens_cached",
    ("vllm:prompt_tokens_by_source_total", "external_kv_transfer"): "kv_tokens_received",
    ("vllm:nixl_bytes_transferred_sum", None): "kv_bytes_received",  # decode reads the KV, so only decode counts it
    ("vllm:num_preemptions_total", None): "preemptions",
}
UNREPORTED_COUNTERS = (
    "prompt_tokens_from_host",
    "prompt_tokens_from_disk",
    "prompt_tokens_from_peer",
    "image_tokens_encoded",
    "draft_tokens",
    "draft_tokens_accepted",
    "non_finite_logits",
)
USED_METRICS = (CACHE_CONFIG, CACHE_USAGE, *GAUGES, *(name for name, _ in COUNTERS))


@dataclass
class VllmStats:
    """The values in a vLLM server's /metrics, summed over its data-parallel ranks."""

    block_size: int | None = None
    kv_cache_dtype: str | None = None
    total_blocks: int = 0
    free_blocks: int = 0
    gauges: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)


def parse_metrics(text: str) -> VllmStats:
    # Parsing every line would take long enough to stall the streams.
    lines = [line for line in text.splitlines() if line.startswith(USED_METRICS)]
    stats = VllmStats()
    usages = []
    for family in text_string_to_metric_families("\n".join(lines)):
        for name, labels, value, *_ in family.samples:
            counter = COUNTERS.get((name, labels.get("source")))
            if counter:
                stats.totals[counter] += int(value)
            elif name in GAUGES:
                stats.gauges[GAUGES[name]] += int(value)
            elif name == CACHE_USAGE:
                usages.append(value)
            elif name == CACHE_CONFIG and labels["num_gpu_blocks"].isdecimal():
                stats.total_blocks = int(labels["num_gpu_blocks"])  # each rank reports the sum over all ranks
                stats.block_size = int(labels["block_size"])
                stats.kv_cache_dtype = labels["cache_dtype"]
    mean_usage = sum(usages) / len(usages) if usages else 0
    stats.free_blocks = round(stats.total_blocks * (1 - mean_usage))
    return stats


def base_url(address: Address) -> str:
    host, port = address
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}"


@dataclass(frozen=True)
class FailedLink:
    error: str
    num_failures: int  # in a row
    retry_time: float


class VllmClient(Endpoint):
    """The connection to one `vllm serve`, which has all of an instance's data-parallel ranks behind one address."""

    def __init__(self, instance: InstanceInfo, secret: str) -> None:
        super().__init__(instance, dp_rank=None)
        self.stats = VllmStats()
        self.assigned: set[VllmRequest] = set()  # the requests that it is running, or is about to get
        self.holding_kv: set[VllmRequest] = set()  # the requests whose KV it is holding for decode to read
        self.tokens_by_sender: Counter[str] = Counter()  # prompt tokens handed off to it, by prefill instance
        self.prompt_lengths: deque[int] = deque(maxlen=RECENT_PROMPTS)  # of its recent hand-offs
        self.failed_links: dict[VllmClient, FailedLink] = {}  # failed links into it, by prefill server
        self._open_responses: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._session = aiohttp.ClientSession(
            base_url(instance.addresses[0]),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers={"Authorization": f"Bearer {secret}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )

    @property
    def queued_tokens(self) -> int:
        """Estimated from the lengths of recent prompts, as the router does not tokenize for vLLM."""
        return round(len(self.assigned) * fmean(self.prompt_lengths or [0]))

    async def call(
        self, path: str, body: Json | None, headers: dict[str, str], on_buffered: Callable[[int], None]
    ) -> Payloads:
        """Yields the JSON of the response, or of its events. Closing it early makes vLLM abort the request.

        `on_buffered` is told how many bytes have arrived of the response, or of an incomplete event.
        """
        if self._session.closed:
            raise VllmServerError(self, "is gone")
        method = "GET" if body is None else "POST"
        data: bytes | AsyncIterator[memoryview] | None = None
        if body is not None:
            pieces = _encode_in_pieces(body)
            length = sum(map(len, pieces))
            headers = headers | {"Content-Length": str(length)}
            data = b"".join(pieces) if length <= WRITE_BYTES else _in_slices(pieces)
        try:
            async with self._session.request(method, path, data=data, headers=headers) as response:
                self._open_responses.add(response)
                if response.status == 200 and response.content_type == "text/event-stream":
                    async with aclosing(self._read_events(response, on_buffered)) as events:
                        async for payloads in events:
                            yield payloads
                    return

                received = []
                async for piece in response.content.iter_any():
                    received.append(piece)
                    on_buffered(response.content.total_bytes)
                if response.status != 200:
                    raise self._parse_error(b"".join(received), response.status)
                yield received
        except (aiohttp.ClientError, TimeoutError) as error:
            raise VllmServerError(self, "is gone") from error

    async def check_health(self) -> None:
        """vLLM's HTTP server can outlive its engine, so only /health shows whether it can serve."""
        self.healthy = await self._get("/health") is not None

    async def refresh_stats(self) -> None:
        text = await self._get("/metrics")
        if text is None:
            self.healthy = False
        else:
            self.stats = parse_metrics(text)

    async def close(self) -> None:
        """Fails the calls that are in progress."""
        self.healthy = False
        # Closing the session wakes only the calls that have no response yet.
        for response in list(self._open_responses):
            response.close()
        await self._session.close()

    async def _get(self, path: str) -> str | None:
        if self._session.closed:
            return None
        try:
            async with self._session.get(path, timeout=POLL_TIMEOUT, raise_for_status=True) as response:
                return await response.text()
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def _read_events(self, response: aiohttp.ClientResponse, on_buffered: Callable[[int], None]) -> Payloads:
        # aiohttp's own line reader has a length limit, which a prompt's logprobs exceed.
        partial_line = bytearray()
        done = False
        on_buffered(0)  # prefill's response has been freed; if it still counted, it could get this stream evicted
        async for data in response.content.iter_any():
            *lines, rest = data.split(b"\n")
            if lines and partial_line:
                lines[0] = b"".join((partial_line, lines[0]))
                partial_line.clear()
                on_buffered(0)
            if rest:
                partial_line += rest
                on_buffered(len(partial_line))

            payloads: list[bytes] = []
            for line in lines:
                if line.startswith(b'data: {"error"'):
                    if payloads:
                        yield payloads
                    raise self._parse_error(line.removeprefix(b"data: "))
                if line.startswith(b"data: {"):
                    payloads.append(line.removeprefix(b"data: "))
                elif line == b"data: [DONE]":
                    done = True
            if payloads:
                yield payloads
        if not done:
            raise aiohttp.ClientPayloadError("the stream was cut short")

    def _parse_error(self, payload: bytes, status: int | None = None) -> Exception:
        """A 4xx is passed on to the client. Any other error causes a retry."""
        error: Json = {"message": payload.decode(errors="replace")[:500]}
        with suppress(ValueError, TypeError, KeyError):
            error |= msgspec.json.decode(payload)["error"]
        if status is None:  # an error event in a stream has its status in `code`
            code = error.get("code")
            status = code if isinstance(code, int) else 500
        if 400 <= status < 500:
            return ApiError(status, error["message"], error.get("param"))
        return VllmServerError(self, f"answered {status} (see its log)")  # its message may quote the prompt


class VllmServerError(Exception):
    def __init__(self, server: VllmClient, reason: str) -> None:
        super().__init__(f"{server.name} {reason}")
        self.server = server


def _encode_in_pieces(body: Json) -> list[memoryview]:
    """A field that is already encoded is not copied, so a request's choices share it."""
    pieces: list[memoryview] = []
    for name, value in body.items():
        pieces.append(memoryview(b"%b%b:" % (b"," if pieces else b"", msgspec.json.encode(name))))
        pieces.append(memoryview(value if isinstance(value, msgspec.Raw) else msgspec.json.encode(value)))
    return [memoryview(b"{"), *pieces, memoryview(b"}")]


async def _in_slices(pieces: list[memoryview]) -> AsyncIterator[memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), WRITE_BYTES):
            await yield_if_busy()
            yield piece[start : start + WRITE_BYTES]


class VllmPool(InstancePool[VllmClient]):
    """Polls each server's metrics and health."""

    async def keep_connected(self, instance: InstanceInfo) -> None:
        server = VllmClient(instance, self.settings.secret)
        self.add(server)
        try:
            while True:
                await server.refresh_stats()
                if server.stats.totals:
                    self._add_to_totals(server)
                if not server.healthy:
                    await server.check_health()
                    if server.healthy:
                        self.notify_changed()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self.remove(server)
            for other in self.endpoints.values():
                other.failed_links.pop(server, None)
            await server.close()

    def link_state(self, prefill: VllmClient, decode: VllmClient) -> LinkState:
        """vLLM connects a pair at its first request, so only a request can find out whether a link works."""
        failed = decode.failed_links.get(prefill)
        if failed is None:
            return LinkState.UP
        is_being_tried = not prefill.holding_kv.isdisjoint(decode.assigned)
        return LinkState.SUSPECT if is_being_tried or time.monotonic() < failed.retry_time else LinkState.UP

    def link_failure(self, prefill: VllmClient, decode: VllmClient) -> str | None:
        return None  # requests never wait for a vLLM link; they try it until they run out of attempts

    def record_transfer(self, prefill: VllmClient, decode: VllmClient, error: str | None) -> None:
        earlier = decode.failed_links.pop(prefill, None)
        if error:
            num_failures = earlier.num_failures + 1 if earlier else 1
            decode.failed_links[prefill] = FailedLink(error, num_failures, time.monotonic() + retry_delay(num_failures))

    def is_usable(self, instance: InstanceInfo) -> bool:
        return any(server.healthy for server in self.endpoints_of(instance))

    def load_on(self, endpoint: VllmClient) -> tuple[int, int]:
        return len(endpoint.assigned | endpoint.holding_kv), endpoint.queued_tokens

    def instance_stats(self, instance: InstanceInfo, totals: Counter[str]) -> InstanceStats:
        servers = self.endpoints_of(instance)  # one, or none
        stats = servers[0].stats if servers else VllmStats()
        counters: dict[str, int | None] = {
            **dict.fromkeys(UNREPORTED_COUNTERS, 0),
            "tokens_recomputed": None if totals["preemptions"] else 0,  # vLLM counts preemptions, but not their tokens
            **{name: totals[name] for name in COUNTERS.values()},
            "kv_bytes_sent": totals["kv_bytes_sent"],
        }
        return InstanceStats(
            block_size=stats.block_size,
            kv_cache_dtype=stats.kv_cache_dtype,
            total_blocks=stats.total_blocks,
            free_blocks=stats.free_blocks,
            running=stats.gauges["running"],
            waiting=stats.gauges["waiting"],
            counters=counters,
        )

    def engine_status(self) -> dict[str, Any]:
        return {"engine": "vllm", "dtype": self.settings.vllm_dtype, "local_prefill_tokens": 0}

    def link_status(self) -> list[LinkReport]:
        """Only the links that are being avoided, as vLLM reports nothing about links."""
        return [
            LinkReport(prefill.name, decode.name, error=failed.error)
            for decode in self.endpoints.values()
            for prefill, failed in decode.failed_links.items()
            if self.link_state(prefill, decode) is LinkState.SUSPECT
        ]

    def _add_to_totals(self, server: VllmClient) -> None:
        received = self.engine_totals.count(server, server.stats.totals).get("kv_bytes_received", 0)
        # Only decode reports transferred bytes. Attribute them to the prefill instances in proportion to their tokens.
        senders = {instance.name: server.tokens_by_sender[instance.name] for instance in self.instances}
        all_tokens = sum(senders.values())
        for name, tokens in senders.items():
            if tokens:
                self.engine_totals.add(name, {"kv_bytes_sent": received * tokens // all_tokens})


class VllmRequest(RoutedRequest[VllmClient, list[bytes]]):
    """One request body for vLLM. In each role, it goes to the server with the fewest requests."""

    resumable = False  # vLLM cannot continue a sequence where another server left off

    def __init__(
        self,
        context: RequestContext,
        route: RouteOverride,
        pool: VllmPool,
        path: str,
        body: Json | None,
        mode: RoutingMode,
        num_choices: int = 1,
    ) -> None:
        super().__init__(context, route)
        self.is_silent = not context.stream
        self._num_choices = num_choices
        self.trace_headers: dict[str, str] = {}  # the client's, so that vLLM's spans join its trace
        self._pool = pool
        self._path = path
        self._body = body  # None for a GET
        self._mode = mode

    def routing_mode(self) -> RoutingMode:
        return self._mode

    def costs(self) -> "VllmCosts":
        return VllmCosts()

    async def attempt(self, placement: Placement[VllmClient]) -> Payloads:
        prefill = placement.prefill
        for server in placement.endpoints:
            server.assigned.add(self)
        try:
            body = self._body
            if placement.is_handoff and body is not None:
                prefill.holding_kv.add(self)
                body = await self._run_prefill(placement, body)
                prefill.assigned.discard(self)
            async with aclosing(self._call(placement.decode, body)) as payloads:
                async for ready in payloads:
                    if self in prefill.holding_kv:  # decode answers only after it has read the KV
                        prefill.holding_kv.remove(self)
                        self._pool.record_transfer(prefill, placement.decode, None)
                    self.times.on_tokens(time.monotonic())
                    yield ready
        except VllmServerError as error:
            was_handing_off = self in prefill.holding_kv
            self._release(placement)  # before the health check, which can be slow
            await error.server.check_health()
            if was_handing_off and error.server.healthy:
                self._pool.record_transfer(prefill, placement.decode, str(error))
            raise AttemptFailed(str(error), crashed=None if error.server.healthy else error.server.instance) from None
        finally:
            self._release(placement)

    def digest(self) -> bytes:
        digest = xxh3_128(f"{self.context.version} {self.context.tenant.name} {self._path}".encode())
        for piece in _encode_in_pieces(self._body or {}):
            digest.update(piece)
        return digest.digest()

    def canary(self, placement: Placement[VllmClient]) -> Payloads:
        body = {"prompt": "Hello", "max_tokens": 2}
        context = replace(self.context, request_id="canary")
        return VllmRequest(context, self.route, self._pool, "/v1/completions", body, self._mode).attempt(placement)

    def close(self) -> None:
        """Call it after the last attempt, however that ended."""
        self.context.ticket.finish_choices(self._num_choices)

    async def _run_prefill(self, placement: Placement[VllmClient], body: Json) -> Json:
        """Prefill computes the prompt and keeps its KV. Returns the body for decode, which says where to read it."""
        prefill_body = {name: value for name, value in body.items() if name not in DECODE_ONLY_OPTIONS}
        payload = await whole_payload(self._call(placement.prefill, prefill_body | PREFILL_OVERRIDES))
        response = msgspec.json.decode(payload)

        sender = placement.prefill.name
        transfer_params = response.get("kv_transfer_params")
        if not transfer_params:
            message = "request %s: %s offered no KV, so decode may compute the prompt itself"
            log.warning(message, self.request_id, sender)
            return body
        prompt_tokens = response["usage"]["prompt_tokens"]
        placement.prefill.prompt_lengths.append(prompt_tokens)
        placement.decode.tokens_by_sender[sender] += prompt_tokens
        return body | {"kv_transfer_params": transfer_params}

    def _call(self, server: VllmClient, body: Json | None) -> Payloads:
        headers = {REQUEST_ID_HEADER: self.request_id, **self.trace_headers}
        # vLLM chooses the data-parallel rank, unless the client's route names one on this server.
        for target in self.route.targets:
            name, _, rank = target.partition("/")
            if rank and name == server.name:
                headers["X-data-parallel-rank"] = rank
        return server.call(self._path, body, headers, partial(self.context.ticket.output.set, self))

    def _release(self, placement: Placement[VllmClient]) -> None:
        for server in placement.endpoints:
            server.assigned.discard(self)
            server.holding_kv.discard(self)


class VllmCosts:
    """Costs are numbers of requests. The router does not tokenize for vLLM, so it cannot tell what is cached."""

    def prefill(self, engine: VllmClient) -> float:
        return len(engine.assigned)

    decode = prefill

    def source(self, engine: VllmClient) -> None:
        return None

    def handoff(self, prefill: VllmClient | None, decode: VllmClient) -> float:
        return 0

    def options(
        self, handoff: Placement[VllmClient] | None, prefills: Sequence[VllmClient], decodes: Sequence[VllmClient]
    ) -> list[Placement[VllmClient]]:
        return [handoff] if handoff else []

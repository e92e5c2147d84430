"""The HTTP client of `disagg accuracy` and `disagg bench`: the OpenAI API, and the counters in our own /status."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from pydantic import BaseModel, ValidationError

from launcher.config.access import read_certificate
from launcher.endpoint import Endpoint
from launcher.errors import Failed
from launcher.harness import printable
from topology.errors import Refused

Json = dict[str, Any]

ROUTE_HEADER = "X-Disagg-Route"
KEY_REMEDY = (
    "Give this server's key with --api-key-env VARIABLE or --api-key. A key in DISAGG_API_KEY or a config file is sent "
    "only to a deployment that you launched on this host"
)
COUNTER_LAG = 1.5  # seconds to wait for /status, whose counters are at most one second old
MAX_SENDING_SECONDS = 3.0  # then wait this long for KV transfers, which never stop if other clients are active
VOCABULARY_SIZES = (4000, 1000, 500, 250, 120, 60, 30)  # tried in order; only test models have under 4000 tokens


class RequestFailed(Failed):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(printable(reason[:500]))
        self.status = status


class InstanceCounters(BaseModel):
    """One instance in /status."""

    name: str
    role: str
    state: str
    dp: int = 1
    restarts: int = 0
    block_size: int | None = None
    kv_cache_dtype: str | None = None
    total_blocks: int | None = None
    free_blocks: int | None = None
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    prompt_tokens_from_host: int = 0
    prompt_tokens_from_disk: int = 0
    prompt_tokens_from_peer: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    kv_tokens_received: int = 0
    kv_bytes_sent: int = 0


class StatusSnapshot(BaseModel):
    """The parts of /status that measurements need."""

    instances: list[InstanceCounters]
    engine: str = "native"
    model: str | None = None
    dtype: str | None = None

    def with_role(self, role: str) -> list[InstanceCounters]:
        return [instance for instance in self.instances if instance.role == role]

    @property
    def is_sending_kv(self) -> bool:
        """Prefill holds a prompt's blocks until it has counted the bytes sent. vLLM counts those on decode."""
        holds_blocks = any(each.free_blocks != each.total_blocks for each in self.with_role("prefill"))
        return self.engine == "native" and holds_blocks

    def total(self, counter: str, *roles: str) -> int:
        """The sum over the instances of these roles, or over all instances if no role is given."""
        return sum(getattr(each, counter) for each in self.instances if not roles or each.role in roles)


@dataclass(frozen=True)
class StatusDelta:
    """What a deployment did between two snapshots."""

    before: StatusSnapshot
    after: StatusSnapshot

    def increase(self, counter: str, *roles: str) -> int:
        return self.after.total(counter, *roles) - self.before.total(counter, *roles)

    @property
    def lost_instances(self) -> list[str]:
        """The instances that restarted or left, so that their last counts may be missing."""
        restarts = {instance.name: instance.restarts for instance in self.after.instances}
        return [instance.name for instance in self.before.instances if restarts.get(instance.name) != instance.restarts]


class ApiClient:
    """Made by `connect`. Its requests raise RequestFailed, whatever went wrong."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http = http
        self.url = url
        self.model = ""
        self.max_model_len: int | None = None

    async def get(self, path: str) -> Json:
        async with self._request("GET", path) as reply:
            return _parse_reply(await reply.read())

    async def post(self, path: str, body: Json, headers: Mapping[str, str] | None = None) -> Json:
        async with self._request("POST", path, json={"model": self.model, **body}, headers=headers) as reply:
            return _parse_reply(await reply.read())

    async def stream(self, path: str, body: Json, headers: Mapping[str, str] | None = None) -> AsyncGenerator[Json]:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **body}
        async with self._request("POST", path, json=body, headers=headers) as reply:
            async for line in reply.content:
                if line.startswith(b"data:"):
                    data = line.removeprefix(b"data:").strip()
                    if data != b"[DONE]":
                        yield _parse_reply(data)

    async def find_status(self) -> StatusSnapshot | None:
        """None if the server is not a disagg deployment."""
        try:
            return StatusSnapshot.model_validate(await self.get("/status"))
        except (RequestFailed, ValidationError):
            return None

    async def settled_status(self) -> StatusSnapshot:
        """Waits until the counters include every request so far. Prefill may count one after its answer has ended."""
        await asyncio.sleep(COUNTER_LAG)
        deadline = time.monotonic() + MAX_SENDING_SECONDS
        while status := await self.find_status():
            if not status.is_sending_kv or time.monotonic() > deadline:
                return status
            await asyncio.sleep(0.05)
        raise RequestFailed(f"{self.url}/status no longer answers")

    async def common_token_ids(self) -> range:
        """Ids of ordinary words. No API gives the vocabulary's size, so this tries sizes until one is accepted."""
        for size in VOCABULARY_SIZES:
            try:
                await self.post("/v1/completions", {"prompt": [size - 1], "max_tokens": 1})
            except RequestFailed as error:
                if error.status in (400, 422):  # any other failure is not about the id
                    rejection = error
                    continue
            return range(size // 4, size)  # the lowest ids are often special tokens
        raise RequestFailed(f"{self.url} accepts no prompt of token ids: {rejection}", rejection.status)

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, self.url + path, allow_redirects=False, **options) as reply:
                if reply.status != 200:
                    raise RequestFailed(f"HTTP {reply.status}: {_error_text(await reply.read())}", reply.status)
                yield reply
        except TimeoutError:
            raise RequestFailed(f"no answer for {self._http.timeout.sock_read:g} s (--timeout)") from None
        except aiohttp.ServerFingerprintMismatch:
            raise RequestFailed(
                "its certificate is not the one in its --ssl-certfile, which `disagg apply` reloads"
            ) from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise RequestFailed(f"{error.certificate_error}. SSL_CERT_FILE can name a certificate to trust") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailed(str(error) or type(error).__name__) from None


def run_requests(coroutine: Coroutine[Any, Any, None]) -> None:
    """Like asyncio.run, but does not log the SystemExit that a signal may raise inside any task."""

    def log_unless_stopped(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), SystemExit):
            loop.default_exception_handler(context)

    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(log_unless_stopped)
        runner.run(coroutine)


@asynccontextmanager
async def connect(endpoint: Endpoint, model: str | None, timeout: float) -> AsyncIterator[ApiClient]:
    """Without a `model`, uses the one that the server lists. `timeout` is the longest silence within a request."""
    async with aiohttp.ClientSession(
        # Idle connections are dropped before the server drops them.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=_certificate_check(endpoint)),
        json_serialize=lambda body: msgspec.json.encode(body).decode(),  # json's would stall other streams' timing
        trust_env=False,  # the key must not go to a proxy
        timeout=aiohttp.ClientTimeout(sock_connect=min(timeout, 30), sock_read=timeout),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        read_bufsize=1 << 22,  # a chunk may list a long prompt's token ids on one line
    ) as http:
        client = ApiClient(http, endpoint.url)
        client.model, client.max_model_len = await _find_model(client, model)
        yield client


def _certificate_check(endpoint: Endpoint) -> aiohttp.Fingerprint | bool:
    """Our own deployment's certificate may be self-signed, or lack the address that we use. So it is pinned."""
    if endpoint.certfile is None:
        return True
    from cryptography.hazmat.primitives.hashes import SHA256

    return aiohttp.Fingerprint(read_certificate(endpoint.certfile).fingerprint(SHA256()))


async def _find_model(client: ApiClient, wanted: str | None) -> tuple[str, int | None]:
    """The model's name and its max_model_len."""
    try:
        cards = (await client.get("/v1/models")).get("data") or []
    except RequestFailed as error:
        if error.status in (404, 405) and wanted:
            return wanted, None
        remedies = {401: KEY_REMEDY, 403: KEY_REMEDY, 404: "Check --url, or name the model with --model"}
        remedy = remedies.get(error.status or 0, "Check --url, and that the server is ready")
        raise Refused(f"Cannot list the models at {client.url}: {error}. {remedy}.") from None
    cards = [card for card in cards if isinstance(card, dict) and "id" in card]
    lengths = {card["id"]: card.get("max_model_len") for card in cards}
    name = wanted
    if not wanted and len(bases := {card["id"] for card in cards if not card.get("parent")}) == 1:  # not adapters
        (name,) = bases
    if name is None or name not in lengths:
        served = printable(", ".join(map(str, lengths))) or "no model"
        mismatch = f", not {wanted}" if wanted else ""
        raise Refused(f"{client.url} serves {served}{mismatch}. Name one with --model.")
    return name, lengths[name]


def _parse_reply(data: bytes) -> Json:
    try:
        message = json.loads(data)
    except ValueError:
        message = None
    if not isinstance(message, dict):
        raise RequestFailed(f"the reply is not a JSON object: {_error_text(data)}")
    if message.get("error"):
        raise RequestFailed(f"the server reported: {_error_text(data)}")
    return message


def _error_text(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return data.decode(errors="replace").strip()

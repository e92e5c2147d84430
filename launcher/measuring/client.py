"""A client of the OpenAI API, and of the router's additions to it."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from launcher.errors import Failed
from launcher.measuring.output import printable
from topology.errors import Refused

Json = dict[str, Any]
ROUTE = "X-Disagg-Route"
VOCABULARY_SIZES = (4000, 1000, 500, 250, 120, 60, 30)  # every real model has the first


class RequestFailed(Failed):
    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(printable(reason[:500]))
        self.status = status


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self.url = http, url
        self.model = ""
        self.max_model_len: int | None = None

    async def get(self, path: str) -> Json:
        async with self._request("GET", path) as reply:
            return _parse(await reply.read())

    async def post(self, path: str, body: Json, headers: Mapping[str, str] | None = None) -> Json:
        async with self._request("POST", path, json={"model": self.model, **body}, headers=headers) as reply:
            return _parse(await reply.read())

    async def stream(self, path: str, body: Json, headers: Mapping[str, str] | None = None) -> AsyncGenerator[Json]:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **body}
        async with self._request("POST", path, json=body, headers=headers) as reply:
            async for line in reply.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield _parse(data)

    async def ordinary_tokens(self) -> range:
        """Token ids that the model has. No API tells, so this asks until one is accepted."""
        for size in VOCABULARY_SIZES:
            try:
                await self.post("/v1/completions", {"prompt": [size - 1], "max_tokens": 1})
            except RequestFailed as error:
                if error.status in (400, 422):
                    refusal = error
                    continue
            return range(size // 4, size)  # common words: special tokens come before them, and rare ones after
        raise RequestFailed(f"{self.url} accepts no prompt of token ids: {refusal}", refusal.status)

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, self.url + path, allow_redirects=False, **options) as reply:
                if reply.status != 200:
                    raise RequestFailed(f"HTTP {reply.status}: {_error_text(await reply.read())}", reply.status)
                yield reply
        except TimeoutError:
            raise RequestFailed(f"no answer for {self._http.timeout.sock_read:g} s (--timeout)") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailed(str(error) or type(error).__name__) from None


@asynccontextmanager
async def connect(url: str, model: str | None, api_key: str | None, timeout: float) -> AsyncIterator[Client]:
    """With no `model`, takes the one that the server has. `timeout` is the longest silence within a request."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # before servers close idle connections
        timeout=aiohttp.ClientTimeout(sock_connect=min(timeout, 30), sock_read=timeout),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        read_bufsize=1 << 22,  # a chunk may list a long prompt's token ids on one line
    ) as http:
        client = Client(http, url)
        client.model, client.max_model_len = await _find_model(client, model)
        yield client


async def _find_model(client: Client, wanted: str | None) -> tuple[str, int | None]:
    try:
        listed = (await client.get("/v1/models")).get("data") or []
    except RequestFailed as error:
        if error.status in (404, 405) and wanted:
            return wanted, None
        remedies = {401: "Check --api-key", 403: "Check --api-key", 404: "Check --url, or name the model with --model"}
        remedy = remedies.get(error.status or 0, "Check --url, and that the server is ready")
        raise Refused(f"Cannot list the models at {client.url}: {error}. {remedy}.") from None
    lengths = {card["id"]: card.get("max_model_len") for card in listed if isinstance(card, dict) and "id" in card}
    name = wanted or (next(iter(lengths)) if len(lengths) == 1 else None)
    if name is None or name not in lengths:
        served = printable(", ".join(map(str, lengths))) or "no model"
        raise Refused(f"{client.url} serves {served}{f', not {wanted}' if wanted else ''}. Name one with --model.")
    return name, lengths[name]


def _parse(data: bytes) -> Json:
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

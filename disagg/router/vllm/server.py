"""The router's connection to one life of one `vllm serve`."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from weakref import WeakSet

import aiohttp
import msgspec

from disagg.router.errors import ApiError
from disagg.router.member import Member
from disagg.router.vllm.readings import Reading, read_metrics
from disagg.wire import Address

Json = dict[str, Any]
KEEP_ALIVE_SECONDS = 2  # less than vLLM's 5, so that it never closes a connection as we reuse it
PATIENCE = aiohttp.ClientTimeout(total=30)


def base_url(address: Address) -> str:
    host, port = address
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Setback(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, server: "Server", reason: str) -> None:
        super().__init__(f"{server.member.name} {reason}")
        self.server = server


class Server:
    def __init__(self, member: Member, secret: str) -> None:
        self.member = member
        self.healthy = False
        self.reading = Reading()
        self.working: set[object] = set()  # the attempts that it has, or is about to get
        self.holding: set[object] = set()  # those whose KV it keeps for decode to read
        self.senders: Counter[str] = Counter()  # prompt tokens handed to it, by prefill instance
        self.chosen_at = 0
        self._replies: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._http = aiohttp.ClientSession(
            base_url(member.addresses[0]),
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers={"Authorization": f"Bearer {secret}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )

    async def call(self, path: str, body: Json | None, headers: dict[str, str]) -> AsyncGenerator[bytes, None]:
        """The JSON of the reply, or of each of its events. Closing this early makes vLLM abort the request."""
        if self._http.closed:
            raise Setback(self, "is gone")
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._http.request(method, path, data=data, headers=headers) as reply:
                self._replies.add(reply)
                if reply.status != 200:
                    raise self._failure(reply.status, await reply.read())
                if reply.content_type != "text/event-stream":
                    yield await reply.read()
                    return
                async with aclosing(_events(reply)) as events:
                    async for payload in events:
                        if payload.startswith(b'{"error"'):
                            raise self._failure(None, payload)
                        yield payload
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Setback(self, "is gone") from error

    async def check(self) -> bool:
        """Whether it can serve. Its API can outlive its engine."""
        self.healthy = await self._get("/health") is not None
        return self.healthy

    async def read(self) -> None:
        if (text := await self._get("/metrics")) is None:
            self.healthy = False
        else:
            self.reading = read_metrics(text)

    async def close(self) -> None:
        """Fails the calls that are under way."""
        self.healthy = False
        for reply in list(self._replies):  # closing the session wakes only those that have no reply yet
            reply.close()
        await self._http.close()

    async def _get(self, path: str) -> str | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            if not self._http.closed:
                async with self._http.get(path, timeout=PATIENCE, raise_for_status=True) as reply:
                    return await reply.text()
        return None

    def _failure(self, status: int | None, payload: bytes) -> ApiError | Setback:
        """An error in a stream has its status as its code."""
        error: Json = {"message": payload.decode(errors="replace")[:500]}
        with suppress(ValueError, TypeError, KeyError):
            error |= msgspec.json.decode(payload)["error"]
        status = status or (code if isinstance(code := error.get("code"), int) else 500)
        if 400 <= status < 500:
            return ApiError(status, error["message"], error.get("param"))
        return Setback(self, f"answered {status}: {error['message'].rstrip('.')}")


async def _events(reply: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Not by aiohttp's lines, which have a limit that a prompt's logprobs exceed."""
    unfinished, done = b"", False
    async for data in reply.content.iter_any():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            done |= line == b"data: [DONE]"
            if line.startswith(b"data: {"):
                yield line.removeprefix(b"data: ")
    if not done:
        raise aiohttp.ClientPayloadError("the stream was cut short")

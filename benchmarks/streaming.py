"""A client that times the tokens of a completion, for the benchmarks that load a running deployment."""

import json
import time
from dataclasses import dataclass, field

import aiohttp


@dataclass
class Answer:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    token_seconds: list[float] = field(default_factory=list)  # each token's arrival time, since the request was sent


def connect(url: str) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=None, sock_read=300)
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def complete(
    http: aiohttp.ClientSession, prompt: list[int], max_tokens: int, route: str | None = None, **options: object
) -> Answer:
    """Streams a completion of exactly `max_tokens` tokens."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": True, "return_token_ids": True}
    data = json.dumps(body | options)
    headers = {"Content-Type": "application/json"} | ({"X-Disagg-Route": route} if route else {})
    answer, chunk = Answer(), None
    start = time.perf_counter()
    async with http.post("/v1/completions", data=data, headers=headers) as reply:
        if reply.status != 200:
            raise SystemExit(f"{reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                for choice in chunk.get("choices", ()):
                    answer.text += choice["text"]
                    answer.token_ids += choice["token_ids"]
                    answer.token_seconds.append(time.perf_counter() - start)
    if len(answer.token_ids) != max_tokens:
        raise SystemExit(f"An answer ended after {len(answer.token_ids)} of {max_tokens} tokens, with: {chunk}")
    return answer

"""Reads a request's body within the limits on size and time, and measures its JSON before parsing it."""

import asyncio
import re
import secrets
import sys
from typing import Any

import msgspec
from aiohttp import web
from pydantic_core import from_json

from disagg.router import limits
from disagg.router.errors import ApiError, Json
from disagg.router.memory import Account

# Upper bounds on the memory that parsed JSON takes
NODE_BYTES = 128
NUMBER_BYTES = 40
NUMBER_BYTES_PER_CHARACTER = 10  # short integers cost less, as Python shares their objects

SPLIT_FROM_BYTES = 1 << 20  # a smaller body is parsed within a few milliseconds
FILE_START = re.compile(rb'"(?:url|image_url|data)"\s{0,8}:\s{0,8}(?="[^"]{4096})')


async def receive_body(request: web.Request, account: Account, max_bytes: int) -> bytes:
    """Unlike `request.read()`, this counts the body as it grows, and does not keep it until the response ends."""
    declared = request.content_length or 0  # the body is longer if it is chunked or compressed
    chunks: list[bytes] = []
    received = 0
    try:
        async with asyncio.timeout(limits.UPLOAD_SECONDS):
            while (size := max(declared, received)) <= max_bytes:
                account.set("body", size)
                if not (chunk := await request.content.readany()):
                    is_huge = received > limits.MAX_BODY_BYTES  # joining that much releases the GIL
                    return await asyncio.to_thread(b"".join, list(chunks)) if is_huge else b"".join(chunks)
                chunks.append(chunk)
                received += len(chunk)
        raise ApiError(413, f"The body is larger than {max_bytes >> 20} MiB.")
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.UPLOAD_SECONDS:g} s.") from None
    except web.RequestPayloadError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    finally:
        chunks.clear()  # an error's traceback would keep them alive


def measure_json(*documents: bytes) -> int:
    """Estimates the memory that the documents will take once parsed. Refuses too many nodes, without building any."""
    num_nodes = num_bytes = 0
    for data in documents:
        has_escapes = b"\\" in data  # searching for one byte is much faster than for two
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if has_escapes else data
        num_nodes += unescaped.count(b'"') // 2
        structure = b""
        if num_nodes <= limits.MAX_JSON_NODES:
            structure = b"".join(unescaped.split(b'"')[::2])  # everything outside strings
            num_nodes += structure.count(b"[") + structure.count(b"{")
        if num_nodes > limits.MAX_JSON_NODES:
            raise ApiError(400, f"The body has more than {limits.MAX_JSON_NODES} strings, keys, lists and objects.")

        is_ascii = data.isascii() and not (has_escapes and b"\\u" in data)
        bytes_per_character = 1 if is_ascii else 4  # one wide character widens its whole string
        num_bytes += bytes_per_character * (len(data) - len(structure))
        num_bytes += min(NUMBER_BYTES * structure.count(b","), NUMBER_BYTES_PER_CHARACTER * len(structure))
    return NODE_BYTES * num_nodes + num_bytes


def parse_body(data: bytes) -> Json:
    try:
        body = from_json(data, allow_inf_nan=False, cache_strings="keys")  # also refuses nesting beyond 200 levels
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if body.get("kv_transfer_params") is not None:
        raise ApiError(400, "kv_transfer_params is refused: the router directs transfers.", "kv_transfer_params")
    return body


class SplitBody:
    """A body whose base64 files are parsed apart from the rest, one at a time, on a thread.

    Parsing JSON holds the GIL, so measuring and parsing 64 MiB at once would stall every stream.
    """

    def __init__(self, data: bytes) -> None:
        self._files: dict[str, str] = {}  # by the string that stands for each in `rest`
        pieces, position, room = [], 0, limits.MAX_BODY_BYTES
        while room >= 0 and (found := FILE_START.search(data, position, position + room)):
            start = found.end()
            end = data.find(b'"', start + 1) + 1
            piece = data[position:start]
            try:
                file = msgspec.json.decode(memoryview(data)[start:end], type=str)
            except (msgspec.DecodeError, UnicodeError):  # it is text with a quote in it, or parsing the rest will fail
                end = start
            else:
                name = secrets.token_hex()
                self._files[name] = file
                piece += f'"{name}"'.encode()
            pieces.append(piece)
            position, room = end, room - len(piece)
        if len(data) - position > room:
            raise ApiError(413, f"Apart from its images, the body is larger than {limits.MAX_BODY_BYTES >> 20} MiB.")
        self.rest = b"".join([*pieces, data[position:]])
        self.file_bytes = sum(map(sys.getsizeof, self._files.values()))

    @staticmethod
    def is_worth_it(data: bytes) -> bool:
        return len(data) > limits.MAX_BODY_BYTES or (len(data) >= SPLIT_FROM_BYTES and b"base64" in data)

    def restore(self, value: Any) -> None:
        """Puts the files back into the parsed `rest`."""
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(each, dict | list):
                self.restore(each)
            elif isinstance(each, str) and each in self._files:
                value[key] = self._files[each]


def count_choices(body: Json) -> int:
    """Prompts times `n`. A malformed value counts as 1, and is refused later by the handler or by vLLM.

    No other field may lower the count. In particular, /v1/completions can ignore `messages` and run every prompt.
    """
    prompt, embeddings, n = body.get("prompt"), body.get("prompt_embeds"), body.get("n")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        num_prompts = len(prompt)
    else:
        num_prompts = bool(prompt)
    num_prompts += len(embeddings) if isinstance(embeddings, list) else bool(embeddings)  # vLLM runs both kinds
    return max(num_prompts, 1) * (n if type(n) is int and n > 0 else 1)

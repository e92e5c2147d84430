"""A request's body: it is received within limits of size and time, and measured before it is parsed."""

import asyncio

from aiohttp import web
from pydantic_core import from_json

from disagg.router import limits
from disagg.router.admission import Ticket
from disagg.router.connections import Connection
from disagg.router.errors import ApiError, Json

# What parsed JSON takes in memory, at most
NODE_BYTES = 128
NUMBER_BYTES = 40
NUMBER_BYTES_PER_CHARACTER = 10  # short integers cost less, as Python shares their objects


async def receive_body(request: web.Request, ticket: Ticket) -> bytes:
    """The ticket holds the body's length afterwards."""
    held = request.content_length or 0
    _check_size(held)
    ticket.hold(held)

    connection = Connection.of(request)
    connection.set_waiting(True)
    data = bytearray()
    try:
        async with asyncio.timeout(limits.UPLOAD_SECONDS):
            async for chunk in request.content.iter_any():
                connection.consume(len(chunk))
                data += chunk
                if len(data) > held:  # it is chunked or compressed
                    _check_size(len(data))
                    ticket.hold(len(data) - held)
                    held = len(data)
        connection.set_waiting(False)
        return bytes(data)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {limits.UPLOAD_SECONDS:g} s.") from None
    except web.RequestPayloadError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    finally:
        data.clear()  # an error's traceback would keep it


def _check_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {limits.MAX_BODY_BYTES >> 20} MiB.")


def parsed_size(data: bytes) -> int:
    """About how much memory the JSON will take. It refuses a body with too many nodes, without building any."""
    has_escapes = b"\\" in data  # a search for one byte is far quicker than one for two
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if has_escapes else data
    num_nodes = unescaped.count(b'"') // 2
    structure = b""
    if num_nodes <= limits.MAX_JSON_NODES:
        structure = b"".join(unescaped.split(b'"')[::2])  # all that is outside strings
        num_nodes += structure.count(b"[") + structure.count(b"{")
    if num_nodes > limits.MAX_JSON_NODES:
        raise ApiError(400, f"The body has more than {limits.MAX_JSON_NODES} strings, keys, lists and objects.")

    number_bytes = min(NUMBER_BYTES * structure.count(b","), NUMBER_BYTES_PER_CHARACTER * len(structure))
    is_ascii = data.isascii() and not (has_escapes and b"\\u" in data)
    bytes_per_character = 1 if is_ascii else 4  # one wide character widens its string
    return NODE_BYTES * num_nodes + number_bytes + bytes_per_character * (len(data) - len(structure))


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

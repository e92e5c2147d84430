"""Clients that misbehave, for the chaos run and benchmarks/misbehaving_clients.py.

Each runs in a process of its own, so that making its load never delays whoever measures. They write HTTP by hand, as
a library would not stall, and import only the standard library, so that they start at once.
"""

import asyncio
import gzip
import json
import random
import resource
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "Hello", "max_tokens": 2}
ALMOST_8_MIB = (8 << 20) - 4096

# A connection ends with an HTTP status, or with one of these.
HUNG_UP = "hung up"  # the client left before its answer was complete
CUT_OFF = "cut off"  # the server closed the connection without a complete answer

SERVED = {"200", HUNG_UP}
REFUSED = {"400", "413"}
SERVED_OR_REFUSED = SERVED | REFUSED
STALLED = {"400", "408", "413", "429", HUNG_UP, CUT_OFF}


@dataclass(frozen=True)
class Target:
    port: int  # on loopback
    context: int  # the model's, in tokens
    patience: float  # seconds after which a client hangs up
    crowd: float = 1.0  # scales the number of connections

    @property
    def long_prompt(self):
        return min(32_000, self.context - 32)


@dataclass(frozen=True)
class Client:
    run: object  # an async function of a Target, which returns how each of its connections ended
    allowed: set  # the endings that are right
    one_request: bool


CLIENTS = {}


def misbehave(name, target):
    """Runs one client to its end. Returns how many of its connections ended in each way."""
    command = [sys.executable, "-m", "tests.chaos.clients", name, json.dumps(asdict(target))]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def encode(path, body, headers=""):
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    return head(path, len(data), headers) + data


def head(path, length, headers=""):
    common = "Host: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"POST {path} HTTP/1.1\r\n{common}{headers}Content-Length: {length}\r\n\r\n".encode()


async def exchange(target, pieces, pause=0, patience=None):
    """Sends the pieces on a new connection, `pause` seconds apart, and reads the answer meanwhile."""

    async def send():
        with suppress(OSError):  # a refusal may come before the request is complete
            for piece in pieces:
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(pause)

    try:
        async with asyncio.timeout(patience or target.patience):
            reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
            sending = asyncio.create_task(send())
            try:
                return await read_answer(reader)
            finally:
                sending.cancel()
                writer.transport.abort()
    except TimeoutError:
        return HUNG_UP
    except (OSError, asyncio.IncompleteReadError):
        return CUT_OFF


async def read_answer(reader):
    status_line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    if "content-length" in headers:
        await reader.readexactly(int(headers["content-length"]))
    else:
        while size := int(await reader.readuntil(b"\r\n"), 16):
            if (await reader.readexactly(size + 2)).startswith(b'data: {"error"'):
                return "error in the stream"
    return status_line.split()[1]


async def send_without_reading(target, data):
    """Returns the socket, whose receive buffer is small."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.setblocking(False)
    await asyncio.get_running_loop().sock_connect(connection, ("127.0.0.1", target.port))
    with suppress(OSError):  # which includes a timeout
        await asyncio.wait_for(asyncio.get_running_loop().sock_sendall(connection, data), target.patience)
    return connection


def token_ids(count):
    return random.choices(range(2, 250), k=count)


def wide(count):
    return {f"{number:x}": 0 for number in range(count)}


def nested(levels):
    return b"[" * levels + b"]" * levels


def client(name, allowed, one_request=False):
    def register(run):
        CLIENTS[name] = Client(run, allowed, one_request)
        return run

    return register


def request(name, allowed, path, make_body, headers=""):
    """Registers a client that sends one request. `make_body` takes the length of a long prompt."""

    @client(name, allowed, one_request=True)
    async def run(target):
        return [await exchange(target, [encode(path, make_body(target.long_prompt), headers)])]


def crowd(name, allowed, count, make_pieces, pause=0, patience=None):
    """Registers a client that opens `count` connections at once, and sends the same on each."""

    @client(name, allowed)
    async def run(target):
        pieces = make_pieces(target.long_prompt)
        connections = range(max(1, round(count * target.crowd)))
        return await asyncio.gather(*(exchange(target, pieces, pause, patience) for _ in connections))


def completion(name, allowed, make_options):
    request(name, allowed, COMPLETIONS, lambda length: SHORT | make_options(length))


def chat(name, allowed, make_options):
    request(name, allowed, CHAT, lambda length: {"messages": HELLO, "max_tokens": 2} | make_options(length))


def user_says(content):
    return [{"role": "user", "content": content}]


def stalled_upload(_):
    return [head(COMPLETIONS, ALMOST_8_MIB + 1), b'{"prompt":"', *[b"a" * (ALMOST_8_MIB // 128 - 1)] * 128]


# Legal, and as much work as one request can be
completion("long-prompts-n-128", SERVED, lambda length: {"prompt": [token_ids(length) for _ in range(8)], "n": 128})
completion("1024-prompts", SERVED, lambda length: {"prompt": [token_ids(length // 32) for _ in range(1024)]})
completion(
    "echo-logprobs",
    SERVED,
    lambda length: {"prompt": [token_ids(length // 32) for _ in range(90)], "echo": True, "logprobs": 20},
)
completion("echo-n-128", SERVED, lambda length: {"prompt": token_ids(length), "echo": True, "n": 128, "max_tokens": 1})
completion(
    "stop-strings",
    SERVED,
    lambda _: {"n": 128, "max_tokens": 32, "stream": True, "stop": [f"{number:a>256}" for number in range(32)]},
)
completion(
    "logit-bias-1024-choices",
    SERVED,
    lambda _: {"prompt": ["Hello"] * 8, "n": 128, "logit_bias": dict.fromkeys(range(256), 1)},
)
chat("chat-n-128", SERVED, lambda length: {"messages": user_says("a" * (length - 32)), "n": 128})
chat("chat-logprobs", SERVED, lambda _: {"n": 128, "max_tokens": 32, "logprobs": True, "top_logprobs": 20})

# Bodies of up to 8 MiB that are costly to parse, check or tokenize
completion("unknown-keys", REFUSED, lambda _: wide(700_000))
completion("bad-logit-bias", REFUSED, lambda _: {"logit_bias": {f"x{number:x}": "" for number in range(600_000)}})
completion("many-stop-strings", REFUSED, lambda _: {"stop": ["a"] * 2_000_000})
completion("many-stop-ids", REFUSED, lambda _: {"stop_token_ids": [2] * 4_000_000})
completion("many-prompts", REFUSED, lambda _: {"prompt": [[2]] * 2_000_000})
completion("echo-4m-ids", REFUSED, lambda _: {"prompt": [2] * 4_000_000, "echo": True})
completion("long-text", REFUSED, lambda _: {"prompt": "a b " * 2_000_000})
completion("metadata-lists", SERVED_OR_REFUSED, lambda _: {"metadata": [[]] * 2_700_000})
completion("wide-stream-options", SERVED_OR_REFUSED, lambda _: {"stream": True, "stream_options": wide(700_000)})
chat("text-parts", REFUSED, lambda _: {"messages": user_says([{"type": "text", "text": "a"}] * 300_000)})
chat("many-messages", REFUSED, lambda _: {"messages": user_says("a") * 250_000})
chat("wide-message", SERVED_OR_REFUSED, lambda _: {"messages": [HELLO[0] | wide(700_000)]})
chat("wide-template-kwargs", SERVED_OR_REFUSED, lambda _: {"chat_template_kwargs": wide(700_000)})
chat("long-template-kwarg", REFUSED, lambda _: {"chat_template_kwargs": {"speaker": [[]] * 2_700_000}})
request("tokenize-text", SERVED_OR_REFUSED, "/tokenize", lambda _: {"prompt": "a b " * 2_000_000})
request("tokenize-chat", SERVED_OR_REFUSED, "/tokenize", lambda _: {"messages": user_says("a" * 900) * 8192})
request("detokenize-4m-ids", SERVED_OR_REFUSED, "/detokenize", lambda _: {"tokens": [2] * 4_000_000})
request("deep-json", REFUSED, COMPLETIONS, lambda _: b'{"metadata":%b}' % nested(4_000_000))
request("deep-and-wide-json", REFUSED, COMPLETIONS, lambda _: b'{"metadata":[%b]}' % b",".join([nested(190)] * 21_000))
request("long-number", REFUSED, COMPLETIONS, lambda _: b'{"prompt":"a","seed":%b}' % (b"9" * 8_000_000))
request("over-8-mib", REFUSED, COMPLETIONS, lambda _: b" " * (64 << 20))
request(
    "gzip-of-1-gib",
    REFUSED | {"415"},
    COMPLETIONS,
    lambda _: gzip.compress(b" " * (8 << 20)) * 128,
    headers="Content-Encoding: gzip\r\n",
)

# Many connections
crowd("stalled-uploads", STALLED, 150, stalled_upload)
crowd("slow-headers", STALLED, 2000, lambda _: [b"POST /tokenize HTTP/1.1\r\n", *[b"A: b\r\n"] * 100], pause=1)
crowd("long-headers", STALLED | {"431"}, 2000, lambda _: [b"GET / HTTP/1.1\r\n", *[b"A: %b\r\n" % (b"b" * 8000)] * 100])
crowd("2000-large-uploads", STALLED, 2000, stalled_upload)
crowd("silent-connections", STALLED, 5000, lambda _: [])
crowd("many-wide-bodies", REFUSED | {"429", HUNG_UP}, 40, lambda _: [encode(COMPLETIONS, SHORT | wide(700_000))])
crowd(
    "1000-long-prompts",
    SERVED | {"429"},
    1000,
    lambda length: [encode(COMPLETIONS, SHORT | {"prompt": token_ids(length // 2)})],
)
crowd("5000-connections", {"200", "429"}, 5000, lambda _: [encode(COMPLETIONS, SHORT)], patience=120)


@client("never-reads", {"200"}, one_request=True)
async def never_reads(target):
    """Opens a stream that takes every place in the queue. Once that is computed, another request must be served."""
    body = {"prompt": ["Hello"] * 8, "n": max(1, round(128 * target.crowd)), "logprobs": 20, "max_tokens": 8}
    body |= {"stream": True, "ignore_eos": True}
    with await send_without_reading(target, encode(COMPLETIONS, body)) as connection:
        status = (await asyncio.get_running_loop().sock_recv(connection, len("HTTP/1.1 200")))[-3:].decode()
        for _ in range(60):
            await asyncio.sleep(0.5)
            ending = await exchange(target, [encode(COMPLETIONS, SHORT)], patience=120)
            if ending != "429":
                break
        return [status or CUT_OFF, ending]


@client("pipelines-and-never-reads", {HUNG_UP})
async def pipelines_and_never_reads(target):
    requests = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * round(100_000 * target.crowd)
    with await send_without_reading(target, requests):
        await asyncio.sleep(target.patience / 4)
        return [HUNG_UP]


if __name__ == "__main__":
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    endings = asyncio.run(CLIENTS[sys.argv[1]].run(Target(**json.loads(sys.argv[2]))))
    print(json.dumps(Counter(endings)))

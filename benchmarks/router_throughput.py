"""How many tokens a second the routers stream, each on one core.

    python -m benchmarks.router_throughput --routers 4 --model FOLDER

Each router is a process with a real tokenizer, pinned to a core of its own. Other processes, on the other cores, are
the rest, over real sockets: prefill and decode engines that speak `disagg.protocol`, and clients that stream chat
completions and send a new one as each ends. Every step of an engine gives each of its sequences one token of real text.

It reports tokens for each second of wall time, and for each second of the routers' own CPU time. A router that is
behind sends a stream's waiting tokens in one write, which is cheaper, so it also reports the tokens in a client's read.
The result is the routers' limit only if they are busy all the time, and no client or engine process is.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import pydoc_data.topics
import random
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, cast

import psutil
import uvloop
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from disagg import protocol
from disagg.router.connections import raise_descriptor_limit
from disagg.router.pool import InstanceInfo
from disagg.router.server import RouterServer
from disagg.router.shared import Column, RouterTable, SharedPort
from disagg.settings import RouterSettings
from disagg.wire import Channel, Listener, Streams
from topology.plan import Role

SECRET = uuid.uuid4().hex
ROLES: tuple[Role, ...] = ("prefill", "decode")
ENGINES_PER_ROLE = 4
CLIENT_PROCESSES_PER_ROUTER = 2
CONTEXT = 32768
TEXT = "\n".join(pydoc_data.topics.topics.values())  # Python's reference manual: prose and code


class StandInEngine:
    def __init__(self, token_ids: list[int], step_seconds: float) -> None:
        self.listener = Listener("127.0.0.1", SECRET)
        self._info = protocol.EngineInfo(uuid.uuid4().hex, (), 16, 1 << 15, "bfloat16", "bfloat16", True)
        self._token_ids = token_ids
        self._step_seconds = step_seconds

    async def serve(self) -> None:
        async with await self.listener.start(), asyncio.TaskGroup() as routers:
            while True:
                _, streams = await self.listener.accept()
                routers.create_task(RouterSession(streams, self._token_ids, self._step_seconds).serve(self._info))


class RouterSession:
    """One router's sequences on one engine."""

    def __init__(self, streams: Streams, token_ids: list[int], step_seconds: float) -> None:
        self._channel: Channel[protocol.EngineRequest] = Channel(streams, protocol.EngineRequest, "router")
        self._token_ids = token_ids
        self._step_seconds = step_seconds
        self._running: dict[int, list[int]] = {}  # the tokens that each sequence has left, last first

    async def serve(self, info: protocol.EngineInfo) -> None:
        self._channel.send([info])
        steps = asyncio.create_task(self._run_steps())
        with suppress(ConnectionError):
            while True:
                for message in await self._channel.receive():
                    self._on_message(message)
        steps.cancel()

    def _on_message(self, message: protocol.EngineRequest) -> None:
        match message:
            case protocol.OpenLink():
                self._channel.send([protocol.LinkStatus(message.peer.key, "up", True, 1e11)])
            case protocol.AddRequest(receive_from=None):
                first_token = protocol.TokenOutput(message.id, random.choice(self._token_ids))
                self._channel.send([protocol.Scheduled(message.id, 0), first_token])
            case protocol.AddRequest():
                self._channel.send([protocol.BlocksReserved(message.id), protocol.KVReceived(message.id)])
                length = message.params.max_tokens - 1
                start = random.randrange(len(self._token_ids) - length)
                self._running[message.id] = self._token_ids[start : start + length][::-1]
            case protocol.Abort():
                self._running.pop(message.id, None)

    async def _run_steps(self) -> None:
        next_step = time.monotonic() + random.random() * self._step_seconds
        while True:
            await asyncio.sleep(next_step - time.monotonic())
            next_step += self._step_seconds
            await self._channel.drain()
            self._channel.send(
                [
                    protocol.TokenOutput(sequence_id, left.pop(), None if left else "length")
                    for sequence_id, left in self._running.items()
                    if left
                ]
            )


@dataclass
class Received:
    """What the clients of one process have received."""

    num_events: int = 0
    num_reads: int = 0
    first_token_seconds: list[float] = field(default_factory=list)


class StreamingClient(asyncio.Protocol):
    """Counts events without parsing them, so that it costs much less than the router."""

    def __init__(self, mean_tokens: int, received: Received) -> None:
        self._mean_tokens = mean_tokens
        self._received = received

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write
        self._send_request()

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"HTTP/") and not data.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"The router refused a request: {data.decode()}")
        if data.startswith(b"HTTP/"):
            self._received.first_token_seconds.append(time.monotonic() - self._send_time)
        self._received.num_events += data.count(b"data: {")
        self._received.num_reads += 1
        if data.endswith(b"\r\n0\r\n\r\n"):
            self._send_request()

    def _send_request(self) -> None:
        start = random.randrange(len(TEXT) - 1000)
        messages = [{"role": "user", "content": TEXT[start : start + 1000]}]
        max_tokens = random.randint(2, 2 * self._mean_tokens)
        body = json.dumps({"messages": messages, "max_tokens": max_tokens, "stream": True}).encode()
        self._send_time = time.monotonic()
        self._write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )


async def run_engines(_: Connection, engines: list[StandInEngine]) -> None:
    await asyncio.gather(*(engine.serve() for engine in engines))


async def run_clients(pipe: Connection, port: int, num_streams: int, mean_tokens: int) -> None:
    """Answers each message on the pipe with what has been received since the last."""
    received = Received()
    for _ in range(num_streams):
        await asyncio.get_running_loop().create_connection(
            lambda: StreamingClient(mean_tokens, received), "127.0.0.1", port
        )
    while True:
        await asyncio.to_thread(pipe.recv)
        pipe.send(received)
        vars(received).update(vars(Received()))


async def run_router(
    pipe: Connection, make_router: Callable[[int], RouterServer], index: int, instances: list[InstanceInfo]
) -> None:
    router = make_router(index)
    router.start(instances)
    while not all(link["bytes_per_second"] for link in router.status()["links"]) or not router.status()["ready"]:
        time.sleep(0.1)
    pipe.send("ready")
    await asyncio.Event().wait()


class Child:
    """A forked process that runs a coroutine function on these cores, until the stack is closed."""

    def __init__(self, stack: ExitStack, cores: Collection[int], function: Callable[..., Any], *arguments: Any) -> None:
        def run() -> None:
            os.sched_setaffinity(0, cores)
            uvloop.run(function(far_end, *arguments))

        self.pipe, far_end = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        stack.callback(process.kill)
        far_end.close()
        self.process = psutil.Process(process.pid)

    @property
    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))


def choose_cores(num_routers: int) -> tuple[list[int], list[int]]:
    """Returns a core for each router, and the remaining cores. A router's sibling hyperthread is left idle."""
    allowed = sorted(os.sched_getaffinity(0))
    threads_by_core: dict[str, list[int]] = {}
    for cpu in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        threads_by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    cores = list(threads_by_core.values())
    if len(cores) <= num_routers:
        print(f"warning: {num_routers} routers and their load have only {len(cores)} cores, so they share them")
        return [allowed[-1 - index % len(allowed)] for index in range(num_routers)], allowed
    return [core[0] for core in cores[-num_routers:]], [cpu for core in cores[:-num_routers] for cpu in core]


def collect(clients: list[Child]) -> list[Received]:
    for client in clients:
        client.pipe.send(None)
    return [client.pipe.recv() for client in clients]


def measure(options: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    token_ids = tokenizer.encode(TEXT).ids
    router_cores, other_cores = choose_cores(options.routers)

    instances = []
    engine_processes = []
    for number in range(ENGINES_PER_ROLE):
        pair = [StandInEngine(token_ids, options.streams / options.offered) for _ in range(2)]
        for role, engine in zip(ROLES, pair, strict=True):
            addresses = (engine.listener.address,)
            instances.append(InstanceInfo(f"{role}-{number}", role, "ready", uuid.uuid4().hex, addresses))
        engine_processes.append(Child(stack, other_cores, run_engines, pair))

    port = SharedPort.open("127.0.0.1", 0, options.routers)
    settings = RouterSettings(options.model, CONTEXT, SECRET, max_queued_requests=2 * options.streams)

    def make_router(index: int) -> RouterServer:
        table = RouterTable(os.dup(port.table.descriptor), options.routers, index)
        return RouterServer(settings, folder, tokenizer.get_vocab_size(), port=replace(port, table=table))

    routers = [Child(stack, [core], run_router, make_router, n, instances) for n, core in enumerate(router_cores)]
    for router in routers:
        router.pipe.recv()
    num_clients = CLIENT_PROCESSES_PER_ROUTER * options.routers
    shares = [len(range(first, options.streams, num_clients)) for first in range(num_clients)]
    clients = [Child(stack, other_cores, run_clients, port.number, share, options.tokens) for share in shares]
    collect(clients)  # returns once they have connected
    time.sleep(options.warm_up)

    children = [*routers, *engine_processes, *clients]
    collect(clients)
    start = time.monotonic()
    start_cpu = [child.cpu_seconds for child in children]
    time.sleep(options.seconds)
    received = collect(clients)
    seconds = time.monotonic() - start
    busy = [(child.cpu_seconds - before) / seconds for child, before in zip(children, start_cpu, strict=True)]
    routers_busy, others_busy = busy[: len(routers)], busy[len(routers) :]

    num_tokens = sum(each.num_events for each in received)
    waits = [wait for each in received for wait in each.first_token_seconds]
    figures = {
        "tokens a second, offered": f"{options.offered:,}",
        "tokens a second, streamed": f"{num_tokens / seconds:,.0f}",
        "tokens a second of a router's CPU": f"{num_tokens / seconds / sum(routers_busy):,.0f}",
        "tokens in each read": f"{num_tokens / sum(each.num_reads for each in received):.2f}",
        "median TTFT, ms": f"{1e3 * median(waits):,.0f}" if waits else "no request began",
        "each router's connections": " ".join(map(str, port.table.column(Column.CONNECTIONS))),
        "each router's CPU use": " ".join(f"{share:.0%}" for share in routers_busy),
        "each router's memory, MiB": " ".join(str(router.process.memory_info().rss >> 20) for router in routers),
        "CPU use of the busiest other process": f"{max(others_busy):.0%}",
        "cores used by clients and engines": f"{sum(others_busy):.1f} of {len(other_cores)}",
    }
    for name, figure in figures.items():
        print(f"{name + ':':40}{figure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A folder or a hub name, for its tokenizer."
    )
    parser.add_argument("--routers", type=int, default=1)
    parser.add_argument("--streams", type=int, help="In all. The default is 1,000 for each router.")
    parser.add_argument(
        "--offered", type=int, help="Tokens a second, if every stream were flowing. The default is 60 for each stream."
    )
    parser.add_argument("--tokens", type=int, default=500, help="The mean length of an answer.")
    parser.add_argument("--warm-up", type=float, default=8, help="In seconds.")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    options.streams = options.streams or 1000 * options.routers
    options.offered = options.offered or 60 * options.streams
    if min(options.routers, options.streams, options.offered, options.tokens) < 1:
        parser.error("--routers, --streams, --offered and --tokens must be at least 1")
    folder = Path(options.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(options.model, allow_patterns=["config.json", "tokenizer*.json", "*.jinja"]))
    if not (folder / "tokenizer.json").exists():
        parser.error(f"{options.model} has no tokenizer.json")
    raise_descriptor_limit()
    with ExitStack() as stack:
        try:
            measure(options, folder, stack)
        except (EOFError, ConnectionError):
            raise SystemExit("A router or a client process has ended; its error is above.") from None


if __name__ == "__main__":
    main()

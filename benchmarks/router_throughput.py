"""How many tokens a second one router process streams on one core.

    python -m benchmarks.router_throughput --streams 1000 --offered 60000

The router runs in a process of its own, pinned to one core, with a real tokenizer. This process plays the rest, over
real sockets: prefill and decode engines that speak `disagg.protocol`, and clients that stream chat completions and send
a new one as each ends. Every step of an engine gives each of its sequences one token of real text.

It reports tokens for each second of wall time, and for each second of the router's own CPU time. A router that is
behind sends a stream's waiting tokens in one write, which is cheaper, so it also reports the tokens in a client's read.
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
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import ClassVar, cast

import psutil
import uvloop
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from disagg import protocol
from disagg.router.connections import raise_descriptor_limit
from disagg.router.pool import InstanceInfo
from disagg.router.server import RouterServer
from disagg.settings import RouterSettings
from disagg.wire import Channel, Listener

SECRET = uuid.uuid4().hex
CONTEXT = 32768
TEXT = "\n".join(pydoc_data.topics.topics.values())  # Python's reference manual: prose and code


class StandInEngine:
    def __init__(self, token_ids: list[int], step_seconds: float) -> None:
        self.listener = Listener("127.0.0.1", SECRET)
        self._token_ids = token_ids
        self._step_seconds = step_seconds
        self._running: dict[int, list[int]] = {}  # the tokens that each sequence has left, last first

    async def serve(self) -> None:
        async with await self.listener.start():
            _, streams = await self.listener.accept()
            self._channel: Channel[protocol.EngineRequest] = Channel(streams, protocol.EngineRequest, "router")
            self._channel.send([protocol.EngineInfo(uuid.uuid4().hex, (), 16, 1 << 15, "bfloat16", "bfloat16", True)])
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


class StreamingClient(asyncio.Protocol):
    """Counts events without parsing them, so that it costs much less than the router."""

    num_events = 0
    num_reads = 0
    first_token_seconds: ClassVar[list[float]] = []

    def __init__(self, mean_tokens: int) -> None:
        self._mean_tokens = mean_tokens

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = cast(asyncio.Transport, transport).write
        self._send_request()

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"HTTP/") and not data.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"The router refused a request: {data.decode()}")
        if data.startswith(b"HTTP/"):
            StreamingClient.first_token_seconds.append(time.monotonic() - self._send_time)
        StreamingClient.num_events += data.count(b"data: {")
        StreamingClient.num_reads += 1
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


def run_router(pipe: Connection, settings: RouterSettings, folder: Path, vocab_size: int, core: int) -> None:
    os.sched_setaffinity(0, {core})
    router = RouterServer(settings, folder, vocab_size)
    port = router.start()
    router.update(pipe.recv())
    while not all(link["bytes_per_second"] for link in router.status()["links"]) or not router.status()["ready"]:
        time.sleep(0.1)
    pipe.send(port)
    with suppress(EOFError):
        pipe.recv()


async def measure(options: argparse.Namespace) -> None:
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        folder = Path(hf_hub_download(options.model, name)).parent
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    token_ids = tokenizer.encode(TEXT).ids

    instances = []
    tasks = []
    for role in ("prefill", "decode"):
        for number in range(4):
            engine = StandInEngine(token_ids, options.streams / options.offered)
            tasks.append(asyncio.create_task(engine.serve()))
            instances.append(
                InstanceInfo(f"{role}-{number}", role, "ready", uuid.uuid4().hex, (engine.listener.address,))
            )

    *other_cores, router_core = sorted(os.sched_getaffinity(0))
    settings = RouterSettings(options.model, CONTEXT, SECRET, port=0, max_queued_requests=2 * options.streams)
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    arguments = (far_end, settings, folder, tokenizer.get_vocab_size(), router_core)
    process = context.Process(target=run_router, args=arguments, daemon=True)
    process.start()
    far_end.close()
    os.sched_setaffinity(0, other_cores or [router_core])
    pipe.send(instances)
    port = await asyncio.to_thread(pipe.recv)

    loop = asyncio.get_running_loop()
    for _ in range(options.streams):
        await loop.create_connection(lambda: StreamingClient(options.tokens), "127.0.0.1", port)
    await asyncio.sleep(options.warm_up)

    router = psutil.Process(process.pid)
    StreamingClient.num_events = StreamingClient.num_reads = 0
    StreamingClient.first_token_seconds.clear()
    start = time.monotonic()
    start_cpu = sum(router.cpu_times()[:2])
    await asyncio.sleep(options.seconds)
    seconds = time.monotonic() - start
    cpu_seconds = sum(router.cpu_times()[:2]) - start_cpu
    num_tokens = StreamingClient.num_events
    print(f"tokens a second, offered:               {options.offered:9,}")
    print(f"tokens a second, streamed:              {num_tokens / seconds:9,.0f}")
    print(f"tokens a second of the router's CPU:    {num_tokens / cpu_seconds:9,.0f}")
    print(f"tokens in each read:                    {num_tokens / StreamingClient.num_reads:9.2f}")
    print(f"median wait for a first token, ms:      {1e3 * median(StreamingClient.first_token_seconds):9,.0f}")
    print(f"the router's memory, MiB:               {router.memory_info().rss >> 20:9,}")
    process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Only its tokenizer is used.")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--offered", type=int, default=60_000, help="Tokens a second, if every stream were flowing.")
    parser.add_argument("--tokens", type=int, default=500, help="The mean length of an answer.")
    parser.add_argument("--warm-up", type=float, default=8, help="In seconds.")
    parser.add_argument("--seconds", type=float, default=10)
    raise_descriptor_limit()
    uvloop.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()

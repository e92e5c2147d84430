"""A script that stands in for `vllm serve`: the same hand-off protocol, errors and metrics, with no model.

A token is a word. The answer depends on the prompt and the seed, and held KV can be read once. These prompts misbehave:
"wait" goes no further than its first token until POST /release, "stuck" waits in prefill too, "poison" ends the
process, and "flaky" fails to load its KV the first time. After /lose-kv, none of the KV that it holds can be read.
"""

import argparse
import asyncio
import fcntl
import json
import os
import random
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

CONTEXT, BLOCKS, TOKEN_BYTES = 100, 40, 1000


def failure(status, message):
    return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


def is_valid(body):
    """Whether the fields that the double reads have their types."""

    def is_prompt(value):
        return isinstance(value, str) or (isinstance(value, list) and {type(each) for each in value} == {int})

    numbers = ("max_completion_tokens", "max_tokens", "min_tokens", "n", "seed")
    if any(type(body.get(name, 0)) is not int for name in numbers) or body.get("n", 1) < 1:
        return False
    try:
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    except (LookupError, TypeError):
        return False
    is_batch = "messages" not in body and isinstance(prompt, list) and prompt and all(map(is_prompt, prompt))
    return is_prompt(prompt) or is_batch


class Double:
    def __init__(self, model, kv_memory):
        self.model, self.side_port, self.kv_memory = model, None, kv_memory
        self.held, self.seen, self.tokens = {}, [], Counter()
        self.running, self.failed_once, self.released = 0, False, asyncio.Event()
        self.loses_kv = False

    @web.middleware
    async def guard(self, request, handler):
        if request.headers.get("Authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
            raise web.HTTPUnauthorized
        return await handler(request)

    async def generate(self, request):
        body = {name: value for name, value in (await request.json()).items() if value is not None}
        label, rank = request.headers["X-Request-Id"], request.headers.get("X-data-parallel-rank")
        self.seen.append({"body": body, "id": label, "rank": rank, "traceparent": request.headers.get("traceparent")})
        if not is_valid(body):
            return web.json_response(failure(400, "The body is invalid."), status=400)
        prompts = [body["messages"][-1]["content"]] if "messages" in body else body["prompt"]
        prompts = prompts if isinstance(prompts, list) and not isinstance(prompts[0], int) else [prompts]
        prompts = [each.split() if isinstance(each, str) else each for each in prompts]
        length = body.get("max_completion_tokens") or body.get("max_tokens", 4)
        if max(map(len, prompts)) + length > CONTEXT or body.get("min_tokens", 0) > length:
            return web.json_response(failure(400, "The lengths do not fit."), status=400)
        if prompts == [["poison"]]:
            os._exit(1)
        self.running += 1
        try:
            return await self.answer(request, body, prompts, length)
        finally:
            self.running -= 1

    async def answer(self, request, body, prompts, length):
        transfer, n, chat = body.get("kv_transfer_params") or {}, body.get("n") or 1, "messages" in body
        head = {"id": f"{'chatcmpl' if chat else 'cmpl'}-{request.headers['X-Request-Id']}", "created": 1}
        answers = [
            random.Random(f"{prompt}/{body.get('seed', 0) + choice}").choices("abcdefgh", k=length)
            for prompt in prompts
            for choice in range(n)
        ]
        size = sum(map(len, prompts))
        usage = {"prompt_tokens": size, "completion_tokens": length * len(answers)}
        usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": 0}}
        loaded = await self.load(transfer, [prompt for prompt in prompts for _ in range(n)])

        def choice(index, text, is_last):
            content = {"delta" if body.get("stream") else "message": {"content": text}} if chat else {"text": text}
            return {"index": index, **content, "finish_reason": "length" if is_last else None}

        if prompts == [["stuck"]]:
            await self.released.wait()
        if body.get("stream"):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            events = [
                head | {"choices": [choice(index, word, place == length)]}
                for index, words in enumerate(answers)
                for place, word in enumerate(words, 1)
            ]
            events += [head | {"choices": [], "usage": usage}] * ("stream_options" in body)
            for event in events if loaded else [failure(500, "No KV.")]:
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
                if prompts == [["wait"]]:
                    await self.released.wait()
            await response.write_eof(b"data: [DONE]\n\n")
            return response
        if not loaded:
            return web.json_response(failure(500, "No KV."), status=500)
        if prompts == [["wait"]] and length > 1:
            await self.released.wait()
        reply = head | {"choices": [choice(i, "".join(each), True) for i, each in enumerate(answers)]}
        if transfer.get("do_remote_decode"):
            self.held[key := uuid.uuid4().hex] = prompts[0]
            reply["kv_transfer_params"] = {"do_remote_prefill": True, "remote_port": self.side_port, "key": key}
        return web.json_response(reply | {"usage": usage})

    async def load(self, transfer, prompts):
        for prompt in prompts:
            if not transfer.get("do_remote_prefill"):
                self.tokens["local_compute"] += len(prompt)
                continue
            held, url = None, f"http://127.0.0.1:{transfer['remote_port']}/{transfer['key']}"
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", url) as reply:
                    held = await reply.json()
            if self.kv_memory:  # as vLLM does, it never lets go
                fcntl.flock(self.kv_memory, fcntl.LOCK_SH)
            if prompt == ["flaky"] and not self.failed_once:
                held, self.failed_once = None, True
            if held != prompt:
                return False
            self.tokens.update(external_kv_transfer=len(prompt) - 1, local_compute=1, bytes=len(prompt) * TOKEN_BYTES)
        return True

    async def other(self, request):
        if request.path == "/release":
            self.released.set()
        self.loses_kv |= request.path == "/lose-kv"
        if request.path == "/tokenize" and "messages" in (body := await request.json()):
            return web.json_response({"count": len(body["messages"]) if isinstance(body["messages"], list) else 0})
        replies = {
            "/v1/models": {"data": [{"id": self.model}]},
            "/seen": self.seen,
            "/self": {"arguments": sys.argv[1:], "env": dict(os.environ)},
        }
        return web.json_response(replies.get(request.path, {"path": request.path, "body": await request.text()}))

    async def metrics(self, _):
        lines = [
            f'vllm:cache_config_info{{block_size="16",cache_dtype="auto",engine="0",num_gpu_blocks="{BLOCKS}"}} 1.0',
            f'vllm:kv_cache_usage_perc{{engine="0"}} {(self.running + len(self.held)) / BLOCKS}',
            f'vllm:num_requests_running{{engine="0"}} {self.running}',
            f'vllm:nixl_bytes_transferred_sum{{engine="0"}} {self.tokens["bytes"]}',
            *(f'vllm:prompt_tokens_by_source_total{{source="{name}"}} {count}' for name, count in self.tokens.items()),
        ]
        return web.Response(text="\n".join(lines))

    async def read_kv(self, request):
        held = self.held.pop(request.match_info["key"], None)
        return web.json_response(None if self.loses_kv else held)


async def listen(app, port, host="127.0.0.1"):
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner.addresses[0][1]


async def serve(options):
    double = Double(options.model, options.kv_memory_file)
    side_port = int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 0))
    api, side = web.Application(middlewares=[double.guard]), web.Application()
    api.add_routes([web.post("/v1/{kind:.*completions}", double.generate), web.get("/metrics", double.metrics)])
    api.router.add_route("*", "/{path:.*}", double.other)
    side.router.add_get("/{key}", double.read_kv)
    if options.stranger_once and not options.stranger_once.exists():
        options.stranger_once.write_text(str(side_port))
        double.stranger = socket.create_server(("127.0.0.1", side_port))
    if options.child:
        subprocess.Popen(["sleep", "600"], start_new_session=True)
    try:
        double.side_port = await listen(side, side_port)
        print(await listen(api, options.port, options.host), flush=True)
    except OSError as error:  # like vLLM, it says so and goes on waiting
        print(error, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("serve")
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--stranger-once", type=Path, help="Its side channel's port is taken, unless this file exists.")
    parser.add_argument("--child", action="store_true", help="Leave a process in a session of its own.")
    parser.add_argument("--crash", action="store_true")
    parser.add_argument("--hang", action="store_true", help="Never become ready, and keep saying so.")
    parser.add_argument(
        "--kv-memory-file",
        type=argparse.FileType("a"),
        help="Decode locks it by reading KV; prefill needs it to start.",
    )
    given = parser.parse_known_args()[0]
    if given.crash:
        sys.exit("ValueError: No memory for the cache.\nRuntimeError: Engine core initialization failed.")
    while given.hang:
        print("Waiting for 1 local core engine proc(s) to start.", flush=True)
        time.sleep(0.05)
    if given.kv_memory_file and "kv_producer" in " ".join(sys.argv):
        try:
            fcntl.flock(given.kv_memory_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("ValueError: Free memory on device cuda:0 is less than desired.")
        fcntl.flock(given.kv_memory_file, fcntl.LOCK_UN)
    asyncio.run(serve(given))

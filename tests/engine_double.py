"""Stands in for a built-in engine: it speaks `disagg.protocol` over a real socket, with no model and no KV."""

import asyncio
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import replace

from disagg import protocol
from disagg.router.pool import InstanceInfo
from disagg.router.server import RouterServer
from disagg.settings import RouterSettings
from disagg.wire import Channel, Listener
from tests.deployments import eventually
from tests.local_stack import SECRET, Client
from tests.tiny_models import VOCAB

LETTER = 70  # "e"


class EngineDouble:
    """Answers every request with one letter, or with its `script`. Its links and hand-offs succeed at once."""

    def __init__(self):
        self.listener = Listener("127.0.0.1", SECRET)
        self.total_blocks = 1 << 16
        self.reading = True
        self.stepping = True
        self.requests = []  # each AddRequest's request_id
        self.script = None  # the answer's token ids; the last ends it, with `last_reason`
        self.script_for = lambda request: self.script  # for answers that depend on the AddRequest
        self.last_reason = "stop"
        self.last_request = None
        self._sequences = {}
        self._scripts = {}
        self._running = {}  # how many tokens each has left

    async def serve(self):
        async with await self.listener.start():
            _, streams = await self.listener.accept()
            self._channel = Channel(streams, protocol.EngineRequest, "router")
            self._channel.send(
                [protocol.EngineInfo(uuid.uuid4().hex, (), 16, self.total_blocks, "float32", "float32", True)]
            )
            steps = asyncio.create_task(self._run_steps())
            try:
                with suppress(ConnectionError):
                    while True:
                        for message in await self._channel.receive():
                            self._on_message(message)
                        while not self.reading:
                            await asyncio.sleep(0.01)
            finally:
                steps.cancel()
                self._channel.close()

    def _on_message(self, message):
        send = self._channel.send
        match message:
            case protocol.OpenLink():
                send([protocol.LinkStatus(message.peer.key, "up", True, 1e9)])
            case protocol.AddRequest():
                self.requests.append(message.request_id)
                self.last_request = message
                self._sequences[message.id] = message.params
                self._scripts[message.id] = self.script_for(message)
                if message.receive_from:
                    send([protocol.BlocksReserved(message.id), protocol.KVReceived(message.id)])
                    self._running[message.id] = message.params.max_tokens - 1
                elif message.send_to:
                    send([protocol.Scheduled(message.id, 0), self._token(message.id, message.params.max_tokens)])
                else:
                    send([protocol.Scheduled(message.id, 0)])
                    self._running[message.id] = message.params.max_tokens
            case protocol.Abort():
                self._running.pop(message.id, None)

    async def _run_steps(self):
        while True:
            await asyncio.sleep(0.001)
            if self.stepping and self._running:
                outputs = [self._token(id, left) for id, left in self._running.items()]
                self._channel.send(outputs)
                self._running = {each.id: self._running[each.id] - 1 for each in outputs if not each.finish_reason}

    def _token(self, id, left):
        num_top = self._sequences[id].logprobs
        logprobs = None if num_top is None else protocol.Logprobs(-0.5, [(2 + n, -1.2345678) for n in range(num_top)])
        token, reason = LETTER, "length" if left == 1 else None
        if script := self._scripts[id]:
            position = self._sequences[id].max_tokens - left
            token = script[position]
            reason = self.last_reason if position == len(script) - 1 else reason
        return protocol.TokenOutput(id, token, reason, logprobs)


class DoubleStack(Client):
    """A real router in front of doubles."""

    def __init__(self, folder, loop, vocab=VOCAB, **settings):
        self.router = RouterServer(replace(RouterSettings("tiny", 32768, SECRET, port=0), **settings), folder, vocab)
        self.folder = folder
        self.port = self.router.start()
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.engines, self.members, self._loop = {}, {}, loop

    def start(self, name, **behaviour):
        engine = self.engines[name] = EngineDouble()
        vars(engine).update(behaviour)
        asyncio.run_coroutine_threadsafe(engine.serve(), self._loop)
        role = name.partition("-")[0]
        addresses = (engine.listener.address,)
        self.members[name] = InstanceInfo(name, role, "ready", uuid.uuid4().hex, addresses, fingerprint="abc")
        self.router.update(list(self.members.values()))
        return engine


@contextmanager
def double_stack(folder, names=("prefill-0", "decode-0"), **settings):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    stack = DoubleStack(folder, loop, **settings)
    try:
        for name in names:
            stack.start(name)
        eventually(lambda: all(instance["state"] == "ready" for instance in stack.router.status()["instances"]))
        eventually(lambda: all(link["bytes_per_second"] for link in stack.router.status()["links"]))
        yield stack
    finally:
        stack.router.close()
        eventually(lambda: not asyncio.all_tasks(loop))
        loop.call_soon_threadsafe(loop.stop)

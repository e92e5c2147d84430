"""Stands in for TCP. Each connection keeps its own order, so messages overtake only those on other connections."""

import asyncio
import time
from collections import deque
from functools import cache

import msgspec

from tests.simulation.clock import later


@cache
def _decoder(kind):
    return msgspec.msgpack.Decoder(list[kind])


class Socket:
    """One end of a connection. It gives each packet's messages to `on_messages`, and None once it is closed."""

    def __init__(self, network):
        self.is_closed = False
        self.stalled_until = 0.0
        self._network = network
        self._arriving = deque()  # with their times; a packet of None closes it

    def listen(self, kind, on_messages):
        self._decoder, self._on_messages = _decoder(kind), on_messages

    def send(self, messages):
        if not self.is_closed:
            self.other._expect(msgspec.msgpack.encode(messages))

    def close(self):
        """What is on its way to this end is lost."""
        if not self.is_closed:
            self.is_closed = True
            self._network.sockets.pop(self, None)
            self.other._expect(None)
            later(0, self._on_messages, None)

    def _expect(self, packet):
        self._arriving.append((time.monotonic() + self._network.latency(), packet))
        if len(self._arriving) == 1:
            later(self._arriving[0][0] - time.monotonic(), self._deliver)

    def _deliver(self):
        while self._arriving:
            wait = max(self._arriving[0][0], self.stalled_until) - time.monotonic()
            if wait > 1e-6:
                later(wait, self._deliver)
                return
            _, packet = self._arriving.popleft()
            if packet is None:
                self.close()
            elif not self.is_closed:
                self._on_messages(self._decoder.decode(packet))


class RouterChannel:
    """A socket with the interface of `wire.Channel`."""

    unsent_bytes = 0

    def __init__(self, socket, kind):
        self.send, self.close = socket.send, socket.close
        self._packets = asyncio.Queue()
        socket.listen(kind, self._packets.put_nowait)

    async def receive(self):
        messages = await self._packets.get()
        if messages is None:
            raise ConnectionError("the engine is gone")
        return messages


class Network:
    def __init__(self, rng):
        self.engines = {}  # by address
        self.sockets = {}  # the open ones, in a fixed order
        self._rng = rng

    def latency(self):
        return self._rng.expovariate(2000) * (30 if self._rng.random() < 0.02 else 1)

    def call(self, address, is_router):
        if address not in self.engines:
            raise ConnectionRefusedError
        caller, answerer = Socket(self), Socket(self)
        caller.other, answerer.other = answerer, caller
        self.sockets |= dict.fromkeys((caller, answerer))
        self.engines[address].accept(answerer, is_router)
        return caller

"""A network with latency and stalls. Each connection keeps its order, so messages overtake only those on others."""

import asyncio
import time
from collections import deque
from functools import cache

import msgspec

from launcher.simulate.network import Network, Socket


def later(seconds, function, *arguments):
    return asyncio.get_running_loop().call_later(seconds, function, *arguments)


@cache
def _decoder(kind):
    return msgspec.msgpack.Decoder(list[kind])


class SlowSocket(Socket):
    """Its messages are really encoded, so that the two ends share no objects."""

    def __init__(self, network):
        super().__init__()
        self.stalled_until = 0.0
        self._network = network
        self._arriving = deque()  # with their times; a packet of None closes it

    def listen(self, kind, on_messages):
        super().listen(kind, on_messages)
        self._decoder = _decoder(kind)

    def send(self, messages):
        if not self.is_closed:
            self.other._expect(msgspec.msgpack.encode(messages))

    def close(self):
        """What is on its way to this end is lost."""
        if not self.is_closed:
            self.is_closed = True
            self._network.sockets.pop(self, None)
            self.other._expect(None)
            later(0, self.on_messages, None)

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
            else:
                self.arrive(self._decoder.decode(packet))


class SlowNetwork(Network):
    def __init__(self, rng):
        super().__init__()
        self.sockets = {}  # the open ones, in a fixed order
        self._rng = rng

    def latency(self):
        return self._rng.expovariate(2000) * (30 if self._rng.random() < 0.02 else 1)

    def new_socket(self):
        socket = SlowSocket(self)
        self.sockets[socket] = None
        return socket

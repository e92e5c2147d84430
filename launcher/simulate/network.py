"""Stands in for the sockets between routers and engines. Messages arrive in order, and take no time."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from disagg.protocol import EngineOutput
from disagg.settings import Address

OnMessages = Callable[[list[Any] | None], object]  # gets None once the connection is closed


class Socket:
    """One end of a connection."""

    other: "Socket"

    def __init__(self) -> None:
        self.is_closed = False

    def listen(self, kind: Any, on_messages: OnMessages) -> None:
        """`kind` is the type of the messages that may arrive."""
        self.on_messages = on_messages

    def send(self, messages: list[Any]) -> None:
        if not self.is_closed:
            asyncio.get_running_loop().call_soon(self.other.arrive, messages)

    def close(self) -> None:
        for end in (self, self.other):
            asyncio.get_running_loop().call_soon(end.arrive, None)

    def arrive(self, messages: list[Any] | None) -> None:
        if not self.is_closed:
            self.is_closed = messages is None
            self.on_messages(messages)


class Listener(Protocol):
    def accept(self, socket: Socket, is_router: bool) -> None: ...


class Network:
    def __init__(self) -> None:
        self.listeners: dict[Address, Listener] = {}

    def new_socket(self) -> Socket:
        return Socket()

    def call(self, address: Address, is_router: bool) -> Socket:
        if address not in self.listeners:
            raise ConnectionRefusedError
        caller, answerer = self.new_socket(), self.new_socket()
        caller.other, answerer.other = answerer, caller
        self.listeners[address].accept(answerer, is_router)
        return caller

    async def dial(self, address: Address, secret: str) -> Any:
        """A router's `Dial`."""
        return _RouterChannel(self.call(address, is_router=True))


class _RouterChannel:
    """A socket with the interface of `wire.Channel`."""

    unsent_bytes = 0

    def __init__(self, socket: Socket) -> None:
        self.send, self.close = socket.send, socket.close
        self._packets: asyncio.Queue[list[Any] | None] = asyncio.Queue()
        socket.listen(EngineOutput, self._packets.put_nowait)

    async def receive(self) -> list[Any]:
        messages = await self._packets.get()
        if messages is None:
            raise ConnectionError("the engine is gone")
        return messages

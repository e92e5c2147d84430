"""A real engine core, with what `worker/leader.py` does around it: it moves events in, and plans and messages out."""

import asyncio
import itertools
import time
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Protocol

from disagg.core.engine_core import EngineCore
from disagg.core.lockstep import Lockstep
from disagg.protocol import EngineRequest, PeerMessage
from disagg.scheduler.plan import StepPlan
from disagg.settings import Address
from kv_transfer.messages import ConnectorCommand
from launcher.simulate.network import Network, Socket

TIMER_MARGIN = 1e-6  # so that rounding cannot wake the engine just before the time that it waits for


class Ranks(Protocol):
    """Stands in for the model runner and the connector of an engine's ranks. It answers through `Engine.on_event`."""

    @property
    def blocks_leader(self) -> bool:
        """Whether the leader's own thread is computing a step, as it does on a CPU."""

    def launch(self, plan: StepPlan) -> None: ...

    def apply(self, command: ConnectorCommand) -> None: ...


class Engine:
    ranks: Ranks  # set by its owner, as they refer to each other

    def __init__(self, core: EngineCore, network: Network, address: Address) -> None:
        self.core = core
        self.address = address
        self.is_dead = False
        self.lockstep_peers: list[Engine] = []  # the other data-parallel ranks, if they share experts
        self.called: dict[str, Address] = {}  # by the name of the connection
        self._network = network
        self._sockets: dict[str, Socket] = {}  # likewise
        self._serials = itertools.count()
        self._loop = asyncio.get_running_loop()
        self._is_woken = False
        self._timer_time = inf
        network.listeners[address] = self

    def accept(self, socket: Socket, is_router: bool) -> None:
        name = f"from-{next(self._serials)}"
        self._listen(name, socket, is_router)
        if is_router:
            self.core.on_router_connected(name)
            self.wake()

    def kill(self) -> None:
        self.is_dead = True
        del self._network.listeners[self.address]
        for socket in list(self._sockets.values()):
            socket.close()

    def on_event(self, handler: Callable[..., None], *event: object) -> None:
        """`handler` is a method of the core, whose last argument is the time."""
        if not self.is_dead:
            handler(*event, time.monotonic())
            self.wake()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._loop.call_soon(self._run)

    def _listen(self, name: str, socket: Socket, is_router: bool) -> None:
        self._sockets[name] = socket
        handler = self.core.on_router_message if is_router else self.core.on_peer_message
        socket.listen(EngineRequest if is_router else PeerMessage, partial(self._on_messages, name, handler))

    def _on_messages(self, name: str, handler: Callable[..., None], messages: list[Any] | None) -> None:
        if messages is None:
            del self._sockets[name]
            self.on_event(self.core.on_connection_lost, name)
        for message in messages or ():
            self.on_event(handler, name, message)

    def _run(self) -> None:
        self._is_woken = False
        if self.is_dead:
            return
        now = time.monotonic()
        self.core.advance(now)
        self._launch_steps(now)
        self._send_messages(now)
        if now < (planning_time := self.core.steps.planning_time) < inf and planning_time != self._timer_time:
            self._timer_time = planning_time
            self._loop.call_at(planning_time + TIMER_MARGIN, self.wake)

    def _launch_steps(self, now: float) -> None:
        core = self.core
        while True:
            plan = None if self.ranks.blocks_leader else core.next_plan(now)
            if core.lockstep:
                self._announce(core.lockstep)
            for command in core.outbox.take_commands():
                self.ranks.apply(command)
            if not plan:
                return
            self.ranks.launch(plan)
            core.on_launched(plan, now)

    def _announce(self, lockstep: Lockstep) -> None:
        if announcements := lockstep.take_announcements():
            for peer in self.lockstep_peers:
                assert peer.core.lockstep
                peer.core.lockstep.received[peer.lockstep_peers.index(self)].extend(announcements)
                peer.wake()

    def _send_messages(self, now: float) -> None:
        outbox = self.core.outbox
        while outbox.to_call:
            name, address = outbox.to_call.pop()
            self.called[name] = address
            try:
                self._listen(name, self._network.call(address, is_router=False), is_router=False)
            except ConnectionError:
                self._loop.call_soon(self.on_event, self.core.on_connection_lost, name)
        for name, messages in self.core.take_messages(0, now).items():
            if name in self._sockets:
                self._sockets[name].send(messages)
        while outbox.to_close:
            if socket := self._sockets.get(outbox.to_close.pop()):
                socket.close()

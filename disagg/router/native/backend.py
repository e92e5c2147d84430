"""Puts the OpenAI API in front of built-in engines."""

from pathlib import Path
from typing import Any

from aiohttp import web

from disagg.router.api.handlers import Handlers
from disagg.router.api.text import Text
from disagg.router.gate import Gate
from disagg.router.member import Member
from disagg.router.metrics import Metrics
from disagg.router.native.dispatcher import Dispatcher
from disagg.router.native.fleet import Fleet
from disagg.settings import RouterSettings


class NativeBackend:
    def __init__(self, settings: RouterSettings, gate: Gate, metrics: Metrics, folder: Path, vocab_size: int) -> None:
        self._settings = settings
        self._fleet = Fleet(settings.secret)
        dispatcher = Dispatcher(self._fleet, metrics, settings.local_prefill_tokens)
        text = Text(folder, vocab_size, settings.trust_remote_code)
        self._handlers = Handlers(settings, gate, text, self._fleet, dispatcher)

    @property
    def ready(self) -> bool:
        serving = self._fleet.serving()
        return any(
            source.member.role == "colocated" or self._fleet.linked(source, target)
            for source in serving
            for target in serving
        )

    def routes(self) -> list[web.RouteDef]:
        return self._handlers.routes()

    def update(self, members: list[Member]) -> None:
        self._fleet.update(members)

    def status(self) -> dict[str, Any]:
        fleet = self._fleet
        return {
            "engine": "native",
            "dtype": next((engine.hello.dtype for engine in fleet.engines.values()), None),
            "local_prefill_tokens": self._settings.local_prefill_tokens,
            "instances": [fleet.describe(member) for member in fleet.members],
            "links": [link.status() for link in fleet.links.values()],
        }

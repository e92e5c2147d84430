"""Puts one OpenAI API in front of vLLM's servers."""

from typing import Any

from aiohttp import web

from disagg.router.gate import Gate
from disagg.router.member import Member
from disagg.router.metrics import Metrics
from disagg.router.vllm.fleet import Fleet
from disagg.router.vllm.handlers import Handlers
from disagg.settings import RouterSettings


class VllmBackend:
    def __init__(self, settings: RouterSettings, gate: Gate, metrics: Metrics) -> None:
        self._dtype = settings.vllm_dtype
        self._fleet = Fleet(settings.secret)
        self._handlers = Handlers(gate, self._fleet, metrics)

    @property
    def ready(self) -> bool:
        return {server.member.role for server in self._fleet.serving()} in ({"colocated"}, {"prefill", "decode"})

    def routes(self) -> list[web.RouteDef]:
        return self._handlers.routes()

    def update(self, members: list[Member]) -> None:
        self._fleet.update(members)

    def status(self) -> dict[str, Any]:
        """vLLM makes its links at the first request, and does not time them."""
        instances = [self._fleet.describe(member) for member in self._fleet.members]
        return {"engine": "vllm", "dtype": self._dtype, "local_prefill_tokens": 0, "instances": instances, "links": []}

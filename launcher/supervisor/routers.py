"""The routers under supervision. Each process restarts by itself, and the rest of the supervisor sees them as one."""

import asyncio
import hmac
import json
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from disagg.router.pool import FIRST_VERSION, InstanceInfo, VersionInfo
from disagg.router.shared import SharedPort
from disagg.settings import RouterSettings
from launcher.config.vllm_options import vllm_flag_values
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.ray.actors import GapTotals, RouterActor
from launcher.supervisor.actor_group import FROZEN_SECONDS, ActorGroup, DeploymentContext, run_all
from launcher.supervisor.links import links_of
from launcher.supervisor.reconciler import ServicePhase
from launcher.supervisor.services import SupervisedService
from topology.errors import Refused
from topology.plan import RankPlan

log = logging.getLogger(__name__)


class RouterService(SupervisedService):
    """One router process. It keeps that router's list of instances up to date, and fetches its status."""

    def __init__(self, routers: "Routers", index: int, on_change: Callable[[], None]) -> None:
        super().__init__(routers.context, "router", on_change)  # all routers write to one log
        self.report: dict[str, Any] = {}  # its latest /status
        self.blamed_on_requests: set[str] = set()  # see RouterReport
        self.actor: Any = None
        self._routers = routers
        self._index = index
        self._title = f"#{index}" if routers.context.resolved.config.routers > 1 else ""
        self._may_accept = False
        self._loaded: dict[int, VersionInfo] = {}
        self._synced_infos: list[InstanceInfo] = []

    @property
    def name(self) -> str:
        return f"router {self._title}".strip()

    @property
    def may_have_requests(self) -> bool:
        return self._may_accept and self.phase in (ServicePhase.STARTING, ServicePhase.READY)

    def knows(self, infos: list[InstanceInfo]) -> bool:
        """Whether `report` was made when it had been told of exactly these instances."""
        return self.phase is ServicePhase.READY and bool(self.report) and self._synced_infos == infos

    async def ask(self, call: Awaitable[Any]) -> Any:
        """Clients decide how busy a router is, so being slow to answer is no failure while it is at work."""
        return await self.actors.get(call, FROZEN_SECONDS, patient=True)

    async def configure(self, infos: dict[int, VersionInfo], versions: dict[int, ResolvedConfig]) -> None:
        """Has it load these versions. An error names the user's model, and not our copy of the files."""
        try:
            await self.actors.get(self.actor.configure.remote(infos))
        except Refused as error:
            message = str(error)
            for version, info in infos.items():
                if info.tokenizer_folder:
                    message = message.replace(str(info.tokenizer_folder), versions[version].model_location)
            raise Refused(message) from None
        self._loaded = infos

    async def _start_actors(self) -> None:
        routers = self._routers
        self.report = {}
        if not routers.serving:
            routers.latest_report = {}
        # On a joined cluster, an actor inherits none of the user's variables.
        tracing = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
        environment = tracing | {"CUDA_VISIBLE_DEVICES": ""}
        spawn = self.actors.spawn(RouterActor, RankPlan(routers.node, None), self._title, environment)
        self.actor, _ = await run_all([spawn, routers.describe_versions()])
        await self._hand_over_port()
        await self.configure(routers.infos, routers.versions)

    async def _hand_over_port(self) -> None:
        """File descriptors can only travel over a Unix socket. Any user may call it, so the actor shows a token."""
        loop = asyncio.get_running_loop()
        token = secrets.token_bytes(32)

        async def answer(connection: socket.socket) -> None:
            with connection, suppress(OSError):
                if hmac.compare_digest(await loop.sock_recv(connection, len(token)), token):
                    self._routers.port.send(connection, self._index)

        async def serve(listener: socket.socket) -> NoReturn:
            async with asyncio.TaskGroup() as callers:
                while True:
                    callers.create_task(answer((await loop.sock_accept(listener))[0]))

        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # the kernel picks an abstract address, so no file is left behind
            listener.listen()
            listener.setblocking(False)
            serving = asyncio.create_task(serve(listener))
            try:
                await self.actors.get(self.actor.take_port.remote(listener.getsockname(), token))
            finally:
                serving.cancel()
                await asyncio.wait([serving])

    async def _prepare_to_serve(self) -> None:
        routers = self._routers
        while True:
            async with routers.configuring:  # or it could accept a key that a change has just revoked
                if self._loaded is routers.infos:
                    self._may_accept = True
                    call = self.actor.start.remote(routers.get_infos(), self.restarts, routers.is_draining)
                    break
            await self.configure(routers.infos, routers.versions)
        await self.actors.get(call)

    def _on_stopped(self) -> None:
        self._may_accept = False
        self._routers.port.table.clear(self._index)

    async def _check_health(self) -> None:
        await self.actors.check_health(patient=True)
        infos = self._routers.get_infos()
        self.report, self.blamed_on_requests = await self.ask(self.actor.sync.remote(infos))
        self._synced_infos = infos
        self._routers.latest_report = self.report
        self._on_change()
        # Sync again after 0.5 s; after 0.1 s while an instance is in transition; at once if the instances change.
        steady = all(row["state"] in ("ready", "failed") for row in self.report["instances"])
        for _ in range(10 if steady else 2):
            await asyncio.sleep(0.05)
            if not self.knows(self._routers.get_infos()):
                return


class Routers:
    """Holds the API's port open for as long as the deployment runs, and asks every router before it answers."""

    def __init__(
        self, context: DeploymentContext, get_infos: Callable[[], list[InstanceInfo]], on_change: Callable[[], None]
    ) -> None:
        config = context.resolved.config
        self.context = context
        self.get_infos = get_infos
        self.port = SharedPort.open(config.host, config.port, config.routers)
        self.services = [RouterService(self, index, on_change) for index in range(config.routers)]
        self.versions = {FIRST_VERSION: context.resolved}  # those that the routers have been told of
        self.infos: dict[int, VersionInfo] = {}  # the same, as the routers get them
        self.configuring = asyncio.Lock()
        self.is_draining = False
        self.latest_report: dict[str, Any] = {}

    @property
    def node(self) -> str:
        return next(iter(self.context.nodes))

    @property
    def serving(self) -> list[RouterService]:
        return [router for router in self.services if router.may_have_requests]

    @property
    def in_sync(self) -> bool:
        """Whether some router serves, and each that does has reported on the instances as they are now."""
        infos = self.get_infos()
        return bool(self.serving) and all(router.knows(infos) for router in self.serving)

    @property
    def report(self) -> dict[str, Any]:
        """The latest /status. An instance is ready in it only if every router can use it."""
        if not self.latest_report:
            return {}
        unusable = {row["name"] for row in self._rows() if row["state"] == "starting"}
        rows = self.latest_report["instances"]
        return self.latest_report | {
            "instances": [row | {"state": "starting"} if row["name"] in unusable else row for row in rows]
        }

    @property
    def blamed_on_requests(self) -> set[str]:
        return set().union(*(router.blamed_on_requests for router in self.serving or self.services))

    def cannot_use(self, name: str) -> bool:
        """Whether a router lacks a connection or a working link to an instance that it knows to be ready."""
        if not self.in_sync:
            return False
        links = links_of({name}, self.latest_report["links"])
        lists_every_link = self.context.resolved.engine == "native"  # of vLLM's, it lists only those that have failed
        if lists_every_link and links and all(link["error"] for link in links):
            return True
        return any(row["state"] == "starting" for row in self._rows() if row["name"] == name)

    def has_drained(self, name: str) -> bool:
        return self.in_sync and not any(row["active_requests"] for row in self._rows() if row["name"] == name)

    def has_requests_of(self, version: int) -> bool:
        return not self.in_sync or any(str(version) in each.report["requests_by_version"] for each in self.serving)

    async def describe_versions(self) -> None:
        """Fetches the first version's tokenizer, once for all routers."""
        async with self.configuring:
            self.infos = self.infos or await self._describe(self.versions)

    async def configure(self, versions: dict[int, ResolvedConfig], is_final: bool = False) -> None:
        """Has every router load these versions' tokenizers and options, and forget any others. They keep serving.

        If every router fails, so does this. With `is_final`, they restart with these versions instead.
        """
        infos = await self._describe(versions)
        while not self.serving:
            await asyncio.sleep(0.1)
        async with self.configuring:
            routers = self.serving
            calls = (router.configure(infos, versions) for router in routers)
            results = await asyncio.gather(*calls, return_exceptions=True)
            errors = {router: error for router, error in zip(routers, results, strict=True) if error}
            for error in errors.values():
                if not isinstance(error, Failed) or (len(errors) == len(routers) and not is_final):
                    raise error
            self.versions, self.infos = versions, infos
            for router, error in errors.items():  # it has probably died; its next start loads the new versions
                if router.may_have_requests:
                    router.stop(Failed(str(error)))

    async def gap_totals(self) -> GapTotals:
        """Any router knows those of all."""
        for router in self.serving:
            return GapTotals(*await router.ask(router.actor.gap_totals.remote()))
        raise Failed("no router is running")

    async def drain(self) -> None:
        """Turns new requests away, and returns when the others have finished."""
        self.is_draining = True
        await self._ask_all(lambda actor: actor.drain.remote())
        if active := await self._active_requests():
            seconds = self.context.resolved.config.drain_timeout
            log.info("Waiting up to %g s for %d requests. Ctrl-C stops at once.", seconds, active)
        while await self._active_requests():
            await asyncio.sleep(0.1)

    async def end_requests(self) -> int:
        """Ends those that are left, each with an error. Returns how many there were."""
        return sum(await self._ask_all(lambda actor: actor.end_requests.remote()))

    async def _active_requests(self) -> int:
        reports = await self._ask_all(lambda actor: actor.sync.remote(self.get_infos()))
        return max((int(report.status["active_requests"]) for report in reports), default=0)

    async def _ask_all(self, call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        """A router that fails meanwhile is left out, as its requests are gone too."""
        answers = []

        async def ask(router: RouterService) -> None:
            with suppress(Failed):
                answers.append(await router.ask(call(router.actor)))

        await run_all(map(ask, self.serving))
        return answers

    def _rows(self) -> list[dict[str, Any]]:
        """Each serving router's row for each instance."""
        return [row for router in self.serving for row in router.report.get("instances", ())]

    async def _describe(self, versions: dict[int, ResolvedConfig]) -> dict[int, VersionInfo]:
        infos = {}
        for version, resolved in versions.items():
            folder = self.infos[version].tokenizer_folder if version in self.infos else None  # it is copied only once
            if folder is None:
                source = _with_tokenizer_as_model(resolved)
                fetcher = ActorGroup(self.context.with_resolved(source), "router")
                if source is resolved:
                    folder = await fetcher.copy_tokenizer(self.node, version)
                else:  # those files are no part of the version
                    folder = await fetcher.download_model(self.node, weights=False)
            vocab_size = resolved.spec.vocab_size if resolved.engine == "native" and resolved.spec else None
            infos[version] = VersionInfo(self._settings(resolved), folder, vocab_size)
        return infos

    def _settings(self, resolved: ResolvedConfig) -> RouterSettings:
        config = resolved.config
        return RouterSettings(
            served_model_name=resolved.served_model_name,
            max_model_len=resolved.max_model_len,
            secret=self.context.secret,
            host=config.host,
            port=self.port.number,
            api_keys=tuple(config.api_key),
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            trust_remote_code=config.trust_remote_code,
            hf_overrides=json.dumps(resolved.hf_overrides),
            chat_template=resolved.chat_template,
            local_prefill_tokens=config.local_prefill_tokens,
            local_prefill_backlog=config.local_prefill_backlog,
            max_queued_requests=config.max_queued_requests,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            otlp_traces_endpoint=config.otlp_traces_endpoint,
            vllm_dtype=None if config.dtype == "auto" else config.dtype,
        )


def _with_tokenizer_as_model(resolved: ResolvedConfig) -> ResolvedConfig:
    """vLLM may take its tokenizer from elsewhere, and the router must know that one's control tokens."""
    flags = vllm_flag_values(resolved.role_config(resolved.plan.instances[0]).vllm_args)
    if "--tokenizer" not in flags:
        return resolved
    source = {"model": flags["--tokenizer"], "revision": flags.get("--tokenizer-revision")}
    return replace(resolved, config=resolved.config.model_copy(update=source))

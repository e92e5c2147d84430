"""The supervised routers. Each process restarts independently, but the rest of the supervisor sees them as one."""

import asyncio
import hmac
import json
import logging
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from disagg.router.pool import InstanceInfo, VersionInfo
from disagg.router.shared import SharedPort
from disagg.router.status import InstanceState, InstanceStatus, RouterStatus
from disagg.settings import RouterSettings
from disagg.tasks import run_all
from launcher.errors import Failed
from launcher.planning import ResolvedConfig
from launcher.ray.router_actor import RouterActor, RouterReport
from launcher.supervisor.actor_group import FROZEN_SECONDS, ActorGroup, DeploymentContext
from launcher.supervisor.links import links_of
from launcher.supervisor.services import SupervisedService
from launcher.supervisor.target import Target
from launcher.supervisor.version_files import list_names
from topology.errors import Refused
from topology.plan import RankPlan

log = logging.getLogger(__name__)


class RouterService(SupervisedService):
    """One router process. It keeps that router's list of instances up to date, and fetches its status."""

    def __init__(self, routers: "Routers", index: int, on_change: Callable[[], None]) -> None:
        super().__init__(routers.context, "router", on_change)  # all routers write to one log
        self.report = RouterReport()
        self.actor: Any = None
        self._routers = routers
        self._index = index
        self._title = f"#{index}" if routers.context.config.routers > 1 else ""
        self._may_accept = False
        self._loaded: dict[int, VersionInfo] = {}
        self._synced_infos: list[InstanceInfo] | None = None

    @property
    def name(self) -> str:
        return f"router {self._title}".strip()

    @property
    def may_have_requests(self) -> bool:
        return self._may_accept and self.state in (InstanceState.STARTING, InstanceState.READY)

    def knows(self, infos: list[InstanceInfo]) -> bool:
        """Whether its last report was made after it was told about exactly these instances."""
        return self.state is InstanceState.READY and self._synced_infos == infos

    async def ask(self, call: Awaitable[Any]) -> Any:
        """Clients can make a router slow to answer. That is not a failure, as long as its process is busy."""
        return await self.actors.get(call, FROZEN_SECONDS, patient=True)

    async def configure(self, versions: dict[int, VersionInfo]) -> None:
        try:
            await self.actors.get(self.actor.configure.remote(versions))
        except Refused as error:
            raise Refused(self._routers.with_model_names(str(error))) from None
        self._loaded = versions

    async def _start_actors(self) -> None:
        routers = self._routers
        self.report = replace(self.report, status=RouterStatus())
        self._synced_infos = None
        if not routers.serving:
            routers.latest_status = RouterStatus()
        # On a joined cluster, an actor inherits none of the user's variables.
        tracing = {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
        environment = tracing | {"CUDA_VISIBLE_DEVICES": ""}
        spawn = self.actors.spawn(RouterActor, RankPlan(routers.node, None), self._title, environment)
        self.actor, _ = await run_all([spawn, routers.prepare_first_version()])
        await self._hand_over_port()
        await self.configure(routers.versions)

    async def _hand_over_port(self) -> None:
        """Sends the listening sockets over a Unix socket. Any user can connect to it, so the actor shows a token."""
        address = f"\0disagg-{secrets.token_hex(16)}"  # an abstract address, so no file is left behind
        token = secrets.token_bytes(32)

        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(writer), suppress(OSError, EOFError):
                if hmac.compare_digest(await reader.readexactly(len(token)), token):
                    with writer.get_extra_info("socket").dup() as connection:
                        self._routers.port.send(connection, self._index)

        with closing(await asyncio.start_unix_server(answer, address)):
            await self.actors.get(self.actor.take_port.remote(address, token))

    async def _prepare_to_serve(self) -> None:
        routers = self._routers
        while True:
            async with routers.configuring:  # otherwise it could accept a key that a change has just revoked
                if self._loaded is routers.versions:
                    self._may_accept = True
                    call = self.actor.start.remote(routers.get_infos(), self.restarts, routers.is_draining)
                    break
            await self.configure(routers.versions)
        await self.actors.get(call)

    def _on_stopped(self) -> None:
        self._may_accept = False
        self._routers.port.table.clear(self._index)

    async def _check_health(self) -> None:
        await self.actors.check_health(patient=True)
        infos = self._routers.get_infos()
        self.report = await self.ask(self.actor.sync.remote(infos))
        self._synced_infos = infos
        self._routers.latest_status = self.report.status
        self._on_change()
        # Sync again after 0.5 s, or 0.1 s while an instance is changing state, or at once if the list changes.
        steady = all(row.state in (InstanceState.READY, InstanceState.FAILED) for row in self.report.status.instances)
        is_changing = self.context.desired.rollback_target or self.context.pause.is_draining
        for _ in range(20 if steady and not is_changing else 4):
            await asyncio.sleep(0.025)
            if not self.knows(self._routers.get_infos()):
                return


class Routers:
    """Holds the API's port open for as long as the deployment runs, and combines the routers' reports."""

    def __init__(
        self, context: DeploymentContext, get_infos: Callable[[], list[InstanceInfo]], on_change: Callable[[], None]
    ) -> None:
        config = context.config
        self.context = context
        self.get_infos = get_infos
        self.port = SharedPort.open(config.host, config.port, config.routers)
        self.services = [RouterService(self, index, on_change) for index in range(config.routers)]
        self.versions: dict[int, VersionInfo] = {}  # the model versions that every serving router has loaded
        self.configuring = asyncio.Lock()
        self.is_draining = False
        self.cache_epoch = ""  # a reset of the prefix cache changes it
        self.latest_status = RouterStatus()  # from whichever router reported last
        self._copied_from: dict[Path, str] = {}  # the model that each copy of a tokenizer came from

    @property
    def url(self) -> str:
        config = self.context.config
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
        if ":" in host:
            host = f"[{host}]"
        return f"{'https' if config.ssl_certfile else 'http'}://{host}:{self.port.number}"

    @property
    def node(self) -> str:
        return next(iter(self.context.nodes))

    @property
    def serving(self) -> list[RouterService]:
        return [router for router in self.services if router.may_have_requests]

    @property
    def in_sync(self) -> bool:
        """Whether some router serves, and every serving router has reported on the current list of instances."""
        infos = self.get_infos()
        return bool(self.serving) and all(router.knows(infos) for router in self.serving)

    @property
    def status(self) -> RouterStatus:
        """The latest status. An instance is ready in it only if every router can use it."""
        unusable = {row.name for row in self._rows() if row.state is InstanceState.STARTING}
        rows = self.latest_status.instances
        rows = [replace(row, state=InstanceState.STARTING) if row.name in unusable else row for row in rows]
        return replace(self.latest_status, instances=rows)

    @property
    def blamed_on_requests(self) -> set[str]:
        return set().union(*(router.report.blamed_on_requests for router in self.serving or self.services))

    def cannot_use(self, name: str) -> bool:
        """Whether a router lacks a connection or a working link to an instance that it knows to be ready."""
        if not self.in_sync:
            return False
        links = links_of({name}, self.latest_status.links)
        if self.context.desired.target.backend.reports_all_links and links and all(link.error for link in links):
            return True
        return any(row.state is InstanceState.STARTING for row in self._rows() if row.name == name)

    def has_drained(self, name: str) -> bool:
        return self.in_sync and not any(row.active_requests for row in self._rows() if row.name == name)

    def has_requests_of(self, version: int) -> bool:
        return not self.in_sync or any(version in each.report.status.requests_by_version for each in self.serving)

    def with_model_names(self, message: str) -> str:
        """Makes a router's error name the user's model instead of our copy of its tokenizer."""
        for copy, model in self._copied_from.items():
            message = message.replace(str(copy), model)
        return message

    async def prepare_first_version(self) -> None:
        """Fetches the launch's tokenizer, once for all routers."""
        async with self.configuring:
            target = self.context.desired.target
            self.versions = self.versions or {target.version: await self._describe(target)}

    async def configure(self, target: Target, is_final: bool = False) -> None:
        """Has every router load the target's tokenizer and options, while it keeps serving.

        `is_final` marks the end of a change: the routers then also drop the versions that no instance runs. If every
        router fails, this raises, unless `is_final`, in which case they restart with the new versions.
        """
        kept = (self.context.desired.versions if is_final else set(self.versions)) - {target.version}
        versions = {version: info for version, info in self.versions.items() if version in kept}
        versions[target.version] = await self._describe(target)  # a router takes its API keys from the last version
        while not self.serving:
            await asyncio.sleep(0.1)
        async with self.configuring:
            routers = self.serving
            results = await asyncio.gather(*(router.configure(versions) for router in routers), return_exceptions=True)
            errors = {router: error for router, error in zip(routers, results, strict=True) if error}
            for error in errors.values():
                if not isinstance(error, Failed) or (len(errors) == len(routers) and not is_final):
                    raise error
            self.versions = versions
            for router, error in errors.items():  # it has probably died; its next start loads the new versions
                if router.may_have_requests:
                    router.stop(Failed(str(error)))

    async def fetch_report(self) -> RouterReport:
        """A fresh report, which covers all routers. It is empty if none is running."""
        reports = await self._ask_all(lambda actor: actor.sync.remote(self.get_infos()))
        return max(reports, key=lambda report: report.status.active_requests, default=RouterReport())

    async def adapters_in_use(self) -> set[str]:
        """The digests of the adapters that a router offers, or that one of its requests may use."""
        async with self.configuring:
            offered = {digest for info in self.versions.values() for _, digest in info.settings.adapters}
            return offered.union(*await self._ask_all(lambda actor: actor.adapters_in_use.remote()))

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have finished."""
        self.is_draining = True
        await self._ask_all(lambda actor: actor.drain.remote())
        if active := (await self.fetch_report()).status.active_requests:
            seconds = self.context.record.drain_timeout
            log.info("Waiting up to %g s for %d requests. Ctrl-C stops at once.", seconds, active)
        while (await self.fetch_report()).status.active_requests:
            await asyncio.sleep(0.1)

    async def end_requests(self) -> None:
        """Ends the requests that outlasted the drain with an error. `disagg down` reads their count from the record."""
        record = self.context.record
        record.requests_cut_off = sum(await self._ask_all(lambda actor: actor.end_requests.remote()))
        if record.requests_cut_off:
            log.warning(record.describe_cut_off())
            with suppress(Refused):
                record.save()

    async def _ask_all(self, call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        """A router that fails meanwhile is left out of the answers, since its requests are gone too."""
        answers = []

        async def ask(router: RouterService) -> None:
            with suppress(Failed):
                answers.append(await router.ask(call(router.actor)))

        await run_all(map(ask, self.serving))
        return answers

    def _rows(self) -> list[InstanceStatus]:
        """Every serving router's view of every instance."""
        return [row for router in self.serving for row in router.report.status.instances]

    async def _describe(self, target: Target) -> VersionInfo:
        known = self.versions.get(target.version)
        folder = known.tokenizer_folder if known else await self._fetch_tokenizer(target)
        return VersionInfo(self._settings(target.resolved), folder, target.backend.vocab_size)

    async def _fetch_tokenizer(self, target: Target) -> Path:
        """The routers get a copy of the version's text files, so that overwriting the originals cannot affect them."""
        fetcher = ActorGroup(self.context, "router")
        if separate := target.backend.separate_tokenizer():  # those files are not part of the version
            return await fetcher.download_model(self.node, separate, weights=False)
        folder = await fetcher.download_model(self.node, target.config, weights=False)
        agent = self.context.nodes[self.node].agent
        copy, digests = await fetcher.get(agent.copy_text_files.remote(folder, target.config.trust_remote_code))
        if changed := target.files.changed({}, digests):
            raise Refused(f"{list_names(changed)} in {folder} changed after the plan was made. Try again.")
        target.files.text |= digests
        self._copied_from[copy] = target.resolved.model_location
        return Path(copy)

    def _settings(self, resolved: ResolvedConfig) -> RouterSettings:
        config = resolved.config
        return RouterSettings(
            served_model_name=resolved.served_model_name,
            max_model_len=resolved.max_model_len,
            secret=self.context.secret,
            host=config.host,
            port=self.port.number,
            api_keys=tuple(config.api_key),
            admin_key=config.admin_key,
            control_port=self.context.record.control_port,
            control_token=self.context.record.token,
            cache_epoch=self.cache_epoch,
            logprobs_mode=config.logprobs_mode,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            allowed_media_domains=tuple(config.allowed_media_domains),
            trust_remote_code=config.trust_remote_code,
            hf_overrides=json.dumps(resolved.hf_overrides),
            chat_template=resolved.chat_template,
            adapters=tuple((name, adapter.digest) for name, adapter in resolved.adapters.items()),
            local_prefill_tokens=config.local_prefill_tokens,
            local_prefill_backlog=config.local_prefill_backlog,
            roles_share_hardware=resolved.plan.roles_share_hardware,
            max_queued_requests=config.max_queued_requests,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            otlp_traces_endpoint=config.otlp_traces_endpoint,
            vllm_dtype=None if config.dtype == "auto" else config.dtype,
        )

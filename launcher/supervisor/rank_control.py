"""Brings an instance's running ranks to the weights and the pause that are wanted, without restarting them."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from disagg.checkpoint.digests import LoadedFiles
from disagg.settings import AWAKE, Residency
from disagg.tasks import run_all
from launcher.errors import Failed
from launcher.supervisor.actor_group import ActorGroup
from launcher.supervisor.reconciler import PauseState
from launcher.supervisor.services import PermanentFailure
from launcher.supervisor.target import Target
from launcher.supervisor.version_files import ReceivedUpdate, list_names
from topology.errors import Refused
from topology.plan import InstancePlan

POLL_SECONDS = 0.02
SUSPEND_SECONDS = 60  # for the ranks to finish their last step


class NeedsRestart(Failed):
    """The weights are sound, but running ranks cannot take them."""


class Weights(NamedTuple):
    """A version's files, with a trainer's updates on top."""

    target: Target
    received: tuple[ReceivedUpdate, ...]

    @classmethod
    def of(cls, target: Target) -> "Weights":
        return cls(target, target.files.received)

    def check(self, loaded: LoadedFiles) -> None:
        """All instances of a version must have loaded the same files, since they exchange KV and resume answers."""
        target = self.target
        if changed := target.files.admit(loaded, all_text=target.backend.reports_all_text_files):
            raise PermanentFailure(
                f"the files of {target.resolved.model_location} have changed since version {target.version} was "
                f"made, or differ between nodes: {list_names(changed)}. Put the old ones back and run "
                "`disagg scale`, or run `disagg apply` to serve the new ones"
            )


@dataclass
class RankControl:
    """What one start of an instance has reached. Each restart gets a new one."""

    actors: ActorGroup
    weights: Weights
    refusal: tuple[PauseState, Refused] | None = None  # a state that it could not reach, and why
    _staged: Weights | None = None
    _has_values: bool = True  # false from a sleep that discards the weights until they are loaded again
    _residency: Residency | None = AWAKE  # None after a refusal
    _is_suspended: bool = False

    def has_reached(self, weights: Weights, pause: PauseState) -> bool:
        if self.refusal and self.refusal[0] is pause:
            return True
        is_in_place = (self._residency, self._is_suspended) == (pause.residency, pause.is_suspended)
        return is_in_place and not self._must_load(weights, pause)

    async def stage(self, weights: Weights, plan: InstancePlan) -> None:
        """Has the ranks check other weights while they serve. It raises if they cannot be loaded in place."""
        if self._staged == weights:
            return
        self._staged = None
        target, topic = weights.target, secrets.token_hex(8)
        folders = await run_all(target.backend.download(self.actors, node) for node in plan.nodes)
        folder_on = dict(zip(plan.nodes, folders, strict=True))
        sources = [
            (folder_on[rank.node], target.backend.draft_checkpoint, [each.on(rank.node) for each in weights.received])
            for rank in plan.ranks
        ]
        await self.actors.call_all(lambda handle: handle.stage_weights.remote(sources, topic, weights != self.weights))
        while not all(await self.actors.call_all(lambda handle: handle.has_staged.remote())):
            await asyncio.sleep(POLL_SECONDS)
        for loaded in await self.actors.call_all(lambda handle: handle.staged_files.remote()):
            if loaded is None:
                raise NeedsRestart("the new weights differ from the old in their tokenizer, or in a tied LM head")
            weights.check(loaded)
        self._staged = weights

    def drop_staged(self) -> None:
        """Unmaps the files of weights that will not be loaded."""
        self._staged = None
        for handle in self.actors.handles:
            handle.drop_staged.remote()

    async def reach(self, weights: Weights, pause: PauseState, plan: InstancePlan) -> None:
        must_load = self._must_load(weights, pause)
        self.refusal = None
        if must_load:
            await self.stage(weights, plan)
        if not self._is_suspended:
            self._is_suspended = True
            await self.actors.call_all(lambda handle: handle.suspend.remote(), SUSPEND_SECONDS)
        if must_load or self._residency != pause.residency:
            self._residency = None
            await self.actors.call_all(lambda handle: handle.maintain.remote(pause.residency, must_load))
            await self.actors.wait_until_ready(POLL_SECONDS)
            self._has_values &= pause.residency.weights != "discarded"
            if reason := next(filter(None, await self.actors.call_all(lambda handle: handle.refusal.remote())), None):
                self.refusal = pause, Refused(f"{plan.name} cannot wake up: {reason}. Free that memory, and try again.")
                self._staged = None
                return
            self._residency = pause.residency
        if must_load:
            self.weights, self._staged, self._has_values = weights, None, True
        if not pause.is_suspended:
            await self.actors.call_all(lambda handle: handle.resume.remote())
            self._is_suspended = False

    def _must_load(self, weights: Weights, pause: PauseState) -> bool:
        """Discarded weights are loaded as late as possible, since a trainer is likely to send new ones."""
        is_needed = weights != self.weights or not (self._has_values or pause.is_suspended)
        return is_needed and pause.residency.weights == "device"

"""Carries out the changes to a running deployment, one at a time: `apply`, `restart`, `scale` and the autoscaler's."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, Literal

from launcher.config.parsing import Overrides
from launcher.errors import Failed
from launcher.supervisor.actor_group import ActorGroup, run_all
from launcher.supervisor.key_history import remember_keys
from launcher.supervisor.reconciler import ServicePhase, Specs
from launcher.supervisor.rollout import StepSummary, is_up_to_date, mapping_notes, plan_rollout
from launcher.supervisor.supervisor import Supervisor
from launcher.supervisor.target import OptionChange, Target
from launcher.supervisor.version_files import VersionFiles
from topology.errors import Refused
from topology.inventory import Inventory, unique
from topology.plan import Section

Cause = Literal["apply", "restart", "scale", "autoscale"]
ChangeState = Literal[
    "waiting", "planning", "running", "rolling back", "planned", "done", "refused", "failed", "cancelled"
]
MAX_CHANGES_KEPT = 50
NEWEST_CHANGES_KEPT = 10  # whatever they did, as a command may still be polling one
log = logging.getLogger(__name__)


@dataclass
class Change:
    id: int
    cause: Cause
    reason: str = ""
    dry_run: bool = False
    keys_in_file: Sequence[str] = field(default=(), repr=False)  # of the config file that is being applied
    state: ChangeState = "waiting"
    options: list[OptionChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[StepSummary] = field(default_factory=list)
    has_begun: bool = False  # it got beyond its plan, and had something to change
    steps_done: int = 0
    error: Refused | Failed | None = None
    began: float = field(default_factory=time.time)
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, state: ChangeState, error: Refused | Failed | None = None) -> None:
        self.state = state
        self.error = error
        self.ended.set()

    def cancel(self) -> None:
        """A change that has begun is rolled back."""
        self.cancelled.set()
        if self.state in ("waiting", "planning"):
            self.end("cancelled")

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "cause": self.cause,
            "reason": self.reason,
            "time": self.began,
            "state": self.state,
            "ended": self.ended.is_set(),
            "options": [each._asdict() | {"text": str(each)} for each in self.options],
            "notes": self.notes,
            "steps": [step.to_json() for step in self.steps],
            "steps_done": self.steps_done,
            "error": str(self.error) if self.error else None,
        }


class ChangeQueue:
    """Each change is made on top of the one before it. It goes on even if whoever asked for it has gone."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.target = Target.at_launch(supervisor.context.resolved)  # as of the last change that succeeded
        self.changes: dict[int, Change] = {}  # by id, oldest first
        self._supervisor = supervisor
        supervisor.context.files[self.target.version] = self.target.files
        self._ids = count(1)
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def apply(self, options: Overrides, unset: Collection[str], dry_run: bool, keys_in_file: Sequence[str]) -> Change:
        def make_target(inventory: Inventory) -> Target:
            return self.target.with_options(options, inventory, max(self._supervisor.routers.versions) + 1, unset)

        return self._submit(Change(next(self._ids), "apply", dry_run=dry_run, keys_in_file=keys_in_file), make_target)

    def restart(self, name: str | None, dry_run: bool) -> Change:
        """With no name, every instance is replaced."""

        def make_target(_: Inventory) -> Target:
            self.target.check_files()
            return self.target

        def chosen() -> list[int]:
            names = {uid: spec.plan.name for uid, spec in self._supervisor.desired.instances.items()}
            if name is not None and name not in names.values():
                raise Refused(f"There is no instance {name!r}. Choose from: {', '.join(sorted(names.values()))}.")
            return [uid for uid in names if name in (None, names[uid])]

        return self._submit(Change(next(self._ids), "restart", dry_run=dry_run), make_target, chosen)

    def scale(self, counts: dict[Section, int], cause: Cause = "scale", reason: str = "") -> Change:
        """A role that is left out keeps its count."""
        return self._submit(Change(next(self._ids), cause, reason), lambda _: self.target.with_counts(counts))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _submit(
        self, change: Change, make_target: Callable[[Inventory], Target], restart: Callable[[], list[int]] = list
    ) -> Change:
        if not self._supervisor.launched:
            raise Refused("The deployment is still starting. Change it once it is ready.")
        # Those that changed nothing are forgotten first: an autoscaler that is short of GPUs makes many.
        ended = [each for each in self.changes.values() if each.ended.is_set()]
        if len(ended) > MAX_CHANGES_KEPT:
            older = ended[:-NEWEST_CHANGES_KEPT]
            del self.changes[min(older, key=lambda each: each.has_begun).id]
        self.changes[change.id] = change
        task = asyncio.create_task(self._run(change, make_target, restart))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return change

    async def _run(
        self, change: Change, make_target: Callable[[Inventory], Target], restart: Callable[[], list[int]]
    ) -> None:
        try:
            async with self._lock:
                if change.cancelled.is_set():
                    return
                change.state = "planning"
                async with self._supervisor.changing():
                    target, steps = await self._plan(change, make_target, restart())
                    if change.cancelled.is_set():
                        return
                    if not change.dry_run:
                        await self._roll_out(change, target, steps)
                if not change.dry_run and change.cause != "autoscale":
                    await self._supervisor.wait_until_all_usable()  # one that was left alone may be in trouble too
            change.end("planned" if change.dry_run else "done")
        except Exception as error:
            if not isinstance(error, Refused | Failed):
                log.exception("Change %d went wrong", change.id)
                error = Failed(f"{type(error).__name__}: {error}")
            if change.state == "planning" and isinstance(error, Refused):
                change.end("refused", error)
            elif not change.ended.is_set():
                change.end("cancelled" if change.cancelled.is_set() else "failed", error)
        finally:
            if not change.ended.is_set():
                change.end("failed", Failed("The deployment was stopped before the change was complete."))

    async def _plan(
        self, change: Change, make_target: Callable[[Inventory], Target], restart: Collection[int]
    ) -> tuple[Target, list[Specs]]:
        supervisor = self._supervisor
        async with supervisor.free_hardware() as inventory:
            target = await asyncio.to_thread(make_target, inventory)
            # The autoscaler must not undo --max-restarts.
            running = self._running(target, keep_failed=change.cause == "autoscale")
            steps = await asyncio.to_thread(plan_rollout, target, running, inventory, supervisor.uids, restart)
            supervisor.keep_gpus_of(steps)

        change.options = target.changes_from(self.target)
        summaries = [StepSummary.between(*pair) for pair in pairwise([supervisor.desired.instances, *steps])]
        change.steps = [summary for summary in summaries if str(summary)]
        change.notes = _notes(self.target, target) + mapping_notes(target, [supervisor.desired.instances, *steps])
        return target, steps

    def _running(self, target: Target, keep_failed: bool) -> Specs:
        """Ready instances come first, so that they are the ones to stay. A failed one that is left out is replaced."""
        instances = self._supervisor.instances_by_uid
        uids = sorted(instances, key=lambda uid: instances[uid].state != "ready")
        running = {uid: instances[uid].spec for uid in uids if instances[uid].phase is not ServicePhase.FAILED}
        present = Counter(spec.plan.section for spec in running.values() if is_up_to_date(spec, target))
        for uid in uids:
            spec = instances[uid].spec
            is_needed = present[spec.plan.section] < target.counts[spec.plan.section]
            if keep_failed and uid not in running and is_needed and is_up_to_date(spec, target):
                running[uid] = spec
                present[spec.plan.section] += 1
        return running

    async def _roll_out(self, change: Change, target: Target, steps: list[Specs]) -> None:
        routers = self._supervisor.routers
        change.state = "running"
        change.has_begun = bool(change.options or change.steps)
        options = ", ".join(map(str, change.options)) or "the same options"
        because = f", because {change.reason}" if change.reason else ""
        log.info("Change %d (%s): %s%s", change.id, change.cause, options, because)
        try:
            await _unless_cancelled(change, self._go_forward(change, target, steps))
        except Exception as error:
            await self._roll_back(change, error)
        else:
            self._remember_keys(change, target)
            self.target = target
            log.info("Change %d is done", change.id)
        finally:
            self._supervisor.adopt(self.target.resolved)

        # The target comes last, so its API keys are in force even if a later version could not be rolled back.
        in_use = {spec.version for spec in self._supervisor.desired.instances.values()} - {self.target.version}
        versions = {version: resolved for version, resolved in routers.versions.items() if version in in_use}
        await routers.configure(versions | {self.target.version: self.target.resolved}, is_final=True)
        if change.error:
            raise change.error

    def _remember_keys(self, change: Change, target: Target) -> None:
        record = self._supervisor.context.record
        try:
            if target.config.api_key != self.target.config.api_key:
                remember_keys(record, "in-force", target.config.api_key)
            if change.keys_in_file:
                remember_keys(record, "in-file", change.keys_in_file)
        except Refused as error:  # the disk is full, but the change has been made
            log.warning("Change %d could not record its API keys: %s", change.id, error)

    async def _go_forward(self, change: Change, target: Target, steps: list[Specs]) -> None:
        supervisor = self._supervisor
        expected = supervisor.desired.instances
        trial_version = target.version if target.version != self.target.version else None
        supervisor.context.files[target.version] = target.files
        if trial_version is not None and target.resolved.engine == "native":
            await self._download(target, steps[-1])
        await supervisor.routers.configure(supervisor.routers.versions | {target.version: target.resolved})

        before = expected
        for step in steps:
            if supervisor.desired.instances != expected:
                raise Failed("A node was lost, so the plan no longer holds.")
            await self._take_step(step, target, before, trial_version)
            change.steps_done = min(change.steps_done + 1, len(change.steps))
            trial_version = None
            expected = step

    async def _download(self, target: Target, final: Specs) -> None:
        """Fetches the new model before any instance stops, so that no request waits for the download."""
        fetcher = ActorGroup(self._supervisor.context.with_resolved(target.resolved), "model")
        nodes = unique(node for spec in final.values() for node in spec.plan.nodes)
        await run_all(fetcher.download_model(node, weights=target.config.load_format != "dummy") for node in nodes)

    async def _take_step(self, step: Specs, target: Target, before: Specs, trial_version: int | None = None) -> None:
        """Returns once every instance that has changed since `before` serves."""
        supervisor = self._supervisor
        if summary := str(StepSummary.between(supervisor.desired.instances, step)):
            log.info("Next: %s", summary)
        supervisor.set_desired(step, target.config, trial_version)
        await supervisor.wait_until_serving([uid for uid, spec in step.items() if before.get(uid) != spec])
        supervisor.end_trial()

    async def _roll_back(self, change: Change, error: Exception) -> None:
        """Sets the change's error. A failed instance that is needed stays, so that `status` shows the cause."""
        supervisor = self._supervisor
        change.state = "rolling back"
        change.error = error if isinstance(error, Refused | Failed) else Failed(f"{type(error).__name__}: {error}")
        log.warning("Change %d goes back: %s", change.id, change.error)
        try:
            async with supervisor.free_hardware() as inventory:
                running = self._running(self.target, keep_failed=True)
                steps = await asyncio.to_thread(plan_rollout, self.target, running, inventory, supervisor.uids)
                supervisor.keep_gpus_of(steps)
            for step in steps:
                await self._take_step(step, self.target, before=running)
        except (Refused, Failed) as second_error:
            log.warning("Change %d cannot go back: %s", change.id, second_error)
            change.error = Failed(f"{change.error}\nGoing back failed too: {second_error}")
        else:
            if change.cause in ("apply", "restart"):
                change.error = Failed(f"{change.error}\nThe deployment is back at its earlier settings.")
        finally:
            supervisor.end_trial()


async def _unless_cancelled(change: Change, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    cancelled = asyncio.create_task(change.cancelled.wait())
    try:
        await asyncio.wait([task, cancelled], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        cancelled.cancel()
    if not task.done():
        raise Failed("The change was cancelled.")
    task.result()


def _overwrites(new: VersionFiles, old: VersionFiles) -> bool:
    """Options such as --trust-remote-code change which text files count, so an added one proves nothing."""
    return bool(old.changed(new.weights, new.text, all_text=False))


def _notes(old: Target, new: Target) -> list[str]:
    notes = []
    model = new.resolved.model_location
    if model != old.resolved.model_location:
        notes.append(f"Clients go on asking for the model {new.resolved.served_model_name!r}.")
    elif new.config.revision == old.config.revision and _overwrites(new.files, old.files):
        notes.append(f"The old files in {model} are overwritten, so an instance that has stopped cannot come back.")
    if new.version != old.version:
        notes.append(f"This is version {new.version}. A request that began on version {old.version} ends there.")
    if new.resolved.plan is not old.resolved.plan:  # it was resolved again
        notes += new.resolved.notes
    return notes

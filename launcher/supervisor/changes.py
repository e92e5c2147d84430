"""Runs the changes that `apply`, `restart`, `scale` and the autoscaler ask for, one at a time, with rollback."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, Literal

from disagg.router.status import InstanceState
from disagg.tasks import run_all
from launcher.config.parsing import Overrides
from launcher.errors import Failed, as_failure
from launcher.supervisor.actor_group import ActorGroup
from launcher.supervisor.rank_control import NeedsRestart, Weights
from launcher.supervisor.reconciler import Specs
from launcher.supervisor.rolling_update import StepSummary, is_up_to_date, mapping_notes, plan_rolling_update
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
MakeTarget = Callable[[Inventory], Target]  # runs on a thread when the change is planned, and gets the usable hardware
MAX_CHANGES_KEPT = 50
NEWEST_CHANGES_KEPT = 10  # always kept, as a command may still be polling one
log = logging.getLogger(__name__)


@dataclass
class Change:
    id: int
    cause: Cause
    reason: str = ""
    dry_run: bool = False
    instance: str | None = None  # the one to restart; None for all
    keys_in_file: Sequence[str] = field(default=(), repr=False)  # of the config file that is being applied
    state: ChangeState = "waiting"
    options: list[OptionChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[StepSummary] = field(default_factory=list)
    has_begun: bool = False  # it passed planning, and had something to change
    is_in_place: bool = True  # where that is possible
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
    """Each change builds on the one before it, and continues even if the command that asked for it has exited."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.changes: dict[int, Change] = {}  # by id, oldest first
        self._supervisor = supervisor
        self._ids = count(1)
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def target(self) -> Target:
        return self._supervisor.desired.in_force

    @property
    def busy(self) -> bool:
        """Does not look at the tasks, since a change's waiters wake before its task is discarded."""
        return not all(change.ended.is_set() for change in self.changes.values())

    def apply(self, options: Overrides, unset: Collection[str], dry_run: bool, keys_in_file: Sequence[str]) -> Change:
        def make_target(inventory: Inventory) -> Target:
            return self.target.with_options(options, inventory, max(self._supervisor.routers.versions) + 1, unset)

        return self._submit(Change(next(self._ids), "apply", dry_run=dry_run, keys_in_file=keys_in_file), make_target)

    async def set_adapter(self, name: str, path: str | None, may_replace: bool) -> None:
        """Loads an adapter, or with no path unloads it. No instance changes, so this also works during a pause."""
        async with self.exclusive():
            if path is None and name not in self.target.resolved.adapters:
                raise Refused(f"There is no adapter {name!r}.")
            if path is not None and name in self.target.resolved.adapters and not may_replace:
                raise Refused(f"The adapter {name!r} is already loaded. To replace it, set load_inplace.")
            target = await asyncio.to_thread(self.target.with_adapter, name, path)
            try:
                await self._supervisor.spread_adapters(target)
            except Refused as error:
                self._supervisor.end_change(self.target)
                raise Refused(f"The adapter {name!r} cannot be served: {error}") from None
            self._supervisor.end_change(target)
            await self._supervisor.routers.configure(target, is_final=True)
            log.info("The adapter %r is %s", name, "unloaded" if path is None else "loaded")

    def restart(self, name: str | None, dry_run: bool) -> Change:
        def make_target(_: Inventory) -> Target:
            self.target.check_files()
            return self.target

        return self._submit(Change(next(self._ids), "restart", dry_run=dry_run, instance=name), make_target)

    def scale(self, counts: dict[Section, int], cause: Cause = "scale", reason: str = "") -> Change:
        """A role that is left out keeps its count."""
        return self._submit(Change(next(self._ids), cause, reason), lambda _: self.target.with_counts(counts))

    def exclusive(self) -> asyncio.Lock:
        """For a pause or a trainer's update, which must not overlap a change."""
        self._check_launched()
        return self._lock

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _check_launched(self) -> None:
        if not self._supervisor.launched:
            raise Refused("The deployment is still starting. Change it once it is ready.")

    def _submit(self, change: Change, make_target: MakeTarget) -> Change:
        self._check_launched()
        # Forget the changes that did nothing first, since an autoscaler with no free GPUs makes many of them.
        ended = [each for each in self.changes.values() if each.ended.is_set()]
        if len(ended) > MAX_CHANGES_KEPT:
            older = ended[:-NEWEST_CHANGES_KEPT]
            del self.changes[min(older, key=lambda each: each.has_begun).id]
        self.changes[change.id] = change
        task = asyncio.create_task(self._run(change, make_target))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return change

    async def _run(self, change: Change, make_target: MakeTarget) -> None:
        try:
            async with self._lock:
                if change.cancelled.is_set():
                    return
                change.state = "planning"
                async with self._supervisor.changing():
                    target, steps = await self._plan(change, make_target)
                    if change.cancelled.is_set():
                        return
                    if not change.dry_run:
                        await self._carry_out(change, target, steps)
                if not (change.dry_run or change.cause == "autoscale" or self._supervisor.context.pause.is_suspended):
                    await self._supervisor.wait_until_all_usable()  # including the instances that it did not touch
            change.end("planned" if change.dry_run else "done")
        except Exception as raised:
            error = as_failure(raised, log)
            if change.state == "planning" and isinstance(error, Refused):
                change.end("refused", error)
            elif not change.ended.is_set():
                change.end("cancelled" if change.cancelled.is_set() else "failed", error)
        finally:
            if not change.ended.is_set():
                change.end("failed", Failed("The deployment was stopped before the change was complete."))

    async def _plan(self, change: Change, make_target: MakeTarget) -> tuple[Target, list[Specs]]:
        supervisor = self._supervisor
        restart = self._uids_named(change.instance) if change.cause == "restart" else []
        async with supervisor.free_hardware() as inventory:
            target = await asyncio.to_thread(make_target, inventory)
            # The autoscaler must not replace failed instances, as that would defeat --max-restarts.
            running = self._running(target, keep_failed=change.cause == "autoscale")
            arguments = target, running, inventory, supervisor.uids, restart, change.is_in_place
            steps = await asyncio.to_thread(plan_rolling_update, *arguments)
            supervisor.keep_gpus_of(steps)

        change.options = target.changes_from(self.target)
        summaries = [StepSummary.between(*pair) for pair in pairwise([supervisor.desired.instances, *steps])]
        change.steps = [summary for summary in summaries if str(summary)]
        change.notes = _notes(self.target, target) + mapping_notes(target, [supervisor.desired.instances, *steps])
        if change.steps and not change.dry_run and supervisor.context.pause.holds_requests:
            raise Refused("The deployment is paused or asleep. First run `disagg wake`.")
        return target, steps

    def _uids_named(self, name: str | None) -> list[int]:
        names = {uid: spec.plan.name for uid, spec in self._supervisor.desired.instances.items()}
        if name is not None and name not in names.values():
            raise Refused(f"There is no instance {name!r}. Choose from: {', '.join(sorted(names.values()))}.")
        return [uid for uid in names if name in (None, names[uid])]

    def _running(self, target: Target, keep_failed: bool) -> Specs:
        """The instances to plan from, ready ones first so that they stay. A failed one is left out to be replaced."""
        instances = self._supervisor.instances_by_uid
        uids = sorted(instances, key=lambda uid: instances[uid].state is not InstanceState.READY)
        running = {uid: instances[uid].spec for uid in uids if instances[uid].state is not InstanceState.FAILED}
        present = Counter(spec.plan.section for spec in running.values() if is_up_to_date(spec, target))
        for uid in uids:
            spec = instances[uid].spec
            is_needed = present[spec.plan.section] < target.counts[spec.plan.section]
            if keep_failed and uid not in running and is_needed and is_up_to_date(spec, target):
                running[uid] = spec
                present[spec.plan.section] += 1
        return running

    async def _carry_out(self, change: Change, target: Target, steps: list[Specs]) -> None:
        in_force = self.target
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
            in_force = target
            log.info("Change %d is done", change.id)
        finally:
            self._supervisor.end_change(in_force)
        await self._supervisor.routers.configure(in_force, is_final=True)
        if change.error:
            raise change.error

    def _remember_keys(self, change: Change, target: Target) -> None:
        record = self._supervisor.context.record
        try:
            if target.config.api_key != self.target.config.api_key:
                record.remember_keys("in-force", target.config.api_key)
            if change.keys_in_file:
                record.remember_keys("in-file", change.keys_in_file)
        except Refused as error:  # the disk is full, but the change has been made
            log.warning("Change %d could not record its API keys: %s", change.id, error)

    async def _go_forward(self, change: Change, target: Target, steps: list[Specs]) -> None:
        supervisor = self._supervisor
        expected = supervisor.desired.instances
        trial_version = target.version if target.version != self.target.version else None
        if trial_version is not None and target.backend.needs_download:
            await self._download(target, steps[-1])
        await supervisor.spread_adapters(target)
        await supervisor.routers.configure(target)
        if trial_version is not None:
            try:  # no instance is touched until all have found the weights sound
                kept = [each for uid, each in supervisor.instances_by_uid.items() if uid in steps[-1]]
                await supervisor.stage(Weights.of(target), kept)
            except NeedsRestart as reason:
                log.info("Change %d needs new processes: %s", change.id, reason)
                change.is_in_place = False
                _, steps = await self._plan(change, lambda _: target)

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
        fetcher = ActorGroup(self._supervisor.context, "model")
        nodes = unique(node for spec in final.values() for node in spec.plan.nodes)
        await run_all(target.backend.download(fetcher, node) for node in nodes)

    async def _take_step(self, step: Specs, target: Target, before: Specs, trial_version: int | None = None) -> None:
        """Returns once every instance that has changed since `before` serves."""
        supervisor = self._supervisor
        if summary := str(StepSummary.between(supervisor.desired.instances, step)):
            log.info("Next: %s", summary)
        supervisor.begin_step(target, step, trial_version)
        await supervisor.wait_until_serving([uid for uid, spec in step.items() if before.get(uid) != spec])
        supervisor.end_trial()

    async def _roll_back(self, change: Change, error: Exception) -> None:
        """Sets the change's error. A failed instance that is needed stays, so that `status` shows the cause."""
        supervisor = self._supervisor
        change.state = "rolling back"
        change.error = as_failure(error, log)
        log.warning("Change %d is rolling back: %s", change.id, change.error)
        for instance in supervisor.instances:
            instance.drop_staged()
        try:
            async with supervisor.free_hardware() as inventory:
                running = self._running(self.target, keep_failed=True)
                arguments = self.target, running, inventory, supervisor.uids, (), change.is_in_place
                steps = await asyncio.to_thread(plan_rolling_update, *arguments)
                supervisor.keep_gpus_of(steps)
            for step in steps:
                await self._take_step(step, self.target, before=running)
        except (Refused, Failed) as second_error:
            log.warning("Change %d cannot roll back: %s", change.id, second_error)
            change.error = Failed(f"{change.error}\nThe rollback failed too: {second_error}")
        else:
            if change.cause in ("apply", "restart"):
                change.error = Failed(f"{change.error}\nThe deployment is back at its earlier settings.")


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
    """Options such as --trust-remote-code change which text files count, so ignore added and removed ones."""
    return bool(old.changed(new.weights, new.text, all_text=False))


def _notes(old: Target, new: Target) -> list[str]:
    notes = []
    model = new.resolved.model_location
    if model != old.resolved.model_location:
        notes.append(f"Clients keep using the model name {new.resolved.served_model_name!r}.")
    elif new.config.revision == old.config.revision and _overwrites(new.files, old.files):
        notes.append(f"The old files in {model} are overwritten, so an instance that has stopped cannot come back.")
    if new.version != old.version:
        notes.append(f"This is version {new.version}. A request that began on version {old.version} ends there.")
    if old.files.received and not new.files.received:
        notes.append("The weights that a trainer has sent are replaced by those of the checkpoint.")
    if new.resolved.plan is not old.resolved.plan:  # the config was planned again
        notes += new.resolved.notes
    return notes

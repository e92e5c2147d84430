"""Plans a rolling update: the sequence of desired states from the running instances to a target. All of it is pure.

Outdated instances are updated in place one at a time, if they can keep their processes. A role that this leaves without
the other does both jobs meanwhile. The rest are then replaced one at a time, and a last step sets the counts. So
`scale` is a rolling update of one step, and a rollback is a rolling update to the earlier target. Every replacement
keeps these rules:

- At least one version has every role, so that there is something for a request to wait for.
- A version that loses its last instance of a role stops entirely, and a new version starts with one of each role.
- A replacement (the successor) starts before the old instance (its predecessor) stops, if the free GPUs are as good as
  those that a launch would give it. It is called NAME-new until the predecessor has gone.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from launcher.config.deployment import SECTIONS
from launcher.supervisor.reconciler import InstanceSpec, Specs
from launcher.supervisor.replanning import plan_memory, plan_scale
from launcher.supervisor.target import Target
from topology.errors import Refused
from topology.inventory import Inventory, format_gpu_ids
from topology.plan import InstancePlan, Section
from topology.planner import unused_names

SUCCESSOR_SUFFIX = "-new"
MIN_MEMORY_SHARE = 0.9  # a successor starts early only with this share of the GPU memory that a launch gives it


def plan_rolling_update(
    target: Target,
    running: Specs,
    inventory: Inventory,
    new_uids: Iterator[int],
    restart: Collection[int] = (),
    in_place: bool = True,
) -> list[Specs]:
    """Raises Refused if the target cannot be reached. `restart` names instances to replace even if they are up to date.

    If a role has too many instances, those that come first in `running` are kept.
    """
    steps = _plan_in_place(target, running, inventory, restart) if in_place else []
    running = steps[-1] if steps else running
    try:
        rest = RollingUpdatePlanner(target, running, inventory, new_uids, restart, overlap=True).plan()
    except Refused:  # starting successors early may have fragmented the free GPUs
        rest = RollingUpdatePlanner(target, running, inventory, new_uids, restart, overlap=False).plan()
    return steps + rest


def _plan_in_place(target: Target, running: Specs, inventory: Inventory, restart: Collection[int]) -> list[Specs]:
    """One step for each instance that can keep its processes. An old version is updated so wholly, or not at all.

    The roles advance evenly, and a decode instance goes last, as it can best finish the old version's requests alone.
    """
    outdated = [uid for uid, spec in running.items() if uid not in restart and not is_up_to_date(spec, target)]
    order: dict[int, tuple[float, bool]] = {}
    for section in SECTIONS:
        own = [uid for uid in outdated if running[uid].plan.section == section]
        order |= {uid: (number / len(own), section == "decode") for number, uid in enumerate(own, 1)}

    steps = [running]
    for uid in sorted(outdated, key=order.__getitem__):
        spec = running[uid]
        others = [each.plan for other, each in steps[-1].items() if other != uid]
        if updated := _updated(spec, target, others, inventory):
            steps.append({**steps[-1], uid: updated})
        elif spec.version != target.version:
            return []
    return steps[1:]


def _updated(
    spec: InstanceSpec, target: Target, others: Sequence[InstancePlan], inventory: Inventory
) -> InstanceSpec | None:
    if not target.fits_processes_of(spec.target, spec.plan.section):
        return None
    updated = InstanceSpec(spec.plan, target)
    if updated.options == spec.options:
        return updated
    try:
        return InstanceSpec(plan_memory(target.resolved, spec.plan, others, inventory), target)
    except Refused:  # a replacement may find more room elsewhere
        return None


def is_up_to_date(spec: InstanceSpec, target: Target) -> bool:
    return spec == InstanceSpec(spec.plan, target)


def base_name(name: str) -> str:
    return name.partition(SUCCESSOR_SUFFIX)[0]


def has_every_role(plans: Iterable[InstancePlan]) -> bool:
    roles = {plan.role for plan in plans}
    return "colocated" in roles or roles == {"prefill", "decode"}


class RollingUpdatePlanner:
    def __init__(
        self,
        target: Target,
        running: Specs,
        inventory: Inventory,
        new_uids: Iterator[int],
        restart: Collection[int],
        overlap: bool,
    ) -> None:
        self._target = target
        self._inventory = inventory
        self._new_uids = new_uids
        self._overlap = overlap  # whether a successor may start before its predecessor stops
        self._outdated = {
            uid: spec.plan for uid, spec in running.items() if uid in restart or not is_up_to_date(spec, target)
        }
        self._unreplaced = list(self._outdated)  # those that have no successor yet, whether or not they still run
        self._specs = {uid: spec if uid in self._outdated else self._spec(spec.plan) for uid, spec in running.items()}
        self._steps: list[Specs] = []

    def plan(self) -> list[Specs]:
        while section := self._next_section():
            self._start_successors(section)
            for uid in [uid for uid in self._specs if uid in self._outdated and uid not in self._unreplaced]:
                if self._with_stranded({uid}) == {uid}:  # or its version would be left with one role
                    self._add_step(leaving={uid})

        kept = self._without_suffixes({uid: spec for uid, spec in self._specs.items() if uid not in self._outdated})
        current = {uid: spec.plan for uid, spec in kept.items()}
        final = plan_scale(self._target.resolved, current, self._target.counts, self._inventory, self._new_uids)
        if not self._steps or final != {uid: spec.plan for uid, spec in self._specs.items()}:
            self._add_step(leaving=self._specs.keys() - final.keys(), changed=final)
        return self._steps

    def _spec(self, plan: InstancePlan) -> InstanceSpec:
        return InstanceSpec(plan, self._target)

    def _current(self, section: Section) -> list[int]:
        return [uid for uid, spec in self._specs.items() if uid not in self._outdated and spec.plan.section == section]

    def _next_section(self) -> Section | None:
        """A role that will have fewer GPUs in each instance goes first, as the other may need those that it frees."""

        def growth(plan: InstancePlan) -> int:
            return self._target.config.role(plan.section).world_size - len(plan.ranks)

        plans = [self._outdated[uid] for uid in self._unreplaced]
        wanted = [plan for plan in plans if len(self._current(plan.section)) < self._target.counts[plan.section]]
        return min(wanted, key=growth).section if wanted else None

    def _start_successors(self, section: Section) -> None:
        """Adds one step that starts a successor, and stops as few instances as possible to make room for it."""
        evicted: list[int] = []
        while True:
            try:
                added = self._place(section, self._with_stranded(evicted))
                break
            except Refused:
                candidate = self._next_to_evict(section, self._with_stranded(evicted))
                if candidate is None:
                    raise
                evicted.append(candidate)
        for uid in evicted[:-1]:  # spare any instance whose GPUs turn out not to be needed
            with suppress(Refused):
                added = self._place(section, self._with_stranded(set(evicted) - {uid}))
                evicted.remove(uid)

        leaving = self._with_stranded(evicted)
        changed: dict[int, InstancePlan] = {}
        for plan in added:
            predecessor = self._predecessor(plan.section, leaving)
            if predecessor is not None:
                self._unreplaced.remove(predecessor)
            name = self._successor_name(plan, predecessor, leaving, changed.values())
            changed[next(self._new_uids)] = replace(plan, name=name)
        self._add_step(leaving, changed)

    def _next_to_evict(self, section: Section, leaving: set[int]) -> int | None:
        surplus = [uid for each in SECTIONS for uid in self._current(each)[self._target.counts[each] :]]
        replaced = [uid for uid in self._outdated if uid not in self._unreplaced]
        vacated = {self._specs[uid].plan.section for uid in leaving}

        def cost(uid: int) -> tuple[bool, ...]:
            own_section = self._specs[uid].plan.section
            ends_its_version = self._with_stranded({*leaving, uid}) != {*leaving, uid}
            return ends_its_version, uid not in (*surplus, *replaced), own_section in vacated, own_section != section

        candidates = [uid for uid in (*surplus, *self._outdated) if uid in self._specs and uid not in leaving]
        return min(candidates, key=cost, default=None)

    def _with_stranded(self, leaving: Collection[int]) -> set[int]:
        """These instances, plus the rest of any old version that could not serve without them."""
        staying = {uid: spec for uid, spec in self._specs.items() if uid not in leaving}
        old_versions = {spec.version for spec in staying.values()} - {self._target.version}
        ended = {
            version
            for version in old_versions
            if not has_every_role(spec.plan for spec in staying.values() if spec.version == version)
        }
        return {*leaving, *(uid for uid, spec in staying.items() if spec.version in ended)}

    def _predecessor(self, section: Section, leaving: Collection[int]) -> int | None:
        """The outdated instance to replace next. One that has stopped is preferred, as its name is free."""
        candidates = [uid for uid in self._unreplaced if self._outdated[uid].section == section]
        return min(candidates, key=lambda uid: uid in self._specs and uid not in leaving, default=None)

    def _place(self, section: Section, leaving: set[int]) -> Sequence[InstancePlan]:
        """Places an instance of the section, plus one of any role that its version lacks. Raises Refused if full."""
        staying = {uid: spec for uid, spec in self._specs.items() if uid not in leaving}
        sections = {section}
        if not self._target.config.colocated:
            present = {spec.plan.section for spec in staying.values() if spec.version == self._target.version}
            sections |= set(SECTIONS) - present

        def plan_beside(uids: Iterable[int]) -> Sequence[InstancePlan]:
            prefill, decode = (int(each in sections) for each in SECTIONS)
            running = [staying[uid].plan for uid in uids]
            resolved = self._target.resolved
            return resolved.plan_more(running, prefill=prefill, decode=decode, inventory=self._inventory).instances

        added = plan_beside(staying)
        overlapping = {self._predecessor(each, leaving) for each in sections} & staying.keys()
        if not overlapping:
            return added
        lasting = [uid for uid in staying if uid not in overlapping]
        if self._overlap and self._target.resolved.device == "cpu":
            return plan_beside(lasting)  # there is memory for both, and they may share cores for a moment
        neighbours = [*added, *(staying[uid].plan for uid in lasting)]
        if self._overlap and all(self._is_well_placed(plan, neighbours) for plan in added):
            return added
        raise Refused("A successor needs its predecessor's GPUs.")

    def _is_well_placed(self, plan: InstancePlan, neighbours: Sequence[InstancePlan]) -> bool:
        """Whether its GPUs are as good as a launch would give it. It stays on them after the update."""
        launch = self._target.resolved.plan.instances
        peers = [each for each in launch if each.section == plan.section] or launch
        least_memory = min(rank.memory_fraction for each in peers for rank in each.ranks)
        return (
            _num_islands(plan) <= max(map(_num_islands, peers))
            and _most_ranks_on_a_gpu(plan, neighbours) <= max(_most_ranks_on_a_gpu(each, launch) for each in peers)
            and all(rank.memory_bytes or rank.memory_fraction >= MIN_MEMORY_SHARE * least_memory for rank in plan.ranks)
        )

    def _successor_name(
        self, plan: InstancePlan, predecessor: int | None, leaving: set[int], others: Iterable[InstancePlan]
    ) -> str:
        staying = {uid: spec.plan.name for uid, spec in self._specs.items() if uid not in leaving}
        new_names = [other.name for other in others]
        settled = {base_name(name) for uid, name in staying.items() if uid not in self._outdated}
        settled |= set(map(base_name, new_names))
        name = None if predecessor is None else base_name(self._outdated[predecessor].name)
        if name is None or name in settled:
            taken = settled | {base_name(each.name) for each in self._outdated.values()}
            name = next(unused_names(plan.role, taken))
        while name in staying.values():
            name += SUCCESSOR_SUFFIX
        return name

    def _add_step(self, leaving: Collection[int], changed: Mapping[int, InstancePlan] | None = None) -> None:
        specs = {uid: spec for uid, spec in self._specs.items() if uid not in leaving}
        specs |= {uid: self._spec(plan) for uid, plan in (changed or {}).items()}
        self._specs = self._without_suffixes(specs)
        self._steps.append(self._specs)

    def _without_suffixes(self, specs: Specs) -> dict[int, InstanceSpec]:
        """Each successor takes its predecessor's name, if that is free."""
        specs = dict(specs)
        for uid, spec in specs.items():
            name = base_name(spec.plan.name)
            if uid not in self._outdated and all(other.plan.name != name for other in specs.values()):
                specs[uid] = self._spec(replace(spec.plan, name=name))
        return specs


def _num_islands(plan: InstancePlan) -> int:
    return len({(each.node, each.gpu.island) for each in plan.node_gpus})


def _most_ranks_on_a_gpu(plan: InstancePlan, instances: Iterable[InstancePlan]) -> int:
    ranks = Counter((rank.node, rank.gpu) for instance in instances for rank in instance.ranks)
    return max(ranks[rank.node, rank.gpu] for rank in plan.ranks)


def mapping_notes(target: Target, states: Sequence[Specs]) -> list[str]:
    """Warns about the restarts that the reconciler will add, to free GPU memory that vLLM keeps mapped."""
    mapping_role = target.backend.kv_mapping_role
    if mapping_role is None:
        return []
    stopped: list[InstanceSpec] = []
    for before, after in pairwise(states):
        stopped += [spec for uid, spec in before.items() if uid not in after and spec.plan.role != mapping_role]
        needed = {gpu for uid, spec in after.items() if uid not in before for gpu in spec.plan.node_gpus}
        pinned = {(spec.version, spec.plan.node) for spec in stopped if spec.plan.node_gpus & needed}
        readers = [spec for uid, spec in before.items() if uid in after and spec.plan.role == mapping_role]
        if any((spec.version, spec.plan.node) in pinned for spec in readers):
            return [
                f"vLLM's {mapping_role} instances keep a stopped peer's GPU memory allocated. So those of its node "
                "also drain and restart, in turn. If there is only one, new requests wait meanwhile."
            ]
    return []


@dataclass(frozen=True)
class StepSummary:
    """A step as the operator sees it."""

    stop: list[str]
    rename: dict[str, str]  # old name to new name; a name of the other role means a change of role
    update: list[str]  # they keep their processes, and take new weights or a new cache
    start: list[InstancePlan]
    requests_wait: bool  # nothing serves until the step is over

    @classmethod
    def between(cls, before: Specs, after: Specs) -> "StepSummary":
        kept = {uid: spec for uid, spec in before.items() if uid in after}
        updated = [uid for uid, spec in kept.items() if not is_up_to_date(spec, after[uid].target)]
        changed = {uid: spec.plan.name for uid, spec in kept.items() if spec != after[uid] and uid not in updated}
        serving = [spec for uid, spec in kept.items() if spec.plan.role == after[uid].plan.role and uid not in updated]
        versions = {spec.version for spec in serving}
        has_pair = any(has_every_role(spec.plan for spec in serving if spec.version == each) for each in versions)
        return cls(
            stop=[spec.plan.name for uid, spec in before.items() if uid not in after],
            rename={name: after[uid].plan.name for uid, name in changed.items()},
            update=[kept[uid].plan.name for uid in updated],
            start=[spec.plan for uid, spec in after.items() if uid not in before],
            requests_wait=not (serving if updated else has_pair),
        )

    def __str__(self) -> str:
        """Empty if no instance changes."""
        parts = [f"drain and stop {' and '.join(self.stop)}"] if self.stop else []
        parts += [f"{old} becomes {new}" for old, new in self.rename.items()]
        parts += [f"drain and update {name} in place" for name in self.update]
        parts += [f"start {plan.name}{_describe_gpus(plan)}" for plan in self.start]
        return ", ".join(parts) + (" (new requests wait meanwhile)" if parts and self.requests_wait else "")

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"start": [plan.summary() for plan in self.start], "text": str(self)}


def _describe_gpus(plan: InstancePlan) -> str:
    return f" on GPU {format_gpu_ids(plan.gpus)} of {' and '.join(plan.nodes)}" if plan.gpus else ""

"""Finds the fixes that an error message suggests. Each candidate is planned, and only those that pass are shown.

A check raises `Fixable` with its cause and some changes to try. If a change then fails another check, that check's
candidates are tried on top of it. So the user can add the suggested flags to the command exactly as shown.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from launcher.config.deployment import SECTIONS, DeploymentConfig, override
from launcher.config.parsing import flag_name
from topology.errors import Refused

Change = dict[str, Any]  # some flags, shaped like the config file
Ladder = Sequence[Change]  # increasingly strong changes of one kind; only the first that works is suggested

MAX_REMEDIES = 4
MAX_DEPTH = 3  # how many failed checks one remedy may fix in a row
MAX_PLANS = 120  # limits the search to a few seconds
HARDWARE_OPTIONS = {"gpu_memory", "num_gpus"}


class Fixable(Refused):
    def __init__(
        self,
        cause: str,
        candidates: Iterable[Change | Ladder],
        advice: str = "",
        *,
        elsewhere: Iterable[Ladder] = (),
        is_capacity: bool = False,
    ) -> None:
        """`advice` is shown only if no candidate works. The candidates in `elsewhere` assume other hardware."""
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.ladders: list[Ladder] = [[each] if isinstance(each, dict) else each for each in candidates]
        self.elsewhere = list(elsewhere)
        self.is_capacity = is_capacity  # if so, its candidates are complete, and no further changes are added to them


class Remedy(NamedTuple):
    change: Change
    description: str  # a remark about its plan, such as "takes 8 GPUs"; may be empty

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.change.keys() & HARDWARE_OPTIONS)


class RemedySearch:
    def __init__(
        self, config: DeploymentConfig, plan: Callable[[DeploymentConfig, Change], str], fixed: Collection[str]
    ) -> None:
        """`plan` gets the changed config and the change. It raises Refused, or returns a description."""
        self._config = config
        self._plan = plan
        self._fixed = set(fixed)
        self._plans_left = MAX_PLANS

    def explain(self, refusal: Fixable) -> Refused:
        found: list[Remedy] = []
        for remedy in self._remedies(refusal, {}, MAX_DEPTH):
            layout = {name: value for name, value in remedy.change.items() if name not in HARDWARE_OPTIONS}
            if all(each.change not in (layout, remedy.change) for each in found):
                found.append(remedy)
            if len(found) == MAX_REMEDIES:
                break
        lines = [refusal.cause]
        for heading, is_elsewhere in (
            ("The plan accepts each of these:", False),
            ("On other hardware, `disagg plan` accepts:", True),
        ):
            if remedies := [each for each in found if each.is_elsewhere == is_elsewhere]:
                lines += [heading, *map(self._line, remedies)]
        return Refused("\n".join(lines) if found else str(refusal))

    def _remedies(self, refusal: Fixable, base: Change, depth: int) -> Iterator[Remedy]:
        for ladder in refusal.ladders:
            if remedy := self._climb(ladder, base, refusal, depth):
                yield remedy
        for ladder in refusal.elsewhere:  # one is enough
            if remedy := self._climb(ladder, base, refusal, depth):
                yield remedy
                return

    def _climb(self, ladder: Ladder, base: Change, refusal: Fixable, depth: int) -> Remedy | None:
        """Finds the ladder's first change that works alone, or else one that works with further changes."""
        unfinished = None
        for step in ladder:
            change = merge_changes(base, step)
            if change == base or change.keys() & self._fixed or not self._plans_left:
                continue
            self._plans_left -= 1
            try:
                return Remedy(change, self._plan(override(self._config, change), change))
            except Fixable as next_refusal:
                if not refusal.is_capacity and next_refusal.cause != refusal.cause:
                    unfinished = unfinished or (next_refusal, change)
            except Refused:
                continue
        return next(self._remedies(*unfinished, depth - 1), None) if unfinished and depth > 1 else None

    def _line(self, remedy: Remedy) -> str:
        remarks = [remedy.description] if remedy.description else []
        if remedy.is_elsewhere:
            given = [name for name in ("inventory", "address", "gpus") if getattr(self._config, name)]
            remarks += [f"in place of {flag_name((name,))}" for name in given]
        return f"  {shlex.join(_flags(remedy.change))}" + (f"  ({'; '.join(remarks)})" if remarks else "")


def for_both_roles(name: str, value: object) -> Change:
    """Sets the option with each role's own flag, since the user's per-role flags would override the shared one."""
    return {section: {name: value} for section in SECTIONS}


def merge_changes(first: Change, second: Change) -> Change:
    sections = {each: first[each] | second[each] for each in SECTIONS if each in first and each in second}
    return first | second | {str(name): options for name, options in sections.items()}


def _flags(change: Change, section: tuple[str, ...] = ()) -> Iterator[str]:
    for name, value in change.items():
        flag = flag_name((*section, name))
        if isinstance(value, dict):
            yield from _flags(value, (name,))
        elif isinstance(value, bool):
            yield flag if value else flag.replace("--", "--no-")
        else:
            yield from (flag, str(value))

"""Matches modules' names against the lists in a quantization_config, which may have thousands of entries."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T")
ANY_MODULE = ".*"


@dataclass(frozen=True)
class ModuleRules(Generic[T]):
    """Maps module names to values, such as schemes. Patterns are regexes, matched from the start of the name."""

    targets: tuple[tuple[str, T], ...]  # the first that matches applies
    ignored: tuple[str, ...] = ()

    def lookup(self, name: str) -> T | None:
        if name not in self._found:
            # A multimodal checkpoint's config names modules with a `language_model` prefix, which our names lack.
            names = (name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1))
            matching = (value for pattern, value in self.compiled if any(map(pattern.match, names)))
            self._found[name] = next(matching, None)
        return self._found[name]

    @cached_property
    def compiled(self) -> list[tuple[re.Pattern[str], T | None]]:
        """The rules in priority order. Cached here because `re` caches only 512 patterns. Raises re.error."""
        rules = [*((pattern, None) for pattern in self.ignored), *self.targets]
        return [(re.compile(pattern), value) for pattern, value in rules]

    @cached_property
    def _found(self) -> dict[str, T | None]:
        """Memoizes `lookup`, since the planner builds the same layers for many parallel layouts."""
        return {}


def containing(names: Iterable[str]) -> tuple[str, ...]:
    """A pattern for the modules whose dotted names contain one of `names` as whole components. `*` is a wildcard.

    Returns a single pattern, which is much faster than one per name, or none if `names` is empty.
    """
    choices = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return (rf"(?:.*\.)?(?:{choices})(?:\.|$)",) if choices else ()


def exactly(names: Iterable[str]) -> tuple[str, ...]:
    choices = "|".join(map(re.escape, names))
    return (f"(?:{choices})$",) if choices else ()

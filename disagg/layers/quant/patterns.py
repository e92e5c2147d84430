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
    """Says what applies to a module. The patterns are regular expressions, matched from the start of its name."""

    targets: tuple[tuple[str, T], ...]  # the first that matches applies
    ignored: tuple[str, ...] = ()

    def lookup(self, name: str) -> T | None:
        if name not in self._found:
            # A vision wrapper's config has the names of its own modules.
            names = (name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1))
            matching = (value for pattern, value in self.compiled if any(map(pattern.match, names)))
            self._found[name] = next(matching, None)
        return self._found[name]

    @cached_property
    def compiled(self) -> list[tuple[re.Pattern[str], T | None]]:
        """We keep them ourselves, as `re` caches only 512 patterns. Raises re.error."""
        rules = [*((pattern, None) for pattern in self.ignored), *self.targets]
        return [(re.compile(pattern), value) for pattern, value in rules]

    @cached_property
    def _found(self) -> dict[str, T | None]:
        """A plan builds the same layers for many layouts."""
        return {}


def containing(names: Iterable[str]) -> tuple[str, ...]:
    """Matches the modules whose names have one of these as whole parts. A * stands for anything.

    The result is one pattern, which is far quicker than one for each name, or no pattern for no names.
    """
    choices = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return (rf"(?:.*\.)?(?:{choices})(?:\.|$)",) if choices else ()


def exactly(names: Iterable[str]) -> tuple[str, ...]:
    choices = "|".join(map(re.escape, names))
    return (f"(?:{choices})$",) if choices else ()

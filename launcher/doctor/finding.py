"""What one check has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["ok", "warn", "fail"]
    detail: str  # ends in the remedy, unless all is well

    def __str__(self) -> str:
        return f"{self.verdict:<5} {self.name:<14} {self.detail}"

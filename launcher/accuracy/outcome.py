"""What one run found. It fills up as the run goes, so that an interrupted run still has something to save."""

from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.accuracy.transfer_proof import TransferProof
from launcher.measuring.output import printable


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None: skipped
    message: str


@dataclass
class Outcome:
    name: str
    seconds: float = 0.0
    checks: list[Check] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed is not False for check in self.checks)

    def succeed(self, name: str, message: str) -> None:
        self.checks.append(Check(name, True, message))

    def fail(self, name: str, message: str) -> None:
        self.checks.append(Check(name, False, message))

    def skip(self, name: str, message: str) -> None:
        self.checks.append(Check(name, None, message))

    def add_proof(self, name: str, proof: TransferProof) -> None:
        counts = f"decode received {proof.kv_tokens_received} prompt tokens and computed {proof.prompt_tokens_computed}"
        self.checks.append(Check(name, proof.problem is None, proof.problem or counts))

    def as_json(self) -> dict[str, Any]:
        checks = [asdict(check) for check in self.checks]
        return {"name": self.name, "passed": self.passed, "seconds": self.seconds, "checks": checks, **self.details}

    def as_text(self) -> str:
        marks = {True: "ok  ", False: "FAIL", None: "skip"}
        lines = [f"{'PASSED' if self.passed else 'FAILED'} {self.name} ({self.seconds:.0f} s)"]
        lines += [f"  {marks[check.passed]} {check.name}: {check.message}" for check in self.checks]
        return "\n".join(map(printable, "\n".join(lines).split("\n")))

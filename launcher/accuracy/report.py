"""The results of an accuracy run, including the evidence that KV was transferred, as text, JSON and JUnit XML."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from launcher.accuracy.config import AccuracyOptions
from launcher.api_client import StatusDelta
from launcher.harness import printable, write_file, write_json
from launcher.text import note


@dataclass(frozen=True)
class TransferProof:
    kv_tokens_received: int
    prompt_tokens_computed: int  # by decode
    problem: str | None


def prove_transfer(delta: StatusDelta, requests: int, uncached_tokens: int = 0) -> TransferProof:
    """Checks from decode's counters that it received the prompts' KV, rather than computing it.

    `uncached_tokens` is the number of prompt tokens that cannot be prefix cache hits, and so must be transferred.
    """
    received = delta.increase("kv_tokens_received", "decode")
    computed = delta.increase("prompt_tokens_computed", "decode", "colocated")
    allowed = requests if delta.after.engine == "vllm" else 0  # vLLM recomputes each prompt's last token
    problem = None
    if delta.lost_instances:
        problem = f"{', '.join(delta.lost_instances)} restarted or left, so the transfer is not proven"
    elif computed > allowed:
        problem = f"decode computed {computed} prompt tokens itself (at most {allowed} allowed) and received {received}"
    elif received <= 0:
        problem = "decode received no KV"
    elif received < uncached_tokens - allowed:
        problem = f"decode received the KV of only {received} of {uncached_tokens} prompt tokens"
    return TransferProof(received, computed, problem)


@dataclass(frozen=True)
class AccuracyCheck:
    name: str
    passed: bool | None  # None: skipped
    message: str


@dataclass
class EvalResult:
    """The checks of one run. Filled in during the run, so that an interrupted run can still be reported."""

    name: str
    seconds: float = 0.0
    checks: list[AccuracyCheck] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # more keys for the JSON report

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed is not False for check in self.checks)

    def add_check(self, name: str, message: str, *, passed: bool | None) -> None:
        self.checks.append(AccuracyCheck(name, passed, message))

    def add_proof(self, name: str, proof: TransferProof) -> None:
        counts = f"decode received {proof.kv_tokens_received} prompt tokens and computed {proof.prompt_tokens_computed}"
        self.add_check(name, proof.problem or counts, passed=proof.problem is None)

    def as_json(self) -> dict[str, Any]:
        checks = [asdict(check) for check in self.checks]
        return {"name": self.name, "passed": self.passed, "seconds": self.seconds, "checks": checks, **self.details}

    def as_text(self) -> str:
        marks = {True: "ok  ", False: "FAIL", None: "skip"}
        text = f"{'PASSED' if self.passed else 'FAILED'} {self.name} ({self.seconds:.0f} s)"
        for check in self.checks:
            text += f"\n  {marks[check.passed]} {check.name}: {check.message}"
        return "\n".join(printable(line) for line in text.split("\n"))


def publish(results: Sequence[EvalResult], options: AccuracyOptions, as_json: bool) -> None:
    passed = all(result.passed for result in results)
    report = {"passed": passed, "runs": [result.as_json() for result in results]}
    print(json.dumps(report) if as_json else "\n".join(result.as_text() for result in results), flush=True)

    output = options.output
    has_answers = any(result.details.get("answers") for result in results)
    if not passed and has_answers and not output and not as_json:
        # Save a failed run's answers even without --output: they are slow to regenerate and needed for debugging.
        output = Path(tempfile.mkdtemp(prefix="disagg-accuracy-")) / "report.json"
    if output:
        write_json(output, report)
        note(f"The report is in {output}")
    if options.junit:
        write_file(options.junit, _junit_xml(results))


def _junit_xml(results: Sequence[EvalResult]) -> bytes:
    """A suite for each run, and a case for each check."""
    root = Element("testsuites", _junit_counts([check for result in results for check in result.checks]))
    for result in results:
        name = printable(result.name)
        suite = SubElement(root, "testsuite", _junit_counts(result.checks), name=name, time=f"{result.seconds:.1f}")
        for check in result.checks:
            case = SubElement(suite, "testcase", classname=name, name=printable(check.name))
            if check.passed:
                SubElement(case, "system-out").text = printable(check.message)
            else:
                SubElement(case, "skipped" if check.passed is None else "failure", message=printable(check.message))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _junit_counts(checks: Sequence[AccuracyCheck]) -> dict[str, str]:
    passed = [check.passed for check in checks]
    return {"tests": str(len(passed)), "failures": str(passed.count(False)), "skipped": str(passed.count(None))}

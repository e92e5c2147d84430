"""Prints and saves the outcomes."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from launcher.accuracy.junit import junit_xml
from launcher.accuracy.options import Method
from launcher.accuracy.outcome import Outcome
from launcher.measuring.output import note, write_file, write_json


def publish(outcomes: Sequence[Outcome], method: Method, as_json: bool) -> None:
    passed = all(outcome.passed for outcome in outcomes)
    report = {"passed": passed, "runs": [outcome.as_json() for outcome in outcomes]}
    print(json.dumps(report) if as_json else "\n".join(outcome.as_text() for outcome in outcomes), flush=True)
    output = method.output
    if not (output or passed or as_json) and any(outcome.details.get("answers") for outcome in outcomes):
        output = Path(tempfile.mkdtemp(prefix="disagg-accuracy-")) / "report.json"  # they may have taken an hour
    if output:
        write_json(output, report)
        note(f"The report is in {output}")
    if method.junit:
        write_file(method.junit, junit_xml(outcomes))

"""Outcomes as JUnit XML: a suite for each run, a case for each check."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from launcher.accuracy.outcome import Check, Outcome
from launcher.measuring.output import printable


def junit_xml(outcomes: Sequence[Outcome]) -> bytes:
    root = Element("testsuites", _counts([check for outcome in outcomes for check in outcome.checks]))
    for outcome in outcomes:
        name = printable(outcome.name)
        suite = SubElement(root, "testsuite", _counts(outcome.checks), name=name, time=f"{outcome.seconds:.1f}")
        for check in outcome.checks:
            case, message = SubElement(suite, "testcase", classname=name, name=printable(check.name)), check.message
            if check.passed:
                SubElement(case, "system-out").text = printable(message)
            else:
                SubElement(case, "skipped" if check.passed is None else "failure", message=printable(message))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _counts(checks: Sequence[Check]) -> dict[str, str]:
    results = [check.passed for check in checks]
    return {"tests": str(len(results)), "failures": str(results.count(False)), "skipped": str(results.count(None))}

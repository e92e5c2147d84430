"""`disagg doctor`: can this host run a deployment, and move KV quickly?"""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from launcher.cli.options import JsonFlag
from launcher.errors import Failed


class Device(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def doctor(
    device: Annotated[Device, typer.Option(help="auto: GPUs, if any.")] = Device.auto, as_json: JsonFlag = False
) -> None:
    """Check drivers, packages and limits, and make a real KV transfer between two processes."""
    from launcher.doctor.checks import examine

    findings = []
    for finding in examine(device.value):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    if failed := [finding.name for finding in findings if finding.verdict == "fail"]:
        raise Failed(f"These checks failed: {', '.join(failed)}.")

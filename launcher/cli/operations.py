"""An operator's commands: `status`, `logs`, `scale`, `sleep`, `wake`, `down` and `doctor`."""

import json
import sys
import time
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from disagg.settings import ADMIN_PREFIX
from launcher.cli.command_line import CONFIG_SUFFIXES
from launcher.cli.options import JsonFlag
from launcher.config.deployment import DeploymentConfig, read_config
from launcher.errors import Failed
from launcher.supervisor.logs import LogReader
from launcher.supervisor.record import (
    all_records,
    call_launcher,
    check_no_unrecorded,
    find_latest,
    find_running,
    not_running_message,
    stop_launcher,
)
from launcher.text import DUMMY_WEIGHTS_NOTE, first_sentence, format_link, note, table
from topology.errors import Refused
from topology.inventory import format_gpu_ids, format_size
from topology.planner import MAX_RANKS

DEFAULT_PORT: int = DeploymentConfig.model_fields["port"].default
CHANGES_SHOWN = 5
PortOption = Annotated[
    int | None,
    typer.Option("--port", metavar="N", min=0, max=65535, help=f"The deployment's API port. [default: {DEFAULT_PORT}]"),
]
ConfigArgument = Annotated[
    Path | None, typer.Argument(metavar="CONFIG", help="The deployment's config file, for its port.")
]
InstanceAndConfig = Annotated[
    list[str] | None,
    typer.Argument(metavar="[INSTANCE] [CONFIG]", help="An instance such as decode-0; a config file, for its port."),
]
CountOption = Annotated[int | None, typer.Option(metavar="N", min=0, max=MAX_RANKS)]


def find_port(port: int | None, config: Path | None) -> int:
    """As at the launch, the flag wins over the file."""
    in_file = read_config(config).port
    return in_file if port is None else port


def split_arguments(words: list[str] | None) -> tuple[str | None, Path | None]:
    """Splits the arguments into an instance's name and a config file, which may come in either order."""
    names = []
    files = []
    for word in words or ():
        path = Path(word).expanduser()
        if path.suffix.lower() in CONFIG_SUFFIXES or ((path.suffix or "/" in word) and path.exists()):
            files.append(path)
        else:
            names.append(word)
    if len(names) > 1 or len(files) > 1:
        raise Refused("Give at most one instance and one config file, whose name ends in .yaml or .json.")
    return next(iter(names), None), next(iter(files), None)


def status(
    config: ConfigArgument = None,
    as_json: JsonFlag = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    port: PortOption = None,
) -> None:
    """Show each instance's state, load and totals, and each link's rate."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def current() -> str:
        return _render(call_launcher(api_port, "/status"), as_json)

    api_port = find_port(port, config)
    if watch and not as_json and Console().is_terminal:
        with Live(auto_refresh=False) as screen:
            while True:
                screen.update(Text(current()), refresh=True)
                time.sleep(1)
    print(current(), flush=True)
    while watch:
        time.sleep(1)
        print(current(), flush=True)


def _render(report: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(report)
    router = report["router"]
    states = [each["state"] for each in router["processes"]]
    routers = f"Routers: {states.count('ready')} of {len(states)} ready" if states[1:] else f"Router: {states[0]}"
    readiness = report["pause"] or ("ready" if report["ready"] else "not ready")
    lines = [
        f"{report['model']} at {report['url']}: {readiness}, {report['active_requests']} active requests",
        f"{routers}, {router['restarts']} restarts. Dashboard: {report['dashboard'] or 'none'}",
        "",
        *table([_instance_row(instance) for instance in report["instances"]]),
        "",
    ]
    for link in report["links"]:
        rate = format_link(link["bytes_per_second"], link["path"]) if link["bytes_per_second"] else "not timed"
        lines.append(f"{link['source']} -> {link['target']}: {link['error'] or rate}")
    if report["dummy_weights"]:
        lines.append(f"warning: {DUMMY_WEIGHTS_NOTE}")
    lines += [f"warning: {link['warning']}" for link in report["links"] if link["warning"]]
    for service in [*router["processes"], *report["instances"]]:
        if service["last_error"]:
            lines.append(f"{service['name']} last failed because {service['last_error']}")
    lines += _describe_changes(report)
    return "\n".join(lines).rstrip()


def _describe_changes(report: dict[str, Any]) -> list[str]:
    lines = [""]
    if report["revision"]:
        lines.append(f"Weights: {report['weights']} at {report['revision']}")
    elif any(instance["version"] > 1 for instance in report["instances"]):
        lines.append(f"Weights: {report['weights']}")
    if report["has_trainer_weights"]:
        lines.append("A trainer has updated the weights.")
    if adapters := report["adapters"]:
        lines.append("Adapters: " + ", ".join(f"{name} ({digest})" for name, digest in adapters.items()))
    if autoscale := report["autoscale"]:
        bounds = [f"{autoscale[role]['min']} to {autoscale[role]['max']} {role}" for role in ("prefill", "decode")]
        obstacle = f" It is blocked: {autoscale['obstacle']}" if autoscale["obstacle"] else ""
        lines.append(f"Autoscaling keeps {' and '.join(bounds)} instances.{obstacle}")
    for change in report["changes"][-CHANGES_SHOWN:]:
        began = time.strftime("%H:%M:%S", time.localtime(change["time"]))
        what = "; ".join(each["text"] for each in change["options"] or change["steps"])
        because = f", because {change['reason']}" if change["reason"] else ""
        error = f": {first_sentence(change['error'])}" if change["error"] else ""
        outcome = describe_progress(change) or change["state"]
        lines.append(f"{began} {change['cause']}: {what}{because} [{outcome}{error}]")
    return lines


def describe_progress(change: dict[str, Any]) -> str | None:
    """What a change is doing now, unless it has ended or is being planned."""
    steps = change["steps"]
    done = change["steps_done"]
    if change["state"] == "running" and done < len(steps):
        return f"step {done + 1} of {len(steps)}: {steps[done]['text']}"
    return {"waiting": "waiting for an earlier change", "rolling back": "rolling back"}.get(change["state"])


def _instance_row(instance: dict[str, Any]) -> dict[str, str]:
    state = instance["state"]
    if state in ("starting", "restarting", "draining") and instance["stage"] != "ready":
        state += f": {instance['stage']}"
    total_blocks = instance["total_blocks"]
    return {
        "INSTANCE": instance["name"],
        "STATE": state,
        "NODE": instance["node"],
        "GPUS": format_gpu_ids(instance["gpus"]) or "-",
        "RUNNING": str(instance["running"]),
        "WAITING": str(instance["waiting"]),
        "KV USED": f"{1 - instance['free_blocks'] / total_blocks:.0%}" if total_blocks else "-",
        "PREFILLED": f"{instance.get('prompt_tokens_computed', 0):,}",
        "RECEIVED": f"{instance.get('kv_tokens_received', 0):,}",
        "SENT": format_size(instance.get("kv_bytes_sent", 0)),
        "RESTARTS": str(instance["restarts"]),
    }


def logs(
    arguments: InstanceAndConfig = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the deployment ends.")] = False,
    port: PortOption = None,
) -> None:
    """Print the logs of the deployment on a port, or of the last one there. INSTANCE can be router, launcher or ray."""
    instance, config = split_arguments(arguments)
    port = find_port(port, config)
    record = find_latest(port)
    if record is None:
        check_no_unrecorded(port)
        raise Failed(not_running_message(port))
    folder = Path(record.folder)
    names = sorted(path.stem for path in folder.glob("*.log"))
    if instance is not None and instance not in names:
        raise Refused(f"There is no log of {instance!r}. Choose from: {', '.join(names)}.")

    reader = LogReader(folder, lambda name: instance in (None, name), with_names=instance is None)
    while True:
        more_to_come = follow and record.running  # check before reading, so that the last lines are not missed
        reader.copy_to(sys.stdout)
        if not more_to_come:
            return
        time.sleep(0.3)


def scale(
    config: ConfigArgument = None,
    prefill_instances: CountOption = None,
    decode_instances: CountOption = None,
    as_json: JsonFlag = False,
    port: PortOption = None,
) -> None:
    """Add, remove or convert instances, and wait until they serve. Also replaces instances that are `failed`."""
    if prefill_instances is None and decode_instances is None:
        raise Refused("Give --prefill-instances, --decode-instances, or both.")
    counts = {"prefill": prefill_instances, "decode": decode_instances}
    report = call_launcher(find_port(port, config), "/scale", counts)
    print(_render(report, as_json))


def sleep(
    config: ConfigArgument = None,
    level: Annotated[
        int, typer.Option(min=1, max=2, metavar="1|2", help="1 keeps the weights in host memory; 2 loads them again.")
    ] = 1,
    as_json: JsonFlag = False,
    port: PortOption = None,
) -> None:
    """Give the GPUs' memory back. Requests that outlast the drain, and new ones, wait for `disagg wake`."""
    reply = call_launcher(find_port(port, config), f"{ADMIN_PREFIX}/sleep", dict(level=level, mode="keep", drain=True))
    print(json.dumps(reply) if as_json else "The deployment is asleep. `disagg wake` resumes it.")


def wake(config: ConfigArgument = None, as_json: JsonFlag = False, port: PortOption = None) -> None:
    """Take the GPUs' memory again, and serve. It also ends a trainer's pause."""
    port = find_port(port, config)
    reply = call_launcher(port, f"{ADMIN_PREFIX}/wake_up", {})
    call_launcher(port, f"{ADMIN_PREFIX}/resume", {})
    print(json.dumps(reply) if as_json else "The deployment is awake.")


def down(config: ConfigArgument = None, port: PortOption = None) -> None:
    """Drain the requests, then stop every process of a deployment."""
    port = find_port(port, config)
    record = find_running(port)
    if record is None:
        check_no_unrecorded(port)
        note(not_running_message(port))
        return
    stop_launcher(record)
    ended = next((each for each in all_records() if each.folder == record.folder), record)
    if ended.requests_cut_off:
        note(ended.describe_cut_off())
    note(f"The deployment on port {port} has ended.")


class DeviceChoice(StrEnum):
    auto = "auto"
    cuda = "cuda"
    cpu = "cpu"


def doctor(
    device: Annotated[DeviceChoice, typer.Option(help="auto: GPUs, if any.")] = DeviceChoice.auto,
    as_json: JsonFlag = False,
) -> None:
    """Check drivers, packages and limits, and make a real KV transfer between two processes."""
    from launcher.doctor import run_checks

    findings = []
    for finding in run_checks(device.value):
        findings.append(finding)
        if not as_json:
            print(finding, flush=True)
    if as_json:
        print(json.dumps({"checks": [asdict(finding) for finding in findings]}))
    failed = [finding.name for finding in findings if finding.verdict == "fail"]
    if failed:
        raise Failed(f"These checks failed: {', '.join(failed)}.")

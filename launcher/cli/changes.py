"""`disagg apply` and `disagg restart`. The launcher plans and makes the change; these commands only report on it."""

import json
import sys
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from disagg.checkpoint.hub import absolute_location
from launcher.cli.applied_file import differences, keys_to_apply, remember_admin_key, unapplied_variable_note
from launcher.cli.operations import InstanceAndConfig, PortOption, describe_progress, find_port, split_arguments
from launcher.cli.options import ConfigFile, JsonFlag, deployment_options
from launcher.config.deployment import given_options, read_config
from launcher.config.parsing import Overrides
from launcher.errors import Failed
from launcher.supervisor.record import call_launcher, running_record
from launcher.text import note
from topology.errors import Refused

POLL_SECONDS = 0.2
INTERRUPTED_STATUS = 130
UNCHANGED = "The deployment already has these settings."
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")]
UnsetOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY", help="Reset an option to its default, such as decode.block_size.")
]


@deployment_options
def apply(
    overrides: Overrides,
    config: ConfigFile = None,
    unset: UnsetOption = None,
    dry: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Change options, instance counts or weights with a rolling update. --port selects the deployment."""
    from_file = read_config(config)
    options = given_options(from_file, overrides)
    port = find_port(options.pop("port", None), None)
    record = running_record(port)
    if "model" in options:  # the launcher has another working directory
        options["model"] = absolute_location(options["model"])
    unset_names = {key.replace("-", "_") for key in unset or ()}
    keys = options.pop("api_key", [])
    if "api_key" not in overrides:
        keys = keys_to_apply(record, from_file, "api_key" in unset_names)
    if keys:
        options["api_key"] = keys
    if "admin_key" not in {*overrides, *unset_names} and record.has_keys("admin-in-file", [from_file.admin_key or ""]):
        del options["admin_key"]  # a flag may have replaced it because it leaked

    body = {"options": options, "unset": unset or [], "dry_run": dry, "keys_in_file": from_file.api_key}
    change = _follow(port, call_launcher(port, "/apply", body), as_json)
    if change["state"] == "done":
        remember_admin_key(record, from_file)

    differing = []
    if config and not change["error"]:
        in_force = call_launcher(port, "/status")["settings"]
        pending = [each["name"] for each in change["options"]] if dry else []
        differing = differences(record, in_force, from_file, ignored=pending)
        change["differs_from_file"] = list(map(asdict, differing))
    _report(change, as_json, "The file changes nothing." if differing else UNCHANGED)
    if differing:
        note(f"note: These settings in force differ from {config}. `--unset KEY` gives one the file's value.")
        note("\n".join(f"  {each}" for each in differing))
    if not keys and (text := unapplied_variable_note(record)):
        note(f"note: {text}")


def restart(
    arguments: InstanceAndConfig = None, dry: DryRunFlag = False, as_json: JsonFlag = False, port: PortOption = None
) -> None:
    """Restart one instance, or all of them one at a time, without losing requests."""
    instance, config = split_arguments(arguments)
    port = find_port(port, config)
    _report(_follow(port, call_launcher(port, "/restart", {"instance": instance, "dry_run": dry}), as_json), as_json)


def _follow(port: int, change: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """Polls the change until it ends. Ctrl-C rolls it back; if this command dies otherwise, the change continues."""
    path = f"/changes/{change['id']}"
    has_shown_plan = interrupted = False
    last_progress = None
    while not change["ended"]:
        try:
            time.sleep(POLL_SECONDS)
            change = call_launcher(port, path)
            if not has_shown_plan and change["state"] != "refused" and (change["options"] or change["steps"]):
                has_shown_plan = True
                _print_plan(change, as_json)
            if (progress := describe_progress(change)) and progress != last_progress:
                last_progress = progress
                note(progress[0].upper() + progress[1:])
        except Failed as error:
            raise Failed(f"The change has not finished. {error}") from None
        except KeyboardInterrupt:
            if interrupted:
                note(f"The launcher continues the rollback. `disagg status --port {port}` shows its progress.")
                raise typer.Exit(INTERRUPTED_STATUS) from None
            interrupted = True
            note("Cancelling. A second Ctrl-C stops waiting for that.")
            change = call_launcher(port, f"{path}/cancel", {})
    return change


def _report(change: dict[str, Any], as_json: bool, if_unchanged: str = UNCHANGED) -> None:
    """Returns only if the change has succeeded."""
    if change["state"] == "refused":
        raise Refused(change["error"])
    if as_json:
        print(json.dumps(change))
    if change["state"] == "cancelled":
        note(change["error"] or "Nothing has changed.")
        raise typer.Exit(INTERRUPTED_STATUS)
    if change["error"]:
        raise Failed(change["error"])
    if not change["steps"] and not change["options"]:
        print(if_unchanged, file=sys.stderr if as_json else sys.stdout)
    elif change["state"] == "done":
        note("Done.")


def _print_plan(change: dict[str, Any], as_json: bool) -> None:
    lines = [each["text"] for each in change["options"]]
    lines += [f"{number}. {step['text']}" for number, step in enumerate(change["steps"], 1)]
    print("\n".join(lines), file=sys.stderr if as_json else sys.stdout, flush=True)
    for text in change["notes"]:
        note(f"note: {text}")

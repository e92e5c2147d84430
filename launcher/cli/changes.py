"""`disagg apply` and `disagg restart`. The launcher plans and makes the change; these commands only follow it."""

import json
import sys
import time
from dataclasses import asdict
from typing import Annotated, Any

import typer

from disagg.checkpoint.hub import absolute_location
from launcher.cli.applied_file import differences, keys_to_apply, unapplied_variable_note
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
    list[str] | None, typer.Option(metavar="KEY", help="Put an option back to its default, such as decode.block_size.")
]


@deployment_options
def apply(
    overrides: Overrides,
    config: ConfigFile = None,
    unset: UnsetOption = None,
    dry: DryRunFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Change a running deployment's options, sizes or weights, and lose no request. --port says which deployment."""
    from_file = read_config(config)
    options = given_options(from_file, overrides)
    port = find_port(options.pop("port", None), None)
    record = running_record(port)
    if "model" in options:  # the launcher has another working folder
        options["model"] = absolute_location(options["model"])
    unsets_keys = any(key.replace("-", "_") == "api_key" for key in unset or ())
    keys = options.pop("api_key", [])
    if "api_key" not in overrides:
        keys = keys_to_apply(record, from_file, unsets_keys)
    if keys:
        options["api_key"] = keys

    body = {"options": options, "unset": unset or [], "dry_run": dry, "keys_in_file": from_file.api_key}
    change = _follow(port, call_launcher(port, "/apply", body), as_json)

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
    """Replace one instance, or each in turn, with new processes, and lose no request."""
    instance, config = split_arguments(arguments)
    port = find_port(port, config)
    _report(_follow(port, call_launcher(port, "/restart", {"instance": instance, "dry_run": dry}), as_json), as_json)


def _follow(port: int, change: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """Returns the change once it is over. Ctrl-C takes it back; any other end of this command leaves it going."""
    path = f"/changes/{change['id']}"
    printer = ChangePrinter(as_json)
    interrupted = False
    while not change["ended"]:
        try:
            time.sleep(POLL_SECONDS)
            change = call_launcher(port, path)
            printer.show(change)
        except Failed as error:
            raise Failed(f"The change has not finished. {error}") from None
        except KeyboardInterrupt:
            if interrupted:
                note(f"The launcher goes on by itself. `disagg status --port {port}` shows how far it is.")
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


class ChangePrinter:
    """Prints each thing once: the plan on stdout, unless that is kept for JSON, and the progress on stderr."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._has_shown_plan = False
        self._last_progress: str | None = None

    def show(self, change: dict[str, Any]) -> None:
        is_planned = change["state"] not in ("waiting", "planning", "refused")
        if is_planned and not self._has_shown_plan and (change["options"] or change["steps"]):
            self._has_shown_plan = True
            print(_describe_plan(change), file=sys.stderr if self._as_json else sys.stdout, flush=True)
            for text in change["notes"]:
                note(f"note: {text}")
        progress = describe_progress(change)
        if progress and progress != self._last_progress:
            self._last_progress = progress
            note(progress[0].upper() + progress[1:])


def _describe_plan(change: dict[str, Any]) -> str:
    lines = [each["text"] for each in change["options"]]
    lines += [f"{number}. {step['text']}" for number, step in enumerate(change["steps"], 1)]
    return "\n".join(lines)

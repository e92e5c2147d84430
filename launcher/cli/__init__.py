"""The `disagg` command. A subcommand imports slow modules inside its function, so that the others start quickly."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from launcher.cli.changes import apply, restart
from launcher.cli.command_line import VllmStyleCommand
from launcher.cli.launch import launch, plan
from launcher.cli.measure import accuracy, bench
from launcher.cli.operations import doctor, down, logs, scale, sleep, status, wake
from launcher.cli.simulate import calibrate, simulate
from launcher.errors import Failed
from topology.errors import Refused

COMMANDS: list[Callable[..., None]] = [
    plan,
    launch,
    status,
    logs,
    scale,
    apply,
    restart,
    sleep,
    wake,
    down,
    accuracy,
    bench,
    simulate,
    calibrate,
    doctor,
]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command(cls=VllmStyleCommand)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"disagg {version('disagg')}")
        raise typer.Exit


@app.callback()
def disagg(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serve an LLM with prefill and decode on separate GPUs."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for ASCII locales
    try:
        app(prog_name="disagg")
    except (Refused, Failed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)

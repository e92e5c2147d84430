"""The `disagg` command. It imports only the module of the subcommand that runs, so that short ones start quickly.

For the same reason, a subcommand imports Ray and torch inside its function.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from launcher.cli.command_line import VllmStyleCommand
from launcher.errors import Failed
from topology.errors import Refused

COMMANDS = {  # each is a function in this module of the package; --help lists them in this order
    "plan": "launch",
    "launch": "launch",
    "status": "operations",
    "logs": "operations",
    "scale": "operations",
    "apply": "changes",
    "restart": "changes",
    "sleep": "operations",
    "wake": "operations",
    "down": "operations",
    "accuracy": "measure",
    "bench": "measure",
    "simulate": "simulate",
    "calibrate": "simulate",
    "doctor": "operations",
}


def new_app(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(disagg)
    for name in commands:
        app.command(cls=VllmStyleCommand)(getattr(import_module(f"{__name__}.{COMMANDS[name]}"), name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # slow to import

        print(f"disagg {version('disagg')}")
        raise typer.Exit


def disagg(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Serve an LLM with prefill and decode on separate GPUs."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for ASCII locales
    named = [word for word in sys.argv[1:2] if word in COMMANDS]
    try:
        new_app(named or COMMANDS)(prog_name="disagg")
    except (Refused, Failed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refused) else 1)

"""`disagg scale`: change the number of instances of a running deployment."""

import json
from typing import Annotated

import typer

from launcher.cli.options import JsonFlag
from launcher.cli.port import DEFAULT_PORT, Port
from launcher.cli.status import status_text
from topology.errors import Refused
from topology.planner import MAX_RANKS


def scale(
    prefill_instances: Annotated[int | None, typer.Option(metavar="N", min=0, max=MAX_RANKS)] = None,
    decode_instances: Annotated[int | None, typer.Option(metavar="N", min=0, max=MAX_RANKS)] = None,
    as_json: JsonFlag = False,
    port: Port = DEFAULT_PORT,
) -> None:
    """Add, remove or convert instances, and return when that is done. Replaces any that have failed for good."""
    from launcher.control.client import ask

    if prefill_instances is None and decode_instances is None:
        raise Refused("Give --prefill-instances, --decode-instances, or both.")
    view = ask(port, "/scale", {"prefill": prefill_instances, "decode": decode_instances})
    print(json.dumps(view) if as_json else status_text(view))

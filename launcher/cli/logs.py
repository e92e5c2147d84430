"""`disagg logs`: what a deployment's processes have written, even after it has ended."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.port import DEFAULT_PORT, Port
from launcher.errors import Failed
from topology.errors import Refused


def logs(
    instance: Annotated[
        str | None, typer.Argument(metavar="[INSTANCE]", help="Such as decode-0; or router, launcher or ray.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the deployment ends.")] = False,
    port: Port = DEFAULT_PORT,
) -> None:
    """Print the logs of the deployment on a port, or of the last one there."""
    from launcher.control.record import all_records, find_running, none_on

    record = find_running(port) or next((each for each in all_records() if each.port == port), None)
    if record is None:
        raise Failed(none_on(port))
    names = sorted(path.stem for path in Path(record.folder).glob("*.log"))
    if instance is not None and instance not in names:
        raise Refused(f"There is no log of {instance!r}. Choose from: {', '.join(names)}.")
    offsets: dict[Path, int] = {}
    while True:
        more = follow and record.running
        for path in sorted(Path(record.folder).glob("*.log")):
            if instance in (None, path.stem):
                offsets[path] = _print_from(path, offsets.get(path, 0), "" if instance else f"{path.stem} | ")
        if not more:
            return
        time.sleep(0.3)


def _print_from(path: Path, offset: int, prefix: str) -> int:
    with path.open("rb") as file:
        file.seek(offset if offset <= path.stat().st_size else 0)  # a shorter file has been rotated
        sys.stdout.writelines(prefix + line.decode(errors="replace") for line in file)
        sys.stdout.flush()
        return file.tell()

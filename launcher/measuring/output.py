"""Progress, notes and report files."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm  # type: ignore[import-untyped]

from launcher.errors import Failed
from topology.errors import Refused


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """One line that is safe for a terminal and for XML, whatever a server or a file put in it."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], object]]:
    with tqdm(desc=title, total=total, unit="req", mininterval=0.1 if sys.stderr.isatty() else 30) as bar:
        yield bar.update


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """By flag. A long run must not end at a file that cannot be written, nor overwrite what it read."""
    taken = {path.resolve() for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise Refused(f"{flag} {path} would overwrite another file of this run. Choose another name.")
        taken.add(path.resolve())
        existing = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
        if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
            raise Refused(f"{flag} {path} cannot be written as a file. Choose another path.")


def write_file(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise Failed(f"Cannot write {path}: {error.strerror}.") from None


def write_json(path: Path, report: object) -> None:
    write_file(path, json.dumps(report, indent=1).encode() + b"\n")

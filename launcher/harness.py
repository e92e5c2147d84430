"""What `disagg accuracy` and `disagg bench` share: the server under test, JSONL input, progress and report files."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import ConfigDict

from launcher.config.deployment import DeploymentConfig, override
from launcher.config.parsing import Overrides, Schema, flag_name
from launcher.endpoint import Endpoint, find_own_deployment
from launcher.errors import Failed
from launcher.planning import ResolvedConfig, resolve
from topology.errors import Refused

CLIENT_OPTIONS = ("model", "served_model_name", "api_key")  # the deployment's options that still apply with --url


@dataclass(frozen=True)
class ServerUnderTest:
    """A server that already runs at `url`, or else a deployment of `config` that is launched for the measurement."""

    config: DeploymentConfig
    url: str | None = None
    key_is_flag: bool = False  # the keys came from this command's flags, so they may be sent to `url`

    @property
    def model(self) -> str | None:
        return self.config.served_model_name or self.config.model

    def check_launch(self) -> ResolvedConfig | None:
        """Refuses now what a launch on this host would refuse later. A cluster's hardware is known only at launch."""
        if self.url or self.config.address:
            return None
        return resolve(self.config, trust_hardware=False)

    @contextmanager
    def serving(self) -> Iterator[Endpoint]:
        """A key from the environment or a config file is sent only to the user's own deployment."""
        from launcher.processes import signals_raise
        from launcher.supervisor.deployment import launched

        key = next(iter(self.config.api_key), None)  # only the first key may use X-Disagg-Route
        if self.url:
            own = find_own_deployment(self.url)
            with signals_raise():  # as a launch does, so that a cancelled job still saves its results
                yield replace(own or Endpoint(self.url), api_key=key if own or self.key_is_flag else None)
            return
        # Nobody else uses this deployment, so it need not claim the usual port or start a dashboard.
        defaults = {"port": 0, "dashboard": False}
        unset = {name: value for name, value in defaults.items() if name not in self.config.model_fields_set}
        # Ray prints to stdout, which must hold only the report.
        with redirect_stdout(sys.stderr), launched(override(self.config, unset)) as deployment:
            yield Endpoint(deployment.url, key, self.config.ssl_certfile)


def base_url(url: str) -> str:
    """Takes --url as people paste it: with or without the scheme, /v1 or an endpoint."""
    full = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(full)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        valid = False
    if not valid:
        raise Refused("--url must look like http://127.0.0.1:8192. A key goes in --api-key.")
    return re.sub(r"(/v1(/(chat/)?completions)?)?/*$", "", full, count=1)


def refuse_launch_options(overrides: Overrides, *also_allowed: str) -> None:
    """With --url, launch options would have no effect, yet the report would seem to measure them."""
    for name, value in overrides.items():
        if name not in (*CLIENT_OPTIONS, *also_allowed):
            path = (name, next(iter(value))) if isinstance(value, dict) else (name,)
            raise Refused(
                f"{flag_name(path)} is for a launch, but --url names a running server. Leave one of them out."
            )


class JsonlRecord(Schema):
    """One line of a JSONL file."""

    model_config = ConfigDict(str_strip_whitespace=False)  # whitespace in a prompt is significant

    @classmethod
    def read_file(cls, path: Path) -> list[Self]:
        records = [cls.from_line(line, f"{path}, line {number}") for number, line in read_lines(path)]
        if not records:
            raise Refused(f"{path} is empty; it needs one JSON object on each line.")
        return records

    @classmethod
    def from_line(cls, line: str, source: str) -> Self:
        try:
            data = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too large"
            raise Refused(
                f"{source}: not valid JSON ({why}). Each line holds one whole object; is it cut short?"
            ) from None
        if not isinstance(data, dict):
            raise Refused(
                f"{source}: each line must hold one JSON object, with the keys {', '.join(cls.model_fields)}."
            )
        return cls.from_data(data, source)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text, or is cut short. Save or copy it again, as UTF-8.") from None


def printable(text: str) -> str:
    """One line that is safe for a terminal and for XML, whatever a server or a file put in it."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


@contextmanager
def progress_bar(title: str, total: int, unit: str = "req") -> Iterator[Callable[[], object]]:
    """Yields the function that counts one more unit."""
    from tqdm import tqdm  # type: ignore[import-untyped]  # slow to import

    with tqdm(desc=title, total=total, unit=unit, mininterval=0.1 if sys.stderr.isatty() else 30) as bar:
        yield bar.update


def check_output_paths(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Checks before a long run that each output is writable and is not also an input. `outputs` is by flag."""
    taken = {path.resolve() for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise Refused(f"{flag} {path} would overwrite another file of this run. Choose another name.")
        if not _is_writable(path):
            raise Refused(f"{flag} {path} cannot be written as a file. Choose another path.")
        taken.add(path.resolve())


def _is_writable(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    ancestor = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    return ancestor.is_dir() and os.access(ancestor, os.W_OK)


def write_file(path: Path, content: bytes, *, private: bool = False) -> None:
    """Only the owner can read a `private` file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if private and (path.is_file() or not path.exists()):  # not /dev/stdout
            path.touch(0o600)
            path.chmod(0o600)
        path.write_bytes(content)
    except OSError as error:
        raise Failed(f"Cannot write {path}: {error.strerror}.") from None


def unused_path(path: Path) -> Path:
    """For a file that the user did not name: `path`, or else the first of NAME-2, NAME-3, ... that is free."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))


def write_json(path: Path, report: object) -> None:
    write_file(path, json.dumps(report, indent=1).encode() + b"\n")

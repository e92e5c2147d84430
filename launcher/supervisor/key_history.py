"""Which API keys a deployment has, and which its config file last had. `apply` compares a file's keys with both.

A flag or DISAGG_API_KEY may have replaced the file's keys, perhaps because those had leaked. Applying the same file for
another setting must not bring them back. Only digests are stored, in the launch's folder. The launcher writes them,
because a change goes on after its `apply` command has died.
"""

import hmac
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from launcher.supervisor.record import LaunchRecord

KeySource = Literal["in-force", "in-file"]


def remember_keys(record: LaunchRecord, source: KeySource, keys: Sequence[str]) -> None:
    record.write_private(f"keys-{source}", _digest(record, keys))


def are_remembered(record: LaunchRecord, source: KeySource, keys: Sequence[str]) -> bool:
    path = Path(record.folder, f"keys-{source}")
    return path.exists() and path.read_bytes() == _digest(record, keys)


def _digest(record: LaunchRecord, keys: Sequence[str]) -> bytes:
    return hmac.new(record.token.encode(), json.dumps(list(keys)).encode(), "sha256").hexdigest().encode()

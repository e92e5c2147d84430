"""Snapshots the tokenizer, chat templates and generation defaults of a model version.

The router rereads them when it restarts and when a grammar process starts. By then, the model's own folder may have
been overwritten with another version.
"""

import shutil
import tempfile
from pathlib import Path

from disagg.checkpoint.digests import Digests, fingerprint, hash_files
from disagg.checkpoint.hub import text_files
from topology.errors import Refused


def copy_text_files(folder: Path, trust_remote_code: bool, parent: Path) -> tuple[Path, Digests]:
    """Copies the files to a folder in `parent` that is named by their hash. Returns that folder and their digests."""
    try:
        with tempfile.TemporaryDirectory(dir=parent) as draft:
            copies = {}
            for name, path in text_files(folder, trust_remote_code).items():
                copies[name] = Path(draft, name)
                copies[name].parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copies[name])
            digests = hash_files(copies)
            copy = parent / fingerprint(digests)
            if not copy.exists():
                Path(draft).rename(copy)
    except OSError as error:
        raise Refused(f"Cannot copy the tokenizer from {folder} to {parent}: {error.strerror}.") from None
    return copy, digests

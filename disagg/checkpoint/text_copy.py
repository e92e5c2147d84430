"""Keeps a version's tokenizer, templates and generation defaults apart from the model's folder.

The router reads them again when it restarts, and when a grammar process starts. The folder may by then hold the files
of another version.
"""

import shutil
import tempfile
from pathlib import Path

from disagg.checkpoint.digests import Digests, fingerprint, hash_files
from disagg.checkpoint.hub import text_files
from topology.errors import Refused


def copy_text_files(folder: Path, trust_remote_code: bool, parent: Path) -> tuple[Path, Digests]:
    """Returns the copy, which is a folder in `parent`, and what it holds. Versions with equal files share one."""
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

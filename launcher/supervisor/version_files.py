"""The digests of the files that make up one version of the model. Every instance of the version must match them.

`apply` hashes the files when it plans a version. A launch takes the weights' digests from the first instance that
loads them, which saves reading the checkpoint twice.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from disagg.checkpoint.digests import Digests, LoadedFiles, fingerprint, hash_files
from disagg.settings import ReceivedFile
from launcher.planning import ResolvedConfig
from launcher.supervisor.backends import backend_of
from topology.errors import Refused

NAMES_SHOWN = 3


@dataclass(frozen=True)
class ReceivedUpdate:
    """Some or all of the model's tensors, from a trainer."""

    name: str
    tensor_names: frozenset[str] = field(compare=False)
    files: dict[str, ReceivedFile] = field(compare=False)  # by node

    def on(self, node: str) -> ReceivedFile:
        if node not in self.files:
            raise Refused(
                f"The node {node} lacks the trainer's weights, as it had no instance when the trainer connected."
            )
        return self.files[node]


@dataclass
class VersionFiles:
    in_folder: bool = False  # otherwise they are a hub commit, of which a node may have cached only some files
    weights: Digests = field(default_factory=dict)  # empty while unknown
    text: Digests = field(default_factory=dict)  # of the config, the tokenizer and the templates
    received: tuple[ReceivedUpdate, ...] = ()  # they replace the files' tensors; oldest first

    @classmethod
    def read(cls, resolved: ResolvedConfig, *, weights: bool) -> Self:
        """Hashes the files on the launcher's node."""
        if not resolved.model_location:
            return cls()
        weight_paths, text_paths = backend_of(resolved).find_files()
        in_folder = Path(resolved.model_location).is_dir()
        return cls(in_folder, hash_files(weight_paths) if weights else {}, hash_files(text_paths))

    def __str__(self) -> str:
        return fingerprint(self.weights | self.text)

    def changed(self, weights: Digests, text: Digests, *, all_text: bool = True) -> list[str]:
        """The names of the files that differ. `all_text` says whether `text` lists every text file."""
        names = _differing(self.weights, weights, complete=self.in_folder and bool(self.weights and weights))
        return names + _differing(self.text, text, complete=self.in_folder and all_text)

    def admit(self, loaded: LoadedFiles, *, all_text: bool) -> list[str]:
        """Like `changed`. If none differ, it adds the files that were not known yet to the version."""
        changed = self.changed(loaded.weights, loaded.text, all_text=all_text)
        if not changed:
            self.weights |= loaded.weights
            self.text |= loaded.text
        return changed


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _differing(known: Digests, seen: Digests, complete: bool) -> list[str]:
    """If both are `complete` lists of a folder, an added or removed file also counts as a difference."""
    names = known.keys() & seen.keys()
    if complete:  # a file outside the folder need not exist on the launcher's node
        names |= {name for name in known.keys() ^ seen.keys() if not Path(name).is_absolute()}
    return sorted(name for name in names if known.get(name) != seen.get(name))

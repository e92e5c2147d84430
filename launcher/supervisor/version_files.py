"""The content of the files that make up one version of the model. Whatever serves that version must have read these.

`apply` hashes the files when it plans a version. A launch leaves the weights to the first instance that loads them,
which spares it a pass over the checkpoint.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from disagg.checkpoint.digests import Digests, LoadedFiles, fingerprint, hash_files
from disagg.checkpoint.hub import find_folder, text_files, weight_files_by_name
from launcher.planning import ResolvedConfig
from launcher.vllm.command import VllmInvocation
from launcher.vllm.weights import VllmFiles

NAMES_SHOWN = 3


@dataclass
class VersionFiles:
    in_folder: bool = False  # otherwise they are a commit's, and each node's cache may hold only some of them
    weights: Digests = field(default_factory=dict)  # empty while unknown
    text: Digests = field(default_factory=dict)  # of the config, the tokenizer and the templates
    fingerprint: str | None = None  # as the first instance reported it

    @classmethod
    def read(cls, resolved: ResolvedConfig, *, weights: bool) -> Self:
        """As they are on the launcher's node now."""
        if not resolved.model_location:
            return cls()
        weight_paths, text_paths = _find_files(resolved)
        in_folder = Path(resolved.model_location).is_dir()
        return cls(in_folder, hash_files(weight_paths) if weights else {}, hash_files(text_paths))

    def __str__(self) -> str:
        return fingerprint(self.weights | self.text)

    def changed(self, weights: Digests, text: Digests, *, all_text: bool = True) -> list[str]:
        """The names of the files that differ. A process that reads only some text files passes `all_text=False`."""
        names = _differing(self.weights, weights, complete=self.in_folder and bool(self.weights and weights))
        return names + _differing(self.text, text, complete=self.in_folder and all_text)

    def admit(self, loaded: LoadedFiles, *, all_text: bool) -> list[str]:
        """Like `changed`. If none differ, the files that were unknown so far become part of the version."""
        changed = self.changed(loaded.weights, loaded.text, all_text=all_text)
        if not changed:
            self.weights |= loaded.weights
            self.text |= loaded.text
            self.fingerprint = self.fingerprint or loaded.fingerprint
        return changed


def list_names(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _differing(known: Digests, seen: Digests, complete: bool) -> list[str]:
    """If both are `complete` lists of a folder, an added or a removed file differs too."""
    names = known.keys() & seen.keys()
    if complete:  # a file outside the folder need not exist on the launcher's node
        names |= {name for name in known.keys() ^ seen.keys() if not Path(name).is_absolute()}
    return sorted(name for name in names if known.get(name) != seen.get(name))


def _find_files(resolved: ResolvedConfig) -> tuple[dict[str, Path], dict[str, Path]]:
    """The weights, and the text files."""
    config = resolved.config
    if resolved.engine == "vllm":
        files = VllmFiles.of(VllmInvocation.of(resolved, resolved.plan.instances[0]))
        return files.weights(), files.text()
    folder = find_folder(resolved.model_location, config.revision)
    if folder is None:
        return {}, {}
    weights = {} if config.load_format == "dummy" else weight_files_by_name(folder)
    return {name: path for name, path in weights.items() if path.exists()}, text_files(folder, config.trust_remote_code)

"""Hashes the files that vLLM loads. NixlConnector does not compare them, and would pass KV between different models."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from disagg.checkpoint.digests import Digests, FileHasher, LoadedFiles, combine, fingerprint
from disagg.checkpoint.hub import (
    CONFIG,
    QUANT_CONFIG,
    WEIGHT_PATTERNS,
    find_folder,
    present_files,
    text_files,
    weight_files,
)
from launcher.config.vllm_options import vllm_flag_values
from launcher.vllm.command import VllmInvocation
from launcher.vllm.finite import FiniteScan
from topology.errors import Refused

# The variables that set the hub's cache, in order of precedence, each with the cache's subfolder.
CACHE_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}
TEXT_FLAGS = ("--tokenizer", "--chat-template", "--hf-config-path", "--generation-config")  # each may name a path
MODEL_FLAGS = ("--quantization", "--hf-overrides")  # with these, the same files give another model


@dataclass(frozen=True)
class VllmFiles:
    """Where vLLM looks for its model on this node. It may not have downloaded the files yet."""

    model: str
    flags: dict[str, str]
    hub_cache: Path | None  # None if it is the same as this process's

    @classmethod
    def of(cls, invocation: VllmInvocation) -> Self:
        env = invocation.env
        caches = [Path(env[name], below).expanduser() for name, below in CACHE_VARIABLES.items() if env.get(name)]
        model = invocation.arguments[1]  # after "serve"
        return cls(model, vllm_flag_values(invocation.arguments), caches[0] if caches else None)

    @property
    def is_dummy(self) -> bool:
        return self.flags.get("--load-format") == "dummy"

    def weights_folder(self) -> Path | None:
        download_dir = self.flags.get("--download-dir")
        return find_folder(
            self.model, self.flags.get("--revision"), Path(download_dir) if download_dir else self.hub_cache
        )

    def weights(self) -> dict[str, Path]:
        """The weight files in every format, since we cannot tell which vLLM will choose."""
        folder = self.weights_folder()
        return present_files(folder, WEIGHT_PATTERNS) if folder and not self.is_dummy else {}

    def text(self) -> dict[str, Path]:
        """The config, tokenizer and template files. Those that a flag names are keyed by their absolute path."""
        trust_remote_code = "--trust-remote-code" in self.flags
        folder = find_folder(self.model, self.flags.get("--revision"), self.hub_cache)
        found = text_files(folder, trust_remote_code) if folder else {}
        for flag in TEXT_FLAGS:
            path = Path(self.flags.get(flag, ""))
            if path.is_absolute() and os.path.exists(path):  # a literal template may be too long for a path
                named = text_files(path, trust_remote_code).values() if path.is_dir() else [path]
                found |= {str(each): each for each in named if each.is_file()}
        return found


class LoadWatcher:
    """Hashes and checks the files while vLLM starts. Create it before starting vLLM."""

    def __init__(self, files: VllmFiles) -> None:
        self._files = files
        self._scan = FiniteScan(to_float16=files.flags.get("--dtype") in ("float16", "half"))
        self._hashers: list[FileHasher] = []
        self._seen: set[str] = set()
        self.poll()
        self._seen_at_start = set(self._seen)

    def poll(self) -> None:
        """Starts hashing any new files. The hub's cache shows a file only once it is complete."""
        found = self._files.weights() | self._files.text()
        if new := {name: path for name, path in found.items() if name not in self._seen}:
            self._seen |= new.keys()
            self._hashers.append(FileHasher(new, inspect=self._inspect_those_loaded()))
            self._hashers[-1].start()

    def finish(self, on_progress: Callable[[], None]) -> LoadedFiles:
        """Call it once vLLM is ready. Raises Refused if a weight is not finite, or a file has changed meanwhile."""
        files = self._files
        self.poll()
        if Path(files.model).is_dir() and self._seen != self._seen_at_start:
            raise Refused(f"The files in {files.model} changed while they were being read. Try again.")
        digests: Digests = combine(hasher.finish(on_progress) for hasher in self._hashers)
        weight_names = files.weights()
        weights = {name: digest for name, digest in digests.items() if name in weight_names}
        text = {name: digest for name, digest in digests.items() if name not in weight_names}

        # If we cannot see the files, as when vLLM runs in a container, only the commit identifies them.
        source = None if weights or files.is_dummy else (files.model, files.flags.get("--revision"))
        settings = [files.flags.get(flag) for flag in MODEL_FLAGS]
        name = fingerprint(weights, text.get(CONFIG), text.get(QUANT_CONFIG), source, settings, dummy=files.is_dummy)
        return LoadedFiles(name, weights, text)

    def close(self) -> None:
        for hasher in self._hashers:
            hasher.close()

    def _inspect_those_loaded(self) -> Callable[[Path, int, memoryview], None]:
        """Checks only the files that vLLM loads. Others, such as an optimizer's state, may hold NaN."""
        folder = self._files.weights_folder()
        loaded = set(weight_files(folder) or folder.glob("consolidated*.safetensors")) if folder else set()
        return lambda path, start, piece: self._scan.check(path, start, piece) if path in loaded else None

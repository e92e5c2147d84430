"""Loads one rank's shard of a model, and fingerprints the files that it came from.

The fingerprint covers whole files, so it does not depend on the parallel layout. Ranks that see the same files share
the hashing, so an instance hashes the checkpoint once on each of its nodes.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch

from disagg.checkpoint.digests import Digests, FileHasher, LoadedFiles, combine, fingerprint, hash_files
from disagg.checkpoint.hub import TOKENIZER, download, draft_weight_files, present_files, weight_files_by_name
from disagg.checkpoint.loader import DummyLoader, Loader, SafetensorsLoader, TensorFiles
from disagg.kernels import kernels_for
from disagg.layers.module import Module
from disagg.models.base import Checkpoint, Decoder
from disagg.settings import Address, EngineSettings, ReceivedFile
from disagg.worker.distributed import COLLECTIVE_TIMEOUT, dist
from kv_transfer.tensor import Allocator
from topology.errors import Refused

POLL_SECONDS = 0.01


class InstanceRanks:
    """Exchanges small values among all of an instance's ranks. No communicator spans them all, but their store does."""

    def __init__(self, rank: int, size: int, host: str, store: Address | None, on_wait: Callable[[], None]) -> None:
        self.rank = rank
        self.host = host
        self._size = size
        self._store = dist.TCPStore(*store, timeout=COLLECTIVE_TIMEOUT) if store else None
        self._on_wait = on_wait
        self._prefix = ""
        self._hashed: dict[object, Digests] = {}  # this rank's share of the digests, by the files' stats

    def with_topic(self, prefix: str, on_wait: Callable[[], None]) -> "InstanceRanks":
        """For another round of exchanges, whose keys must be new."""
        other = copy(self)
        other._prefix, other._on_wait = prefix, on_wait
        return other

    def start_hashing(self, hasher: FileHasher, share: int, num_shares: int) -> Callable[[Callable[[], None]], Digests]:
        """Returns `hasher.finish`. A trainer's updates leave the checkpoint as it is, so it is hashed only once."""
        key = tuple(hasher.statuses.items()), share, num_shares
        if key not in self._hashed:
            hasher.start(share, num_shares)

        def finish(on_progress: Callable[[], None]) -> Digests:
            return dict(self._hashed.setdefault(key, hasher.finish(on_progress)))

        return finish

    def all_gather(self, topic: str, value: Any) -> list[Any]:
        """Each rank's value, as it comes back from JSON."""
        if self._store is None:
            return [value]
        keys = [f"{self._prefix}{topic}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self.rank], json.dumps(value))
        while not self._store.check(keys):
            self._on_wait()
            time.sleep(POLL_SECONDS)
        return [json.loads(self._store.get(key)) for key in keys]


class WeightSource(NamedTuple):
    folder: Path
    draft: Checkpoint | None = None  # if the draft network has files of its own
    received: tuple[ReceivedFile, ...] = ()  # oldest first


class WeightFiles:
    """One reading of a rank's weights, which also hashes their files."""

    loaded: LoadedFiles  # set by `read`

    def __init__(self, source: WeightSource, settings: EngineSettings, ranks: InstanceRanks) -> None:
        self.source = source
        self.loaders: list[tuple[Module, Loader]] = []  # for the model, and for its draft network
        self._settings = settings
        self._ranks = ranks
        self._hashers: list[FileHasher] = []

    def read(
        self,
        model: Decoder,
        device: torch.device,
        on_loaded: Callable[[int], None],
        visit: Callable[[Module, Loader], None],
    ) -> bool:
        """Calls `visit` with the model, and then with its draft network. Raises Refused if a file changes meanwhile.

        Returns False if a loaded model cannot take these files, as only one of the two has a tied LM head.
        """
        settings, ranks, folder = self._settings, self._ranks, self.source.folder
        received = list(map(_open_received, reversed(self.source.received)))
        weights = {} if settings.dummy_weights else weight_files_by_name(folder)

        def read_part(part: Module, folder: Path, received: list[TensorFiles]) -> bool:
            if settings.dummy_weights:
                loader: Loader = DummyLoader(device, on_loaded, received)
            else:
                loader = SafetensorsLoader(folder, device, on_loaded, received)
                if isinstance(part, Decoder) and _changes_tying(part, loader):
                    return False
                loader.stored.check(part.wanted_tensors())  # the planner may not have had the files' headers to check
            visit(part, loader)
            self.loaders.append((part, loader))
            return True

        with closing(self._hasher(weights | present_files(folder, [TOKENIZER]))) as hasher:
            views = ranks.all_gather("files", [ranks.host, hasher.statuses])
            sharing = [rank for rank, view in enumerate(views) if view == views[ranks.rank]]
            finish = ranks.start_hashing(hasher, sharing.index(ranks.rank), len(sharing))
            fits = read_part(model, folder, received)
            if weights and weight_files_by_name(folder) != weights:
                raise Refused(f"The files in {folder} changed while they were being read. Try again.")
            shares = ranks.all_gather("digests", finish(lambda: on_loaded(0)))
        digests = combine(shares[rank] for rank in sharing)
        of_weights = {name: digests.pop(name) for name in weights}

        if model.draft:  # its KV is part of every block, so its files are part of the fingerprint
            files = {}
            if self.source.draft and not settings.dummy_weights:
                folder = download(*self.source.draft, weights=True, tokenizer=False)  # the node's agent has fetched it
                files = draft_weight_files(folder)
            with closing(self._hasher(files)) as hasher:
                finish = ranks.start_hashing(hasher, 0, 1)
                fits &= read_part(model.draft, folder, [] if self.source.draft else received)
                of_weights |= finish(lambda: on_loaded(0))

        of_received = {f"received/{index}": each.digest for index, each in enumerate(self.source.received)}
        options = model.config, settings.quantization, settings.hf_overrides
        name = fingerprint(of_weights | of_received, *options, dummy=settings.dummy_weights)
        self.loaded = LoadedFiles(name, of_weights, text=digests)
        return fits

    def check_unchanged(self) -> None:
        for hasher in self._hashers:
            hasher.check_unchanged()

    def _hasher(self, paths: dict[str, Path]) -> FileHasher:
        self._hashers.append(FileHasher(paths))
        return self._hashers[-1]


def load_weights(
    model: Decoder,
    settings: EngineSettings,
    folder: Path,
    device: torch.device,
    ranks: InstanceRanks,
    on_loaded: Callable[[int], None],
    received: tuple[ReceivedFile, ...] = (),
    allocate: Allocator | None = None,
) -> LoadedFiles:
    """Raises Refused if a weight is not finite, or a file changes meanwhile."""

    def load(part: Module, loader: Loader) -> None:
        loader.allocate = allocate
        part.load(loader, kernels_for(device))

    draft = model.config.draft
    files = WeightFiles(WeightSource(folder, draft.checkpoint if draft else None, received), settings, ranks)
    files.read(model, device, on_loaded, load)
    return files.loaded


def _open_received(file: ReceivedFile) -> TensorFiles:
    with suppress(OSError):
        if file.name in os.readlink(file.path):  # if the node's agent has died, the path may lead to any other file
            return TensorFiles([Path(file.path)])
    raise Refused("The trainer's weights were lost with this node's agent. Send them again.")


def _changes_tying(model: Decoder, loader: SafetensorsLoader) -> bool:
    """Despite tie_word_embeddings, a model loads a head of its own if the checkpoint's differs from the embedding."""
    if not (hasattr(model, "kernels") and model.is_last_stage and model.config.tie_word_embeddings):
        return False
    return (model.head is model.embedding) == loader.has_differing("lm_head.weight", "model.embed_tokens.weight")


def check_tokenizer(loaded: LoadedFiles, folder: Path) -> None:
    """Call it after each read of the tokenizer. With another vocabulary, a grammar would allow the wrong tokens."""
    if hash_files(present_files(folder, [TOKENIZER])) != loaded.text:
        raise Refused(f"{folder / TOKENIZER} has changed since the weights were loaded")

"""Content hashes of a model's files. Every byte is hashed, on background threads, while the engine loads the weights.

The hasher and the engine read each file separately. To be sure that they saw the same bytes, the file's stat must be
unchanged from before either starts until both finish. The stat is not part of the hash, since copies differ in it.
"""

import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_128

from topology.errors import Refused

Digests = dict[str, int]  # by a file's name within the model's folder
Inspect = Callable[[Path, int, memoryview], None]  # called with the path, offset and bytes of each hashed piece

PIECE_BYTES = 16 << 20
MAX_THREADS = 8
CLOCK_TICK_SECONDS = 0.02  # two writes within one kernel clock tick get the same timestamps


class LoadedFiles(NamedTuple):
    """The hashes of the files that an engine loaded."""

    fingerprint: str  # of the weights, the config and the quantization
    weights: Digests
    text: Digests  # of the other files, such as the tokenizer


class FileStatus(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # ctime: unlike mtime, `cp -p` and rsync cannot set it back

    @classmethod
    def of(cls, path: Path) -> "FileStatus":
        with _reading(path), path.open("rb") as file:  # open first, since NFS revalidates its cached stat only on open
            status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class FileHasher:
    """Hashes files in the background. Create it before the engine opens them, and call `finish` after loading."""

    def __init__(self, paths: Mapping[str, Path], *, mapped: bool = True, inspect: Inspect | None = None) -> None:
        """`mapped` uses mmap, which saves a copy, but the process gets SIGBUS if a file is truncated meanwhile."""
        self._paths = paths
        self._mapped = mapped
        self._inspect = inspect
        self._threads = ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "hash")
        self._pieces: list[tuple[str, Future[int]]] = []
        self.statuses = {name: FileStatus.of(path) for name, path in sorted(paths.items())}
        if any(abs(time.time() - each.changed_ns / 1e9) < CLOCK_TICK_SECONDS for each in self.statuses.values()):
            time.sleep(CLOCK_TICK_SECONDS)

    def start(self, share: int = 0, num_shares: int = 1) -> None:
        """Starts hashing. Ranks that see the same files can each hash one share, and `combine` their results."""
        pieces = [(name, start) for name, each in self.statuses.items() for start in range(0, each.size, PIECE_BYTES)]
        for name, start in pieces[share::num_shares]:
            self._pieces.append((name, self._threads.submit(self._hash_piece, name, start)))

    def finish(self, on_progress: Callable[[], None] = lambda: None) -> Digests:
        digests = dict.fromkeys(self.statuses, 0)
        for name, piece in self._pieces:
            digests[name] ^= piece.result()
            on_progress()
        self.check_unchanged()
        return digests

    def check_unchanged(self) -> None:
        for name in self.statuses:
            self._check_file(name)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _check_file(self, name: str) -> None:
        if FileStatus.of(self._paths[name]) != self.statuses[name]:
            raise Refused(f"{self._paths[name]} changed while it was being read. Try again once it is complete.")

    def _hash_piece(self, name: str, start: int) -> int:
        path = self._paths[name]
        length = min(PIECE_BYTES, self.statuses[name].size - start)
        self._check_file(name)
        with _reading(path), path.open("rb") as file:
            if self._mapped:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                piece = memoryview(mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ, offset=start))
            else:
                piece = memoryview(os.pread(file.fileno(), length, start))
        if self._inspect:
            self._inspect(path, start, piece)
        digest = xxh3_128(seed=start)  # pieces are XORed together, so the seed makes their order matter
        digest.update(piece)  # before xxhash 4, the one-shot functions hold the GIL, and would stall a serving engine
        return digest.intdigest()


def hash_files(paths: Mapping[str, Path]) -> Digests:
    """Hashes without mmap, for a process that must survive a file being truncated."""
    with closing(FileHasher(paths, mapped=False)) as hasher:
        hasher.start()
        return hasher.finish()


def combine(shares: Iterable[Digests]) -> Digests:
    whole: Digests = {}
    for share in shares:
        for name, digest in share.items():
            whole[name] = whole.get(name, 0) ^ digest
    return whole


def fingerprint(digests: Digests, *settings: object, dummy: bool = False) -> str:
    """A short id for these files together with the settings that they are loaded with."""
    text = xxh3_64_hexdigest(repr((sorted(digests.items()), settings)).encode())
    return f"dummy-{text}" if dummy else text


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from None

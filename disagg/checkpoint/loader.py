"""Loads one rank's shards of a checkpoint's tensors, or generates seeded random ones for --load-format dummy."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh32_intdigest

from disagg.checkpoint.finite import FiniteCheck
from disagg.checkpoint.headers import Located, StoredTensors, TensorHeader, usual_name
from disagg.checkpoint.hub import WEIGHTS_INDEX, weight_files
from disagg.checkpoint.upload import PIECE_BYTES, upload
from disagg.layers.module import StoredKind, TensorSlice, WantedTensor
from kv_transfer.tensor import TORCH_DTYPES, Allocator, torch_allocator
from topology.errors import Refused

DTYPES = TORCH_DTYPES | {"uint8": torch.uint8, "int32": torch.int32}
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class TensorFiles:
    """Safetensors files that are read as one checkpoint."""

    def __init__(self, paths: Sequence[Path], may_repeat: bool = False) -> None:
        self._files: dict[str, Any] = {}  # tensor name -> open safetensors file
        headers = {}
        seen: set[str] = set()
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise Refused(f"cannot read {path} ({error}); download or copy it again") from None
            names = file.keys()
            repeated = seen.intersection(map(usual_name, names))
            if repeated and not may_repeat:
                raise Refused(f"{path.name} and another file in {path.parent} both hold {min(repeated)}; keep only one")
            seen.update(map(usual_name, names))
            for name in names:
                entry = file.get_slice(name)
                headers[name] = TensorHeader(entry.get_dtype(), tuple(entry.get_shape()))
                self._files[name] = file
        self.stored = StoredTensors(headers)

    def whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        stored = self.mapped(self.stored.require(WantedTensor(TensorSlice(name, shape), kind))).view(shape)
        if kind in ("uint8", "e8m0"):
            return stored.view(torch.uint8)
        return stored.float() if stored.dtype == torch.float8_e8m0fnu else stored

    def mapped(self, found: Located) -> Tensor:
        """The tensor is memory-mapped, so slicing it reads only the pages of that slice."""
        tensor: Tensor = self._files[found.stored_name].get_tensor(found.stored_name)
        return tensor[found.indices] if found.indices else tensor


class Loader(ABC):
    def __init__(
        self, device: torch.device, on_loaded: Callable[[int], None] | None = None, received: Sequence[TensorFiles] = ()
    ) -> None:
        """`on_loaded` is called with the bytes of each slice.

        `received` has a trainer's tensors, newest first. They take the place of the checkpoint's.
        """
        self.device = device
        self.on_loaded = on_loaded
        self.allocate: Allocator | None = None  # of the tensors that the model keeps; None is torch's
        self._received = received
        self._finite = FiniteCheck()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        allocate = self.allocate or torch_allocator(self.device)
        return allocate(shape, DTYPES[dtype])

    def read_into(self, target: Tensor, source: TensorSlice) -> None:
        stored = self._slice(source, "float")
        if target.device != stored.device and target.shape == stored.shape and target.nbytes > PIECE_BYTES:
            upload(target, stored)
        else:
            target.copy_(stored)
        self._finite.add_floats(source.name, target, stored.dtype)

    def read(self, source: TensorSlice, kind: StoredKind, dtype: str | None = None) -> Tensor:
        stored = self._slice(source, kind)
        part = stored.to(self.device, DTYPES[dtype] if dtype else None)
        if kind == "float":
            self._finite.add_floats(source.name, part, stored.dtype)
        elif kind in ("fp8", "e8m0"):
            self._finite.add_bytes(source.name, part, signed=kind == "fp8")
        return part

    def finish(self) -> None:
        self._finite.finish()

    def _slice(self, source: TensorSlice, kind: StoredKind) -> Tensor:
        read = next((each.whole_tensor for each in self._received if each.stored.find(source.name)), self._whole_tensor)
        whole = read(source.name, source.checkpoint_shape, kind)
        if source.transposed:
            whole = whole.mT
        part = (whole.view(torch.uint8) if kind == "fp8" else whole)[source.indices]
        if self.on_loaded:
            self.on_loaded(part.nbytes)
        return part

    @abstractmethod
    def has_differing(self, name: str, other_name: str) -> bool: ...

    @abstractmethod
    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor: ...


class SafetensorsLoader(Loader):
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        on_loaded: Callable[[int], None] | None = None,
        received: Sequence[TensorFiles] = (),
    ) -> None:
        super().__init__(device, on_loaded, received)
        self._files = TensorFiles(weight_files(folder), may_repeat=(folder / WEIGHTS_INDEX).exists())
        self.stored = self._files.stored

    def has_differing(self, name: str, other_name: str) -> bool:
        """Tensors that differ in the checkpoint stay apart, whatever a trainer sends.

        A trainer sends tied tensors under `other_name`, so a `name` that is older than that does not count.
        """

        def differ(files: TensorFiles, other_files: TensorFiles) -> bool:
            found, other = files.stored.find(name), other_files.stored.find(other_name)
            if not (found and other):
                return False
            first = files.mapped(found)
            return first.dtype in FLOATS and not first.equal(other_files.mapped(other).to(first.dtype))

        if differ(self._files, self._files):
            return True
        newest = next((each for each in self._received if any(map(each.stored.find, (name, other_name)))), None)
        newest_other = next((each for each in self._received if each.stored.find(other_name)), self._files)
        return newest is not None and differ(newest, newest_other)

    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        return self._files.whole_tensor(name, shape, kind)


class DummyLoader(Loader):
    """Random weights. Each tensor is seeded by its name, so that the model is the same at every TP, EP and PP size."""

    _latest: tuple[str, Tensor] | None = None  # cached, since stacked experts take many slices of one tensor

    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        if self._latest is None or self._latest[0] != name:
            self._latest = None  # free the previous tensor first
            self._latest = name, self._generate(name, shape, kind)
        return self._latest[1]

    def _generate(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        """Float weights have a standard deviation of 0.02. Quantized values are about 5, with scales to match that."""
        if kind == "index":  # a HashRouter's table; experts 0 to top_k - 1 always exist
            return torch.arange(shape[-1], device=self.device).expand(shape)
        generator = torch.Generator(self.device).manual_seed(xxh32_intdigest(name.encode()))
        if kind == "e8m0":
            return torch.full(shape, 120, dtype=torch.uint8, device=self.device)
        tensor = torch.empty(shape, dtype=DTYPES["float32" if kind in ("float", "fp8") else kind], device=self.device)
        if re.search(r"(weight_scale|weight_scale_inv|scales)$", name) or (name.endswith(".scale") and len(shape) > 1):
            return tensor.fill_(0.004)
        if name.endswith("g_idx"):
            return tensor.zero_()
        if kind == "fp8":
            return tensor.normal_(0, 5, generator=generator).to(DTYPES[kind])
        if kind != "float":
            return tensor.view(torch.uint8).random_(256, generator=generator).view(DTYPES[kind])
        mean = 1.0 if re.search(r"norm(_\d)?\.weight$|scalar$|scale$", name) else 0.0
        return tensor.normal_(mean, 0.02, generator=generator)

    def has_differing(self, name: str, other_name: str) -> bool:
        return False

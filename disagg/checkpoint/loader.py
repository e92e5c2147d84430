"""Reads one rank's slices of a checkpoint's tensors, or makes up seeded ones."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh32_intdigest

from disagg.checkpoint.finite import FiniteCheck
from disagg.checkpoint.hub import WEIGHTS_INDEX, weight_files
from disagg.layers.module import StoredKind, TensorSlice
from kv_transfer.tensor import TORCH_DTYPES
from topology.errors import Refused

DTYPES = TORCH_DTYPES | {"uint8": torch.uint8, "int32": torch.int32}
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
STORED_DTYPES = {"float": FLOATS, "index": (torch.int32, torch.int64), "e8m0": (torch.uint8,)}
ONE_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<part>gate|up|down)_proj\.weight")
# DeepSeek-V4's checkpoints have names of their own, and transformers saves a few of them differently again.
OTHER_NAMES = (
    (r"^model\.embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^model\.hc_head\.hc_", "hc_head_"),
    (r"^model\.", ""),
    (r"\.attn\.kv_norm\.", ".attn.norm."),
    (r"\.weight_scale$", ".weight_scale_inv"),  # transformers' name for a whole matrix's fp8 scale, as in Ministral 3
)


class _Loader(ABC):
    def __init__(self, device: torch.device, on_loaded: Callable[[int], None] | None = None) -> None:
        """`on_loaded` is called with the bytes of each slice."""
        self.device = device
        self._on_loaded = on_loaded
        self._finite = FiniteCheck()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.device)

    def read_into(self, target: Tensor, source: TensorSlice) -> None:
        stored = self._slice(source, "float")
        self._finite.add_floats(source.name, target.copy_(stored), stored.dtype)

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
        shape = source.stored_shape
        if source.transposed:
            whole = self._whole_tensor(source.name, (*shape[:-2], shape[-1], shape[-2]), kind).mT
        else:
            whole = self._whole_tensor(source.name, shape, kind)
        part = (whole.view(torch.uint8) if kind == "fp8" else whole)[source.indices]
        if self._on_loaded:
            self._on_loaded(part.nbytes)
        return part

    @abstractmethod
    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor: ...


class SafetensorsLoader(_Loader):
    def __init__(self, folder: Path, device: torch.device, on_loaded: Callable[[int], None] | None = None) -> None:
        super().__init__(device, on_loaded)
        self._tensors: dict[str, tuple[Any, str]] = {}  # by the name that layers use: the file, and the name there
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise Refused(f"cannot read {path} ({error}); download or copy it again") from None
            found = {_usual_name(name): (file, name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            repeated = self._tensors.keys() & found.keys()
            if repeated and not (folder / WEIGHTS_INDEX).exists():
                raise Refused(f"{path.name} and another file in {folder} both hold {min(repeated)}; keep only one")
            self._tensors.update(found)

    def has_differing(self, name: str, other_name: str) -> bool:
        first, second = self._find(name), self._find(other_name)
        if first is None or second is None or first.dtype not in FLOATS:
            return False
        return not first.equal(second.to(first.dtype))

    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        stored = self._find(name)
        if stored is None:
            raise Refused(f"the checkpoint has no tensor {name}, which its config.json calls for")
        if not stored.dim():  # a lone scale is stored either way
            stored = stored[None]
        if stored.shape != shape:
            raise Refused(f"{name} has the shape {tuple(stored.shape)}, but config.json calls for {shape}")
        if stored.dtype in (torch.int8, torch.float8_e8m0fnu) and kind in ("uint8", "e8m0"):  # MXFP4
            stored = stored.view(torch.uint8)
        elif stored.dtype == torch.float8_e8m0fnu:
            stored = stored.float()
        if stored.dtype not in (STORED_DTYPES.get(kind) or [DTYPES[kind]]):
            raise Refused(f"{name} is {stored.dtype}, but config.json calls for {kind}. Try --engine vllm.")
        return stored

    def _find(self, name: str) -> Tensor | None:
        """The tensor is mapped, so only the pages of a slice are read."""
        for candidate in (name, *(re.sub(pattern, other, name) for pattern, other in OTHER_NAMES)):
            if candidate in self._tensors:
                file, stored_name = self._tensors[candidate]
                tensor: Tensor = file.get_tensor(stored_name)
                return tensor
        if expert := ONE_EXPERT.fullmatch(name):  # the checkpoint may stack its experts
            is_down = expert["part"] == "down"
            stacked = self._find(f"{expert['experts']}.{'down' if is_down else 'gate_up'}_proj.weight")
            if stacked is not None and int(expert["index"]) < len(stacked):
                matrix = stacked[int(expert["index"])]
                return matrix if is_down else matrix.chunk(2)[expert["part"] == "up"]
        return None


def _usual_name(stored_name: str) -> str:
    """Without a vision wrapper's prefix, and with the ".weight" that stacked experts lack."""
    name = stored_name.replace("language_model.", "", 1)
    return f"{name}.weight" if name.endswith("_proj") else name


class DummyLoader(_Loader):
    """Each tensor is seeded by its name, so that every topology holds the same model."""

    _latest: tuple[str, Tensor] | None = None  # experts that are stored together take many slices of one tensor

    def _whole_tensor(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        if self._latest is None or self._latest[0] != name:
            self._latest = None  # frees the last one first
            self._latest = name, self._make_up(name, shape, kind)
        return self._latest[1]

    def _make_up(self, name: str, shape: tuple[int, ...], kind: StoredKind) -> Tensor:
        """Quantized values are about 5 in size, and their scales bring them to the others' 0.02."""
        if kind == "index":  # a hash router's table; the model has at least these experts
            return torch.arange(shape[1], device=self.device).expand(shape)
        generator = torch.Generator(self.device).manual_seed(xxh32_intdigest(name.encode()))
        if kind == "e8m0":
            return self.empty(shape, "uint8").fill_(120)
        tensor = self.empty(shape, "float32" if kind in ("float", "fp8") else kind)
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

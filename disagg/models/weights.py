"""Reads one rank's slices of a checkpoint's tensors, or makes seeded ones up."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64, xxh32_intdigest

from disagg.checkpoint.spec import UnsupportedModel
from topology.errors import Refused


class Weights(Protocol):
    def take(self, name: str, shape: tuple[int, ...], *index: slice, dtype: torch.dtype | None = None) -> Tensor:
        """`shape` is the whole tensor's."""

    def fingerprint(self) -> str: ...


class CheckpointWeights:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, advance: Callable[[int], None]) -> None:
        self._dtype, self._device, self._advance = dtype, device, advance
        index = folder / "model.safetensors.index.json"
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        self._paths = [folder / name for name in sorted(names)]
        self._files = {}
        for path in self._paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise Refused(f"cannot read {path} ({error}); download or copy it again") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def take(self, name: str, shape: tuple[int, ...], *index: slice, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._files:
            raise Refused(f"the checkpoint has no tensor {name}, which its config.json calls for")
        stored = self._files[name].get_tensor(name)  # mapped, not read: only the slice's pages are touched
        if stored.shape != shape:
            raise Refused(f"{name} has the shape {tuple(stored.shape)}, but config.json calls for {shape}")
        if not stored.is_floating_point() or stored.element_size() < 2:
            raise UnsupportedModel(f"{name} is quantized ({stored.dtype}); use --engine vllm")
        part: Tensor = stored[index].to(self._device, dtype or self._dtype, copy=True).contiguous()
        self._advance(part.nbytes)
        return part

    def fingerprint(self) -> str:
        """From samples of every file: enough to tell fine-tunes of one model apart."""
        digest = xxh3_64()
        for path in self._paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(64):
                    file.seek(size * sample // 64)
                    digest.update(file.read(4096))
        return digest.hexdigest()


class DummyWeights:
    """Seeded by name, so that every topology holds the same model."""

    def __init__(self, dtype: torch.dtype, device: torch.device, advance: Callable[[int], None]) -> None:
        self._dtype, self._device, self._advance = dtype, device, advance

    def take(self, name: str, shape: tuple[int, ...], *index: slice, dtype: torch.dtype | None = None) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(xxh32_intdigest(name.encode()))
        whole = torch.empty(shape, device=self._device).normal_(name.endswith("norm.weight"), 0.02, generator=generator)
        part = whole[index].to(dtype or self._dtype, copy=True).contiguous()
        self._advance(part.nbytes)
        return part

    def fingerprint(self) -> str:
        return "dummy"

"""The base class of all layers. A layer declares its weights in its constructor, and reads them only in `load`.

So the planner can build a model to get its exact size, without loading anything.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from kv_transfer.layout import ITEM_BYTES

if TYPE_CHECKING:
    import torch
    from torch import Tensor as Tensor

    from disagg.kernels.interface import Kernels
else:
    Tensor = Any  # lets layers import `Tensor` for annotations without importing torch


WEIGHT_BYTES = ITEM_BYTES | {"uint8": 1, "int32": 4}
# A tensor's expected dtype class. "float" has 16 bits or more, "index" is int32 or int64, "e8m0" is a 1-byte exponent.
StoredKind = Literal["float", "fp8", "e8m0", "int32", "uint8", "index"]


class TensorSlice(NamedTuple):
    """The part of a checkpoint's tensor that one rank needs."""

    name: str
    stored_shape: tuple[int, ...]
    indices: tuple[int | slice, ...] = ()
    transposed: bool = False  # the checkpoint stores the last two dimensions swapped

    @property
    def shape(self) -> tuple[int, ...]:
        indexed = zip(self.stored_shape, self.indices, strict=False)
        sliced = [len(range(size)[index]) for size, index in indexed if isinstance(index, slice)]
        return (*sliced, *self.stored_shape[len(self.indices) :])

    @property
    def checkpoint_shape(self) -> tuple[int, ...]:
        """The whole tensor's shape in the safetensors header."""
        shape = self.stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


class WantedTensor(NamedTuple):
    """A tensor that a layer will load: the arguments of one `WeightLoader.read` call."""

    source: TensorSlice
    kind: StoredKind = "float"


class WeightLoader(Protocol):
    device: torch.device

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    def read_into(self, target: Tensor, source: TensorSlice) -> None: ...

    def read(self, source: TensorSlice, kind: StoredKind, dtype: str | None = None) -> Tensor:
        """Reads a slice to the device, in its stored dtype unless `dtype` is given. fp8 and e8m0 come as uint8."""

    def finish(self) -> None:
        """Raises Refused if any number that was read is not finite."""

    def has_differing(self, name: str, other_name: str) -> bool:
        """Whether the checkpoint has both tensors, unquantized, and with different values."""


class Module:
    kernels: Kernels  # set by `load`

    def load(self, loader: WeightLoader, kernels: Kernels) -> None:
        for module in self.modules():
            module.kernels = kernels
            module.load_own_weights(loader)
        loader.finish()

    def weight_bytes(self) -> int:
        return sum(module.own_weight_bytes() for module in self.modules())

    def wanted_tensors(self) -> Iterator[WantedTensor]:
        """What `load` will read, for comparing with a checkpoint's headers."""
        for module in self.modules():
            yield from module.own_tensors()

    def own_tensors(self) -> Iterable[WantedTensor]:
        return ()

    def load_own_weights(self, loader: WeightLoader) -> None:
        """Loads the tensors that this module holds directly. Called after its submodules have been loaded."""

    def own_weight_bytes(self) -> int:
        return 0

    def modules(self) -> list[Module]:
        """Every submodule, then this one. A shared submodule, such as a tied embedding, is listed once.

        A submodule is an attribute, or is in an attribute that is a list, a tuple or a dict.
        """
        found = []
        for attribute in vars(self).values():
            if isinstance(attribute, dict):
                attribute = list(attribute.values())
            for child in attribute if isinstance(attribute, list | tuple) else [attribute]:
                if isinstance(child, Module):
                    found += child.modules()
        return list(dict.fromkeys([*found, self]))


class Weight(Module):
    """One tensor, made of one or more slices joined along their first dimension."""

    data: Tensor

    def __init__(self, slices: Sequence[TensorSlice], dtype: str, padded_rows: int | None = None) -> None:
        """If `padded_rows` is given, the first dimension is zero-padded to that size."""
        self._slices = slices
        self._dtype = dtype
        num_rows = padded_rows or sum(each.shape[0] for each in slices)
        self.shape = (num_rows, *slices[0].shape[1:])

    def load_own_weights(self, loader: WeightLoader) -> None:
        self.data = loader.empty(self.shape, self._dtype)
        start = 0
        for each in self._slices:
            end = start + each.shape[0]
            loader.read_into(self.data[start:end], each)
            start = end
        self.data[start:].zero_()

    def own_tensors(self) -> Iterable[WantedTensor]:
        return map(WantedTensor, self._slices)

    def own_weight_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self._dtype]


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Joins [tokens, n] tensors side by side. Layers cannot import torch, as the planner builds them."""
    joined = parts[0].new_empty(len(parts[0]), sum(part.shape[1] for part in parts))
    for columns, part in zip(joined.split([part.shape[1] for part in parts], 1), parts, strict=True):
        columns.copy_(part)
    return joined


def as_slice(part: range, width: int = 1, offset: int = 0) -> slice:
    """Converts a range of items, such as heads, to a slice of matrix rows, at `width` rows per item."""
    return slice(offset + part.start * width, offset + part.stop * width)


def even_slices(total: int, limit: int) -> list[slice]:
    """Cuts `total` rows into the fewest pieces of at most `limit`, all of about one size."""
    size = math.ceil(total / math.ceil(total / limit))
    return [slice(start, start + size) for start in range(0, total, size)]

"""The base of every layer. A layer declares its weights when it is built, and reads them in `load`.

So a model that was only built knows its exact size, which is what the planner asks it.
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
    Tensor = Any  # layers take the name from here, for their annotations


WEIGHT_BYTES = ITEM_BYTES | {"uint8": 1, "int32": 4}
# "float" has 16 bits or more, and "index" 32 or 64. "e8m0" is a power of two in one byte.
StoredKind = Literal["float", "fp8", "e8m0", "int32", "uint8", "index"]


class TensorSlice(NamedTuple):
    """The part of a checkpoint's tensor that one rank needs."""

    name: str
    stored_shape: tuple[int, ...]
    indices: tuple[int | slice, ...] = ()
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round

    @property
    def shape(self) -> tuple[int, ...]:
        indexed = zip(self.stored_shape, self.indices, strict=False)
        sliced = [len(range(size)[index]) for size, index in indexed if isinstance(index, slice)]
        return (*sliced, *self.stored_shape[len(self.indices) :])

    @property
    def checkpoint_shape(self) -> tuple[int, ...]:
        """As the checkpoint's header has it."""
        shape = self.stored_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


class WantedTensor(NamedTuple):
    """The arguments of one read from the checkpoint."""

    source: TensorSlice
    kind: StoredKind = "float"


class WeightLoader(Protocol):
    device: torch.device

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    def read_into(self, target: Tensor, source: TensorSlice) -> None: ...

    def read(self, source: TensorSlice, kind: StoredKind, dtype: str | None = None) -> Tensor:
        """On the device, and as it is stored unless a `dtype` is given. fp8 and e8m0 come as uint8."""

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
        """For a module that holds tensors itself. Its submodules have been loaded by now."""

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
        """With `padded_rows`, zeros fill it up to that length."""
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


def as_slice(part: range, width: int = 1, offset: int = 0) -> slice:
    """The rows of some consecutive things, such as heads, that each take `width` rows."""
    return slice(offset + part.start * width, offset + part.stop * width)

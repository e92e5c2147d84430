"""Loads new values into a model's tensors. They keep their addresses, so CUDA graphs stay valid."""

import torch
from torch import Tensor

from disagg.checkpoint.loader import DTYPES, Loader
from disagg.kernels.specs import PackedWeight
from disagg.layers.module import Module


def reload_in_place(model: Module, loader: Loader) -> None:
    """Runs each module's own loading code again, so fused, sharded and quantized weights need nothing special.

    `loader.empty` hands a module the tensors that it already has. A tensor that it makes in any other way is copied
    over the old one.
    """
    unused: list[Tensor] = []

    def reuse(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        index = next((index for index, each in enumerate(unused) if (each.shape, each.dtype) == (shape, dtype)), None)
        return torch.empty(shape, dtype=dtype, device=loader.device) if index is None else unused.pop(index)

    loader.allocate = reuse
    for module in model.modules():
        # Submodules count too, as a model may choose one by what its checkpoint holds.
        before = {name: value for name, value in vars(module).items() if _tensors(value) or isinstance(value, Module)}
        unused[:] = [tensor for value in before.values() for tensor in _tensors(value)]
        module.load_own_weights(loader)
        for name, value in before.items():
            for old, new in zip(_tensors(value), _tensors(getattr(module, name)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
            setattr(module, name, value)
    loader.finish()


def check_values(model: Module, loader: Loader, dtype: str) -> None:
    """Raises Refused if a number that the model would load is not finite. It leaves the model alone."""
    for source, kind in model.wanted_tensors():
        may_overflow = DTYPES[dtype] == torch.float16 and kind == "float" and source.name.endswith(".weight")
        loader.read(source, kind, dtype if may_overflow else None)
    loader.finish()


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, PackedWeight):
        value = (value.values, value.scales, value.zeros, value.group_index)
    return [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, Tensor)]

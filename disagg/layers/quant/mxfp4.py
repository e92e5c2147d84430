"""MXFP4, for experts: 4-bit floats (e2m1) in groups of 32, each with a power of two as its scale."""

from dataclasses import dataclass

from disagg.layers.module import Tensor, WantedTensor, WeightLoader
from disagg.layers.quant.packed import QuantizationScheme, QuantizedRows, Region, covering


@dataclass(frozen=True)
class Mxfp4Scheme(QuantizationScheme):
    kind = "mxfp4"
    group_size: int = 32
    scale_dtype: str = "uint8"

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        shape = (region.num_rows, self.num_groups(region))
        own = (region.rows, self.groups(region))
        values = region.tensor("_blocks", (*shape, self.group_size // 2), *own)
        scales = region.tensor("_scales", shape, *own)
        return {"values": WantedTensor(values, "uint8"), "scales": WantedTensor(scales, "e8m0")}

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        wanted = self.tensors(region)
        return QuantizedRows(_unpack(loader.read(*wanted["values"])), loader.read(*wanted["scales"]))


@dataclass(frozen=True)
class RowMxfp4Scheme(Mxfp4Scheme):
    """DeepSeek-V4's MXFP4 layout: a 2D `.weight` and `.scale`, rather than gpt-oss's `_blocks` and `_scales`."""

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        pairs = covering(region.columns, 2)
        values = region.tensor(".weight", (region.num_rows, region.num_columns // 2), region.rows, pairs)
        scales = region.tensor(".scale", (region.num_rows, self.num_groups(region)), region.rows, self.groups(region))
        return {"values": WantedTensor(values, "uint8"), "scales": WantedTensor(scales, "e8m0")}


def _unpack(pairs: Tensor) -> Tensor:
    """uint8 [rows, ...] with two values per byte, low nibble first -> uint8 [rows, columns]"""
    values = pairs.new_empty(*pairs.shape, 2)
    values[..., 0], values[..., 1] = pairs & 15, pairs >> 4
    return values.flatten(1)

"""4-bit integers in groups: a weight is (value - zero) * scale. Three kinds of checkpoint pack eight in an int32."""

from dataclasses import dataclass
from math import ceil

from disagg.layers.module import Tensor, WeightLoader
from disagg.layers.quant.packed import QuantizationScheme, QuantizedRows, Region, covering

IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of the eight is, counted in nibbles from the lowest


@dataclass(frozen=True)
class CompressedTensorsInt4Scheme(QuantizationScheme):
    """The format that compressed-tensors calls pack-quantized."""

    kind = "int4"

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        rows, columns, groups = region.rows, region.columns, self.groups(region)
        num_groups = self.num_groups(region)
        words = region.tensor(
            ".weight_packed", (region.num_rows, ceil(region.num_columns / 8)), rows, covering(columns, 8)
        )
        values = _unpack(loader.read(words, "int32"), columns)
        own_scales = region.tensor(".weight_scale", (region.num_rows, num_groups), rows, groups)
        scales = loader.read(own_scales, "float", self.scale_dtype)
        zeros = None
        if self.has_zeros:
            words = region.tensor(
                ".weight_zero_point", (ceil(region.num_rows / 8), num_groups), covering(rows, 8), groups
            )
            zeros = _unpack(loader.read(words, "int32").T, rows).T
        return QuantizedRows(values, scales, zeros, _read_group_index(self, loader, region, ".weight_g_idx"))


@dataclass(frozen=True)
class GptqScheme(QuantizationScheme):
    """Its tensors are transposed. The weights are packed along the inputs, and the zeros along the outputs."""

    kind = "int4"
    zero_offset: int = 1  # the first version of the format stores each zero less one

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        rows, columns = region.rows, region.columns
        words = region.tensor(".qweight", (ceil(region.num_columns / 8), region.num_rows), covering(columns, 8), rows)
        values = _unpack(loader.read(words, "int32").T, columns)
        zeros = (_read_zeros(self, loader, region, IN_ORDER) + self.zero_offset) & 15 if self.has_zeros else None
        group_index = _read_group_index(self, loader, region, ".g_idx")
        return QuantizedRows(values, _read_scales(self, loader, region), zeros, group_index)


@dataclass(frozen=True)
class AwqScheme(QuantizationScheme):
    """Its tensors are transposed, and packed along the outputs."""

    kind = "int4"

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        shape = (region.num_columns, ceil(region.num_rows / 8))
        words = region.tensor(".qweight", shape, region.columns, covering(region.rows, 8))
        values = _unpack(loader.read(words, "int32"), region.rows, AWQ_ORDER).T
        zeros = _read_zeros(self, loader, region, AWQ_ORDER)
        return QuantizedRows(values, _read_scales(self, loader, region), zeros)


def _read_scales(scheme: QuantizationScheme, loader: WeightLoader, region: Region) -> Tensor:
    shape = (scheme.num_groups(region), region.num_rows)
    scales = region.tensor(".scales", shape, scheme.groups(region), region.rows)
    return loader.read(scales, "float", scheme.scale_dtype).T


def _read_zeros(scheme: QuantizationScheme, loader: WeightLoader, region: Region, order: tuple[int, ...]) -> Tensor:
    shape = (scheme.num_groups(region), ceil(region.num_rows / 8))
    words = region.tensor(".qzeros", shape, scheme.groups(region), covering(region.rows, 8))
    return _unpack(loader.read(words, "int32"), region.rows, order).T


def _read_group_index(scheme: QuantizationScheme, loader: WeightLoader, region: Region, suffix: str) -> Tensor | None:
    if not scheme.has_group_index:
        return None
    return loader.read(region.tensor(suffix, (region.num_columns,), region.columns), "int32")


def _unpack(words: Tensor, wanted: range, order: tuple[int, ...] = IN_ORDER) -> Tensor:
    """int32 [n, the words that cover `wanted`] -> uint8 [n, wanted]"""
    nibbles = words[:0].byte().new_empty(*words.shape, 8)
    for index, place in enumerate(order):
        nibbles[..., index] = (words >> 4 * place) & 15
    return nibbles.flatten(1)[:, wanted.start % 8 :][:, : len(wanted)]

"""Group-wise int4 (compressed-tensors, GPTQ, AWQ): weight = (value - zero) * scale, with eight values per int32."""

from dataclasses import dataclass
from math import ceil

from disagg.layers.module import Tensor, TensorSlice, WantedTensor, WeightLoader
from disagg.layers.quant.packed import QuantizationScheme, QuantizedRows, Region, covering

IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of the eight values, from the lowest bits


@dataclass(frozen=True)
class CompressedTensorsInt4Scheme(QuantizationScheme):
    """The format that compressed-tensors calls pack-quantized."""

    kind = "int4"

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        rows, groups, num_groups = region.rows, self.groups(region), self.num_groups(region)
        shape = (region.num_rows, ceil(region.num_columns / 8))
        values = region.tensor(".weight_packed", shape, rows, covering(region.columns, 8))
        scales = region.tensor(".weight_scale", (region.num_rows, num_groups), rows, groups)
        zeros = region.tensor(".weight_zero_point", (ceil(region.num_rows / 8), num_groups), covering(rows, 8), groups)
        return _in_use(self, values, scales, zeros, _group_index(region, ".weight_g_idx"))

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        stored = _read_all(self, loader, region)
        zeros = _unpack(stored["zeros"].T, region.rows).T if self.has_zeros else None
        values = _unpack(stored["values"], region.columns)
        return QuantizedRows(values, stored["scales"], zeros, stored.get("group_index"))


@dataclass(frozen=True)
class GptqScheme(QuantizationScheme):
    """GPTQ stores matrices transposed. Values are packed along the input dimension, and zeros along the output."""

    kind = "int4"
    zero_offset: int = 1  # GPTQ v1 stores each zero point minus one

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        shape = (ceil(region.num_columns / 8), region.num_rows)
        return _transposed(self, region, region.tensor(".qweight", shape, covering(region.columns, 8), region.rows))

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        stored = _read_all(self, loader, region)
        zeros = (_unpack(stored["zeros"], region.rows).T + self.zero_offset) & 15 if self.has_zeros else None
        values = _unpack(stored["values"].T, region.columns)
        return QuantizedRows(values, stored["scales"].T, zeros, stored.get("group_index"))


@dataclass(frozen=True)
class AwqScheme(QuantizationScheme):
    """AWQ stores matrices transposed, and packed along the output dimension."""

    kind = "int4"

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        shape = (region.num_columns, ceil(region.num_rows / 8))
        return _transposed(self, region, region.tensor(".qweight", shape, region.columns, covering(region.rows, 8)))

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        stored = _read_all(self, loader, region)
        values, zeros = (_unpack(stored[part], region.rows, AWQ_ORDER).T for part in ("values", "zeros"))
        return QuantizedRows(values, stored["scales"].T, zeros)


def _transposed(scheme: QuantizationScheme, region: Region, values: TensorSlice) -> dict[str, WantedTensor]:
    """The tensors of GPTQ and AWQ, which lay out their scales and zeros alike and differ only in `values`."""
    groups, num_groups = scheme.groups(region), scheme.num_groups(region)
    scales = region.tensor(".scales", (num_groups, region.num_rows), groups, region.rows)
    zeros = region.tensor(".qzeros", (num_groups, ceil(region.num_rows / 8)), groups, covering(region.rows, 8))
    return _in_use(scheme, values, scales, zeros, _group_index(region, ".g_idx"))


def _group_index(region: Region, suffix: str) -> TensorSlice:
    return region.tensor(suffix, (region.num_columns,), region.columns)


def _in_use(
    scheme: QuantizationScheme, values: TensorSlice, scales: TensorSlice, zeros: TensorSlice, group_index: TensorSlice
) -> dict[str, WantedTensor]:
    wanted = {"values": WantedTensor(values, "int32"), "scales": WantedTensor(scales)}
    if scheme.has_zeros:
        wanted["zeros"] = WantedTensor(zeros, "int32")
    if scheme.has_group_index:
        wanted["group_index"] = WantedTensor(group_index, "int32")
    return wanted


def _read_all(scheme: QuantizationScheme, loader: WeightLoader, region: Region) -> dict[str, Tensor]:
    wanted = scheme.tensors(region).items()
    return {part: loader.read(*each, scheme.scale_dtype if part == "scales" else None) for part, each in wanted}


def _unpack(words: Tensor, wanted: range, order: tuple[int, ...] = IN_ORDER) -> Tensor:
    """int32 [n, the words that cover `wanted`] -> uint8 [n, wanted]"""
    nibbles = words[:0].byte().new_empty(*words.shape, 8)
    for index, place in enumerate(order):
        nibbles[..., index] = (words >> 4 * place) & 15
    return nibbles.flatten(1)[:, wanted.start % 8 :][:, : len(wanted)]

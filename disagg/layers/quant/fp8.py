"""8-bit floats (e4m3), with a scale for the whole matrix, for each row, or for each block."""

from dataclasses import dataclass
from math import ceil

from disagg.layers.module import WantedTensor, WeightLoader
from disagg.layers.quant.packed import QuantizationScheme, QuantizedRows, Region, covering


@dataclass(frozen=True)
class Fp8Scheme(QuantizationScheme):
    kind = "fp8"
    scale_suffix: str = ".weight_scale"
    has_one_scale: bool = False  # it is copied to each row, as the matrices of a stack have different ones

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        values = region.tensor(".weight", (region.num_rows, region.num_columns), region.rows, region.columns)
        if self.has_one_scale:
            scales = region.tensor(self.scale_suffix, (1,))
        else:
            shape = (ceil(region.num_rows / self.block_rows), self.num_groups(region))
            scales = region.tensor(
                self.scale_suffix, shape, covering(region.rows, self.block_rows), self.groups(region)
            )
        return {"values": WantedTensor(values, "fp8"), "scales": WantedTensor(scales)}

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        rows, wanted = region.rows, self.tensors(region)
        values, scales = loader.read(*wanted["values"]), loader.read(*wanted["scales"])
        if self.has_one_scale:
            return QuantizedRows(values, scales.expand(len(rows), 1))
        scales = scales.repeat_interleave(self.block_rows, 0)
        return QuantizedRows(values, scales[rows.start % self.block_rows :][: len(rows)])


@dataclass(frozen=True)
class LoadTimeFp8Scheme(QuantizationScheme):
    """For --quantization fp8: it quantizes a 16-bit checkpoint, with a scale for each row."""

    kind = "fp8"

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        # Whole rows are read, so that the scales, and with them the model, are the same at every TP size.
        rows = region.tensor(".weight", (region.num_rows, region.num_columns), region.rows)
        return {"values": WantedTensor(rows._replace(transposed=region.is_transposed))}

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        import torch  # only loading needs these

        from kv_transfer.tensor import KVTensor

        weights = loader.read(*self.tensors(region)["values"])
        quantized = KVTensor.quantize(weights, torch.float8_e4m3fn)
        assert quantized.scales is not None
        own = quantized.values.view(torch.uint8)[:, region.columns.start : region.columns.stop]
        return QuantizedRows(own, quantized.scales[:, None])

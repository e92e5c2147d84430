"""FP8 (e4m3) weights, with per-tensor, per-channel or per-block scales."""

from dataclasses import dataclass
from math import ceil

from disagg.layers.module import WantedTensor, WeightLoader
from disagg.layers.quant.packed import QuantizationScheme, QuantizedRows, Region, covering


@dataclass(frozen=True)
class Fp8Scheme(QuantizationScheme):
    kind = "fp8"
    scale_suffix: str = ".weight_scale"
    has_one_scale: bool = False  # per-tensor; expanded to per-row at load, as fused matrices have different scales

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
    """For --quantization fp8: quantizes a 16-bit checkpoint while loading it, with per-channel scales."""

    kind = "fp8"

    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        # Read whole rows even if TP shards the columns, so that the scales are the same at every TP size.
        rows = region.tensor(".weight", (region.num_rows, region.num_columns), region.rows)
        return {"values": WantedTensor(rows._replace(transposed=region.is_transposed))}

    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows:
        import torch  # imported late, since the planner runs without torch

        from kv_transfer.tensor import KVTensor

        weights = loader.read(*self.tensors(region)["values"])
        quantized = KVTensor.quantize(weights, torch.float8_e4m3fn)
        assert quantized.scales is not None
        own = quantized.values.view(torch.uint8)[:, region.columns.start : region.columns.stop]
        return QuantizedRows(own, quantized.scales[:, None])

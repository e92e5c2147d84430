"""The weight formats of published checkpoints, at their real block sizes, and quick enough for real matrices."""

import fnmatch
import re

import torch

from tests.quantized_models import FP4_VALUES, ModelOptFp8, by_block, pack_int32

LEFT_OUT_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules")
# The matrices that their publishers' tools quantize, unless the config leaves them out.
MATRICES = re.compile(
    r".*layers\.\d+\..*((?<!weights)_proj|_with_mqa|in_proj_\w+|\.w\d|\.wq_[ab]|\.wo_[ab]|attn\.wkv|\.wk)(\.weight)?"
)


def published_format(config):
    """None for a 16-bit checkpoint."""
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    return stated and PublishedFormat(config, stated)


class PublishedFormat:
    def __init__(self, config, stated):
        self._stated = stated = stated | stated.get("quantization", {})  # as hf_quant_config.json nests it
        self._is_v4 = config["model_type"] == "deepseek_v4"
        self._has_fp4_experts = config.get("expert_dtype") == "fp4"
        self._left_out = next(filter(None, map(stated.get, LEFT_OUT_KEYS)), ())

    def applies_to(self, name, weight):
        module = name.removesuffix(".weight")

        def is_named(entry):
            if entry.startswith("re:"):
                return re.match(entry[3:], module)
            return any(fnmatch.fnmatch(module, pattern) for pattern in (entry, f"{entry}.*", f"*.{entry}"))

        return weight.dim() > 1 and MATRICES.fullmatch(name) and not any(map(is_named, self._left_out))

    def quantize(self, module, weight):
        """The stored tensors by their suffixes, and the weights that they stand for."""
        method = self._stated["quant_method"]
        if method == "mxfp4":  # gpt-oss: all experts, transposed
            codes, exponents, twin = _mxfp4(weight.mT)
            return {"_blocks": codes.unflatten(-1, (-1, 16)), "_scales": exponents}, twin.mT
        if method == "compressed-tensors":
            return _int4(weight, self._stated["config_groups"]["group_0"]["weights"]["group_size"])
        if method == "modelopt":
            return ModelOptFp8(self._stated["quant_algo"]).quantize(weight.float())
        assert method == "fp8", f"the test cannot write {method}"
        if self._has_fp4_experts and ".experts." in module:
            codes, exponents, twin = _mxfp4(weight)
            return {".weight": codes.view(torch.int8), ".scale": exponents.view(torch.float8_e8m0fnu)}, twin
        if not self._stated.get("weight_block_size"):  # Ministral 3
            scale = (weight.abs().max() / 448).bfloat16()
            values = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored = {".weight": values, ".weight_scale_inv": scale, ".activation_scale": torch.ones_like(scale)}
            return stored, values.float() * scale.float()
        are_powers = self._stated.get("scale_fmt") == "ue8m0"
        values, scales, twin = _fp8_blocks(weight.float(), self._stated["weight_block_size"], are_powers)
        if self._is_v4:
            return {".weight": values, ".scale": scales.to(torch.float8_e8m0fnu)}, twin.bfloat16()
        return {".weight": values, ".weight_scale_inv": scales}, twin


def _fp8_blocks(weight, block, are_powers):
    scales = by_block(weight.abs(), *block).amax(2) / 448
    scales = scales.log2().ceil().exp2() if are_powers else scales
    expanded = scales.repeat_interleave(block[0], 0)[: len(weight)].repeat_interleave(block[1], 1)[:, : weight.shape[1]]
    values = (weight / expanded).to(torch.float8_e4m3fn)
    return values, scales, values.float() * expanded


def _fp4(scaled):
    """Two codes to a byte along the last dimension, and their values."""
    midpoints = (FP4_VALUES[:7] + FP4_VALUES[1:8]) / 2
    codes = sum((scaled.abs() > midpoint).byte() for midpoint in midpoints) | (scaled < 0).byte() << 3
    return codes[..., ::2] | codes[..., 1::2] << 4, FP4_VALUES[codes.int()]


def _mxfp4(weight):
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes, values = _fp4(groups / exponents.exp2())
    return codes.flatten(-2), (exponents[..., 0] + 127).byte(), (values * exponents.exp2()).flatten(-2).bfloat16()


def _int4(weight, group_size):
    """compressed-tensors' symmetric pack-quantized."""
    groups = weight.unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2, keepdim=True) / 7
    values = (groups.float() / scales).round().clamp(-8, 7)
    stored = {".weight_packed": pack_int32(values.flatten(1).long() + 8), ".weight_scale": scales[..., 0]}
    return stored | {".weight_shape": torch.tensor(weight.shape).int()}, (values * scales).flatten(1)

"""Quantizes a tiny checkpoint. Each format also gives the weights that it stands for, which transformers then runs."""

import json
import re
import shutil

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

GROUP = 16
BLOCK = (32, 16)
LINEAR = re.compile(r"model\.(language_model\.)?layers\..*(_proj|_proj_with_mqa|\.w\d|in_proj_(qkvz?|z))\.weight")
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantize_checkpoint(source, folder, weight_format, skip="^$"):
    """Returns the quantized checkpoint's folder, and that of its dequantized twin."""
    torch.manual_seed(0)
    stored, twin = {}, {name: x for path in source.glob("*.safetensors") for name, x in load_file(path).items()}
    pattern = getattr(weight_format, "pattern", LINEAR)
    for name, weight in list(twin.items()):
        if pattern.fullmatch(name) and not re.search(skip, name):
            quantize = getattr(weight_format, "quantize_expert", None) if ".experts." in name else None
            tensors, twin[name] = (quantize or weight_format.quantize)(weight)
            stored |= {name.removesuffix(".weight") + suffix: x for suffix, x in tensors.items()}
        else:
            stored[name] = weight
    folders = [folder / "quantized", folder / "twin"]
    for target, tensors in zip(folders, (stored, twin), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
        save_file({name: x.contiguous() for name, x in tensors.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": weight_format.config}
    (folders[0] / "config.json").write_text(json.dumps(config))
    return folders


def by_block(weight, rows, columns):
    """[row blocks, column blocks, the weights of a block], with zeros where a block is part-filled."""
    padded = F.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
    return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)


class CompressedTensors:
    """Written and read back by that library."""

    def __init__(self, layout, ignore=(), **weights):
        self.scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
        self.compressor = BaseCompressor.get_value_from_registry(layout)
        ignore = ["lm_head", "re:.*in_proj_(a|b|ba)$", *ignore]
        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=layout, ignore=ignore)
        self.config = config.model_dump(mode="json")

    def quantize(self, weight):
        args = self.scheme.weights
        block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, args.group_size), "block": BLOCK}
        blocks = by_block(weight, *block[args.strategy])
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), args)
        if args.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        stored = self.compressor.compress(
            {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, self.scheme
        )
        return {f".{name}": x for name, x in stored.items()}, self.compressor.decompress(stored, self.scheme)["weight"]


class Fp8Blocks:
    def __init__(self, **config):
        self.config = dict(
            quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=BLOCK, **config
        )

    def quantize(self, weight):
        scales = by_block(weight, *BLOCK).abs().amax(2) / 448
        expanded = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
        values = (weight / expanded).to(torch.float8_e4m3fn)
        return {".weight": values, ".weight_scale_inv": scales}, values.float() * expanded


class ModelOptFp8:
    """As ModelOpt exports it, with scales for the activations that the engine does not use."""

    def __init__(self, algorithm="FP8", **config):
        self.config = dict(quant_method="modelopt", quant_algo=algorithm, ignore=["lm_head"]) | config

    def quantize(self, weight):
        if self.config["quant_algo"] == "FP8_PB_WO":
            scales = by_block(weight, 128, 128).abs().amax(2) / 448
            expanded = torch.kron(scales, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
            values = (weight / expanded).to(torch.float8_e4m3fn)
            return {".weight": values, ".weight_scale": scales[:, None, :, None]}, values.float() * expanded
        largest = weight.abs().amax() if self.config["quant_algo"] == "FP8" else weight.abs().amax(1)
        scales = largest / 448  # with no dimension, or with one
        values = (weight / scales[..., None]).to(torch.float8_e4m3fn)
        stored = {".weight": values, ".weight_scale": scales, ".input_scale": torch.tensor(0.1)}
        return stored, values.float() * scales[..., None]


class Fp8AtLoad:
    """The checkpoint stays as it is."""

    config = None
    pattern = re.compile(LINEAR.pattern + r"|.*(in|out)put_linear\.weight")

    def quantize(self, weight):
        scales = weight.abs().amax(-1, keepdim=True) / 448
        return {".weight": weight}, (weight / scales).to(torch.float8_e4m3fn).float() * scales


def int4_groups(weight, group_index, symmetric=False):
    """Values [rows, columns], scales and zeros [rows, groups], and the weights that they stand for."""
    groups = weight[:, group_index.argsort()].unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2) / 6).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 10, scales.shape)
    values = (weight / scales[:, group_index] + zeros[:, group_index]).round().clamp(0, 15).long()
    return values, scales, zeros, (values - zeros[:, group_index]) * scales[:, group_index].float()


def pack_int32(values, order=range(8)):
    """Along the last dimension. The lowest nibble takes the value at order[0], and so on."""
    return (values.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


class Gptq:
    def __init__(self, **config):
        self.config = dict(quant_method="gptq", bits=4, group_size=GROUP, sym=True, desc_act=False) | config

    def quantize(self, weight):
        columns = torch.arange(weight.shape[1])
        if self.config["desc_act"]:  # the same order for all matrices that take one input
            columns = torch.randperm(len(columns), generator=torch.Generator().manual_seed(0))
        values, scales, zeros, twin = int4_groups(weight, columns // GROUP, self.config["sym"])
        stored = {".qweight": pack_int32(values).T, ".qzeros": pack_int32(zeros.T - 1), ".scales": scales.T}
        return stored | {".g_idx": (columns // GROUP).int()}, twin


class Awq:
    ORDER = (0, 2, 4, 6, 1, 3, 5, 7)

    def __init__(self, **config):
        self.config = dict(quant_method="awq", bits=4, group_size=GROUP, version="GEMM", zero_point=True) | config

    def quantize(self, weight):
        values, scales, zeros, twin = int4_groups(weight, torch.arange(weight.shape[1]) // GROUP)
        packed = {".qweight": pack_int32(values.T, self.ORDER), ".qzeros": pack_int32(zeros.T, self.ORDER)}
        return packed | {".scales": scales.T}, twin


class Mxfp4:
    """Its twin is transformers' own reading of the blocks."""

    pattern = re.compile(r".*experts\.(gate_up|down)_proj")

    def __init__(self):
        self.config = dict(quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])

    def quantize(self, weight):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        groups = weight.mT.unflatten(2, (-1, 32))
        exponents = (groups.abs().amax(3) / 6).log2().ceil()
        codes = ((groups / exponents.exp2()[..., None])[..., None] - FP4_VALUES).abs().argmin(4)
        blocks, scales = (codes[..., ::2] | codes[..., 1::2] << 4).byte(), (exponents + 127).byte()
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


class PublishedV4:
    """DeepSeek-V4's: fp8 blocks and MXFP4 experts, whose scales are all powers of two, stored as e8m0."""

    pattern = re.compile(r".*\.(w\d|wq_[ab]|wo_[ab]|attn\.wkv)\.weight")

    def __init__(self, expert_dtype):
        self.config = Fp8Blocks(scale_fmt="ue8m0").config
        self.quantize_expert = self.quantize_fp4 if expert_dtype == "fp4" else self.quantize

    def quantize(self, weight):
        scales = (by_block(weight, *BLOCK).abs().amax(2) / 448).log2().ceil().exp2()
        expanded = torch.kron(scales, torch.ones(BLOCK))[: weight.shape[0], : weight.shape[1]]
        values = (weight / expanded).to(torch.float8_e4m3fn)
        return {".weight": values, ".scale": scales.to(torch.float8_e8m0fnu)}, values.float() * expanded

    def quantize_fp4(self, weight):
        stored, twin = Mxfp4().quantize(weight.T[None])
        values, scales = stored["_blocks"][0].flatten(1), stored["_scales"][0]
        return {".weight": values.view(torch.int8), ".scale": scales.view(torch.float8_e8m0fnu)}, twin[0].T

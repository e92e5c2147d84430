"""The size of the weights on a rank of vLLM, from a checkpoint's headers or else from its config."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from disagg.checkpoint.headers import FLOATS
from disagg.layers.quant.config import compressed_tensors_groups
from disagg.layers.quant.modelopt import is_modelopt, modelopt_algorithms
from disagg.models.base import ConfigJson
from launcher.config.deployment import RoleConfig
from launcher.planning.model import ModelInfo, wanted_tensors
from launcher.planning.tensors import meta_model

TEXT_ONLY_FLAGS = {"--language-model-only", "--limit-mm-per-prompt"}  # with these, vLLM may leave out the encoders

CAUSAL_MASK = re.compile(r"\.(attn|attention)\.bias$")
ENCODER = re.compile(r"vision|visual|audio|multi_modal")
LAYER_NUMBER = re.compile(r"^(?:model\.)?layers\.(\d+)\.")
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
NEVER_QUANTIZED = re.compile(r"embed|lm_head|wte")
REPLICATED = re.compile(r"q_a_proj|kv_a_proj|\.(gate|router)\.")
FOUR_BIT_FLOATS = {"NVFP4": 4 + 8 / 16, "MXFP4": 4 + 8 / 32}  # bits per weight, including the group's one-byte scale

BitsOf = Callable[[str], float | None]  # a module's name to its bits per weight, or None if it is not quantized


class UnknownSize(Exception):
    """The message completes "Memory is not checked, as ..."."""


class WeightBytes(NamedTuple):
    """The whole model's weights, grouped by how they are sharded."""

    replicated: float
    by_tp: float
    of_experts: float


def rank_weight_bytes(model: ModelInfo, role: RoleConfig, flags: dict[str, str], float_bytes: int) -> float:
    """Raises UnknownSize. vLLM shards experts over the TP and DP ranks together, even without expert parallelism."""
    text_only = bool(TEXT_ONLY_FLAGS & {flag.partition(".")[0] for flag in flags})
    whole = _weight_bytes(model, flags.get("--quantization"), float_bytes, text_only)
    return (whole.replicated + whole.by_tp / role.tp + whole.of_experts / (role.tp * role.dp)) / role.pp


@lru_cache(maxsize=4)
def _weight_bytes(model: ModelInfo, method: str | None, float_bytes: int, text_only: bool) -> WeightBytes:
    # A layer's experts are alike, so we size one and multiply.
    tensors = Counter((EXPERT_NUMBER.sub("0", name), dtype, shape) for name, dtype, shape in _tensors(model))
    is_packed = any(dtype not in FLOATS and len(shape) > 1 for _, dtype, shape in tensors)
    bits_of = None if is_packed else _quantized_bits(model, method)
    num_layers = model.find_size("num_hidden_layers")
    replicated = by_tp = of_experts = 0.0
    for (name, dtype, shape), count in tensors.items():
        if not _is_loaded(name, num_layers, model.hf_config) or (text_only and ENCODER.search(name)):
            continue
        is_matrix = len(shape) > 1
        bits = 8.0 * float_bytes if dtype in FLOATS else _stored_bits(dtype)
        if bits_of and is_matrix and not NEVER_QUANTIZED.search(name):
            bits = bits_of(name.removesuffix(".weight")) or bits
        size = count * prod(shape) * bits / 8
        if ".experts." in name or len(shape) > 2:
            of_experts += size
        elif is_matrix and not REPLICATED.search(name):
            by_tp += size
        else:
            replicated += size
    return WeightBytes(replicated, by_tp, of_experts)


def _tensors(model: ModelInfo) -> Iterable[tuple[str, str, tuple[int, ...]]]:
    """Names, dtypes and shapes. Without headers, they are those of the model before it was quantized."""
    if model.headers:
        return ((name, *header) for name, header in model.headers.items())
    if model.unquantized:
        shapes = {each.source.name: each.source.stored_shape for each in wanted_tensors(model.unquantized)}
    elif built := meta_model(model.hf_config):
        shapes = {name: tuple(shape) for name, shape in built.shapes.items()}
    else:
        raise UnknownSize("the model has no safetensors that can be read, and transformers does not know it")
    return ((name, "BF16", shape) for name, shape in shapes.items())


def _stored_bits(dtype: str) -> int:
    width = re.search(r"\d+", dtype)  # as in F8_E4M3 or I32; BOOL has none
    return int(width[0]) if width else 8


def _is_loaded(name: str, num_layers: int | None, hf_config: ConfigJson) -> bool:
    """A checkpoint may also hold layers for speculative decoding, attention masks, and a copy of tied embeddings."""
    layer = LAYER_NUMBER.match(name)
    if CAUSAL_MASK.search(name) or "mtp" in name or (layer and num_layers and int(layer[1]) >= num_layers):
        return False
    return not ("lm_head" in name and hf_config.get("tie_word_embeddings"))


def _quantized_bits(model: ModelInfo, method: str | None) -> BitsOf | None:
    """None if no weights are quantized. `method` is --quantization."""
    config = model.quantization_config or {"quant_method": method}
    if not any(config.values()):
        return None
    try:
        if is_modelopt(config) and model.quantization_config:
            algorithms = modelopt_algorithms(config)
            widths = {name: _named_bits(name) for _, name in algorithms.targets}
            return lambda name: widths.get(algorithms.lookup(name) or "")
        if config.get("quant_method") == "compressed-tensors":
            groups = compressed_tensors_groups(config)
            bits = {id(group): _group_bits(group["weights"]) for _, group in groups.targets if group["weights"]}
            _ = groups.compiled
            return lambda name: bits.get(id(groups.lookup(name)))
    except (AttributeError, LookupError, TypeError, ValueError, re.error):
        raise UnknownSize("its quantization_config is malformed") from None

    stated = re.findall(r'"(?:w_|num_)?bits?": (\d+)', json.dumps(config))
    if config.get("quant_method") == "bitsandbytes":
        stated.append(8 if config.get("load_in_8bit") else 4)
    fewest = min(map(int, stated)) if stated else _named_bits(str(config.get("quant_method")))
    if config.get("quant_method") == "mxfp4":
        return lambda name: fewest if ".experts" in name else None
    is_v4_in_fp4 = model.hf_config.get("expert_dtype") == "fp4"
    return lambda name: FOUR_BIT_FLOATS["MXFP4"] if is_v4_in_fp4 and ".experts." in name else fewest


def _named_bits(algorithm: str) -> float:
    for name, bits in FOUR_BIT_FLOATS.items():
        if name in algorithm.upper():
            return bits
    widths = re.findall(r"(?:FP|INT|W)([48])", algorithm.upper())
    if not widths:
        raise UnknownSize(f"the size of weights quantized by {algorithm} is not known")
    return int(min(widths))


def _group_bits(weights: ConfigJson) -> float:
    """For compressed-tensors. A group of floats has a scale of one byte, and a group of integers one of two."""
    group_size = max(int(weights.get("group_size") or 0), 0)
    scale_bits = 8 if weights.get("type") == "float" else 16
    return int(weights["num_bits"]) + (scale_bits / group_size if group_size else 0)

"""Infers quantization details that config.json omits from the checkpoint's safetensors headers."""

import re
from copy import copy
from dataclasses import replace

from disagg.checkpoint.headers import FLOATS, StoredTensors
from disagg.layers.module import WantedTensor
from disagg.layers.quant.patterns import exactly
from disagg.models.base import ConfigJson, ModelConfig

LATER_EXPERT = re.compile(r"\.experts\.[1-9]")  # skipped: all experts of a layer share expert 0's format


def with_stored_expert_dtype(hf_config: ConfigJson, stored: StoredTensors) -> ConfigJson:
    """DeepSeek-V4's experts default to MXFP4, but its fp8 conversions omit `expert_dtype`. Detect those by dtype."""
    expert = stored.find("model.layers.0.ffn.experts.0.w1.weight")
    return {"expert_dtype": "fp8"} | hf_config if expert and expert.header.dtype == "F8_E4M3" else hf_config


def with_stored_floats(spec: ModelConfig, wanted: list[WantedTensor], stored: StoredTensors) -> ModelConfig:
    """Adds matrices that are stored as floats to the quantization ignore list, which checkpoints leave incomplete."""
    packed = {each.source.name.rpartition(".")[0] for each in wanted if each.kind in ("fp8", "int32", "uint8")}
    found = {name: stored.find(f"{name}.weight") for name in sorted(packed) if not LATER_EXPERT.search(name)}
    floats = [name for name, matrix in found.items() if matrix and matrix.header.dtype in FLOATS]
    if not floats or not spec.quantization:
        return spec
    changed = copy(spec)
    changed.quantization = replace(spec.quantization, ignored=(*spec.quantization.ignored, *exactly(floats)))
    return changed

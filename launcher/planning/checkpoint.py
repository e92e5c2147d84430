"""Compares a checkpoint's files with what the built-in engine and the router will want of them, before any download."""

import re
from copy import copy
from dataclasses import replace
from pathlib import Path

from disagg.checkpoint.headers import FLOATS, StoredTensors
from disagg.checkpoint.hub import TOKENIZER_CONFIG, VOCABULARIES, ModelUnavailable, has_file, read_optional_json
from disagg.layers.module import WantedTensor
from disagg.layers.quant.patterns import exactly
from disagg.models.base import ConfigJson, ModelConfig
from launcher.config.deployment import DeploymentConfig
from launcher.config.vllm_options import vllm_flag_values
from launcher.planning.remedies import Fixable

LATER_EXPERT = re.compile(r"\.experts\.[1-9]")  # a layer's experts all have the first one's format
PYTHON_VOCABULARY = "tiktoken.model"  # its special tokens and its pattern are in the model's own code
VLLM_TOKENIZER_FLAGS = {"--tokenizer", "--tokenizer-mode", "--skip-tokenizer-init", "--trust-remote-code", "--config"}


def with_stored_expert_dtype(hf_config: ConfigJson, stored: StoredTensors) -> ConfigJson:
    """DeepSeek-V4's experts are MXFP4 unless config.json says otherwise, but its repacks in fp8 do not say."""
    expert = stored.find("model.layers.0.ffn.experts.0.w1.weight")
    return {"expert_dtype": "fp8"} | hf_config if expert and expert.header.dtype == "F8_E4M3" else hf_config


def with_stored_floats(spec: ModelConfig, wanted: list[WantedTensor], stored: StoredTensors) -> ModelConfig:
    """A quantization_config may not list all that it left out. A matrix that is stored as floats is loaded as such."""
    packed = {each.source.name.rpartition(".")[0] for each in wanted if each.kind in ("fp8", "int32", "uint8")}
    found = {name: stored.find(f"{name}.weight") for name in sorted(packed) if not LATER_EXPERT.search(name)}
    floats = [name for name, matrix in found.items() if matrix and matrix.header.dtype in FLOATS]
    if not floats or not spec.quantization:
        return spec
    changed = copy(spec)
    changed.quantization = replace(spec.quantization, ignored=(*spec.quantization.ignored, *exactly(floats)))
    return changed


def find_tokenizer(model: str, folder: Path) -> str | None:
    """Says how the tokenizer is stored: "data", "code" or "missing". None if the hub does not tell."""
    try:
        if any(has_file(model, folder, name) for name in VOCABULARIES if name != PYTHON_VOCABULARY):
            return "data"
        classes = read_optional_json(model, folder, TOKENIZER_CONFIG).get("auto_map")
        if isinstance(classes, list) or (isinstance(classes, dict) and "AutoTokenizer" in classes):
            return "code"
        return "data" if has_file(model, folder, PYTHON_VOCABULARY) else "missing"
    except ModelUnavailable:
        return None


def check_tokenizer(config: DeploymentConfig, tokenizer: str | None) -> list[str]:
    """A missing tokenizer gives only a note, so that a config.json alone can be planned."""
    if VLLM_TOKENIZER_FLAGS & vllm_flag_values(config.role("decode").vllm_args).keys():
        return []
    if tokenizer == "code" and not config.trust_remote_code:
        cause = f"The tokenizer of {config.model} is Python code in its repository, which runs only if you trust it."
        raise Fixable(cause, [{"trust_remote_code": True}], "Read that code, and add --trust-remote-code.")
    if tokenizer == "missing":
        return [
            f"{config.model} has no tokenizer, so a launch would fail. Use a folder that also has the model's "
            "tokenizer.json and tokenizer_config.json."
        ]
    return []

"""Reads the configs of NVIDIA's ModelOpt, which name an algorithm for the whole model or for each module.

A checkpoint has them as its quantization_config, or in hf_quant_config.json, where some keys have other names.
"""

from collections import defaultdict
from typing import Any

from disagg.layers.quant.fp8 import Fp8Scheme
from disagg.layers.quant.patterns import ANY_MODULE, ModuleRules, containing

MIXED = "MIXED_PRECISION"
# The algorithms that the built-in engine supports. It ignores their activation and KV scales, and uses dynamic ones.
SCHEMES = {
    "FP8": Fp8Scheme(has_one_scale=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Scheme(),
    "FP8_PB_WO": Fp8Scheme(group_size=128, block_rows=128),
}


def is_modelopt(config: dict[str, Any]) -> bool:
    """Checks for ModelOpt's keys too, since a requantized fp8 checkpoint keeps "fp8" as its quant_method."""
    stated = _flat(config)
    is_named = str(stated.get("quant_method")).lower().startswith("modelopt")
    return is_named or bool(stated.get("quant_algo") or stated.get("moe_quant_algo"))


def modelopt_algorithms(config: dict[str, Any]) -> ModuleRules[str]:
    """Each quantized module's algorithm, such as NVFP4."""
    stated = _flat(config)
    modules = defaultdict(list)
    for name, layer in (stated.get("quantized_layers") or {}).items():
        modules[str(layer["quant_algo"]).upper()].append(name)
    if stated.get("moe_quant_algo") and not modules:
        modules[str(stated["moe_quant_algo"]).upper()].append("experts")
    targets = [(pattern, algorithm) for algorithm, names in modules.items() for pattern in containing(names)]

    overall = str(stated.get("quant_algo") or "").upper()
    if stated.get("quant_method") == "fp8" and stated.get("weight_block_size"):
        # The modules that ModelOpt did not requantize keep the original checkpoint's block-wise fp8.
        return ModuleRules(
            (*targets, (ANY_MODULE, "FP8_PB_WO")), containing(stated.get("modules_to_not_convert") or ())
        )
    if overall and not (overall == MIXED and targets):
        targets.append((ANY_MODULE, overall))
    return ModuleRules(tuple(targets), containing(stated.get("exclude_modules") or stated.get("ignore") or ()))


def asks_for_fp8_kv(config: dict[str, Any]) -> bool:
    """Whether the config declares an fp8 KV cache, in which case vLLM resolves --kv-cache-dtype auto to fp8."""
    stated = _flat(config)
    scheme = stated.get("kv_cache_scheme")
    is_float8 = isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return is_float8 or str(stated.get("kv_cache_quant_algo")).upper() == "FP8"


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("quantization")
    return config | nested if isinstance(nested, dict) else config

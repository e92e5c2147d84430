"""Applies --hf-overrides to a config.json, following vLLM's rules.

An override replaces the whole value, even a dict such as rope_parameters. Only nested configs, such as text_config, are
merged, and those recursively.
"""

from typing import Any

from topology.errors import Refused

Json = dict[str, Any]

TEXT_CONFIGS = ("text_config", "language_config", "llm_config")  # keys under which multimodal configs nest the LLM's
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # in transformers 5, the first is a legacy alias of the second
ROPE_BASICS = ("rope_theta", "partial_rotary_factor")  # kept when an override changes only the scaling


def text_config_key(config: Json) -> str | None:
    return next((key for key in TEXT_CONFIGS if isinstance(config.get(key), dict)), None)


def apply_overrides(config: Json, overrides: Json) -> Json:
    changed = _without_replaced_rope(config, overrides)
    for key, value in overrides.items():
        is_nested_config = key.endswith("_config") and key != "quantization_config"
        if is_nested_config and isinstance(value, dict) and isinstance(config.get(key), dict):
            value = _merged(_without_replaced_rope(config[key], value), value)
        changed[key] = value
    return changed


def complete_overrides(config: Json, overrides: Json, rope_scaling: Json | None) -> Json:
    """Merges --hf-overrides and --rope-scaling into overrides that the built-in engine and vLLM interpret alike."""
    key = text_config_key(config)
    if key is None:
        return _with_whole_rope(config, overrides, rope_scaling)
    given = overrides.get(key, {})
    nested = _with_whole_rope(config[key], given, rope_scaling) if isinstance(given, dict) else None
    return overrides | {key: nested} if nested else overrides


def has_rope_by_layer_type(config: Json) -> bool:
    parameters = config.get("rope_parameters")
    is_nested = isinstance(parameters, dict) and any(isinstance(each, dict) for each in parameters.values())
    return is_nested or "rope_local_base_freq" in config


def _with_whole_rope(config: Json, overrides: Json, rope_scaling: Json | None) -> Json:
    """Completes a RoPE override. vLLM replaces all RoPE parameters at once, so an omitted rope_theta becomes 10,000."""
    overrides = overrides | ({} if rope_scaling is None else {"rope_scaling": rope_scaling})
    given = [key for key in ROPE_KEYS if key in overrides]
    for scaling in (overrides[key] for key in given):
        if isinstance(scaling, dict) and "factor" in scaling and not (scaling.get("rope_type") or scaling.get("type")):
            raise Refused('The new RoPE scaling has a factor but no rope_type. Add one, such as "rope_type": "yarn".')
    if has_rope_by_layer_type(config) or not (given or "rope_theta" in overrides):
        return overrides
    stated = {key: config[key] for key in ROPE_KEYS if isinstance(config.get(key), dict)}
    present = stated.get("rope_parameters", {}) | stated.get("rope_scaling", {})
    basics = {key: each[key] for each in (config, present, overrides) for key in ROPE_BASICS if each.get(key)}
    if not given:  # vLLM reads rope_theta only from RoPE's parameters
        return overrides | {"rope_scaling": _with_rope_type(present | basics)}
    scalings = {key: overrides[key] or {"rope_type": "default"} for key in given}
    return overrides | {key: _with_rope_type(basics | each) for key, each in scalings.items() if isinstance(each, dict)}


def _with_rope_type(rope: Json) -> Json:
    """Copies `type`, which older model cards use, to `rope_type`, which vLLM needs in an override."""
    return {"rope_type": rope["type"]} | rope if "type" in rope else rope


def _without_replaced_rope(config: Json, overrides: Json) -> Json:
    """Drops the config's rope_scaling if rope_parameters is overridden, since it would take precedence."""
    replaced = "rope_scaling" if "rope_parameters" in overrides else None
    return {key: value for key, value in config.items() if key != replaced}


def _merged(old: Json, new: Json) -> Json:
    both = [key for key in new if isinstance(new[key], dict) and isinstance(old.get(key), dict)]
    return old | new | {key: _merged(old[key], new[key]) for key in both}

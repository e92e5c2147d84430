"""Rotary embedding parameters, from either of the two forms that config.json gives them in."""

import math

from disagg.checkpoint.spec import Config, UnsupportedModel

# Dynamic scaling only acts past max_position_embeddings, which the engine never serves.
NEEDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


def read_rope(config: Config, default_theta: float) -> Config:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", default_theta),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **{key: value for key, value in given.items() if value is not None},
    }
    if rope["rope_type"] not in NEEDS:
        raise UnsupportedModel(f"its RoPE scaling is {rope['rope_type']!r}; supported: {', '.join(NEEDS)}")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1) != 1:
        raise UnsupportedModel("it rotates only a part of each head (partial_rotary_factor)")
    for key in NEEDS[rope["rope_type"]]:
        rope[key] = float(rope[key])
    return rope


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """How much YaRN sharpens attention to make up for stretched positions."""
    return 1.0 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0

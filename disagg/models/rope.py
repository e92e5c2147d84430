"""The table of rotary angles, with Llama's, linear and YaRN scaling."""

import math

import torch
from torch import Tensor

from disagg.checkpoint.rope import yarn_gain
from disagg.checkpoint.spec import Config


def rotary_table(rope: Config, dim: int, positions: int, device: torch.device) -> Tensor:
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    stretched = _stretched(rope, frequencies)
    frequencies = frequencies * (1 - stretched) + frequencies / rope.get("factor", 1) * stretched
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    table: Tensor = torch.cat([angles.cos(), angles.sin()], 1) * _gain(rope)
    return table


def _stretched(rope: Config, frequencies: Tensor) -> Tensor:
    """From 0 for a frequency that stays as trained, to 1 for one that is slowed by the whole factor."""
    trained, pairs = rope["original_max_position_embeddings"], len(frequencies)
    if rope["rope_type"] == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        ramp: Tensor = (high - frequencies * trained / (2 * math.pi)) / (high - low)
    elif rope["rope_type"] == "yarn":
        first, last = (
            pairs * math.log(trained / (turns * 2 * math.pi), rope["rope_theta"])
            for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = (torch.arange(pairs) - first) / (last - first or 1e-3)
    else:
        ramp = torch.full((pairs,), float(rope["rope_type"] == "linear"))
    return ramp.clamp(0, 1)


def _gain(rope: Config) -> float:
    if rope["rope_type"] != "yarn":
        return 1.0
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope["factor"], rope["mscale"]) / yarn_gain(rope["factor"], rope["mscale_all_dim"])
    return yarn_gain(rope["factor"])

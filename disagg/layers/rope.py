"""Rotary position embeddings, on all or part of each head, with linear, Llama 3 and YaRN scaling."""

import math
from dataclasses import dataclass, field

from disagg.layers.context import LayerBatch
from disagg.layers.module import Module, Tensor, WeightLoader


@dataclass(frozen=True)
class RopeConfig:
    """All fields but `dim` are named as in config.json."""

    dim: int  # the rotary dimension: how much of each head is rotated
    rope_type: str
    rope_theta: float
    original_max_position_embeddings: int
    factor: float = 1.0
    # proportional: the fraction of dimension pairs that rotate, highest frequencies first
    partial_rotary_factor: float = 1.0
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # Interleaved M-RoPE: how many pairs follow an image token's time, height and width. They take turns in that order.
    mrope_section: tuple[int, ...] = field(default=(), repr=False)


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    """YaRN's attention scaling, which compensates for the interpolated positions."""
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


class RotaryEmbedding(Module):
    """The cos/sin table. RoPE itself is applied by the kernel that writes the KV cache."""

    cos_sin: Tensor  # [positions, dim]: the cosines, then the sines

    def __init__(self, config: RopeConfig, max_positions: int) -> None:
        self._config = config
        self.dim = config.dim
        self._max_positions = max_positions

    @property
    def table_bytes(self) -> int:
        return self._max_positions * self.dim * 4  # float32

    def load_own_weights(self, loader: WeightLoader) -> None:
        import torch  # imported late, since the planner builds this layer without torch

        config = self._config
        pairs = torch.arange(self.dim // 2, dtype=torch.float32)
        frequencies = 1.0 / config.rope_theta ** (2 * pairs / self.dim)
        slowed = self._interpolation(pairs, frequencies).clamp(0, 1)
        frequencies = frequencies * (1 - slowed) + frequencies / config.factor * slowed
        if config.rope_type == "proportional":
            frequencies[int(config.partial_rotary_factor * len(pairs)) :] = 0

        positions = torch.arange(self._max_positions, dtype=torch.float32, device=loader.device)
        angles = positions[:, None] * frequencies.to(loader.device)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1) * self._attention_factor()
        if config.mrope_section:
            axes = [pair % 3 if pair // 3 < config.mrope_section[pair % 3] else 0 for pair in range(len(pairs))]
            self._axes = torch.tensor(axes * 2, device=loader.device)

    def for_batch(self, batch: LayerBatch) -> tuple[Tensor, Tensor]:
        """Each token's row [tokens] in a table of cosines and sines, and that table."""
        positions, offsets = batch.attention.rope_positions, batch.attention.rope_offsets
        if positions is None or not self._config.mrope_section:
            return batch.positions, self.cos_sin
        if offsets is None:
            return positions, self.cos_sin
        rows = positions.new_ones(len(positions)).cumsum_(0).sub_(1)
        return rows, self.cos_sin.gather(0, (positions[:, None] + offsets).index_select(1, self._axes))

    def _interpolation(self, pairs: Tensor, frequencies: Tensor) -> Tensor:
        """The interpolation ramp for each frequency: <= 0 leaves it as trained, >= 1 divides it by `factor`."""
        config = self._config
        trained_length = config.original_max_position_embeddings
        if config.rope_type == "llama3":
            rotations = frequencies * trained_length / (2 * math.pi)
            return (-rotations + config.high_freq_factor) / (config.high_freq_factor - config.low_freq_factor)
        if config.rope_type == "yarn":

            def pair_that_rotates(times: float) -> float:
                return len(pairs) * math.log(trained_length / (times * 2 * math.pi), config.rope_theta)

            first = pair_that_rotates(config.beta_fast)
            last = pair_that_rotates(config.beta_slow)
            if config.truncate:
                first, last = math.floor(first), math.ceil(last)
            first = max(first, 0)
            last = min(last, self.dim - 1)
            return (pairs - first) / (last - first or 1e-3)
        return pairs.new_full(pairs.shape, 1.0 if config.rope_type in ("linear", "proportional") else 0.0)

    def _attention_factor(self) -> float:
        config = self._config
        if config.rope_type != "yarn":
            return 1.0
        if config.attention_factor is not None:
            return config.attention_factor
        if config.mscale and config.mscale_all_dim:
            return yarn_mscale(config.factor, config.mscale) / yarn_mscale(config.factor, config.mscale_all_dim)
        return yarn_mscale(config.factor)

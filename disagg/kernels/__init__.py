"""The few operations that layers are made of: in Triton for CUDA, and in torch for the CPU and as the reference."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from disagg.kernels.interface import Kernels


def kernels_for(device: torch.device) -> Kernels:
    # Imported late: the planner runs without torch, and CPU installs have no Triton.
    if device.type == "cpu":
        from disagg.kernels import reference

        return reference
    from disagg.kernels import gpu

    return gpu

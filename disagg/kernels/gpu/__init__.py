"""The kernels for CUDA. None waits for the device or keeps a scratch buffer, so all can run inside graphs."""

from disagg.kernels.gpu.attention import attend, tile_tokens
from disagg.kernels.gpu.dense_attention import prepare_dense, spare_rows
from disagg.kernels.gpu.experts import experts
from disagg.kernels.gpu.linear import add_linear, gated_linear, linear
from disagg.kernels.gpu.norm import rms_norm
from disagg.kernels.gpu.pick import pick
from disagg.kernels.gpu.rotary import rotate_and_store

__all__ = [
    "add_linear",
    "attend",
    "experts",
    "gated_linear",
    "linear",
    "pick",
    "prepare_dense",
    "rms_norm",
    "rotate_and_store",
    "spare_rows",
    "tile_tokens",
]

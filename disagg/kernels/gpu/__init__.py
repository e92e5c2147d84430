"""The CUDA kernels. None syncs with the host or keeps a scratch buffer, so all can be captured in CUDA graphs."""

from disagg.kernels.gpu.attention import attention, max_decode_parts, prepare_dense, target_splits, tile_tokens
from disagg.kernels.gpu.compressor import compress
from disagg.kernels.gpu.delta_net import gated_delta_rule
from disagg.kernels.gpu.dense_attention import expanded_attention, spare_rows
from disagg.kernels.gpu.experts import experts
from disagg.kernels.gpu.hyper_connections import collapse_streams, expand_streams
from disagg.kernels.gpu.indexer import pick_entries
from disagg.kernels.gpu.linear import add_linear, gated_linear, linear, rms_norm
from disagg.kernels.gpu.lora import add_lora
from disagg.kernels.gpu.norm_rope import norm_and_rotate, rope_and_cache, rotate, store
from disagg.kernels.gpu.packed import expand
from disagg.kernels.gpu.positions import add_leads, find_slots
from disagg.kernels.gpu.routing import float32_linear, route
from disagg.kernels.gpu.rows import activate
from disagg.kernels.gpu.sampling import mask_logits, penalize, sample
from disagg.kernels.gpu.sparse import sparse_attention
from disagg.kernels.gpu.streams import start_on_side_stream

__all__ = [
    "activate",
    "add_leads",
    "add_linear",
    "add_lora",
    "attention",
    "collapse_streams",
    "compress",
    "expand",
    "expand_streams",
    "expanded_attention",
    "experts",
    "find_slots",
    "float32_linear",
    "gated_delta_rule",
    "gated_linear",
    "linear",
    "mask_logits",
    "max_decode_parts",
    "norm_and_rotate",
    "penalize",
    "pick_entries",
    "prepare_dense",
    "rms_norm",
    "rope_and_cache",
    "rotate",
    "route",
    "sample",
    "spare_rows",
    "sparse_attention",
    "start_on_side_stream",
    "store",
    "target_splits",
    "tile_tokens",
]

"""Attention that looks ahead within an image, in Triton and in torch, against a mask that is written out."""

from dataclasses import replace

import pytest
import torch

from disagg.kernels import gpu, reference
from disagg.kernels.interface import QueryShape
from disagg.kernels.specs import AttentionOptions
from kv_transfer.tensor import KVTensor
from tests.disagg.kernels.test_kernels import DEVICE, DTYPE, assert_close, noise, paged


@pytest.mark.parametrize("window", [0, 29])
@pytest.mark.parametrize("dim", [32, pytest.param(256, marks=pytest.mark.gpu)])
def test_an_images_tokens_attend_to_each_other_across_tiles_and_key_splits(window, dim, monkeypatch):
    """The chunk starts within one image, and has a second that is longer than a tile and than the window."""
    monkeypatch.setattr("disagg.runner.key_splits.MIN_TILE_KEYS", 64)
    torch.manual_seed(0)
    start, length, images = 130, 70, [range(120, 140), range(145, 197)]
    tile = gpu.tile_tokens(QueryShape(4, dim, DTYPE), KVTensor(noise(2, 1, 1, dim), None))
    batch, num_slots = paged([(50, 1), (start, length)], 16, tile, target_splits=32)
    assert batch.attention[0].prefill_merges.any()
    positions = torch.arange(start, start + length, device=DEVICE)
    last = positions.new_tensor([next((each[-1] for each in images if at in each), at) for at in positions.tolist()])
    metadata = replace(batch.attention[0], lookahead=torch.cat([last[:1] * 0, last - positions]).int())
    cache, q = KVTensor(noise(2, 1, num_slots, dim), None), noise(1 + length, 4, dim)

    k, v = cache.read_blocks(metadata.blocks[1], 16).dequantize(torch.float32)[:, 0, : start + length]
    keys = torch.arange(start + length, device=DEVICE)
    is_visible = (keys <= last[:, None]) & (keys > positions[:, None] - (window or 1000))
    scores = (q[1:].float() @ k.T * dim**-0.5).masked_fill(~is_visible[:, None], -torch.inf)
    options = AttentionOptions(dim**-0.5, dim, window, looks_ahead=True)
    for kernels, queries in ((gpu, q), (reference, q.float())):
        assert_close(kernels.attention((queries, None, None), cache, metadata, options)[1:], scores.softmax(2) @ v)

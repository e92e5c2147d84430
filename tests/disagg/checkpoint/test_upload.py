"""A tensor that is copied in pieces, by several threads, arrives whole."""

import pytest
import torch
from safetensors.torch import save_file

from disagg.checkpoint import upload
from disagg.checkpoint.loader import SafetensorsLoader
from disagg.layers.module import TensorSlice


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("piece_bytes", [1, 1000])
def test_a_shard_of_columns_is_converted_and_copied(monkeypatch, device, in_inference_mode, piece_bytes):
    monkeypatch.setattr(upload, "PIECE_BYTES", piece_bytes)
    source = torch.randn(101, 64)[:, 16:48]
    with torch.inference_mode(in_inference_mode):
        fused = torch.zeros(103, 32, dtype=torch.bfloat16, device=device)
        upload.upload(fused[1:-1], source)
    assert fused[1:-1].cpu().equal(source.bfloat16()) and not fused[[0, -1]].any()


@pytest.mark.gpu
def test_the_loader_uploads_a_matrix_of_several_pieces(tmp_path):
    stored = torch.randn(5000, 4096).bfloat16()
    save_file({"matrix.weight": stored}, tmp_path / "model.safetensors")
    with torch.inference_mode():
        loader = SafetensorsLoader(tmp_path, torch.device("cuda"))
        target = loader.empty(stored.shape, "bfloat16")
        loader.read_into(target, TensorSlice("matrix.weight", tuple(stored.shape)))
        loader.finish()
    assert target.cpu().equal(stored)

import pickle
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load

from disagg.checkpoint.sent_tensors import FileLayout, SentTensor
from disagg.worker.trainer_group import _UniqueId, unique_id_in
from topology.errors import Refused


def sizes(packing, *lengths):
    layout = FileLayout([SentTensor(str(index), "uint8", (length,)) for index, length in enumerate(lengths)])
    return [pieces[-1].buffer_offset + pieces[-1].num_bytes for pieces in layout.broadcasts(packing, 64)]


def test_broadcasts_have_the_sizes_that_vllm_sends():
    assert sizes("none", 10, 54, 100, 3) == [10, 54, 100, 3]
    assert sizes("whole", 10, 54, 100, 3) == [164, 3]
    assert sizes("split", 10, 54, 100, 3) == [64, 64, 52, 3]
    assert sizes("split", 50, 3) == [50, 3]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(["uint8", "bfloat16", "float32"]), st.integers(1, 70)), min_size=1, max_size=6),
    st.sampled_from(["none", "whole", "split"]),
)
def test_the_pieces_make_a_safetensors_file(kinds, packing):
    tensors = {
        f"t{at}": torch.arange(at, at + size).to(getattr(torch, dtype)) for at, (dtype, size) in enumerate(kinds)
    }
    layout = FileLayout([SentTensor(f"t{at}", dtype, (size,)) for at, (dtype, size) in enumerate(kinds)])
    sent = iter(torch.cat([each.view(torch.uint8) for each in tensors.values()]).tolist())
    file = bytearray(layout.header.ljust(layout.num_bytes))
    for pieces in layout.broadcasts(packing, 64):
        for _, offset, size in pieces:
            file[offset : offset + size] = array("B", (next(sent) for _ in range(size)))
    torch.testing.assert_close(load(bytes(file)), tensors, rtol=0, atol=0)


def test_nccls_id_is_read_from_a_pickle_without_running_it(tmp_path):
    class CreatesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    unique_id = bytes(range(128))
    assert unique_id_in(pickle.dumps(_UniqueId.from_buffer_copy(unique_id))) == unique_id
    with pytest.raises(Refused, match="no NCCL id"):
        unique_id_in(pickle.dumps(CreatesAFile()))
    assert not (tmp_path / "created").exists()

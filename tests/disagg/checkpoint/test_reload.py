"""New values at the old addresses must be exactly what a new process would load."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from disagg.checkpoint.hub import read_config
from disagg.checkpoint.reload import _tensors
from disagg.layers.context import Communicator
from disagg.models import parse_config
from disagg.settings import ReceivedFile
from disagg.worker.loading import InstanceRanks, WeightSource
from disagg.worker.rank_weights import RankWeights
from tests.disagg.layers.test_quantization import CASES, SIZES
from tests.disagg.runner.test_drafters import make_drafter, slow
from tests.local_stack import SETTINGS
from tests.quantized_models import Fp8AtLoad, quantize_checkpoint
from tests.tiny_models import FAMILIES, make_checkpoint
from tests.trainer import tensors_of
from tests.weight_edits import edit_tensor
from topology.errors import Refused

QUICK = {"llama", "gemma3", "deepseek-v3", "gptq with zeros and an order", "mxfp4", "fp8 at load", "draft"}
EMBEDDING = "model.embed_tokens.weight"


def mostly_slow(names):
    return [name if name in QUICK else slow(name) for name in names]


class Rank:
    """The second of two TP ranks."""

    def __init__(self, folder, config=None, received=(), **settings):
        config = config or parse_config(read_config(str(folder)))
        settings = replace(SETTINGS, tp=2, **settings)
        self.model = config.build(settings, Communicator(1, 2), Communicator())
        ranks = InstanceRanks(0, 1, "host", None, lambda: None)
        self.weights = RankWeights(self.model, settings, folder, received, torch.device("cpu"), ranks, lambda _: None)

    def tensors(self):
        modules = [module for part in filter(None, (self.model, self.model.draft)) for module in part.modules()]
        return [tensor for module in modules for value in vars(module).values() for tensor in _tensors(value)]

    def stage(self, *source):
        self.weights.stage(WeightSource(*source), "topic")
        return self.weights.staged.result()

    def check_reload(self, source, fresh):
        """In between, it sleeps, so nothing can be left over from the old weights."""
        addresses = [tensor.data_ptr() for tensor in self.tensors()]
        assert self.stage(*source)
        self.weights.move("discarded")
        assert not self.model.embedding._weight.data.any()
        self.weights.move("device")
        self.weights.load_staged(lambda _: None)
        assert [tensor.data_ptr() for tensor in self.tensors()] == addresses
        torch.testing.assert_close(self.tensors(), fresh.tensors(), rtol=0, atol=0)
        assert self.weights.loaded == fresh.weights.loaded


def received_file(folder, name, tensors):
    save_file(tensors, folder / name)
    (folder / f"{name}-link").symlink_to(folder / name)
    return ReceivedFile(str(folder / f"{name}-link"), name, digest=len(name))


@pytest.mark.parametrize("family", mostly_slow(FAMILIES))
def test_every_family_reloads_in_place(tiny, family):
    rank, new = Rank(tiny(family)), tiny(family, seed=1)
    old_fingerprint = rank.weights.loaded.fingerprint
    rank.check_reload([new], Rank(new))
    assert rank.weights.loaded.fingerprint != old_fingerprint


@pytest.mark.parametrize("case", mostly_slow(CASES))
def test_every_format_reloads_in_place(tiny, tmp_path, case):
    family, weight_format, _ = CASES[case]
    sources = tiny(family, **SIZES[family]), tiny(family, seed=1, **SIZES[family])
    settings = {"quantization": "fp8"} if isinstance(weight_format, Fp8AtLoad) else {}
    old, new = (quantize_checkpoint(each, tmp_path / str(at), weight_format)[0] for at, each in enumerate(sources))
    Rank(old, **settings).check_reload([new], Rank(new, **settings))


@pytest.mark.parametrize("name", mostly_slow(["draft", "eagle3-speculators", "deepseek-v3.2", "qwen3.5"]))
def test_a_draft_network_reloads_with_its_model(tiny, tmp_path, name):
    drafter, speculate = make_drafter(tiny, tmp_path / "drafter", name)
    config = drafter.config
    rank, fresh = (Rank(drafter.folder, config, speculate=speculate) for _ in range(2))
    rank.check_reload([drafter.folder, config.draft.checkpoint], fresh)


def test_a_trainers_tensors_replace_the_checkpoints_and_the_newest_win(tiny, tmp_path):
    old, new = tiny("llama"), tensors_of(tiny("llama", seed=1))
    norm = "model.norm.weight"
    first = received_file(tmp_path, "first", {EMBEDDING: new[EMBEDDING], norm: new[norm] * 9})
    second = received_file(tmp_path, "second", {norm: new[norm]})
    merged = shutil.copytree(old, tmp_path / "merged")
    for name in (EMBEDDING, norm):
        edit_tensor(merged, name, lambda tensor, name=name: tensor.copy_(new[name]))

    rank = Rank(old)
    rank.check_reload([old, None, (first, second)], Rank(old, received=(first, second)))
    torch.testing.assert_close(rank.tensors(), Rank(merged).tensors(), rtol=0, atol=0)
    assert rank.weights.loaded.fingerprint != Rank(old).weights.loaded.fingerprint


def test_bad_weights_are_found_before_any_is_loaded(tiny, tmp_path):
    rank = Rank(tiny("llama"), dtype="float16")
    before = [tensor.clone() for tensor in rank.tensors()]
    new = shutil.copytree(tiny("llama", seed=1), tmp_path / "new")
    edit_tensor(new, "model.norm.weight", lambda tensor: tensor[0].fill_(1e6))
    with pytest.raises(Refused, match=r"norm\.weight holds .* too large for float16"):
        rank.stage(new)
    torch.testing.assert_close(rank.tensors(), before, rtol=0, atol=0)


def test_a_head_that_is_no_longer_tied_needs_a_restart(tmp_path):
    tied = make_checkpoint("llama", tmp_path / "tied", tie_word_embeddings=True)
    embedding = tensors_of(tied)[EMBEDDING]
    rank = Rank(tied)
    for name, head in (("same", embedding.clone()), ("other", embedding * 2)):
        update = received_file(tmp_path, name, {EMBEDDING: embedding, "lm_head.weight": head})
        assert bool(rank.stage(tied, None, (update,))) == (name == "same")


def test_an_update_never_ties_a_head_that_a_running_rank_keeps_apart(tmp_path):
    """A rank that restarts must have the weights of one that took the update in place."""
    tied = make_checkpoint("llama", tmp_path / "tied", tie_word_embeddings=True)
    tensors = tensors_of(tied)
    embedding = tensors[EMBEDDING]
    untied = shutil.copytree(tied, tmp_path / "untied", ignore=shutil.ignore_patterns("model*"))
    save_file(tensors | {"lm_head.weight": embedding * 2}, untied / "model.safetensors")
    chunks = (
        received_file(tmp_path, "embedding", {EMBEDDING: embedding * 3}),
        received_file(tmp_path, "head", {"lm_head.weight": embedding * 4}),
    )
    Rank(untied).check_reload([untied, None, chunks], Rank(untied, received=chunks))

    rank = Rank(tied)  # it would ignore the head
    assert not rank.stage(tied, None, chunks) and not rank.stage(tied, None, chunks[1:])
    assert rank.stage(tied, None, (received_file(tmp_path, "same", {"lm_head.weight": embedding}), chunks[0]))

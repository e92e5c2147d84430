"""Fetching and finding a checkpoint's files, against a stand-in for the hub on loopback."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

from disagg.checkpoint.hub import download, resolve_commit
from disagg.checkpoint.loader import SafetensorsLoader
from tests.answers import assert_greedy_like_transformers
from tests.fake_hub import fake_hub
from tests.local_stack import local_stack, random_prompt
from topology.errors import Refused

SMALL = {"config.json": b"{}", "tokenizer.json": b"[1]", "generation_config.json": b'{"eos_token_id": [7]}'}
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
SHARDED = {"model.safetensors.index.json": INDEX, "one.safetensors": b"1" * 1000, "two.safetensors": b"2" * 500}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub() as hub:
        hub.files = dict(SMALL)
        hub.push(hub.files)
        url = hub.url
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_repository_may_hold_only_the_tokenizer_that_vllm_is_given(hub):
    files = {"tokenizer.json": b"[1]", "tokenizer_config.json": b"{}"}
    hub.push(files)
    assert contents(download("org/tokenizer", weights=False)) == files
    with pytest.raises(Refused, match=r"no config\.json"):
        download("org/tokenizer", weights=True)


@pytest.mark.parametrize("weights", [SHARDED, {"model.safetensors": b"w" * 1500}])
@pytest.mark.parametrize("can_list", [True, False])
def test_the_hub_or_a_mirror_with_no_listing_serves_the_model_once(hub, weights, can_list):
    hub.can_list = can_list
    hub.files |= weights
    progress = []
    folder = download("org/tiny", weights=True, on_progress=lambda *done_of: progress.append(done_of))
    assert contents(folder) == hub.files and max(progress) == (1500, 1500)
    hub.requests.clear()
    assert download("org/tiny", weights=True) == folder
    assert not any(path.rpartition("/")[2] in hub.files for path in hub.requests)


@pytest.mark.parametrize("explains_404", [True, False])
def test_a_cache_that_holds_only_the_tokenizer_gets_the_rest(hub, explains_404, caplog):
    hub.can_list, hub.explains_404 = False, explains_404
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download("org/tiny", name)
    assert contents(download("org/tiny", weights=False)) == SMALL
    assert "Going on without" not in caplog.text


def test_without_the_hub_such_a_cache_serves_with_a_warning(hub, monkeypatch, caplog):
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download("org/tiny", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(contents(download("org/tiny", weights=False))) == 2
    assert "without generation_config.json" in caplog.text


def test_a_listing_finds_files_with_unusual_names(hub):
    hub.files |= {"weights.safetensors": b"w", "tokenization_tiny.py": b"pass"}
    wanted = dict(hub.files)
    hub.files |= {"consolidated.safetensors": b"c", "pytorch_model.bin": b"b"}
    assert contents(download("org/tiny", weights=True)) == wanted


def test_a_commit_keeps_its_files_when_its_branch_moves(hub, monkeypatch):
    first = resolve_commit("org/tiny", None)
    second = hub.push(SMALL | {"tokenizer.json": b"[2]"})
    assert resolve_commit("org/tiny", None) == first  # only --revision asks the hub again
    assert resolve_commit("org/tiny", "main") == second
    assert contents(download("org/tiny", first, weights=False)) == SMALL
    with pytest.raises(Refused, match="no such branch, tag or commit"):
        resolve_commit("org/tiny", "v9")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_commit("org/tiny", "main") == second


def test_one_weights_file_loads_under_any_name_and_two_copies_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    tensors = {name: x for path in tiny("llama").glob("*.safetensors") for name, x in load_file(path).items()}
    save_file(tensors, folder / "my-fine-tune.safetensors")
    with local_stack(download(str(folder), weights=True), {"colocated-0": {}}) as stack:
        assert_greedy_like_transformers(stack, tiny("llama"), [random_prompt(20)])
    save_file(tensors, folder / "older.safetensors")
    with pytest.raises(Refused, match=r"older\.safetensors and another file .* both hold"):
        SafetensorsLoader(folder, torch.device("cpu"))

"""Planning for a model that takes images."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from disagg.checkpoint.headers import StoredTensors, TensorHeader
from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from disagg.models.vision import TowerWeights
from tests.launcher.planning.test_plan import resolved  # noqa: F401
from tests.launcher.planning.test_plan_checkpoint import planned
from tests.launcher.planning.test_plan_memory import GEMMA3_27B
from tests.local_stack import local_stack
from tests.tiny_vision import picture, user
from topology.errors import Refused

# ruff: noqa: F811
TEXT_ONLY = {"vision_config": None}


def test_the_plan_counts_the_towers_weights_and_activations(resolved):
    with_tower, without = (
        resolved(GEMMA3_27B, gpu_memory="80GiB", hf_overrides=overrides).footprints["prefill"]
        for overrides in (None, TEXT_ONLY)
    )
    assert with_tower.weights - without.weights == pytest.approx(2 * 423e6, rel=0.01)  # SigLIP and the projector
    assert 0.3e9 < with_tower.working_memory - without.working_memory < 1e9


def test_a_plan_that_the_tower_leaves_short_of_memory_says_how_to_do_without(resolved):
    def advises(text):
        return "To serve text only, give --hf-overrides" in text

    assert not any(map(advises, resolved(GEMMA3_27B, gpu_memory="140GiB").notes))
    assert any(map(advises, resolved(GEMMA3_27B, gpu_memory="66GiB").notes))
    with pytest.raises(Refused) as refusal:
        resolved(GEMMA3_27B, gpu_memory="66GiB", num_gpus=2, max_model_len=131072)
    assert advises(str(refusal.value))


def test_a_checkpoint_without_its_tower_serves_text_and_says_so(tiny_vision, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_vision("gemma3"), tmp_path / "model")
    monkeypatch.setattr("launcher.planning.engines.find_vllm", lambda command: [command])
    assert (planned(folder).engine, planned(folder).hf_overrides) == ("native", {})
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, folder / "model.safetensors")
    assert (planned(folder).engine, planned(folder).hf_overrides) == ("vllm", {})

    chosen = planned(folder, engine="native")
    assert any("for text only" in note and "has no tensor" in note for note in chosen.notes)
    with local_stack(
        folder, {"colocated-0": {}}, dict(hf_overrides=json.dumps(chosen.hf_overrides)), chosen.spec
    ) as stack:
        assert stack.post("/v1/chat/completions", messages=[user("Hi")], max_tokens=2).status_code == 200
        reply = stack.post("/v1/chat/completions", messages=[user(picture(9, 9))])
        assert reply.status_code == 400 and "text only" in reply.text


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("PUBLISHED_CONFIGS"), reason="see tests/disagg/models/test_published.py")
def test_published_towers_have_the_tensors_of_transformers_modules_and_of_their_checkpoints():
    import torch
    import transformers

    configs = {
        path.parent: read_config(str(path.parent))
        for path in Path(os.environ["PUBLISHED_CONFIGS"]).glob("*/config.json")
    }
    with_towers = {
        folder: each
        for folder, each in configs.items()
        if re.match("(Gemma|Qwen3_5).*ForCond", each["architectures"][0])
    }
    assert with_towers
    for folder, config in with_towers.items():
        if "vision_config" not in config:
            continue
        config.pop("quantization_config", None)
        vision = parse_config(config).vision
        with torch.device("meta"):
            model_class = getattr(transformers, config["architectures"][0])
            tensors = model_class(model_class.config_class.from_dict(config)).state_dict()
        shapes = {name: tuple(each.shape) for name, each in tensors.items() if re.search("vis|multi_modal", name)}
        assert {f"model.{name}": shape for name, shape in vision.tensors.items()} == shapes
        listing = (folder / "tensors.txt").read_text() if (folder / "tensors.txt").exists() else ""
        if "vision" in listing:
            names = [
                line.split()[0].replace(".N.", f".{layer}.") for line in listing.splitlines() for layer in range(99)
            ]
            stored = StoredTensors(dict.fromkeys(names, TensorHeader("BF16", ())))
            assert all(stored.find(each.source.name) for each in TowerWeights(vision, "bfloat16").wanted_tensors())

"""What the plan makes of LoRA adapters: its slots' memory, and every adapter that it must refuse."""

import json
import math
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.config.deployment import DeploymentConfig, override
from launcher.planning import resolve
from launcher.planning.adapters import check_adapters
from launcher.planning.memory import weight_bytes
from tests.tiny_adapters import make_adapter
from topology.errors import Refused

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    make_adapter(tiny("llama"), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def plan(model, **options):
    return resolve(override(DeploymentConfig(), {"model": str(model), "device": "cpu"} | options), trust_hardware=True)


def edit_config(folder, encoding="utf-8", **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding)


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file({name: each.clone() for name, each in change(load_file(path)).items() if each is not None}, path)


def test_the_slots_are_counted_and_sized_for_the_largest_rank(tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path, r=20)
    plans = [plan(tiny("llama"), **each) for each in ({}, {"max_loras": 1}, {"lora_modules": f"a={tmp_path}"})]
    none, one, eight = (weight_bytes(each.spec, each.section_settings("decode")) for each in plans)
    assert plans[2].config.max_lora_rank == 32 and eight - none == 8 * 2 * (one - none) > 0


def test_every_way_to_write_the_option_gives_the_same_adapter(tiny, adapter, monkeypatch):
    monkeypatch.chdir(adapter.parent)
    expected = plan(tiny("llama"), lora_modules=[f"a={adapter}"])
    edit_config(adapter, "utf-8-sig", r="8", lora_alpha="6", peft_type="lora")
    for value in (" a = adapter", {"a": "./adapter"}, ['{"name": "a", "path": "adapter"}', "a=adapter"]):
        resolved = plan(tiny("llama"), lora_modules=value)
        assert (resolved.config.lora_modules, resolved.adapters) == (expected.config.lora_modules, expected.adapters)


def test_the_digest_covers_the_scale(tiny, adapter):
    before = plan(tiny("llama"), lora_modules={"a": adapter}).adapters["a"].digest
    edit_config(adapter, lora_alpha=7)
    assert plan(tiny("llama"), lora_modules={"a": adapter}).adapters["a"].digest != before


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"an_option_of_a_later_peft": 1},
        {"lora_alpha": "high"},
    ],
    ids=str,
)
def test_an_option_that_changes_the_equations_is_refused_by_name(tiny, adapter, change):
    edit_config(adapter, **change)
    with pytest.raises(Refused, match=f"adapter 'a' .*{next(iter(change))}"):
        plan(tiny("llama"), lora_modules={"a": adapter})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t | {f"{Q}.lora_B.weight": None}, "lacks the tensor .*lora_B"),
        (lambda t: t | {f"{Q}.lora_B.weight": t[f"{Q}.lora_B.weight"][:8]}, "belongs to another model"),
        (lambda t: t | {f"{Q}.lora_A.weight": t[f"{Q}.lora_A.weight"][:4]}, "rank 8"),
        (lambda t: t | {f"{Q}.lora_A.weight": (t[f"{Q}.lora_A.weight"] * math.nan).bfloat16()}, "NaN"),
        (lambda t: t | {f"{Q}.lora_A.weight": t[f"{Q}.lora_A.weight"] * 1e6}, "overflows float16"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(4)}, "lora_magnitude_vector"),
        (lambda t: {name.replace("layers.0.", "layers.9."): each for name, each in t.items()}, r"layers\.9\."),
        (lambda t: {name.replace("model.layers.0.mlp.up_proj", "lm_head"): t[name] for name in t}, "lm_head"),
        (lambda t: {}, "no tensors"),
        (lambda t: t | {name.replace(".layers.", ".language_model.layers."): t[name] for name in t}, "same module"),
    ],
)
def test_tensors_that_cannot_be_applied_exactly_are_refused_by_name(tiny, adapter, change, named):
    edit_tensors(adapter, change)
    with pytest.raises(Refused, match=f"adapter 'a' .*{named}"):
        plan(tiny("llama"), lora_modules={"a": adapter}, dtype="float16")


@pytest.mark.parametrize(
    ("config", "refusal"),
    [
        ({"target_modules": ["q_proj"]}, r"no tensors for model\.layers\.1\..*another model"),
        ({"target_modules": ".*q_proj"}, r"no tensors for model\.layers\.1\."),
        ({"target_modules": "all-linear"}, "no tensors for"),
        ({"target_modules": ["q_proj"], "layers_to_transform": 0}, None),
        ({"target_modules": ["q_proj"], "exclude_modules": r".*\.[1-9]\..*"}, None),
        ({"target_modules": ["q_proj"], "exclude_modules": ["self_attn.q_proj"]}, "leave out"),
        ({"target_modules": "("}, "not valid"),
    ],
    ids=str,
)
def test_an_adapter_of_only_the_first_layer_must_say_so(tiny, adapter, config, refusal):
    edit_tensors(adapter, lambda tensors: {name: each for name, each in tensors.items() if name.startswith(Q)})
    edit_config(adapter, **config)
    with pytest.raises(Refused, match=refusal) if refusal else nullcontext():
        assert plan(tiny("llama"), lora_modules={"a": adapter}).adapters["a"].rank == 8


@pytest.mark.parametrize(
    ("base", "fits"),
    [("unsloth/Meta-Llama-3.1-8B-bnb-4bit", True), ("/a/folder", True), ("a/Llama-3.1-8B-Chat", False)],
)
def test_an_adapter_for_other_weights_of_the_same_shape_is_refused(tiny, adapter, base, fits):
    edit_config(adapter, base_model_name_or_path=base)
    resolved = plan(tiny("llama"), lora_modules={"a": adapter})
    config = resolved.config.model_copy(update={"model": "meta-llama/Llama-3.1-8B"})
    with nullcontext() if fits else pytest.raises(Refused, match=f"belongs to {base}"):
        check_adapters(config, resolved.adapters, resolved.spec, "float32")


def test_bad_files_and_options_are_refused(tiny, adapter):
    def refusal(value=None, **options):
        with pytest.raises(Refused) as caught:
            plan(tiny("llama"), lora_modules=value or {"a": adapter}, **options)
        return str(caught.value)

    assert "NAME=PATH" in refusal([str(adapter)])
    assert "two paths" in refusal(["a=/x", "a=/y"])
    assert all("neither a folder" in refusal([f"a={path}"]) for path in ("/x", "~no-such-user/x", "x" * 5000))
    assert "model's own name" in refusal(served_model_name="a")
    assert "vLLM" in refusal(engine="vllm")
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5])
    assert "damaged" in refusal()
    weights.rename(adapter / "adapter_model.bin")
    assert ".bin weights are never loaded" in refusal()

"""LoRA adapters in the engine, against peft and through the hand-off."""

from array import array
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers

from disagg.checkpoint.adapter import read_adapter
from disagg.core import lockstep
from disagg.layers.lora import Lora
from disagg.prompt import Prompt
from disagg.protocol import AddRequest, SamplingParams
from disagg.scheduler.cost_model import CostModel
from disagg.scheduler.plan import StepResult
from tests.disagg.scheduler.test_scheduler import make_scheduler
from tests.launcher.planning.test_plan_adapters import plan
from tests.local_stack import local_stack, random_prompt
from tests.quantized_models import Awq, quantize_checkpoint
from tests.tiny_adapters import UNEVEN, assert_greedy_like_peft, make_adapter
from tests.tiny_drafters import drafting_config
from tests.tiny_models import FAMILIES, reference_model
from tests.tiny_vision import make_vision_checkpoint
from topology.errors import Refused

pytestmark = pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")
QUICK = ("llama", "deepseek-v3", "qwen3.5-moe")
PROMPTS = [random_prompt(length) for length in (1, 17, 150)]
OVERLAP = dict(dp=2, expert_parallel=True, dual_batch_overlap=True)
OPTIONS = {"uneven": UNEVEN, "attention": dict(targets=("q_proj", "v_proj", "o_proj"), use_rslora=True), "plain": {}}


def three_adapters(folder, scratch):
    """The reference model for each name, the base model's included, and the adapters."""
    references = {
        name: make_adapter(folder, scratch / name, seed, **OPTIONS[name]) for seed, name in enumerate(OPTIONS)
    }
    return references | {"tiny": reference_model(folder)}, {name: read_adapter(scratch / name) for name in OPTIONS}


def check(folder, scratch, prefill=None, decode=None, served=None, tolerance=1e-3, **options):
    """Three adapters take turns in two slots, beside the base model."""
    references, adapters = three_adapters(folder, scratch)
    instances = {"prefill-0": prefill or {}, "decode-0": decode or {}}
    with local_stack(served or folder, instances, adapters=adapters, max_loras=2, **options) as stack:
        assert_greedy_like_peft(stack, references, PROMPTS, tolerance)
        assert stack.total("prompt_tokens_computed", "decode") == 0
        stack.wait_until_idle()
        return stack.status()


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in FAMILIES if each != "deepseek-v4"],
)
def test_a_batch_of_adapters_matches_peft_at_unequal_tp(tiny, tmp_path, family):
    check(tiny(family), tmp_path, prefill=dict(tp=2, block_size=8))


@pytest.mark.slow
def test_adapters_with_stages_sharded_experts_and_overlap(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(lockstep, "MIN_SPLIT_TOKENS", 1)
    check(tiny("qwen2-moe"), tmp_path, prefill=dict(pp=2), decode=OVERLAP)


@pytest.mark.slow
def test_adapters_on_quantized_weights(tiny, tmp_path):
    quantized, dequantized = quantize_checkpoint(tiny("llama", intermediate_size=96), tmp_path, Awq())
    check(dequantized, tmp_path, decode=dict(tp=2), served=quantized)


@pytest.mark.slow
def test_adapters_with_a_draft_model_and_preemption(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(CostModel, "predict", lambda self, load: 0.003 + 1e-5 * load.tokens)  # so that drafts pay
    config = drafting_config(tiny("llama"), "draft", tiny("llama"))
    status = check(tiny("llama"), tmp_path, decode=dict(kv_cache_bytes=400 << 10), config=config, speculate="draft")
    assert sum(each["draft_tokens_accepted"] for each in status["instances"])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5-moe"])
def test_adapters_in_cuda_graphs(tiny, tmp_path, family):
    check(tiny(family), tmp_path, device="cuda", tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3.5"])
def test_a_multimodal_adapter_is_applied_if_it_leaves_the_tower_unchanged(tmp_path, family):
    folder = make_vision_checkpoint(family, tmp_path / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    targets = ["q_proj", "v_proj", "down_proj", "qkv"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()

    def save_and_plan():
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        return plan(folder, lora_modules={"a": tmp_path / "adapter"}, engine="native").adapters

    with pytest.raises(Refused, match=r"it changes .*vis"):
        save_and_plan()
    for name, parameter in adapted.named_parameters():
        if ".vis" in name and ".lora_B." in name:
            parameter.data.zero_()
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    with local_stack(folder, adapters=save_and_plan(), max_loras=1) as stack:
        assert_greedy_like_peft(stack, {"a": adapted, "tiny": base}, [[each % 250 for each in PROMPTS[1]]])


def test_the_warm_up_and_the_memory_profile_run_the_lora_kernels(tiny, monkeypatch):
    monkeypatch.setattr(Lora, "add_to", add_to := Mock())
    with local_stack(tiny("llama"), max_loras=1):
        assert add_to.called


def test_only_the_same_content_hits_the_prefix_cache_whatever_its_name(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "disagg.router.request_log")
    for seed, name in enumerate(("old", "new")):
        make_adapter(tiny("llama"), tmp_path / name, seed)
    adapters = {name: read_adapter(tmp_path / name.removesuffix("-again")) for name in ("old", "new", "old-again")}
    with local_stack(tiny("llama"), adapters=adapters, max_loras=1) as stack:
        replies = [
            stack.post(model=name, prompt=random_prompt(40), max_tokens=2).json() for name in (*adapters, "tiny")
        ]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies] == [0, 0, 32, 0]
    assert [each["model"] for each in replies] == [*adapters, "tiny"]
    old, new, again, base = (each["system_fingerprint"] for each in replies)
    assert old == again and len({old, new, base}) == 3
    assert f"adapter=old-again system_fingerprint={old}" in caplog.text


def test_the_route_for_token_ids_applies_the_adapter_that_it_names(tiny, tmp_path):
    make_adapter(tiny("llama"), tmp_path, 0)
    options = dict(max_tokens=12, temperature=0, ignore_eos=True)
    with local_stack(tiny("llama"), adapters={"a": read_adapter(tmp_path)}, max_loras=1) as stack:
        base, adapted = (stack.complete(PROMPTS[1], model=name)["token_ids"] for name in ("tiny", "a"))
        reply = stack.post("/inference/v1/generate", model="a", token_ids=PROMPTS[1], sampling_params=options).json()
    assert reply["choices"][0]["token_ids"] == adapted != base
    assert reply["model"] == "a"


def test_a_busy_adapter_cannot_keep_another_out_of_the_only_slot():
    scheduler = make_scheduler(num_blocks=64, max_loras=1)

    def add(sequence_id, adapter, length):
        prompt = Prompt(array("i", [sequence_id] * length).tobytes(), adapter=adapter)
        scheduler.add_request(AddRequest(sequence_id, "", prompt, length, SamplingParams(3)))

    add(0, "busy", 2)
    add(1, "other", 9)
    for step in range(2, 8):
        add(step, "busy", 2)  # shorter, so it is tried first
        step_plan = scheduler.schedule()
        assert len({each.adapter for each in scheduler.running}) == 1
        if any(chunk.id == 1 for chunk in step_plan.chunks):
            return
        scheduler.update(step_plan, StepResult({chunk.id: [5] for chunk in step_plan.chunks if chunk.sample}))
    pytest.fail("the other adapter never ran")


@pytest.mark.parametrize("receive_from", [None, "prefill"])
def test_a_request_that_waits_for_a_slot_does_not_hold_up_the_base_model(receive_from):
    scheduler = make_scheduler(num_blocks=64, max_loras=1, max_num_seqs=8)
    for sequence_id, adapter in enumerate(("busy", "other", "")):
        prompt = Prompt(array("i", [sequence_id] * (2 + sequence_id)).tobytes(), adapter=adapter)
        request = AddRequest(sequence_id, "", prompt, len(prompt), SamplingParams(3), receive_from=receive_from)
        scheduler.add_request(request)
    scheduler.schedule()
    assert [each.adapter for each in scheduler.running] == ["busy", ""]

"""Checkpoints with a vision tower, as transformers' own classes write and run them, answer text. See test_vision.py."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from disagg.models.base import UnsupportedModel
from tests.answers import assert_greedy_like_transformers
from tests.local_stack import local_stack, random_prompt
from tests.published_formats import published_format
from tests.tiny_models import byte_tokenizer, reference_model

TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
QWEN_TOWER = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=64)
PIXTRAL = dict(TOWER, model_type="pixtral", head_dim=8)
MROPE = dict(rope_type="default", rope_theta=1e4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def wrap(source, folder, wrapper, vision, text_changes):
    """Puts a tiny language model into a wrapper, and saves that."""
    text_model = reference_model(source)
    text_config = text_model.config.to_dict() | text_changes | {"pad_token_id": 0}
    if text_changes:  # the wrapper has a class of its own for its language model
        del text_config["model_type"]
    model_class = getattr(transformers, f"{wrapper}ForConditionalGeneration")
    tied = text_model.config.tie_word_embeddings
    model = model_class(
        model_class.config_class(text_config=text_config, vision_config=vision, tie_word_embeddings=tied)
    )
    with torch.no_grad():
        model.model.language_model.load_state_dict(text_model.model.state_dict())
        model.lm_head.weight.copy_(text_model.lm_head.weight)
    # The first two are published with stacked experts. For Kimi, the "original" names are not the published ones.
    model.save_pretrained(folder, save_original_format=wrapper not in ("Qwen3_5Moe", "Gemma4", "Kimi_K25"))
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "changes", "wrapper", "vision", "text_changes"),
    [
        ("gemma3", {}, "Gemma3", TOWER, {}),
        ("qwen3.5-moe", {}, "Qwen3_5Moe", QWEN_TOWER, {}),
        ("gemma4-moe", {}, "Gemma4", TOWER, {}),
        ("gemma4-12b", {}, "Gemma4Unified", dict(mm_embed_dim=16, output_proj_dims=16), {}),
        ("mistral", {}, "Mistral3", PIXTRAL, {}),
        ("deepseek-v3", {}, "Kimi_K25", TOWER, {}),
        slow("ministral3", dict(tie_word_embeddings=True), "Mistral3", PIXTRAL, {}),
        slow(
            "qwen2", dict(rope_parameters=None), "Qwen2VL", dict(QWEN_TOWER, embed_dim=16),
            dict(rope_parameters=dict(MROPE, mrope_section=[2, 3, 3])),
        ),
        slow(
            "qwen2", dict(rope_parameters=None), "Qwen2_5_VL", QWEN_TOWER,
            dict(rope_parameters=dict(MROPE, mrope_section=[2, 3, 3])),
        ),
        slow("qwen3", {}, "Qwen3VL", QWEN_TOWER, dict(rope_parameters=dict(MROPE, mrope_section=[6, 5, 5]))),
        slow(
            "glm4-moe", dict(use_qk_norm=False), "Glm4vMoe", QWEN_TOWER,
            dict(rope_parameters=dict(MROPE, mrope_section=[2, 3, 3], partial_rotary_factor=0.5)),
        ),
    ],
)  # fmt: skip
def test_the_language_model_of_a_vision_wrapper(tiny, tmp_path, family, changes, wrapper, vision, text_changes):
    model = wrap(tiny(family, **changes), tmp_path, wrapper, vision, text_changes)
    assert parse_config(read_config(str(tmp_path))).has_vision_tower
    prompt = random_prompt(70)
    with local_stack(tmp_path) as stack:
        answer = stack.complete(prompt, logprobs=0)
    with torch.inference_mode():
        logits = model(input_ids=torch.tensor([prompt + answer["token_ids"][:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(1).max(1)
    assert answer["token_ids"] == expected.indices.tolist()
    assert answer["logprobs"]["token_logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_ministral_3_in_fp8_as_it_is_published(tiny, tmp_path):
    source = tiny("ministral3")
    quantization = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
    config = dict(
        architectures=["Mistral3ForConditionalGeneration"], model_type="mistral3", vision_config=PIXTRAL,
        text_config=read_config(str(source)), quantization_config=quantization,
    )  # fmt: skip
    weight_format, stored = published_format(config), {}
    twin = {name: x for path in source.glob("*.safetensors") for name, x in load_file(path).items()}
    for name, weight in twin.items():
        module, tensors = name.removesuffix(".weight"), {".weight": weight}
        if weight_format.applies_to(name, weight):
            tensors, twin[name] = weight_format.quantize(module, weight)
        stored |= {f"language_model.{module}{suffix}": tensor for suffix, tensor in tensors.items()}
    for name, tensors in (("fp8", stored), ("twin", twin)):
        shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("model*"))
        save_file(tensors, tmp_path / name / "model.safetensors")
    (tmp_path / "fp8" / "config.json").write_text(json.dumps(config))
    with local_stack(tmp_path / "fp8", {"prefill-0": dict(tp=2), "decode-0": {}}) as stack:
        assert_greedy_like_transformers(stack, tmp_path / "twin", [random_prompt(140)])


def test_mistrals_wrapper_is_judged_by_its_language_model(tiny):
    text_config = read_config(str(tiny("ministral3")))
    del text_config["sliding_window"]
    wrapped = dict(architectures=["Mistral3ForConditionalGeneration"], tie_word_embeddings=True)
    config = parse_config(wrapped | {"text_config": text_config | {"max_position_embeddings": 8192}})
    assert (config.window, config.tie_word_embeddings) == (0, True)
    with pytest.raises(UnsupportedModel, match="mistral4"):
        parse_config(wrapped | {"text_config": text_config | {"model_type": "mistral4"}})

"""Tiny seeded checkpoints that take images, pictures for them, and transformers' answers."""

import base64
import copy
import functools
import io
import random
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.tiny_models import COMMON, FAMILIES, byte_tokenizer, weight_mean

SLOT, START, END = 258, 259, 260
TOKENS = ["<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VOCAB = SLOT + len(TOKENS) + 1
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
TOWER = dict(hidden_size=32, intermediate_size=40, num_hidden_layers=3, num_attention_heads=2, patch_size=4)
QWEN = dict(
    vision_config=dict(
        hidden_size=32, intermediate_size=40, depth=3, num_heads=2, patch_size=4, out_hidden_size=64,
        num_position_embeddings=36,
    ),
    image_token_id=SLOT, vision_start_token_id=START, vision_end_token_id=END, video_token_id=VOCAB - 1,
)  # fmt: skip
MROPE = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
GEMMA4_TOWER = dict(TOWER, num_key_value_heads=2, head_dim=16, position_embedding_size=256)
GEMMA4 = dict(image_token_id=SLOT, boi_token_id=START, eoi_token_id=END)
BIDIRECTIONAL = dict(use_bidirectional_attention="vision")
# The language model's family and its changes, the wrapper, and the wrapper's config
VISION_FAMILIES = {
    "smolvlm": ("llama", {}, "Idefics3", dict(vision_config=dict(TOWER, image_size=24), image_token_id=SLOT)),
    "qwen3.5": ("qwen3.5", dict(rope_parameters=MROPE), "Qwen3_5", QWEN),
    "qwen3.5-moe": ("qwen3.5-moe", dict(rope_parameters=MROPE), "Qwen3_5Moe", QWEN),
    "gemma3": (
        "gemma3", {}, "Gemma3",
        dict(
            vision_config=dict(TOWER, image_size=56), mm_tokens_per_image=49, image_token_index=SLOT,
            boi_token_index=START, eoi_token_index=END,
        ),
    ),
    "gemma4-moe": (
        "gemma4-moe", BIDIRECTIONAL, "Gemma4", dict(GEMMA4, vision_config=dict(GEMMA4_TOWER, standardize=True)),
    ),
    "gemma4-small": (
        "gemma4-small", dict(vocab_size_per_layer_input=VOCAB), "Gemma4",
        dict(GEMMA4, vision_config=dict(GEMMA4_TOWER, use_clipped_linears=True)),
    ),
    "gemma4-12b": (
        "gemma4-12b", BIDIRECTIONAL, "Gemma4Unified",
        dict(GEMMA4, vision_config=dict(patch_size=4, mm_embed_dim=32, output_proj_dims=32)),
    ),
}  # fmt: skip


def image_processor(wrapper):
    if wrapper == "Idefics3":
        return Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    if wrapper == "Gemma3":
        return Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    if wrapper.startswith("Qwen"):
        return Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 96 * 96}, patch_size=4)
    return Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)


def make_vision_checkpoint(family, folder, **changes):
    text_family, text_changes, wrapper, options = VISION_FAMILIES[family]
    name, text = FAMILIES[text_family]
    text = COMMON | text | dict(vocab_size=VOCAB, pad_token_id=0) | text_changes | changes
    model_class = getattr(transformers, f"{wrapper}ForConditionalGeneration")
    model = model_class(model_class.config_class(**copy.deepcopy(options | {"text_config": text})))
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):  # some clip, and the others stay infinite
            tensor.clamp_(-2, 2) if "input" in key else None
        elif "language_model" in key or "text_model" in key or "soft_emb" in key:
            tensor.normal_(weight_mean(key, name), 0.15, generator=generator)
        else:
            tensor.normal_(float(tensor.dim() == 1 and "bias" not in key), 0.15, generator=generator)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, save_original_format=wrapper != "Gemma4")
    image_processor(wrapper).save_pretrained(folder)
    placeholder = {"Gemma3": "<boi>", "Qwen3_5": "<boi><image><eoi>", "Qwen3_5Moe": "<boi><image><eoi>"}
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", placeholder.get(wrapper, "<image>"))
    tokenizer.save_pretrained(folder)
    return Path(folder)


def picture(width, height, seed=0):
    """Coloured squares, which survive resizing."""
    squares = Image.frombytes("RGB", (7, 5), random.Random(seed).randbytes(7 * 5 * 3))
    return squares.resize((width, height), Image.Resampling.NEAREST)


def file_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(image):
    return (
        "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_bytes(image)).decode()
    )


def user(*parts, role="user"):
    """A chat message of texts, pictures and files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content}


def chat(client, messages, route=None, **options):
    """The first choice: greedy, with its token ids and their logprobs."""
    options = dict(max_tokens=8, temperature=0, ignore_eos=True, return_token_ids=True, logprobs=True) | options
    reply = client.post("/v1/chat/completions", {"X-Disagg-Route": route}, messages=messages, **options)
    assert reply.status_code == 200, reply.text
    body = reply.json()
    choice = body["choices"][0]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return choice | {"logprobs": logprobs, "usage": body["usage"], "prompt": body["prompt_token_ids"]}


@functools.lru_cache(maxsize=1)
def _reference(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def reference_inputs(folder, parts):
    """transformers' inputs for one user message. Most of its processors need torchvision, for video."""
    model, tokenizer = _reference(folder)
    wrapper = type(model).__name__.removesuffix("ForConditionalGeneration")
    processor, images = image_processor(wrapper), [part for part in parts if not isinstance(part, str)]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    if wrapper == "Idefics3":
        return dict(transformers.Idefics3Processor(processor, tokenizer, 9)([images], text, return_tensors="pt"))
    if wrapper == "Gemma4Unified":  # it has no Pillow processor, and takes Gemma 4's patches three by three
        processor.patch_size, processor.pooling_kernel_size = 12, 1
    inputs = dict(processor(images, return_tensors="pt"))
    if wrapper == "Gemma3":
        del inputs["num_crops"]
        text = text.replace("<boi>", "\n\n<boi>" + "<image>" * 49 + "<eoi>\n\n")
    else:
        is_qwen = "image_grid_thw" in inputs
        counts = inputs["image_grid_thw"].prod(1) // 4 if is_qwen else inputs.pop("num_soft_tokens_per_image")
        runs = [("{}" if is_qwen else "<boi>{}<eoi>").format("<image>" * int(count)) for count in counts]
        text = "".join(before + run for before, run in zip(text.split("<image>"), [*runs, ""], strict=True))
    ids = tokenizer(text, return_tensors="pt").input_ids
    return inputs | {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids" if wrapper == "Gemma3" else "mm_token_type_ids": (ids == SLOT).int(),
    }


@torch.inference_mode()
def reference_answer(folder, parts, num_tokens=8):
    """transformers' prompt, greedy tokens and their logprobs."""
    inputs = reference_inputs(folder, parts)
    options = dict(do_sample=False, eos_token_id=None, output_logits=True, return_dict_in_generate=True)
    # For Gemma 4 12B, transformers' forward looks ahead in full attention too. Google's own code and vLLM do not.
    with patch.object(unified, "create_masks_for_generate", unified.create_masks_for_vision_model):
        output = _reference(folder)[0].generate(**inputs, max_new_tokens=num_tokens, **options)
    best = torch.cat(output.logits).log_softmax(1).max(1)
    return inputs["input_ids"][0].tolist(), best.indices.tolist(), best.values.tolist()

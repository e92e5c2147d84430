"""Cuts a published config.json to what a CPU can run, and writes a checkpoint for it in the published names and dtypes.

Attention, RoPE, norms, the hidden size, the number of experts and their routing keep their real values.
"""

import copy
import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.published_formats import LEFT_OUT_KEYS, published_format
from tests.tiny_models import byte_tokenizer, weight_mean

# The most weights that each of these may have. A narrower one takes its place.
MAX_EMBEDDING = 320_000_000
MAX_MLP = 64_000_000
MAX_EXPERTS = 200_000_000  # of one layer
CUT_VOCAB = 4096
MIN_WIDTH = 32  # one group of MXFP4
MAX_HIDDEN_FOR_TWO_LAYERS = 8192
PER_LAYER_KEYS = ("layer_types", "mlp_layer_types", "indexer_types", "compress_ratios", "attn_type_list")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts")
IRRELEVANT = re.compile(r".*token_(id|index)|transformers_version|_name_or_path|auto_map|architectures|model_type")
FLOAT32_TENSORS = re.compile(r".*(e_score_correction_bias|\.gate\.bias|A_log|\.ape|attn_sink|hc_\w+)")
# By architecture: how the names of the language model's tensors differ from those that transformers saves for it alone.
OUTER_PREFIX = {r"^": "language_model."}
INNER_PREFIX = {r"^model\.": "model.language_model."}
PUBLISHED_NAMES = {
    "Gemma3ForConditionalGeneration": OUTER_PREFIX,
    "Mistral3ForConditionalGeneration": OUTER_PREFIX,
    "KimiK25ForConditionalGeneration": OUTER_PREFIX,
    "Gemma4ForConditionalGeneration": INNER_PREFIX,
    "Gemma4UnifiedForConditionalGeneration": INNER_PREFIX,
    "Qwen3_5ForConditionalGeneration": {r"^model\.(?!language_model)": "model.language_model."},
    "Qwen3_5MoeForConditionalGeneration": {r"^model\.(?!language_model)": "model.language_model."},
    "DeepseekV4ForCausalLM": {
        r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"attn\.norm": "attn.kv_norm",
    },
}  # fmt: skip


def text_part(config):
    return config.get("text_config") or config


def reference_config(config):
    """transformers' config for the language model alone, unquantized."""
    text = {"tie_word_embeddings": config["tie_word_embeddings"]} if "tie_word_embeddings" in config else {}
    text |= copy.deepcopy(text_part(config))
    model_type = {"kimi_k2": "deepseek_v3"}.get(text["model_type"], text["model_type"])
    kept = {key: value for key, value in text.items() if key not in ("quantization_config", "vision_config")}
    kept = {key: value for key, value in kept.items() if not IRRELEVANT.fullmatch(key)}
    return transformers.AutoConfig.for_model(model_type, **kept, pad_token_id=None, bos_token_id=1, eos_token_id=0)


def cut_config(published):
    """The cut config, and what was cut, as {key: (published value, cut value)}."""
    config, cuts = copy.deepcopy(published), {}
    text, complete = text_part(config), reference_config(published)

    def cut(key, value):
        if value != getattr(complete, key):
            cuts[key] = (getattr(complete, key), value)
            text[key] = value

    def narrow(key, weights_per_column, limit):
        width = getattr(complete, key)
        if width * weights_per_column > limit:
            cut(key, max(MIN_WIDTH, 1 << (limit // weights_per_column).bit_length() - 1))

    kept = _one_layer_of_each_kind(complete)
    cuts["layers"] = (complete.num_hidden_layers, kept)
    text["num_hidden_layers"] = len(kept)
    for key in PER_LAYER_KEYS:
        if text.get(key):
            text[key] = [text[key][layer] for layer in kept]
    for key in ("first_k_dense_replace", "num_hash_layers"):
        if key in text:
            text[key] = sum(layer < text[key] for layer in kept)
    for key in ("sliding_window_pattern", "full_attention_interval"):
        text.pop(key, None)
    if {"sliding_attention", "linear_attention"} & set(getattr(complete, "layer_types", None) or ()):
        text.setdefault("layer_types", [complete.layer_types[layer] for layer in kept])
    _renumber_unquantized(config, kept)

    hidden = complete.hidden_size
    if complete.vocab_size * hidden * (1 if complete.tie_word_embeddings else 2) > MAX_EMBEDDING:
        cut("vocab_size", CUT_VOCAB)
    num_experts = next((text[key] for key in EXPERT_COUNT_KEYS if text.get(key)), 0)
    expert_width = "moe_intermediate_size" if text.get("moe_intermediate_size") else "intermediate_size"
    if num_experts:
        narrow(expert_width, 3 * hidden * num_experts, MAX_EXPERTS)
    if "intermediate_size" in text and not (num_experts and expert_width == "intermediate_size"):
        narrow("intermediate_size", 3 * hidden, MAX_MLP)
    return config, cuts


def identity(config):
    """Equal for two cut configs that would make the same test."""
    relevant = {key: value for key, value in text_part(config).items() if not IRRELEVANT.fullmatch(key)}
    return json.dumps([config["architectures"], config.get("quantization_config"), relevant], sort_keys=True)


def _one_layer_of_each_kind(config):
    """Few layers, in order, among which are every kind of attention, of MLP and of indexer."""
    layers = range(config.num_hidden_layers)
    columns = [getattr(config, key, None) for key in ("layer_types", "mlp_layer_types", "indexer_types")]
    columns.append([layer < (getattr(config, "first_k_dense_replace", 0) or 0) for layer in layers])
    kinds = [{(index, column[layer]) for index, column in enumerate(columns) if column} for layer in layers]
    kept, missing = [], set().union(*kinds)
    while missing:
        kept.append(max(layers, key=lambda layer: len(kinds[layer] & missing)))
        missing -= kinds[kept[-1]]
    return [0, 1] if len(kept) == 1 and config.hidden_size <= MAX_HIDDEN_FOR_TWO_LAYERS else sorted(kept)


def _renumber_unquantized(config, kept):
    """A quantization_config may name the modules that it leaves alone, layer by layer."""
    quantization = config.get("quantization_config") or {}
    for key in LEFT_OUT_KEYS:
        renumbered = []
        for name in quantization.get(key) or ():
            number = re.search(r"(?<=layers\.)\d+", name)
            if not number:
                renumbered.append(name)
            elif int(number[0]) in kept:
                renumbered.append(f"{name[: number.start()]}{kept.index(int(number[0]))}{name[number.end() :]}")
        if renumbered:
            quantization[key] = renumbered


def write_checkpoints(config, folder: Path, separate_experts: bool):
    """Returns the folders of the published form, and of the twin that transformers runs, which is never quantized."""
    published, twin = folder / "published", folder / "twin"
    transformers.logging.disable_progress_bar()
    _random_model(config).save_pretrained(twin, max_shard_size="100GB")
    weights = load_file(twin / "model.safetensors")
    (twin / "model.safetensors").unlink()
    weight_format = published_format(config)
    is_stacked = "Qwen3_5Moe" in config["architectures"][0] and not (separate_experts or weight_format)

    stored = {}
    for name, weight in weights.items():
        published_name = name
        for pattern, replacement in PUBLISHED_NAMES.get(config["architectures"][0], {}).items():
            published_name = re.sub(pattern, replacement, published_name)
        tensors = {"": weight.float() if FLOAT32_TENSORS.fullmatch(name) else weight}
        if weight_format and weight_format.applies_to(published_name, weight):
            published_name = published_name.removesuffix(".weight")
            tensors, weights[name] = weight_format.quantize(published_name, weight)
        stored |= {published_name + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}
    save_file({name: weight.contiguous() for name, weight in weights.items()}, twin / "model.safetensors")
    del weights

    published.mkdir()
    save_file((_stack_experts(stored) if is_stacked else stored) | _unused(config), published / "model.safetensors")
    (published / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save_pretrained(published)
    return published, twin


def _random_model(config):
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(reference_config(config), dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4_194_301, generator=generator)  # repeated, as drawing is slow; a prime length keeps rows apart
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts, generator=generator)
            continue
        deviation = 1.2 * model.config.hidden_size**-0.5 if tensor.dim() > 1 else 0.1
        if re.search(r"[qk]v?_b_proj|conv1d", name):
            deviation = 1.2 * tensor.shape[-1] ** -0.5
        values = noise.roll(int(torch.randint(len(noise), (), generator=generator)))[: tensor.numel()]
        values = (values * deviation + weight_mean(name, type(model).__name__)).to(tensor.dtype)
        for part in tensor.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
        if re.search(r"(q_a_proj|kv_a_proj_with_mqa)\.weight", name):  # so small that the next norm's epsilon counts
            tensor[: model.config.kv_lora_rank if "kv_a" in name else None] /= 128
    if "Gemma" in type(model).__name__:
        # Its scaled embedding would outweigh the layers, and the tied head would always repeat the last token.
        model.get_input_embeddings().weight.data /= 16
        model.model.norm.weight.data += 15
    return model


def _stack_experts(tensors):
    """Qwen3.5's 16-bit releases keep a layer's experts in two tensors."""
    for prefix in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts.0." in name}:
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def _unused(config):
    """Tensors of a vision tower and of multi-token prediction. They are NaN, so a load that reads one fails."""
    text, names = text_part(config), []
    if "vision_config" in config:
        names += ["vision_tower.encoder.layers.0.self_attn.q_proj.weight", "model.visual.merger.norm.weight"]
    if text.get("num_nextn_predict_layers"):
        layer = f"model.layers.{text['num_hidden_layers']}"
        names += [f"{layer}.embed_tokens.weight", f"{layer}.shared_head.norm.weight", "mtp.0.norm.weight"]
    if text.get("mtp_num_hidden_layers"):
        names += ["mtp.norm.weight", "mtp.layers.0.input_layernorm.weight", "mtp.fc.weight"]
    return {name: torch.full((8,), torch.nan, dtype=torch.bfloat16) for name in names}

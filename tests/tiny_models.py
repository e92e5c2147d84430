"""Tiny seeded checkpoints of every family, written by transformers, and transformers' answers for them."""

import copy
import functools
import re
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<end>", "<turn>"]
VOCAB = 256 + len(SPECIAL) + 1  # odd, and one more than the tokenizer knows, as in real checkpoints
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}: {% endif %}"
)
COMMON = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=100, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=2048, bos_token_id=1, eos_token_id=0, pad_token_id=None,
)  # fmt: skip
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, original_max_position_embeddings=256)
LLAMA3 = dict(YARN, rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
MINISTRAL3_ROPE = dict(YARN, factor=32.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
LATENT = dict(
    num_key_value_heads=4, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=24, n_routed_experts=8,
    n_shared_experts=2, num_experts_per_tok=3, moe_intermediate_size=24, first_k_dense_replace=1, n_group=4,
    topk_group=2, routed_scaling_factor=1.5, rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=0.7),
)  # fmt: skip
GRANITE = dict(attention_multiplier=0.2, embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=0.8)
QWEN_MOE = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24, mlp_only_layers=[1])
WINDOWS = dict(sliding_window=37, layer_types=["sliding_attention", "full_attention", "sliding_attention"])
GEMMA4 = dict(
    sliding_window=37, head_dim=16, global_head_dim=32, final_logit_softcapping=5.0, vocab_size_per_layer_input=VOCAB,
    num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2,
)  # fmt: skip
DELTA_NET = dict(
    head_dim=32, linear_key_head_dim=12, linear_value_head_dim=20, linear_num_key_heads=4, linear_num_value_heads=8,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
)  # fmt: skip
QWEN_SHARED = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24, shared_expert_intermediate_size=40)
# With fewer heads, many scores would be exactly 0, and it is not defined which of equal scores are picked.
INDEXER = dict(index_n_heads=24, index_head_dim=16, index_topk=40, q_lora_rank=48)
DEEPSEEK_V4 = dict(
    INDEXER, index_topk=12, num_hidden_layers=4, compress_ratios=[0, 4, 128, 4], num_key_value_heads=1, head_dim=32,
    qk_rope_head_dim=8, sliding_window=37, o_groups=4, o_lora_rank=16, n_routed_experts=8, num_experts_per_tok=3,
    intermediate_size=64, num_hash_layers=1, swiglu_limit=1.5, rope_parameters=YARN,
)  # fmt: skip
FAMILIES = {
    "llama": ("Llama", dict(rope_parameters=LLAMA3)),
    "llama-linear": (
        "Llama",
        dict(
            rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2.0), attention_bias=True,
            tie_word_embeddings=True, hidden_size=72, num_attention_heads=6, num_key_value_heads=6,
        ),
    ),
    "mistral": ("Mistral", dict(sliding_window=None)),
    "ministral3": (
        "Ministral3", dict(head_dim=32, rope_parameters=dict(MINISTRAL3_ROPE, original_max_position_embeddings=64))
    ),
    "qwen2": ("Qwen2", dict(rope_parameters=YARN)),
    "qwen3": ("Qwen3", dict(head_dim=32)),
    "qwen2-moe": ("Qwen2Moe", dict(QWEN_MOE, shared_expert_intermediate_size=40)),
    "qwen3-moe": ("Qwen3Moe", dict(QWEN_MOE, norm_topk_prob=True)),
    "mixtral": ("Mixtral", dict(num_local_experts=4)),
    "granite": ("Granite", GRANITE),
    "granite-moe": ("GraniteMoe", dict(GRANITE, num_local_experts=5)),
    "deepseek-v2": ("DeepseekV2", dict(LATENT, q_lora_rank=None, topk_method="group_limited_greedy")),
    "deepseek-v3": ("DeepseekV3", dict(LATENT, q_lora_rank=48)),
    "deepseek-v3.2": ("DeepseekV32", LATENT | INDEXER),
    "glm5": ("GlmMoeDsa", dict(LATENT | INDEXER, num_hidden_layers=4, index_topk_pattern="FSFS", rms_norm_eps=1e-2)),
    "deepseek-v4": ("DeepseekV4", DEEPSEEK_V4),
    "smollm3": ("SmolLM3", dict(no_rope_layer_interval=2)),
    "olmo2": ("Olmo2", {}),
    "olmo3": ("Olmo3", dict(WINDOWS, rope_scaling=dict(YARN, rope_theta=5e5))),
    "glm4.7-flash": ("Glm4MoeLite", dict(LATENT, q_lora_rank=48, rope_parameters=None, rms_norm_eps=0.1)),
    "glm4-moe": (
        "Glm4Moe",
        dict(
            head_dim=32, use_qk_norm=True, attention_bias=True, n_routed_experts=8, num_experts_per_tok=3,
            moe_intermediate_size=24, routed_scaling_factor=1.5,
        ),
    ),
    "minimax-m2": ("MiniMaxM2", dict(head_dim=32, rotary_dim=8, num_local_experts=4, num_experts_per_tok=2)),
    "mistral-window": ("Mistral", dict(sliding_window=37)),
    "gpt-oss": (
        "GptOss",
        dict(
            WINDOWS, head_dim=16, num_local_experts=5, num_experts_per_tok=2, swiglu_limit=1.5,
            rope_parameters=dict(YARN, truncate=False),
        ),
    ),
    "gemma3": (
        "Gemma3",
        dict(WINDOWS, head_dim=32, query_pre_attn_scalar=20, rope_scaling=dict(rope_type="linear", factor=8.0)),
    ),
    "gemma4-small": (
        "Gemma4", dict(GEMMA4, hidden_size_per_layer_input=8, num_kv_shared_layers=2, use_double_wide_mlp=True)
    ),
    "gemma4-moe": (
        "Gemma4",
        dict(
            GEMMA4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1,
            enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=24,
        ),
    ),
    "gemma4-12b": ("Gemma4Unified", dict(GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1)),
    "qwen3-next": ("Qwen3Next", dict(DELTA_NET, **QWEN_SHARED)),
    "qwen3.5": ("Qwen3_5", DELTA_NET),
    "qwen3.5-moe": ("Qwen3_5Moe", dict(DELTA_NET, **QWEN_SHARED)),
}  # fmt: skip


def make_checkpoint(family, folder, seed=0, **changes):
    name, options = FAMILIES[family]
    model_class = getattr(transformers, f"{name}ForCausalLM")
    config = model_class.config_class(**copy.deepcopy(COMMON | options | changes))
    model = model_class(config)
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts, generator=generator)
            continue
        # Large enough that attention is sharp, so that wrong KV changes the answer.
        tensor.normal_(weight_mean(key, name), 1.2 * config.hidden_size**-0.5, generator=generator)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="200KB")
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def weight_mean(key, family_name):
    if key.endswith("A_log"):
        return -4.0  # the state then remembers hundreds of tokens
    is_zero_centered = family_name.startswith(("Gemma3", "Qwen3Next", "Qwen3_5")) and "linear_attn" not in key
    return float(bool(re.search(r"norm(_\d)?\.weight$|scalar$|scale$", key)) and not is_zero_centered)


def byte_tokenizer():
    vocab = {token: id for id, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], bos_token=SPECIAL[1], chat_template=TEMPLATE
    )


@functools.lru_cache(maxsize=2)
def reference_model(folder):
    """transformers 5.17 ignores `rotary_dim` and `swiglu_limit`, which later versions and the models' makers apply."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "minimax_m2":
        config.rope_parameters["partial_rotary_factor"] = config.rotary_dim / config.head_dim
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32).eval()
    for name, module in model.named_modules():
        if type(module).__name__ == "GptOssExperts":
            module.limit = config.swiglu_limit
        if name.endswith("_a_layernorm"):  # transformers gives latent attention's norms 1e-6, whatever the config says
            module.variance_epsilon = model.config.rms_norm_eps
    return model


@torch.inference_mode()
def reference_logprobs(folder, prompt, answer):
    """Row n is transformers' distribution for token n of the answer."""
    logits = reference_model(folder)(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    return logits.log_softmax(-1)

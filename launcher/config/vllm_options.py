"""Translates the options of `vllm serve` into ours, and parses `vllm_args`.

The same tables apply to flags and to YAML keys.
"""

import json
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter, ValidationError

from launcher.config.parsing import normalize_key
from topology.errors import Refused

KV_TRANSFER_FLAG = "--kv-transfer-config"
SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
}
# Each vLLM option that has another name here, and the keys that it sets.
RENAMED: dict[str, tuple[tuple[str, ...], ...]] = {
    "tensor_parallel_size": (("prefill", "tp"), ("decode", "tp")),
    "data_parallel_size": (("decode", "dp"),),
    "pipeline_parallel_size": (("prefill", "pp"),),
    "enable_expert_parallel": (("expert_parallel",),),
    "enable_prefix_caching": (("prefix_caching",),),
    "kv_cache_memory_bytes": (("kv_cache_memory",),),
}
# Switches that are accepted and ignored if they have this value, because disagg always behaves that way.
IMPLIED = {
    "enable_chunked_prefill": True,
    "enable_auto_tool_choice": True,
    "enable_prompt_tokens_details": True,
    "async_scheduling": True,
    "disable_log_requests": True,
    "enable_log_requests": False,
    "disable_uvicorn_access_log": True,
}
# Other common options, keyed by the advice to give. Those under None can only be passed on to vLLM.
ADVICE = {
    "leave it out: disagg sets up the connector itself, and has --kv-connector": "kv_transfer_config",
    "leave it out: disagg starts the processes itself, and joins a Ray cluster with --address": (
        "distributed_executor_backend nnodes node_rank master_addr master_port headless api_server_count "
        "data_parallel_address data_parallel_rpc_port data_parallel_size_local"
    ),
    "leave it out: --lora-modules or --max-loras turns LoRA on. For vLLM's own, put it after `--`": "enable_lora",
    "leave it out: every adapter stays in host memory": "max_cpu_loras",
    "set DISAGG_CUSTOM_ALL_REDUCE=0 under `env`. For vLLM's own, put it after `--`": "disable_custom_all_reduce",
    "set HF_TOKEN in the environment": "hf_token",
    "set HF_HUB_CACHE in the environment": "download_dir",
    "leave it out: the trainers' routes need only --admin-key": "weight_transfer_config",
    "choose GPUs with --gpus": "device_ids",
    "the API does not check clients' certificates, so put a proxy in front of it": "ssl_ca_certs ssl_cert_reqs",
    "leave it out: `disagg apply` reloads the TLS files": "enable_ssl_refresh",
    "leave it out: the router does its own logging": "uvicorn_log_level disable_log_stats max_log_len",
    "leave it out: a preempted sequence is computed again, not swapped": "swap_space",
    None: (
        "seed tokenizer tokenizer_mode generation_config override_generation_config "
        "speculative_config compilation_config "
        "limit_mm_per_prompt language_model_only cpu_offload_gb attention_backend max_logprobs scheduling_policy "
        "structured_outputs_config enable_eplb enable_dbo all2all_backend "
        "decode_context_parallel_size long_prefill_token_threshold"
    ),
}
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")
TOKEN_UNITS = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
FIT_TO_MEMORY = ("-1", "auto")  # as values of max_model_len


def parse_token_count(value: Any) -> Any:
    """vLLM's 32k is 32,000, and its 32K is 32,768. Any other value is returned as it is."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmKM])", str(value).strip())
    return int(Fraction(match[1]) * TOKEN_UNITS[match[2]]) if match else value


def advice_for(key: object, how_to_pass_on: str) -> str | None:
    """Advice for a vLLM option that disagg lacks, or None if the option is not listed."""
    for advice, names in ADVICE.items():
        if normalize_key(key) in map(normalize_key, names.split()):
            return advice or how_to_pass_on
    return how_to_pass_on if normalize_key(key) in map(normalize_key, IMPLIED) else None


def translate_vllm_keys(data: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a config written for `vllm serve --config`. A section's own key wins over vLLM's shared key."""
    names = {normalize_key(name): name for name in (*RENAMED, *IMPLIED, *TOKEN_COUNTS, "load_format")}
    translated: dict[str, Any] = {}
    renamed = []
    for key, value in data.items():
        name = names.get(normalize_key(key), "")
        if name in RENAMED:
            renamed += [(key, path, value) for path in RENAMED[name]]
        elif name not in IMPLIED or not _is_switched(value, IMPLIED[name]):
            translated[key] = _translate_value(name, value)

    for key, path, value in renamed:
        own_key = next((each for each in translated if normalize_key(each) == normalize_key(path[0])), path[0])
        own_value = translated.get(own_key)
        if len(path) == 1:
            if own_value is not None:
                raise ValueError(f"{path[0]!r} is set twice, once as {key!r}; keep one")
            translated[own_key] = value
        elif isinstance(own_value, Mapping | None):  # anything else is a mistake that the section reports
            section = own_value or {}
            if path[1] not in map(normalize_key, section):
                translated[own_key] = {**section, path[1]: value}
    return translated


def _translate_value(name: str, value: Any) -> Any:
    if name == "load_format" and str(value).strip().lower() == "safetensors":
        return "auto"
    return parse_token_count(value) if name in TOKEN_COUNTS else value


def _is_switched(value: Any, wanted: bool) -> bool:
    try:
        return value is None or TypeAdapter(bool).validate_python(value) == wanted
    except ValidationError:
        return False


def vllm_flag_name(word: str) -> str:
    """The flag's name in one word of vllm_args, or "" if the word is a value. vLLM treats `_` as `-`."""
    return word.partition("=")[0].replace("_", "-") if word.startswith("-") else ""


def vllm_flag_values(arguments: Sequence[str]) -> dict[str, str]:
    """Each flag in vllm_args, by its long name, with its last value. A switch has an empty one."""
    values = {}
    for word, next_word in zip(arguments, [*arguments[1:], ""], strict=False):
        if flag := vllm_flag_name(word):
            next_value = "" if re.match(r"--?[a-z]", next_word) else next_word
            values[SHORT_FLAGS.get(flag, flag)] = word.partition("=")[2] or next_value
    return values


def split_kv_transfer_config(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Splits vllm_args into the settings of --kv-transfer-config and the other words.

    vLLM keeps only the last such flag, so the user's settings must be merged into the one that we pass.
    """
    settings: dict[str, Any] = {}
    others = []
    words = iter(arguments)
    for word in words:
        flag = vllm_flag_name(word)
        if flag != KV_TRANSFER_FLAG and not flag.startswith(KV_TRANSFER_FLAG + "."):
            others.append(word)
            continue
        try:
            value = json.loads(word.partition("=")[2] or next(words, ""))
        except ValueError:
            value = None
        if flag != KV_TRANSFER_FLAG or not isinstance(value, dict):
            raise Refused(f"In vllm_args, write {KV_TRANSFER_FLAG} with one JSON object as its value.")
        settings |= value
    return settings, others

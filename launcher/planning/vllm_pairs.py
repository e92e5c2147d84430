"""Refuses prefill and decode settings that vLLM's NIXL connectors cannot pair. vLLM would fail only at a request."""

import json
from typing import Literal

from launcher.config.deployment import SECTIONS, DeploymentConfig, RoleConfig
from launcher.config.vllm_options import split_kv_transfer_config, vllm_flag_values
from launcher.planning.model import ModelInfo
from launcher.planning.remedies import Change, Fixable, for_both_roles
from topology.errors import Refused

NIXL_PULL_CONNECTORS = ("NixlConnector", "NixlPullConnector")  # two names for one class
# The NIXL worker sends a recurrent layer's convolution state only in this layout, which is not the default on GPUs.
CONV_LAYOUT_VARIABLE, CONV_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT", "DS"
BUILT_IN: Change = {"engine": "native"}


def connector_setting(config: DeploymentConfig, name: Literal["kv_connector", "kv_buffer_device"]) -> str | None:
    """The value that prefill's vLLM gets: a --kv-transfer-config in vllm_args overrides our option of that name."""
    settings, _ = split_kv_transfer_config(config.role("prefill").vllm_args)
    value = settings.get(name, getattr(config, name))
    return None if value is None else str(value)


def uses_nixl(config: DeploymentConfig) -> bool:
    """Whether a NIXL connector is in use, alone or inside a MultiConnector."""
    settings, _ = split_kv_transfer_config(config.role("prefill").vllm_args)
    return not config.colocated and "Nixl" in json.dumps({"kv_connector": config.kv_connector} | settings)


def check_vllm_pair(config: DeploymentConfig, model: ModelInfo, dtype: str) -> None:
    if not uses_nixl(config):
        return
    if connector_setting(config, "kv_connector") in NIXL_PULL_CONNECTORS:
        _check_pull_connector(config, model, dtype)
    if model.has_recurrent_state:
        _check_recurrent_state(config, model)


def _check_pull_connector(config: DeploymentConfig, model: ModelInfo, dtype: str) -> None:
    prefill, decode = map(config.role, SECTIONS)
    if prefill.pp > 1:
        raise Fixable(
            "vLLM's NixlConnector cannot read KV from a prefill with pipeline stages, so every hand-off would fail.",
            [{"kv_connector": "NixlPushConnector"}, {"prefill": {"tp": prefill.tp * prefill.pp, "pp": 1}}, BUILT_IN],
            "Leave --prefill-pp out.",
        )
    kv_dtypes = [dtype if role.kv_cache_dtype == "auto" else role.kv_cache_dtype for role in (prefill, decode)]
    has_plain_heads = not model.has_recurrent_state and not model.find_size("kv_lora_rank", "o_lora_rank")
    changes = _equal_tps(prefill, decode)
    if prefill.tp % decode.tp and decode.tp % prefill.tp:
        rule = f"one TP size to divide the other, not {prefill.tp} and {decode.tp}"
    elif has_plain_heads and model.num_kv_heads and prefill.tp > max(decode.tp, model.num_kv_heads):
        rule = f"decode's TP to be at least prefill's, once that exceeds the model's {model.num_kv_heads} KV heads"
    elif prefill.block_size and decode.block_size and decode.block_size % prefill.block_size:
        rule = f"decode's block size ({decode.block_size}) to be a multiple of prefill's ({prefill.block_size})"
        changes = [{"decode": {"block_size": prefill.block_size}}]
    elif kv_dtypes[0] != kv_dtypes[1]:
        rule = f"one KV dtype on both sides, not {kv_dtypes[0]} and {kv_dtypes[1]}"
        changes = [{"kv_cache_dtype": decode.kv_cache_dtype}]
    else:
        return
    raise Fixable(f"vLLM's NixlConnector needs {rule}.", [*changes, BUILT_IN], "Change that.")


def _check_recurrent_state(config: DeploymentConfig, model: ModelInfo) -> None:
    prefill, decode = roles = [config.role(section) for section in SECTIONS]
    flags = [vllm_flag_values(role.vllm_args) for role in roles]
    cannot = f"vLLM cannot transfer the recurrent state of {config.model}"
    if any(role.env.get(CONV_LAYOUT_VARIABLE, CONV_LAYOUT) != CONV_LAYOUT for role in roles):
        raise Refused(f"{cannot} unless {CONV_LAYOUT_VARIABLE} is {CONV_LAYOUT}. Leave it out of env.")
    if any("--disable-hybrid-kv-cache-manager" in each for each in flags):
        raise Refused(f"{cannot} with --disable-hybrid-kv-cache-manager. Leave it out of vllm_args.")
    if prefill.pp > 1:
        changes = [{"prefill": {"tp": prefill.tp * prefill.pp, "pp": 1}}, BUILT_IN]
        raise Fixable(f"{cannot} from pipeline stages.", changes, "Leave --prefill-pp out.")

    # vLLM grows the attention block size until a page is as large as a rank's recurrent state. TP shrinks both
    # equally, until it has to replicate KV heads. With prefix caching, both roles must end up with the same size.
    pages = [
        (each.get("--block-size") or str(role.block_size), max(role.tp / (model.num_kv_heads or 1), 1))
        for role, each in zip(roles, flags, strict=True)
    ]
    caches_prefixes = any(
        role.prefix_caching and "--no-enable-prefix-caching" not in each
        for role, each in zip(roles, flags, strict=True)
    )
    if caches_prefixes and pages[0] != pages[1]:
        changes = _equal_tps(prefill, decode)
        if block_size := prefill.block_size or decode.block_size:
            changes.insert(0, for_both_roles("block_size", block_size))
        raise Fixable(
            f"With prefix caching, {cannot} between pages of unequal size. The roles' pages differ if their block "
            f"sizes do, or if their TP sizes do and one exceeds the model's {model.num_kv_heads} KV heads.",
            [{"prefix_caching": False}, *changes, BUILT_IN],
            "Give both roles the same TP and block size.",
        )


def _equal_tps(prefill: RoleConfig, decode: RoleConfig) -> list[Change]:
    return [{"prefill": {"tp": decode.tp}}, {"decode": {"tp": prefill.tp}}] if prefill.tp != decode.tp else []

"""Flattens a config into settings that `status` and `apply` can show without revealing a secret."""

import re
from typing import Any

from launcher.config.deployment import SECTIONS, DeploymentConfig, EngineOptions
from launcher.config.vllm_options import vllm_flag_name


def flat_settings(config: DeploymentConfig) -> dict[str, Any]:
    """Every option by its key in a file, such as decode.tp. Engine options are listed under each role."""
    settings = config.model_dump(mode="json", exclude={*SECTIONS, *EngineOptions.model_fields})
    for section in SECTIONS:
        settings |= {f"{section}.{key}": value for key, value in config.role(section).model_dump(mode="json").items()}
    return settings


def public_value(name: str, value: Any) -> Any:
    """Shows only the number of API keys, and only the names of variables and vLLM flags, which may hold secrets."""
    match name.rpartition(".")[2]:
        case "api_key":
            return f"{len(value)} key{'s' if len(value) > 1 else ''}" if value else None
        case "admin_key":
            return "1 key" if value else None
        case "env":
            return list(value)
        case "vllm_args":
            return list(filter(None, map(vllm_flag_name, value)))
        case "vllm_command":  # such as `env HF_TOKEN=... vllm`
            return re.sub(r"=\S+", "=***", value)
    return value

"""A file and flags in, a DeploymentConfig out; and back to a file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.config.files import read_mapping
from launcher.config.parsing import Location, parse, parse_naming
from launcher.config.schema import SECTIONS, DeploymentConfig, EngineOptions
from topology.errors import Refused

Overrides = Mapping[str, Any]  # shaped like the file, with only what was given: {"prefill": {"tp": 2}}


def load_config(path: Path | None, overrides: Overrides) -> DeploymentConfig:
    """Flags win over DISAGG_API_KEY, which wins over the file."""
    config = parse(DeploymentConfig, read_mapping(path), path) if path else DeploymentConfig()
    if key := os.environ.get("DISAGG_API_KEY"):
        overrides = {"api_key": key, **overrides}
    return override(config, overrides)


def override(config: DeploymentConfig, overrides: Overrides) -> DeploymentConfig:
    """An engine option given for both roles also replaces the sections' own. `env` and `vllm_args` add up."""
    old = _given(config)
    new = _given(parse_naming(DeploymentConfig, overrides, flag_name))
    replaced = (new.keys() & EngineOptions.model_fields.keys()) - {"env", "vllm_args"}
    if new.keys() & {"gpus", "num_gpus"}:  # two ways to say one thing
        old = {name: value for name, value in old.items() if name not in ("gpus", "num_gpus")}
    merged = _merge(old, new)
    for section in merged.keys() & SECTIONS:
        kept = {name: value for name, value in old.get(section, {}).items() if name not in replaced}
        merged[section] = _merge(kept, new.get(section, {}))
    return _checked(DeploymentConfig.model_validate(merged))


def config_to_yaml(config: DeploymentConfig) -> str:
    """What was set, as a file that load_config reads back. The API key stays out of it."""
    return yaml.safe_dump({name: value for name, value in _given(config).items() if name != "api_key"}, sort_keys=False)


def flag_name(location: Location) -> str:
    words = [part for part in location if isinstance(part, str)]
    return "--" + "-".join(words).replace("_", "-").replace("vllm-args", "vllm-arg") if words else "options"


def _given(config: DeploymentConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = old | new
    if "env" in old:
        merged["env"] = old["env"] | new.get("env", {})
    if "vllm_args" in old:
        merged["vllm_args"] = old["vllm_args"] + new.get("vllm_args", [])
    return merged


def _checked(config: DeploymentConfig) -> DeploymentConfig:
    """Rules between options, which hold only once the file and the flags are together."""
    counts = [config.role(section).instances for section in SECTIONS]
    if not (any(counts) if config.colocated else all(counts)):
        raise Refused("--prefill-instances and --decode-instances must be at least 1; with --colocated, one may be 0.")
    if config.prefill.dp > 1:
        raise Refused("Only decode has data parallelism (dp); for prefill, raise --prefill-instances.")
    if config.decode.pp > 1:
        raise Refused("Only prefill has pipeline parallelism (pp); for decode, raise --decode-tp.")
    if config.inventory and config.address:
        raise Refused("--inventory and --address both say what hardware there is; give one.")
    return config

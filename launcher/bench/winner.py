"""Writes the best deployment of a --sweep as a config file, ready for `disagg launch`."""

from collections.abc import Sequence
from pathlib import Path

from launcher.bench.config import BenchOptions
from launcher.bench.sweep import deployment_name
from launcher.config.access import ADMIN_KEY_VARIABLE, KEY_VARIABLE
from launcher.config.deployment import SECTIONS, DeploymentConfig, amend, config_to_yaml
from launcher.config.vllm_options import vllm_flag_name
from launcher.harness import unused_path, write_file
from launcher.text import note


def best_path(options: BenchOptions) -> Path:
    """The file named by --best, or else a default name that is not taken, so that nothing is overwritten."""
    return options.best if "best" in options.model_fields_set else unused_path(options.best)


def write_winner(
    config: DeploymentConfig, num_ranked: int, keys_in_file: Sequence[str], path: Path, command: str = "bench"
) -> None:
    name = deployment_name(config)
    remarks = []
    if config.has_dummy_weights:
        remarks.append("It was measured with random weights, and this file loads the real ones.")
        config = _with_real_weights(config)
    if config.api_key != list(keys_in_file):  # the keys came from a flag or variable, so keep them off disk
        remarks.append(f"Its API keys are not in this file. To launch it, set {KEY_VARIABLE} or give --api-key.")
        config = amend(config, {"require_api_key": True}, unset=["api_key"])
    if config.admin_key:
        remarks.append(f"Its admin key is not in this file. For trainers, set {ADMIN_KEY_VARIABLE}.")
        config = amend(config, {}, unset=["admin_key"])
    comments = [f"The best of {num_ranked} deployments in `disagg {command} --sweep`: {name}.", *remarks]
    text = "".join(f"# {line}\n" for line in comments) + config_to_yaml(config)
    write_file(path, text.encode(), private=True)  # api_key, env and vllm_args may hold secrets
    note(" ".join([f"The best, {name}, is in {path}.", *remarks]))


def _with_real_weights(config: DeploymentConfig) -> DeploymentConfig:
    options = _without_dummy_flag(config.vllm_args)
    for section in SECTIONS:
        if own := _without_dummy_flag(getattr(config, section).vllm_args):
            options[section] = own
    if options:  # the flag may be what made `engine: auto` choose vLLM, so pin that choice
        options["engine"] = "vllm"
    return amend(config, options, unset=["load_format"])


def _without_dummy_flag(arguments: list[str]) -> dict[str, object]:
    """The override that takes `--load-format dummy` out of these vllm_args. Empty if it is not in them."""
    kept: list[str] = []
    for word in arguments:
        if word == "dummy" and kept and kept[-1].replace("_", "-") == "--load-format":
            kept.pop()
        elif vllm_flag_name(word) != "--load-format" or not word.endswith("=dummy"):
            kept.append(word)
    return {"vllm_args": kept} if kept != arguments else {}

"""Chooses between the built-in engine and vLLM. Each has an EnginePlanner, which does the rest of its planning."""

from collections.abc import Iterator
from typing import Literal, get_args

from disagg.settings import KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.planning.candidates import other_tps
from launcher.planning.model import ModelInfo
from launcher.planning.native_planner import NativePlanner
from launcher.planning.remedies import Fixable
from launcher.planning.sizing import EnginePlanner
from launcher.planning.vllm_planner import VllmPlanner, find_vllm
from topology.errors import Refused
from topology.inventory import unique
from topology.plan import Device

EngineName = Literal["native", "vllm"]
PLANNERS: dict[EngineName, type[EnginePlanner]] = {"native": NativePlanner, "vllm": VllmPlanner}


def choose_engine(config: DeploymentConfig, model: ModelInfo, device: Device) -> tuple[EngineName, str]:
    """Returns the engine, and the reason to show the user."""
    if config.engine == "vllm":
        return "vllm", "--engine vllm was given"
    limits = "; ".join(unique(_native_engine_limits(config, model, device)))
    if config.engine == "native":
        if limits:
            raise Fixable(f"The built-in engine {limits}.", [{"engine": "vllm"}], "Change that, or try --engine vllm.")
        return "native", "--engine native was given"
    if limits:
        return "vllm", f"the built-in engine {limits}"
    if model.no_images and not config.max_loras:
        if "vllm_command" in config.model_fields_set or find_vllm(config.vllm_command):
            return "vllm", f"the model takes images, and the built-in engine only text: {model.no_images}"
        return "native", "vLLM is not installed"
    return "native", "it supports the model and the options" if model.spec else "it supports the options"


def _native_engine_limits(config: DeploymentConfig, model: ModelInfo, device: Device) -> Iterator[str]:
    """Why the built-in engine cannot run this config. Each reason completes "the built-in engine ..."."""
    if model.unsupported:
        yield f"cannot run {config.model}: {model.unsupported}"
    elif reason := model.tokenizer.unsupported:
        yield f"cannot load the tokenizer of {config.model}, which {reason} (a folder with a tokenizer.json would do)"
    if model.spec and model.spec.max_stages < config.prefill.pp <= model.spec.num_layers:
        yield f"allows {config.model} at most --prefill-pp {model.spec.max_stages}, as its layers share their work"
    if config.kv_connector != "NixlConnector":
        yield f"has no --kv-connector {config.kv_connector}"
    if config.kv_buffer_device not in (None, device):
        yield f"keeps its buffers on {device}, not on --kv-buffer-device {config.kv_buffer_device}"
    for role in map(config.role, SECTIONS):
        if role.vllm_args:
            # Show only the flag names, since a value may be a secret.
            flags = [argument.partition("=")[0] for argument in role.vllm_args if argument.startswith("-")]
            yield f"takes no vllm_args ({' '.join(flags)})"
        if role.kv_layout:
            yield f"has its own KV layout, not kv_layout {role.kv_layout}"
        if role.kv_cache_dtype not in ("auto", *get_args(KVDtype)):
            yield f"has no --kv-cache-dtype {role.kv_cache_dtype}"


def check_parallelism(config: DeploymentConfig, model: ModelInfo) -> None:
    for section in SECTIONS:
        role = config.role(section)
        if model.num_heads and role.instances and role.tp not in model.valid_tps:
            raise Fixable(
                f"--{section}-tp {role.tp} does not fit {config.model}, which has {model.num_heads} attention heads "
                f"and {model.num_kv_heads} KV heads. TP can be {', '.join(map(str, model.valid_tps))}.",
                other_tps(config, model, section),
            )
    num_layers = model.find_size("num_hidden_layers")
    if num_layers and config.prefill.pp > num_layers:
        raise Refused(f"--prefill-pp {config.prefill.pp} exceeds the {num_layers} layers of {config.model}; lower it.")
    if config.expert_parallel and model.spec:
        num_experts = model.spec.num_experts
        if not num_experts:
            cause = f"--expert-parallel needs a mixture of experts, and {config.model} is dense."
            raise Fixable(cause, [{"expert_parallel": False}], "Leave it out: DP alone runs independent replicas.")
        for section in SECTIONS:
            dp = config.role(section).dp
            if dp > num_experts:
                cause = f"--{section}-dp {dp} exceeds the {num_experts} experts, so it can be at most {num_experts}."
                raise Fixable(cause, [{section: {"dp": num_experts}}])

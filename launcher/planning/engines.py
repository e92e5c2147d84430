"""Chooses between the built-in engine and vLLM, and refuses what the chosen one cannot do.

vLLM's limits are checked here because vLLM itself would report them minutes later, or never.
"""

import os
import runpy
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from disagg.checkpoint.overrides import has_rope_by_layer_type
from disagg.router.apis.structured.syntax import REASONING_PARSERS, TOOL_CALL_PARSERS
from disagg.settings import EngineSettings, KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.config.vllm_options import split_kv_transfer_config, vllm_flag_name
from launcher.planning.candidates import other_tps
from launcher.planning.model import ModelInfo
from launcher.planning.remedies import Change, Fixable
from topology.errors import NotEnoughGpus, Refused
from topology.inventory import unique
from topology.plan import Device, InstancePlan, Section

EngineName = Literal["native", "vllm"]

MAX_ARGUMENT_BYTES = 130_000  # Linux allows 128 KiB for one word of a command
# vLLM's flags and variables that would undo the plan or the supervision, under the advice for a user who sets one.
RESERVED_VLLM_OPTIONS = {
    "use --prefill-tp and --decode-tp": "--tensor-parallel-size -tp",
    "use --prefill-pp": "--pipeline-parallel-size -pp",
    "use --decode-dp": "--data-parallel-size -dp",
    "choose GPUs with --gpus": "--device-ids CUDA_VISIBLE_DEVICES",
    "give it to disagg itself": "--model --served-model-name --host --port --api-key",
    "guard the API with --api-key": "VLLM_API_KEY",
    "each instance is given free ports": (
        "--uds --data-parallel-rpc-port -dpp VLLM_PORT VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_DP_MASTER_PORT"
    ),
    "the router needs vLLM's plain HTTP API and its metrics": (
        "--headless --grpc --ssl-keyfile --ssl-certfile --disable-log-stats"
    ),
}


def choose_engine(config: DeploymentConfig, model: ModelInfo, device: Device) -> tuple[EngineName, str]:
    """The engine, and the reason for it."""
    if config.engine == "vllm":
        return "vllm", "--engine vllm was given"
    limits = "; ".join(unique(_native_engine_limits(config, model, device)))
    if config.engine == "native":
        if limits:
            raise Fixable(f"The built-in engine {limits}.", [{"engine": "vllm"}], "Change that, or try --engine vllm.")
        return "native", "--engine native was given"
    if limits:
        return "vllm", f"the built-in engine {limits}"
    if model.spec and model.spec.has_vision_tower:
        if "vllm_command" in config.model_fields_set or find_vllm(config.vllm_command):
            return "vllm", "the model takes images, and the built-in engine only text"
        return "native", "vLLM is not installed"
    return "native", "it supports the model and the options" if model.spec else "it supports the options"


def _native_engine_limits(config: DeploymentConfig, model: ModelInfo, device: Device) -> Iterator[str]:
    """What this config needs and the built-in engine lacks. Each text completes "the built-in engine ..."."""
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
            # Only the flags are shown, since a value may be a secret.
            flags = [argument.partition("=")[0] for argument in role.vllm_args if argument.startswith("-")]
            yield f"takes no vllm_args ({' '.join(flags)})"
        if role.kv_layout:
            yield f"has its own KV layout, not kv_layout {role.kv_layout}"
        if role.kv_cache_dtype not in ("auto", *get_args(KVDtype)):
            yield f"has no --kv-cache-dtype {role.kv_cache_dtype}"


def engine_notes(config: DeploymentConfig, model: ModelInfo, engine: EngineName) -> list[str]:
    if engine == "native" and model.spec and model.spec.has_vision_tower:
        return [f"The built-in engine serves {config.model} for text only. Images need --engine vllm."]
    return []


def check_installed(config: DeploymentConfig, engine: EngineName, reason: str, device: Device) -> None:
    if engine == "vllm" and not find_vllm(config.vllm_command):
        raise Refused(
            f"This needs vLLM, because {reason}. But vLLM is not installed: {shlex.split(config.vllm_command)[0]!r} "
            "was not found. Install it (pip install vllm), or point --vllm-command at it."
        )
    if engine == "native" and device == "cuda" and not _torch_has_cuda():
        raise Refused(
            "This host has GPUs, but the installed torch is a CPU-only build. Install a CUDA build "
            "(pip install --force-reinstall torch), or use --device cpu."
        )


def find_vllm(command: str) -> list[str] | None:
    """The command's words, with the program's full path. Also looks in this Python's venv, active or not."""
    program, *arguments = shlex.split(command)
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    found = shutil.which(os.path.expanduser(program), path=os.pathsep.join(folders))
    return [os.path.abspath(found), *arguments] if found else None


def _torch_has_cuda() -> bool:
    """Reads torch's version file, since importing torch takes seconds."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return False
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    return bool(version["cuda"])


def check_parsers(config: DeploymentConfig) -> None:
    """For the built-in engine. vLLM checks the names itself, and has more."""
    for flag, name, known in (
        ("--tool-call-parser", config.tool_call_parser, TOOL_CALL_PARSERS),
        ("--reasoning-parser", config.reasoning_parser, REASONING_PARSERS),
    ):
        if name is not None and name not in known:
            raise Refused(
                f"The built-in engine has no {flag} {name!r}. Choose from {', '.join(known)}, or use --engine vllm."
            )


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


def check_vllm_options(config: DeploymentConfig, model: ModelInfo, chat_template: str | None) -> None:
    if config.rope_scaling and has_rope_by_layer_type(model.text_config):
        raise Refused(
            f"{config.model} has a RoPE for each type of layer, so vLLM would ignore --rope-scaling. Give "
            "rope_parameters for full_attention in --hf-overrides."
        )
    if chat_template and len(chat_template.encode()) > MAX_ARGUMENT_BYTES:
        raise Refused("--chat-template is too long for vLLM's command line. Give vLLM the file itself, after `--`.")
    for flag, value in (
        ("--local-prefill-tokens", config.local_prefill_tokens),
        ("--local-prefill-backlog", config.local_prefill_backlog),
    ):
        if value:
            raise Refused(
                f"{flag} needs the built-in engine, as the router does not count vLLM's tokens. "
                "Leave it out, or use --engine native."
            )
    if config.routers > 1:
        raise Refused(
            f"--routers {config.routers} needs the built-in engine, as vLLM does not tell a router of the other "
            "routers' requests and failed transfers. Leave it out, or use --engine native."
        )
    if config.prefill.dp > 1:
        changes: list[Change] = [
            {"prefill": {"dp": 1, "tp": config.prefill.tp * config.prefill.dp}},
            {"prefill": {"dp": 1, "instances": config.prefill.instances * config.prefill.dp}},
        ]
        raise Fixable("--prefill-dp needs the built-in engine.", changes, "Leave it out.")
    for role in map(config.role, SECTIONS):
        if role.target_gap_ms and not config.autoscale:
            raise Refused(
                "--target-gap-ms needs the built-in engine, as vLLM does not size its steps by time. "
                "Lower --max-num-batched-tokens instead, or use --engine native."
            )
        if role.dual_batch_overlap:
            raise Refused(
                "--dual-batch-overlap needs the built-in engine. For vLLM's, end the command with `-- --enable-dbo`."
            )
        for flag, is_given in (("--speculate", role.speculate), ("--host-cache-memory", role.host_cache_memory)):
            if is_given:
                raise Refused(f"{flag} needs the built-in engine. Leave it out, or use --engine native.")
        _, arguments = split_kv_transfer_config(role.vllm_args)
        given = {vllm_flag_name(word) for word in arguments} | role.env.keys()
        for remedy, names in RESERVED_VLLM_OPTIONS.items():
            for name in names.split():
                if name in given:
                    key = "vllm_args" if name.startswith("-") else "env"
                    raise Refused(f"Leave {name} out of {key}: {remedy}.")
        if role.kv_cache_dtype == "float32" and config.dtype != "float32":
            raise Refused("vLLM keeps KV in float32 only for a model in float32. Add --dtype float32.")


def check_kernels(instances: Iterable[InstancePlan], settings: Mapping[Section, EngineSettings], head_dim: int) -> None:
    """Refuses what the built-in engine's kernels cannot do on these GPUs. Triton would fail after the weights load."""
    for instance in instances:
        options = settings[instance.section]
        # Before Ampere (8.0), a larger head overflows the GPU's 64 KiB of shared memory.
        max_head_dim_before_ampere = 128 if options.dtype == "float32" else 64
        for gpu in (rank.gpu for rank in instance.ranks):
            if gpu is None or gpu.capability is None:
                continue
            has = f"{instance.name}'s GPU {gpu.id} has {'.'.join(map(str, gpu.capability))}"
            if options.kv_cache_dtype == "fp8" and gpu.capability < (8, 9):
                cause = f"--kv-cache-dtype fp8 needs compute capability 8.9, and {has}."
                raise Fixable(cause, [{"kv_cache_dtype": "auto"}], "Leave the option out.")
            if head_dim > max_head_dim_before_ampere and gpu.capability < (8, 0):
                cause = f"Heads of {head_dim} need compute capability 8.0, and {has}."
                raise Fixable(cause, [{"engine": "vllm"}], "Use newer GPUs.")


def check_vllm_placement(instances: Iterable[InstancePlan]) -> None:
    for instance in instances:
        if instance.repeats_a_gpu:
            raise NotEnoughGpus(f"vLLM cannot run two ranks of {instance.name} on one GPU.")
        if len(instance.nodes) > 1:
            raise NotEnoughGpus(
                f"{instance.name} would span the nodes {' and '.join(instance.nodes)}, but an instance of vLLM must "
                "fit on one."
            )

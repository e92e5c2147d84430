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

from disagg.router.apis.structured.syntax import REASONING_PARSERS, TOOL_CALL_PARSERS
from disagg.settings import EngineSettings, KVDtype
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.config.vllm_options import split_kv_transfer_config, vllm_flag_name
from launcher.planning.model import ModelInfo
from topology.errors import Refused
from topology.inventory import unique
from topology.plan import Device, InstancePlan, Section

EngineName = Literal["native", "vllm"]

NIXL_PULL_CONNECTORS = ("NixlConnector", "NixlPullConnector")  # two names for one class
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
            raise Refused(f"The built-in engine {limits}. Change that, or use --engine vllm.")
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


def check_vllm_options(config: DeploymentConfig, dtype: str) -> None:
    for flag, value in (
        ("--local-prefill-tokens", config.local_prefill_tokens),
        ("--local-prefill-backlog", config.local_prefill_backlog),
    ):
        if value:
            raise Refused(
                f"{flag} needs the built-in engine, as the router does not count vLLM's tokens. "
                "Leave it out, or use --engine native."
            )
    if config.prefill.dp > 1:
        raise Refused("--prefill-dp needs the built-in engine. Raise --prefill-instances, or use --engine native.")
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
    connector = connector_setting(config, "kv_connector")
    if config.colocated or connector not in NIXL_PULL_CONNECTORS:
        return
    if config.prefill.pp > 1:
        raise Refused(
            f"vLLM's {connector} cannot read KV from a prefill with pipeline stages, so every hand-off would fail. "
            "Use --kv-connector NixlPushConnector, or --prefill-tp in place of --prefill-pp."
        )
    _check_nixl_connector(config, dtype)


def connector_setting(config: DeploymentConfig, name: Literal["kv_connector", "kv_buffer_device"]) -> str | None:
    """The value that prefill's vLLM gets: a --kv-transfer-config in vllm_args overrides our option of that name."""
    settings, _ = split_kv_transfer_config(config.role("prefill").vllm_args)
    value = settings.get(name, getattr(config, name))
    return None if value is None else str(value)


def _check_nixl_connector(config: DeploymentConfig, dtype: str) -> None:
    prefill, decode = map(config.role, SECTIONS)
    kv_dtypes = [dtype if role.kv_cache_dtype == "auto" else role.kv_cache_dtype for role in (prefill, decode)]
    if prefill.tp % decode.tp and decode.tp % prefill.tp:
        rule = f"one TP size to divide the other, not {prefill.tp} and {decode.tp}"
    elif prefill.block_size and decode.block_size and decode.block_size % prefill.block_size:
        rule = f"decode's block size ({decode.block_size}) to be a multiple of prefill's ({prefill.block_size})"
    elif kv_dtypes[0] != kv_dtypes[1]:
        rule = f"one KV dtype on both sides, not {kv_dtypes[0]} and {kv_dtypes[1]}"
    else:
        return
    raise Refused(f"vLLM's NixlConnector needs {rule}. Change that, or use --engine native, which has no such limit.")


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
                raise Refused(f"--kv-cache-dtype fp8 needs compute capability 8.9, and {has}. Leave the option out.")
            if head_dim > max_head_dim_before_ampere and gpu.capability < (8, 0):
                raise Refused(f"Heads of {head_dim} need compute capability 8.0, and {has}. Use --engine vllm.")


def check_vllm_placement(instances: Iterable[InstancePlan]) -> None:
    for instance in instances:
        if instance.repeats_a_gpu:
            raise Refused(
                f"vLLM cannot run two ranks of {instance.name} on one GPU. Lower its TP or DP, or provide more GPUs."
            )
        if len(instance.nodes) > 1:
            raise Refused(
                f"{instance.name} would span the nodes {' and '.join(instance.nodes)}, but an instance of vLLM must "
                "fit on one. Lower its TP, DP or PP, or use --engine native."
            )

"""Builds the `vllm serve` command of an instance.

The launcher turns the plan into a `VllmInvocation`. The instance's node then adds its address and ports, which gives
the `VllmCommand` to run.
"""

import errno
import json
import os
import re
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from disagg.router.apis.structured.syntax import NO_PARSER
from launcher.config.vllm_options import KV_TRANSFER_FLAG, split_kv_transfer_config, vllm_flag_name
from launcher.network import NCCL_DEFAULTS, choose_network, listen
from launcher.planning import ResolvedConfig
from launcher.planning.vllm_pairs import CONV_LAYOUT, CONV_LAYOUT_VARIABLE, uses_nixl
from launcher.planning.vllm_planner import find_vllm
from topology.errors import Refused
from topology.plan import InstancePlan

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
PLUGIN_FOLDER = Path(__file__).with_name("plugin")
SECRET_NAME = re.compile(r"(^|[_-])(token|key|secret|password|credentials?)$", re.IGNORECASE)
MASK = "***"
PORTS_PER_BLOCK = 128
BLOCK_STARTS = range(20480, 32768, PORTS_PER_BLOCK)  # above Ray's ports, and below the kernel's ephemeral ones


@dataclass(frozen=True)
class PortBlock:
    """One instance's ports. vLLM cannot bind port 0 and report what it got, so we must choose them."""

    first: int  # we keep it bound, which tells other instances and deployments that the block is taken
    http: int
    dp_rpc: int
    dp_master: int  # vLLM also uses the nine ports after it
    side_channel: int  # the first of one for each rank
    internal: int  # vLLM counts upwards from here

    @classmethod
    def at(cls, first: int) -> "PortBlock":
        return cls(
            first, http=first + 1, dp_rpc=first + 2, dp_master=first + 3, side_channel=first + 16, internal=first + 80
        )


@contextmanager
def claimed_ports(host: str, after: int = 0) -> Iterator[PortBlock]:
    """Claims the first free block above the port `after`. Another program may still take a port before vLLM does."""
    for first in BLOCK_STARTS:
        if first > after and (claim := _try_listen(host, first)):
            with claim:
                if all(_is_free(host, port) for port in range(first + 1, first + PORTS_PER_BLOCK)):
                    yield PortBlock.at(first)
                    return
    span = f"from {BLOCK_STARTS.start} to {BLOCK_STARTS.stop - 1}"
    raise Refused(f"vLLM needs {PORTS_PER_BLOCK} free ports in a row {span}. Free some.")


def _is_free(host: str, port: int) -> bool:
    if probe := _try_listen(host, port):
        probe.close()
    return probe is not None


def _try_listen(host: str, port: int) -> socket.socket | None:
    try:
        return listen(host, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None


@dataclass(frozen=True, repr=False)
class VllmCommand:
    words: list[str]
    env: dict[str, str]  # added to the node's environment

    def masked(self) -> "VllmCommand":
        """The command without its secrets."""
        words = self.words[:1] + [_mask_word(previous, word) for previous, word in pairwise(self.words)]
        env = {name: MASK if SECRET_NAME.search(name) else _mask_login(value) for name, value in self.env.items()}
        return VllmCommand(words, env)

    def __repr__(self) -> str:
        """In shell syntax, with secrets masked."""
        shown = self.masked()
        lines = [f"{name}={shlex.quote(value)}" for name, value in shown.env.items()]
        lines.append(shlex.join(shown.words))
        return " \\\n".join(f"  {line}" for line in lines)


def _mask_word(previous: str, word: str) -> str:
    flag = vllm_flag_name(word)
    if "=" in word and SECRET_NAME.search(flag):  # --hf-token=VALUE
        return f"{word.partition('=')[0]}={MASK}"
    if not flag and "=" not in previous and SECRET_NAME.search(vllm_flag_name(previous)):  # --hf-token VALUE
        return MASK
    return _mask_login(word)


def _mask_login(text: str) -> str:
    return re.sub(r"://[^/@\s]+@", f"://{MASK}@", text)


@dataclass(frozen=True)
class VllmInvocation:
    program: str  # --vllm-command
    arguments: list[str]
    env: dict[str, str]
    dp: int

    @classmethod
    def of(cls, resolved: ResolvedConfig, instance: InstancePlan) -> "VllmInvocation":
        arguments = ["serve", resolved.model_location, *_arguments(resolved, instance)]
        return cls(resolved.config.vllm_command, arguments, _environment(resolved, instance), instance.dp)

    def command(self, host: str, network: dict[str, str], ports: PortBlock, secret: str) -> VllmCommand:
        program = find_vllm(self.program) or shlex.split(self.program)
        words = [*program, *self.arguments]
        words += ["--host", host, "--port", str(ports.http), "--middleware", "disagg_guard.Guard"]
        env = {
            **network,
            "VLLM_HOST_IP": host,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            **self.env,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports.side_channel),
            "VLLM_PORT": str(ports.internal),
        }
        if self.dp > 1:
            words += ["--data-parallel-rpc-port", str(ports.dp_rpc)]
            env["VLLM_DP_MASTER_PORT"] = str(ports.dp_master)
        python_path = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        env["PYTHONPATH"] = f"{PLUGIN_FOLDER}{os.pathsep}{python_path}" if python_path else str(PLUGIN_FOLDER)
        env["VLLM_API_KEY"] = secret  # not a flag, because any user can read a command line
        return VllmCommand(words, env)


def _arguments(resolved: ResolvedConfig, instance: InstancePlan) -> list[str]:
    config = resolved.config
    role = resolved.role_config(instance)
    user_connector, user_arguments = split_kv_transfer_config(role.vllm_args)
    connector = _connector_config(resolved, instance) | user_connector
    memory_fraction = min(rank.memory_fraction for rank in instance.ranks)

    options = {  # None leaves the choice to vLLM
        "--tensor-parallel-size": instance.tp,
        "--pipeline-parallel-size": instance.pp if instance.pp > 1 else None,
        "--data-parallel-size": instance.dp if instance.dp > 1 else None,
        "--dtype": None if config.dtype == "auto" else config.dtype,
        "--quantization": config.quantization,
        "--load-format": None if config.load_format == "auto" else config.load_format,
        "--max-model-len": "auto" if resolved.vllm_fits_context else config.max_model_len,
        "--revision": config.revision,
        "--hf-overrides": json.dumps(resolved.hf_overrides) if resolved.hf_overrides else None,
        "--tool-call-parser": config.tool_call_parser,
        "--reasoning-parser": None if config.reasoning_parser == NO_PARSER else config.reasoning_parser,
        "--logprobs-mode": None if config.logprobs_mode == "raw_logprobs" else config.logprobs_mode,
        "--block-size": role.block_size,
        "--kv-cache-dtype": None if role.kv_cache_dtype in ("auto", "float32") else role.kv_cache_dtype,
        # On the CPU, each instance would otherwise ask for nearly all of the host's memory.
        "--kv-cache-memory-bytes": resolved.engine_settings(instance, 0).kv_cache_bytes,
        "--gpu-memory-utilization": f"{memory_fraction:.4g}" if resolved.device == "cuda" else None,
        "--max-num-seqs": role.max_num_seqs,
        "--max-num-batched-tokens": role.max_num_batched_tokens,
        KV_TRANSFER_FLAG: json.dumps(connector) if "kv_connector" in connector else None,
    }
    switches = {
        "--enable-expert-parallel": config.expert_parallel and instance.section == "decode",
        "--enable-auto-tool-choice": config.tool_call_parser is not None,
        "--enforce-eager": role.enforce_eager,
        "--trust-remote-code": config.trust_remote_code,
        "--no-enable-prefix-caching": not role.prefix_caching,
        "--enable-prompt-tokens-details": True,
        "--enable-tokenizer-info-endpoint": True,
        "--disable-uvicorn-access-log": True,  # our polling would fill the log
    }
    words = []
    for flag, value in options.items():
        if value is not None:
            words += [flag, str(value)]
    words.append(f"--served-model-name={resolved.served_model_name}")  # one word, as a name may begin with a dash
    if resolved.chat_template:  # its text, as the file may be on another node, or have changed
        words.append(f"--chat-template={resolved.chat_template}")
    words += [flag for flag, enabled in switches.items() if enabled]
    return words + user_arguments


def _connector_config(resolved: ResolvedConfig, instance: InstancePlan) -> dict[str, Any]:
    if instance.role == "colocated":
        return {}
    return {
        "kv_connector": resolved.config.kv_connector,
        "kv_role": KV_ROLES[instance.role],
        "kv_buffer_device": resolved.config.kv_buffer_device or resolved.device,
        "kv_load_failure_policy": "fail",  # so that the router retries; vLLM would silently recompute
    }


def _environment(resolved: ResolvedConfig, instance: InstancePlan) -> dict[str, str]:
    role = resolved.role_config(instance)
    gpus = [rank.gpu for rank in instance.ranks if rank.gpu]
    defaults = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}  # the user's environment overrides these
    planned = {"CUDA_VISIBLE_DEVICES": ",".join(str(gpu.uuid or gpu.id) for gpu in gpus)}
    if resolved.device == "cuda":
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"  # otherwise UCX emulates a READ, a thousand times slower
        defaults |= NCCL_DEFAULTS
        planned["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    else:
        if all(rank.cores for rank in instance.ranks):
            planned["VLLM_CPU_OMP_THREADS_BIND"] = "|".join(",".join(map(str, rank.cores)) for rank in instance.ranks)
        if len(resolved.inventory.nodes) == 1:
            defaults["UCX_TLS"] = "tcp,posix,cma,self"
    if uses_nixl(resolved.config):
        planned[CONV_LAYOUT_VARIABLE] = CONV_LAYOUT
    if role.kv_layout:
        planned["VLLM_KV_CACHE_LAYOUT"] = role.kv_layout
    inherited = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return inherited | planned | role.env


def preview_commands(resolved: ResolvedConfig) -> dict[str, VllmCommand]:
    """For --dry-run: each instance's command, with secrets masked. A launch takes other ports if these are in use."""
    commands = {}
    for index, instance in enumerate(resolved.plan.instances):
        invocation = VllmInvocation.of(resolved, instance)
        if len(resolved.inventory.nodes) == 1:
            host, network = choose_network(None, os.environ | invocation.env)
        else:
            host = instance.node  # a placeholder, since only the node can look up its address
            network = {}
        ports = PortBlock.at(BLOCK_STARTS[index % len(BLOCK_STARTS)])
        commands[instance.name] = invocation.command(host, network, ports, MASK).masked()
    return commands

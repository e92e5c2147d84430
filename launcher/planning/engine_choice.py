"""Chooses between the built-in engine and vLLM, and refuses what the chosen one cannot do."""

import os
import runpy
import shlex
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

from disagg.settings import KVDtype
from launcher.config.schema import DeploymentConfig
from launcher.planning.model import ModelFacts
from topology.errors import Refused

Engine = Literal["native", "vllm"]


def choose_engine(config: DeploymentConfig, model: ModelFacts, device: str) -> tuple[Engine, str]:
    """The engine, and why."""
    if config.engine == "vllm":
        return "vllm", "--engine vllm was given"
    if not (obstacles := "; ".join(dict.fromkeys(_beyond_native(config, model, device)))):
        checked = "the model and the options" if model.spec else "the options"
        return "native", "--engine native was given" if config.engine == "native" else f"it supports {checked}"
    if config.engine == "native":
        raise Refused(f"The built-in engine {obstacles}. Change that, or use --engine vllm.")
    return "vllm", f"the built-in engine {obstacles}"


def _beyond_native(config: DeploymentConfig, model: ModelFacts, device: str) -> Iterator[str]:
    if model.unsupported:
        yield f"cannot run {config.model}: {model.unsupported}"
    if config.prefill.pp > 1:
        yield "has no pipeline parallelism (--prefill-pp)"
    if config.kv_connector != "NixlConnector":
        yield f"has no --kv-connector {config.kv_connector}"
    if config.kv_buffer_device not in (None, device):
        yield f"keeps its buffers on {device}, not on --kv-buffer-device {config.kv_buffer_device}"
    for role in (config.role("prefill"), config.role("decode")):
        if role.vllm_args:
            # Only the flags: a value may be a secret.
            flags = [argument.partition("=")[0] for argument in role.vllm_args if argument.startswith("-")]
            yield f"takes no vllm_args ({' '.join(flags)})"
        if role.kv_layout:
            yield f"has its own KV layout, not kv_layout {role.kv_layout}"
        if role.kv_cache_dtype not in ("auto", *get_args(KVDtype)):
            yield f"has no --kv-cache-dtype {role.kv_cache_dtype}"


def find_vllm(command: str) -> list[str] | None:
    """The command's words, with the program's full path. Also looks in this Python's venv, active or not."""
    program, *arguments = shlex.split(command)
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(os.path.expanduser(program), path=folders)
    return [os.path.abspath(found), *arguments] if found else None


def check_installed(config: DeploymentConfig, engine: Engine, reason: str, device: str) -> None:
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


def _torch_has_cuda() -> bool:
    """Without importing torch, which takes seconds."""
    torch = find_spec("torch")
    return bool(torch and torch.origin and runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"])

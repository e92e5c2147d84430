"""Tells which weights a vLLM has loaded. NixlConnector does not, and would pass KV between different ones."""

from pathlib import Path

from disagg.checkpoint.digests import fingerprint, hash_files
from disagg.checkpoint.hub import WEIGHT_PATTERNS, find_folder, present_files
from launcher.config.vllm_options import vllm_flag_values
from launcher.vllm.command import VllmInvocation

OTHER_SOURCE_FLAGS = {"--download-dir", "--load-format"}  # with these, it may not have read our files


def weights_fingerprint(invocation: VllmInvocation) -> str | None:
    """A hash of the model's files on this node. None if they cannot be found."""
    folder = _model_folder(invocation)
    paths = present_files(folder, WEIGHT_PATTERNS) if folder else {}
    return fingerprint(hash_files(paths)) if paths else None


def _model_folder(invocation: VllmInvocation) -> Path | None:
    model = invocation.arguments[1]  # after "serve"
    flags = vllm_flag_values(invocation.arguments)
    has_other_source = flags.keys() & OTHER_SOURCE_FLAGS or invocation.env.keys() & {"HF_HOME", "HF_HUB_CACHE"}
    if has_other_source and not Path(model).is_dir():
        return None
    return find_folder(model, flags.get("--revision"))

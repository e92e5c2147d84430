"""Tells which weights a vLLM has loaded. NixlConnector does not, and would pass KV between different ones."""

from pathlib import Path

from disagg.checkpoint.hub import find_folder, loadable_files, sample_files
from launcher.config.vllm_options import vllm_flag_values
from launcher.vllm.command import VllmInvocation

OTHER_SOURCE_FLAGS = {"--download-dir", "--load-format"}  # with these, it may not have read our files


def weights_fingerprint(invocation: VllmInvocation) -> str | None:
    """A hash of samples of the model's files on this node. None if they cannot be found."""
    folder = _model_folder(invocation)
    paths = loadable_files(folder) if folder else []
    try:
        return sample_files(paths) if paths else None
    except OSError:
        return None


def _model_folder(invocation: VllmInvocation) -> Path | None:
    model = invocation.arguments[1]  # after "serve"
    flags = vllm_flag_values(invocation.arguments)
    has_other_source = flags.keys() & OTHER_SOURCE_FLAGS or invocation.env.keys() & {"HF_HOME", "HF_HUB_CACHE"}
    if has_other_source and not Path(model).is_dir():
        return None
    return find_folder(model, flags.get("--revision"))

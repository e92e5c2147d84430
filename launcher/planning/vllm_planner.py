"""Plans for vLLM. Its limits are checked here because vLLM itself would report them minutes later, or never."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from disagg.checkpoint.overrides import has_rope_by_layer_type
from disagg.settings import Dtype
from launcher.config.deployment import SECTIONS, DeploymentConfig
from launcher.config.vllm_options import split_kv_transfer_config, vllm_flag_name
from launcher.planning.candidates import NODE_GPUS
from launcher.planning.memory import RankFootprint, SmallestCache
from launcher.planning.model import ModelInfo
from launcher.planning.remedies import Change, Fixable
from launcher.planning.sizing import BatchLimits, EnginePlanner, FittedContext
from launcher.planning.tokenizer import check_tokenizer
from launcher.planning.vllm_memory import check_vllm_context, vllm_footprint, vllm_max_model_len
from launcher.planning.vllm_pairs import check_vllm_pair
from launcher.planning.vllm_weights import UnknownSize
from topology.errors import NotEnoughGpus, Refused
from topology.inventory import Inventory
from topology.plan import DeploymentPlan, Device, InstancePlan, Requirements, Section
from topology.planner import plan_deployment

MAX_ARGUMENT_BYTES = 130_000  # Linux allows 128 KiB for one command-line argument
# vLLM flags and environment variables that would override the plan or break supervision, keyed by the advice to give.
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


class VllmPlanner(EnginePlanner):
    @staticmethod
    def check_options(config: DeploymentConfig, model: ModelInfo, dtype: Dtype, chat_template: str | None) -> list[str]:
        _check_supported(config, model, chat_template)
        check_vllm_pair(config, model, dtype)
        return check_tokenizer(config, model.tokenizer, is_native=False)

    @staticmethod
    def check_installed(config: DeploymentConfig, reason: str, device: Device) -> None:
        if not find_vllm(config.vllm_command):
            program = shlex.split(config.vllm_command)[0]
            raise Refused(
                f"This needs vLLM, because {reason}. But vLLM is not installed: {program!r} was not found. "
                "Install it (pip install vllm), or point --vllm-command at it."
            )

    @staticmethod
    def check_placement(instances: Sequence[InstancePlan]) -> list[str]:
        for instance in instances:
            if instance.repeats_a_gpu:
                raise NotEnoughGpus(f"vLLM cannot run two ranks of {instance.name} on one GPU.")
            if len(instance.nodes) > 1:
                raise NotEnoughGpus(
                    f"{instance.name} would span the nodes {' and '.join(instance.nodes)}, but an instance of vLLM "
                    "must fit on one."
                )
        largest = max((len(instance.gpus) for instance in instances), default=0)
        return [f"vLLM needs {largest} GPUs in one node"] if largest > NODE_GPUS else []

    def place(self, hardware: Inventory) -> DeploymentPlan:
        plan = plan_deployment(hardware, self.requirements(self._shortest_context))
        self.check_placement(plan.instances)
        return plan

    def requirements(self, max_model_len: int) -> Requirements:
        """vLLM shrinks a default max_model_len itself, so only the minimum must fit."""
        return super().requirements(self._shortest_context)

    def batch_limits(self, section: Section) -> BatchLimits:
        role = self._config.role(section)
        return BatchLimits(role.max_num_batched_tokens, role.max_num_seqs)

    def _find_requested_context(self) -> int | None:
        lengths = [vllm_max_model_len(self._config, self._config.role(section)) for section in SECTIONS]
        return min((length for length in lengths if length is not None), default=None)

    def _footprint(self, section: Section) -> RankFootprint | None:
        if not self._model.hf_config:
            return None
        try:
            footprint = vllm_footprint(self._config, self._config.role(section), self._model, self.settings[section])
        except UnknownSize as reason:
            self._size_notes.append(f"Memory is not checked, as {reason}.")
            return None
        self._size_notes += footprint.notes
        return footprint

    def _fit_context_to(self, cache: SmallestCache, is_requested: bool) -> FittedContext:
        notes = check_vllm_context(cache, self._wanted_context, is_requested=is_requested)
        return FittedContext(self._wanted_context, notes, left_to_vllm=bool(notes) and not is_requested)


def find_vllm(command: str) -> list[str] | None:
    """Splits the command and resolves its program. Also searches this Python's venv, even if it is not activated."""
    program, *arguments = shlex.split(command)
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    found = shutil.which(os.path.expanduser(program), path=os.pathsep.join(folders))
    return [os.path.abspath(found), *arguments] if found else None


def _check_supported(config: DeploymentConfig, model: ModelInfo, chat_template: str | None) -> None:
    if config.rope_scaling and has_rope_by_layer_type(model.text_config):
        raise Refused(
            f"{config.model} has a RoPE for each type of layer, so vLLM would ignore --rope-scaling. Give "
            "rope_parameters for full_attention in --hf-overrides."
        )
    if chat_template and len(chat_template.encode()) > MAX_ARGUMENT_BYTES:
        raise Refused("--chat-template is too long for vLLM's command line. Give vLLM the file itself, after `--`.")
    roles = [config.role(section) for section in SECTIONS]
    uncounted = ", as the router does not count vLLM's tokens"
    unshared = ", as vLLM does not tell a router about the other routers' requests and failed transfers"
    for flag, is_given, reason in (
        ("--local-prefill-tokens", config.local_prefill_tokens, uncounted),
        ("--local-prefill-backlog", config.local_prefill_backlog, uncounted),
        (f"--routers {config.routers}", config.routers > 1, unshared),
        ("--speculate", any(role.speculate for role in roles), ""),
        ("--host-cache-memory", any(role.host_cache_memory for role in roles), ""),
        ("--enable-sleep-mode", any(role.enable_sleep_mode for role in roles), ""),
        ("--disk-cache", any(role.disk_cache for role in roles), ""),
    ):
        if is_given:
            raise Refused(f"{flag} needs the built-in engine{reason}. Leave it out, or use --engine native.")
    if config.prefill.dp > 1:
        changes: list[Change] = [
            {"prefill": {"dp": 1, "tp": config.prefill.tp * config.prefill.dp}},
            {"prefill": {"dp": 1, "instances": config.prefill.instances * config.prefill.dp}},
        ]
        raise Fixable("--prefill-dp needs the built-in engine.", changes, "Leave it out.")
    for role in roles:
        if role.target_gap_ms and not config.autoscale:
            raise Refused(
                "--target-gap-ms needs the built-in engine, as vLLM does not size its steps by time. "
                "Lower --max-num-batched-tokens instead, or use --engine native."
            )
        if role.collectives != "auto":
            raise Refused(
                f"--collectives {role.collectives} needs the built-in engine, as vLLM chooses its own. "
                "Leave it out, or use --engine native."
            )
        if role.dual_batch_overlap:
            raise Refused(
                "--dual-batch-overlap needs the built-in engine. For vLLM's, end the command with `-- --enable-dbo`."
            )
        _, arguments = split_kv_transfer_config(role.vllm_args)
        given = {vllm_flag_name(word) for word in arguments} | role.env.keys()
        for remedy, names in RESERVED_VLLM_OPTIONS.items():
            for name in names.split():
                if name in given:
                    key = "vllm_args" if name.startswith("-") else "env"
                    raise Refused(f"Leave {name} out of {key}: {remedy}.")
        if role.kv_cache_dtype == "float32" and config.dtype != "float32":
            raise Refused("vLLM keeps KV in float32 only for a model in float32. Add --dtype float32.")

"""What a deployment of vLLM cannot do, found while planning. vLLM would say so minutes later, or never."""

from collections.abc import Iterable

from launcher.config.schema import SECTIONS, DeploymentConfig
from launcher.vllm.extra_arguments import flag_of, split_connector
from topology.errors import Refused
from topology.plan import InstancePlan

OURS = {  # flags and variables that would undo the plan or the supervision, by remedy
    "use --prefill-tp and --decode-tp": ("--tensor-parallel-size", "-tp"),
    "use --prefill-pp": ("--pipeline-parallel-size", "-pp"),
    "use --decode-dp": ("--data-parallel-size", "-dp"),
    "choose GPUs with --gpus": ("--device-ids", "CUDA_VISIBLE_DEVICES"),
    "give it to disagg itself": ("--model", "--served-model-name", "--host", "--port", "--api-key"),
    "guard the API with --api-key": ("VLLM_API_KEY",),
    "each instance is given free ports": (
        *("--uds", "--data-parallel-rpc-port", "-dpp"),
        *("VLLM_PORT", "VLLM_NIXL_SIDE_CHANNEL_PORT", "VLLM_DP_MASTER_PORT"),
    ),
    "the router needs vLLM's plain HTTP API and its metrics": (
        *("--headless", "--grpc", "--ssl-keyfile", "--ssl-certfile", "--disable-log-stats"),
    ),
}


def check_options(config: DeploymentConfig, dtype: str) -> None:
    if config.local_prefill_tokens:
        raise Refused(
            "--local-prefill-tokens needs the built-in engine, as the router does not count vLLM's tokens. "
            "Leave it out, or use --engine native."
        )
    for role in map(config.role, SECTIONS):
        given = {*map(flag_of, split_connector(role.vllm_args)[1]), *role.env}
        for remedy, names in OURS.items():
            if name := next(filter(given.__contains__, names), None):
                raise Refused(f"Leave {name} out of {'vllm_args' if name[0] == '-' else 'env'}: {remedy}.")
        if role.kv_cache_dtype == "float32" != config.dtype:
            raise Refused("vLLM keeps KV in float32 only for a model in float32. Add --dtype float32.")
    if not config.colocated and config.kv_connector == "NixlConnector":
        _check_nixl_connector(config, dtype)


def check_placement(instances: Iterable[InstancePlan]) -> None:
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


def _check_nixl_connector(config: DeploymentConfig, dtype: str) -> None:
    prefill, decode = config.role("prefill"), config.role("decode")
    dtypes = [dtype if role.kv_cache_dtype == "auto" else role.kv_cache_dtype for role in (prefill, decode)]
    if prefill.tp % decode.tp and decode.tp % prefill.tp:
        rule = f"one TP size to divide the other, not {prefill.tp} and {decode.tp}"
    elif prefill.block_size and decode.block_size and decode.block_size % prefill.block_size:
        rule = f"decode's block size ({decode.block_size}) to be a multiple of prefill's ({prefill.block_size})"
    elif dtypes[0] != dtypes[1]:
        rule = f"one KV dtype on both sides, not {dtypes[0]} and {dtypes[1]}"
    else:
        return
    raise Refused(f"vLLM's NixlConnector needs {rule}. Change that, or use --engine native, which has no such limit.")

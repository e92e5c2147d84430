"""Every option of a deployment, once. The YAML keys, the flags and their help all come from here."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.config.parsing import Schema
from launcher.config.values import (
    Arguments,
    Command,
    Count,
    DtypeSpelling,
    GpuIds,
    Lower,
    Positive,
    Size,
    Text,
    Upper,
    Variables,
)
from topology.wishes import Section

SECTIONS: tuple[Section, ...] = ("prefill", "decode")

DtypeName = Annotated[Literal["auto", "float32", "bfloat16", "float16"], DtypeSpelling]
KVDtypeName = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "fp8", "fp8_e5m2", "fp8_ds_mla"], DtypeSpelling
]


def option(default: Any, metavar: str, description: str, **field: Any) -> Any:
    return Field(default, title=metavar, description=description, **field)


class EngineOptions(Schema):
    """Set at the top level for both roles, or in a section for one. None leaves the choice to the engine."""

    block_size: Positive | None = option(None, "N", "Tokens in a KV block.")
    kv_cache_memory: Size | None = option(None, "SIZE", "KV memory of each rank, such as 10GiB.")
    kv_cache_dtype: KVDtypeName = option("auto", "TYPE", "auto, float32, bfloat16, float16 or fp8.")
    max_num_seqs: Positive | None = option(None, "N", "The most sequences in one step.")
    max_num_batched_tokens: Positive | None = option(None, "N", "The most tokens in one step.")
    enforce_eager: bool = option(False, "", "Use no CUDA graphs.")
    prefix_caching: bool = option(True, "", "Reuse the KV of prompt prefixes.")
    env: Variables = option({}, "", "Environment variables of the workers.")
    vllm_args: Arguments = option([], "ARG", "One more argument for `vllm serve`; repeat it for several.")


class RoleConfig(EngineOptions):
    instances: Count = option(1, "N", "Number of instances.")
    tp: Positive = option(1, "N", "Tensor-parallel ranks in an instance.")
    pp: Positive = option(1, "N", "Pipeline stages in an instance (vLLM).")
    dp: Positive = option(1, "N", "Data-parallel ranks in an instance.")
    gpus: GpuIds | None = option(None, "LIST", "GPUs set aside for the role.")
    kv_layout: Annotated[Literal["HND", "NHD"], Upper] | None = option(None, "HND|NHD", "KV layout (vLLM).")

    @classmethod
    def known_keys(cls) -> dict[str, str]:
        outside = {name: f"{name!r} at the top level" for name in DeploymentConfig.model_fields}
        spelled_out = {"tensor_parallel_size": "'tp'", "data_parallel_size": "'dp'", "pipeline_parallel_size": "'pp'"}
        return outside | spelled_out | super().known_keys()


class DeploymentConfig(EngineOptions):
    model: Text | None = option(None, "NAME", "A Hugging Face name, or a folder.")
    served_model_name: Text | None = option(None, "NAME", "The model's name in the API, if not --model.")
    dtype: DtypeName = option("auto", "TYPE", "auto, float32, bfloat16 or float16.")
    max_model_len: Positive | None = option(None, "N", "The most tokens in a prompt and its answer.")
    load_format: Annotated[Literal["auto", "dummy"], Lower] = option("auto", "auto|dummy", "dummy: random weights.")
    trust_remote_code: bool = option(False, "", "Let the model's own Python code run.")
    engine: Annotated[Literal["auto", "native", "vllm"], Lower] = option(
        "auto", "auto|native|vllm", "auto: the built-in engine where it can, else vLLM."
    )

    prefill: RoleConfig = Field(default_factory=lambda: RoleConfig())
    decode: RoleConfig = Field(default_factory=lambda: RoleConfig())
    expert_parallel: bool = option(False, "", "Split the experts over decode's data-parallel ranks.")
    colocated: bool = option(False, "", "The same instances, each doing both jobs: the baseline.")

    device: Annotated[Literal["auto", "cuda", "cpu"], Lower] = option("auto", "auto|cuda|cpu", "auto: GPUs, if any.")
    gpus: GpuIds | None = option(None, "LIST", "The GPUs to use, such as 0,1,4-7, or UUIDs.")
    num_gpus: Positive | None = option(None, "N", "Use N GPUs; a plan assumes that they exist.", le=16384)
    inventory: Path | None = option(None, "FILE", "Plan for the nodes that this file describes.")
    share_gpus: bool = option(False, "", "Let ranks share a GPU when there are too few.")
    gpu_memory_utilization: float = option(0.9, "FRACTION", "How much of each GPU's memory to use.", gt=0, le=1)
    address: Text | None = option(None, "HOST:PORT", "Join this running Ray cluster.")

    host: Text = option("127.0.0.1", "ADDRESS", "Where the API listens.")
    port: int = option(8192, "N", "The API's port.", ge=0, le=65535)
    api_key: Text | None = option(None, "KEY", "Clients must send this key. Also DISAGG_API_KEY.", repr=False)
    local_prefill_tokens: Count = option(0, "N", "Decode itself computes prompts of up to N uncached tokens.")
    max_queued_requests: Positive = option(1024, "N", "Requests beyond these get a 429.")
    drain_timeout: float = option(30.0, "SECONDS", "How long a stop waits for requests.", ge=0, allow_inf_nan=False)
    max_restarts: Count = option(5, "N", "How often a failed instance is restarted.")
    dashboard: bool = option(True, "", "Start Ray's dashboard.")

    vllm_command: Command = option("vllm", "COMMAND", "How to run vLLM, which may live in another environment.")
    kv_connector: Text = option("NixlConnector", "NAME", "vLLM's KV connector.")
    kv_buffer_device: Annotated[Literal["cuda", "cpu"], Lower] | None = option(
        None, "cuda|cpu", "Where vLLM's connector keeps its buffers."
    )

    def role(self, section: Section) -> RoleConfig:
        """The section, with the top level's engine options wherever it sets none. `env` and `vllm_args` add up."""
        own: RoleConfig = getattr(self, section)
        inherited = {name: getattr(self, name) for name in EngineOptions.model_fields.keys() - own.model_fields_set}
        combined = {"env": self.env | own.env, "vllm_args": self.vllm_args + own.vllm_args}
        return own.model_copy(update=inherited | combined)

    @classmethod
    def known_keys(cls) -> dict[str, str]:
        inside = {f"{s}_{name}": f"{name!r} under '{s}:'" for s in SECTIONS for name in RoleConfig.model_fields}
        either = {name: f"{name!r} under 'prefill:' or 'decode:'" for name in RoleConfig.model_fields}
        return inside | either | super().known_keys()

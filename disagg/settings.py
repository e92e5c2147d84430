"""The settings that the launcher gives to ranks and routers. It has already resolved every default."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Address = tuple[str, int]  # host, port
Dtype = Literal["float32", "bfloat16", "float16"]
KVDtype = Literal["float32", "bfloat16", "float16", "fp8"]
Collectives = Literal["nccl", "gloo"]
DrafterKind = Literal["ngram", "mtp", "eagle3", "draft"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
WeightsPlace = Literal["device", "host", "discarded"]

ADMIN_PREFIX = "/admin"  # the launcher's control endpoint has the trainers' routes under it
MAX_ADMIN_BODY_BYTES = 32 << 20  # an update lists every tensor, and a large MoE model has 100,000


class ReceivedFile(NamedTuple):
    """Tensors that a trainer has sent, as safetensors in an anonymous file that the node's agent keeps open."""

    path: str  # under /proc
    name: str
    digest: int


class Residency(NamedTuple):
    """Which of a rank's memory is on its device. The default is a rank that is awake."""

    weights: WeightsPlace = "device"
    has_kv_cache: bool = True


AWAKE = Residency()


class HostPoolFile(NamedTuple):
    """The memory of a host cache that several engines share: an anonymous file, which another process keeps open."""

    path: str  # under /proc
    name: str
    num_bytes: int
    max_bytes: int  # the size of the sparse file; the pool grows into it when engines are added


@dataclass(frozen=True)
class EngineSettings:
    """The same on every rank of an instance, except for `memory_fraction` and `host_pool`."""

    device: Literal["cuda", "cpu"]
    dtype: Dtype
    kv_cache_dtype: KVDtype
    max_model_len: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_bytes: int | None  # per rank; None takes what memory_fraction leaves (GPUs only)
    host_cache_bytes: int = 0  # this rank's share of the host cache
    host_pool: HostPoolFile | None = None  # without it, the rank has only its own share, for as long as it runs
    disk_cache: str | None = None  # a folder
    disk_cache_bytes: int = 0  # for all that is in that folder
    memory_fraction: float = 1.0  # this rank's share of the GPU's total memory
    tp: int = 1
    pp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    dual_batch_overlap: bool = False  # only with expert_parallel
    collectives: Collectives = "gloo"  # the library that the instance's ranks communicate through
    dummy_weights: bool = False
    quantization: Literal["fp8"] | None = None  # applied to a 16-bit checkpoint as it loads
    hf_overrides: str = ""  # only for the fingerprint, as the model's config already has them
    enforce_eager: bool = False
    enable_sleep_mode: bool = False  # on a GPU, weights and KV then come from CUDA's virtual memory API
    prefix_caching: bool = True
    max_loras: int = 0  # the LoRA adapters that one batch can mix; 0 turns them off
    max_lora_rank: int = 16
    speculate: DrafterKind | None = None
    target_gap_ms: float | None = None  # the inter-token latency target; None fills steps to max_num_batched_tokens
    catch_up_gap_ms: float | None = None  # a higher one, for steps in which the engine is behind with its prompts

    @property
    def engine_ranks(self) -> int:
        """The number of ranks that one scheduler leads: a TP group for each pipeline stage."""
        return self.tp * self.pp

    @property
    def can_sleep(self) -> bool:
        return self.enable_sleep_mode or self.device == "cpu"

    @property
    def world_size(self) -> int:
        return self.engine_ranks * self.dp


class WorkerAddresses(NamedTuple):
    """Where a rank listens."""

    control: Address  # for the router and the other ranks
    store: Address | None  # torch.distributed's, on the first rank of an instance that has several


@dataclass(frozen=True)
class RouterSettings:
    served_model_name: str
    max_model_len: int
    secret: str
    host: str = "127.0.0.1"
    port: int = 8192
    api_keys: tuple[str, ...] = ()  # each is a tenant; the first is the operator's
    admin_key: str | None = None  # for the routes that change what every client gets
    control_port: int | None = None  # the launcher's, on loopback; it carries those routes out
    control_token: str | None = None
    cache_epoch: str = ""  # part of every cache salt, so a new one resets the prefix cache in every tier
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None  # None if the key is in the certificate's file
    allowed_media_domains: tuple[str, ...] = ()  # lowercase host names or IP addresses, without brackets
    trust_remote_code: bool = False
    hf_overrides: str = "{}"  # as JSON
    chat_template: str | None = None  # its text; None takes the checkpoint's
    adapters: tuple[tuple[str, str], ...] = ()  # the name and the digest of each LoRA adapter
    local_prefill_tokens: int | None = None  # if either of these is set, it decides instead of the predicted cost
    local_prefill_backlog: int | None = None
    roles_share_hardware: bool = True  # prefill and decode take turns on the same GPUs or cores
    max_queued_requests: int = 2048
    tool_call_parser: str | None = None  # None detects it from the checkpoint
    reasoning_parser: str | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"  # for requests that name none
    otlp_traces_endpoint: str | None = None
    vllm_dtype: Dtype | None = None  # for /status, as vLLM does not report it; None if vLLM chooses

    @property
    def has_local_prefill_rules(self) -> bool:
        return self.local_prefill_tokens is not None or self.local_prefill_backlog is not None

"""Every option of a deployment, declared once: the YAML keys, the flags and their help all come from here.

`load_config` merges a file and flags into a DeploymentConfig.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from disagg.checkpoint.hub import absolute_location
from disagg.settings import DrafterKind, LogprobsMode
from launcher.config.access import ADMIN_KEY_VARIABLE, AbsolutePath, AdminKey, ApiKeys, keys_from_environment
from launcher.config.chat_template import ChatTemplateOption
from launcher.config.lora import LoraModules, LoraRank
from launcher.config.parsing import (
    Count,
    EnvVars,
    GpuIds,
    HostNames,
    JsonObject,
    Lowercase,
    NonEmptyStr,
    OtlpEndpoint,
    Overrides,
    Positive,
    Schema,
    ShellCommand,
    ShellWords,
    Size,
    SizeOrZero,
    Uppercase,
    normalize_key,
    option,
    read_mapping,
)
from launcher.config.vllm_options import FIT_TO_MEMORY, advice_for, translate_vllm_keys, vllm_flag_values
from topology.errors import Refused
from topology.plan import Section

SECTIONS: tuple[Section, ...] = ("prefill", "decode")
ADDITIVE_OPTIONS = {"env", "vllm_args"}
DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "fp8",
    "float8_e4m3fn": "fp8",
}


def _normalize_dtype(value: Any) -> str:
    name = str(value).strip().lower()
    return DTYPE_ALIASES.get(name, name)


def _check_quantization(value: Any) -> str:
    name = str(value).strip().lower()
    if name != "fp8":
        raise ValueError(
            f"should be fp8, not {value!r}. A quantized checkpoint needs no option. For another of vLLM's methods, "
            "end the command with `-- --quantization NAME`, or put that in vllm_args"
        )
    return name


def _auto_to_none(value: Any) -> Any:
    """`auto` becomes the default, None, but still counts as set, so that it overrides an earlier value."""
    return None if str(value).strip().lower() in FIT_TO_MEMORY else value


ContextLength = Annotated[Positive | None, BeforeValidator(_auto_to_none)]
QuantizationName = Annotated[Literal["fp8"], BeforeValidator(_check_quantization)]
DtypeName = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_normalize_dtype)]
KVDtypeName = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "fp8", "fp8_e5m2", "fp8_ds_mla"],
    BeforeValidator(_normalize_dtype),
]


class EngineOptions(Schema):
    """Set at the top level for both roles, or in a section for one. None leaves the choice to the engine."""

    block_size: Positive | None = option(None, "N", "Tokens per KV cache block.")
    kv_cache_memory: Size | None = option(None, "SIZE", "KV cache size per rank, such as 10GiB.")
    kv_cache_dtype: KVDtypeName = option("auto", "TYPE", "auto, float32, bfloat16, float16 or fp8.")
    max_num_seqs: Positive | None = option(None, "N", "Maximum number of sequences in a batch.")
    max_num_batched_tokens: Positive | None = option(None, "N", "Maximum number of tokens in a batch.")
    target_gap_ms: float | None = option(
        None, "MS", "Inter-token latency target for an engine that also runs prefills.", ge=0, allow_inf_nan=False
    )
    speculate: Annotated[DrafterKind, Lowercase] | None = option(
        None, "ngram|mtp|eagle3|draft", "Speculative decoding. eagle3 and draft need --draft-model."
    )
    host_cache_memory: SizeOrZero | None = option(
        None, "SIZE", "Each rank's share of its node's prefix cache in host memory, such as 64GiB. 0 turns it off."
    )
    disk_cache: AbsolutePath | None = option(None, "DIR", "A folder for a prefix cache that outlives the deployment.")
    disk_cache_size: Size | None = option(None, "SIZE", "The most that --disk-cache holds. 100GiB by default.")
    dual_batch_overlap: bool = option(
        False, "", "With --expert-parallel, overlap one half-batch's compute with the other's communication."
    )
    collectives: Annotated[Literal["auto", "nccl", "gloo"], Lowercase] = option(
        "auto", "auto|nccl|gloo", "How an instance's ranks communicate. auto: NCCL, or gloo on the CPU or a shared GPU."
    )
    enforce_eager: bool = option(False, "", "Disable CUDA graphs.")
    enable_sleep_mode: bool = option(False, "", "On GPUs, allocate memory so that `disagg sleep` can give it back.")
    prefix_caching: bool = option(True, "", "Reuse the KV cache of shared prompt prefixes.")
    env: EnvVars = option({}, "", "Environment variables of the workers.")
    vllm_args: ShellWords = option([], "ARG", "An extra argument for `vllm serve`. Repeat it for several.")


class RoleConfig(EngineOptions):
    """The `prefill:` or `decode:` section."""

    instances: Count = option(1, "N", "Number of instances.")
    min_instances: Positive = option(1, "N", "Minimum number of instances with --autoscale.")
    max_instances: Positive | None = option(None, "N", "Maximum number of instances with --autoscale.")
    tp: Positive = option(1, "N", "Tensor-parallel size of each instance.")
    pp: Positive = option(1, "N", "Pipeline-parallel size of each instance.")
    dp: Positive = option(1, "N", "Data-parallel size of each instance.")
    gpus: GpuIds | None = option(None, "LIST", "GPUs reserved for this role.")
    kv_layout: Annotated[Literal["HND", "NHD"], Uppercase] | None = option(None, "HND|NHD", "KV layout (vLLM).")

    @property
    def world_size(self) -> int:
        """The number of ranks in one instance."""
        return self.tp * self.dp * self.pp

    @classmethod
    def key_suggestions(cls) -> dict[str, str]:
        top_level = {name: f"{name!r} at the top level" for name in DeploymentConfig.model_fields}
        vllm_names = {"tensor_parallel_size": "'tp'", "data_parallel_size": "'dp'", "pipeline_parallel_size": "'pp'"}
        return top_level | vllm_names | super().key_suggestions()


class DeploymentConfig(EngineOptions):
    model: NonEmptyStr | None = option(None, "NAME", "A Hugging Face name, or a folder.")
    revision: NonEmptyStr | None = option(None, "REF", "A hub model's branch, tag or commit.")
    draft_model: Annotated[NonEmptyStr, AfterValidator(absolute_location)] | None = option(
        None, "NAME", "The EAGLE-3 layer or the smaller model that drafts: a Hugging Face name, or a folder."
    )
    served_model_name: NonEmptyStr | None = option(None, "NAME", "The model's name in the API, if not --model.")
    dtype: DtypeName = option("auto", "TYPE", "auto, float32, bfloat16 or float16.")
    quantization: QuantizationName | None = option(None, "fp8", "Quantize a 16-bit checkpoint as it loads.")
    max_model_len: ContextLength = option(None, "N", "Context length: prompt plus output tokens.")
    load_format: Annotated[Literal["auto", "dummy"], Lowercase] = option("auto", "auto|dummy", "dummy: random weights.")
    trust_remote_code: bool = option(False, "", "Allow Python code from the model's repository to run.")
    hf_overrides: JsonObject | None = option(None, "JSON", "Values that replace those in the model's config.json.")
    rope_scaling: JsonObject | None = option(None, "JSON", "Replaces the model's RoPE scaling, for a longer context.")
    chat_template: ChatTemplateOption | None = option(None, "FILE", "A Jinja template that replaces the model's.")
    lora_modules: LoraModules = option([], "NAME=PATH", "Serve this PEFT adapter as NAME. Repeat it for several.")
    max_loras: Positive | None = option(None, "N", "The adapters that one batch can mix: 8, if there are any.", le=64)
    max_lora_rank: LoraRank | None = option(None, "N", "The largest rank of an adapter: that of those at the launch.")
    engine: Annotated[Literal["auto", "native", "vllm"], Lowercase] = option(
        "auto", "auto|native|vllm", "auto: the built-in engine if it supports the config, otherwise vLLM."
    )

    prefill: RoleConfig = Field(default_factory=lambda: RoleConfig())
    decode: RoleConfig = Field(default_factory=lambda: RoleConfig())
    expert_parallel: bool = option(False, "", "Shard the experts over an instance's data-parallel ranks.")
    colocated: bool = option(False, "", "No disaggregation: every instance runs both prefill and decode.")
    autoscale: bool = option(False, "", "Scale each role's number of instances with the load.")
    autoscale_queued_tokens: Positive | None = option(
        None, "N", "Add a prefill instance once each has this many prompt tokens queued."
    )
    autoscale_down_delay: float = option(
        40.0, "SECONDS", "How long an instance must be spare before it is removed.", ge=1, le=86400
    )

    device: Annotated[Literal["auto", "cuda", "cpu"], Lowercase] = option(
        "auto", "auto|cuda|cpu", "auto: GPUs, if any."
    )
    gpus: GpuIds | None = option(None, "LIST", "The GPUs to use, such as 0,1,4-7, or UUIDs.")
    num_gpus: Positive | None = option(None, "N", "Use N GPUs. `plan` assumes that they exist.", le=16384)
    gpu_memory: Size | None = option(None, "SIZE", "Plan for GPUs with this much memory, such as 80GiB.")
    inventory: Path | None = option(None, "FILE", "Plan for the nodes that this file describes.")
    share_gpus: bool = option(False, "", "Let ranks share a GPU when there are too few.")
    gpu_memory_utilization: float = option(0.9, "FRACTION", "Fraction of each GPU's memory to use.", gt=0, le=1)
    address: NonEmptyStr | None = option(None, "HOST:PORT", "Join this running Ray cluster.")

    host: NonEmptyStr = option("127.0.0.1", "ADDRESS", "The address that the API listens on.")
    port: int = option(8192, "N", "The API's port.", ge=0, le=65535)
    routers: Positive = option(1, "N", "Number of router processes that share the port.", le=64)
    api_key: ApiKeys = option(
        [], "KEY", "Clients must send this key. Repeat it for several tenants. Also DISAGG_API_KEY.", repr=False
    )
    require_api_key: bool = option(False, "", "Refuse to serve with no key, such as when DISAGG_API_KEY is not set.")
    admin_key: AdminKey | None = option(
        None, "KEY", "The key for trainers' routes, such as /pause. Also DISAGG_ADMIN_KEY.", repr=False
    )
    ssl_certfile: AbsolutePath | None = option(None, "FILE", "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: AbsolutePath | None = option(None, "FILE", "Its private key, if that is not in --ssl-certfile.")
    allowed_media_domains: HostNames = option(
        [], "HOST", "Requests may name images on this host. Repeat it for several."
    )
    local_prefill_tokens: Count | None = option(None, "N", "Prefill on decode if at most N prompt tokens are uncached.")
    local_prefill_backlog: Count | None = option(None, "N", "Prefill on decode while prefill has over N tokens queued.")
    tool_call_parser: NonEmptyStr | None = option(None, "NAME", "The model's syntax for tool calls, if not detected.")
    reasoning_parser: NonEmptyStr | None = option(None, "NAME", "The model's syntax for reasoning, if not detected.")
    logprobs_mode: Annotated[LogprobsMode, Lowercase] = option(
        "raw_logprobs", "MODE", "processed_logprobs are those of the distribution that was sampled. Or *_logits."
    )
    trainer_vllm_version: str | None = option(
        None, "X.Y", "The version of vLLM that a trainer sends weights with.", pattern=r"^\d+\.\d+(\.|$)"
    )
    max_queued_requests: Positive = option(2048, "N", "Requests beyond this number get a 429.")
    otlp_traces_endpoint: OtlpEndpoint | None = option(None, "URL", "Send each request's trace to this collector.")
    drain_timeout: float = option(30.0, "SECONDS", "How long to wait for requests to end.", ge=0, allow_inf_nan=False)
    version_timeout: float | None = option(
        None, "SECONDS", "How long new weights wait for the old ones' requests.", ge=0, allow_inf_nan=False
    )
    start_timeout: Positive = option(300, "SECONDS", "How long a start or a download may make no progress.")
    max_restarts: Count = option(5, "N", "Maximum consecutive restarts of a failing instance.")
    dashboard: bool = option(True, "", "Start Ray's dashboard.")

    vllm_command: ShellCommand = option("vllm", "COMMAND", "How to run vLLM, which may live in another environment.")
    kv_connector: NonEmptyStr = option("NixlConnector", "NAME", "vLLM's KV connector.")
    kv_buffer_device: Annotated[Literal["cuda", "cpu"], Lowercase] | None = option(
        None, "cuda|cpu", "Where vLLM's connector keeps its buffers."
    )

    def role(self, section: Section) -> RoleConfig:
        """The section, with the top level's engine options wherever it sets none. `env` and `vllm_args` merge."""
        own: RoleConfig = getattr(self, section)
        unset = EngineOptions.model_fields.keys() - own.model_fields_set
        inherited = {name: getattr(self, name) for name in unset}
        combined = {"env": self.env | own.env, "vllm_args": self.vllm_args + own.vllm_args}
        return own.model_copy(update=inherited | combined)

    @property
    def version_seconds(self) -> float:
        """A request cannot move to other weights, so by default it gets far longer than one that a drain can move."""
        if self.version_timeout is not None:
            return self.version_timeout
        return max(10 * self.drain_timeout, 300)

    @property
    def has_dummy_weights(self) -> bool:
        vllm_formats = [vllm_flag_values(self.role(section).vllm_args).get("--load-format") for section in SECTIONS]
        return "dummy" in (self.load_format, *vllm_formats)

    @classmethod
    def translate_keys(cls, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """A key with no value counts as absent, except that an empty api_key or ssl_certfile is refused."""
        guards = ("apikey", "sslcertfile")
        empty = {key: "" for key, value in data.items() if value is None and normalize_key(key) in guards}
        return translate_vllm_keys({**data, **empty})

    @classmethod
    def explain_unknown_key(cls, key: object) -> str:
        advice = advice_for(key, "give it as a flag under 'vllm_args', which makes vLLM the engine")
        return f"it is vLLM's: {advice}" if advice else super().explain_unknown_key(key)

    @classmethod
    def key_suggestions(cls) -> dict[str, str]:
        names = RoleConfig.model_fields
        like_flags = {f"{section}_{name}": f"{name!r} under '{section}:'" for section in SECTIONS for name in names}
        without_section = {name: f"{name!r} under 'prefill:' or 'decode:'" for name in names}
        return like_flags | without_section | super().key_suggestions()


def load_config(path: Path | None, overrides: Overrides) -> DeploymentConfig:
    return with_flags(read_config(path), overrides)


def read_config(path: Path | None) -> DeploymentConfig:
    """Reads the file without checking combinations of options. Call it only once, as the file may be a pipe."""
    return DeploymentConfig.from_data(read_mapping(path), path) if path else DeploymentConfig()


def with_flags(from_file: DeploymentConfig, overrides: Overrides) -> DeploymentConfig:
    """Flags win over DISAGG_API_KEY and DISAGG_ADMIN_KEY, which win over the file."""
    if "admin_key" not in overrides and (keys := keys_from_environment(ADMIN_KEY_VARIABLE)):
        overrides = {**overrides, "admin_key": keys}
    if "api_key" not in overrides and (keys := keys_from_environment()):
        overrides = {**overrides, "api_key": keys}
    return override(from_file, overrides)


def override(config: DeploymentConfig, overrides: Overrides) -> DeploymentConfig:
    """A copy of the config with the overrides applied. `env` and `vllm_args` are merged; other values are replaced."""
    merged = given_options(config, overrides)
    return _checked(merged, given=merged)


def given_options(from_file: DeploymentConfig, overrides: Overrides) -> dict[str, Any]:
    """Only the options that the file or the flags set explicitly."""
    return _overlay(_explicit_options(from_file), _explicit_options(DeploymentConfig.from_flags(overrides)))


def amend(config: DeploymentConfig, options: Overrides, unset: Iterable[str] = ()) -> DeploymentConfig:
    """Like `override`, but `env` and `vllm_args` are replaced too, so the same options can be applied twice.

    The keys in `unset`, and those whose value is None, first go back to their defaults.
    """
    old = _explicit_options(config)
    for key in (*unset, *(name for name, value in options.items() if value is None)):
        _remove_option(old, key)
    new = _explicit_options(DeploymentConfig.from_flags(options))
    for old_level, new_level in [(old, new), *((old.get(each, {}), new.get(each, {})) for each in SECTIONS)]:
        for name in new_level.keys() & ADDITIVE_OPTIONS:
            old_level.pop(name, None)
    return _checked(_overlay(old, new), given=new)


def _remove_option(options: dict[str, Any], key: str) -> None:
    """A key such as decode.block_size resets one section. A key such as block_size resets both, and the top level."""
    section, _, name = key.replace("-", "_").rpartition(".")
    if section in SECTIONS and name in RoleConfig.model_fields:
        levels = [options.get(section, {})]
    elif not section and name in DeploymentConfig.model_fields and name not in SECTIONS:
        levels = [options, *(options.get(each, {}) for each in SECTIONS if name in EngineOptions.model_fields)]
    else:
        raise Refused(f"--unset takes a key of the config file, such as max_model_len or decode.tp, not {key!r}.")
    for level in levels:
        level.pop(name, None)


def _overlay(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    if "gpus" in new or "num_gpus" in new:  # both choose the GPUs, so either one replaces both
        old = {name: value for name, value in old.items() if name not in ("gpus", "num_gpus")}
    merged = _merge(old, new)

    # An engine option that is overridden at the top level also replaces the sections' own values.
    replaced = (new.keys() & EngineOptions.model_fields.keys()) - ADDITIVE_OPTIONS
    for section in SECTIONS:
        if section in merged:
            kept = {name: value for name, value in old.get(section, {}).items() if name not in replaced}
            merged[section] = _merge(kept, new.get(section, {}))
    return merged


def _checked(options: dict[str, Any], given: dict[str, Any]) -> DeploymentConfig:
    """Validates the options. With --autoscale, an instance count that is not in `given` is clamped to its bounds."""
    config = DeploymentConfig.model_validate(options)
    for section in SECTIONS:
        role = config.role(section)
        bounded = max(role.min_instances, min(role.instances, role.max_instances or role.instances))
        if config.autoscale and bounded != role.instances and "instances" not in given.get(section, {}):
            options = options | {section: options.get(section, {}) | {"instances": bounded}}
            config = DeploymentConfig.model_validate(options)
    _check_combination(config)
    return config


def config_to_yaml(config: DeploymentConfig) -> str:
    """The options that were set, as a file that load_config reads back."""
    return yaml.safe_dump(_explicit_options(config), sort_keys=False)


def _explicit_options(config: DeploymentConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True)


def _merge(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = old | new
    if "env" in old:
        merged["env"] = old["env"] | new.get("env", {})
    if "vllm_args" in old:
        merged["vllm_args"] = old["vllm_args"] + new.get("vllm_args", [])
    return merged


def _check_combination(config: DeploymentConfig) -> None:
    """The rules that involve several options. A file alone may break them, as long as the flags fix that."""
    counts = (config.prefill.instances, config.decode.instances)
    enough_instances = any(counts) if config.colocated else all(counts)
    if not enough_instances:
        raise Refused("--prefill-instances and --decode-instances must be at least 1; with --colocated, one may be 0.")
    if config.decode.pp > 1:
        raise Refused("Only prefill has pipeline parallelism (pp); for decode, raise --decode-tp.")
    prefill = config.role("prefill")
    if config.colocated and prefill.instances and prefill.pp > 1 and prefill.target_gap_ms:
        raise Refused("--target-gap-ms cannot be met by instances that decode through --prefill-pp. Leave one out.")
    _check_overlap(config)
    draft_network(config)
    for flag, is_given in (
        ("--hf-overrides", config.hf_overrides or config.rope_scaling),
        ("--chat-template", config.chat_template),
    ):
        passed_on = (name for section in SECTIONS for name in vllm_flag_values(config.role(section).vllm_args))
        if is_given and any(name.partition(".")[0] == flag for name in passed_on):
            raise Refused(f"{flag} in vllm_args would replace the one that disagg gives to vLLM. Keep only one.")
    if config.admin_key in config.api_key:
        raise Refused("--admin-key is also an API key. It changes what every client gets, so it must be another.")
    if config.inventory and config.address:
        raise Refused("--inventory and --address both say what hardware there is; give one.")
    if config.autoscale and config.colocated:
        raise Refused("--autoscale balances prefill and decode, and --colocated has neither. Leave one of them out.")
    check_bounds(config)


def draft_network(config: DeploymentConfig) -> DrafterKind | None:
    """The kind of drafter with weights that a role uses, if any. Both roles load it, as its KV is handed off."""
    kinds = sorted({kind for each in SECTIONS if (kind := config.role(each).speculate) and kind != "ngram"})
    if len(kinds) > 1:
        raise Refused(f"Prefill and decode must not speculate with both {' and '.join(kinds)}. Choose one.")
    kind = kinds[0] if kinds else None
    if kind in ("eagle3", "draft") and not config.draft_model:
        raise Refused(f"--speculate {kind} needs --draft-model.")
    if config.draft_model and kind not in ("eagle3", "draft"):
        raise Refused("--draft-model needs --speculate eagle3 or --speculate draft.")
    return kind


def _check_overlap(config: DeploymentConfig) -> None:
    """At the top level, dual_batch_overlap needs some role to shard its experts. In a section, it needs that role."""
    sharding = [section for section in SECTIONS if config.expert_parallel and config.role(section).dp > 1]
    missing = [f"--{each}-dp" for each in SECTIONS if getattr(config, each).dual_batch_overlap and each not in sharding]
    if config.dual_batch_overlap and not sharding:
        missing = ["--prefill-dp or --decode-dp"]
    if missing:
        raise Refused(
            f"--dual-batch-overlap overlaps expert communication with compute, so it needs --expert-parallel, and "
            f"{missing[0]} above 1."
        )


def check_bounds(config: DeploymentConfig) -> None:
    if not config.autoscale:
        return
    for section in SECTIONS:
        role = config.role(section)
        least, most = role.min_instances, role.max_instances
        if most is None:
            raise Refused("--autoscale needs --prefill-max-instances and --decode-max-instances.")
        if least > most:
            raise Refused(f"--{section}-min-instances {least} exceeds --{section}-max-instances {most}.")
        if not least <= role.instances <= most:
            raise Refused(
                f"--{section}-instances {role.instances} is outside the bounds of --autoscale, {least} to {most}. "
                f"Change --{section}-min-instances or --{section}-max-instances."
            )

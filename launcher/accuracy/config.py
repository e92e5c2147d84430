"""The options of `disagg accuracy`, and two vLLM formats that it reads: GSM8K eval files, and the environment variables
of run_accuracy_test.sh. Both may hold `vllm serve` arguments, which are translated to our options.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from launcher.config.deployment import DeploymentConfig, load_config, override
from launcher.config.parsing import (
    Count,
    EnvVars,
    KeyPath,
    Lowercase,
    NonEmptyStr,
    Overrides,
    Positive,
    PositiveNumber,
    Schema,
    ShellWords,
    Uppercase,
    flag_name,
    normalize_key,
    option,
)
from launcher.config.vllm_options import SHORT_FLAGS
from launcher.planning.vllm_planner import find_vllm
from topology.errors import Refused

Score = Annotated[float, Field(ge=0, le=1)]
KvLayoutName = Annotated[Literal["HND", "NHD"], Uppercase]

GSM8K_TEST_ROWS = 1319
CROSS_LAYERS_CONFIG = json.dumps({"kv_connector_extra_config": {"enable_cross_layers_blocks": "True"}})

# vLLM's boolean flags, and our option for each.
VLLM_SWITCHES = {
    "enforce-eager": "enforce_eager",
    "trust-remote-code": "trust_remote_code",
    "enable-prefix-caching": "prefix_caching",
    "enable-expert-parallel": "expert_parallel",
}
# vLLM flags that we also have, with a regex of the values that we accept. Other values, such as 32K, go to vLLM as is.
VLLM_VALUE_FLAGS = {
    "max-model-len": r"[0-9]+",
    "max-num-batched-tokens": r"[0-9]+",
    "kv-cache-dtype": r"auto|bfloat16|float16|fp8|fp8_e4m3|fp8_e5m2|fp8_ds_mla",
    "load-format": r"auto|dummy",
    **dict.fromkeys(("dtype", "max-num-seqs", "block-size", "gpu-memory-utilization", "served-model-name"), r".*"),
    **dict.fromkeys(("tensor-parallel-size", "data-parallel-size", "pipeline-parallel-size"), r".*"),
}


class Gsm8kOptions(Schema):
    """Which questions a GSM8K run asks, and what score it must reach. An eval file sets these for its run."""

    scoring: Annotated[Literal["lm-eval", "vllm"], Lowercase] = option(
        "lm-eval", "lm-eval|vllm", "lm-eval's strict match, or the scoring of vLLM's eval files."
    )
    expected: Score | None = option(None, "SCORE", "The expected score, from 0 to 1.")
    tolerance: Score | None = option(None, "SCORE", "Allowed error in the score: 0.05 for lm-eval, 0.08 for vllm.")
    num_questions: Positive = option(GSM8K_TEST_ROWS, "N", "Ask the first N test questions.")
    num_fewshot: Count = option(5, "N", "Few-shot examples before each question.")
    # at least 2, since the first token is generated without any KV transfer
    max_tokens: int = option(256, "N", "Maximum output tokens per answer.", ge=2)


class AccuracyOptions(Schema):
    """The options that apply to all runs."""

    parity: bool = option(False, "", "Instead of GSM8K, compare logprobs with and without the KV transfer.")
    parity_tolerance: PositiveNumber = option(1.0, "FACTOR", "Multiplies the tolerances of --parity.")
    url: NonEmptyStr | None = option(None, "URL", "Check this running deployment instead of launching one.")
    data: Path | None = option(None, "DIR", "A folder with GSM8K's train.jsonl and test.jsonl; otherwise downloaded.")
    concurrency: Positive = option(100, "N", "Concurrent GSM8K requests.")
    timeout: PositiveNumber = option(3600, "SECONDS", "How long a request may take.")
    output: Path | None = option(None, "FILE", "Write the report, with every answer, as JSON.")
    junit: Path | None = option(None, "FILE", "Write the checks as JUnit XML.")
    dry_run: bool = option(False, "", "Print each run's plan, and start nothing.")
    script_variables: bool = option(False, "", "Read the variables of vLLM's run_accuracy_test.sh.")
    attention_backend: NonEmptyStr | None = option(None, "NAME", "With --script-variables: vLLM's attention back end.")
    enable_cross_layers: bool = option(False, "", "With --script-variables: vLLM's cross-layer KV blocks.")


class VllmParallelSizes(Schema):
    tensor_parallel_size: Positive = 1
    data_parallel_size: Positive = 1
    pipeline_parallel_size: Positive = 1

    def role_options(self) -> dict[str, Any]:
        """Gives each role as many GPUs as the single server had. Prefill folds DP into TP, and decode folds PP."""
        return {
            "prefill": {"tp": self.tensor_parallel_size * self.data_parallel_size, "pp": self.pipeline_parallel_size},
            "decode": {"tp": self.tensor_parallel_size * self.pipeline_parallel_size, "dp": self.data_parallel_size},
        }


def translate_serve_args(arguments: Sequence[str], source: str) -> dict[str, Any]:
    """Translates `vllm serve` arguments to our options. Those with no equivalent go to `vllm_args`, in order."""
    options: dict[str, Any] = {}
    untranslated = []
    words = iter(arguments)
    for word in words:
        flag, equals_sign, value = word.partition("=")
        flag = SHORT_FLAGS.get(flag, flag)
        name = flag[2:].replace("_", "-") if flag.startswith("--") else ""
        switch = VLLM_SWITCHES.get(name.removeprefix("no-"))
        if switch and not equals_sign:
            options[switch] = not name.startswith("no-")
        elif name in VLLM_VALUE_FLAGS:
            if not equals_sign:
                value = next(words, "")
            if not value or value.startswith("--"):
                raise Refused(f"{source}: {flag} needs a value.")
            if re.fullmatch(VLLM_VALUE_FLAGS[name], value):
                options[name.replace("-", "_")] = value
            else:
                untranslated += [flag, value]
        else:
            untranslated.append(word)

    def name_key(path: KeyPath) -> str:
        return f"{source}: {flag_name(path)}"

    sizes = {name: options.pop(name) for name in VllmParallelSizes.model_fields if name in options}
    if sizes:
        options |= VllmParallelSizes.validate_or_refuse(sizes, name_key).role_options()
    DeploymentConfig.validate_or_refuse(options, name_key)  # checked here, so that an error names the source
    if untranslated:
        options["vllm_args"] = untranslated
    return options


def _replace_no_break_spaces(value: Any) -> Any:
    """Arguments copied from a web page come with no-break spaces, at which a shell does not split."""
    return value.replace("\N{NO-BREAK SPACE}", " ") if isinstance(value, str) else value


class EvalFile(Schema):
    """One of vLLM's GSM8K eval files: a model, how to serve it, and the score that it must reach."""

    model_name: NonEmptyStr
    accuracy_threshold: Score
    num_questions: Positive | None = None
    num_fewshot: Count | None = None
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    tolerance: Score | None = None
    max_model_len: Positive | None = None
    server_args: Annotated[ShellWords, BeforeValidator(_replace_no_break_spaces)] = Field(default_factory=list)
    env: EnvVars = Field(default_factory=dict)
    startup_max_wait_seconds: float | None = None  # accepted but ignored: a launch has no timeout

    @staticmethod
    def recognizes(content: Mapping[str, Any]) -> bool:
        """Tells an eval file from a deployment's config, which has neither of these keys."""
        return any(normalize_key(key) in ("modelname", "accuracythreshold") for key in content)

    def deployment_options(self, path: Path) -> dict[str, Any]:
        own = self.model_dump(include={"max_model_len", "env"}, exclude_defaults=True)
        return {"model": self.model_name, **own, **translate_serve_args(self.server_args, f"{path}: server_args")}

    def gsm8k_options(self) -> dict[str, Any]:
        own = self.model_dump(include=set(Gsm8kOptions.model_fields), exclude_none=True)
        return {"scoring": "vllm", "expected": self.accuracy_threshold, **own}


class ScriptVariables(Schema):
    """The environment variables of vLLM's run_accuracy_test.sh. Each field is read from its upper-case name."""

    model_names: str = "Qwen/Qwen3-0.6B"
    num_prefill_instances: Positive = 1
    num_decode_instances: Positive = 1
    prefiller_tp_size: Positive = 1
    prefiller_pp_size: Positive = 1
    decoder_tp_size: Positive = 1
    dp_ep: bool = False
    gpu_memory_utilization: float = Field(0.2, gt=0, le=1)
    prefill_block_size: Positive = 128
    decode_block_size: Positive = 128
    prefiller_kv_layout: KvLayoutName = "HND"
    decoder_kv_layout: KvLayoutName = "HND"
    kv_connector: str = "NixlConnector"
    enforce_eager: bool = True
    enable_hma_flag: bool = False
    vllm_serve_extra_args: str = ""

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Self:
        """An empty variable counts as unset, as in the shell."""
        values = {name: environ.get(name.upper(), "").strip() for name in cls.model_fields}
        given = {name: value for name, value in values.items() if value}
        return cls.validate_or_refuse(given, lambda path: str(path[0]).upper())

    def to_config(self, flags: Overrides, options: AccuracyOptions) -> tuple[DeploymentConfig, str]:
        """Returns the config with `flags` applied, and why its engine was chosen ("" if the planner will choose)."""
        words = [word.strip() for word in self.vllm_serve_extra_args.split(",") if word.strip()]
        extra_options = translate_serve_args(words, "VLLM_SERVE_EXTRA_ARGS")
        vllm_args = self._vllm_only_args(options, extra_options.pop("vllm_args", []))
        config = override(load_config(None, self._deployment_options()), extra_options)

        vllm_only = [*self._vllm_only_variables(), *vllm_args]
        engine, reason = _choose_script_engine(override(config, flags), vllm_only, options.dry_run)
        if engine == "vllm":
            # Only vLLM needs this flag: the built-in engine's hybrid KV cache manager is always on.
            hybrid = ["--no-disable-hybrid-kv-cache-manager"] if self.enable_hma_flag else []
            vllm_options = {
                "prefill": {"kv_layout": self.prefiller_kv_layout},
                "decode": {"kv_layout": self.decoder_kv_layout},
                "vllm_args": hybrid + [word for arguments in vllm_args.values() for word in arguments],
            }
            config = override(config, vllm_options)
        return override(config, {**flags, "engine": engine}), reason

    def _deployment_options(self) -> dict[str, Any]:
        prefill = {"instances": self.num_prefill_instances, "tp": self.prefiller_tp_size, "pp": self.prefiller_pp_size}
        decode_parallelism = "dp" if self.dp_ep else "tp"
        decode = {"instances": self.num_decode_instances, decode_parallelism: self.decoder_tp_size}
        return {
            "prefill": prefill | {"block_size": self.prefill_block_size},
            "decode": decode | {"block_size": self.decode_block_size},
            "expert_parallel": self.dp_ep,
            **self.model_dump(include={"gpu_memory_utilization", "kv_connector", "enforce_eager"}),
        }

    def _vllm_only_args(self, options: AccuracyOptions, untranslated: list[str]) -> dict[str, list[str]]:
        """Arguments for `vllm serve`, keyed by the flag or variable that asked for them, for use in messages."""
        arguments = {}
        if options.attention_backend:
            arguments["--attention-backend"] = ["--attention-backend", options.attention_backend]
        if options.enable_cross_layers:
            arguments["--enable-cross-layers"] = ["--kv-transfer-config", CROSS_LAYERS_CONFIG]
        if untranslated:
            first_flag = untranslated[0].partition("=")[0]
            arguments[f"{first_flag} in VLLM_SERVE_EXTRA_ARGS"] = untranslated
        return arguments

    def _vllm_only_variables(self) -> list[str]:
        """The variables whose non-default values need vLLM. The built-in engine has only HND and its own connector."""
        names = {"prefiller_kv_layout", "decoder_kv_layout", "kv_connector"}
        changed = self.model_dump(include=names, exclude_defaults=True)
        return [f"{name.upper()}={value}" for name, value in changed.items()]


def _choose_script_engine(config: DeploymentConfig, vllm_only: list[str], dry_run: bool) -> tuple[str, str]:
    """Returns the engine and the reason. Prefers vLLM if installed. `vllm_only` lists the settings that need it."""
    unsupported = ", ".join(vllm_only)
    installed = find_vllm(config.vllm_command)
    if config.engine == "native" and unsupported:
        raise Refused(f"The built-in engine cannot honour {unsupported}. Remove that, or use --engine vllm.")
    if config.engine != "auto":
        return config.engine, f"--engine {config.engine} was given"
    if "vllm_command" in config.model_fields_set:
        return "vllm", "--vllm-command was given"
    if installed and "engine" not in config.model_fields_set:
        return "vllm", "vLLM is installed"
    if not unsupported:
        return "auto", ""
    if not installed and not dry_run:
        raise Refused(
            f"The built-in engine cannot honour {unsupported}, and vLLM is not installed. "
            "Remove that, install vLLM (pip install vllm), or point --vllm-command at it."
        )
    return "vllm", f"the built-in engine cannot honour {unsupported}"

"""Turns the command line into a list of eval runs, one per file and model, and executes them in order."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.accuracy.config import AccuracyOptions, EvalFile, Gsm8kOptions, ScriptVariables
from launcher.accuracy.gsm8k import Gsm8kDataset, check_gsm8k, load_dataset, passing_range
from launcher.accuracy.parity import check_parity
from launcher.accuracy.report import EvalResult
from launcher.api_client import connect, run_requests
from launcher.config.deployment import DeploymentConfig, load_config, override, with_flags
from launcher.config.parsing import Overrides, flag_name, read_mapping
from launcher.endpoint import Endpoint
from launcher.errors import Failed
from launcher.harness import ServerUnderTest, base_url, refuse_launch_options
from launcher.planning import ResolvedConfig
from launcher.text import note
from topology.errors import Refused


@dataclass(frozen=True)
class EvalRun:
    name: str
    server: ServerUnderTest
    gsm8k: Gsm8kOptions
    engine_reason: str = ""  # set if --script-variables chose the engine, rather than the planner

    def with_engine_reason(self, resolved: ResolvedConfig) -> ResolvedConfig:
        return replace(resolved, engine_reason=self.engine_reason or resolved.engine_reason)


def list_runs(
    files: Sequence[Path], overrides: Overrides, gsm8k_flags: Overrides, options: AccuracyOptions
) -> list[EvalRun]:
    """One run per file and model. Flags take precedence over files and environment variables."""
    _refuse_conflicts(files, overrides, gsm8k_flags, options)
    url = base_url(options.url) if options.url else None
    runs = []
    if options.script_variables:
        variables = ScriptVariables.from_environment(os.environ)
        config, engine_reason = variables.to_config(overrides, options)
        for name in _split_models(overrides.get("model") or variables.model_names):
            server = ServerUnderTest(override(config, {"model": name}), url, "api_key" in overrides)
            runs.append(EvalRun(name, server, Gsm8kOptions.from_flags(gsm8k_flags), engine_reason))
        return runs

    models = [None] if overrides.get("model") is None else _split_models(overrides["model"])
    paths: Sequence[Path | None] = files if files else [None]
    for path in paths:
        content = read_mapping(path) if path else {}
        for model in models:
            config, gsm8k_keys = _load_run(path, content, {**overrides, "model": model})
            server = ServerUnderTest(config, url, "api_key" in overrides)
            name = f"{path} ({model})" if path and model else str(path or model or url or "")
            runs.append(EvalRun(name, server, Gsm8kOptions.from_flags({**gsm8k_keys, **gsm8k_flags})))
    return runs


def _split_models(names: str) -> list[str]:
    """Splits at commas and white space, unless the whole text names a folder."""
    if os.path.isdir(os.path.expanduser(names)):
        return [names]
    return names.replace(",", " ").split() or [""]  # an empty name makes config validation report the error


def _load_run(path: Path | None, content: Overrides, overrides: Overrides) -> tuple[DeploymentConfig, Overrides]:
    """Loads a deployment config or a vLLM eval file. Returns the config with flags applied, and any GSM8K options."""
    if path is None or not EvalFile.recognizes(content):
        return with_flags(DeploymentConfig.from_data(content, path), overrides), {}
    eval_file = EvalFile.from_data(content, path)
    return override(load_config(None, eval_file.deployment_options(path)), overrides), eval_file.gsm8k_options()


def _refuse_conflicts(
    files: Sequence[Path], overrides: Overrides, gsm8k_flags: Overrides, options: AccuracyOptions
) -> None:
    if options.url:
        refuse_launch_options(overrides, "colocated")
        if options.dry_run:
            refuse_launch_options({"dry_run": True})
    if options.parity and gsm8k_flags:
        first = next(iter(gsm8k_flags))
        raise Refused(f"{flag_name((first,))} is for GSM8K, which --parity replaces. Leave one of them out.")
    if options.script_variables and files:
        raise Refused(f"The script takes its deployment from variables. For a file, run `disagg accuracy {files[0]}`.")
    if not options.script_variables and (options.attention_backend or options.enable_cross_layers):
        raise Refused("--attention-backend and --enable-cross-layers need --script-variables. Use --vllm-arg instead.")


class EvalRunner:
    """Executes the runs. The constructor validates them all, so that bad input fails before the first launch."""

    def __init__(self, runs: Sequence[EvalRun], options: AccuracyOptions) -> None:
        self._runs = runs
        self._options = options
        self._dataset: Gsm8kDataset | None = None  # None with --parity
        self.results: list[EvalResult] = []
        for run in runs:
            self._check_run(run)
        if not options.parity:
            self._dataset = load_dataset(options.data)
            for run in runs:
                self._dataset.check_size(run.gsm8k)

    def _check_run(self, run: EvalRun) -> None:
        config = run.server.config
        if self._options.parity and config.colocated:
            raise Refused("--parity compares the hand-off with one instance, and --colocated has none. Leave it out.")
        if not self._options.parity and config.model and not run.server.url:
            passing_range(run.gsm8k, config.model)  # raises if the model has no expected score
        if resolved := run.server.check_launch():
            engine = "vLLM" if resolved.engine == "vllm" else "the built-in engine"
            note(f"{run.name} will run on {engine}, because {run.with_engine_reason(resolved).engine_reason}.")

    def run_all(self) -> None:
        """Executes every run, even if an earlier one fails."""
        for number, run in enumerate(self._runs, 1):
            note(f"Run {number} of {len(self._runs)}: {run.name}")
            result = EvalResult(run.name)
            self.results.append(result)
            started = time.monotonic()
            try:
                with run.server.serving() as endpoint:
                    run_requests(self._evaluate(run, endpoint, result))
            except (Refused, Failed) as error:
                if isinstance(error, Refused) and len(self._runs) == 1:
                    self.results.clear()  # nothing ran, so show the error instead of an empty report
                    raise
                result.add_check("run", str(error), passed=False)
            except BaseException:
                result.add_check("run", "interrupted", passed=False)
                raise
            finally:
                result.seconds = round(time.monotonic() - started, 1)

    async def _evaluate(self, run: EvalRun, endpoint: Endpoint, result: EvalResult) -> None:
        config = run.server.config
        async with connect(endpoint, run.server.model, self._options.timeout) as client:
            status = await client.find_status()
            if status:
                model = config.model or status.model or client.model
                result.details.update(model=model, engine=status.engine, dtype=status.dtype)
            else:
                model = config.model or client.model
                result.details.update(model=model, engine=None, dtype=None)

            handoff = not config.colocated
            if handoff and not (status and status.with_role("prefill") and status.with_role("decode")):
                raise Refused(
                    f"{client.url}/status shows no prefill and decode instances, so no transfer can be proven. "
                    "Point --url at a disaggregated deployment, or add --colocated to score GSM8K without the proof."
                )
            if self._dataset:
                concurrency = self._options.concurrency
                await check_gsm8k(
                    client, run.gsm8k, self._dataset, result, model=model, concurrency=concurrency, handoff=handoff
                )
            elif status:
                await check_parity(client, status, self._options.parity_tolerance, result)

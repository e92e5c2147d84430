"""The options of `disagg bench`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from launcher.bench.lengths import Lengths
from launcher.config.parsing import Count, NonEmptyStr, Positive, PositiveNumber, Schema, flag_name, option

GENERATED_WORKLOADS = ("random", "shared-prefix", "chat")
NON_OPENAI_FIELDS = ("top_k", "min_p", "repetition_penalty")


def _split_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else str(value).replace(",", " ").split() or [""]


# A list option, written as 4,8,11. The JSON report shows a one-element list as a plain number.
NumberList = (BeforeValidator(_split_list), PlainSerializer(lambda values: values[0] if len(values) == 1 else values))
Rates = Annotated[tuple[PositiveNumber, ...], *NumberList]
Concurrencies = Annotated[tuple[Positive, ...], *NumberList]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class Load(NamedTuple):
    """A load level: a Poisson arrival rate, a number of concurrent clients, or else a trace's own arrival times."""

    rate: float | None = None
    concurrency: int | None = None
    speedup: float | None = None  # of a trace's arrival times and pauses

    @property
    def kind(self) -> str:
        """The field that sets the level."""
        return "rate" if self.rate else "concurrency" if self.concurrency else "speedup"

    @property
    def level(self) -> float:
        return float(getattr(self, self.kind))

    def for_warm_up(self) -> "Load":
        return Load(concurrency=1) if self.kind == "speedup" else self

    def __str__(self) -> str:
        return f"{self.kind} {self.level:g}"


class RequestSampling(Schema):
    """Sampling parameters. Flags set them for all requests, and a row of a workload file can override them."""

    temperature: Finite | None = option(None, "T", "Default: 0 (greedy), or 1 with --top-p, --top-k or --min-p.", ge=0)
    top_p: Finite | None = option(None, "P", "Sample from the likeliest tokens that add up to P.", gt=0, le=1)
    top_k: int | None = option(None, "K", "Sample from the K likeliest tokens.", ge=-1)
    min_p: Finite | None = option(None, "P", "Drop tokens below P times the top probability.", ge=0, le=1)
    presence_penalty: Finite | None = option(None, "X", "As in OpenAI's API.", ge=-2, le=2)
    frequency_penalty: Finite | None = option(None, "X", "As in OpenAI's API.", ge=-2, le=2)
    repetition_penalty: Finite | None = option(None, "X", "As in vLLM's API.", gt=0)


class TrafficOptions(Schema):
    url: NonEmptyStr | None = option(None, "URL", "Measure this OpenAI-compatible server instead of launching one.")
    workload: NonEmptyStr = option("random", "KIND|FILE", "random, shared-prefix, chat, a file of prompts, or a trace.")
    requests: Positive | None = option(None, "N", "Requests to measure: by default 100, or a file's rows.")
    duration: PositiveNumber | None = option(
        None, "SECONDS", "Replay a trace's first seconds. Otherwise: as many requests as --rate makes in this time."
    )
    input_tokens: Lengths | None = option(
        None,
        "LENGTH",
        "New prompt tokens per request: N, LOW-HIGH or lognormal:MEDIAN[:SIGMA[:MAX]]. 1024 for random, otherwise 128.",
    )
    output_tokens: Lengths = option(128, "LENGTH", "Output tokens, in the same forms.", validate_default=True)
    prefix_tokens: Positive = option(2000, "N", "shared-prefix and chat: length of the prefix that all prompts share.")
    turns: Positive = option(4, "N", "chat: requests in a conversation.")
    concurrency: Concurrencies = option(
        8, "N,...", "Requests in flight at once. Each number of a list is a separate run.", validate_default=True
    )
    rate: Rates | None = option(
        None, "N,...", "Requests per second (Poisson). Each number of a list is a separate run."
    )
    speedup: Rates | None = option(
        None, "X,...", "Replay a trace this many times as fast. Each number of a list is a separate run."
    )
    seed: int = option(0, "N", "Seed for arrival times and lengths. Prompt contents differ in every run.")
    warmup: Count = option(2, "N", "Warm-up requests, which are not measured.")
    plain: bool = option(False, "", "For strict servers: send text prompts, and only standard OpenAI fields.")
    timeout: PositiveNumber = option(600, "SECONDS", "Fail a request that receives nothing for this long.")


class BenchOptions(RequestSampling, TrafficOptions):
    max_first_token_ms: PositiveNumber | None = option(
        None, "MS", "SLO for goodput: time to first token (TTFT).", also="--max-ttft-ms"
    )
    max_gap_ms: PositiveNumber | None = option(
        None, "MS", "SLO for goodput: a request's mean inter-token latency (TPOT).", also="--max-tpot-ms"
    )
    max_worst_gap_ms: PositiveNumber | None = option(
        None, "MS", "SLO for goodput: a request's worst inter-token latency (ITL).", also="--max-itl-ms"
    )
    max_end_to_end_ms: PositiveNumber | None = option(
        None, "MS", "SLO for goodput: end-to-end latency.", also="--max-e2el-ms"
    )

    compare: bool = option(False, "", "Also measure the same instances colocated.")
    sweep: bool = option(False, "", "Compare the splits of the GPUs that fit, and colocated.")
    best: Path = option("disagg-best.yaml", "FILE", "Where --sweep writes the winner's config.", validate_default=True)
    top: Positive = option(3, "N", "bench --sweep: launch this many splits, those that a simulation ranks best.")
    gpu_type: NonEmptyStr | None = option(None, "NAME", "The GPU to simulate: a100, h100, h200 or b200.")
    costs: Path | None = option(None, "FILE", "Simulate the device that `disagg calibrate` measured.")
    dry_run: bool = option(False, "", "List what would be measured, and start nothing.")
    output: Path | None = option(None, "FILE", "Write the report, with every request, as JSON.")
    plot: Path | None = option(None, "FILE", "Plot latency CDFs, or goodput against load: .png, .svg or .pdf.")

    @property
    def workload_kind(self) -> str:
        name = self.workload.lower().replace("_", "-")
        return name if name in GENERATED_WORKLOADS else "file"

    @property
    def workload_file(self) -> Path | None:
        return Path(self.workload) if self.workload_kind == "file" else None

    @property
    def has_shared_prefix(self) -> bool:
        return self.workload_kind in ("shared-prefix", "chat")

    @property
    def has_slos(self) -> bool:
        return bool(self.max_first_token_ms or self.max_gap_ms or self.max_worst_gap_ms or self.max_end_to_end_ms)

    @property
    def has_several_loads(self) -> bool:
        return len(self.rate or self.concurrency) > 1 or len(self.speedup or ()) > 1

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling flags that the user gave, as fields of a request body."""
        return self.model_dump(include=set(RequestSampling.model_fields), exclude_none=True)

    @model_validator(mode="after")
    def _refuse_options_with_no_effect(self) -> Self:
        given = self.model_fields_set
        if self.rate and "concurrency" in given:
            raise ValueError("--rate and --concurrency both set the load; give one")
        if self.plain and (extensions := given.intersection(NON_OPENAI_FIELDS)):
            raise ValueError(f"{flag_name((min(extensions),))} is not one of OpenAI's fields; leave it or --plain out")
        if "turns" in given and self.workload_kind != "chat":
            raise ValueError("--turns needs --workload chat")
        if "prefix_tokens" in given and not self.has_shared_prefix:
            raise ValueError("--prefix-tokens needs --workload shared-prefix or chat")
        if self.input_tokens and self.workload_file:
            raise ValueError("--input-tokens does not apply to a file's prompts; leave it out")
        if self.speedup and not self.workload_file:
            raise ValueError("--speedup needs a trace as --workload; for other workloads, give --rate")
        if self.gpu_type and self.costs:
            raise ValueError("--gpu-type and --costs both name the device; give one")
        if (for_sweeps := given & {"best", "top"}) and not self.sweep:
            raise ValueError(f"--{min(for_sweeps)} needs --sweep")
        if self.sweep and self.compare:
            raise ValueError("--sweep already measures colocated; leave out --compare")
        if self.url and (self.sweep or self.compare or self.dry_run):
            raise ValueError("--sweep, --compare and --dry-run launch their own deployments; leave out --url")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError("--plot must end in .png, .svg or .pdf")
        return self

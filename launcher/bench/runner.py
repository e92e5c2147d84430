"""The load generator: benchmarks each deployment, and records when each request's tokens arrive."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from launcher.api_client import ApiClient, Json, RequestFailed, StatusDelta, connect, run_requests
from launcher.bench.config import BenchOptions, Load
from launcher.bench.sweep import deployment_name
from launcher.bench.workload import Conversation, PromptSampler, Workload, random_tokens, random_words
from launcher.endpoint import Endpoint
from launcher.errors import Failed
from launcher.harness import ServerUnderTest, progress_bar
from launcher.text import note
from topology.errors import Refused

TIMINGS_HEADER = {"X-Disagg-Timings": "1"}  # asks our router for the time that each stage took
REPORTED_COUNTERS = (
    "kv_bytes_sent",
    "kv_tokens_received",
    "prompt_tokens_computed",
    "prompt_tokens_cached",
    "prompt_tokens_from_host",
    "draft_tokens",
    "draft_tokens_accepted",
)


@dataclass
class RequestTrace:
    """One streamed request, as the client saw it."""

    sent: float  # on time.perf_counter's clock
    arrivals: list[float] = field(default_factory=list)  # arrival time of each chunk, in seconds after `sent`
    seconds: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    stages_ms: dict[str, float] = field(default_factory=dict)
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    error: str | None = None

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies (ITL) in seconds, measured between streamed chunks."""
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def worst_itl(self) -> float:
        return max(self.itls, default=0.0)

    @property
    def tpot(self) -> float:
        """The time per output token (TPOT). It divides by tokens, since a chunk may hold several."""
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.output_tokens - 1)


@dataclass
class BenchResult:
    """One deployment at one load level. Filled in during the run, so that an interrupted run can still be reported."""

    name: str
    server: ServerUnderTest
    traces: list[RequestTrace] = field(default_factory=list)
    warm_up: list[RequestTrace] = field(default_factory=list)
    counters: dict[str, int] | None = None  # increase in REPORTED_COUNTERS; None for other servers
    error: str | None = None  # why the run did not start or finish
    load: Load = field(default_factory=Load)
    is_finished: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} at {self.load}"

    @property
    def succeeded(self) -> list[RequestTrace]:
        return [trace for trace in self.traces if not trace.error]

    @property
    def all_succeeded(self) -> bool:
        return not self.error and 0 < len(self.succeeded) == len(self.traces)


def latencies_ms(traces: Sequence[RequestTrace]) -> dict[str, list[float]]:
    return {
        "first_token": [1e3 * trace.arrivals[0] for trace in traces],
        "second_token": [1e3 * trace.arrivals[1] for trace in traces if len(trace.arrivals) > 1],
        "gap": [1e3 * itl for trace in traces for itl in trace.itls],
        "worst_gap": [1e3 * trace.worst_itl for trace in traces if len(trace.arrivals) > 1],
        "end_to_end": [1e3 * trace.seconds for trace in traces],
    }


class BenchRunner:
    """Benchmarks the deployments one by one. The constructor plans them all, so bad configs fail before any launch."""

    def __init__(self, servers: Sequence[ServerUnderTest], workload: Workload, options: BenchOptions) -> None:
        self._servers = servers
        self._options = options
        self._workload = workload
        self.results: list[BenchResult] = []
        plans = [server.check_launch() for server in servers]
        self._workload.check_fits(max((plan.max_model_len for plan in plans if plan), default=None))

    def run_all(self) -> None:
        """Runs every deployment, even if an earlier one fails."""
        for number, server in enumerate(self._servers, 1):
            name = server.url or deployment_name(server.config)
            runs = [BenchResult(name, server, load=load) for load in self._options.loads]
            note(f"Run {number} of {len(self._servers)}: {name}")
            try:
                measure(runs, self._workload, self._options)
            except (Refused, Failed) as error:
                if len(self._servers) == 1 and not runs[0].traces:
                    raise  # nothing was measured, so show the error instead of an empty report
                self._record_failure(runs, str(error))
            except BaseException:
                self._record_failure(runs, "interrupted")
                raise
            else:
                self.results += runs

    def _record_failure(self, runs: list[BenchResult], error: str) -> None:
        """Attaches the error to the run that was in progress, and drops the runs that had not started."""
        last = next((index for index, run in enumerate(runs) if not run.is_finished), len(runs) - 1)
        runs[last].error = error
        self.results += runs[: last + 1]


def measure(runs: Sequence[BenchResult], workload: Workload, options: BenchOptions) -> None:
    """Measures one deployment under each of its loads, with one launch."""
    with runs[0].server.serving() as endpoint:
        run_requests(_measure_endpoint(endpoint, runs, workload, options))


async def _measure_endpoint(
    endpoint: Endpoint, runs: Sequence[BenchResult], workload: Workload, options: BenchOptions
) -> None:
    first = runs[0]
    async with connect(endpoint, first.server.model, options.timeout) as client:
        workload.check_fits(client.max_model_len)
        sample_prompt = await _prompt_sampler(client, options)
        generator = LoadGenerator(client, options, first.load, sample_prompt, first.warm_up.append)
        await generator.run(workload.warm_up(sample_prompt))
        for run in runs:
            await _measure_load(replace(generator, load=run.load), run, workload)
            run.is_finished = True


async def _measure_load(generator: "LoadGenerator", result: BenchResult, workload: Workload) -> None:
    client = generator.client
    conversations = workload.conversations(generator.sample_prompt, result.load)
    before = await client.settled_status() if await client.find_status() else None
    with progress_bar(result.label, workload.num_requests(result.load)) as advance:

        def on_finished(trace: RequestTrace) -> None:
            result.traces.append(trace)
            advance()

        await replace(generator, on_finished=on_finished).run(conversations)
    if before is None:
        return
    delta = StatusDelta(before, await client.settled_status())
    if delta.lost_instances:
        note(f"note: {', '.join(delta.lost_instances)} restarted or left, so the KV moved is unknown.")
    else:
        result.counters = {name: delta.increase(name) for name in REPORTED_COUNTERS}


async def _prompt_sampler(client: ApiClient, options: BenchOptions) -> PromptSampler:
    if options.plain or options.workload_file:
        return random_words
    try:
        return partial(random_tokens, await client.common_token_ids())
    except RequestFailed as error:
        raise RequestFailed(f"Try --plain, which sends text: {error}") from None


@dataclass(frozen=True)
class LoadGenerator:
    """Sends conversations, either at Poisson arrival times (--rate) or a fixed number at once (--concurrency)."""

    client: ApiClient
    options: BenchOptions
    load: Load
    sample_prompt: PromptSampler
    on_finished: Callable[[RequestTrace], object]

    async def run(self, conversations: Sequence[Conversation]) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self.load.rate:
                start = time.perf_counter()
                arrivals = poisson_times(self.load.rate, self.options.seed)
                for conversation in conversations:
                    await asyncio.sleep(start + next(arrivals) - time.perf_counter())
                    tasks.create_task(self._send_conversation(conversation))
            else:
                unsent = iter(conversations)  # shared by the workers
                for _ in range(min(self.load.concurrency or 1, len(conversations))):
                    tasks.create_task(self._worker(unsent))

    async def _worker(self, unsent: Iterator[Conversation]) -> None:
        for conversation in unsent:
            await self._send_conversation(conversation)

    async def _send_conversation(self, conversation: Conversation) -> None:
        extensions = {} if self.options.plain else _vllm_extensions(conversation)
        history = None
        for turn in conversation.turns:
            body: Json = {**self.options.sampling, **turn.model_dump(exclude_none=True), **extensions}
            body.setdefault("temperature", 1 if body.keys() & {"top_p", "top_k", "min_p"} else 0)
            if history:
                body["prompt"] = history + turn.prompt
            trace = await _send_request(self.client, body)
            self.on_finished(trace)
            if turn is not conversation.turns[-1]:
                answer = trace.text if self.options.plain else trace.token_ids
                # If no answer came, a random one keeps the later prompts at their lengths.
                history = body["prompt"] + (answer or self.sample_prompt(body["max_tokens"]))


def _vllm_extensions(conversation: Conversation) -> Json:
    """Request fields that vLLM and our router accept, and OpenAI's API does not."""
    fields: Json = {"ignore_eos": True}
    if conversation.cache_salt:
        fields["cache_salt"] = conversation.cache_salt
    if len(conversation.turns) > 1:
        fields["return_token_ids"] = True
    return fields


def poisson_times(rate: float, seed: int) -> Iterator[float]:
    rng = random.Random(seed)
    now = 0.0
    while True:
        yield now
        now += rng.expovariate(rate)


async def _send_request(client: ApiClient, body: Json) -> RequestTrace:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    trace = RequestTrace(sent=time.perf_counter())
    finish_reason = None
    try:
        async with aclosing(client.stream(path, body, TIMINGS_HEADER)) as chunks:
            async for chunk in chunks:
                finish_reason = _record_chunk(trace, chunk) or finish_reason
        if finish_reason is None:
            trace.error = "the stream ended unfinished"
        elif finish_reason in ("abort", "error"):
            trace.error = f"the stream ended with finish_reason {finish_reason}"
    except RequestFailed as error:
        trace.error = str(error)
    except (TypeError, ValueError, AttributeError):
        trace.error = "a chunk is not in OpenAI's format"
    trace.seconds = time.perf_counter() - trace.sent
    trace.output_tokens = trace.output_tokens or len(trace.arrivals)  # not every server reports usage
    if not trace.arrivals and not trace.error:
        trace.arrivals.append(trace.seconds)  # no chunk had text, so use the end of the stream as TTFT
    return trace


def _record_chunk(trace: RequestTrace, chunk: Json) -> str | None:
    """Adds a streamed chunk to `trace`. Returns its finish reason, if it has one."""
    if usage := chunk.get("usage"):
        trace.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        trace.output_tokens = int(usage.get("completion_tokens") or 0)
    timings = chunk.get("timings") or {}
    if "transfer_ms" in timings:  # other servers use the key "timings" for other figures
        trace.stages_ms = {name.removesuffix("_ms"): float(ms) for name, ms in timings.items() if ms is not None}
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        token_ids = choice.get("token_ids") or []
        if text or token_ids:
            trace.arrivals.append(time.perf_counter() - trace.sent)
            trace.text += text or ""
            trace.token_ids += token_ids
        if reason := choice.get("finish_reason"):
            return str(reason)
    return None

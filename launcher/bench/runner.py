"""Benchmarks each deployment over HTTP, and records when each request's tokens arrive."""

import gc
import time
from array import array
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from launcher.api_client import ApiClient, Json, RequestFailed, StatusDelta, connect, run_requests
from launcher.bench.config import BenchOptions, Load
from launcher.bench.load import LoadGenerator, RequestTrace
from launcher.bench.prompts import Vocabulary, token_ids, words
from launcher.bench.sweep import deployment_name
from launcher.bench.workload import Workload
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
    "prompt_tokens_from_disk",
    "prompt_tokens_from_peer",
    "draft_tokens",
    "draft_tokens_accepted",
)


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
    num_too_long: int = 0  # a trace's requests that were not sent, as they do not fit the context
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
            runs = [BenchResult(name, server, load=load) for load in self._workload.loads]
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
        vocabulary = await _find_vocabulary(client, workload, options)
        generator = LoadGenerator(partial(_send_request, client), vocabulary, options)
        await generator.run(workload.warm_up(vocabulary), first.load.for_warm_up(), first.warm_up.append)
        for run in runs:
            await _measure_load(client, generator, run, workload)
            run.is_finished = True


async def _measure_load(client: ApiClient, generator: LoadGenerator, result: BenchResult, workload: Workload) -> None:
    conversations = workload.conversations(generator.vocabulary, result.load, client.max_model_len)
    result.num_too_long = workload.num_too_long(client.max_model_len)
    before = await client.settled_status() if await client.find_status() else None
    with progress_bar(result.label, workload.num_requests(result.load) - result.num_too_long) as advance:

        def on_finished(trace: RequestTrace) -> None:
            result.traces.append(trace)
            advance()

        gc.disable()  # a full collection stalls this client for 50 ms or more, which would count as the server's ITL
        try:
            await generator.run(conversations, result.load, on_finished)
        finally:
            gc.enable()
    if before is None:
        return
    delta = StatusDelta(before, await client.settled_status())
    if delta.lost_instances:
        note(f"note: {', '.join(delta.lost_instances)} restarted or left, so the KV moved is unknown.")
    else:
        result.counters = {name: delta.increase(name) for name in REPORTED_COUNTERS}


async def _find_vocabulary(client: ApiClient, workload: Workload, options: BenchOptions) -> Vocabulary:
    if options.plain or workload.has_own_prompts:
        return words
    try:
        return partial(token_ids, await client.common_token_ids())
    except RequestFailed as error:
        raise RequestFailed(f"Try --plain, which sends text: {error}") from None


async def _send_request(client: ApiClient, body: Json) -> RequestTrace:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    if isinstance(body.get("prompt"), array):
        body = body | {"prompt": body["prompt"].tolist()}
    trace = RequestTrace(sent=time.monotonic())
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
    trace.seconds = time.monotonic() - trace.sent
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
        ids = choice.get("token_ids") or []
        if text or ids:
            trace.arrivals.append(time.monotonic() - trace.sent)
            trace.text += text or ""
            trace.token_ids += ids
        if reason := choice.get("finish_reason"):
            return str(reason)
    return None

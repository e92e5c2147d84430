"""Measures one server. The result fills up as it goes, so that an interrupted run still has something to show."""

import asyncio
from dataclasses import dataclass, field

from launcher.bench.load import Load
from launcher.bench.options import BenchOptions
from launcher.bench.trace import Trace
from launcher.bench.workload import Workload, Writer, token_writer, write_words
from launcher.measuring.client import Client, RequestFailed, connect
from launcher.measuring.output import note, progress
from launcher.measuring.status import Interval, find_status, settled_status
from launcher.measuring.target import Target


@dataclass
class Measurement:
    name: str
    target: Target
    traces: list[Trace] = field(default_factory=list)
    warm_up: list[Trace] = field(default_factory=list)
    counters: dict[str, int] | None = None  # only our own router has them
    error: str | None = None  # why the run did not start or finish

    @property
    def succeeded(self) -> list[Trace]:
        return [trace for trace in self.traces if not trace.error]

    @property
    def clean(self) -> bool:
        return not self.error and 0 < len(self.succeeded) == len(self.traces)


def measure(result: Measurement, workload: Workload, options: BenchOptions) -> None:
    with result.target.serving() as url:
        asyncio.run(_measure(url, result, workload, options))


async def _measure(url: str, result: Measurement, workload: Workload, options: BenchOptions) -> None:
    async with connect(url, result.target.model, result.target.config.api_key, options.timeout) as client:
        workload.check_fits(client.max_model_len)
        write = await _writer(client, options)
        await Load(client, options, write, result.warm_up.append).play(workload.warm_up(write))
        conversations = workload.conversations(write)
        before = await settled_status(client) if await find_status(client) else None
        with progress(result.name, workload.requests) as advance:

            def record(trace: Trace) -> None:
                result.traces.append(trace)
                advance()

            await Load(client, options, write, record).play(conversations)
        if before:
            result.counters = _counters(Interval(before, await settled_status(client)))


async def _writer(client: Client, options: BenchOptions) -> Writer:
    if options.plain or options.file:
        return write_words
    try:
        return token_writer(await client.ordinary_tokens())
    except RequestFailed as error:
        raise RequestFailed(f"Try --plain, which sends text: {error}") from None


def _counters(interval: Interval) -> dict[str, int] | None:
    if interval.disturbed:
        note(f"note: {', '.join(interval.disturbed)} restarted or left, so the KV moved is unknown.")
        return None
    names = ("kv_bytes_sent", "kv_tokens_received", "prompt_tokens_computed", "prompt_tokens_cached")
    return {name: interval.growth(name) for name in names}

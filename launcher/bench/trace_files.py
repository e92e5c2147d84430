"""Reads traces as they are published: Mooncake's JSONL, WEKA's agent sessions, Azure's CSV, and our own request log."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, islice
from math import ceil
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy
from pydantic import Field, model_validator

from launcher.bench.recording import RecordedConversation, RecordedTurn, Recording, fit_spans, shared_span
from launcher.config.parsing import Count, Positive, normalize_key
from launcher.harness import JsonlRecord, printable, read_lines
from launcher.text import note
from topology.errors import Refused

MAX_REQUESTS = 200_000  # that are read; Azure's traces of a week have over a hundred times as many
MAX_TOKENS = 1 << 24
MOONCAKE_BLOCK_TOKENS = 512
LOG_BLOCK_TOKENS = 16  # the default block size; with another, fewer requests are matched to their previous turns
LOG_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+) INFO request \S+ POST (/v1/\S+) (status=.*)")
GENERATION_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
HEADER_LINES = 20  # a spreadsheet may have a title above its header

Lines = Iterable[tuple[int, str]]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def read_trace(path: Path, lines: Iterator[tuple[int, str]]) -> Recording | None:
    """Tells the format from the content. None if the file is one of prompts."""
    if path.expanduser().is_dir():  # WEKA publishes a file for each session
        files = sorted(path.expanduser().glob("*.json"))
        return _from_sessions(path, chain.from_iterable(_read_sessions(file, read_lines(file)) for file in files))
    head = list(islice(lines, HEADER_LINES))
    if not head:
        raise Refused(f"{path} is empty; it needs one JSON object on each line.")
    first, lines = head[0][1].strip(), chain(head, lines)
    if not first.startswith(("{", "[")):
        header = next((index for index, (_, line) in enumerate(head) if "contexttokens" in normalize_key(line)), None)
        lines = islice(lines, header, None)
        return _from_requests(path, _read_log(path, lines) if header is None else _read_azure(path, lines))
    keys = {normalize_key(key) for key in re.findall(r'"([\w -]+)"\s*:', first)}
    if keys & {"prompt", "messages"}:
        return None
    if first == "{" or "requests" in keys:
        return _from_sessions(path, _read_sessions(path, lines))
    return _from_requests(path, _read_mooncake(path, lines)) if "inputlength" in keys else None


class _Record(JsonlRecord):
    """A record of someone else's format, which may have more keys than a replay needs."""

    @classmethod
    def translate_keys(cls, data: Mapping[str, Any]) -> Mapping[str, Any]:
        known = set(map(normalize_key, cls.model_fields))
        return {key: value for key, value in data.items() if normalize_key(key) in known}


class _Request(NamedTuple):
    time: float
    spans: tuple[range, ...]
    output_tokens: int


def _from_requests(path: Path, requests: Iterable[_Request]) -> Recording:
    read = list(islice(requests, MAX_REQUESTS + 1))
    if not read:
        raise Refused(f"{path} has no requests.")
    in_order = sorted(read, key=lambda request: request.time)
    is_complete = len(read) <= MAX_REQUESTS
    if not is_complete and read[-1].time < in_order[len(read) // 2].time:
        raise Refused(f"{path} has over {MAX_REQUESTS} requests, and they are not in order of time. Sort or cut it.")
    conversations = [
        RecordedConversation((RecordedTurn(spans, max(output_tokens, 1)),), start=time - in_order[0].time)
        for time, spans, output_tokens in in_order
    ]
    return Recording(conversations, is_timed=True, is_complete=is_complete)


def _runs(ids: list[int]) -> list[tuple[int, int]]:
    """Consecutive ids as (first, last)."""
    array = numpy.array(ids, dtype=object if max(ids, default=0) >= 1 << 62 else numpy.int64)
    starts = [0, *(numpy.flatnonzero(numpy.diff(array) != 1) + 1).tolist()] if ids else []
    return [(ids[start], ids[end - 1]) for start, end in zip(starts, [*starts[1:], len(ids)], strict=False)]


def _block_span(scope: str, first: int, last: int, block_tokens: int) -> range:
    return shared_span(scope, first * block_tokens, max(last + 1 - first, 0) * block_tokens)


# Mooncake


class _MooncakeRow(_Record):
    timestamp: Seconds  # in milliseconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[Count] = Field(default_factory=list)  # each stands for a block and all before it

    @model_validator(mode="after")
    def _has_mooncakes_blocks(self) -> Self:
        """Other traces have these keys too, with smaller blocks and with times in seconds."""
        if len(self.hash_ids) > ceil(self.input_length / MOONCAKE_BLOCK_TOKENS):
            raise ValueError(
                f"{len(self.hash_ids)} hash_ids are too many for {self.input_length} tokens. In Mooncake's format, "
                f"an id stands for {MOONCAKE_BLOCK_TOKENS} tokens"
            )
        return self


def _read_mooncake(path: Path, lines: Lines) -> Iterator[_Request]:
    for number, line in lines:
        row = _MooncakeRow.from_line(line, f"{path}, line {number}")
        blocks = (_block_span("", *run, MOONCAKE_BLOCK_TOKENS) for run in _runs(row.hash_ids))
        spans = fit_spans(blocks, max(row.input_length, 1), f"line {number}")
        yield _Request(row.timestamp / 1e3, spans, row.output_length)


# Azure


class _AzureRow(_Record):
    timestamp: str
    context_tokens: Tokens
    generated_tokens: Tokens


def _read_azure(path: Path, lines: Lines) -> Iterator[_Request]:
    (_, header), *_ = first = list(islice(lines, 1))
    delimiter = max(",;\t", key=header.count)
    rows = ((number, next(csv.reader([line], delimiter=delimiter))) for number, line in chain(first, lines))
    _, columns = next(rows)
    for number, cells in rows:
        source = f"{path}, line {number}"
        if not "".join(cells).strip():
            continue
        if len(cells) > len(columns) and "".join(cells[len(columns) :]).strip():
            raise Refused(f"{source} has {len(cells)} cells, and the header has {len(columns)}.")
        row = _AzureRow.from_data(dict(zip(columns, cells, strict=False)), source)
        spans = fit_spans((), max(row.context_tokens, 1), f"line {number}")
        yield _Request(_parse_time(row.timestamp, source), spans, row.generated_tokens)


def _parse_time(text: str, source: str) -> float:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        time = None
    if time is None or not re.search(r"\d:\d\d:\d\d", text):  # a spreadsheet may have dropped the seconds
        raise Refused(f"{source}: write the time as 2023-11-16 18:17:03.979, not {printable(text[:40])!r}.")
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


# Our own log


def _read_log(path: Path, lines: Lines) -> Iterator[_Request]:
    """The log has no prompts, so shared prefixes are inferred from `cached_tokens`.

    A request continues the latest one whose prompt, with or without its answer, was as long as its cache hit. If there
    is none, the hit is a system prompt that the tenant's requests share.
    """
    latest: dict[tuple[str, int], tuple[range, ...]] = {}  # prompts, by tenant and by the blocks that they left cached
    num_requests = num_refused = 0
    for number, line in lines:
        match = LOG_LINE.search(" ".join(line.split()))
        if not match or match[2] not in GENERATION_ROUTES:
            continue
        num_requests += 1
        row = _LogRow.from_data(dict(re.findall(r"(\w+)=(\S+)", match[3])), f"{path}, line {number}")
        if not row.prompt_tokens:
            num_refused += 1
            continue
        num_blocks = row.cached_tokens // LOG_BLOCK_TOKENS
        keys = [(row.tenant, num_blocks + more) for more in (0, 1)]  # a template may rewrite the last few tokens
        previous = next(filter(None, map(latest.get, keys)), [shared_span(f"tenant {row.tenant}", 0, MAX_TOKENS)])
        prefix = fit_spans(previous, row.cached_tokens, f"answer before line {number}")
        spans = fit_spans(prefix, row.prompt_tokens, f"line {number}")
        for length in (row.prompt_tokens, row.prompt_tokens + row.output_tokens - 1):
            latest[row.tenant, length // LOG_BLOCK_TOKENS] = spans
        yield _Request(_parse_time(match[1], f"{path}, line {number}") - row.total_ms / 1e3, spans, row.output_tokens)
    if not num_requests:
        raise Refused(
            f"{path} is not a workload. It can be JSONL of prompts, a trace of Mooncake's or WEKA's, Azure's CSV with "
            "TIMESTAMP, ContextTokens and GeneratedTokens, or the request lines of `disagg logs router`."
        )
    if num_refused:
        note(f"note: {num_refused} requests in {path} were refused or left before their lengths were known.")


class _LogRow(_Record):
    total_ms: Seconds
    prompt_tokens: Tokens = 0
    cached_tokens: Tokens = 0
    output_tokens: Tokens = 0
    tenant: str = ""


# WEKA


class _AgentEntry(_Record):
    """A request, or else a sub-agent with requests of its own."""

    t: Seconds
    input_tokens: Tokens | None = None
    out: Tokens | None = None
    think_time: Seconds | None = None
    api_time: Seconds = 0
    hash_ids: list[Count] = Field(default_factory=list)
    hash_runs: list[tuple[Count, Count]] = Field(default_factory=list)  # the same, as first and last ids
    requests: "list[_AgentEntry] | None" = None

    @classmethod
    def translate_keys(cls, data: Mapping[str, Any]) -> Mapping[str, Any]:
        return super().translate_keys({"input_tokens" if key.lower() == "in" else key: data[key] for key in data})

    @model_validator(mode="after")
    def _has_lengths(self) -> Self:
        if self.requests is None and (self.input_tokens is None or self.out is None):
            raise ValueError("a request needs 'in' and 'out'")
        return self


class _Session(_Record):
    block_size: Annotated[Positive, Field(le=MAX_TOKENS)] = 64
    hash_id_scope: str = "local"
    tool_tokens: Tokens = 0  # the tools' definitions, which open the prompts of every session
    requests: list[_AgentEntry]

    def conversation(self, name: str, entries: list[_AgentEntry], start: float = 0.0) -> RecordedConversation:
        turns, sub_agents = [], []
        last_end = None
        for index, entry in enumerate(entries):
            if entry.requests is not None:
                sub_agents.append(self.conversation(f"{name} {index}", entry.requests, entry.t))
                continue
            pause = 0.0 if last_end is None else max(entry.t - last_end, 0)
            last_end = entry.t + entry.api_time
            blocks = self._block_spans(name.split()[0], entry.hash_runs or _runs(entry.hash_ids))
            spans = fit_spans(blocks, entry.input_tokens or 1, f"{name} request {index}")
            turns.append(
                RecordedTurn(spans, entry.out or 1, pause if entry.think_time is None else entry.think_time, entry.t)
            )
        return RecordedConversation(tuple(turns), start, tuple(sub_agents))

    def _block_spans(self, session: str, runs: list[tuple[int, int]]) -> Iterator[range]:
        """Ids count from 1 in each session, so the first ones are the tools'."""
        last_shared = self.tool_tokens // self.block_size
        scope = "" if self.hash_id_scope.lower() == "global" else session
        for first, last in runs:
            last = min(last, first + MAX_TOKENS)
            yield _block_span("", first, min(last, last_shared), self.block_size)
            yield _block_span(scope, max(first, last_shared + 1), last, self.block_size)


def _read_sessions(path: Path, lines: Lines) -> Iterator[_Session]:
    """A file has one session, which may be indented, or one on each line."""
    lines = list(lines)
    if lines and lines[0][1].strip() == "{":
        lines = [(1, "".join(line for _, line in lines))]
    return (_Session.from_line(line, f"{path}, line {number}") for number, line in lines)


def _from_sessions(path: Path, sessions: Iterable[_Session]) -> Recording:
    conversations = [session.conversation(str(index), session.requests) for index, session in enumerate(sessions)]
    recording = Recording(conversations, is_timed=False)
    if not recording.all_turns():
        raise Refused(f"{path} has no requests.")
    return recording

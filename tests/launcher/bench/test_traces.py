"""Traces in their published formats, as `bench` replays them. All of the records here are made up."""

import asyncio
import json
import logging
import os
import time
from itertools import takewhile
from operator import eq
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.router.metrics import RequestSummary, RouterMetrics
from disagg.router.request_log import RequestRecord
from disagg.router.tracing import Tracing
from launcher.bench import trace_files
from launcher.bench.config import BenchOptions
from launcher.bench.load import LoadGenerator, RequestTrace
from launcher.bench.prompts import token_ids
from launcher.bench.recording import fit_spans
from launcher.bench.workload import load_workload
from launcher.simulate.clock import run_virtually
from tests.fake_server import disagg  # noqa: F401
from tests.local_stack import local_stack
from topology.errors import Refused

# ruff: noqa: F811
ANSWER_SECONDS = 2
MOONCAKE = [
    dict(timestamp=1000, input_length=1300, output_length=5, hash_ids=[0, 1, 2]),
    dict(timestamp=1000, input_length=700, output_length=0, hash_ids=[0, 3]),
    dict(timestamp=9000, input_length=1800, output_length=7, hash_ids=[0, 1, 4, 5]),
]
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:58.5000000,40,3\n2023-11-17 00:00:01.2500000,60,4\n"


def agent_request(t, num_tokens, ids, **more):
    return {"t": t, "type": "n", "in": num_tokens, "out": 3, "hash_ids": list(ids), "api_time": 1, **more}


SUB_AGENT = dict(t=4, type="subagent", requests=[agent_request(0, 70, [90])])
SESSION = dict(
    id="a",
    block_size=64,
    tool_tokens=130,
    requests=[
        agent_request(0, 260, [1, 2, 3, 4], think_time=0),
        SUB_AGENT,
        agent_request(30, 330, [1, 2, 3, 4, 5], think_time=10),
        agent_request(50, 200, [1, 2, 7]),
    ],
)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def replay(tmp_path):
    """When each request of a file is sent, its prompt, and its max_tokens, on a server that takes 2 s to answer."""

    def run(text, max_model_len=None, **flags):
        (tmp_path / "trace").write_bytes(text.encode())
        options = BenchOptions.from_flags({"workload": str(tmp_path / "trace"), **flags})
        workload, sent = load_workload(options), []

        async def send(body):
            sent.append((round(time.monotonic(), 3), list(body["prompt"]), body["max_tokens"]))
            await asyncio.sleep(ANSWER_SECONDS)
            return RequestTrace(0)

        def vocabulary(numbers):
            return token_ids(range(1 << 30), numbers)

        conversations = workload.conversations(vocabulary, workload.loads[0], max_model_len)
        run_virtually(LoadGenerator(send, vocabulary, options).run(conversations, workload.loads[0], lambda _: None))
        return sent

    return run


def outline(sent):
    """Each request's time, lengths, and the longest prefix that it shares with an earlier one."""
    return [
        (
            when,
            len(prompt),
            max_tokens,
            max((sum(takewhile(bool, map(eq, prompt, each[1]))) for each in sent[:index]), default=0),
        )
        for index, (when, prompt, max_tokens) in enumerate(sent)
    ]


def test_mooncake_keeps_its_times_lengths_and_prefixes(replay):
    assert outline(replay(jsonl(MOONCAKE))) == [(0, 1300, 5, 0), (0, 700, 1, 512), (8, 1800, 7, 1024)]
    assert [each[0] for each in replay(jsonl(MOONCAKE), speedup=4)] == [0, 0, 2]
    assert len(replay(jsonl(MOONCAKE), duration=8, speedup=4)) == len(replay(jsonl(MOONCAKE), requests=2)) == 2
    assert [each[0] for each in replay(jsonl(MOONCAKE), concurrency=1)] == [0, 2, 4]
    assert [len(each[1]) for each in replay(jsonl(MOONCAKE), max_model_len=1305)] == [1300, 700]
    assert replay(jsonl(MOONCAKE))[0][1] != replay(jsonl(MOONCAKE))[0][1]  # or a second run would hit the cache


def test_agents_pause_after_their_answers_and_share_only_their_tools(replay):
    first = [(0, 260, 3, 0), (4, 70, 3, 0), (12, 330, 3, 256), (33, 200, 3, 128)]
    assert outline(replay(json.dumps(SESSION, indent=2))) == first
    assert outline(replay(jsonl([SESSION] * 2), concurrency=1))[4] == (35, 260, 3, 128)
    assert [each[0] for each in replay(json.dumps(SESSION), speedup=2)] == [0, 2, 7, 18.5]
    assert outline(replay(json.dumps(SESSION), duration=31)) == first[:3]


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n\r\n").lower(),
        "My trace;;\n" + AZURE.replace(",", ";").replace("00;", "00+00:00;") + ";;\n",
        AZURE.replace(",40,", ',"40",').replace("2023-11-17 00:00", "2023-11-17T00:00"),
    ],
)
def test_azure_as_people_save_it(replay, text):
    assert outline(replay(text)) == [(0, 40, 3, 0), (2.75, 60, 4, 0)]


def test_our_own_log_gives_arrival_times_and_cache_hits(replay, caplog):
    requests = [(10, 500, 0, 40), (20, 300, 96, 5), (30, 700, 496, 9), (40, 0, 0, 0), (50, 200, 96, 2)]
    lines = ["router | 2026-01-02 03:04:00,000 INFO router is ready"]
    for second, prompt, cached, output in requests:
        with caplog.at_level(logging.INFO):
            summary = RequestSummary("/v1/messages", 200 if prompt else 429, ["stop"], prompt, cached, output)
            RequestRecord("id", 0, summary).close("POST", RouterMetrics(), Tracing())
        fields = caplog.records[-1].getMessage().rpartition("total_ms=")[0]
        lines.append(f"router | 2026-01-02 03:04:{second},000 INFO {fields}total_ms={100 * output}")
    assert outline(replay("\n".join(lines).replace(" POST", "\xa0POST", 1))) == [
        (0, 500, 40, 0),
        (13.5, 300, 5, 0),  # it is the first that is known to have the system prompt
        (23.1, 700, 9, 496),
        (43.8, 200, 2, 96),
    ]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (jsonl([dict(MOONCAKE[0], hash_ids=list(range(82)))]), {}, "line 1: 82 hash_ids are too many"),
        (jsonl(MOONCAKE)[:-9], {}, "line 3: not valid JSON"),
        (jsonl([dict(MOONCAKE[0], input_length=10**12)]), {}, "input_length"),
        (jsonl(MOONCAKE), dict(rate=1, speedup=2), "leave out --speedup"),
        (jsonl(MOONCAKE), dict(output_tokens=3), "has its own lengths"),
        (AZURE.replace("2023-11-17", "17/11/2023"), {}, "line 3: write the time as"),
        (AZURE.replace(",40,", ",4,000,"), {}, "line 2 has 4 cells"),
        (AZURE.splitlines()[0], {}, "has no requests"),
        (json.dumps(dict(requests=[dict(t=0)])), {}, "needs 'in' and 'out'"),
        (json.dumps(SESSION), dict(speedup="1,2"), "Give one number"),
        (json.dumps(dict(requests=[agent_request(9, 70, [])])), dict(duration=5), "no request in its first 5 seconds"),
        ("hello\n", {}, "is not a workload"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(replay, text, flags, cause):
    with pytest.raises(Refused, match=cause):
        replay(text, **flags)


@pytest.mark.parametrize("rows", [MOONCAKE * 100, [dict(prompt="a long enough prompt " * 3)] * 300])
def test_a_pipe_is_read_whole(rows):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write(jsonl(rows))
        pipe.close()
        workload = load_workload(BenchOptions.from_flags({"workload": f"/dev/fd/{reader}"}))
    assert workload.num_requests(workload.loads[0]) == 300


def test_a_trace_over_the_limit_must_be_cut(replay, monkeypatch):
    monkeypatch.setattr(trace_files, "MAX_REQUESTS", 2)
    text = jsonl([*MOONCAKE, dict(MOONCAKE[0], timestamp=10_000)])
    with pytest.raises(Refused, match="--duration or --requests"):
        replay(text)
    assert len(replay(text, duration=5)) == 2


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9))), st.integers(1, 40))
def test_a_fitted_prompt_has_its_length_and_its_prefix(prefix, length):
    spans = [range(start, start + size) for start, size in prefix]
    numbers = [number for span in fit_spans(spans, length, "own") for number in span]
    wanted = [number for span in spans for number in span][:length]
    assert len(numbers) == length and numbers[: len(wanted)] == wanted


def test_a_real_deployment_reuses_a_traces_prefixes(tiny, disagg):
    too_long = dict(timestamp=0, input_length=5000, output_length=1)
    Path("trace.jsonl").write_text(jsonl([*MOONCAKE, too_long]))
    with local_stack(tiny("llama")) as stack:
        result = disagg("bench", "--url", stack.url, "--workload", "trace.jsonl", "--concurrency", 1, "--json")
    (run,) = result.json["runs"]
    assert (result.status, run["succeeded"], run["too_long"]) == (0, 3, 1)
    assert run["counters"]["prompt_tokens_cached"] == 512 + 1024

import asyncio
import gc
import json
import math
import socket
import statistics
import threading
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import api_client
from launcher.bench.config import BenchOptions
from launcher.bench.lengths import parse_lengths
from launcher.bench.load import RequestTrace, poisson_times
from launcher.bench.prompts import words
from launcher.bench.report import summarize
from launcher.bench.runner import BenchResult
from launcher.bench.winner import write_winner
from launcher.bench.workload import PromptRow, load_workload
from launcher.config.deployment import load_config
from launcher.endpoint import Endpoint
from launcher.errors import Failed
from launcher.harness import ServerUnderTest, base_url
from tests.deployments import disagg as disagg_process
from tests.fake_server import disagg, fake_server  # noqa: F401
from tests.launcher.planning.test_plan import LLAMA_8B
from tests.local_stack import local_stack
from topology.errors import Refused

# ruff: noqa: F811
SMALL = ("--input-tokens", 40, "--output-tokens", 4)


def stream(body):
    if not body.get("stream"):
        return {"choices": [{"text": "a"}]}
    piece = {"delta": {"content": "a"}} if "messages" in body else {"text": "a"}
    usage = {"prompt_tokens": 7, "completion_tokens": body["max_tokens"]}
    last = [{"choices": [{"finish_reason": "length"}]}, {"choices": [], "usage": usage}]
    return [{"choices": [{"delta": {"role": "assistant"}}]}, *[{"choices": [piece]}] * body["max_tokens"], *last]


def measured(server):
    return [request.body for request in server.seen if request.body.get("stream")]


@pytest.fixture(scope="module")
def stack(tiny):
    with local_stack(tiny("llama")) as stack:
        yield stack


def test_stages_kv_and_files_from_a_real_deployment(stack, disagg):
    flags = ("--requests", 6, *SMALL, "--max-gap-ms", 1e6, "--output", "out/report.json", "--plot", "plot.PNG")
    result = disagg("bench", "--url", stack.url, *flags)
    assert result.status == 0, result.err
    assert all(word in result.out for word in ("TTFT", "transfer", "6 of 6 met the SLOs", "KV moved"))
    (run,) = json.loads(Path("out/report.json").read_text())["runs"]
    assert list(run["stages_ms"]) == ["queue", "prefill", "transfer", "decode"]
    assert [(row["prompt_tokens"], row["output_tokens"]) for row in run["traces"]] == [(40, 4)] * 6
    assert run["counters"]["kv_tokens_received"] == 6 * 40
    assert run["counters"]["kv_bytes_sent"] >= 6 * 40 * 3 * 2 * 2 * 16 * 4
    assert Path("plot.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("busy_polls", "bytes_sent"), [(2, 100), (math.inf, 0)])
def test_the_counters_are_read_once_prefill_has_sent_all_or_a_limit_has_passed(monkeypatch, busy_polls, bytes_sent):
    polls = count()

    def status():
        figures = {"free_blocks": 7} if next(polls) < busy_polls else {"free_blocks": 8, "kv_bytes_sent": 100}
        return {"instances": [{"name": "p", "role": "prefill", "state": "ready", "total_blocks": 8, **figures}]}

    async def read(url):
        async with api_client.connect(Endpoint(url), None, timeout=30) as client:
            return await client.settled_status()

    monkeypatch.setattr(api_client, "COUNTER_LAG", 0)
    monkeypatch.setattr(api_client, "MAX_SENDING_SECONDS", 30 if bytes_sent else 0.1)
    with fake_server(pages={"/status": status}) as server:
        assert asyncio.run(read(server.url)).total("kv_bytes_sent") == bytes_sent


def test_no_run_finds_an_earlier_run_or_its_warm_up_in_the_cache(stack, disagg):
    Path("rows.jsonl").write_text(json.dumps({"prompt": "word " * 20}))
    for flags in 2 * [("--workload", "rows.jsonl"), ("--workload", "shared-prefix", "--prefix-tokens", 64, *SMALL[:2])]:
        result = disagg("bench", "--url", stack.url, *flags, "--requests", 1, *SMALL[2:], "--json")
        assert result.json["runs"][0]["counters"]["prompt_tokens_cached"] == 0


def test_a_chat_resends_its_history_and_moves_only_what_is_new(stack, disagg):
    flags = ("--workload", "chat", "--prefix-tokens", 320, "--turns", 3, "--requests", 5, "--concurrency", 1, *SMALL)
    (run,) = disagg("bench", "--url", stack.url, *flags, "--json").json["runs"]
    assert [row["prompt_tokens"] for row in run["traces"]] == [360, 404, 448, 360, 404]
    assert 320 + 5 * 40 <= run["counters"]["kv_tokens_received"] <= 320 + 5 * (40 + 16)


def test_every_kind_of_failure_is_counted_and_shown(disagg):
    bad = iter([
        lambda body: (500, {"error": {"message": "on \x1b[2Jfire"}}),
        lambda body: stream(body)[:3],
        lambda body: [*stream(body)[:3], {"error": {"message": "decode died"}}],
        lambda body: b"data: <html>\n\n",
        lambda body: [{"choices": "none"}],
    ])  # fmt: skip
    with fake_server(lambda body: next(bad, stream)(body)) as server:
        flags = ("--plain", "--warmup", 0, "--requests", 8, *SMALL, "--output", "out.json")
        result = disagg("bench", "--url", server.url, *flags)
    assert result.status == 1
    assert "3 requests succeeded and 5 failed" in result.out
    assert all(why in result.out for why in (r"HTTP 500: on \x1b[2Jfire", "unfinished", "decode died", "not a JSON"))
    (run,) = json.loads(Path("out.json").read_text())["runs"]
    assert len(run["traces"]) == 8
    assert run["output_tokens_per_s"] == pytest.approx(4 * run["requests_per_s"], rel=0.01)


def test_concurrency_is_reached_and_never_exceeded(disagg):
    together, inside, peaks = threading.Barrier(3, timeout=30), [], []

    def wait_for_the_others(body):
        inside.append(None)
        peaks.append(len(inside))
        together.wait()
        inside.pop()
        return stream(body)

    with fake_server(wait_for_the_others) as server:
        result = disagg("bench", "--url", server.url, "--plain", "--warmup", 0, "--requests", 9, "--concurrency", 3)
    assert (result.status, max(peaks), len(peaks)) == (0, 3, 9)


def test_the_clients_garbage_collector_cannot_stall_the_timed_streams(disagg):
    was_enabled = []
    with fake_server(lambda body: was_enabled.append(gc.isenabled()) or stream(body)) as server:
        assert disagg("bench", "--url", server.url, "--requests", 3, *SMALL).status == 0
    assert was_enabled[-3:] == [False] * 3 and gc.isenabled()


def test_poisson_arrivals_do_not_wait_for_answers(disagg):
    everyone = threading.Barrier(20, timeout=30)
    with fake_server(lambda body: (everyone.wait(), stream(body))[1]) as server:
        result = disagg("bench", "--url", server.url, "--plain", "--warmup", 0, "--requests", 20, "--rate", 500)
    assert result.status == 0
    assert list(islice(poisson_times(50, 0), 5001))[-1] == pytest.approx(100, rel=0.05)


def test_a_strict_server_gets_text_and_openai_fields_only(disagg):
    def strict(body):
        known = {"model", "prompt", "max_tokens", "temperature", "stream", "stream_options"}
        return stream(body) if body.keys() <= known and isinstance(body["prompt"], str) else (400, {})

    with fake_server(strict) as server:
        flags = (
            "bench",
            "--url",
            server.url + "/v1/",
            "--workload",
            "chat",
            "--requests",
            4,
            *SMALL,
            "--api-key",
            "k3y",
        )
        assert "Try --plain" in disagg(*flags).err
        result = disagg(*flags, "--plain", "--json")
    assert result.status == 0
    assert "k3y" not in result.out + result.err
    assert server.seen[-1].headers["Authorization"] == "Bearer k3y"
    before, last = (body["prompt"] for body in measured(server)[-2:])
    assert last.startswith(before + "aaaa")


def test_a_workload_file_as_windows_saves_it(disagg):
    rows = [
        '{"Prompt": " é\u2028 ", "max_tokens": "2"}',
        "",
        '{"messages": [{"role": "user", "content": "b"}]}',
        '{"prompt": [1]}',
    ]
    Path("rows.jsonl").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    with fake_server(stream) as server:
        flags = ("--workload", "rows.jsonl", "--warmup", 0, "--concurrency", 1, "--output-tokens", 3)
        assert disagg("bench", "--url", server.url, *flags).status == 0
    assert [(each.path[4:], each.body.get("prompt"), each.body["max_tokens"]) for each in server.seen] == [
        ("completions", " é\u2028 ", 2), ("chat/completions", None, 3), ("completions", [1], 3),
    ]  # fmt: skip


@given(st.binary(max_size=40) | st.dictionaries(
    st.sampled_from(["prompt", "messages", "max_tokens", "x"]),
    st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3),
).map(lambda row: json.dumps(row).encode()))  # fmt: skip
def test_any_workload_file_is_read_or_refused_by_name(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "any.jsonl").write_bytes(content)
    try:
        assert all(row.prompt or row.messages for row in PromptRow.read_file(path))
    except Refused as error:
        assert str(path) in str(error)


def test_the_figures_of_known_traces():
    traces = [
        RequestTrace(10, [0.1, 0.11, 0.12], 0.2, 50, 3),
        RequestTrace(10, [0.3, 0.31], 0.4, 50, 2),  # late
        RequestTrace(11, [0.1, 0.2], 0.3, 50, 2),  # slow
        RequestTrace(11, [0.1, 0.2], 0.3, 50, 11),  # ten tokens in its second chunk
        RequestTrace(11, [0.001], 1.0, 50, 1, error="broken"),
    ]
    summary = summarize(BenchResult("x", None, traces), BenchOptions(max_first_token_ms=200, max_gap_ms=20))
    assert (summary["seconds"], summary["failed"], summary["output_tokens_per_s"]) == (2, 1, 9)
    assert summary["goodput"] == {"requests": 2, "requests_per_s": 1}
    assert summary["first_token_ms"] == {"mean": 150, "p50": 100, "p90": 240, "p99": 294, "max": 300}
    assert (summary["gap_ms"]["p50"], summary["gap_ms"]["max"]) == (10, 100)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 0", "--rate: should be greater than 0"),
        ("--requests many", "--requests: should be a valid integer"),
        ("--rate 1 --concurrency 2", "give one"),
        ("--workload randm", "not random, shared-prefix, chat or a file"),
        ("--workload rows.jsonl --requests 2", "has 1 rows"),
        ("--workload rows.jsonl --output rows.jsonl", "would overwrite"),
        ("--rate 4,x", "--rate: should be a valid number, not 'x'"),
        ("--concurrency ,", "--concurrency: should be a valid integer"),
        ("--duration 5", "--duration needs a trace or --rate"),
        ("--workload rows.jsonl --rate 1,2 --duration 1", "make 2, but rows.jsonl has 1 rows"),
        ("--input-tokens 9-3", "runs backwards"),
        ("--output-tokens 0", "--output-tokens: '0' is not a length"),
        ("--input-tokens lognormal:1000", "the context holds 2048"),
        ("--top-p 90", "--top-p: should be less than or equal to 1"),
        ("--plain --top-k 5", "--top-k is not one of OpenAI's"),
        ("--turns 2", "--turns needs --workload chat"),
        ("--plot out.txt", "must end in"),
        ("--output rows.jsonl/out.json", "cannot be written"),
        ("--prefill-tp 2", "--prefill-tp is for a launch"),
        ("--sweep", "leave out --url"),
        ("--model other", "serves fake, not other"),
        ("--input-tokens 2000", "the context holds 2048"),
    ],
)
def test_bad_input_is_refused_before_any_request(disagg, flags, message):
    Path("rows.jsonl").write_text('{"prompt": "a"}')
    with fake_server(stream, {"/v1/models": lambda: {"data": [{"id": "fake", "max_model_len": 2048}]}}) as server:
        result = disagg("bench", "--url", server.url, *flags.split())
    assert (result.status, server.seen) == (2, [])
    assert message in result.err


def test_without_a_model_it_measures_the_base_model_and_not_an_adapter(disagg):
    cards = [{"id": "pirate", "parent": "fake"}, {"id": "fake", "max_model_len": 2048}]
    with fake_server(stream, {"/v1/models": lambda: {"data": cards}}) as server:
        assert "the context holds 2048" in disagg("bench", "--url", server.url, "--input-tokens", 2000).err


def test_lengths_follow_their_distribution_and_the_seed():
    def lengths(**flags):
        options = BenchOptions(requests=2000, input_tokens="3-5", output_tokens="lognormal:200:0.7:600", **flags)
        workload = load_workload(options)
        bodies = [each.turns[0].make_body() for each in workload.conversations(words, workload.loads[0], None)]
        return [len(body["prompt"].split()) for body in bodies], [body["max_tokens"] for body in bodies]

    inputs, outputs = lengths()
    assert set(inputs) == {3, 4, 5}
    assert statistics.quantiles(outputs) == pytest.approx([125, 200, 321], rel=0.06)  # 200 * exp(+-0.674 * 0.7)
    assert max(outputs) == 600
    assert lengths() == (inputs, outputs) != lengths(seed=1)


@given(st.from_regex(r"(lognormal:)?[0-9]{1,3}([-:][0-9.]{1,3}){0,2}", fullmatch=True))
def test_a_length_is_refused_or_reads_back_from_the_report(text):
    try:
        lengths = parse_lengths(text)
    except ValueError as error:
        assert any(why in str(error) for why in ("not a length", "backwards", "less than the median"))
    else:
        assert parse_lengths(lengths.as_option()) == lengths


def test_a_rows_sampling_options_win_over_the_flags(disagg):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "Top-P": "0.5", "temperature": 0, "seed": 7}')
    keys = ("temperature", "top_p", "presence_penalty", "seed")
    with fake_server(stream) as server:
        for flags in ([], ["--top-p", 0.9, "--presence-penalty", 1]):
            disagg("bench", "--url", server.url, "--workload", "rows.jsonl", "--warmup", 0, "--concurrency", 1, *flags)
    assert [tuple(map(body.get, keys)) for body in measured(server)] == [
        (0, None, None, None), (0, 0.5, None, 7), (1, 0.9, 1, None), (0, 0.5, 1, 7),
    ]  # fmt: skip


def test_several_rates_make_a_goodput_curve(stack, disagg):
    flags = ("--rate", "50,100", "--duration", 0.04, "--input-tokens", "20-60", "--output-tokens", 4, "--top-k", 5)
    files = ("--plot", "curve.svg", "--output", "out.json")
    result = disagg("bench", "--url", stack.url, *flags, "--max-worst-gap-ms", 1e6, *files)
    assert [line.split()[1] for line in result.out.splitlines()] == ["rate", "50", "100"]
    report = json.loads(Path("out.json").read_text())
    assert [(run["rate"], run["succeeded"], run["good_share"]) for run in report["runs"]] == [(50, 2, 1), (100, 4, 1)]
    assert [run["counters"]["prompt_tokens_cached"] for run in report["runs"]] == [0, 0]
    assert [report["options"][key] for key in ("rate", "concurrency", "output_tokens")] == [[50, 100], 8, 4]
    assert "Goodput" in Path("curve.svg").read_text()


def test_a_url_where_nothing_listens_is_refused(disagg):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # so that no other test's server gets the port
        result = disagg("bench", "--url", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert result.status == 2
    assert "Check --url" in result.err


def test_urls_as_people_paste_them():
    spellings = ("localhost:8000", "http://localhost:8000/", " http://localhost:8000/v1/chat/completions")
    assert {base_url(each) for each in spellings} == {"http://localhost:8000"}
    for bad in ("ftp://localhost", "localhost:port", "http://", "http://me:secret@localhost"):
        with pytest.raises(Refused):
            base_url(bad)


def swept(disagg, *flags):
    return disagg("bench", "--sweep", "--dry-run", *flags).out.splitlines()


def test_a_sweep_fills_the_gpus_in_every_way_that_the_model_allows(tiny, disagg):
    assert swept(disagg, "--model", tiny("llama"), "--num-gpus", 4) == [
        "1 prefill + 3 decode", "2 prefill + 2 decode", "2 prefill + 1 decode TP 2", "3 prefill + 1 decode",
        "1 prefill TP 2 + 2 decode", "1 prefill TP 2 + 1 decode TP 2",
        "4 colocated", "2 colocated TP 2", "1 colocated TP 4",
    ]  # fmt: skip
    held = swept(disagg, "--model", tiny("llama-linear"), "--num-gpus", 4, "--prefill-tp", 3)
    assert held == ["1 prefill TP 3 + 1 decode", "4 colocated", "2 colocated TP 2", "1 colocated TP 3"]
    assert swept(disagg, "--num-gpus", 1, "--share-gpus") == ["1 prefill + 1 decode", "1 colocated"]
    staged = swept(disagg, "--num-gpus", 3, "--prefill-pp", 2, "--target-gap-ms", 20)
    assert staged == ["1 prefill PP 2 + 1 decode", "3 colocated", "1 colocated TP 2"]
    assert "Add --share-gpus" in disagg("bench", "--sweep", "--dry-run", "--num-gpus", 1).err


@pytest.mark.parametrize(("fastest", "beats"), [((2, 1), True), ((0, 3), False)])
def test_a_sweep_says_whether_colocated_is_faster_and_writes_the_winner(tiny, disagg, monkeypatch, fastest, beats):
    def timed(runs, workload, options):
        (result,) = runs
        shape = (result.server.config.prefill.instances, result.server.config.decode.instances)
        result.traces.append(RequestTrace(0, [0.1], 1 if shape == fastest else 2, 1, 10))
        if shape == (1, 2):  # the fastest of all, but for its failure
            result.traces += [RequestTrace(0, [0.1], 1, 1, 1000), RequestTrace(0, error="lost")]

    monkeypatch.setattr("launcher.bench.runner.measure", timed)
    flags = ("--model", tiny("llama"), "--device", "cpu", "--kv-cache-memory", "8M", "--api-key", "k3y")
    Path("three.yaml").write_text("decode: {instances: 2}")
    result = disagg("bench", "three.yaml", "--sweep", *flags, "--plot", "sweep.svg", "--json")
    assert (result.status, result.json["beats_colocated"], len(result.json["runs"])) == (1, beats, 3)
    best = load_config(Path("disagg-best.yaml"), {})
    assert (best.prefill.instances, best.decode.instances, best.colocated, best.api_key) == (*fastest, not beats, [])
    assert "3 colocated" in Path("sweep.svg").read_text()


@pytest.fixture
def sweep(tiny, disagg, monkeypatch):
    """A sweep in which each deployment's one request has a TTFT of 100 ms."""

    def timed(runs, workload, options):
        runs[0].traces.append(RequestTrace(0, [0.1], 1, 1, 10))

    monkeypatch.setattr("launcher.bench.runner.measure", timed)
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)
    common = ("--model", tiny("llama"), "--device", "cpu", "--kv-cache-memory", "8M")
    return lambda *flags: disagg("bench", "--sweep", *common, *flags)


def test_a_sweep_overwrites_only_a_file_that_was_named(sweep):
    mine = Path("disagg-best.yaml")
    mine.write_text("mine")
    assert "disagg-best-2.yaml" in sweep().err and "disagg-best-3.yaml" in sweep().err
    assert mine.read_text() == "mine"
    assert sweep("--best", mine).status == 0 and load_config(mine, {}).device == "cpu"


@pytest.mark.parametrize(
    "flags, target",
    [
        ("--max-ttft-ms 500", None),
        ("--max-tpot-ms 50", 45),
        ("--max-tpot-ms 50 --max-itl-ms 40", 32),
        ("--max-tpot-ms 50 --target-gap-ms 0", 0),
    ],
)
def test_a_sweep_takes_its_itl_target_from_the_slos_unless_one_is_given(sweep, flags, target):
    assert sweep(*flags.split(), "--best", "best.yaml").status == 0
    assert load_config(Path("best.yaml"), {}).target_gap_ms == target


def test_a_sweep_with_vllm_gets_no_itl_target(tiny, disagg):
    flags = ("--num-gpus", 2, "--engine", "vllm", "--max-tpot-ms", 50)
    assert "1 prefill + 1 decode" in swept(disagg, tiny("llama"), *flags)


def test_a_sweep_has_no_winner_if_no_request_was_good(sweep):
    result = sweep("--max-first-token-ms", 50, "--json")
    assert (result.json["best"], result.json["beats_colocated"]) == (None, None)
    assert "no winner" in result.err and not list(Path().glob("*.yaml"))


def test_the_winner_loads_real_weights(sweep):
    assert "weights are random" in sweep("--load-format", "dummy").err
    assert load_config(Path("disagg-best.yaml"), {}).load_format == "auto"
    roles = {"decode": {"vllm_args": "--load_format=dummy"}}
    config = load_config(None, {"vllm_args": "--load-format dummy --served-name dummy"} | roles)
    write_winner(config, 1, [], Path("vllm.yaml"))
    winner = load_config(Path("vllm.yaml"), {})
    assert (winner.engine, winner.role("decode").vllm_args) == ("vllm", ["--served-name", "dummy"])


def test_the_winner_neither_loses_nor_leaks_keys(sweep, disagg, monkeypatch):
    Path("serve.yaml").write_text("api_key: [a, b]")
    best = Path("best.yaml")
    best.touch(0o644)
    sweep("serve.yaml", "--best", best)
    assert load_config(best, {}).api_key == ["a", "b"] and best.stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("DISAGG_API_KEY", "hunter2")
    monkeypatch.setenv("DISAGG_ADMIN_KEY", "hunter2-admin")
    assert "set DISAGG_ADMIN_KEY" in sweep("serve.yaml", "--best", best).err
    monkeypatch.delenv("DISAGG_API_KEY")
    assert "hunter2" not in best.read_text() and "requires an API key" in disagg("launch", best).err


def test_a_sweep_lists_only_splits_that_hold_the_model_and_the_workload(disagg):
    Path("config.json").write_text(json.dumps(LLAMA_8B))
    options = (".", "--num-gpus", 4, "--gpu-memory")
    at_tp_2 = ["1 prefill TP 2 + 1 decode TP 2", "2 colocated TP 2", "1 colocated TP 4"]
    assert swept(disagg, *options, "16GiB") == swept(disagg, *options, "16GiB", "--", "--seed", 1) == at_tp_2
    assert "4 colocated" in swept(disagg, *options, "24GiB")
    assert swept(disagg, *options, "24GiB", "--input-tokens", 50000) == at_tp_2
    assert "Memory is not checked" in disagg("bench", "--sweep", "--dry-run", ".", "--num-gpus", 4).err


@pytest.mark.parametrize(
    ("limit", "best"), [("--max-gap-ms", "2 colocated"), ("--max-worst-gap-ms", "1 prefill + 1 decode")]
)
def test_only_the_worst_gap_sees_a_stall(tiny, disagg, monkeypatch, limit, best):
    def timed(runs, workload, options):
        for run in runs:
            stalled = RequestTrace(0, [0.1, 0.11, 0.2, 0.21], 1, 1, 4)  # gaps of 37 ms on average, and 90 at worst
            steady = RequestTrace(0, [0.1, 0.14, 0.18, 0.22], 2, 1, 4)
            run.traces += [stalled if run.server.config.colocated else steady] * run.load.concurrency

    monkeypatch.setattr("launcher.bench.runner.measure", timed)
    flags = (tiny("llama"), "--device", "cpu", "--kv-cache-memory", "8M", "--concurrency", "1,3")
    report = disagg("bench", "--sweep", *flags, limit, 50, "--json").json
    assert (report["best"], len(report["runs"])) == (best, 4)
    assert "1 prefill + 1 decode at concurrency 3 gives 1.5" in report["verdict"]


def test_a_launch_that_fails_is_reported_and_the_next_one_runs(tiny, disagg, monkeypatch):
    launches = count()

    @contextmanager
    def serving(target):
        if not next(launches):
            raise Failed("out of memory")
        with fake_server(stream) as server:
            yield Endpoint(server.url)

    monkeypatch.setattr(ServerUnderTest, "serving", serving)
    flags = ("--model", tiny("llama"), "--served-model-name", "fake", "--device", "cpu", "--requests", 2, *SMALL)
    result = disagg("bench", "--compare", *flags)
    assert (result.status, next(launches)) == (1, 2)
    assert "1 prefill + 1 decode: The run failed: out of memory" in result.out
    assert "no comparison" in result.out


@pytest.mark.slow
def test_a_real_sweep_writes_a_config_that_plans(tiny, tmp_path):
    flags = ["--model", tiny("llama"), "--kv-cache-memory", "8M", "--device", "cpu", "--requests", 8, *SMALL]
    flags += ["--local-prefill-tokens", 0]  # otherwise decode may compute some prompts itself
    result = disagg_process("bench", "--sweep", *flags, "--best", tmp_path / "best.yaml", "--json")
    assert result.returncode == 0, result.stderr
    assert [run["counters"]["kv_tokens_received"] for run in json.loads(result.stdout)["runs"]] == [8 * 40, 0]
    assert disagg_process("plan", tmp_path / "best.yaml").returncode == 0

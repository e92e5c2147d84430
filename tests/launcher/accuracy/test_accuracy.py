import json
import re
import signal
import subprocess
import threading
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disagg.router import dispatch
from launcher.accuracy import gsm8k as gsm8k_module
from launcher.accuracy.config import (
    VLLM_SWITCHES,
    VLLM_VALUE_FLAGS,
    AccuracyOptions,
    Gsm8kOptions,
    translate_serve_args,
)
from launcher.accuracy.gsm8k import (
    SCORINGS,
    Gsm8kDataset,
    Gsm8kProblem,
    confidence_interval,
    load_dataset,
    passing_range,
)
from launcher.accuracy.report import prove_transfer
from launcher.accuracy.runner import list_runs
from launcher.api_client import StatusDelta, StatusSnapshot
from launcher.config.deployment import load_config
from launcher.config.vllm_options import SHORT_FLAGS
from launcher.endpoint import Endpoint
from launcher.errors import Failed
from launcher.harness import ServerUnderTest
from tests.deployments import ROOT, command, environment, eventually
from tests.fake_server import disagg, fake_server  # noqa: F401
from tests.local_stack import local_stack
from topology.errors import Refused

# ruff: noqa: F811
ROWS = [{"question": f"What is {n} thousand?", "answer": f"It is <<{n}*1000>>.\n#### {n},000"} for n in range(1, 11)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


@pytest.fixture
def gsm8k(disagg):
    Path("data").mkdir()
    for name in ("train.jsonl", "test.jsonl"):
        Path("data", name).write_bytes(JSONL)
    return lambda *flags: disagg("accuracy", "--data", "data", "--num-questions", 10, *flags)


def number_asked(body):
    return int(re.findall(r"What is (\d+)", body["prompt"])[-1])


def right_up_to(last):
    return lambda body: {"choices": [{"text": f" #### {number_asked(body) if number_asked(body) <= last else 0}000"}]}


def status(engine="native", **decode):
    instances = [{"name": "prefill-0", "role": "prefill"}, {"name": "decode-0", "role": "decode", **decode}]
    return {"engine": engine, "instances": [{"state": "ready", **each} for each in instances]}


@contextmanager
def deployment(complete):
    with fake_server(complete, {"/status": lambda: status(kv_tokens_received=50 * len(server.seen))}) as server:
        yield server


def checks(result, run=0):
    return {check["name"]: check["passed"] for check in result.json["runs"][run]["checks"]}


def test_the_score_its_interval_every_answer_and_junit(gsm8k):
    with deployment(right_up_to(7)) as server:
        result = gsm8k("--url", server.url, "--expected", 0.72, "--output", "out/a.json", "--junit", "out/a.xml")
    assert result.status == 0
    assert "0.700 (7 of 10; 95% interval 0.397 to 0.892)" in result.out
    answers = json.loads(Path("out/a.json").read_text())["runs"][0]["answers"]
    assert [answer["correct"] for answer in answers] == [True] * 7 + [False] * 3
    assert (answers[0]["text"], answers[0]["expected"]) == (" #### 1000", "1000")
    assert ElementTree.parse("out/a.xml").getroot().attrib == {"tests": "3", "failures": "0", "skipped": "0"}
    assert {request.headers["X-Disagg-Route"] for request in server.seen} == {"handoff"}
    assert server.seen[0].body["stop"] == ["Question:", "</s>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("scoring", "expected", "exit_status"),
    [
        ("lm-eval", 0.75, 0),
        ("lm-eval", 0.76, 1),
        ("lm-eval", 0.64, 1),
        ("vllm", 0.78, 0),
        ("vllm", 0.79, 1),
        ("vllm", 0, 0),
    ],
)
def test_each_scoring_has_its_own_rule_for_passing(gsm8k, scoring, expected, exit_status):
    with deployment(right_up_to(7)) as server:
        assert gsm8k("--url", server.url, "--scoring", scoring, "--expected", expected).status == exit_status


def test_failed_requests_are_failures_not_wrong_answers_and_the_rest_is_saved(gsm8k):
    def flaky(body):
        return (503, {"error": {"message": "<b>\x00\ud800&"}}) if number_asked(body) > 8 else right_up_to(10)(body)

    with deployment(flaky) as server:
        result = gsm8k("--url", server.url, "--expected", 1, "--junit", "a.xml")
    assert result.status == 1
    saved = Path(re.search("The report is in (.*)", result.err)[1])
    (run,) = json.loads(saved.read_text())["runs"]
    assert (run["accuracy"], run["answered"], run["failed"], len(run["answers"])) == (1, 8, 2, 10)
    (failure,) = ElementTree.parse("a.xml").iter("failure")
    assert failure.get("message") == r"2 of 10 failed, most with: HTTP 503: <b>\x00\ud800&"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_its_answers(gsm8k, ending):
    release = threading.Event()

    def stuck_at_four(body):
        return (number_asked(body) < 4 or release.wait(100)) and right_up_to(10)(body)

    with deployment(stuck_at_four) as server:
        flags = [
            "--data",
            "data",
            "--num-questions",
            "10",
            "--expected",
            "1",
            "--concurrency",
            "1",
            "--output",
            "a.json",
        ]
        run = command("accuracy", "--url", server.url, *flags)
        with subprocess.Popen(run, env=environment(), stderr=subprocess.PIPE, text=True) as process:
            eventually(lambda: len(server.seen) == 4)
            process.send_signal(ending)
            assert "Traceback" not in process.communicate()[1]
        release.set()
    report = json.loads(Path("a.json").read_text())
    assert (process.returncode, report["passed"], len(report["runs"][0]["answers"])) == (128 + ending, False, 3)


def test_silent_recomputation_fails_a_real_deployment_whatever_the_score(gsm8k, tiny, monkeypatch):
    flags = ("--expected", 0, "--tolerance", 1, "--max-tokens", 3, "--json")
    with local_stack(tiny("llama"), router={"local_prefill_tokens": 2000}) as stack:
        assert checks(gsm8k("--url", stack.url, *flags)) == {"requests": True, "accuracy": True, "transfer": True}
        make = dispatch.RouteOverride
        monkeypatch.setattr(dispatch, "RouteOverride", lambda **_: make(alone="decode-0"))
        result = gsm8k("--url", stack.url, *flags)
    assert (result.status, checks(result)) == (1, {"requests": True, "accuracy": True, "transfer": False})


@pytest.mark.parametrize(
    ("engine", "received", "computed", "restarts", "problem"),
    [
        ("native", 100, 0, 0, None),
        ("native", 100, 1, 0, "computed 1 prompt tokens itself"),
        ("native", 99, 0, 0, "only 99 of 100"),
        ("native", 0, 0, 0, "no KV"),
        ("native", 100, 0, 1, "decode-0 restarted"),
        ("vllm", 96, 4, 0, None),
        ("vllm", 95, 5, 0, "computed 5 prompt tokens itself"),
    ],
)
def test_the_proof_allows_vllm_one_token_a_request(engine, received, computed, restarts, problem):
    before = StatusSnapshot(**status(engine, kv_tokens_received=7, prompt_tokens_computed=7))
    after = StatusSnapshot(
        **status(engine, kv_tokens_received=7 + received, prompt_tokens_computed=7 + computed, restarts=restarts)
    )
    found = prove_transfer(StatusDelta(before, after), requests=4, uncached_tokens=100).problem
    assert problem in found if problem else found is None


def test_a_server_that_cannot_prove_a_transfer_is_scored_only_on_request(gsm8k):
    with fake_server(right_up_to(10)) as server:
        refused = gsm8k("--url", server.url, "--expected", 1)
        scored = gsm8k("--url", server.url, "--expected", 1, "--colocated", "--json")
    assert (refused.status, refused.out) == (2, "")
    assert "add --colocated" in refused.err
    assert (scored.status, checks(scored)["transfer"]) == (0, None)


def test_files_run_in_turn_each_with_its_own_env_and_a_failure_stops_no_other(gsm8k, tiny, monkeypatch):
    launched = []

    @contextmanager
    def serving(target):
        launched.append(target.config.role("decode").env)
        if len(launched) == 1:
            raise Failed("out of memory")
        with deployment(right_up_to(10)) as server:
            yield Endpoint(server.url)

    monkeypatch.setattr(ServerUnderTest, "serving", serving)
    common = f"model_name: {tiny('llama')}\naccuracy_threshold: 1\n"
    Path("a.yaml").write_text(common + "env: {ONLY_A: 010}")
    Path("b.yaml").write_text(common)
    flags = ("--served-model-name", "fake", "--device", "cpu")
    assert gsm8k("a.yaml", "b.yaml", "missing.yaml", *flags).status == 2
    result = gsm8k("a.yaml", "b.yaml", *flags, "--json")
    assert launched == [{"ONLY_A": "010"}, {}]
    assert (result.status, [run["passed"] for run in result.json["runs"]]) == (1, [False, True])


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("", JSONL, "Give one with --expected"),
        ("--expected 41", JSONL, "--expected: should be less than or equal to 1"),
        ("--expected 1", JSONL[:-20], "test.jsonl, line 10: not valid JSON"),
        ("--expected 1", JSONL[: JSONL.index(b"\n")], "has 1 rows, and 10 are needed"),
        ("--expected 1", b"", "is empty"),
        ("--expected 1", b'{"question": "q", "answer": "7"}', "line 1: answer: must end with '#### '"),
        ("--expected 1", JSONL.decode().encode("utf-16"), "not UTF-8"),
        ("--expected 1 --data nowhere", JSONL, "Cannot read nowhere/train.jsonl"),
        ("--expected 1 --output data/test.jsonl", JSONL, "would overwrite"),
        ("--expected 1 --junit data", JSONL, "cannot be written"),
        ("--expected 1 --engine vllm --vllm-command no-such-vllm", JSONL, "vLLM is not installed"),
        ("--expected 1 --engine vllm --prefill-block-size 32 --decode-block-size 16", JSONL, "NixlConnector needs"),
        ("--parity", JSONL, "--num-questions is for GSM8K"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_input_is_refused_before_anything_starts(gsm8k, tiny, monkeypatch, flags, content, message):
    monkeypatch.delattr(ServerUnderTest, "serving")
    Path("data/test.jsonl").write_bytes(content)
    result = gsm8k("--model", tiny("llama"), "--device", "cpu", *flags.split())
    assert result.status == 2
    assert message in result.err


def test_data_as_windows_saves_it(gsm8k):
    Path("data/test.jsonl").write_bytes(b"\xef\xbb\xbf" + JSONL.replace(b"\n", b"\r\n\r\n").replace(b'"q', b'"Q'))
    data = load_dataset(Path("data"))
    assert data.test == data.train == [Gsm8kProblem(**row) for row in ROWS]


def test_the_data_is_downloaded_once_checked_and_fetched_again_if_damaged(tmp_path, monkeypatch):
    replies = [JSONL[:-9], JSONL, (404, {}), JSONL, JSONL]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(gsm8k_module, "SHA256", dict.fromkeys(gsm8k_module.SHA256, sha256(JSONL).hexdigest()))
    with fake_server(pages={f"/{name}": lambda: replies.pop(0) for name in gsm8k_module.SHA256}) as server:
        monkeypatch.setattr(gsm8k_module, "DATA_URL", server.url)
        for why in ("wrong SHA-256", "404"):
            with pytest.raises(Refused, match=f"{why}.*--data"):
                load_dataset(None)
        assert load_dataset(None) == load_dataset(None)
        assert len(replies) == 1
        (tmp_path / "disagg/gsm8k/test.jsonl").write_bytes(JSONL[:50])
        assert len(load_dataset(None).test) == 10
    assert sorted(path.name for path in (tmp_path / "disagg/gsm8k").iterdir()) == ["test.jsonl", "train.jsonl"]


def test_the_prompts_of_both_scorings():
    train = [Gsm8kProblem(question=f"q{n}", answer=f"#### {n}") for n in range(gsm8k_module.GSM8K_TRAIN_ROWS)]
    data = Gsm8kDataset(Path(), train, train[-2:])
    expected = "Question: q0\nAnswer: #### 0\n\nQuestion: q1\nAnswer: #### 1\n\nQuestion: q7472\nAnswer:"
    assert SCORINGS["vllm"].prompts(data, 2, 2)[1] == expected
    drawn = [list(map(int, re.findall(r"#### (\d+)", prompt))) for prompt in SCORINGS["lm-eval"].prompts(data, 2, 5)]
    assert drawn == [[6374, 3610, 957, 61, 742], [7462, 6610, 4769, 286, 5501]]  # as lm-eval 0.4.13


@pytest.mark.parametrize(
    ("text", "strict", "last"),
    [
        ("So 3 + 4.\n#### 1,234", "1234", "1234"),
        ("#### -5.", "-5", "5"),
        ("#### 2.50 or #### 7", "2.50", "7"),
        ("It is 18", None, "18"),
        ("#### $18", None, "18"),
        ("No idea, sorry", None, None),
    ],
)
def test_what_counts_as_the_answer(text, strict, last):
    assert (SCORINGS["lm-eval"].extract_answer(text), SCORINGS["vllm"].extract_answer(text)) == (strict, last)


def test_known_scores_and_intervals():
    assert passing_range(Gsm8kOptions(), "qwen/qwen3-0.6b") == (0.36, 0.46)
    with pytest.raises(Refused):
        passing_range(Gsm8kOptions(scoring="vllm"), "Qwen/Qwen3-0.6B")
    assert confidence_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert confidence_interval(34, 100) == pytest.approx((0.2546, 0.4372), abs=1e-4)


def test_an_eval_file_becomes_a_config_and_flags_override_it(tmp_path):
    lines = [
        'Model_Name: "org/model"', 'accuracy_threshold: "0.9"', "num_questions: 7", "max_model_len: 100",
        "server_args: >-",
        "  --enforce-eager --max_model_len=4096 -tp\xa02 --data-parallel-size 2 --enable-expert-parallel",
        """  --no-enable-prefix-caching --speculative-config '{"method": "mtp"}' --kv-cache-dtype nvfp4""",
    ]  # fmt: skip
    (path := tmp_path / "eval.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    (run,) = list_runs([path], {"prefill": {"tp": 1}}, {"num_fewshot": 2}, AccuracyOptions())
    config = run.server.config
    assert run.gsm8k == Gsm8kOptions(scoring="vllm", expected=0.9, num_questions=7, num_fewshot=2)
    assert (config.model, config.max_model_len, config.prefill.tp, config.decode.tp, config.decode.dp) == (
        "org/model",
        4096,
        1,
        2,
        2,
    )
    assert (config.enforce_eager, config.expert_parallel, config.prefix_caching) == (True, True, False)
    assert config.vllm_args == ["--speculative-config", '{"method": "mtp"}', "--kv-cache-dtype", "nvfp4"]


def test_flags_may_complete_a_config_file(tmp_path):
    (path := tmp_path / "config.yaml").write_text("model: a\nexpert_parallel: true\ndual_batch_overlap: true")
    (run,) = list_runs([path], {"decode": {"dp": 2}}, {}, AccuracyOptions())
    assert run.server.config == load_config(path, {"decode": {"dp": 2}})


def test_the_example_eval_files_are_read():
    runs = list_runs(sorted((ROOT / "examples/evals").glob("*.yaml")), {}, {}, AccuracyOptions())
    granite = next(run for run in runs if "granite" in run.name)
    assert (granite.server.config.dtype, passing_range(granite.gsm8k, "")) == ("float32", (0.32, 1))


@given(
    st.lists(
        st.sampled_from(
            [
                *SHORT_FLAGS,
                *(f"--{name}" for name in (*VLLM_SWITCHES, *VLLM_VALUE_FLAGS)),
                "2",
                "0",
                "fp8",
                "-tp=x",
            ]
        )
        | st.text("-=_a1é", max_size=3),
        max_size=6,
    )
)
def test_any_server_arguments_make_a_config_or_are_refused_by_source(words):
    try:
        options = translate_serve_args(words, "here")
    except Refused as error:
        assert str(error).startswith("here: ")
    else:
        assert load_config(None, options).vllm_args == options.get("vllm_args", [])


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_granite_scores_as_plain_transformers_does():
    """Downloads the model, and the data unless GSM8K_DIR names a copy."""
    data = ["--data", folder] if (folder := environment().get("GSM8K_DIR")) else []
    run = command("accuracy", ROOT / "examples/evals/granite-3.1-1b-a400m.yaml", *data, "--json")
    report = json.loads(subprocess.run(run, env=environment(), stdout=subprocess.PIPE, check=True).stdout)
    assert 32 <= report["runs"][0]["correct"] <= 36

"""`disagg simulate`: it runs the real router and engine cores, so its counters must be a real deployment's."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launcher.bench import sweep
from launcher.bench.load import RequestTrace
from launcher.cli import measure
from launcher.config.deployment import load_config
from launcher.simulate import runner
from launcher.simulate.clock import run_virtually
from launcher.simulate.device import Gpu
from tests.deployments import environment
from tests.fake_server import disagg  # noqa: F401
from tests.launcher.planning.test_plan import LLAMA_8B
from tests.local_stack import local_stack

# ruff: noqa: F811
ALONE = ("--colocated", "--decode-instances", 0)
CHATS = ("--workload", "chat", "--prefix-tokens", 300, "--input-tokens", "30-90", "--output-tokens", 40)


@pytest.fixture
def llama(tmp_path):
    folder = tmp_path / "llama"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return folder


def predict(disagg, *flags):
    result = disagg("simulate", *flags, "--json")
    assert result.status == 0, result.err
    assert result.json["predicted"]
    return result.json["runs"][0] if len(result.json["runs"]) == 1 and "--sweep" not in flags else result.json


def test_its_counters_are_those_of_a_real_deployment(tiny, disagg):
    load = (*CHATS[:2], "--prefix-tokens", 100, "--input-tokens", "20-60", "--output-tokens", 5, "--requests", 8)
    with local_stack(tiny("llama")) as stack:
        real = disagg("bench", "--url", stack.url, *load, "--concurrency", 1, "--json").json
    predicted = predict(
        disagg, tiny("llama"), "--dtype", "float32", "--kv-cache-memory", "8M", *load, "--concurrency", 1
    )
    (measured,) = real["runs"]
    assert not real["predicted"] and measured.keys() == predicted.keys()
    for name in ("prompt_tokens_computed", "prompt_tokens_cached", "kv_tokens_received"):
        assert predicted["counters"][name] == measured["counters"][name] > 0
    assert predicted["counters"]["kv_bytes_sent"] == pytest.approx(measured["counters"]["kv_bytes_sent"], rel=0.1)


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ("--prefill-pp", 2, "--decode-tp", 2)),
        ("deepseek-v3", ("--prefill-dp", 2, "--decode-dp", 4, "--expert-parallel")),
        ("deepseek-v4", ("--kv-cache-dtype", "fp8", "--decode-dp", 2, "--expert-parallel", "--colocated")),
        ("qwen3.5-moe", ("--prefill-instances", 2, "--decode-dp", 2)),
        ("gpt-oss", ("--share-gpus", "--local-prefill-tokens", 100)),
    ],
)
def test_every_kind_of_cache_and_layout_answers_every_request(tiny, disagg, monkeypatch, family, layout, stride):
    monkeypatch.setattr(runner.Simulator.__init__, "__defaults__", (stride,))
    run = predict(
        disagg, tiny(family), "--kv-cache-memory", "32M", *layout, *CHATS, "--requests", 24, "--concurrency", 6
    )
    assert [trace["output_tokens"] for trace in run["traces"]] == [40] * 24
    assert run["counters"]["prompt_tokens_cached"] > 0
    assert (run["counters"]["kv_bytes_sent"] > 0) == ("--colocated" not in layout)


def test_the_host_cache_and_a_slow_link_show_in_the_latencies(llama, disagg):
    chats = ("--workload", "chat", "--input-tokens", 3000, "--turns", 3, "--output-tokens", 4, "--requests", 18)
    small = (llama, *ALONE, "--kv-cache-memory", "2GiB", *chats, "--concurrency", 6)
    without, with_host = predict(disagg, *small), predict(disagg, *small, "--host-cache-memory", "16GiB")
    assert with_host["counters"]["prompt_tokens_from_host"] > 0 == without["counters"]["prompt_tokens_from_host"]
    assert with_host["seconds"] < 0.8 * without["seconds"]

    Path("two.yaml").write_text("nodes: [{name: a, gpus: 1, gpu_memory: 80GiB}, {name: b, gpus: 1, gpu_memory: 80GiB}]")
    long = (llama, "--input-tokens", 8000, "--output-tokens", 2, "--requests", 1)
    near, far = predict(disagg, *long), predict(disagg, *long, "--inventory", "two.yaml")
    assert far["stages_ms"]["transfer"]["p50"] > 2 * near["stages_ms"]["transfer"]["p50"]


def test_a_coarse_run_stays_close_to_the_exact_one(llama, disagg, monkeypatch):
    load = (
        llama,
        *ALONE,
        "--input-tokens",
        "4000-12000",
        "--output-tokens",
        129,
        "--requests",
        40,
        "--concurrency",
        12,
    )
    exact = predict(disagg, *load)
    monkeypatch.setattr(runner.Simulator.__init__, "__defaults__", (8,))
    coarse = predict(disagg, *load)
    assert coarse["output_tokens_per_s"] == pytest.approx(exact["output_tokens_per_s"], rel=0.08)
    for key in ("gap_ms", "worst_gap_ms"):
        assert coarse[key]["mean"] == pytest.approx(exact[key]["mean"], rel=0.2)
    coarse_step_ms = 8 * exact["worst_gap_ms"]["p50"]
    assert coarse["first_token_ms"]["mean"] == pytest.approx(exact["first_token_ms"]["mean"], abs=2 * coarse_step_ms)


def test_steps_on_one_gpu_share_its_time():

    async def main():
        gpu, ends = Gpu(), {}
        gpu.run(10, lambda: ends.update(long=time.monotonic()))
        await asyncio.sleep(4)
        gpu.run(1, lambda: ends.update(short=time.monotonic()))
        await asyncio.sleep(100)
        return ends

    assert run_virtually(main()) == pytest.approx({"short": 6, "long": 11})


SWEEP = ("--sweep", "--input-tokens", 4000, "--output-tokens", 16, "--requests", 60, "--max-ttft-ms", 600)


def test_a_sweep_finds_that_a_split_pays_only_under_a_tight_itl(llama, disagg):
    loose = predict(disagg, llama, *SWEEP, "--gpus", "0,1", "--max-itl-ms", 50, "--plot", "ranks.svg")
    assert "colocated" in loose["best"] and loose["beats_colocated"] is False
    assert "Predicted for h100" in Path("ranks.svg").read_text()

    tight = predict(disagg, llama, *SWEEP, "--num-gpus", 2, "--max-itl-ms", 18, "--best", "best.yaml")
    assert tight["verdict"].startswith("Run 1 prefill + 1 decode: ") and tight["beats_colocated"]
    assert "Its limit is TTFT" in tight["verdict"] or "queue of prompts" in tight["verdict"]
    best, *_ = tight["ranking"]
    assert best["met"] < best["missed"] <= 1.05 * best["met"]
    config = load_config(Path("best.yaml"), {})
    assert (config.colocated, config.prefill.instances, config.gpu_memory) == (False, 1, None)

    at_capacity = predict(disagg, llama, *SWEEP[1:], "--max-itl-ms", 18, "--rate", f"{best['met']},{2 * best['met']}")
    assert [run["good_share"] >= 0.9 for run in at_capacity["runs"]] == [True, False]


def test_a_load_in_place_of_gpus_gives_the_number_that_it_needs(llama, disagg):
    sized = predict(disagg, llama, *SWEEP, "--rate", 14, "--decode-tp", 1, "--prefill-tp", 1)
    fewer = predict(disagg, llama, *SWEEP, "--num-gpus", sized["gpus_needed"] - 1)
    assert fewer["ranking"][0]["met"] < 14 <= sized["ranking"][0]["met"]
    assert sized["verdict"].startswith(f"For 14 requests/s, you need {sized['gpus_needed']} GPUs.")


def test_no_config_is_written_if_no_split_meets_the_slos(llama, disagg):
    report = predict(disagg, llama, "--sweep", "--num-gpus", 1, "--requests", 20, "--max-tpot-ms", 1)
    assert report["best"] is None and "TPOT, as steps are too long" in report["verdict"]
    assert not list(Path().glob("*.yaml"))


def test_a_mixture_of_experts_is_also_tried_with_sharded_experts(tiny, disagg):
    result = disagg("simulate", tiny("mixtral"), "--sweep", "--num-gpus", 4, "--dry-run")
    assert {"1 colocated DP 4 EP", "1 prefill TP 2 + 1 decode DP 2 EP"} <= set(result.out.splitlines())


def test_bench_launches_only_the_splits_that_simulate_best(llama, disagg, monkeypatch):
    def timed(runs, workload, options):
        runs[0].traces.append(RequestTrace(0, [0.1], 1, 1, 10))

    def on_described_gpus(*arguments, trust_hardware):
        return sweep.splits_to_measure(*arguments, trust_hardware=True)

    monkeypatch.setattr(measure, "splits_to_measure", on_described_gpus)
    monkeypatch.setattr("launcher.harness.ServerUnderTest.check_launch", lambda _: None)
    monkeypatch.setattr("launcher.bench.runner.measure", timed)
    load = ("--input-tokens", 8000, "--output-tokens", 16, "--requests", 40, "--rate", 10, "--max-itl-ms", 18)
    flags = ("--num-gpus", 4, "--gpu-memory", "80GiB", "--max-ttft-ms", 700, "--top", 1, "--json")
    result = disagg("bench", llama, "--sweep", *load, *flags)
    first, second = (run["name"] for run in result.json["runs"])
    assert "prefill" in first and "colocated" in second


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu-type z9", "a100, h100, h200, b200"),
        ("--gpu-type h100 --costs c.json", "give one"),
        ("--costs absent.json", "Cannot read absent.json"),
        ("--device cpu", "disagg calibrate"),
        ("--engine vllm", "Only the built-in engine"),
        ("--speculate ngram", "--speculate cannot be simulated"),
        ("--url localhost:1", "has no server"),
        ("--sweep", "Give --num-gpus"),
        ("--sweep --rate 1,2", "one load or none"),
        ("--input-tokens 900000", "longest request"),
    ],
)
def test_what_cannot_be_simulated_is_refused(llama, disagg, flags, cause):
    result = disagg("simulate", llama, *flags.split())
    assert result.status == 2 and cause in result.err


def test_it_needs_neither_torch_nor_ray(llama):
    script = "import sys; sys.modules.update(torch=None, ray=None); from launcher.cli import main; main()"
    command = [sys.executable, "-c", script, "simulate", llama, "--requests", "4", "--gpu-type", "B200"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("Predicted for b200, not measured."), done.stderr

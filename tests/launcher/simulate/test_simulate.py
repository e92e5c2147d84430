"""`disagg simulate`: it runs the real router and engine cores, so its counters must be a real deployment's."""

import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from launcher.config.deployment import load_config
from launcher.simulate.clock import run_virtually
from launcher.simulate.device import Gpu
from tests.deployments import environment
from tests.disagg.checkpoint.test_hub import hub  # noqa: F401
from tests.fake_server import disagg  # noqa: F401
from tests.launcher.planning.test_plan import LLAMA_8B
from tests.local_stack import local_stack

# ruff: noqa: F811
ALONE = ("--colocated", "--decode-instances", 0)
CHATS = ("--workload", "chat", "--prefix-tokens", 300, "--input-tokens", "30-90", "--output-tokens", 40)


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
        disagg,
        tiny("llama"),
        "--dtype",
        "float32",
        "--kv-cache-memory",
        "8M",
        "--local-prefill-tokens",
        0,
        *load,
        "--concurrency",
        1,
    )
    (measured,) = real["runs"]
    assert not real["predicted"] and measured.keys() == predicted.keys()
    for name in ("prompt_tokens_computed", "prompt_tokens_cached", "kv_tokens_received"):
        assert predicted["counters"][name] == measured["counters"][name] > 0
    assert predicted["counters"]["kv_bytes_sent"] == pytest.approx(measured["counters"]["kv_bytes_sent"], rel=0.1)


def test_drafts_speed_decoding_up_as_far_as_they_are_accepted(tiny, disagg, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    load = (tmp_path, "--input-tokens", 500, "--output-tokens", 200, "--requests", 4, "--concurrency", 4)
    drafting = (*load, "--speculate", "draft", "--draft-model", tiny("llama"), "--acceptance-rate")
    plain, never, often = (predict(disagg, *flags) for flags in (load, (*drafting, 0), (*drafting, 0.8)))
    assert never["counters"]["draft_tokens_accepted"] == 0 < never["counters"]["draft_tokens"] < 80
    speeds = [run["output_tokens_per_s"] / plain["output_tokens_per_s"] for run in (never, often)]
    assert 0.9 < speeds[0] < 1 and 2 < speeds[1] < 5


@pytest.mark.parametrize("stride", [1, 4])
def test_decodes_are_faster_if_most_of_their_context_is_shared(llama, disagg, stride):
    load = (
        llama,
        *ALONE,
        "--workload",
        "chat",
        "--turns",
        1,
        "--requests",
        16,
        "--concurrency",
        16,
        "--stride",
        stride,
    )
    shared, own = (
        predict(disagg, *load, "--output-tokens", 300, "--prefix-tokens", prefix, "--input-tokens", 16_000 - prefix)
        for prefix in (15_900, 100)
    )
    assert shared["gap_ms"]["p50"] < 0.6 * own["gap_ms"]["p50"]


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
def test_every_kind_of_cache_and_layout_answers_every_request(tiny, disagg, family, layout, stride):
    load = (*CHATS, "--requests", 24, "--concurrency", 6, "--stride", stride)
    run = predict(disagg, tiny(family), "--kv-cache-memory", "32M", *layout, *load)
    assert [trace["output_tokens"] for trace in run["traces"]] == [40] * 24
    assert run["counters"]["prompt_tokens_cached"] > 0
    assert (run["counters"]["kv_bytes_sent"] > 0) == ("--colocated" not in layout)


def test_the_host_cache_and_a_slow_link_show_in_the_latencies(llama, disagg):
    chats = ("--workload", "chat", "--input-tokens", 3000, "--turns", 3, "--output-tokens", 4, "--requests", 18)
    small = (llama, *ALONE, "--kv-cache-memory", "2GiB", *chats, "--concurrency", 6)
    without, with_host = predict(disagg, *small), predict(disagg, *small, "--host-cache-memory", "16GiB")
    assert with_host["counters"]["prompt_tokens_from_host"] > 0 == without["counters"]["prompt_tokens_from_host"]
    assert predict(disagg, *small, "--disk-cache", llama / "kv")["counters"]["prompt_tokens_from_disk"] > 0
    assert with_host["seconds"] < 0.8 * without["seconds"]

    Path("two.yaml").write_text("nodes: [{name: a, gpus: 1, gpu_memory: 80GiB}, {name: b, gpus: 1, gpu_memory: 80GiB}]")
    long = (llama, "--input-tokens", 8000, "--output-tokens", 2, "--requests", 1)
    near, far = predict(disagg, *long), predict(disagg, *long, "--inventory", "two.yaml")
    assert far["stages_ms"]["transfer"]["p50"] > 2 * near["stages_ms"]["transfer"]["p50"]


@pytest.mark.parametrize(
    "flags",
    [
        (*ALONE, "--input-tokens", "4000-12000", "--concurrency", 12),
        (*ALONE, "--input-tokens", 600, "--rate", 8),  # each prompt stalls one step of many
        ("--input-tokens", 2000, "--rate", 8, "--local-prefill-tokens", 0),  # the worst ITL is the wait to join a batch
    ],
)
def test_a_coarse_run_stays_close_to_the_exact_one(llama, disagg, flags):
    load = (llama, *flags, "--output-tokens", 129, "--requests", 30)
    exact, coarse = predict(disagg, *load), predict(disagg, *load, "--stride", 8)
    assert coarse["output_tokens_per_s"] == pytest.approx(exact["output_tokens_per_s"], rel=0.08)
    for key in ("gap_ms", "worst_gap_ms"):
        assert coarse[key]["mean"] == pytest.approx(exact[key]["mean"], rel=0.2)
    coarse_step_ms = 8 * exact["gap_ms"]["mean"]
    assert coarse["first_token_ms"]["mean"] == pytest.approx(exact["first_token_ms"]["mean"], abs=2 * coarse_step_ms)


def test_a_coarse_run_keeps_the_itl_target_with_experts(llama, disagg):
    """Every step with a prompt reads all of the experts, so chunks that keep the target are small."""
    experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 64, "num_experts_per_tok": 2}
    (llama / "config.json").write_text(json.dumps(LLAMA_8B | experts | {"intermediate_size": 1024}))
    load = (llama, *ALONE, "--input-tokens", 2000, "--output-tokens", 129, "--requests", 12, "--rate", 2)
    exact, coarse = (predict(disagg, *load, "--target-gap-ms", 22, "--stride", stride) for stride in (1, 16))
    assert coarse["worst_gap_ms"]["p50"] == pytest.approx(exact["worst_gap_ms"]["p50"], rel=0.1)

    saturated = (llama, *ALONE, "--input-tokens", "3000-5000", "--output-tokens", 129, "--requests", 16)
    exact, coarse = (predict(disagg, *saturated, "--target-gap-ms", 22, "--stride", stride) for stride in (1, 8))
    assert coarse["output_tokens_per_s"] == pytest.approx(exact["output_tokens_per_s"], rel=0.08)


def test_a_coarse_run_catches_up_when_the_exact_one_does(llama, disagg):
    load = (llama, *ALONE, "--input-tokens", "500-6000", "--output-tokens", 65, "--requests", 30, "--rate", 10)
    exact, coarse = (predict(disagg, *load, "--stride", stride)["gap_ms"]["max"] for stride in (1, 8))
    assert exact > 30 and coarse == pytest.approx(exact, rel=0.15)


def test_the_clock_goes_on_after_years():
    async def main():
        for seconds in (1e8, 0.1, 1e-12):
            await asyncio.sleep(seconds)
        return time.monotonic()

    assert run_virtually(main()) == pytest.approx(1e8 + 0.1, abs=1e-3)


def test_steps_on_one_gpu_share_its_time():

    async def main():
        gpu, ends = Gpu(), {}
        gpu.run(10, lambda: ends.update(long=time.monotonic()))
        await asyncio.sleep(4)
        gpu.run(1, lambda: ends.update(short=time.monotonic()))
        await asyncio.sleep(100)
        return ends

    assert run_virtually(main()) == pytest.approx({"short": 6, "long": 11})


def test_of_a_hub_model_only_the_config_is_fetched(hub, disagg):
    hub.push({"config.json": json.dumps(LLAMA_8B).encode(), "tokenizer.json": b"[1]", "model.safetensors": b"w"})
    result = disagg("simulate", "org/model", "--sweep", "--num-gpus", 1, "--concurrency", 2, "--requests", 2)
    assert result.status == 0 and "tokenizer" not in result.err and "weights" not in result.err
    assert {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path} == {"config.json"}
    assert load_config(Path("disagg-best.yaml"), {}).model == "org/model"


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
        ("--sweep --num-gpus 2 --top 2", "--top is for"),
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

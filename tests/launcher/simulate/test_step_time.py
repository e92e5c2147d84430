"""Step times against what the real layers do, and their calibration."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import decode_floor
from disagg.checkpoint.hub import read_config
from disagg.models import parse_config
from launcher.simulate import calibrate, request_cost
from launcher.simulate.rates import GPU_TYPES, H100, read_costs
from launcher.simulate.step_time import Batch, StepTimer, model_work
from tests.fake_server import disagg  # noqa: F401
from tests.launcher.planning.test_plan import LLAMA_8B
from tests.local_stack import SETTINGS
from tests.tiny_models import FAMILIES

# ruff: noqa: F811
ON_GPU = replace(SETTINGS, device="cuda", dtype="bfloat16", kv_cache_dtype="bfloat16", max_model_len=100_000)
LLAMA = parse_config(LLAMA_8B)


def seconds(batch, model=LLAMA, rates=H100, **changes):
    settings = replace(ON_GPU, **changes)
    timer = StepTimer(model_work(model, settings), settings, rates, spans_islands=False)
    return timer.stage_seconds([batch] * (settings.dp if settings.expert_parallel else 1))


@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek-v3"])
@torch.inference_mode()
def test_the_predicted_flops_are_those_that_torch_counts(tiny, monkeypatch, family):
    """On a device whose only limit is one FLOP a second."""
    model = parse_config(read_config(str(tiny(family))))
    batch = Batch([200] * 8)
    runner = calibrate._start_runner(model, SETTINGS, torch.device("cpu"), [batch], 1 << 30)

    in_place = {torch.ops.aten.addmm_: lambda out, left, right, **_: 2 * math.prod(out) * left[1]}

    def count_flops(step, device):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            step()
        return counter.get_total_flops()

    monkeypatch.setattr(calibrate, "seconds_per_call", count_flops)
    counted = calibrate._time_step(runner, batch, torch.device("cpu"))
    rates = H100.model_copy(update=dict(device="cpu", flops=1, attention_flops=1e30))
    with_attention = rates.model_copy(update=dict(attention_flops=1))
    # torch does not count its fused attention on the CPU
    assert 0.98 * seconds(batch, model, rates)[0] <= counted <= 1.02 * seconds(batch, model, with_attention)[0]


def test_the_8b_shape_is_close_to_the_h100s_measured_steps():
    """docs/performance.md has these, as ITL and as TTFT."""
    assert seconds(Batch([1024])) == pytest.approx([5.75e-3], rel=0.1)
    assert seconds(Batch([16384])) == pytest.approx([6.57e-3], rel=0.1)
    assert seconds(Batch((), [(0, 16384)])) == pytest.approx([463e-3], rel=0.1)


@pytest.mark.parametrize(
    ("name", "measured_ms"),
    {
        "llama-70b-tp4": [13.3, 21.5],
        "llama-70b-tp8": [7.41, 11.9],
        "qwen3-32b-fp8-tp2": [7.82, 20.4],
        "qwen3-235b-fp8-tp4": [5.10, 29.8],
        "qwen3-235b-fp8-ep8": [10.3, 37.9],
        "v4-flash-tp4": [3.98, 16.3],
        "v4-flash-ep4": [7.14, 22.7],
        "gpt-oss-20b-tp1": [2.16, 8.34],
    }.items(),
)
def test_one_rank_of_a_large_model_is_close_to_the_h100s_measured_steps(name, measured_ms):
    """`benchmarks.decode_floor` measured these, with no collectives."""
    config, tp, ep, steps, _ = decode_floor.SHARDS[name]
    settings = replace(decode_floor.SETTINGS, tp=tp, dp=ep, expert_parallel=ep > 1, max_model_len=8192)
    rates = H100.model_copy(update=dict(collective_seconds=0, link_bytes_per_second=1e30))
    timer = StepTimer(model_work(parse_config(config), settings), settings, rates, spans_islands=False)
    predicted_ms = [1e3 * timer.stage_seconds([Batch([length] * count)] * ep)[0] for count, length in steps]
    assert predicted_ms == pytest.approx(measured_ms, rel=0.2)


def test_a_small_model_is_bound_by_the_host_and_far_more_without_graphs():
    small = parse_config(LLAMA_8B | dict(hidden_size=256, intermediate_size=512, num_attention_heads=8))
    instant_host = H100.model_copy(update=dict(launch_seconds=0, eager_kernel_seconds=0))
    with_graphs = seconds(Batch([100]), small)
    assert seconds(Batch([100]), small, instant_host) < with_graphs < seconds(Batch([100]), small, enforce_eager=True)
    assert seconds(Batch([100])) == seconds(Batch([100]), rates=instant_host)


def test_parallelism_and_faster_gpus_shorten_a_step_but_not_in_proportion():
    prompt = Batch((), [(0, 4096)])
    (alone,) = seconds(prompt)
    assert alone / 4 < seconds(prompt, tp=4)[0] < alone / 2
    assert sum(seconds(prompt, pp=2)) == pytest.approx(alone, rel=0.02)
    assert seconds(prompt, quantization="fp8")[0] < 0.7 * alone
    decode_times = [seconds(Batch([4096] * 32), rates=rates)[0] for rates in GPU_TYPES.values()]
    assert decode_times == sorted(decode_times, reverse=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_more_work_never_takes_less_time(tiny, family):
    model = parse_config(read_config(str(tiny(family))))
    batches = [Batch([10]), Batch([900]), Batch([900] * 9), Batch([900] * 9, [(0, 99)]), Batch([900] * 9, [(500, 99)])]
    times = [seconds(batch, model, max_model_len=1024)[0] for batch in batches]
    assert times == sorted(times) and 0 < times[0] < times[-1]


def test_the_fit_recovers_the_rates_that_made_the_timings():
    truth = H100.model_copy(update=dict(flops=200e12, kv_bytes_per_second=1e12, attention_flops=90e12))
    batches = calibrate._batches(
        calibrate.SIZES["cuda"], replace(ON_GPU, max_num_seqs=256, max_num_batched_tokens=8192)
    )
    timed = [seconds(batch, rates=truth)[0] for batch in batches]

    def log_errors(rates):
        return [math.log(seconds(batch, rates=rates)[0] / each) for batch, each in zip(batches, timed, strict=True)]

    fitted = calibrate.fit_rates(H100, log_errors)
    for name in ("flops", "kv_bytes_per_second", "attention_flops", "fp8_flops"):
        assert getattr(fitted, name) == pytest.approx(getattr(truth, name), rel=0.03)


def test_a_cost_file_of_this_cpu_serves_a_simulation(tiny, disagg, monkeypatch):
    monkeypatch.setattr(calibrate, "SECONDS_PER_BATCH", 0.001)
    measured = {"request_seconds": 1, "request_token_seconds": 0.1}
    monkeypatch.setattr(request_cost, "measure_request_cost", lambda: measured)
    result = disagg("calibrate", tiny("llama"), "--device", "cpu", "--cores", 1)
    assert result.status == 0 and "disagg-costs.json" in result.out, result.err
    assert (
        read_costs(Path("disagg-costs.json")).device,
        json.loads(Path("disagg-costs.json").read_text())["version"],
    ) == ("cpu", 1)
    load = ("--requests", 3, "--input-tokens", 50, "--output", "report.json")
    result = disagg("simulate", tiny("llama"), "--costs", "disagg-costs.json", *load)
    assert result.out.startswith("Predicted for CPU") and "3 requests succeeded" in result.out
    assert 6000 < json.loads(Path("report.json").read_text())["runs"][0]["first_token_ms"]["p50"] < 7000


@pytest.mark.slow
def test_a_real_router_takes_some_milliseconds_for_a_request(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    cost = request_cost.measure_request_cost()
    assert 1e-4 < cost["request_seconds"] + 8192 * cost["request_token_seconds"] < 0.1

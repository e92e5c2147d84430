import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.accuracy import config as accuracy_config
from launcher.accuracy.config import AccuracyOptions
from launcher.accuracy.runner import list_runs
from tests.deployments import ROOT
from tests.fake_server import disagg  # noqa: F401

# ruff: noqa: F811
DEEPSEEK = (
    "ENABLE_HMA_FLAG=1 DP_EP=1 GPU_MEMORY_UTILIZATION=0.85 PREFILLER_TP_SIZE=4 DECODER_TP_SIZE=4 "
    "PREFILL_BLOCK_SIZE=256 DECODE_BLOCK_SIZE=256 MODEL_NAMES=deepseek-ai/DeepSeek-V4-Flash "
    "VLLM_SERVE_EXTRA_ARGS=--trust-remote-code,--kv-cache-dtype,fp8"
)


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


@pytest.fixture
def given(monkeypatch):
    def set_up(text="", vllm=False):
        monkeypatch.setattr(accuracy_config, "find_vllm", lambda command: [command] if vllm else None)
        for name, value in variables(text).items():
            monkeypatch.setenv(name, value)

    return set_up


def configs(flags=None, **options):
    runs = list_runs([], flags or {}, {}, AccuracyOptions(script_variables=True, **options))
    return [run.server.config for run in runs]


def test_the_script_plans_deepseek_on_a_laptop(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    env = {"PATH": path, "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), **variables(DEEPSEEK)}
    script = [ROOT / "scripts/run_accuracy_test.sh", "--dry-run", "--json", "--num-gpus", "8"]
    plan = json.loads(subprocess.run(script, env=env, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert [(each["role"], each["gpus"], each["tp"], each["dp"]) for each in plan["instances"]] == [
        ("prefill", [0, 1, 2, 3], 4, 1),
        ("decode", [4, 5, 6, 7], 1, 4),
    ]
    assert plan["engine"] == "native"


def test_every_variable_and_flag_reaches_vllms_config(given):
    more = "NUM_PREFILL_INSTANCES=2 NUM_DECODE_INSTANCES=3 PREFILLER_PP_SIZE=2 DECODER_KV_LAYOUT=nhd ENFORCE_EAGER=0"
    given(f"{DEEPSEEK},--seed,3 {more} KV_CONNECTOR=Other", vllm=True)
    (config,) = configs({"decode": {"block_size": 512}}, attention_backend="FLASHINFER", enable_cross_layers=True)
    shape = {"instances", "tp", "pp", "dp", "block_size", "kv_layout"}
    assert config.prefill.model_dump(include=shape) == {
        "instances": 2,
        "tp": 4,
        "pp": 2,
        "dp": 1,
        "block_size": 256,
        "kv_layout": "HND",
    }
    assert config.decode.model_dump(include=shape) == {
        "instances": 3,
        "tp": 1,
        "pp": 1,
        "dp": 4,
        "block_size": 512,
        "kv_layout": "NHD",
    }
    assert (config.engine, config.kv_connector, config.kv_cache_dtype) == ("vllm", "Other", "fp8")
    assert (config.expert_parallel, config.trust_remote_code, config.enforce_eager) == (True, True, False)
    assert config.gpu_memory_utilization == 0.85
    assert config.vllm_args == [
        "--no-disable-hybrid-kv-cache-manager", "--attention-backend", "FLASHINFER",
        "--kv-transfer-config", accuracy_config.CROSS_LAYERS_CONFIG, "--seed", "3",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("vllm", "flags", "engine"),
    [
        (False, [], "native"),
        (True, [], "vllm"),
        (True, ["--engine", "native"], "native"),
        (False, ["--engine", "vllm"], "vllm"),
    ],
)
def test_it_tests_vllm_where_installed_and_says_which(given, disagg, tiny, vllm, flags, engine):
    given(f"MODEL_NAMES={tiny('llama')} DP_EP= PREFILLER_KV_LAYOUT=HND ENABLE_HMA_FLAG=1", vllm)
    result = disagg("accuracy", "--script-variables", "--dry-run", "--device", "cpu", *flags)
    assert f"Engine: {engine} on cpu, because" in result.out


def test_the_defaults_and_several_models(given, monkeypatch):
    given()
    (config,) = configs()
    assert (config.model, config.gpu_memory_utilization, config.enforce_eager) == ("Qwen/Qwen3-0.6B", 0.2, True)
    assert config.role("prefill").block_size == config.role("decode").block_size == 128
    monkeypatch.setenv("MODEL_NAMES", " a/b, c/d\te/f\r")
    assert [config.model for config in configs()] == ["a/b", "c/d", "e/f"]


@pytest.mark.parametrize("engine", [[], ["--engine", "native"]])
@pytest.mark.parametrize(
    ("setting", "flags", "message"),
    [
        ("PREFILLER_TP_SIZE=two", "", "PREFILLER_TP_SIZE: should be a valid integer, not 'two'"),
        ("NUM_DECODE_INSTANCES=0", "", "NUM_DECODE_INSTANCES: should be greater"),
        ("GPU_MEMORY_UTILIZATION=0,8", "", "GPU_MEMORY_UTILIZATION: should be a valid number"),
        ("DECODER_KV_LAYOUT=DHN", "", "DECODER_KV_LAYOUT: should be 'HND' or 'NHD'"),
        ("VLLM_SERVE_EXTRA_ARGS=--max-model-len", "", "VLLM_SERVE_EXTRA_ARGS: --max-model-len needs a value"),
        ("DECODER_KV_LAYOUT=NHD", "", "cannot honour DECODER_KV_LAYOUT=NHD"),
        ("KV_CONNECTOR=Other", "", "cannot honour KV_CONNECTOR=Other"),
        ("VLLM_SERVE_EXTRA_ARGS=--enable-dbo", "", "cannot honour --enable-dbo in VLLM_SERVE_EXTRA_ARGS"),
        ("", "--attention-backend FLASH_ATTN", "cannot honour --attention-backend"),
        ("", "--enable-cross-layers", "cannot honour --enable-cross-layers"),
        ("", "--kv_buffer_device cuda --device cpu --parity --engine native", "--kv-buffer-device cuda"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(given, disagg, tiny, engine, setting, flags, message):
    given(f"MODEL_NAMES={tiny('llama')} {setting}")
    result = disagg("accuracy", "--script-variables", *engine, *flags.split())
    assert result.status == 2
    assert message in result.err

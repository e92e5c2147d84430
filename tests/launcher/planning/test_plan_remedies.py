"""A refusal's remedies work when they are added to the command, and default steps shrink to fit."""

# ruff: noqa: F811  (the fixtures are imported)

import json
import os
import time
from pathlib import Path

import pytest

from launcher.config.deployment import load_config
from launcher.planning import plan_json, resolve
from launcher.supervisor.target import UNCHANGEABLE
from tests.launcher.planning.test_plan import LLAMA_8B, MIXTRAL, SMOL, host, plan, resolved  # noqa: F401
from tests.launcher.planning.test_plan_memory import DEEPSEEK_V3, LLAMA_70B, QWEN35_9B, ranks
from tests.launcher.planning.test_plan_sparse import DEEPSEEK_V32, V4_FLASH
from topology.errors import Refused

H100S, H200S = "--gpu-memory 80GiB --num-gpus", "--gpu-memory 140GiB --num-gpus"
ONE_INSTANCE = "--colocated --prefill-instances 0"
CONFIGS_VARIABLE = "DISAGG_TEST_CONFIGS"  # a folder of checkpoints' folders, each with at least its config.json
LAYOUTS = [
    "",
    "--gpu-memory 80GiB",
    f"{H100S} 8",
    f"{H100S} 8 -tp 8 --colocated",
    f"{H100S} 16 -tp 8",
    f"{H100S} 16 -dp 16 -ep {ONE_INSTANCE}",
    f"{H200S} 8 -dp 8 -ep {ONE_INSTANCE}",
    f"{H200S} 8 --prefill-tp 4 --decode-dp 4 -ep --engine native",
    f"{H200S} 8 -tp 4 --engine vllm",
]


def checked_remedies(plan, arguments, error):
    remedies = [line.partition("  (")[0].strip() for line in error.splitlines() if line.startswith("  --")]
    assert remedies, error
    for flags in remedies:
        status, _, second_error = plan(f"{arguments} {flags}")
        assert status == 0, f"{flags}: {second_error}"
    return remedies


@pytest.mark.parametrize(
    ("model", "arguments", "expected"),
    [
        (LLAMA_70B, f"{H100S} 8 -tp 8 --colocated", "--decode-instances 0"),
        (LLAMA_70B, f"{H100S} 8", "--prefill-tp 2 --decode-tp 2"),
        (LLAMA_70B, f"{H100S} 2 -tp 2", "--colocated --decode-instances 0"),
        (LLAMA_70B, "", "--num-gpus 4 --gpu-memory 80GiB --prefill-tp 2 --decode-tp 2"),
        (LLAMA_8B, f"{H100S} 8 --prefill-instances 2 -tp 4", "--prefill-instances 1"),
        (LLAMA_8B, f"{H100S} 1", "--share-gpus"),
        (LLAMA_8B, "--gpu-memory 24GiB --max-model-len 131072", "--max-model-len 32768"),
        (LLAMA_8B, "--gpu-memory 80GiB --max-model-len 65536 --kv-cache-memory 1GiB", "--max-model-len 8192"),
        (SMOL, "-tp 2", "--prefill-tp 3 --decode-tp 3"),
        (MIXTRAL, f"{H100S} 8 --prefill-tp 2 -dp 2", "--expert-parallel"),
        (V4_FLASH, f"{H100S} 32 -tp 16", "--prefill-tp 8 --decode-tp 8"),
        (
            DEEPSEEK_V3,
            f"{H100S} 16 -dp 16 -ep {ONE_INSTANCE} --max-num-batched-tokens 16384",
            "--max-num-batched-tokens 4096",
        ),
        # The first change leads to a second refusal, so the remedy has both.
        (LLAMA_70B, f"{H100S} 8 --engine native --kv-connector Other", "--engine vllm --prefill-tp 2 --decode-tp 2"),
        (QWEN35_9B, f"{H100S} 16 --engine vllm --prefill-tp 4 --decode-tp 8", "--no-prefix-caching"),
        (QWEN35_9B, f"{H100S} 2 --engine vllm --prefill-block-size 16 --decode-block-size 64", "--engine native"),
        (LLAMA_8B, f"{H100S} 32 --engine vllm --prefill-tp 16 --decode-tp 8", "--prefill-tp 8"),
    ],
)
def test_each_remedy_works_as_it_is_printed(plan, tmp_path, model, arguments, expected):
    (tmp_path / "config.json").write_text(json.dumps(model))
    status, _, error = plan(f"{tmp_path} {arguments}")
    assert status == 2
    assert expected in checked_remedies(plan, f"{tmp_path} {arguments}", error)


def test_a_running_deployment_is_offered_only_what_apply_can_change(host, tmp_path):
    host(2)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    config = load_config(None, {"model": str(tmp_path), "decode": {"tp": 2}})
    with pytest.raises(Refused, match=r"accepts each of these:\n  --decode-tp 1$"):
        resolve(config, trust_hardware=True, fixed=UNCHANGEABLE)


@pytest.mark.parametrize(("model", "gpu_memory", "dp"), [(DEEPSEEK_V32, "140GiB", 8), (DEEPSEEK_V3, "80GiB", 16)])
def test_default_steps_shrink_until_sharded_experts_fit(resolved, model, gpu_memory, dp):
    options = dict(gpu_memory=gpu_memory, expert_parallel=True, prefill={"tp": dp}, decode={"dp": dp})
    chosen = resolved(model, **options)
    printed = [each["max_num_batched_tokens"] for each in plan_json(chosen)["instances"]]
    assert printed == [chosen.engine_settings(each, 0).max_num_batched_tokens for each in chosen.plan.instances]
    assert printed[1] in (2048, 4096) and printed[0] > printed[1]
    assert any(f"decode runs at most {printed[1]} tokens" in note for note in chosen.notes)
    assert ranks(chosen)[1]["kv_tokens"] > 80_000
    options["decode"]["max_num_batched_tokens"] = printed[1]
    assert ranks(resolved(model, **options)) == ranks(chosen)


def published_folders():
    root = os.environ.get(CONFIGS_VARIABLE)
    return sorted(path.parent for path in Path(root).glob("*/config.json")) if root else []


@pytest.mark.slow
@pytest.mark.parametrize("folder", published_folders(), ids=lambda folder: folder.name)
def test_a_published_config_gets_a_plan_or_a_remedy_within_seconds(plan, folder):
    for layout in LAYOUTS:
        began = time.process_time()
        status, _, error = plan(f"{folder} {layout}")
        assert time.process_time() - began < 10
        if status:
            checked_remedies(plan, f"{folder} {layout}", error)

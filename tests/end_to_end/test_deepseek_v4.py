"""The deployment of vLLM's accuracy test, on a tiny DeepSeek-V4: TP 4 prefill, and DP 4 decode with sharded experts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployments import ROOT, environment
from tests.launcher.accuracy.test_script import DEEPSEEK, variables


@pytest.mark.slow
def test_the_script_runs_it_as_eight_actors_and_proves_the_transfer(tiny):
    env = variables(DEEPSEEK) | {"MODEL_NAMES": str(tiny("deepseek-v4"))}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = [ROOT / "scripts/run_accuracy_test.sh", "--engine", "native", "--device", "cpu", "--parity", "--json"]
    script += ["--max-model-len", "300"]  # it bounds the prompts, which eight ranks on a few cores compute slowly
    done = subprocess.run(script, env=environment(env), capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    pairs = json.loads(done.stdout)["runs"][0]["pairs"]
    assert len(pairs) == 4
    for pair in pairs:
        assert pair["transfer"]["kv_tokens_received"] == sum(each["prompt_tokens"] for each in pair["prompts"]) > 0

"""The training example, on real weights."""

import re
import subprocess
import sys

import pytest

from tests.deployments import ROOT, deploy, environment
from tests.trainer import ADMIN_KEY

pytestmark = pytest.mark.slow


def test_the_example_trains_and_the_servers_logprobs_follow():
    env = {"DISAGG_ADMIN_KEY": ADMIN_KEY}
    with deploy("HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32", "--device", "cpu", env=env) as deployment:
        example = [sys.executable, ROOT / "examples/train.py", "--url", deployment.url]
        done = subprocess.run(example, env=environment(env), capture_output=True, text=True, timeout=900)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        assert len(set(re.findall(r"weights (\w+)", done.stdout))) == 4
        assert deployment.instance("decode-0")["kv_tokens_received"]

"""A deployment with TLS, two API keys and random weights, through a rotation of both and an abrupt end."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

from tests.certificates import self_signed
from tests.deployments import disagg, eventually, survivors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Unverified HTTPS")]


def test_keys_and_certificates_rotate_under_load_and_a_killed_subreaper_ends_everything(tiny, tmp_path):
    certfile, keyfile = self_signed(tmp_path)
    options = ["--device", "cpu", "--kv-cache-memory", "16MiB", "--load-format", "dummy", "--no-dashboard"]
    guards = ["--ssl-certfile", certfile, "--ssl-keyfile", keyfile, "--api-key", "operator", "tenant"]
    launch = disagg("launch", tiny("llama"), *options, *guards, "--port", 0, "--detach")
    assert launch.returncode == 0, launch.stderr
    url, port = re.search(r"(https://127.0.0.1:(\d+))/v1", launch.stdout).groups()

    def status_with(key):
        body, headers = {"prompt": "a", "max_tokens": 4}, {"Authorization": f"Bearer {key}"}
        return requests.post(f"{url}/v1/completions", json=body, headers=headers, verify=False, timeout=60).status_code

    try:
        view = json.loads(disagg("status", "--json", "--port", port).stdout)
        assert view["dummy_weights"] and view["settings"]["api_key"] == "2 keys"
        assert "weights are random" in launch.stdout and "weights are random" in disagg("status", "--port", port).stdout
        launcher = psutil.Process(view["launcher_pid"])
        assert not re.search("operator|tenant", " ".join(launcher.cmdline()))
        example, env = re.search(r"curl .*", launch.stdout)[0], {"DISAGG_API_KEY": "operator\ntenant"}
        assert b"choices" in subprocess.check_output(example, shell=True, env=os.environ | env)
        parity = disagg("accuracy", "--parity", "--url", url, env=env)
        assert parity.returncode == 0, parity.stdout + parity.stderr

        self_signed(tmp_path)  # a renewal
        with ThreadPoolExecutor() as threads:
            applying = threads.submit(disagg, "apply", "--port", port, "--api-key", "new", "--api-key", "tenant")
            while not applying.done():
                assert status_with("tenant") == 200
        assert applying.result().stdout == 'api_key: "2 keys" -> "2 keys (1 new)"\n'
        assert [status_with(key) for key in ("operator", "new", "tenant")] == [401, 200, 200]
        assert subprocess.run(example, shell=True, capture_output=True).returncode == 90  # not the pinned public key
        flags = ["--requests", 2, "--input-tokens", 8, "--output-tokens", 2]
        assert disagg("bench", "--url", url, *flags, env={"DISAGG_API_KEY": "new"}).returncode == 0

        [subreaper] = launcher.children()
        processes, ray_folder = [launcher, *launcher.children(recursive=True)], Path(subreaper.cmdline()[3])
        killed_at = time.monotonic()
        subreaper.kill()
        eventually(lambda: not survivors(processes))
        assert time.monotonic() - killed_at < 10 and not ray_folder.exists()
    finally:
        assert disagg("down", "--port", port).returncode == 0

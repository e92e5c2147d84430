import json

import pytest

from launcher.doctor import _time_transfer, check_ucx
from tests.deployments import disagg


def verdicts(done):
    return {check["name"]: check["verdict"] for check in json.loads(done.stdout)["checks"]}


def test_a_real_transfer_passes():
    done = disagg("doctor", "--json")
    assert done.returncode == 0, done.stdout
    assert verdicts(done)["transfer"] != "fail" and "arrived intact" in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("transports", "path", "least"), [("^cuda_ipc", "host", 1e9), ("all", "direct", 2e10)])
def test_kv_crosses_between_gpu_processes_by_the_faster_path(monkeypatch, transports, path, least):
    monkeypatch.setenv("UCX_TLS", transports)
    timing = _time_transfer(["0"])  # raises unless every byte arrives
    print(f"UCX_TLS={transports}: the {timing.path} path moves {timing.bytes_per_second / 1e9:.2f} GB/s")
    assert timing.path == path and timing.bytes_per_second > least


def test_a_broken_ucx_fails_the_transfer():
    done = disagg("doctor", "--json", "--device", "cpu", env={"UCX_TLS": "none"})
    assert (done.returncode, verdicts(done)["transfer"]) == (1, "fail")
    assert "Traceback" not in done.stderr


def test_transports_without_cuda_ipc_get_a_warning(monkeypatch):
    for allowed, verdict in {"tcp,cuda_copy": "warn", "^cuda_ipc": "warn", "tcp,cuda": "ok", "^tcp": "ok"}.items():
        monkeypatch.setenv("UCX_TLS", allowed)
        assert check_ucx(on_gpu=True).verdict == verdict

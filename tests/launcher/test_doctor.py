import json
from contextlib import closing

import pytest

from launcher.doctor.checks import check_all_reduce, check_transfers, check_ucx, time_transfer
from launcher.doctor.ranks import Ranks
from tests.deployments import disagg
from topology.discovery import local_node
from topology.plan import RankPlan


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
    with closing(Ranks(["0", "0"])) as ranks:
        timing = time_transfer(ranks, 0, 1)  # raises unless every byte arrives
    print(f"UCX_TLS={transports}: the {timing.path} path moves {timing.bytes_per_second / 1e9:.2f} GB/s")
    assert timing.path == path and timing.bytes_per_second > least


@pytest.mark.slow
def test_every_pair_of_ranks_has_a_rate():
    with closing(Ranks([""] * 3)) as ranks:
        finding = check_transfers(ranks, [RankPlan("here", None)] * 3)
    assert finding.verdict != "fail" and "between each pair" in finding.detail
    rates = [[float(cell) for cell in row.split()[2:]] for row in finding.table.splitlines()[1:]]
    assert list(map(len, rates)) == [2, 1]


@pytest.mark.multi_gpu
def test_four_ranks_show_their_kv_rates_and_all_reduce_timings():
    gpus = (local_node(with_gpus=True).gpus * 4)[:4]
    with closing(Ranks([gpu.uuid for gpu in gpus])) as ranks:
        findings = [check_transfers(ranks, [RankPlan("here", gpu) for gpu in gpus])]
        findings += [check_all_reduce(ranks, gpus[:size]) for size in (2, 4)]
    print(*findings, sep="\n")
    assert [finding.verdict != "fail" for finding in findings] == [True] * 3
    assert [len(finding.table.splitlines()) for finding in findings] == [4, 7, 7]


def test_a_broken_ucx_fails_the_transfer():
    done = disagg("doctor", "--json", "--device", "cpu", env={"UCX_TLS": "none"})
    assert (done.returncode, verdicts(done)["transfer"]) == (1, "fail")
    assert "Traceback" not in done.stderr


def test_transports_without_cuda_ipc_get_a_warning(monkeypatch):
    for allowed, verdict in {"tcp,cuda_copy": "warn", "^cuda_ipc": "warn", "tcp,cuda": "ok", "^tcp": "ok"}.items():
        monkeypatch.setenv("UCX_TLS", allowed)
        assert check_ucx(on_gpu=True).verdict == verdict
